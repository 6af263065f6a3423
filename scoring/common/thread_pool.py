"""An ordered, bounded parallel map over a thread pool."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor

from duplex_sim.executor import MAX_AUDIO_THREADS


def map_in_threads[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item], advance: Callable[[], None]
) -> Iterator[Result]:
    """Yield `function(item)` for each of `items`, in order, computed in a thread pool.

    `advance` is a progress callback, which is called once for each result. Only a few items are
    pending at a time, so memory use is constant and Ctrl-C stops the iteration quickly.
    """
    thread_count = min(MAX_AUDIO_THREADS, os.process_cpu_count() or 1)
    pending: deque[Future[Result]] = deque()

    def wait_for_oldest() -> Result:
        result = pending.popleft().result()
        advance()
        return result

    with ThreadPoolExecutor(thread_count) as pool:
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) > 2 * thread_count:
                yield wait_for_oldest()
        while pending:
            yield wait_for_oldest()
