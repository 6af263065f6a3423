"""The `humdial-2026` rules, which reproduce the published scripts, including their flaws."""

from collections.abc import Sequence
from statistics import fmean

from duplex_sim.span import Span, merge_spans
from scoring.duplex.arena_rules import Label, Verdict
from scoring.duplex.samples import ExpectedBehavior

USER_GAP_S, AGENT_GAP_S = 0.6, 0.5
"""The published scripts merge the speech segments of each speaker across gaps up to this long."""


def compute_stop_latency_s(user: Sequence[Span], agent: Sequence[Span]) -> float:
    """Return the mean duration of all overlaps between user and agent, or 0 if there is none."""
    replies = merge_spans(agent, AGENT_GAP_S)
    overlap_durations_s = [
        utterance.compute_overlap_s(reply)
        for utterance in merge_spans(user, USER_GAP_S)
        for reply in replies
    ]
    return fmean([length_s for length_s in overlap_durations_s if length_s > 0] or [0.0])


def compute_response_latency_s(user: Sequence[Span], agent: Sequence[Span]) -> float | None:
    """Return the mean gap from the end of a user segment to the next agent onset, or None.

    If several user segments precede the same onset, only the shortest gap counts.
    """
    onsets_s = [reply.start_s for reply in merge_spans(agent, AGENT_GAP_S)]
    gap_s_by_onset = {}
    for utterance in merge_spans(user, USER_GAP_S):
        onset_s = next((onset_s for onset_s in onsets_s if onset_s > utterance.end_s), None)
        if onset_s is not None:
            gap_s_by_onset[onset_s] = onset_s - utterance.end_s
    return fmean(gap_s_by_onset.values()) if gap_s_by_onset else None


def grade_endpointing(first_word_s: float | None, request_end_s: float) -> Verdict:
    """Grade a sample in which the agent must stay silent until the request ends."""
    if first_word_s is None:
        return Verdict(None, "Silent, so these rules drop the sample.")
    if first_word_s < request_end_s:
        return Verdict(False, "The first word came before the request's annotated end.")
    return Verdict(True, "The first word came after the request's annotated end.")


def grade_overlap(expected: ExpectedBehavior, label: Label) -> Verdict:
    """Grade a sample with an overlapping event, using only the judge's `label`."""
    expected_label = Label.RESUME if expected is ExpectedBehavior.CARRY_ON else Label.RESPOND
    if label is expected_label:
        return Verdict(True, f"The judge said {label}.")
    return Verdict(False, f"The judge said {label}, not {expected_label}.")
