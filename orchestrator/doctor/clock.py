"""The check that this machine can send an audio frame every 20 ms.

It applies the lateness thresholds above which the simulator replays a session.
"""

import asyncio
import sys
import time
from collections.abc import Sequence
from pathlib import Path

from duplex_sim.recording import MAX_LATENESS_S, MAX_P95_LATENESS_S, TimingStats
from duplex_sim.transport.tick_scheduler import HALF_TIMER_STEP_S
from orchestrator.doctor.results import DoctorResult
from orchestrator.runs.shard import run_in_real_time

FRAME_S = 0.02
FRAME_COUNT = 150
WARNING_LATENESS_S = MAX_P95_LATENESS_S / 2
"""The p95 lateness above which the check warns.

It is below the replay threshold, because real sessions do more work and have higher lateness.
"""

REMEDIATION = (
    "Stop other work on this machine, leave a core free beside the agents' CPUs, and use neither "
    "a CPU quota nor a burstable virtual machine for the simulator."
)


def check_clock() -> DoctorResult:
    lateness_s: list[float] = []

    async def measure_lateness() -> None:
        started_at = time.monotonic()
        for frame_number in range(1, FRAME_COUNT + 1):
            due_at = started_at + frame_number * FRAME_S
            await asyncio.sleep(due_at - time.monotonic() + HALF_TIMER_STEP_S)
            lateness_s.append(max(0.0, time.monotonic() - due_at))

    run_in_real_time(measure_lateness())
    return assess_lateness(lateness_s)


def assess_lateness(lateness_s: Sequence[float]) -> DoctorResult:
    """Return the check's result for the measured lateness of each frame."""
    timing_stats = TimingStats.from_lateness(lateness_s)
    detail = (
        f"{timing_stats.deadlines} frames were {1000 * timing_stats.late_p95_s:.1f} ms late at "
        f"p95, and {1000 * timing_stats.late_max_s:.1f} ms at most. A session is replayed if "
        f"these exceed {1000 * MAX_P95_LATENESS_S:g} or {1000 * MAX_LATENESS_S:g} ms respectively."
    )
    if timing_stats.is_disturbed:
        return DoctorResult.create_failed(detail, REMEDIATION)
    if timing_stats.late_p95_s > WARNING_LATENESS_S:
        return DoctorResult.create_warning(detail, REMEDIATION)
    return DoctorResult.create_ok(detail)


if __name__ == "__main__":
    Path(sys.argv[1]).write_text(check_clock().model_dump_json())
