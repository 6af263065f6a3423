"""Selects the graded reply of each dialogue, and collects its judge grades and listener ratings."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from statistics import fmean
from typing import Any, Literal

from pydantic import JsonValue

from duplex_sim.errors import InputError
from scoring.common.languages import Language, detect_text_language
from scoring.dataset import normalize_name
from scoring.ratings import Rating
from scoring.results import Record
from scoring.suites.humdial_emotion.formula import (
    LISTENER_DIMENSIONS,
    MAX_GRADE,
    MIN_GRADE,
    REASONING_DIMENSIONS,
    TEXT_EMPATHY_DIMENSION,
    TRAJECTORY_DIMENSIONS,
)
from scoring.turns.answers import Answer
from scoring.turns.dialogues import Dialogue
from scoring.turns.grade_table import NO_REPLY_REASON
from scoring.turns.marking import Marking
from scoring.turns.rubrics import Case, Rubric

type JudgedTurnChoice = Literal["second", "last"]

NEUTRAL_LABELS = {"neutral", "中性", ""}
"""The labels of turns that are not emotional. An unlabelled turn counts as neutral."""

JUDGED_DIMENSIONS_BY_TASK = {
    "trajectory": TRAJECTORY_DIMENSIONS,
    "reasoning": REASONING_DIMENSIONS,
    "empathy": (TEXT_EMPATHY_DIMENSION,),
}
"""The dimensions that the judge grades in each task."""


@cache
def get_rubric(task: str, language: Language) -> Rubric:
    """Return the rubric of `task` in `language`.

    The task `voice` is for a judge that substitutes for listeners.
    """
    scale = (1, 3, 5) if task in ("trajectory", "reasoning") else range(MIN_GRADE, MAX_GRADE + 1)
    prompt = Path(__file__).with_name("prompts") / f"{task}.{language}.md"
    return Rubric(
        prompt, dict.fromkeys(JUDGED_DIMENSIONS_BY_TASK.get(task, LISTENER_DIMENSIONS), scale)
    )


def list_emotional_turns(dialogue: Dialogue) -> list[int]:
    """Return the indices of the turns whose label is not neutral."""
    return [
        index
        for index, turn in enumerate(dialogue.turns)
        if normalize_name(turn.label) not in NEUTRAL_LABELS
    ]


def select_judged_turn(dialogue: Dialogue, turn_choice: JudgedTurnChoice) -> int:
    """Return the index of the turn whose reply is graded.

    A dialogue with too few emotional turns uses its last emotional turn, or else its last turn, so
    that no dialogue is skipped.
    """
    emotional_indices = list_emotional_turns(dialogue)
    if dialogue.scenario != "empathy" or not emotional_indices:
        return len(dialogue.turns) - 1
    return emotional_indices[:2][-1] if turn_choice == "second" else emotional_indices[-1]


@dataclass(frozen=True)
class JudgedReply:
    """An answer with the index of the turn that is graded."""

    answer: Answer
    turn: int

    @property
    def invalid_reason(self) -> str | None:
        """The reason why the reply scores 1 on every dimension, or None if the reply is valid."""
        if not (text := self.answer.text(self.turn)):
            return NO_REPLY_REASON
        if detect_text_language(text) != self.answer.dialogue.language:
            return "The reply is not in the dialogue's language."
        return None

    @property
    def is_rateable(self) -> bool:
        """Whether the reply is valid and has audio, so that a listener can rate it."""
        return self.invalid_reason is None and self.answer.has_audio(self.turn)

    def build_case(self, with_audio: bool) -> Case:
        """Return the dialogue up to the graded turn, and optionally its audio, for the judge."""
        turns = self.answer.dialogue.turns[: self.turn + 1]
        exchanges: list[JsonValue] = [
            {
                "user": turn.transcript,
                "emotion": turn.label or None,
                "reply": self.answer.text(index),
            }
            for index, turn in enumerate(turns)
        ]
        data = {"earlier_turns": exchanges[:-1], "judged_turn": exchanges[-1]}
        return Case(data, [self.answer.audio(self.turn)] if with_audio else [])


def grade_with_judge(
    replies: Sequence[JudgedReply], marking: Marking[Any], with_audio: bool
) -> dict[str, Record]:
    """Return the judge's grades, keyed by dialogue id.

    Each dialogue is graded with the rubric in its own language.
    """
    groups = defaultdict(list)
    for reply in replies:
        dialogue = reply.answer.dialogue
        groups["voice" if with_audio else dialogue.scenario, dialogue.language].append(reply.answer)
    case_builders = {
        reply.answer.dialogue.id: partial(reply.build_case, with_audio) for reply in replies
    }
    return {
        sample_id: grade.to_row_fields()
        for group, answers in groups.items()
        for sample_id, grade in marking.grade(
            get_rubric(*group), answers, lambda answer: case_builders[answer.dialogue.id]()
        ).items()
    }


def average_ratings(replies: Sequence[JudgedReply], ratings: Sequence[Rating]) -> dict[str, Record]:
    """Return the mean ratings of each rated reply, keyed by dialogue id.

    A rating is ignored if it refers to a turn other than the graded turn.
    """
    replies_by_id = {reply.answer.dialogue.local_id: reply for reply in replies}
    ratings_by_dialogue = defaultdict(list)
    for rating in ratings:
        if (reply := replies_by_id.get(rating.sample)) is None:
            raise InputError(
                f"A rating refers to {rating.sample}, which is not an empathy sample of this run."
            )
        if rating.turn in (None, reply.turn + 1) and reply.is_rateable:
            ratings_by_dialogue[reply.answer.dialogue.id].append(rating.marks)
    return {
        sample_id: {"raters": len(reply_ratings)}
        | {
            name: fmean(values)
            for name in LISTENER_DIMENSIONS
            if (values := [grades[name] for grades in reply_ratings if name in grades])
        }
        for sample_id, reply_ratings in ratings_by_dialogue.items()
    }
