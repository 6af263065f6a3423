"""Detection of a host that ran out of memory, as opposed to an agent that exceeded its own limit.

The kernel's OOM killer terminates the agent in both cases. Neither Docker nor Kubernetes reports
which case occurred, and if only a child process is killed, the agent can appear to have crashed.
The monitor also works in a container, because a container sees the host's /proc.
"""

import math
import re
import threading
import time
from pathlib import Path

from duplex_sim.errors import PlatformError
from orchestrator.sandboxes.interface import SandboxState, SandboxStatus

PROC_DIRECTORY = Path("/proc")
POLL_INTERVAL_S = 0.05
"""The polling interval.

The kernel reclaims caches for longer than this before it kills a process.
"""
LOW_MEMORY_FRACTION = 0.03
"""Memory counts as low if MemAvailable is below this fraction of MemTotal."""
LOW_MEMORY_WINDOW_S = 30
"""The time after a low memory reading during which an exit can be attributed to the host.

An agent's exit may be detected only when the next session fails.
"""


class HostOomMonitor:
    """Polls the host's available memory in a thread, from construction until `stop` is called."""

    def __init__(self) -> None:
        self._initial_oom_kill_count = _read_oom_kill_count()
        self._last_low_memory_at = -math.inf
        self._stopped = threading.Event()
        threading.Thread(target=self._poll_memory, name="memory", daemon=True).start()

    def check_status(self, status: SandboxStatus) -> SandboxStatus:
        """Return `status`, or raise `PlatformError` if a host OOM probably terminated the agent.

        That is the case if the agent has exited, memory was recently low, and the OOM killer has
        run.
        """
        if status.state in (SandboxState.EXITED, SandboxState.OUT_OF_MEMORY):
            was_memory_low = (
                _is_memory_low()
                or time.monotonic() - self._last_low_memory_at < LOW_MEMORY_WINDOW_S
            )
            if was_memory_low and _read_oom_kill_count() > self._initial_oom_kill_count:
                raise PlatformError(
                    "The machine ran out of memory and killed the agent. This does not count "
                    "against the agent. Free some memory, or set a memory limit that the machine "
                    "can provide."
                )
        return status

    def stop(self) -> None:
        self._stopped.set()

    def _poll_memory(self) -> None:
        while not self._stopped.wait(POLL_INTERVAL_S):
            if _is_memory_low():
                self._last_low_memory_at = time.monotonic()


def _is_memory_low() -> bool:
    available_kib, total_kib = _read_proc_counters("meminfo", "MemAvailable:", "MemTotal:")
    return available_kib < LOW_MEMORY_FRACTION * total_kib


def _read_oom_kill_count() -> int:
    return _read_proc_counters("vmstat", "oom_kill")[0]


def _read_proc_counters(file_name: str, *names: str) -> list[int]:
    """Return the counters `names` from /proc/`file_name`, with 0 for any that the system lacks."""
    try:
        text = (PROC_DIRECTORY / file_name).read_text()
    except OSError:
        text = ""
    matches = (re.search(rf"^{name} +(\d+)", text, re.MULTILINE) for name in names)
    return [int(match[1]) if match else 0 for match in matches]
