"""A streaming resampler with a fixed delay of 2 ms.

The streaming resampler of soxr works in blocks. Its delay varies up to tens of milliseconds, which
would be scored as the agent's latency.
"""

import math
from functools import lru_cache

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from duplex_sim.audio import Audio, to_audio

RESAMPLER_DELAY_S = 0.002
"""The resampler's delay, which is half of the filter's length."""

KAISER_BETA = 7.0
TRANSITION_HZ = 1_100
"""The width of the low-pass filter's transition band, which gives 70 dB of attenuation with
`KAISER_BETA` and the filter's length. The band ends at the Nyquist frequency of the lower sample
rate.
"""

BLOCK_SAMPLES = 4_096
"""Output is computed in blocks of this size, which bounds the memory used for a long chunk."""


class StreamingResampler:
    """A polyphase resampler from `rate` to `new_rate` Hz that keeps its state between chunks."""

    def __init__(self, rate: int, new_rate: int) -> None:
        divisor = math.gcd(rate, new_rate)
        self._up, self._down = new_rate // divisor, rate // divisor
        self._filters = _design_filters(rate, new_rate)
        self._history: Audio = np.zeros(self._filters.shape[1] - 1, np.float32)
        self._offset = 0
        """The time from the next input sample to the next output sample, in units of `1 / self._up`
        input samples."""

    def push(self, audio: Audio) -> Audio:
        """Return the resampled output for the next chunk of `audio`."""
        if not len(audio):
            return audio
        padded = np.concatenate([self._history, audio])
        windows = sliding_window_view(padded, self._filters.shape[1])
        upsampled_length = len(audio) * self._up
        input_indices, phases = np.divmod(
            np.arange(self._offset, upsampled_length, self._down), self._up
        )
        result = np.empty(len(input_indices), np.float32)
        for start in range(0, len(result), BLOCK_SAMPLES):
            block = slice(start, start + BLOCK_SAMPLES)
            result[block] = np.vecdot(windows[input_indices[block]], self._filters[phases[block]])
        self._history = padded[len(audio) :]
        self._offset += len(result) * self._down - upsampled_length
        return result

    def push_pcm(self, pcm: bytes) -> Audio:
        return self.push(to_audio(np.frombuffer(pcm, "<i2")))


@lru_cache(maxsize=16)
def _design_filters(rate: int, new_rate: int) -> Audio:
    """Return one windowed-sinc filter for each phase of an output sample between two inputs.

    In each filter, the coefficient of the oldest input sample comes first.
    """
    phase_count = new_rate // math.gcd(rate, new_rate)
    age_samples = (
        np.arange(math.ceil(2 * RESAMPLER_DELAY_S * rate), -1, -1)
        + np.arange(phase_count)[:, None] / phase_count
    )
    from_center_s = age_samples / rate - RESAMPLER_DELAY_S
    window_argument = 1 - (from_center_s / RESAMPLER_DELAY_S) ** 2
    window = np.i0(KAISER_BETA * np.sqrt(window_argument.clip(0))) * (window_argument >= 0)
    filters = np.sinc((min(rate, new_rate) - TRANSITION_HZ) * from_center_s) * window
    normalized: Audio = (filters / filters.sum(axis=1, keepdims=True)).astype(np.float32)
    return normalized
