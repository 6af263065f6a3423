"""Real-time detection of the agent's speech onset, for scheduling events but not for scoring."""

import math
from bisect import insort
from collections import deque
from functools import cache

import numpy as np
import numpy.typing as npt
import webrtcvad

from duplex_sim.audio import SAMPLE_RATE_HZ, Pcm
from duplex_sim.protocol import FRAME_S, FRAME_SAMPLES

WINDOW_FRAMES = 40
"""The analysis window is 0.8 s, the shortest time from an onset to an anchored event."""

MIN_SPEECH_FRAMES = 10
"""An answer needs 0.2 s of speech within the window. A shorter sound may be a click."""

MIN_SPEECH_POWER_RATIO = 10 ** (9 / 10)
"""A power ratio of 9 dB. webrtcvad classifies noise as speech, but speech rises this far above its
quietest frames and steady noise does not."""

NOISE_FLOOR_RANK = 2
"""The noise floor is the third-quietest frame, because the first and last frames of a sound may be
partly silent."""

MAX_SILENT_POWER = 1.0
"""A frame with at most this power, that of one 16-bit quantization step, is silent."""


class OnsetDetector:
    """Detects speech in a stream of 20 ms frames, using webrtcvad and a power threshold."""

    def __init__(self) -> None:
        self.last_speech_s = -math.inf
        self._vad = webrtcvad.Vad(2)
        self._powers = deque([0.0] * WINDOW_FRAMES)
        self._sorted_powers: list[float] = []
        """The powers of the window's non-silent frames, in ascending order."""
        self._voiced_powers = deque([0.0] * WINDOW_FRAMES, WINDOW_FRAMES)

    def process_frame(self, frame: Pcm, end_s: float) -> float | None:
        """Analyze the next 20 ms `frame`, which ends at `end_s` and may have any sample rate.

        Return the start time of the speech in the window once it is confirmed, and None otherwise.
        """
        power, is_voiced = 0.0, False
        if np.count_nonzero(frame):
            frame_16_khz = frame.take(_compute_resampling_indices(len(frame)))
            # First differences attenuate low-frequency rumble, whose level would otherwise vary as
            # much as that of speech.
            samples = frame_16_khz.astype(np.float32)
            differences = samples[1:] - samples[:-1]
            power = float(differences.dot(differences)) / len(differences)
            is_voiced = self._vad.is_speech(frame_16_khz.tobytes(), SAMPLE_RATE_HZ)
        self._advance_window(power, is_voiced)
        if not is_voiced or len(self._sorted_powers) < MIN_SPEECH_FRAMES:
            return None
        power_threshold = MIN_SPEECH_POWER_RATIO * self._sorted_powers[NOISE_FLOOR_RANK]
        is_speech = bytes(map(power_threshold.__lt__, self._voiced_powers))
        if is_speech.count(True) < MIN_SPEECH_FRAMES:
            return None
        window_start_s = end_s - WINDOW_FRAMES * FRAME_S
        self.last_speech_s = window_start_s + (is_speech.rindex(True) + 1) * FRAME_S
        return window_start_s + is_speech.index(True) * FRAME_S

    def _advance_window(self, power: float, is_voiced: bool) -> None:
        if (oldest_power := self._powers.popleft()) > MAX_SILENT_POWER:
            self._sorted_powers.remove(oldest_power)
        if power > MAX_SILENT_POWER:
            insort(self._sorted_powers, power)
        self._powers.append(power)
        self._voiced_powers.append(power * is_voiced)


@cache
def _compute_resampling_indices(sample_count: int) -> npt.NDArray[np.intp]:
    """Return the indices that convert a frame of `sample_count` samples to 16 kHz.

    Selecting samples without a filter adds no delay. It causes aliasing, which affects neither
    webrtcvad nor the power threshold.
    """
    return np.arange(FRAME_SAMPLES) * sample_count // FRAME_SAMPLES
