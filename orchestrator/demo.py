"""The demo, which evaluates the reference agents concurrently on the bundled synthetic dataset."""

import sys
from pathlib import Path
from typing import Any

from duplex_sim.agents.manners import MANNERS
from orchestrator.paths import DEMO_SET
from orchestrator.runs.agent_factory import create_process_agent
from orchestrator.runs.evaluation import Evaluation, run_evaluations, validate_dataset
from orchestrator.runs.run_directory import check_destination
from orchestrator.runs.supervisor import SupervisorConfig
from scoring.common.progress import Progress
from scoring.report import write_overview
from scoring.settings import PlaybackSettings, Scoring
from scoring.tables.ranking import rank_by_final_score

DEMO_CAVEAT = "The demo set is synthetic speech, and the agents always give the same answer."


def run_demo(output_directory: Path, progress: Progress) -> list[dict[str, Any]]:
    """Evaluate each reference agent in a subdirectory, and return their metrics, best first."""
    check_destination(output_directory / "polite", DEMO_SET)
    dataset = validate_dataset(DEMO_SET, None, False, progress)
    evaluations = [
        Evaluation(
            dataset,
            create_process_agent([sys.executable, "-m", "duplex_sim.agents", name], name),
            output_directory / name,
            PlaybackSettings(),
            Scoring(),
            SupervisorConfig(),
            concurrency=len(dataset.samples),
        )
        for name in MANNERS
    ]
    results = dict(zip(MANNERS, run_evaluations(evaluations, progress), strict=True))
    ranking = rank_by_final_score(
        [{"team": name, **result.metrics} for name, result in results.items()]
    )
    write_overview(
        output_directory,
        [(row["rank"], row["team"], results[row["team"]]) for row in ranking],
        DEMO_CAVEAT,
    )
    return ranking
