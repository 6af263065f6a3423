"""Background polling of a source that is slow or can hang, for callers that must not block."""

import logging
import math
import time
from collections.abc import Callable
from concurrent.futures import Future

from duplex_sim.errors import PlatformError
from scoring.endpoint import run_in_background

log = logging.getLogger(__name__)


class BackgroundPoller[T]:
    """Caches the result of `read`, and refreshes it in the background at most every `interval_s`.

    Only a call of `get_latest` starts a read, and only one read runs at a time. `subject` names the
    value in log messages. A value expires after `stale_after_s`, and `now_s` is the clock function.
    """

    def __init__(
        self,
        subject: str,
        read: Callable[[], T],
        interval_s: float,
        stale_after_s: float = math.inf,
        now_s: Callable[[], float] = time.monotonic,
    ) -> None:
        self._subject, self._read, self._now_s = subject, read, now_s
        self._interval_s, self._stale_after_s = interval_s, stale_after_s
        self._pending_read: Future[None] | None = None
        self._next_read_at = -math.inf
        self._latest: tuple[float, T | None] = (-math.inf, None)
        self._last_error_message: str | None = None

    def get_latest(self) -> T | None:
        """Return the cached value, or None before the first read, after a failed read,
        or if stale.
        """
        now_s = self._now_s()
        if now_s >= self._next_read_at and (
            self._pending_read is None or self._pending_read.done()
        ):
            self._pending_read = run_in_background(self._refresh_value)
        read_at, value = self._latest
        return value if now_s - read_at <= self._stale_after_s else None

    def _refresh_value(self) -> None:
        value, error_message = None, None
        try:
            value = self._read()
        except Exception as error:
            error_message = str(error)
            if error_message != self._last_error_message:
                is_bug = not isinstance(error, PlatformError | OSError)
                log.warning("%s is unknown. %s", self._subject, error_message, exc_info=is_bug)
        now_s = self._now_s()
        self._latest = (now_s, value)
        self._last_error_message = error_message
        self._next_read_at = now_s + self._interval_s
