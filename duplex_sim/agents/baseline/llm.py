"""Language model back ends that stream a reply: a local model, or an OpenAI-compatible endpoint."""

import json
from collections.abc import AsyncGenerator
from typing import Any

import httpx

from duplex_sim.agents.baseline.models import (
    MAX_REPLY_TOKENS,
    ChatMessage,
    configure_torch,
    run_inference_step,
)

REPETITION_PENALTY = 1.1
"""Without a penalty, small models repeat the same phrases."""
ENDPOINT_TIMEOUT_S = 60
LOOPBACK_HOSTS = ("localhost", "127.0.0.1", "::1")


class LocalLanguageModel:
    """Runs a Transformers model with greedy decoding.

    It computes one token per step, because `generate` would block every other session.
    """

    def __init__(self, model_directory: str) -> None:
        from transformers import AutoModelForCausalLM, AutoTokenizer

        device, dtype = configure_torch()
        self._model = AutoModelForCausalLM.from_pretrained(model_directory, dtype=dtype).to(device)
        self._tokenizer = AutoTokenizer.from_pretrained(model_directory)
        eos_token_ids = self._model.generation_config.eos_token_id
        self._eos_token_ids = eos_token_ids if isinstance(eos_token_ids, list) else [eos_token_ids]

    async def __call__(self, messages: list[ChatMessage]) -> AsyncGenerator[str, None]:
        from tokenizers.decoders import DecodeStream
        from transformers import DynamicCache

        new_tokens = self._tokenizer.apply_chat_template(
            messages, add_generation_prompt=True, enable_thinking=False, return_dict=False
        )
        cache = DynamicCache(config=self._model.config)
        # A streaming decoder is needed, because a Chinese character can span several tokens.
        decoder = DecodeStream(skip_special_tokens=True)
        reply_tokens: list[int] = []
        while len(reply_tokens) < MAX_REPLY_TOKENS:
            token = await run_inference_step(
                self._predict_next_token, new_tokens, reply_tokens, cache
            )
            if token in self._eos_token_ids:
                return
            reply_tokens.append(token)
            new_tokens = [token]
            yield decoder.step(self._tokenizer.backend_tokenizer, token) or ""

    def _predict_next_token(
        self, new_tokens: list[int], reply_tokens: list[int], cache: Any
    ) -> int:
        import torch
        from transformers import RepetitionPenaltyLogitsProcessor

        with torch.inference_mode():
            new_token_tensor, reply_tensor = (
                torch.tensor([tokens], dtype=torch.long, device=self._model.device)
                for tokens in (new_tokens, reply_tokens)
            )
            logits = self._model(new_token_tensor, cache=cache, logits_to_keep=1).logits[:, -1]
            return int(
                RepetitionPenaltyLogitsProcessor(REPETITION_PENALTY)(reply_tensor, logits).argmax()
            )


class RemoteLanguageModel:
    """Streams chat completions for `model` from the OpenAI-compatible API at `url`."""

    def __init__(self, url: str, model: str, api_key: str | None) -> None:
        parsed_url = httpx.URL(url)
        if api_key and parsed_url.scheme != "https" and parsed_url.host not in LOOPBACK_HOSTS:
            raise SystemExit(
                f"BASELINE_API_KEY would be sent to {parsed_url.host} without encryption. "
                "Pass an https:// URL as --llm-url."
            )
        headers = {"Authorization": f"Bearer {api_key}"} if api_key else {}
        self._client = httpx.AsyncClient(base_url=url, headers=headers, timeout=ENDPOINT_TIMEOUT_S)
        # The request sets no token limit, because neither `max_tokens` nor
        # `max_completion_tokens` works on every server.
        self._request = {"model": model, "stream": True}

    async def __call__(self, messages: list[ChatMessage]) -> AsyncGenerator[str, None]:
        request = self._request | {"messages": messages}
        # Leaving this block early closes the connection, which also stops generation on the server.
        async with self._client.stream("POST", "chat/completions", json=request) as response:
            response.raise_for_status()
            delta_count = 0
            async for line in response.aiter_lines():
                if delta := _parse_text_delta(line):
                    yield delta
                    if (delta_count := delta_count + 1) == MAX_REPLY_TOKENS:
                        return


def _parse_text_delta(line: str) -> str | None:
    """Return the text delta in a server-sent event `line`, or None if it has none."""
    field, _, data = line.partition(":")
    if field == "data" and data.strip() != "[DONE]":
        match json.loads(data):
            # An error can arrive inside the stream, after the server has sent HTTP status 200.
            case {"error": error} if error:
                raise RuntimeError(f"The language model's server failed: {error}")
            case {"choices": [{"delta": {"content": str(delta)}}]}:
                return delta
    return None
