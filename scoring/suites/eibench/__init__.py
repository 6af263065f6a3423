"""The HumDial-EIBench suite: three multiple-choice tasks on emotions, and the empathetic reply task
of HumDial Track I.
"""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import numpy as np
from pydantic import Field

from scoring.dataset import Dataset, Findings
from scoring.measures import Measure
from scoring.records import Fields
from scoring.results import Record
from scoring.settings import Scoring
from scoring.statistics import Tally, Total
from scoring.suite import CommaSeparated
from scoring.suites.eibench import loader
from scoring.suites.eibench.loader import CHOICE_TASKS, CONDITIONS, TASKS, EIBenchTask
from scoring.suites.humdial_emotion import grading
from scoring.suites.humdial_emotion.formula import LISTENER_DIMENSIONS, TEXT_EMPATHY_DIMENSION
from scoring.suites.humdial_emotion.loader import SUBMISSION_FORMAT
from scoring.turns.answers import Answer
from scoring.turns.dialogues import Dialogue
from scoring.turns.grade_table import PERCENT_BOUNDS
from scoring.turns.marking import Marking
from scoring.turns.multiple_choice import CHOICE_MEASURES, grade_choice
from scoring.turns.suite import TurnSuite

_CONDITION_METRICS = [f"{name}_accuracy" for name in CONDITIONS]
_MEASURES = {
    **CHOICE_MEASURES,
    **{f"{name}_accuracy": Measure.rate(f"{name}_success") for name in CONDITIONS},
    **grading.MEASURES,
}
_METRICS_BY_TASK: dict[EIBenchTask, list[str]] = {
    **{task: [f"{task}_accuracy", "choice_accuracy"] for task in CHOICE_TASKS},
    "empathy": [TEXT_EMPATHY_DIMENSION, *LISTENER_DIMENSIONS],
}


class EIBenchOptions(grading.EmpathyOptions, frozen=True):
    """The options of the `eibench` suite."""

    tasks: CommaSeparated[EIBenchTask] = Field(TASKS, min_length=1)
    seed: int | None = None
    """The seed that shuffles the options.

    By default they keep the dataset's order, because a recording may read them aloud.
    """
    fields: dict[str, str] = {}  # noqa: RUF012
    """Maps a field that the suite reads to its name in the dataset, if the two differ."""


class EIBench(TurnSuite[EIBenchOptions]):
    """Grades EIBench's multiple-choice tasks, and grades its empathy task as Track I does."""

    name = "eibench"
    layout = "en/task1.jsonl to zh/task4.jsonl, in a directory with EIBench in its name"
    options_type = EIBenchOptions
    scenarios = TASKS
    rated_dimensions = LISTENER_DIMENSIONS
    example = Path(__file__).with_name("example")
    output_form = SUBMISSION_FORMAT

    def recognises(self, dataset: Dataset) -> bool:
        return loader.is_eibench_dataset(dataset)

    def find_samples(
        self, dataset: Dataset, findings: Findings, options: EIBenchOptions
    ) -> Sequence[Dialogue]:
        fields = Fields(loader.FIELD_ALIASES, options.fields)
        return loader.find_items(dataset, findings, fields, options.tasks, options.seed)

    def check_scorable(self, samples: Sequence[Dialogue], scoring: Scoring) -> None:
        empathy_dialogues = [dialogue for dialogue in samples if dialogue.scenario == "empathy"]
        grading.check_judgeable(empathy_dialogues, scoring, self.options(scoring.options))

    def mark(self, answers: Sequence[Answer], marking: Marking[EIBenchOptions]) -> Iterable[Record]:
        dialogues = [answer.dialogue for answer in answers]
        if not {dialogue.gold.get("condition") for dialogue in dialogues} >= CONDITIONS.keys():
            available_metrics = {
                f"{dialogue.gold.get('condition')}_accuracy" for dialogue in dialogues
            }
            missing_metrics = [
                name
                for name in (*_CONDITION_METRICS, "conflict_gap")
                if name not in available_metrics
            ]
            marking.skip(
                missing_metrics, "the items of the conflict task do not include both conditions"
            )
        for task in sorted(set(TASKS) - {dialogue.scenario for dialogue in dialogues}):
            marking.skip(_METRICS_BY_TASK[task], f"the dataset has no item for the {task} task")
        empathy_answers = [answer for answer in answers if answer.dialogue.scenario == "empathy"]
        empathy_rows = iter(grading.grade_dialogues(empathy_answers, marking))
        return [
            next(empathy_rows) if answer.dialogue.scenario == "empathy" else _grade_choice(answer)
            for answer in answers
        ]

    def measures(self, rows: Sequence[Record], options: EIBenchOptions) -> Mapping[str, Measure]:
        return _MEASURES

    def headline(self, scenario: str, options: EIBenchOptions) -> str:
        return "score" if scenario == "empathy" else "success"

    def totals(self, tally: Tally, scoring: Scoring) -> dict[str, Total]:
        task_totals = {
            f"{task}_accuracy": tally.select_strata(scenario=task).total("success")
            for task in CHOICE_TASKS
        }
        condition_totals = {name: tally.total(name) for name in _CONDITION_METRICS}
        agreeing, conflicting = (total.values for total in condition_totals.values())
        empathy_tally = tally.select_strata(scenario="empathy")
        # The mean is unknown if any language is unrated, or if there are no replies.
        means_per_language = [
            grading.compute_dimension_means(empathy_tally.select_strata(language))
            for language in empathy_tally.languages
        ]
        means_per_language = means_per_language or [grading.compute_dimension_means(empathy_tally)]
        return {
            "choice_accuracy": Total(
                np.mean([total.values for total in task_totals.values()], axis=0),
                bounds=PERCENT_BOUNDS,
            ),
            **task_totals,
            **condition_totals,
            "conflict_gap": Total(agreeing - conflicting, bounds=(-100, 100)),
            "unparsed": tally.total("unparsed"),
            **{
                name: Total(
                    np.mean(
                        [language_means[name] for language_means in means_per_language], axis=0
                    ),
                    bounds=grading.GRADE_BOUNDS,
                )
                for name in _METRICS_BY_TASK["empathy"]
            },
        }


def _grade_choice(answer: Answer) -> Record:
    """Grade a multiple-choice answer, and record its success under its condition if it has one."""
    gold = answer.dialogue.gold
    row = grade_choice(answer, str(gold["question"]))
    if condition := gold.get("condition"):
        row |= {"condition": condition, f"{condition}_success": row["success"]}
    return row


SUITE = EIBench()
