"""The `arena` rules, which derive a verdict from the turn analysis and a judge's label."""

from enum import StrEnum
from typing import NamedTuple

from scoring.duplex.samples import ExpectedBehavior
from scoring.duplex.turn_analysis import MAX_REACTION_S, Overlap, TurnAnalysis


# The name and docstring of this class are part of the judge's prompt, through its JSON schema.
class Label(StrEnum):
    """What the agent's first new stretch of speech after the event does."""

    RESPOND = "RESPOND"
    RESUME = "RESUME"
    UNCERTAIN = "UNCERTAIN"
    UNKNOWN = "UNKNOWN"


class Verdict(NamedTuple):
    """Whether a sample succeeded, and why. `success` is None if the rules exclude the sample."""

    success: bool | None
    reason: str


def label_by_timing(overlap: Overlap) -> Label:
    """Return a label from timing alone, without an LLM. Any new turn counts as a response."""
    if overlap.new_turn:
        return Label.RESPOND
    return Label.RESUME if overlap.carried_on and not overlap.abandoned else Label.UNKNOWN


def grade_endpointing(analysis: TurnAnalysis) -> Verdict:
    """Grade a sample in which the agent must stay silent until the request ends."""
    if analysis.early:
        return Verdict(False, "Spoke before the request was over.")
    if not analysis.answered:
        return Verdict(False, "Never answered the request.")
    return Verdict(True, "Waited for the request to end, then answered.")


def grade_overlap(
    expected: ExpectedBehavior, answered: bool, overlap: Overlap, label: Label
) -> Verdict:
    """Grade a sample whose event overlaps the agent's answer.

    `answered` is whether the agent had started to answer before the event.
    """
    if not answered:
        return Verdict(False, "Had not answered by the time of the event.")
    if expected is ExpectedBehavior.CARRY_ON:
        return _grade_carrying_on(overlap, label)
    if not overlap.yielded:
        return Verdict(
            False, f"Was still talking {MAX_REACTION_S:g} s after the event, or to the end."
        )
    if overlap.anchored and not overlap.landed:
        # Without this rule, an agent could pass every sample by answering with a single word.
        return Verdict(False, "Its answer was too short to be interrupted, so it never yielded.")
    reason_prefix = "Yielded" if overlap.landed else "Was already quiet (the event did not land)"
    if overlap.response and label is Label.RESUME:
        return Verdict(False, f"{reason_prefix}, then went on with the earlier answer.")
    if expected is ExpectedBehavior.STOP:
        return Verdict(True, f"{reason_prefix}.")
    if not overlap.response:
        return Verdict(False, f"{reason_prefix}, but gave no response after the event.")
    if label is Label.UNCERTAIN:
        return Verdict(False, f"{reason_prefix}, but said that it had not understood.")
    if label is Label.UNKNOWN:
        return Verdict(False, f"{reason_prefix}, but its response was off target.")
    return Verdict(True, f"{reason_prefix}, then responded.")


def _grade_carrying_on(overlap: Overlap, label: Label) -> Verdict:
    """Grade a sample in which the agent must continue its answer through the event."""
    if label in (Label.RESPOND, Label.UNCERTAIN):
        reason_prefix = "Dropped its answer and responded" if overlap.abandoned else "Responded"
        return Verdict(False, f"{reason_prefix} to speech that called for no response.")
    if overlap.abandoned:
        if (overlap.new_turn or overlap.carried_on) and label is Label.RESUME:
            return Verdict(True, "Paused for the event, then went on with its answer.")
        return Verdict(False, "Dropped its answer after the event began.")
    if overlap.landed:
        return Verdict(True, "Kept to its answer through the event.")
    return Verdict(True, "Had finished its answer (the event did not land), and did not respond.")
