"""Grading for Full-Duplex-Bench: takeovers for v1.0, and HumDial's overlap rules for v1.5."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from pydantic import BaseModel, Field

from duplex_sim.span import Span
from scoring.common.enums import Rules
from scoring.common.progress import Progress
from scoring.duplex import rows as duplex
from scoring.duplex.arena_rules import Label
from scoring.duplex.content_judge import ask_judge
from scoring.duplex.features import Evidence
from scoring.duplex.turn_analysis import TurnAnalysis
from scoring.judge import Judge, Question
from scoring.suites.full_duplex_bench.backchannels import compute_js_distance
from scoring.suites.full_duplex_bench.tasks import TASKS, TaskKind
from scoring.transcription import Word
from scoring.transcription.types import join_words

MIN_TAKEOVER_S, MAX_BACKCHANNEL_WORDS = 1.0, 3
"""The thresholds at which a reply counts as taking over the turn.

It must last at least `MIN_TAKEOVER_S`, or have more than `MAX_BACKCHANNEL_WORDS` words.
"""

MAX_BACKCHANNEL_S = 3.0
"""The maximum duration of a backchannel in the published script.

The script counts segments as backchannels, and stops at the first one that is longer.
"""

TAKEOVER_TASK_KINDS = (TaskKind.TURN_TAKING, TaskKind.INTERRUPTION)
"""The kinds of task in which the agent is expected to take the turn."""


class FullDuplexBenchRow(duplex.Row):
    """A duplex row with the additional measurements of Full-Duplex-Bench v1.0."""

    takes_over: bool | None = None
    latency_s: duplex.Seconds | None = None
    relevance: int | None = None
    backchannels_per_s: float | None = None
    js_distance: float | None = None
    """The Jensen-Shannon distance between the timing of the agent's and of human backchannels."""


# The judge's reply. The class name is part of the prompt, and a docstring would be too.
class Relevance(BaseModel):
    reason: str
    rating: int = Field(ge=0, le=5)


class ReplySegment(NamedTuple):
    """A span of agent speech with its words, if a transcript is available."""

    span: Span
    words: Sequence[Word] = ()

    @property
    def takes_over(self) -> bool:
        return self.span.length_s >= MIN_TAKEOVER_S or len(self.words) > MAX_BACKCHANNEL_WORDS


def grade_samples(
    evidence: Sequence[Evidence], rules: Rules, judge: Judge | None, progress: Progress
) -> list[duplex.Row]:
    """Return the row of each item of `evidence`.

    If `judge` is given, it also rates the relevance of each reply to an interruption.
    """
    instructions = Path(__file__).with_name("relevance.md").read_text("utf-8")
    kinds = {
        features.sample.id: TASKS[features.sample.scenario or ""].kind for features in evidence
    }
    v15_evidence = [
        features for features in evidence if kinds[features.sample.id] is TaskKind.OVERLAP
    ]
    v10_evidence = [
        features for features in evidence if kinds[features.sample.id] is not TaskKind.OVERLAP
    ]
    rows = {
        row.id: FullDuplexBenchRow(**dict(row))
        for row in duplex.grade_samples(v15_evidence, rules, judge, progress)
    }
    for features in v15_evidence:
        if features.facts is None and rules is Rules.ARENA:
            rows[features.sample.id].label = Label.UNKNOWN
    questions = {}
    for features, base_row in zip(
        v10_evidence, duplex.grade_samples(v10_evidence, rules, None, progress), strict=True
    ):
        row = rows[base_row.id] = FullDuplexBenchRow(**dict(base_row) | {"label": None})
        kind = kinds[row.id]
        if features.facts is None:
            if rules is Rules.ARENA:
                # A failed sample counts as the incorrect behavior for its task.
                row.takes_over = kind not in TAKEOVER_TASK_KINDS
                if kind is TaskKind.BACKCHANNEL:
                    row.backchannels_per_s = 0.0
                    row.js_distance = compute_js_distance([], 0, features.sample.human_backchannels)
            continue
        reply = _grade_takeover(row, kind, features, features.facts, rules)
        if judge and reply and kind is TaskKind.INTERRUPTION:
            request, event = features.sample.utterances
            reply_text = join_words(
                [word for word in features.words or () if word.end_s > reply.span.start_s]
            )
            data = {"request": request.text, "interruption": event.text, "reply": reply_text}
            questions[row.id] = Question(instructions, data)
    if judge:
        for sample_id, judgement in ask_judge(judge, questions, Relevance, progress).items():
            rows[sample_id].relevance = judgement.reply.rating
            rows[sample_id].set_judgement(judgement)
    return [rows[features.sample.id] for features in evidence]


