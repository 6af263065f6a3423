"""Grades Track I dialogues with the judge and with listeners' ratings.

An invalid reply gets the minimum grade, 1.
"""

from collections.abc import Sequence
from statistics import fmean
from typing import Any, ClassVar

import numpy as np

from duplex_sim.errors import InputError
from scoring.measures import Measure
from scoring.ratings import read_run_ratings, write_run_ratings
from scoring.results import Record
from scoring.settings import Scoring
from scoring.statistics import FloatArray, Tally
from scoring.suite import Options
from scoring.suites.humdial_emotion.formula import (
    DIMENSIONS,
    LISTENER_DIMENSIONS,
    MAX_GRADE,
    MIN_GRADE,
)
from scoring.suites.humdial_emotion.replies import (
    JUDGED_DIMENSIONS_BY_TASK,
    JudgedReply,
    JudgedTurnChoice,
    average_ratings,
    grade_with_judge,
    list_emotional_turns,
    select_judged_turn,
)
from scoring.turns.answers import Answer
from scoring.turns.dialogues import Dialogue
from scoring.turns.marking import NO_JUDGE_REASON, Marking

GRADE_BOUNDS = (MIN_GRADE, MAX_GRADE)
NOT_RATED_REASON = "listeners have not rated the replies yet"
MEASURES = {
    "score": Measure.amount("score", GRADE_BOUNDS),
    **{
        name: Measure.amount(name, GRADE_BOUNDS)
        for name in DIMENSIONS
        if name not in LISTENER_DIMENSIONS
    },
    "answered_rate": Measure.rate("answered"),
    # Listeners may rate only a subset of the replies, and a reply that cannot be rated gets
    # `MIN_GRADE`. `heard_share` is therefore measured separately: it is the fraction of replies
    # that can be rated.
    **{name: Measure.amount(name).as_hidden() for name in LISTENER_DIMENSIONS},
    "heard_share": Measure(
        lambda row: row["rateable"] if row.get("heard_by") else None
    ).as_hidden(),
}


class EmpathyOptions(Options, frozen=True):
    """The options of the empathy task, which Track I and EIBench share."""

    for_scoring: ClassVar[tuple[str, ...]] = ("judged_turn", "stand_in")

    judged_turn: JudgedTurnChoice = "second"
    """The emotional turn of an empathy dialogue whose reply is graded."""
    stand_in: bool = False
    """Whether the judge grades the reply audio as a substitute for human listeners.

    Its grades apply only until listeners' ratings exist.
    """


def check_judgeable(
    dialogues: Sequence[Dialogue], scoring: Scoring, options: EmpathyOptions
) -> None:
    """Raise `InputError` if the judge settings or the annotations do not allow grading."""
    if options.stand_in and not scoring.judge:
        raise InputError("The option stand_in requires a judge that accepts audio.")
    unannotated_ids = [
        dialogue.id
        for dialogue in dialogues
        if not all(turn.transcript for turn in dialogue.turns)
        or not any(turn.label for turn in dialogue.turns)
    ]
    if scoring.judge and unannotated_ids:
        raise InputError(
            "The judge requires the transcript and the emotion of each turn, and "
            f"{len(unannotated_ids):,} dialogues lack them, such as {unannotated_ids[0]}. Use the "
            "organisers' copy of the dataset."
        )


