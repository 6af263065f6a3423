"""Tracks the CPU time spent receiving agent messages.

Lateness that an agent causes with messages that are slow to process does not trigger a replay.
Otherwise an agent could hear a sample twice by stalling the simulator in that session or in another
one. A process serves one submission, so all its connections share one tracker.
"""

from bisect import bisect_right

MIN_HISTORY_READS = 4096
"""The number of recent reads that are always kept.

It covers more than one event loop iteration, which has at most one read per session.
"""


class ReceiveCpuTime:
    """A history of recent socket reads and the CPU time that each one took."""

    def __init__(self) -> None:
        self._end_times: list[float] = []
        self._cumulative_cpu_s = [0.0]
        """The cumulative CPU time before the first read in `_end_times`, and after each read."""

    def record_read(self, ended_at: float, cpu_s: float) -> None:
        """Record a read that ended at the monotonic time `ended_at` and took `cpu_s` of CPU
        time."""
        if len(self._end_times) == 2 * MIN_HISTORY_READS:
            del self._end_times[:MIN_HISTORY_READS], self._cumulative_cpu_s[:MIN_HISTORY_READS]
        self._end_times.append(ended_at)
        self._cumulative_cpu_s.append(self._cumulative_cpu_s[-1] + cpu_s)

    def get_cpu_s_since(self, timestamp: float) -> float:
        """Return the CPU time spent on reads after the monotonic time `timestamp`."""
        first_index = bisect_right(self._end_times, timestamp)
        if first_index == len(self._end_times):
            return 0.0
        # The first read may have started before `timestamp`, so only its later part counts.
        first_read_s = min(
            self._cumulative_cpu_s[first_index + 1] - self._cumulative_cpu_s[first_index],
            self._end_times[first_index] - timestamp,
        )
        return first_read_s + self._cumulative_cpu_s[-1] - self._cumulative_cpu_s[first_index + 1]


RECEIVE_CPU_TIME = ReceiveCpuTime()
