"""Helpers that shield a blocking call from asyncio cancellation until it has finished."""

import asyncio
from collections.abc import Awaitable, Callable


async def run_to_completion(function: Callable[[], None]) -> None:
    """Run `function` in a thread, and defer any cancellation until it has returned.

    A thread cannot be cancelled. With `asyncio.to_thread`, cleanup after a cancellation would race
    with a thread that is still creating the resources to be cleaned up.
    """
    future = asyncio.get_running_loop().run_in_executor(None, function)
    cancellation = None
    while not future.done():
        try:
            await asyncio.wait([future])
        except asyncio.CancelledError as error:
            cancellation = error
    if cancellation:
        raise cancellation from future.exception()
    future.result()


async def run_with_rollback(
    function: Callable[[], None], rollback: Callable[[], Awaitable[None]]
) -> None:
    """Run `function` to completion, then await `rollback` if it raised or the task was
    cancelled.
    """
    try:
        await run_to_completion(function)
    except BaseException:
        await rollback()
        raise