def grade_dialogues(answers: Sequence[Answer], marking: Marking[Any]) -> list[Record]:
    """Return one row of grades for each answer. `marking.options` must be `EmpathyOptions`."""
    turn_choice = marking.options.judged_turn
    replies = [
        JudgedReply(answer, select_judged_turn(answer.dialogue, turn_choice)) for answer in answers
    ]
    tasks = dict.fromkeys(answer.dialogue.scenario for answer in answers)
    text_grades = {}
    if marking.judge:
        text_grades = grade_with_judge(
            [reply for reply in replies if not reply.invalid_reason], marking, with_audio=False
        )
    else:
        marking.skip(
            [name for task in tasks for name in JUDGED_DIMENSIONS_BY_TASK[task]], NO_JUDGE_REASON
        )
    empathy_replies = [reply for reply in replies if reply.answer.dialogue.scenario == "empathy"]
    audio_grades = _grade_audio(empathy_replies, marking) if empathy_replies else {}
    required_turn_count = 2 if turn_choice == "second" else 1
    if short_dialogue_count := sum(
        len(list_emotional_turns(reply.answer.dialogue)) < required_turn_count
        for reply in empathy_replies
    ):
        marking.notes.append(
            f"{short_dialogue_count:,} empathy dialogues have too few emotional turns. Their last "
            "emotional turn is judged, or else their last turn."
        )
    rows = []
    for reply in replies:
        dialogue = reply.answer.dialogue
        row: Record = {"reason": reply.invalid_reason or "", "answered": not reply.invalid_reason}
        if marking.judge:
            dimensions = JUDGED_DIMENSIONS_BY_TASK[dialogue.scenario]
            row |= text_grades.get(dialogue.id) or dict.fromkeys(dimensions, MIN_GRADE)
            row["score"] = fmean(row[name] for name in dimensions)
        rows.append(row | audio_grades.get(dialogue.id, {}))
    return rows


def compute_dimension_means(tally: Tally) -> dict[str, FloatArray]:
    """Return the mean of each dimension over all dialogues in `tally`, which has one language.

    Replies that cannot be rated count as `MIN_GRADE` in the listener dimensions.
    """
    dimension_means = {name: tally.compute_mean(name) for name in DIMENSIONS}
    rateable_fraction = tally.compute_mean("heard_share")
    for name in LISTENER_DIMENSIONS:
        dimension_means[name] = MIN_GRADE + np.where(
            rateable_fraction == 0, 0, rateable_fraction * (dimension_means[name] - MIN_GRADE)
        )
    return dimension_means


def _grade_audio(
    replies: Sequence[JudgedReply], marking: Marking[EmpathyOptions]
) -> dict[str, Record]:
    """Return the row fields that describe each reply's audio, keyed by dialogue id."""
    rateable_replies = [reply for reply in replies if reply.is_rateable]
    judge_grades = (
        grade_with_judge(rateable_replies, marking, with_audio=True)
        if marking.options.stand_in
        else {}
    )
    grade_source, audio_grades = None, {}
    if (ratings := read_run_ratings(marking.run_directory)) is not None:
        grade_source, audio_grades = "listeners", average_ratings(replies, ratings)
        # Each rating is stored with its turn, so that it stays with the rated reply if a rescore
        # grades another turn.
        turn_numbers = {reply.answer.dialogue.local_id: reply.turn + 1 for reply in replies}
        ratings_with_turns = [
            rating.model_copy(update={"turn": rating.turn or turn_numbers[rating.sample]})
            for rating in ratings
        ]
        write_run_ratings(marking.run_directory, ratings_with_turns)
        marking.notes.append(
            f"Listeners rated {len(audio_grades):,} of {len(rateable_replies):,} spoken replies."
        )
    elif marking.options.stand_in:
        grade_source = "judge"
        audio_grades = {
            dialogue_id: {name: grade[name] for name in LISTENER_DIMENSIONS}
            for dialogue_id, grade in judge_grades.items()
        }
        marking.notes.append(
            "A judge substitutes for listeners, so this is not the official score."
        )
    else:
        marking.skip(LISTENER_DIMENSIONS, NOT_RATED_REASON)
    fields = {}
    for reply in replies:
        dialogue_id = reply.answer.dialogue.id
        row: Record = {
            "judged_turn": reply.turn + 1,
            "rateable": reply.is_rateable,
            "heard_by": grade_source,
        }
        if dialogue_id in judge_grades:
            row |= {
                f"judge_{name}": judge_grades[dialogue_id][name] for name in LISTENER_DIMENSIONS
            }
            row["voice_reason"] = judge_grades[dialogue_id]["judge_reason"]
        elif not reply.invalid_reason and not reply.is_rateable:
            row["reason"] = "The reply has no speech."
        fields[dialogue_id] = row | audio_grades.get(dialogue_id, {})
    return fields