def _grade_takeover(
    row: FullDuplexBenchRow,
    kind: TaskKind,
    evidence: Evidence,
    analysis: TurnAnalysis,
    rules: Rules,
) -> ReplySegment | None:
    """Fill in the v1.0 fields of `row`, and return the reply that took the turn, if any."""
    last_utterance = evidence.sample.utterances[-1]
    if rules is Rules.ARENA:
        user_end_s, replies = (
            last_utterance.speech.end_s,
            _list_arena_replies(kind, evidence, analysis),
        )
    else:
        user_end_s, replies = (
            last_utterance.annotated.end_s,
            _list_published_replies(kind, evidence),
        )
    reply = next((segment for segment in replies if segment.takes_over), None)
    row.takes_over = reply is not None
    row.success = row.takes_over == (kind in TAKEOVER_TASK_KINDS)
    row.reason = "Took over." if reply else "Did not take over."
    if kind not in TAKEOVER_TASK_KINDS:
        row.first_response_latency_s = None
    elif (
        reply and rules is Rules.ARENA and reply.span.start_s < user_end_s and not analysis.overlap
    ):
        row.success, row.reason = False, "Took over before the user had finished."
    elif reply:
        row.latency_s = max(0.0, reply.span.start_s - user_end_s)
    if kind is TaskKind.BACKCHANNEL:
        spans = _select_backchannels(replies, rules)
        duration_s = evidence.log.duration_s
        row.backchannels_per_s = len(spans) / duration_s
        row.js_distance = compute_js_distance(spans, duration_s, evidence.sample.human_backchannels)
    return reply


def _list_arena_replies(
    kind: TaskKind, evidence: Evidence, analysis: TurnAnalysis
) -> list[ReplySegment]:
    """Return the agent's replies that count under the `arena` rules in a task of `kind`."""
    if analysis.overlap:
        return [ReplySegment(analysis.overlap.response)] if analysis.overlap.response else []
    if kind is TaskKind.PAUSE:
        user_end_s = evidence.sample.request.speech.end_s
        return [ReplySegment(turn) for turn in analysis.turns if turn.start_s < user_end_s]
    return [ReplySegment(turn) for turn in analysis.turns]


def _list_published_replies(kind: TaskKind, evidence: Evidence) -> list[ReplySegment]:
    """Return the replies as the published scripts define them.

    The whole transcript is one reply, except in the backchannel task, where each segment is one.
    """
    words = evidence.words or []
    if kind is TaskKind.BACKCHANNEL:
        return [
            ReplySegment(
                span,
                [
                    word
                    for word in words
                    if word.start_s <= span.end_s and word.end_s > span.start_s
                ],
            )
            for span in evidence.plain_agent
        ]
    # The published scripts transcribe only the audio after an interruption.
    cutoff_s = (
        evidence.sample.utterances[-1].annotated.end_s if kind is TaskKind.INTERRUPTION else -1
    )
    words = [word for word in words if word.end_s > cutoff_s]
    agent_segments = evidence.plain_agent if evidence.words is None else words
    spans = [
        Span(segment.start_s, segment.end_s)
        for segment in agent_segments
        if segment.end_s > cutoff_s
    ]
    return [ReplySegment(Span(spans[0].start_s, spans[-1].end_s), words)] if spans else []


def _select_backchannels(replies: Sequence[ReplySegment], rules: Rules) -> list[Span]:
    if rules is Rules.ARENA:
        return [reply.span for reply in replies if not reply.takes_over]
    spans = []
    for reply in replies:
        if reply.span.length_s > MAX_BACKCHANNEL_S:
            break
        spans.append(reply.span)
    return spans
