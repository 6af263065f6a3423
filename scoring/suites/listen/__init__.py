"""The LISTEN suite, which tests whether an agent infers emotion from the voice or only from the
words.
"""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Annotated

import numpy as np
from pydantic import AfterValidator, Field

from scoring.dataset import Dataset, Findings
from scoring.figures import Figure
from scoring.measures import Measure
from scoring.records import Fields
from scoring.results import Record, Result
from scoring.settings import Scoring
from scoring.statistics import Tally, Total
from scoring.suite import CommaSeparated, Options
from scoring.suites.listen import loader
from scoring.suites.listen.class_metrics import compute_label_totals, create_label_measures
from scoring.suites.listen.experiments import AUDIO_EXPERIMENTS, EXPERIMENTS
from scoring.suites.listen.figures import CUE_FOLLOWING_TITLES, build_figures
from scoring.text.labels import EMOTIONS, normalize_label
from scoring.turns.answers import Answer
from scoring.turns.dialogues import Dialogue
from scoring.turns.grade_table import PERCENT_BOUNDS
from scoring.turns.marking import Marking
from scoring.turns.multiple_choice import CHANCE_MEASURE, CHOICE_MEASURES, grade_choice
from scoring.turns.suite import TurnSuite

_MEASURES = CHOICE_MEASURES | {
    "follows_voice": Measure.rate("follows", "voice"),
    "follows_words": Measure.rate("follows", "words"),
    "uniform_baseline": CHANCE_MEASURE,
}


def _normalize_experiment_names(names: Sequence[str]) -> tuple[str, ...]:
    """Return the experiments in `names` with their standard spelling and order."""
    requested = {name.lower() for name in names}
    if unknown := sorted(requested - {name.lower() for name in EXPERIMENTS}):
        raise ValueError(f"{unknown[0]!r} is not one of {', '.join(EXPERIMENTS)}")
    return tuple(name for name in EXPERIMENTS if name.lower() in requested)


class ListenOptions(Options, frozen=True, coerce_numbers_to_str=True):
    """The options of the `listen` suite."""

    runs: Annotated[CommaSeparated[str], AfterValidator(_normalize_experiment_names)] = Field(
        tuple(EXPERIMENTS), min_length=1
    )
    """The names of the experiments to run."""
    seed: int = 0
    """The seed that shuffles each question's options."""
    fields: dict[str, str] = {}  # noqa: RUF012
    """Maps a field that the suite reads to its name in the dataset, if the two differ."""


class Listen(TurnSuite[ListenOptions]):
    """Grades LISTEN's multiple-choice questions, with one scenario for each experiment."""

    name = "listen"
    layout = "Parquet or JSONL rows with an experiment_type, choices and audio"
    options_type = ListenOptions
    scenarios = tuple(EXPERIMENTS)
    example = Path(__file__).with_name("example")

    def recognises(self, dataset: Dataset) -> bool:
        return loader.is_listen_dataset(dataset)

    def find_samples(
        self, dataset: Dataset, findings: Findings, options: ListenOptions
    ) -> Sequence[Dialogue]:
        fields = Fields(loader.FIELD_ALIASES, options.fields)
        return loader.find_questions(dataset, findings, fields, options.runs, options.seed)

    def mark(self, answers: Sequence[Answer], marking: Marking[ListenOptions]) -> Iterable[Record]:
        available_experiments = {answer.dialogue.scenario for answer in answers}
        if missing := [name for name in AUDIO_EXPERIMENTS if name not in available_experiments]:
            marking.skip(
                ["final"],
                "it requires all seven experiments with audio, and the run lacks "
                f"{', '.join(missing)}",
            )
        if not any("words" in answer.dialogue.gold for answer in answers):
            marking.skip(CUE_FOLLOWING_TITLES, "no item's words and voice conflict")
        return map(_grade_answer, answers)

    def measures(self, rows: Sequence[Record], options: ListenOptions) -> Mapping[str, Measure]:
        return _MEASURES | create_label_measures(rows)

    def totals(self, tally: Tally, scoring: Scoring) -> dict[str, Total]:
        accuracies = [
            tally.select_strata(scenario=experiment).compute_mean("success")
            for experiment in AUDIO_EXPERIMENTS
        ]
        return {
            "final": Total(np.mean(accuracies, axis=0), bounds=PERCENT_BOUNDS),
            **{name: tally.total(name) for name in (*CUE_FOLLOWING_TITLES, "unparsed")},
        }

    def scenario_totals(self, tally: Tally, scoring: Scoring) -> dict[str, Total]:
        return compute_label_totals(tally) if tally.sample_count else {}

    def figures(
        self, result: Result, rows: Sequence[Record], options: ListenOptions
    ) -> list[Figure]:
        return list(build_figures(result, rows))


def _grade_answer(answer: Answer) -> Record:
    """Grade a choice by emotion label, and record whether it follows the voice or the words."""
    options = answer.dialogue.gold["options"]
    assert isinstance(options, list)
    labels = {str(option): normalize_label(str(option)) for option in options}
    aliases = {
        alias: option
        for option, label in labels.items()
        for alias in (label, *EMOTIONS.get(label, ()))
    }
    row = grade_choice(answer, aliases=aliases)
    row |= {key: labels.get(row[key]) for key in ("expected", "chosen")}
    if text_emotion := answer.dialogue.gold.get("words"):
        row["follows"] = {row["expected"]: "voice", text_emotion: "words"}.get(
            row["chosen"], "neither"
        )
    return row


SUITE = Listen()
