"""The audio between two long digital silences. Speech edges depend on no audio outside it."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

import numpy as np
import numpy.typing as npt

from duplex_sim.audio import SAMPLE_RATE_HZ, Audio
from scoring.vad.silero import WINDOW_SAMPLES

SAMPLES_PER_MS = SAMPLE_RATE_HZ // 1000
WINDOW_MS = WINDOW_SAMPLES // SAMPLES_PER_MS

SILENCE_POWER = 10 ** (-70 / 10)
"""A power of -70 dBFS or less counts as digital silence."""

SILERO_LAG_MS = 2 * WINDOW_MS
"""Silero's onset is usually at most this much later than the true onset."""

BACKGROUND_SPAN_MS = 1000
"""The background is measured over this span outside an edge."""


@dataclass(frozen=True)
class Region:
    """A region's samples, and its `power`, `peaks` and `is_speech` with one value per ms."""

    audio: Audio
    power: Audio
    peaks: Audio
    is_speech: npt.NDArray[np.bool_]
    """Whether Silero detected speech, allowing for its lag."""
    adjoins_silence: bool
    """Whether the track has digital silence on either side of the region."""

    @classmethod
    def from_track(
        cls, audio: Audio, power: Audio, start: int, end: int, speech: Iterable[tuple[int, int]]
    ) -> Self:
        """Return the region [start, end) in ms. Times in `speech` are relative to `start`."""
        samples = audio[start * SAMPLES_PER_MS : end * SAMPLES_PER_MS]
        peaks = np.abs(samples)
        # Repeated halving is several times as fast as a reduction over rows of 16 samples.
        while len(peaks) > end - start:
            peaks = np.maximum(peaks[::2], peaks[1::2])
        is_speech = np.zeros(end - start, np.bool_)
        for speech_start, speech_end in speech:
            is_speech[max(0, speech_start - SILERO_LAG_MS) : speech_end] = True
        return cls(samples, power[start:end], peaks, is_speech, end - start < len(power))

    @property
    def length_ms(self) -> int:
        return len(self.power)

    def reverse(self) -> Self:
        """Return a time-reversed view of the region."""
        return type(self)(
            self.audio[::-1],
            self.power[::-1],
            self.peaks[::-1],
            self.is_speech[::-1],
            self.adjoins_silence,
        )
