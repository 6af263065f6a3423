"""Enums and limits of the judge audit.

The command line imports this module at startup, so it must import nothing slow.
"""

from enum import StrEnum

MAX_PAIRS = 20_000


class PairFamily(StrEnum):
    """The way in which the two recordings of a counterfactual pair differ."""

    SINGLE_TURN = "single-turn"
    """The recordings differ in the emotion of the user's last turn."""
    POSITIONAL = "positional"
    """The recordings differ in the turn at which an emotion starts, and therefore in its cause."""


class PromptCue(StrEnum):
    """How explicitly the prompt tells the judge to use vocal emotion, from least to most."""

    NONE = "none"
    SOFT = "soft"
    HARD = "hard"
    TRANSITION = "transition"

    def is_applicable_to(self, family: PairFamily) -> bool:
        """Return whether this cue can be used with pairs of `family`."""
        return self is not PromptCue.TRANSITION or family is PairFamily.POSITIONAL


class AuditFinding(StrEnum):
    """The main conclusion of an audit. `diagnosis.toml` has the explanation of each value."""

    RELIABLE = "reliable"
    PARTLY_RELIABLE = "partly-reliable"
    POTEMKIN = "potemkin"
    PERCEPTION = "perception"
    MAPPING = "mapping"
    PERCEPTION_AND_MAPPING = "perception-and-mapping"
    INVALID_ANSWERS = "invalid-answers"
    INCONCLUSIVE = "inconclusive"
