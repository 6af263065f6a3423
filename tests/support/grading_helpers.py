"""Helpers that the tests of the turn-based suites share."""

import csv
import json

import numpy as np

from orchestrator.runs.evaluation import validate_dataset
from orchestrator.runs.offline import score_outputs
from scoring.common.progress import ignore_progress
from scoring.dataset import Dataset
from scoring.judge import JudgeSettings
from scoring.results import read_results
from scoring.settings import Scoring
from scoring.statistics import RESAMPLE_COUNT, Stratum, Tally


def create_judge_scoring(server, **options):
    """Return scoring settings that use the fake judge `server` and the suite `options`."""
    return Scoring(judge=JudgeSettings(url=server.url, model="marker"), options=options)


def load_checked_dataset(path, **options):
    """Load and validate the dataset at `path` with the suite `options`."""
    return validate_dataset(path, None, False, ignore_progress, options)


def score_output_files(dataset, outputs, run_directory, judge=None, **options):
    """Score the `outputs` of a system, and return the result and the rows keyed by sample id."""
    scoring = create_judge_scoring(judge, **options) if judge else Scoring(options=options)
    score_outputs(
        load_checked_dataset(dataset, **options),
        Dataset(outputs),
        run_directory,
        scoring,
        ignore_progress,
    )
    result, rows = read_results(run_directory)
    return result, {row["id"]: row for row in rows}


def read_published_table(external_data_directory, name):
    """Return the rows of the published results table `name`."""
    with (external_data_directory / "published" / name).open(encoding="utf-8") as file:
        return list(csv.DictReader(file))


def compute_suite_totals(suite, scenario_summaries):
    """Return the suite's metrics for `scenario_summaries`.

    `scenario_summaries` maps each scenario to its sample count and the means of its measures.
    """
    measures = suite.measures([], suite.options({}))
    sizes, sums, counts = {}, {}, {}
    for scenario, (size, means) in scenario_summaries.items():
        stratum = Stratum(
            "zh" if suite.name == "televal" and "-en" not in scenario else "en", scenario
        )
        sizes[stratum] = size
        counts[stratum] = np.tile(
            [size * (name in means) for name in measures], (1 + RESAMPLE_COUNT, 1)
        )
        sums[stratum] = counts[stratum] * [float(means.get(name, 0)) for name in measures]
    totals = suite.totals(Tally(measures, sizes, sums, counts), Scoring())
    return {name: total.values[0] for name, total in totals.items()}


def find_figure(result, title):
    """Return the only figure of `result` whose title starts with `title`."""
    [figure] = [figure for figure in result.figures if figure.title.startswith(title)]
    return figure


def parse_text_messages(wire_messages):
    """Return the parsed JSON messages among `wire_messages`, without the audio frames."""
    return [json.loads(message) for message in wire_messages if isinstance(message, str)]
