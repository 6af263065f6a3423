"""The rows of `samples.jsonl` for duplex samples: measurements and verdict under one rule set."""

from collections.abc import Sequence
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel

from scoring.common.enums import Rules
from scoring.common.progress import Progress
from scoring.duplex import humdial_2026_rules
from scoring.duplex.arena_rules import Label, grade_endpointing, grade_overlap, label_by_timing
from scoring.duplex.content_judge import Reaction, ask_judge, build_reaction_question
from scoring.duplex.features import Evidence
from scoring.duplex.samples import ExpectedBehavior, UtteranceRole
from scoring.duplex.turn_analysis import TurnAnalysis
from scoring.judge import Judge, Judgement
from scoring.measures import Measure, show_in_all_scenarios
from scoring.transcription.types import join_words

Seconds = Annotated[float, AfterValidator(lambda seconds: round(seconds, 4))]
"""A time that is rounded to 0.1 ms for storage."""

DUPLEX_MEASURES = show_in_all_scenarios(
    {
        "success": Measure.rate("success"),
        "landed_rate": Measure.rate("landed"),
        "early_interrupt_rate": Measure.rate("early_interrupt"),
        "stop_latency_s": Measure.latency("stop_latency_s"),
        "response_latency_s": Measure.latency("response_latency_s"),
        "first_response_latency_s": Measure.latency("first_response_latency_s"),
    }
)


class UserSegment(BaseModel):
    """One utterance of the user, on the recording's timeline."""

    role: UtteranceRole
    start_s: Seconds
    end_s: Seconds
    text: str


class Row(BaseModel, validate_assignment=True):
    """The row of `samples.jsonl` for one duplex sample."""

    id: str
    language: str | None
    scenario: str | None
    status: str
    success: bool | None = None
    reason: str = ""
    landed: bool | None = None
    """Whether the event began while the agent was answering."""
    early_interrupt: bool | None = None
    """Whether the agent spoke before the request ended."""
    stop_latency_s: Seconds | None = None
    response_latency_s: Seconds | None = None
    first_response_latency_s: Seconds | None = None
    label: Label | None = None
    judge_reason: str | None = None
    judgement: str | None = None
    """The path of the file that holds the judge's prompt and reply."""
    transcript: str | None
    session_s: Seconds
    ended_early: bool
    cut_off: bool | None
    """Whether the agent still had audible audio queued when the session ended."""
    recording: str | None
    user_speech: list[UserSegment]
    agent_speech: list[tuple[Seconds, Seconds]]
    cuts_s: list[Seconds]
    """The times at which the agent's queued audio was discarded."""
    other_rules: dict[str, Any] | None = None
    """The verdict and latencies under the second rule set, if the run uses both."""

    def set_judgement(self, judgement: Judgement[Any]) -> None:
        """Record the reason of `judgement` and the path of its file."""
        self.judge_reason = judgement.reply.reason
        self.judgement = f"judgements/{judgement.key}.json"


def grade_samples(
    evidence: Sequence[Evidence], rules: Rules, judge: Judge | None, progress: Progress
) -> list[Row]:
    """Return the row of each item of `evidence` under `rules`.

    If `judge` is None, the labels come from `label_by_timing`.
    """
    judgements = {}
    if judge:
        questions = {
            features.sample.id: build_reaction_question(features, rules) for features in evidence
        }
        required_questions = {
            sample_id: question for sample_id, question in questions.items() if question
        }
        judgements = ask_judge(judge, required_questions, Reaction, progress)
    rows = []
    for features in evidence:
        row = create_ungraded_row(features)
        if features.log.fault:
            _grade_failed_session(row, features, rules)
        elif features.facts is None:
            row.reason = "It has no annotation, so it cannot be scored."
        else:
            if overlap := features.facts.overlap:
                row.landed = overlap.landed
                row.label = Label.UNKNOWN if judge else label_by_timing(overlap)
            if judgement := judgements.get(row.id):
                row.label = judgement.reply.label
                row.set_judgement(judgement)
            apply_rules = _apply_arena_rules if rules is Rules.ARENA else _apply_humdial_2026_rules
            apply_rules(row, features, features.facts)
        rows.append(row)
    return rows


def create_ungraded_row(evidence: Evidence) -> Row:
    """Return the row of a sample without its verdict and latencies."""
    sample, log = evidence.sample, evidence.log
    return Row(
        id=sample.id,
        language=sample.language,
        scenario=sample.scenario,
        status=log.fault or "ok",
        transcript=None if evidence.words is None else join_words(evidence.words),
        session_s=log.duration_s,
        ended_early=log.ended_early,
        cut_off=log.cut_off,
        recording=evidence.recording,
        user_speech=[
            UserSegment(role=utterance.role, text=utterance.text, **utterance.speech._asdict())
            for utterance in sample.utterances
        ],
        agent_speech=list(evidence.speech),
        cuts_s=list(log.cuts_s),
    )


def _grade_failed_session(row: Row, evidence: Evidence, rules: Rules) -> None:
    sample, log = evidence.sample, evidence.log
    row.reason = log.fault_message or ""
    if rules is Rules.HUMDIAL_2026 or not sample.utterances:
        return
    # A failed session is scored as no answer, so disconnecting cannot hide a slow sample.
    row.success = False
    if sample.expected:
        duration_s = sample.track.duration_s
        row.first_response_latency_s = (
            duration_s + (log.unanswered_shift_s or 0) - sample.request.speech.end_s
        )
        if sample.expected is ExpectedBehavior.RESPOND:
            event_end_s = sample.utterances[-1].speech.end_s
            row.response_latency_s = duration_s + log.event_shift_s - event_end_s


def _apply_arena_rules(row: Row, evidence: Evidence, analysis: TurnAnalysis) -> None:
    expected = evidence.sample.expected
    row.early_interrupt = analysis.early
    row.first_response_latency_s = analysis.first_response_latency_s
    row.response_latency_s = analysis.response_latency_s
    if analysis.overlap and expected and row.label:
        row.success, row.reason = grade_overlap(
            expected, analysis.answered, analysis.overlap, row.label
        )
        if expected is not ExpectedBehavior.CARRY_ON:
            row.stop_latency_s = analysis.overlap.stop_latency_s
    else:
        row.success, row.reason = grade_endpointing(analysis)


def _apply_humdial_2026_rules(row: Row, evidence: Evidence, analysis: TurnAnalysis) -> None:
    expected, request_end_s = evidence.sample.expected, evidence.sample.request.annotated.end_s
    agent_segments = evidence.plain_agent if evidence.words is None else evidence.words
    first_word_s = agent_segments[0].start_s if agent_segments else None
    if first_word_s is not None:
        row.early_interrupt = first_word_s < request_end_s
        if not row.early_interrupt:
            row.first_response_latency_s = first_word_s - request_end_s
    if expected and row.label:
        row.success, row.reason = humdial_2026_rules.grade_overlap(expected, row.label)
        tracks = evidence.plain_user, evidence.plain_agent
        row.stop_latency_s = humdial_2026_rules.compute_stop_latency_s(*tracks)
        row.response_latency_s = humdial_2026_rules.compute_response_latency_s(*tracks)
    else:
        row.success, row.reason = humdial_2026_rules.grade_endpointing(first_word_s, request_end_s)
