"""The thread pool for CPU-bound audio work, sized so that it does not delay the event loop."""

import asyncio
import os
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache
from typing import TypeVar, TypeVarTuple
from weakref import WeakSet

T = TypeVar("T")
Arguments = TypeVarTuple("Arguments")

MAX_AUDIO_THREADS = 8
"""The maximum size of an audio thread pool.

Codecs and Silero release the GIL, but with more threads the Python code between their calls becomes
the bottleneck.
"""

HIGH_LOAD_SESSION_COUNT = 50
"""With at least this many sessions on one core, audio threads run only while the CPU is idle.

With fewer sessions they keep normal priority, because a busy agent on the same core would starve
them.
"""

_HIGH_LOAD_LOOPS: WeakSet[asyncio.AbstractEventLoop] = WeakSet()


def get_usable_cpu_count() -> int:
    """Return the number of CPUs on which this process may run.

    `os.process_cpu_count` does the same, but this package also supports Python 3.11 and 3.12.
    """
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def set_session_count(session_count: int) -> None:
    """Declare how many sessions the running event loop will drive concurrently."""
    if session_count >= HIGH_LOAD_SESSION_COUNT and get_usable_cpu_count() == 1:
        _HIGH_LOAD_LOOPS.add(asyncio.get_running_loop())


def run_in_audio_executor(
    function: Callable[[*Arguments], T], *arguments: *Arguments
) -> "asyncio.Future[T]":
    """Run `function(*arguments)` in the audio thread pool, like `asyncio.to_thread`.

    The pool leaves one core free for the event loop. On a single core under high load, the event
    loop has priority over the pool.
    """
    loop = asyncio.get_running_loop()
    return loop.run_in_executor(_get_thread_pool(loop in _HIGH_LOAD_LOOPS), function, *arguments)


@cache
def _get_thread_pool(is_high_load: bool) -> ThreadPoolExecutor:
    if is_high_load:
        # With two threads, one can compute while the other waits for the disk.
        return ThreadPoolExecutor(2, "audio", _lower_thread_priority)
    return ThreadPoolExecutor(max(1, min(MAX_AUDIO_THREADS, get_usable_cpu_count() - 1)), "audio")


def _lower_thread_priority() -> None:
    """Let the event loop preempt the calling thread immediately, not after its time slice."""
    if sys.platform == "linux":
        # Some sandboxes, such as gVisor, reject this system call.
        with suppress(OSError):
            os.sched_setscheduler(0, os.SCHED_IDLE, os.sched_param(0))
