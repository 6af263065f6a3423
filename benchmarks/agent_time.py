"""Measures an agent's time in a live run against HumDial's, and the fraction of events that
land."""

import argparse
import sys
import tempfile
from pathlib import Path

from orchestrator.paths import DEMO_SET
from orchestrator.runs.agent_factory import create_process_agent
from orchestrator.runs.evaluation import (
    Evaluation,
    ValidatedDataset,
    run_evaluations,
    validate_dataset,
)
from orchestrator.runs.supervisor import SupervisorConfig
from scoring.common.enums import Timing
from scoring.common.progress import ignore_progress
from scoring.results import Result
from scoring.settings import PlaybackSettings, Scoring


def compute_humdial_time_s(dataset: ValidatedDataset) -> float:
    """Return the agent time under HumDial's method, which plays every track to its end.

    The total includes the clean track of each sample that has one.
    """
    tracks = (track for sample in dataset.samples for track in (sample.track, sample.clean))
    return sum(track.duration_s for track in tracks if track)


def evaluate_polite_agent(
    dataset: ValidatedDataset,
    output_directory: Path,
    playback_settings: list[PlaybackSettings],
    *flags: str,
) -> list[Result]:
    """Evaluate the polite agent with each of `playback_settings`, concurrently.

    Each run directory is named after its timing mode.
    """
    agent = create_process_agent(
        [sys.executable, "-m", "duplex_sim.agents", "polite", *flags], "polite"
    )
    runs = [
        Evaluation(
            dataset,
            agent,
            output_directory / settings.timing,
            settings,
            Scoring(),
            SupervisorConfig(),
            20,
        )
        for settings in playback_settings
    ]
    return run_evaluations(runs, ignore_progress)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dataset", type=Path, nargs="?", default=DEMO_SET)
    dataset = validate_dataset(parser.parse_args().dataset, None, True, ignore_progress)
    print(f"HumDial plays all the files to the end: {compute_humdial_time_s(dataset):.0f} s")
    playback_settings = [
        PlaybackSettings(),
        PlaybackSettings(timing=Timing.RECORDED, end_early=False),
    ]
    for wait_s in ("1.3", "0.3", "2", "6"):
        with tempfile.TemporaryDirectory() as output_directory:
            anchored, recorded = evaluate_polite_agent(
                dataset, Path(output_directory), playback_settings, "--wait", wait_s
            )
        print(
            f"answers after {wait_s} s: {anchored.sessions.total_s:.0f} s, or "
            f"{anchored.sessions.total_s / compute_humdial_time_s(dataset):.2f} of HumDial's. Of "
            f"{anchored.coverage['landed_rate']} events, {anchored.metrics['landed_rate']:.0f}% "
            f"land ({recorded.metrics['landed_rate']:.0f}% as recorded)"
        )


if __name__ == "__main__":
    main()
