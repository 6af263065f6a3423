"""Chat completion requests to OpenAI's API and to compatible servers."""

import re
from functools import partial
from typing import Self

import pydantic
from pydantic import JsonValue

from scoring.endpoint import Endpoint, RequestRejectedError
from scoring.endpoint.errors import FILTER_ADVICE
from scoring.judge.prompt import JudgePrompt, parse_reply

ABORTED_FINISH_REASONS = ("abort", "error", "insufficient_system_resource")
"""The finish reasons with which vLLM, OpenRouter and DeepSeek report a server-side abort."""

CONTEXT_STEP_TOKENS = 1_024
"""The token count of which every truncated prompt length is a multiple.

Ollama truncates a prompt to the model's context length or to half of it.
"""
MAX_EXTRA_TOKENS = 8
"""Ollama keeps up to this many tokens in addition to the truncated length."""

_AT_LEAST_A_TOKEN = re.compile(r"[A-Za-z]+|[0-9]+|[\u4e00-\u9fff]{1,3}")
"""Each match takes at least one token, so the match count is a lower bound on the token count."""


class ChatAttempt(pydantic.BaseModel):
    """One raw reply of the model, as stored in the judgement record."""

    reminder: str
    """The text that was appended to the system message for this attempt."""
    temperature: float | None
    served_by: str | None
    """The model name that the server reported, which shows when an alias changes its target."""
    finish_reason: str | None
    text: str

    def parse_reply[ReplyT: pydantic.BaseModel](self, reply_type: type[ReplyT]) -> ReplyT | None:
        """Return the text parsed as `reply_type`, or None if it is invalid or truncated."""
        # Truncated reasoning may end in JSON that is not the verdict.
        is_truncated = self.finish_reason in ("length", "model_length")
        return None if is_truncated else parse_reply(self.text, reply_type)


class _ContentPart(pydantic.BaseModel):
    type: str
    text: str = ""


class _Message(pydantic.BaseModel):
    content: str | list[_ContentPart] | None = None
    """The reply text, or a list of parts.

    Mistral's reasoning models return a list, with the reasoning in parts of a non-text type.
    """
    refusal: str | None = None

    @property
    def text(self) -> str:
        if isinstance(self.content, list):
            return "".join(part.text for part in self.content if part.type == "text")
        return self.content or self.refusal or ""


class _Choice(pydantic.BaseModel):
    message: _Message | None = None
    finish_reason: str | None = None

    @property
    def is_filtered(self) -> bool:
        """Whether a content filter blocked the reply.

        Gemini appends its reason to `finish_reason` after a colon, and sends no message.
        """
        return (self.finish_reason or "").startswith("content_filter")

    @pydantic.model_validator(mode="after")
    def _validate_not_aborted(self) -> Self:
        # The endpoint client retries after this error, as it does for any malformed response body.
        if self.finish_reason in ABORTED_FINISH_REASONS or (self.message, self.finish_reason) == (
            None,
            None,
        ):
            raise ValueError("the server aborted the completion")
        return self


class _Usage(pydantic.BaseModel):
    prompt_tokens: int | None = None


class _Completion(pydantic.BaseModel):
    choices: list[_Choice] = pydantic.Field(min_length=1)
    model: str | None = None
    usage: _Usage | None = None


class ChatClient:
    """A thread-safe sender of chat completion requests for one model."""

    def __init__(self, model: str) -> None:
        self._model = model
        self._temperature: float | None = 0

    def send_prompt(
        self, endpoint: Endpoint, prompt: JudgePrompt, reminder: str = ""
    ) -> ChatAttempt:
        """Send `prompt` and return the model's raw reply, which may not match the schema.

        Raise `EndpointError` if the request fails, the reply is filtered or the prompt is
        truncated.
        """
        completion, temperature = self._request_completion(endpoint, prompt.to_messages(reminder))
        choice = completion.choices[0]
        if choice.is_filtered:
            raise RequestRejectedError(
                f"The server's content filter blocked the reply. {FILTER_ADVICE}"
            )
        prompt_tokens = (completion.usage and completion.usage.prompt_tokens) or 0
        if _is_prompt_truncated(prompt, prompt_tokens):
            raise RequestRejectedError(
                f"The server truncated the prompt and read only {prompt_tokens:,} tokens. Give the "
                "model a context length of 32,768 tokens: for Ollama, set OLLAMA_CONTEXT_LENGTH."
            )
        return ChatAttempt(
            reminder=reminder,
            temperature=temperature,
            served_by=completion.model,
            finish_reason=choice.finish_reason,
            text=choice.message.text if choice.message else "",
        )

    def _request_completion(
        self, endpoint: Endpoint, messages: list[JsonValue]
    ) -> tuple[_Completion, float | None]:
        """Return the completion of `messages` and the temperature that was requested, if any."""
        # The request sets no response_format and no token limit, because every variant of either
        # parameter is rejected by some server.
        request: dict[str, JsonValue] = {"model": self._model, "messages": messages}
        post = partial(endpoint.post, "/chat/completions", _Completion)
        if (temperature := self._temperature) is not None:
            try:
                return post(json=request | {"temperature": temperature}), temperature
            except RequestRejectedError as error:
                if "temperature" not in str(error).lower():
                    raise
        completion = post(json=request)
        # Verdicts are partly random without temperature 0, so later requests omit the temperature
        # only after this request has succeeded without it. The error message alone is not proof,
        # because an unrelated rejection can mention the temperature by echoing the request.
        self._temperature = None
        return completion, None


def _is_prompt_truncated(prompt: JudgePrompt, prompt_tokens: int) -> bool:
    """Return whether the server's `prompt_tokens` count shows that it truncated `prompt`.

    Ollama drops the start of a long prompt, which contains the instructions, and then responds
    normally. A low count alone is not proof, because some servers report no tokens or only the
    uncached ones.
    """
    step_count, extra_tokens = divmod(prompt_tokens, CONTEXT_STEP_TOKENS)
    if not step_count or extra_tokens > MAX_EXTRA_TOKENS:
        return False
    return prompt_tokens < len(_AT_LEAST_A_TOKEN.findall(prompt.system + prompt.user))
