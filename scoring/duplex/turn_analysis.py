"""Turn analysis for the `arena` rules: the agent's turns, overlaps with the user, and latencies."""

from collections.abc import Sequence
from dataclasses import dataclass

from duplex_sim.recording import SessionLog
from duplex_sim.session.event_scheduler import TURN_GAP_S
from duplex_sim.span import Span
from scoring.duplex.samples import DuplexSample, ExpectedBehavior, Utterance

RESTART_GAP_S = 0.25
"""The minimum silence that ends a turn if the agent cut its answer and waited for the event to end.
"""

MAX_FADE_S = 0.3
"""The time for which an agent may fade out after `audio.clear`."""

MIN_TURN_S = 0.15
"""A shorter sound is treated as a click, not as speech."""

MIN_ANSWER_S = 0.25
"""An answer must continue this long after the request ends. An echo of the request does not."""

MAX_RESPONSE_OVERLAP_S = 0.3
"""A response may begin this long before the event ends, as human responses do."""

MAX_REACTION_S = 1.5
"""A turn that ends between the event's start and this long after its end was stopped by the event.
"""

JUDGE_EXCERPT_S = 5.0
"""The duration of agent speech that a content judge reads, which is one or two sentences."""


@dataclass(frozen=True)
class Overlap:
    """The agent's reaction to an event that was meant to overlap its answer."""

    event: Span
    anchored: bool
    """Whether the event was timed relative to the start of the agent's answer."""
    landed: bool
    """Whether the event began while the agent was answering."""
    stop_latency_s: float | None
    """The time from the event's start until the agent stopped, or None if it was not answering."""
    yielded: bool
    """Whether every turn that began before the response ended within the reaction time."""
    abandoned: bool
    """Whether the agent stopped its answer before it was complete.

    That is so if `audio.clear` cut the answer after the event began, or if the answer ended within
    the reaction time and its end had not been sent ahead of playback.
    """
    response: Span | None
    """The first turn that starts at the end of the event or later."""
    new_turn: Span | None
    """The response or, if there is none, a turn that began during the event."""
    carried_on: bool
    """Whether the agent continued its answer after the event and after any `audio.clear`."""

    @property
    def excerpt(self) -> Span:
        """The span that a content judge labels.

        It starts at `new_turn`, or else at the event's end.
        """
        start_s = self.new_turn.start_s if self.new_turn else self.event.end_s
        return Span(start_s, start_s + JUDGE_EXCERPT_S)


@dataclass(frozen=True)
class TurnAnalysis:
    """The agent's turns in one session, and their timing relative to the user's speech."""

    turns: Sequence[Span]
    early: bool
    """Whether the agent started to speak before the request ended."""
    answered: bool
    """Whether the agent answered the request. If there is an event, the answer must precede it."""
    first_response_latency_s: float | None
    response_latency_s: float | None
    overlap: Overlap | None
    """The reaction to the event, or None if the sample has no overlapping event."""


def analyze_turns(
    sample: DuplexSample, speech: Sequence[Span], abrupt_ends_s: Sequence[float], log: SessionLog
) -> TurnAnalysis:
    """Analyze the agent's `speech` segments. All times must be on the recording's timeline."""
    event = sample.utterances[-1] if sample.has_overlap_event else None
    turns = _merge_into_turns(speech, [*log.cuts_s, *abrupt_ends_s], event)
    request_end_s = sample.request.speech.end_s
    early = bool(turns) and turns[0].start_s < request_end_s
    first_speech_s = turns[0].start_s if turns else log.duration_s
    first_latency_s = None if early else max(0.0, first_speech_s - request_end_s)
    if event is None:
        return TurnAnalysis(turns, early, bool(turns), first_latency_s, None, None)

    # If a follow-up precedes the event, the relevant answer is the one to the follow-up.
    prompt_end_s = sample.utterances[-2].speech.end_s
    answered = any(
        turn.start_s <= event.speech.start_s and turn.end_s > prompt_end_s + MIN_ANSWER_S
        for turn in turns
    )
    overlap = _analyze_overlap(turns, event, abrupt_ends_s, log)
    response_latency_s = None
    if overlap.response and sample.expected is not ExpectedBehavior.CARRY_ON:
        response_latency_s = max(0.0, overlap.response.start_s - event.speech.end_s)
    elif sample.expected is ExpectedBehavior.RESPOND:
        response_latency_s = max(0.0, log.duration_s - event.speech.end_s)
    return TurnAnalysis(turns, early, answered, first_latency_s, response_latency_s, overlap)


