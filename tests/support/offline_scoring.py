"""A helper that scores output files as `arena score` does."""

from orchestrator.runs.offline import score_outputs
from scoring.common.enums import Rules
from scoring.common.progress import ignore_progress
from scoring.dataset import Dataset
from scoring.results import read_results
from scoring.settings import Scoring
from tests.support.datasets import load_validated_dataset

HUMDIAL_2026_SCORING = Scoring(rules=Rules.HUMDIAL_2026)


def score_output_files(dataset_path, outputs_path, run_directory, scoring=None):
    """Score `outputs_path` against `dataset_path`, and return the result and the rows."""
    score_outputs(
        load_validated_dataset(dataset_path, True),
        Dataset(outputs_path),
        run_directory,
        scoring or Scoring(),
        ignore_progress,
    )
    return read_results(run_directory)
