"""The suite for HumDial Track I, which measures emotional intelligence."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

from scoring.dataset import Dataset, Findings
from scoring.measures import Measure
from scoring.results import Record
from scoring.settings import Scoring
from scoring.statistics import Tally, Total
from scoring.suites.humdial_emotion import grading, loader
from scoring.suites.humdial_emotion.formula import (
    LISTENER_DIMENSIONS,
    ScoreWeights,
    average_across_languages,
    compute_language_scores,
)
from scoring.suites.humdial_emotion.loader import SUBMISSION_FORMAT, TASKS
from scoring.turns.answers import Answer
from scoring.turns.dialogues import Dialogue
from scoring.turns.marking import NO_JUDGE_REASON, Marking
from scoring.turns.suite import TurnSuite


class EmotionOptions(grading.EmpathyOptions, frozen=True):
    """The options of the `humdial-emotion` suite."""

    for_scoring = (*grading.EmpathyOptions.for_scoring, "weights")

    weights: ScoreWeights = ScoreWeights()


class HumDialEmotion(TurnSuite[EmotionOptions]):
    """Grades Track I's trajectory, reasoning and empathy tasks with a judge and with listeners."""

    name = "humdial-emotion"
    layout = "en/HD-Track1-T1.jsonl, with its audio in en/HD-Track1-T1/"
    options_type = EmotionOptions
    scenarios = TASKS
    rated_dimensions = LISTENER_DIMENSIONS
    example = Path(__file__).with_name("example")
    output_form = SUBMISSION_FORMAT

    def recognises(self, dataset: Dataset) -> bool:
        return loader.is_track_1_dataset(dataset)

    def find_samples(
        self, dataset: Dataset, findings: Findings, options: EmotionOptions
    ) -> Sequence[Dialogue]:
        return loader.find_dialogues(dataset, findings)

    def check_scorable(self, samples: Sequence[Dialogue], scoring: Scoring) -> None:
        grading.check_judgeable(samples, scoring, self.options(scoring.options))

    def mark(self, answers: Sequence[Answer], marking: Marking[EmotionOptions]) -> Iterable[Record]:
        rows = grading.grade_dialogues(answers, marking)
        marking.notes += _describe_missing_tasks([answer.dialogue for answer in answers])
        weighted_listener_dimensions = [
            name
            for name, weight in marking.options.weights
            if weight and name in LISTENER_DIMENSIONS
        ]
        if marking.judge is None:
            marking.skip(["final", "provisional", "trajectory", "reasoning"], NO_JUDGE_REASON)
        elif any(name in marking.not_computed for name in weighted_listener_dimensions):
            marking.skip(["final"], grading.NOT_RATED_REASON)
        return rows

    def measures(self, rows: Sequence[Record], options: EmotionOptions) -> Mapping[str, Measure]:
        return grading.MEASURES

    def headline(self, scenario: str, options: EmotionOptions) -> str:
        return "score"

    def totals(self, tally: Tally, scoring: Scoring) -> dict[str, Total]:
        weights = self.options(scoring.options).weights
        scores = average_across_languages(
            [
                compute_language_scores(
                    grading.compute_dimension_means(tally.select_strata(language)), weights
                )
                for language in tally.languages
            ]
        )
        totals = {
            name: Total(values, bounds=grading.GRADE_BOUNDS) for name, values in scores.items()
        }
        return totals | {"answered_rate": tally.total("answered_rate")}


def _describe_missing_tasks(dialogues: Sequence[Dialogue]) -> Iterator[str]:
    """Yield a note for each language or task that the score requires and the dataset lacks."""
    available_language_tasks = {(dialogue.language, dialogue.scenario) for dialogue in dialogues}
    languages = sorted({language for language, _ in available_language_tasks})
    if len(languages) == 1:
        yield f"The dataset contains only {languages[0]}, but HumDial's score averages en and zh."
    for language in languages:
        if missing := [task for task in TASKS if (language, task) not in available_language_tasks]:
            yield (
                f"There is no {language} sample for {', '.join(missing)}, which the score requires."
            )


SUITE = HumDialEmotion()
