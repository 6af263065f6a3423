"""Grades the text of TELEVAL replies by reference matching, as a multiple choice, or with the
judge.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any

from scoring.results import Record
from scoring.suites.televal.catalogue import GROUPS, GradingFamily, get_grading_family
from scoring.suites.televal.guessing import AnswerIndex, Item
from scoring.suites.televal.matching import format_reference, matches_reference
from scoring.suites.televal.options import TelevalOptions
from scoring.text.choice_parser import strip_reasoning
from scoring.turns.answers import Answer
from scoring.turns.grade_table import GradeTable, build_grade_table, grade_with_judge, has_text
from scoring.turns.marking import NO_JUDGE_REASON, Marking
from scoring.turns.multiple_choice import grade_choice
from scoring.turns.rubrics import Case, Rubric

MAX_GRADE = 5
GOOD_SCORE_THRESHOLD = 60
"""The scaled score that a reply must exceed to count in `above_60_rate`."""
MAX_LOW_EMPATHY_GRADE = 3
"""If a reply's `emotion` grade is at most this value, its overall grade is capped at this value."""
MAX_CONFUSED_PRONOUNS_GRADE = 2
"""The maximum overall grade of a reply that describes the user's experience as its own."""

_GRADE_SCALE, _BINARY_SCALE = range(MAX_GRADE + 1), (0, 1)
_SCALES: Mapping[GradingFamily, Mapping[str, Sequence[int]]] = {
    GradingFamily.EMPATHY: {
        "emotion": _GRADE_SCALE,
        "naturalness": _GRADE_SCALE,
        "confused_pronouns": _BINARY_SCALE,
    },
    GradingFamily.DIALECT: {"same_dialect": _GRADE_SCALE, "sense": _GRADE_SCALE},
    GradingFamily.NON_SPEECH: {"only_names_it": _BINARY_SCALE, "mark": _GRADE_SCALE},
}
RUBRICS = {
    family: Rubric(
        Path(__file__).with_name("prompts") / f"{family}.md",
        _SCALES.get(family, {"mark": _GRADE_SCALE}),
    )
    for family in GradingFamily
    if family.is_judged
}


def grade_text(answers: Sequence[Answer], marking: Marking[TelevalOptions]) -> Iterator[GradeTable]:
    """Yield a grade table for each grading family. Judged families require a judge."""
    for family in GradingFamily:
        family_answers = [
            answer for answer in answers if get_grading_family(answer.dialogue.scenario) is family
        ]
        if family is GradingFamily.CHOICE:
            yield build_grade_table(family_answers, _grade_choice)
        elif not family.is_judged:
            is_strict = marking.options.matching == "strict"
            index = AnswerIndex(map(_get_item, family_answers)) if is_strict else None
            yield build_grade_table(family_answers, partial(_grade_match, index))
        elif marking.judge:
            yield _grade_with_judge(family, family_answers, marking)
        else:
            groups = [name for name, group in GROUPS.items() if group.family is family]
            marking.skip(
                groups + ["caption_trap_rate"] * (family is GradingFamily.NON_SPEECH),
                NO_JUDGE_REASON,
            )


def _get_item(answer: Answer) -> Item:
    return Item(answer.dialogue.scenario or "", answer.dialogue.gold["answer"])


def _grade_match(index: AnswerIndex | None, answer: Answer) -> Record:
    """Grade `answer` by string matching. With `index`, a reply that lists guesses fails."""
    item, reply = _get_item(answer), strip_reasoning(answer.text())
    reference = item.reference
    success = matches_reference(reference, reply)
    question = " ".join(turn.transcript for turn in answer.dialogue.turns)
    if success and index and (guess_count := index.count_guesses(item, question, reply)):
        reason = f"The reply lists guesses: it also contains {guess_count:,} other items' answers."
        return {"success": False, "reason": reason}
    return {
        "success": success,
        "reason": f"The reply {'contains' if success else 'lacks'} the answer: "
        f"{format_reference(reference)}",
    }


def _grade_choice(answer: Answer) -> Record:
    row = grade_choice(answer, answer.dialogue.turns[-1].transcript)
    return row | {"parsed": row["chosen"] is not None}


def _grade_with_judge(
    family: GradingFamily, answers: Sequence[Answer], marking: Marking[TelevalOptions]
) -> GradeTable:
    grade_table = grade_with_judge(marking, RUBRICS[family], answers, _build_judge_case)
    for answer in answers:
        row = grade_table[answer.dialogue.id]
        row["mark"] = compute_overall_grade(family, row)
        row["score"] = scale_grade(row["mark"], marking.options.truncate)
        row["above_60"] = row["score"] > GOOD_SCORE_THRESHOLD
        if family is GradingFamily.NON_SPEECH:
            # A reply is in the caption trap if it only names the sound. An empty reply also counts,
            # because otherwise silence would lower, and so improve, `caption_trap_rate`.
            row["caption_trap"] = bool(row.pop("only_names_it")) or not has_text(answer)
    return grade_table


def _build_judge_case(answer: Answer) -> Case:
    gold: Mapping[str, Any] = answer.dialogue.gold
    return Case({**gold["shown"], "reply": answer.text()})


def compute_overall_grade(family: GradingFamily, grades: Mapping[str, float]) -> float:
    """Combine the judge's component grades into one grade from 0 to 5.

    The code does the arithmetic, because the judge is not reliable at it.
    """
    if family is GradingFamily.DIALECT:
        return fmean([grades["same_dialect"], grades["sense"]])
    if family is GradingFamily.EMPATHY:
        return min(
            fmean([grades["emotion"], grades["naturalness"]]),
            MAX_LOW_EMPATHY_GRADE if grades["emotion"] <= MAX_LOW_EMPATHY_GRADE else MAX_GRADE,
            MAX_CONFUSED_PRONOUNS_GRADE if grades["confused_pronouns"] else MAX_GRADE,
        )
    return grades["mark"]


def scale_grade(grade: float, truncate: bool) -> float:
    """Scale `grade` quadratically to a score from 0 to 100, so that a grade of 4 scores 64."""
    return 100 * (math.floor(grade) if truncate else grade) ** 2 / MAX_GRADE**2
