"""The interface between a conversation and its models. Each model can be replaced."""

import asyncio
from collections.abc import AsyncGenerator, Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, TypeAlias, TypeVar

from duplex_sim.audio import Audio
from duplex_sim.executor import MAX_AUDIO_THREADS, get_usable_cpu_count

T = TypeVar("T")
ChatMessage: TypeAlias = dict[str, str]
"""A chat message with the keys `role` and `content`."""

TTS_SAMPLE_RATE_HZ = 22_050
"""The sample rate of the baseline's synthesized speech."""
MAX_REPLY_TOKENS = 256
INFERENCE_THREAD_COUNT = max(1, min(MAX_AUDIO_THREADS, get_usable_cpu_count()) - 1)
"""The thread count within one inference step. One core stays free to process incoming audio."""

_inference_executor = ThreadPoolExecutor(1, "models")


@dataclass(frozen=True)
class CascadeModels:
    """The models of the cascade. All sessions share them, so they keep no state between calls."""

    create_vad: Callable[[], Callable[[Audio], bool]]
    """Creates the VAD of one session, which returns for each frame whether it contains speech."""
    transcribe: Callable[[Audio], Awaitable[str]]
    generate_reply: Callable[[list[ChatMessage]], AsyncGenerator[str, None]]
    synthesize: Callable[[str], Awaitable[Audio]]


async def run_inference_step(function: Callable[..., T], *arguments: Any) -> T:
    """Run `function(*arguments)` on the inference thread, which all sessions share in FIFO order.

    Cancelling the caller removes a queued step. A running step cannot be stopped, so keep each step
    short, such as one token or one sentence.
    """
    return await asyncio.get_running_loop().run_in_executor(
        _inference_executor, function, *arguments
    )


def configure_torch() -> tuple[str, str]:
    """Set PyTorch's thread count, and return the device and the dtype that is fastest on it."""
    import torch

    torch.set_num_threads(INFERENCE_THREAD_COUNT)
    return ("cuda", "auto") if torch.cuda.is_available() else ("cpu", "float32")
