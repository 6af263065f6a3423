"""Grades the audio of TELEVAL replies for quality, emotion, dialect and text consistency."""

import math
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any

from scoring.neural import NeuralMetric, NeuralScorer
from scoring.results import Record
from scoring.suites.televal.catalogue import NOT_RUN_REASON
from scoring.suites.televal.options import TelevalOptions
from scoring.text.error_rates import EditCounts, count_character_edits, count_word_edits
from scoring.turns.answers import MAX_REPLY_CLIP_S, Answer
from scoring.turns.grade_table import (
    NO_SPEECH_REASON,
    GradeTable,
    build_column_table,
    create_neural_scorer,
    grade_audio_quality,
    select_speech_answers,
)
from scoring.turns.marking import Marking

METRICS_BY_MODEL = {
    NeuralMetric.DNSMOS: ("dnsmos",),
    NeuralMetric.EMOTION: ("emotion_match",),
    NeuralMetric.DIALECT: ("dialect_match",),
}
"""The metrics that depend on each neural model."""
CONSISTENCY_METRICS = ("consistency", "pooled_consistency")
MIN_CHARACTERS_PER_S = {"zh": 2, "en": 6}
"""The minimum assumed speaking rate in each language, which is half the typical rate.

Without it, an agent could pad its audio with silence to shorten the text that `_get_expected_text`
returns.
"""
NO_TRANSCRIBER_REASON = (
    "it requires a transcriber: pass --asr-model to this command or to arena rescore"
)


def grade_speech(
    answers: Sequence[Answer], marking: Marking[TelevalOptions]
) -> Iterator[GradeTable]:
    """Yield a grade table for each speech metric that applies to some of `answers`."""
    neural = create_neural_scorer(marking, marking.options.neural, METRICS_BY_MODEL)
    speech_answers = select_speech_answers(answers, marking)
    emotion_answers = [answer for answer in speech_answers if "emotions" in answer.dialogue.gold]
    dialect_answers = [answer for answer in speech_answers if "dialect" in answer.dialogue.gold]
    # Consistency excludes dialect replies, because ASR errors on a dialect are not the agent's
    # errors.
    non_dialect_answers = [
        answer for answer in speech_answers if "dialect" not in answer.dialogue.gold
    ]
    for metric_names, metric_answers, grade_answers in [
        (
            METRICS_BY_MODEL[NeuralMetric.DNSMOS],
            speech_answers,
            partial(grade_audio_quality, neural=neural),
        ),
        (
            METRICS_BY_MODEL[NeuralMetric.EMOTION],
            emotion_answers,
            partial(_grade_emotions, neural=neural),
        ),
        (
            METRICS_BY_MODEL[NeuralMetric.DIALECT],
            dialect_answers,
            partial(_grade_dialects, neural=neural),
        ),
        (CONSISTENCY_METRICS, non_dialect_answers, partial(_grade_consistency, marking=marking)),
    ]:
        if metric_answers:
            yield grade_answers(metric_answers)
        else:
            marking.skip(metric_names, NOT_RUN_REASON if speech_answers else NO_SPEECH_REASON)


def compute_emotion_match(
    probabilities: Mapping[str, float], acceptable_labels: Sequence[str]
) -> float:
    """Return the highest probability of an acceptable emotion, scaled from 0 to 100.

    `acceptable_labels` has one label from each annotator. Neutral is acceptable only if a majority
    of the annotators chose it.
    """
    keeps_neutral = 2 * acceptable_labels.count("neutral") > len(acceptable_labels)
    return 100 * max(
        probabilities.get(label, 0.0)
        for label in acceptable_labels
        if keeps_neutral or label != "neutral"
    )


def _grade_emotions(answers: Sequence[Answer], neural: NeuralScorer) -> GradeTable:
    predictions = neural.classify_emotions((answer.audio() for answer in answers), len(answers))
    golds: list[Mapping[str, Any]] = [answer.dialogue.gold for answer in answers]
    scores = (
        None if probabilities is None else compute_emotion_match(probabilities, gold["emotions"])
        for probabilities, gold in zip(predictions, golds, strict=True)
    )
    return build_column_table(answers, "emotion_match", scores)


def _grade_dialects(answers: Sequence[Answer], neural: NeuralScorer) -> GradeTable:
    grade_table: GradeTable = {}
    predictions = neural.classify_dialects((answer.audio() for answer in answers), len(answers))
    for answer, probabilities in zip(answers, predictions, strict=True):
        if probabilities is not None:
            predicted_dialect = max(probabilities, key=probabilities.__getitem__, default=None)
            grade_table[answer.dialogue.id] = {
                "dialect_heard": predicted_dialect,
                "dialect_match": predicted_dialect == answer.dialogue.gold["dialect"],
            }
    return grade_table


def _get_expected_text(answer: Answer) -> str:
    """Return the part of the reply's text that its transcribed audio is expected to contain.

    Only the first `MAX_REPLY_CLIP_S` seconds are transcribed, so later text is not counted as an
    error.
    """
    text = answer.text()
    if answer.has_audio() and (span := answer.log.exchanges[-1].agent):
        characters_per_s = max(
            len(text) / span.length_s, MIN_CHARACTERS_PER_S[answer.dialogue.language]
        )
        return text[: math.ceil(characters_per_s * MAX_REPLY_CLIP_S)]
    return text


def _grade_consistency(answers: Sequence[Answer], marking: Marking[TelevalOptions]) -> GradeTable:
    """Return the agreement between each reply's text and the transcript of its audio."""
    if not marking.transcriber:
        marking.skip(CONSISTENCY_METRICS, NO_TRANSCRIBER_REASON)
        return {}
    transcripts = marking.transcribe([answer for answer in answers if answer.has_audio()])
    edits: dict[str, EditCounts] = {}
    for answer in answers:
        count_edits = (
            count_character_edits if answer.dialogue.language == "zh" else count_word_edits
        )
        edits[answer.dialogue.id] = count_edits(
            _get_expected_text(answer), transcripts.get(answer.dialogue.id, "")
        )
    # A reply without text adds nothing to a pooled rate, so an agent could raise that rate by
    # omitting difficult replies.
    if empty_text_count := sum(not edit_counts.reference_length for edit_counts in edits.values()):
        marking.skip(
            ["pooled_consistency"], f"{empty_text_count:,} replies have no text to compare with"
        )
    grade_table: GradeTable = {}
    for sample_id, edit_counts in edits.items():
        row: Record = {
            "consistency": 0.0
            if edit_counts.rate is None
            else round(max(0.0, 100 - 100 * edit_counts.rate), 4),
            "speech_transcript": transcripts.get(sample_id, ""),
        }
        grade_table[sample_id] = (
            row
            if empty_text_count
            else row | {"edits": edit_counts.edit_count, "length": edit_counts.reference_length}
        )
    return grade_table