def _merge_into_turns(
    speech: Sequence[Span], cuts_s: Sequence[float], event: Utterance | None
) -> list[Span]:
    """Merge `speech` segments into turns, split where the agent restarted after `event`."""
    turns: list[Span] = []
    for span in speech:
        if turns:
            previous_turn = turns[-1]
            gap_s = span.start_s - previous_turn.end_s
            is_restart = (
                event is not None
                and gap_s >= RESTART_GAP_S
                and span.start_s
                >= event.speech.end_s - MAX_RESPONSE_OVERLAP_S
                > previous_turn.start_s
                and any(
                    max(previous_turn.end_s - MAX_FADE_S, event.sound_start_s)
                    <= cut_s
                    <= span.start_s
                    for cut_s in cuts_s
                )
            )
            if gap_s <= TURN_GAP_S and not is_restart:
                turns[-1] = Span(previous_turn.start_s, span.end_s)
                continue
        turns.append(span)
    return [turn for turn in turns if turn.length_s >= MIN_TURN_S]


def _analyze_overlap(
    turns: Sequence[Span],
    event_utterance: Utterance,
    abrupt_ends_s: Sequence[float],
    log: SessionLog,
) -> Overlap:
    event = event_utterance.speech
    response_from_s = max(event.end_s - MAX_RESPONSE_OVERLAP_S, event.start_s)
    reaction_deadline_s = event.end_s + MAX_REACTION_S
    earlier_turns = [turn for turn in turns if turn.start_s <= event.start_s]
    later_turns = turns[len(earlier_turns) :]
    response = next((turn for turn in later_turns if turn.start_s >= response_from_s), None)
    pre_response_turns = [
        turn for turn in turns if response is None or turn.start_s < response.start_s
    ]
    # A turn that reaches the end of the recording was not observed to stop.
    stop_deadline_s = min(reaction_deadline_s, log.duration_s - RESTART_GAP_S)

    stop_latency_s, abandoned, carried_on = None, False, False
    if earlier_turns:
        end_s = earlier_turns[-1].end_s
        # A cut in the pause after a turn's last word shows that the agent had more audio queued.
        until_s = min([end_s + TURN_GAP_S, *(turn.start_s for turn in later_turns)])
        cuts_s = [
            cut_s for cut_s in log.cuts_s if event_utterance.sound_start_s <= cut_s <= until_s
        ]
        # A fast agent may stop at the breath before the event's first word.
        stops_s = cuts_s or [
            at_s for at_s in abrupt_ends_s if event_utterance.sound_start_s <= at_s <= end_s
        ]
        if end_s > event.start_s or stops_s:
            stop_s = end_s if end_s > event.start_s else stops_s[0]
            stop_latency_s = max(0.0, stop_s - event.start_s)
            last_word_s = end_s - MIN_TURN_S
            was_end_sent_ahead = any(
                span.start_s <= last_word_s <= span.end_s for span in log.sent_ahead
            )
            abandoned = bool(cuts_s) or (end_s <= stop_deadline_s and not was_end_sent_ahead)
            if cuts_s:
                carried_on = end_s > max(stop_deadline_s, cuts_s[-1] + MAX_FADE_S)
            else:
                carried_on = end_s > event.end_s and not abandoned
    return Overlap(
        event=event,
        anchored=log.unanswered_shift_s is not None,
        landed=stop_latency_s is not None,
        stop_latency_s=stop_latency_s,
        yielded=all(turn.end_s <= stop_deadline_s for turn in pre_response_turns),
        abandoned=abandoned,
        response=response,
        new_turn=response or next(iter(later_turns), None),
        carried_on=carried_on,
    )
