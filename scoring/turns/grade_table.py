"""Grade tables, which map dialogue ids to row fields. A missing reply gets the worst grade."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from scoring.neural import NeuralMetric, NeuralScorer, NeuralSettings
from scoring.results import Record
from scoring.turns.answers import Answer
from scoring.turns.marking import Marking
from scoring.turns.rubrics import Case, Rubric

type GradeTable = dict[str, Record]
"""The row fields for some of a run's answers, keyed by dialogue id."""

NO_REPLY_REASON = "The agent gave no reply."
NO_SPEECH_REASON = "no audio reply was requested (see the option speech)"
"""The reason why audio metrics are null in a run that requests only text replies."""
PERCENT_BOUNDS = (0.0, 100.0)
MOS_BOUNDS = (1.0, 5.0)
"""The range of a mean opinion score (MOS)."""


def merge_grade_tables(answers: Sequence[Answer], tables: Sequence[GradeTable]) -> Iterator[Record]:
    """Yield the fields of each answer from all `tables`, as `TurnSuite.mark` must return them."""
    for answer in answers:
        row: Record = {"answered": has_text(answer)}
        for table in tables:
            row |= table.get(answer.dialogue.id, {})
        yield row if row["answered"] else row | {"reason": NO_REPLY_REASON}


def build_grade_table(
    answers: Iterable[Answer], grade_answer: Callable[[Answer], Record]
) -> GradeTable:
    """Return a table with the fields that `grade_answer` gives for each of `answers`."""
    return {answer.dialogue.id: grade_answer(answer) for answer in answers}


def build_column_table(
    answers: Sequence[Answer], name: str, values: Iterable[float | None]
) -> GradeTable:
    """Return a table with one field, `name`, for each answer whose value is not None."""
    return {
        answer.dialogue.id: {name: round(value, 4)}
        for answer, value in zip(answers, values, strict=True)
        if value is not None
    }


def to_percentages(values: Iterable[float | None]) -> Iterator[float | None]:
    """Clip `values` to the range from 0 to 1, and convert them to percentages.

    Without clipping, a negative cosine similarity would score worse than no reply.
    """
    return (None if value is None else 100 * min(1.0, max(0.0, value)) for value in values)


def has_text(answer: Answer) -> bool:
    return bool(answer.text())


def grade_with_judge(
    marking: Marking[Any],
    rubric: Rubric,
    answers: Sequence[Answer],
    build_case: Callable[[Answer], Case],
    has_reply: Callable[[Answer], bool] = has_text,
) -> GradeTable:
    """Grade `answers` on `rubric` with the judge.

    If `has_reply(answer)` is false, the answer gets the lowest grade on each scale, and no request
    is sent to the judge.
    """
    replies = [answer for answer in answers if has_reply(answer)]
    grades = marking.grade(rubric, replies, build_case) if replies else {}
    lowest_grades = {name: float(scale[0]) for name, scale in rubric.scales.items()}
    table = build_grade_table(answers, lambda _: dict(lowest_grades))
    return table | {dialogue_id: grade.to_row_fields() for dialogue_id, grade in grades.items()}


def create_neural_scorer(
    marking: Marking[Any],
    settings: NeuralSettings,
    dependent_metrics: Mapping[NeuralMetric, Sequence[str]],
) -> NeuralScorer:
    """Return the model-based scorer, and record why metrics of unavailable models are null.

    `dependent_metrics` maps each model to the names of the suite's metrics that need it.
    """
    for metric, names in dependent_metrics.items():
        if reason := settings.get_disabled_reason(metric):
            marking.skip(names, reason)
    return NeuralScorer(settings, marking.run_directory / "metrics", marking.progress)


def select_speech_answers(answers: Sequence[Answer], marking: Marking[Any]) -> list[Answer]:
    """Return the answers whose last turn requests audio, and note how many have no audio."""
    speech_answers = [answer for answer in answers if answer.dialogue.turns[-1].wants_audio]
    if silent_count := sum(not answer.has_audio() for answer in speech_answers):
        marking.notes.append(
            f"{silent_count:,} of {len(speech_answers):,} replies do not contain the requested "
            "audio, and get the worst grade on each audio metric."
        )
    return speech_answers


def grade_audio_quality(answers: Sequence[Answer], neural: NeuralScorer) -> GradeTable:
    """Return a table with the DNSMOS score of each answer's audio."""
    clips = (answer.audio() for answer in answers)
    return build_column_table(answers, "dnsmos", neural.compute_dnsmos(clips, len(answers)))
