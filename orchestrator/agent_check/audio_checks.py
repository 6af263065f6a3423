"""Signal analysis that detects a wrong sample rate, a wrong sample format or dropouts
in agent audio.
"""

from collections.abc import Sequence

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from duplex_sim.audio import AUDIBLE_PEAK, SAMPLE_RATE_HZ, Audio, Pcm, resample, to_audio
from duplex_sim.span import Span
from scoring.vad.detection import detect_speech

MIN_PITCH_HZ, MAX_PITCH_HZ = 35, 1_200
"""The pitch search range, which covers any voice played at one third to three times its speed."""

WINDOW_SAMPLES = SAMPLE_RATE_HZ // 40
MIN_VOICED_CORRELATION = 0.8
"""The minimum normalized autocorrelation, at a lag of one period, of a voiced window."""
MIN_VOICED_WINDOWS = 5

FLOAT_MAGNITUDE_RANGE, MIN_IN_RANGE_FRACTION = (1e-7, 2.0), 0.9
"""Audio counts as 32-bit floats if more than this fraction of its nonzero values is in range."""
COMMON_SAMPLE_RATES_HZ = (8_000, 16_000, 24_000, 48_000)
MAX_ANALYZED_SAMPLES = 150_000

DROPOUT_DURATION_RANGE_S = (0.004, 0.5)
DROPOUT_EDGE_S = 0.001
"""The duration on each side of a gap in which `count_dropouts` measures the amplitude."""
MIN_DROPOUT_EDGE_AMPLITUDE = 10 * AUDIBLE_PEAK


def estimate_pitch_hz(audio: Audio, speech: Sequence[Span]) -> float | None:
    """Return the median pitch of the voiced windows in `speech`, or None if there are too few."""
    max_lag, min_lag = SAMPLE_RATE_HZ // MIN_PITCH_HZ, SAMPLE_RATE_HZ // MAX_PITCH_HZ
    periods = []
    for span in speech:
        end_index = round(span.end_s * SAMPLE_RATE_HZ) - WINDOW_SAMPLES - max_lag
        for start_index in range(round(span.start_s * SAMPLE_RATE_HZ), end_index, WINDOW_SAMPLES):
            lagged_windows = sliding_window_view(
                audio[start_index : start_index + WINDOW_SAMPLES + max_lag], WINDOW_SAMPLES
            )
            power = np.vecdot(lagged_windows, lagged_windows)
            correlation = (
                2
                * (lagged_windows @ lagged_windows[0])
                / (power + power[0] + np.finfo(np.float32).tiny)
            )
            candidates = correlation[min_lag:-1]
            is_peak = (candidates > correlation[min_lag - 1 : -2]) & (
                candidates >= correlation[min_lag + 1 :]
            )
            # The first peak is used, because every multiple of the period also has a peak.
            periods += list(
                min_lag + np.flatnonzero(is_peak & (candidates > MIN_VOICED_CORRELATION))[:1]
            )
    return (
        SAMPLE_RATE_HZ / float(np.median(periods)) if len(periods) >= MIN_VOICED_WINDOWS else None
    )


def is_float32_audio(pcm: Pcm) -> bool:
    """Return whether the bytes of `pcm` are really 32-bit floats.

    When 16-bit PCM is reinterpreted as floats, most values are far outside the range of audio.
    """
    for offset in (0, 1):
        words = pcm[offset:][: (len(pcm) - offset) // 2 * 2].view("<u4")
        magnitudes = np.abs(words[words != 0].view("<f4"))
        if (
            len(magnitudes)
            and np.mean(
                (magnitudes > FLOAT_MAGNITUDE_RANGE[0]) & (magnitudes < FLOAT_MAGNITUDE_RANGE[1])
            )
            > MIN_IN_RANGE_FRACTION
        ):
            return True
    return False


def has_speech_at_another_rate(pcm: Pcm) -> bool:
    """Return whether VAD detects speech in `pcm` at any of `COMMON_SAMPLE_RATES_HZ`."""
    audio = to_audio(np.trim_zeros(pcm)[:MAX_ANALYZED_SAMPLES])
    return any(
        detect_speech(resample(audio, sample_rate_hz, SAMPLE_RATE_HZ))
        for sample_rate_hz in COMMON_SAMPLE_RATES_HZ
    )


def count_dropouts(pcm: Pcm, sample_rate_hz: int) -> int:
    """Count playout underruns inside words: gaps of digital silence with loud audio at
    both edges.
    """
    nonzero_indices, edge_sample_count = np.flatnonzero(pcm), round(DROPOUT_EDGE_S * sample_rate_hz)
    gaps_s = np.diff(nonzero_indices) / sample_rate_hz
    amplitudes = np.abs(pcm.astype(np.int32))
    dropout_count = 0
    for gap_index in np.flatnonzero(
        (gaps_s > DROPOUT_DURATION_RANGE_S[0]) & (gaps_s < DROPOUT_DURATION_RANGE_S[1])
    ):
        last_before_gap, first_after_gap = nonzero_indices[gap_index : gap_index + 2]
        leading_edge = amplitudes[max(0, last_before_gap - edge_sample_count) : last_before_gap + 1]
        trailing_edge = amplitudes[first_after_gap : first_after_gap + edge_sample_count]
        dropout_count += bool(
            min(leading_edge.max(), trailing_edge.max()) > MIN_DROPOUT_EDGE_AMPLITUDE
        )
    return dropout_count
