"""Grades the text of EchoMind replies: choices, transcriptions and conversation."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from scoring.neural import NeuralScorer
from scoring.results import Record
from scoring.suites.echomind.loader import PROMPT_DIRECTORY
from scoring.suites.echomind.options import EchoMindOptions
from scoring.suites.echomind.scripts import get_cue_family
from scoring.text.error_rates import count_word_edits
from scoring.text.ngram_metrics import compute_bleu, compute_rouge_l
from scoring.turns.answers import Answer
from scoring.turns.grade_table import (
    GradeTable,
    build_column_table,
    build_grade_table,
    grade_with_judge,
    to_percentages,
)
from scoring.turns.marking import NO_JUDGE_REASON, Marking
from scoring.turns.multiple_choice import grade_choice
from scoring.turns.rubrics import Case, Rubric

GRADE_SCALE = range(1, 6)
CONTEXT_FIT, NATURALNESS, COLLOQUIALISM, CUE_USE = JUDGED_DIMENSIONS = (
    "c1_context_fit",
    "c2_naturalness",
    "c3_colloquialism",
    "c4_cue_use",
)
REFERENCE_METRICS = ("bleu", "rouge_l", "meteor", "bertscore", "bertscore_rescaled")
RUBRIC = Rubric(PROMPT_DIRECTORY / "judge-text.md", dict.fromkeys(JUDGED_DIMENSIONS, GRADE_SCALE))
NO_CUES_REASON = "no clip's cue is known: pass --set fields.alternative_cue=NAME"

_CLIP_TERMS = r"\b(?:transcri\w+|audio|clip|recording|speech|speaker|person)\b"
_PREAMBLE = re.compile(
    rf"[^:\n]{{0,60}}{_CLIP_TERMS}[^:\n]{{0,60}}:"
    rf"|\W*the {_CLIP_TERMS}(?: text)? (?:is|says|said|reads)\b",
    re.IGNORECASE,
)


def get_gold(answer: Answer) -> Mapping[str, Any]:
    return answer.dialogue.gold


def get_cue(answer: Answer) -> str | None:
    """Return the vocal cue in the user's clip, or None if it is unknown."""
    return answer.dialogue.turns[0].label or None


def get_grouping_fields(answer: Answer) -> Record:
    """Return the row fields that the figures group by."""
    gold, cue = get_gold(answer), get_cue(answer)
    names = ("version", "task", "script", "variant", "prompt", "question_type")
    return {name: gold[name] for name in names if name in gold} | {
        "cue": cue,
        "cue_family": cue and get_cue_family(cue),
    }


def grade_questions(answers: Sequence[Answer]) -> GradeTable:
    return build_grade_table(
        answers, lambda answer: grade_choice(answer, get_gold(answer)["question"])
    )


def grade_transcriptions(answers: Sequence[Answer], neural: NeuralScorer) -> Iterator[GradeTable]:
    """Yield the grade tables for word errors and for semantic similarity."""
    references = (answer.dialogue.turns[0].transcript for answer in answers)
    pairs = [
        (reference, strip_preamble(answer.text(), reference))
        for answer, reference in zip(answers, references, strict=True)
    ]
    yield {
        answer.dialogue.id: _count_word_errors(*pair)
        for answer, pair in zip(answers, pairs, strict=True)
    }
    yield build_column_table(answers, "semsim", to_percentages(neural.compute_similarity(pairs)))


def strip_preamble(reply: str, reference: str) -> str:
    """Return `reply` without a preamble such as "The speaker says:".

    The preamble is kept if removing it does not reduce the edit distance to `reference`.
    """
    if not (preamble := _PREAMBLE.match(reply)):
        return reply
    return min(
        reply,
        reply[preamble.end() :].strip(),
        key=lambda text: count_word_edits(reference, text).edit_count,
    )


def _count_word_errors(reference: str, transcript: str) -> Record:
    edit_counts = count_word_edits(reference, transcript)
    # The edit count is capped so that insertions cannot make a reply score below silence.
    edits = min(edit_counts.edit_count, edit_counts.reference_length)
    return {
        "reason": f"{edits} of {edit_counts.reference_length} words are wrong.",
        "edits": edits,
        "length": edit_counts.reference_length,
        "utterance_wer": round(100 * edits / edit_counts.reference_length, 4)
        if edit_counts.reference_length
        else None,
    }


def grade_reference_similarity(
    answers: Sequence[Answer], marking: Marking[EchoMindOptions], neural: NeuralScorer
) -> Iterator[GradeTable]:
    """Yield a grade table for each metric that compares a reply with its reference text."""
    answers = [answer for answer in answers if get_gold(answer)["reference"]]
    if not answers:
        marking.skip(REFERENCE_METRICS, "the dataset has no reference replies")
        return
    pairs = [(get_gold(answer)["reference"], answer.text()) for answer in answers]
    values: tuple[Sequence[float | None], ...] = (
        [compute_bleu(*pair) for pair in pairs],
        [compute_rouge_l(*pair) for pair in pairs],
        neural.compute_meteor(pairs),
        neural.compute_bert_score(pairs, rescaled=False),
        neural.compute_bert_score(pairs),
    )
    for name, metric_values in zip(REFERENCE_METRICS, values, strict=True):
        yield build_column_table(answers, name, to_percentages(metric_values))


def grade_text_with_judge(
    answers: Sequence[Answer], marking: Marking[EchoMindOptions]
) -> GradeTable:
    """Return the judge's grades for `JUDGED_DIMENSIONS`, which the benchmark calls C1 to C4.

    `CUE_USE` (C4) is omitted for a clip whose cue is unknown.
    """
    if not marking.judge:
        marking.skip(["conversation", *JUDGED_DIMENSIONS], NO_JUDGE_REASON)
        return {}
    if not any(map(get_cue, answers)):
        marking.skip(["conversation", CUE_USE], NO_CUES_REASON)
    grade_table = grade_with_judge(marking, RUBRIC, answers, _build_judge_case)
    for answer in answers:
        if not get_cue(answer):
            del grade_table[answer.dialogue.id][CUE_USE]
    return grade_table


def _build_judge_case(answer: Answer) -> Case:
    return Case(
        {
            "topic": get_gold(answer)["topic"],
            "user_words": answer.dialogue.turns[0].transcript,
            "cue": get_cue(answer),
            "reply": answer.text(),
        }
    )
