"""Measures each speed goal and its baseline in one run of about 9 minutes.

The run needs Linux, two otherwise idle cores and the `benchmarks` extra. The time to first audio is
measured only if a Docker engine is available, and leaves two small images in it.
"""

import argparse
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
from rich.console import Console
from rich.table import Table

from benchmarks import agent_time, plain_clients, server, sessions
from benchmarks.commands import measure_command
from duplex_sim.protocol import FRAME_S
from orchestrator.images.docker_client import diagnose_engine
from orchestrator.paths import DEMO_SET
from orchestrator.runs.evaluation import validate_dataset
from scoring.common.progress import ignore_progress
from scoring.settings import PlaybackSettings

ADDITIONAL_BENCHMARKS = (
    "agent_time",
    "speech_edges",
    "intervals",
    "scale",
    "choices",
    "adapters",
    "server",
    "drill",
    "cluster",
)


class GoalResult(NamedTuple):
    """One row of the results table."""

    description: str
    measured: str
    baseline: str
    goal: str
    is_met: bool | None
    """Whether the goal was met, or None if it could not be evaluated."""


def measure_live_sessions(work_directory: Path, dataset: Path) -> Iterator[GoalResult]:
    load = sessions.measure_load(
        work_directory, dataset, sessions.CONCURRENCY, sessions.SAMPLES_PER_SLOT
    )
    sessions.print_load(load)
    with sessions.start_known_agent(work_directory, sessions.load_voice_clips(dataset)) as agent:
        [sleep_lateness_ms] = plain_clients.measure_lateness_ms(
            agent, 1, uses_absolute_deadlines=False
        )
        bare_lateness_ms = plain_clients.measure_lateness_ms(
            agent, 400, uses_absolute_deadlines=True
        )
    drift_percent = sleep_lateness_ms[-1] / len(sleep_lateness_ms) / FRAME_S / 10
    p99_lateness_ms = np.percentile(load.late_ms, 99)
    yield GoalResult(
        "Recorded sessions on one core, and p99 frame lateness",
        f"{load.mean_concurrency:.0f}, {p99_lateness_ms:.1f} ms, {load.replays} replays",
        f"Sleeping between frames: 1, drifting {drift_percent:.1f}%. "
        f"Bare websockets, not recorded: 400, {np.percentile(bare_lateness_ms, 99):.1f} ms",
        "400, 5 ms",
        load.mean_concurrency >= 400 and p99_lateness_ms <= 5 and not load.replays,
    )
    for edge in ("onset", "cut"):
        arena_errors, silero_errors = (
            (np.nanmean(errors_ms[edge]), np.nanpercentile(errors_ms[edge], 95))
            for errors_ms in (load.errors_ms, load.silero_errors_ms)
        )
        yield GoalResult(
            f"Error at {edge}s under that load: mean, p95",
            "{:.1f}, {:.1f} ms".format(*arena_errors),
            "Plain Silero: {:.0f}, {:.0f} ms".format(*silero_errors),
            "5, 10 ms",
            arena_errors[0] <= 5 and arena_errors[1] <= 10,
        )


def measure_agent_time_and_analysis(work_directory: Path, dataset: Path) -> Iterator[GoalResult]:
    checked_dataset = validate_dataset(dataset, None, True, ignore_progress)
    [result] = agent_time.evaluate_polite_agent(
        checked_dataset, work_directory, [PlaybackSettings()]
    )
    arena_s, humdial_s = result.sessions.total_s, agent_time.compute_humdial_time_s(checked_dataset)
    has_twins = any(sample.clean for sample in checked_dataset.samples)
    yield GoalResult(
        "Agent time",
        f"{arena_s:.0f} s = {arena_s / humdial_s:.2f}×",
        f"HumDial: {humdial_s:.0f} s" + ", with no clean twins to play" * (not has_twins),
        "0.45×, with clean twins",
        arena_s <= 0.45 * humdial_s if has_twins else None,
    )
    # The import is deferred and this benchmark runs last, because loading PyTorch would distort
    # the other measurements in this process.
    from benchmarks.analysis import measure_speed_factors

    speed_factors = measure_speed_factors(
        dataset, work_directory / PlaybackSettings().timing, work_directory
    )
    print(
        "Analysis, times real time:", {name: round(speed) for name, speed in speed_factors.items()}
    )
    arena_speed, silero_speed = (
        speed_factors["arena, with dataset analysis"],
        speed_factors["silero_vad on ONNX"],
    )
    yield GoalResult(
        "Timing analysis of both sides, times real time",
        f"{arena_speed:,.0f} = {arena_speed / silero_speed:.0f}×",
        f"silero_vad on ONNX: {silero_speed:.0f}",
        "20× its slower TorchScript model, which no longer loads",
        None,
    )


def measure_memory(work_directory: Path, dataset: Path) -> Iterator[GoalResult]:
    clips, peaks_mb = sessions.load_voice_clips(dataset), []
    for sample_count in (200, 1000):
        sessions.write_dataset(
            dataset_directory := work_directory / f"data-{sample_count}", clips, sample_count
        )
        with sessions.start_known_agent(work_directory, clips, over_tcp=True) as port:
            flags = "--url", f"ws://127.0.0.1:{port}", "--concurrency", 100
            peaks_mb.append(
                measure_command(
                    "evaluate",
                    dataset_directory,
                    "--out",
                    work_directory / str(sample_count),
                    *flags,
                ).peak_mb
            )
    small_run_mb, large_run_mb = peaks_mb
    yield GoalResult(
        "Memory of `evaluate`, 1,000 samples, 100 at once",
        f"{large_run_mb:.0f} MB",
        f"200 samples: {small_run_mb:.0f} MB",
        "flat, 1 GB",
        large_run_mb <= min(1.2 * small_run_mb, 1000),
    )


def measure_startup_times(work_directory: Path, dataset: Path) -> Iterator[GoalResult]:
    help_s = statistics.median(measure_command("--help").wall_s for _ in range(11))
    yield GoalResult("`arena --help`", f"{help_s:.2f} s", "", "0.3 s", help_s <= 0.3)
    description, goal = "From a free slot to the first audio, on Docker", "2 s more"
    if problem := diagnose_engine():
        yield GoalResult(description, problem, "", goal, None)
        return
    waits_s, agent_startup_s = server.measure_first_audio(work_directory)
    measured = f"median {np.median(waits_s):.2f} s, worst {max(waits_s):.2f} s"
    yield GoalResult(
        description,
        measured,
        f"The agent's start: {agent_startup_s:.2f} s",
        goal,
        max(waits_s) <= 2 + agent_startup_s,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dataset", type=Path, nargs="?", default=DEMO_SET, help="A duplex dataset.")
    parser.add_argument(
        "--all", action="store_true", help=f"Also run {', '.join(ADDITIONAL_BENCHMARKS)}."
    )
    arguments = parser.parse_args()
    table = Table("", "Measured", "Baseline", "Goal", "", show_lines=True)
    for measure in (
        measure_startup_times,
        measure_live_sessions,
        measure_memory,
        measure_agent_time_and_analysis,
    ):
        with tempfile.TemporaryDirectory() as work_directory:
            for *cells, is_met in measure(Path(work_directory), arguments.dataset):
                table.add_row(*cells, "" if is_met is None else "met" if is_met else "MISSED")
    Console().print(table)
    for name in ADDITIONAL_BENCHMARKS if arguments.all else ():
        print(f"\n{name}", flush=True)
        subprocess.run([sys.executable, "-m", f"benchmarks.{name}"], check=False)


if __name__ == "__main__":
    main()
