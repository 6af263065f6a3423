"""Acoustic stress conditions, such as noise and reverberation, for the user's audio.

This module defines the settings without importing NumPy. `scoring.stress.conditions` applies them.
"""

import hashlib
from enum import StrEnum
from typing import NamedTuple, Self

from pydantic import BaseModel, Field, model_validator


class StressKind(StrEnum):
    """A type of acoustic degradation."""

    WHITE = "white"
    BABBLE = "babble"
    NOISE = "noise"
    """Noise from an audio file that the user supplies."""
    REVERB = "reverb"
    DISTANCE = "distance"
    PACKET_LOSS = "packet-loss"
    DISTORTION = "distortion"
    LOW_PASS = "low-pass"


class LevelScale(NamedTuple):
    """The quantity that the level of a stress kind measures, and its valid range."""

    name: str
    mildest: float
    harshest: float


_SNR = LevelScale("signal-to-noise ratio, dB", 60, -20)
LEVEL_SCALES = {
    StressKind.WHITE: _SNR,
    StressKind.BABBLE: _SNR,
    StressKind.NOISE: _SNR,
    StressKind.REVERB: LevelScale("reverberation time, ms", 50, 5000),
    StressKind.DISTANCE: LevelScale("distance, m", 1, 10),
    StressKind.PACKET_LOSS: LevelScale("packets lost, %", 1, 90),
    StressKind.DISTORTION: LevelScale("share of samples clipped", 0.01, 0.9),
    StressKind.LOW_PASS: LevelScale("cut-off, Hz", 7000, 50),
}


class Stress(BaseModel, frozen=True, extra="forbid", hide_input_in_errors=True):
    """A stress condition: a kind and its level. It can be parsed from text like `white=10`."""

    kind: StressKind
    level: float
    recording: str | None = Field(default=None, repr=False)
    """The user's noise as base64-encoded FLAC, so that a run can be repeated without the file."""

    @model_validator(mode="before")
    @classmethod
    def _parse_text(cls, value: object) -> object:
        if not isinstance(value, str):
            return value
        name, _, level = value.partition("=")
        kinds = {kind.replace("-", ""): kind for kind in StressKind if kind is not StressKind.NOISE}
        if not (kind := kinds.get("".join(filter(str.isalnum, name.lower())))):
            raise ValueError(
                "use the form KIND=LEVEL, such as white=10, where KIND is one of "
                f"{', '.join(kinds.values())}"
            )
        try:
            return {"kind": kind, "level": float(level) + 0}
        except ValueError:
            raise ValueError(
                f"the level of {kind} must be one number without a unit ({LEVEL_SCALES[kind].name})"
            ) from None

    @model_validator(mode="after")
    def _validate_level_and_recording(self) -> Self:
        low, high = sorted((self.scale.mildest, self.scale.harshest))
        if not low <= self.level <= high:
            raise ValueError(
                f"the level of {self.kind} is {self.level:g}, but must be from {low:g} to {high:g} "
                f"({self.scale.name})"
            )
        if (self.kind is StressKind.NOISE) != bool(self.recording):
            raise ValueError(
                "recording is required for the kind noise, and not allowed for other kinds"
            )
        return self

    @property
    def scale(self) -> LevelScale:
        return LEVEL_SCALES[self.kind]

    @property
    def name(self) -> str:
        """The name without the level, which all conditions of one sweep share."""
        if not self.recording:
            return self.kind.value
        return f"{self.kind}-{hashlib.sha256(self.recording.encode()).hexdigest()[:8]}"

    def __str__(self) -> str:
        return f"{self.name}={self.level:.15g}"
