"""Rendering of judge questions as chat messages, and parsing of replies, without HTTP requests."""

import base64
import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from importlib import resources
from string import Template
from typing import Self

import pydantic
from pydantic import JsonValue

from duplex_sim.audio import SAMPLE_RATE_HZ, Audio, Pcm, encode_audio, to_pcm

_JSON_STRING = re.compile(r'"(?:[^"\\]|\\.)*"')
# Servers tokenize the whole rendered chat, so <|im_end|>, <｜User｜>, </s> or [INST] in the data
# would become real control tokens. Lone surrogates cannot be encoded as UTF-8.
_UNSAFE_CHARACTER = re.compile(r"[<>\[\]|＜＞｜\ud800-\udfff]")
_CODE_FENCE = re.compile(r"```(?:json)?(.*)```", re.DOTALL | re.IGNORECASE)
# These tags end the reasoning of Qwen and DeepSeek, of Gemini and Gemma, and of Magistral, on
# servers that leave the reasoning in the message.
_REASONING_END_TAG = re.compile(r"</think>|</thought>|\[/THINK\]")
MAX_REASONING_END_TAGS = 8
"""The number of end-of-reasoning tags, counted from the end, after which parsing is tried.

The reply follows the last tag, unless the reply itself quotes such tags. Trying every tag would
take quadratic time.
"""


@dataclass(frozen=True)
class Question:
    """One request to the judge: trusted instructions, and the untrusted material to judge."""

    instructions: str
    """The trusted prompt. Never put text from an agent or a dataset here."""
    data: Mapping[str, JsonValue]
    """The material to judge, which is sent as escaped JSON in the user message."""
    audio: Sequence[Audio] = ()
    """The 16 kHz clips that are attached to the user message."""


@dataclass(frozen=True)
class JudgePrompt:
    """The rendered system message, user message and audio of one question."""

    system: str
    user: str
    audio: tuple[Pcm, ...]

    @classmethod
    def from_question(cls, question: Question, reply_type: type[pydantic.BaseModel]) -> Self:
        """Render `question`, with instructions to reply in the JSON Schema of `reply_type`."""
        schema, keys = _get_schema(reply_type)
        system = Template(_load_prompt_file("system.txt")).substitute(
            instructions=question.instructions.strip(),
            schema=schema,
            keys=", ".join(f'"{key}"' for key in keys),
        )
        return cls(system, encode_escaped_json(question.data), tuple(map(to_pcm, question.audio)))

    @classmethod
    def create_health_check(cls) -> Self:
        """Return the prompt of `Judge.check`.

        It includes a system message, to detect chat templates that reject one.
        """
        return cls(_load_prompt_file("check.txt"), "{}", ())

    def to_messages(self, reminder: str) -> list[JsonValue]:
        """Return the chat messages, with `reminder` appended to the system message."""
        parts: list[JsonValue] = [{"type": "text", "text": self.user}]
        for pcm in self.audio:
            wav = base64.b64encode(encode_audio(pcm, SAMPLE_RATE_HZ)).decode()
            parts.append({"type": "input_audio", "input_audio": {"data": wav, "format": "wav"}})
        return [
            {"role": "system", "content": self.system + reminder},
            # Some text-only servers accept only a string as the content.
            {"role": "user", "content": parts if self.audio else self.user},
        ]


def format_reminder(attempt: int, reply_type: type[pydantic.BaseModel]) -> str:
    """Return the format reminder for attempt number `attempt`, which is empty for attempt 1.

    The text differs on each attempt, because greedy decoding would otherwise repeat the invalid
    reply. That reply is not shown to the model, because it may echo the agent's text unescaped.
    """
    if attempt == 1:
        return ""
    _, keys = _get_schema(reply_type)
    return Template(_load_prompt_file("reminder.txt")).substitute(
        attempt=attempt, first_key=keys[0]
    )


def encode_escaped_json(data: Mapping[str, JsonValue]) -> str:
    """Encode `data` as JSON, escaping the characters of chat template control tokens."""

    def escape_string(string: re.Match[str]) -> str:
        return _UNSAFE_CHARACTER.sub(lambda unsafe: f"\\u{ord(unsafe[0]):04x}", string[0])

    return _JSON_STRING.sub(
        escape_string, json.dumps(dict(data), ensure_ascii=False, allow_nan=False)
    )


def parse_reply[ReplyT: pydantic.BaseModel](text: str, reply_type: type[ReplyT]) -> ReplyT | None:
    """Parse `text` as `reply_type`, or return None if it is invalid.

    Only a code fence and leading reasoning may surround the JSON. JSON is never extracted from
    prose, where the judge might be quoting the agent.
    """
    # Some chat templates put the opening <think> tag in the prompt, so only the closing tag is
    # reliably present in the reply.
    tag_offsets = [tag.end() for tag in _REASONING_END_TAG.finditer(text)]
    for start in (0, *tag_offsets[-MAX_REASONING_END_TAGS:]):
        candidate = text[start:].strip()
        fenced = _CODE_FENCE.fullmatch(candidate)
        try:
            return reply_type.model_validate_json(fenced[1] if fenced else candidate)
        except pydantic.ValidationError:
            continue
    return None


@cache
def _load_prompt_file(name: str) -> str:
    return resources.files("scoring.judge").joinpath(name).read_text(encoding="utf-8")


@cache
def _get_schema(reply_type: type[pydantic.BaseModel]) -> tuple[str, list[str]]:
    """Return the JSON Schema of `reply_type` as text, and the names of its properties."""
    schema = reply_type.model_json_schema()
    return json.dumps(schema, ensure_ascii=False), list(schema["properties"])
