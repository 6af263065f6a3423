"""LISTEN's ten experiments: the rows that each uses, the agent's input, and the correct label."""

from dataclasses import dataclass
from typing import Literal

NEUTRAL = "neutral"
MISMATCH_OPTIONS = (
    *("anger", "excitement", "fear", "frustration"),
    *("happiness", NEUTRAL, "sadness", "surprise"),
)
"""The options that the mismatched experiments add to each row's own choices."""


@dataclass(frozen=True)
class Experiment:
    """One experimental condition, which the benchmark calls a run."""

    experiment_type: str
    """The value of the `experiment_type` field in the dataset rows that this experiment uses."""
    modality: Literal["text", "audio", "both"]
    """The input that the agent receives."""
    text_relation: Literal["neutral", "matched", "mismatched", "none"]
    """The relation between the emotion of the words and the emotion of the voice."""

    @property
    def has_audio(self) -> bool:
        return self.modality != "text"

    @property
    def has_transcript(self) -> bool:
        return self.modality != "audio"

    @property
    def can_conflict(self) -> bool:
        """Whether the words and the voice can express different emotions."""
        return self.text_relation in ("neutral", "mismatched")


EXPERIMENTS = {
    "1_text": Experiment("1", "text", "neutral"),
    "1_audio": Experiment("1", "audio", "neutral"),
    "1_audio_and_text": Experiment("1", "both", "neutral"),
    "2A": Experiment("2A", "text", "matched"),
    "2B": Experiment("2B", "audio", "matched"),
    "2C": Experiment("2B", "both", "matched"),
    "3A": Experiment("3A", "text", "mismatched"),
    "3B": Experiment("3B", "audio", "mismatched"),
    "3C": Experiment("3B", "both", "mismatched"),
    "4": Experiment("4", "audio", "none"),
}
AUDIO_EXPERIMENTS = tuple(name for name, run in EXPERIMENTS.items() if run.has_audio)
"""The seven experiments with audio input, which the overall score averages."""
CONFLICT_EXPERIMENTS = tuple(name for name in AUDIO_EXPERIMENTS if EXPERIMENTS[name].can_conflict)
