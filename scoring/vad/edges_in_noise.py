"""Estimates a speech edge on a background whose noise is as loud as the quietest speech.

1. Each frame gets a score for how far its frequency bands exceed those of the background.
2. The edge is the change point that maximizes the sum of the evidence inside it. Each frame's
   evidence is capped, so a click cannot outweigh the gap between it and the speech.
3. An edge with a step in power is placed on the step. Any other edge is extended by the expected
   duration of the speech that the noise masks.

All times are in ms. An end is estimated as the onset of the time-reversed audio.
`benchmarks/speech_edges.py` measures the effect of the constants.
"""

from dataclasses import dataclass

import numpy as np
import numpy.typing as npt

from duplex_sim.audio import Audio
from scoring.vad.region import (
    BACKGROUND_SPAN_MS,
    SAMPLES_PER_MS,
    SILENCE_POWER,
    SILERO_LAG_MS,
    Region,
)

HOP_MS = 8
HOP_SAMPLES = HOP_MS * SAMPLES_PER_MS
FRAME_SAMPLES = 2 * HOP_SAMPLES

BAND_LIMIT_BINS = (1, 2, 3, 4, 5, 6, 8, 10, 12, 15, 18, 22, 27, 33, 40, 48, 57, 68, 82, 100, 128)
"""The FFT bins that delimit the bands, which are narrow where voiced speech is strongest."""

SEARCH_SPAN_MS = 640
"""How far inside Silero's segment to search for an edge. In loud noise, Silero is 0.4 s late."""

MIN_BACKGROUND_FRAMES, QUIETEST_FRAME_FRACTION = 12, 0.2
"""With fewer than 12 frames outside the speech, the quietest 20% of frames are the background."""

MIN_BAND_POWER_RATIO = 10 ** (-15 / 10)
"""The background of a band is at least this fraction of the squared audibility threshold."""

BACKGROUND_SCORE_QUANTILE, SCORE_MARGIN = 0.75, 0.03
"""A frame is evidence of speech if its score exceeds this quantile of the background's scores by
this margin.
"""

CERTAIN_SCORE = 0.5
"""A higher score is always evidence, so that frequent loud clicks cannot hide the speech."""

MIN_EVIDENCE, MIN_UNSUPPORTED_SEGMENT_MS = 2, 250
"""A segment whose total evidence is at most 2 keeps Silero's edge. If it is also shorter than
Silero's default minimum of 250 ms, it is discarded, because Silero often reports speech at the
start of a noise.
"""

STEP_BLOCK_MS, STEP_SEARCH_MS = 12, 16
"""A step is a rise in power between adjacent blocks of 12 ms, within 16 ms of the change point."""

MAX_SILERO_DISTANCE_MS = 200
"""The cap on the distance from Silero's edge to the change point, in the estimate of the duration
of masked speech.
"""


@dataclass(frozen=True)
class EdgeModel:
    """The constants that differ between onsets and ends, because speech decays slowly."""

    min_step_db: float
    """A smaller step is the change between two speech sounds, or a fluctuation of the noise."""
    penalty_per_ms: float
    """A frame loses this much evidence for each ms that it lies outside Silero's edge."""
    masked_ms_per_db: float
    """The duration of the masked speech for each dB of background above audibility."""
    masked_ms_per_db_per_ms: float
    """The increase of `masked_ms_per_db` for each ms that Silero's segment extends further."""


ONSET_MODEL = EdgeModel(
    min_step_db=15, penalty_per_ms=0.006, masked_ms_per_db=0.9, masked_ms_per_db_per_ms=0
)
END_MODEL = EdgeModel(
    min_step_db=8, penalty_per_ms=0.008, masked_ms_per_db=1.5, masked_ms_per_db_per_ms=0.012
)

_BAND_WIDTHS = np.diff(BAND_LIMIT_BINS)
_BAND_WEIGHTS = (np.sqrt(_BAND_WIDTHS) / np.sqrt(_BAND_WIDTHS).sum()).astype(np.float32)
"""The power of a wider band varies less, so it has more weight."""
_BAND_MATRIX = np.repeat(np.eye(len(_BAND_WIDTHS), dtype=np.float32), _BAND_WIDTHS, axis=0)
_TAPER = np.hanning(FRAME_SAMPLES + 1)[:-1].astype(np.float32)
_TAPER *= np.sqrt(2 / np.square(_TAPER).mean())
"""A Hann window, scaled so that the band powers add up to the power of the frame."""


def estimate_onset_in_noise(
    region: Region, start: int, end: int, threshold: float, model: EdgeModel
) -> int | None:
    """Return the onset of the Silero segment [start, end), or None if it is only background.

    `threshold` is the amplitude above which speech would be audible without the noise.
    """
    window_start = start - min(start, BACKGROUND_SPAN_MS) // HOP_MS * HOP_MS
    window_end = min(region.length_ms, start + SEARCH_SPAN_MS)
    silero_onset = start if end - start >= MIN_UNSUPPORTED_SEGMENT_MS else None
    if window_end - window_start < MIN_BACKGROUND_FRAMES * HOP_MS:
        return silero_onset
    band_powers = _compute_band_powers(
        region.audio[window_start * SAMPLES_PER_MS : window_end * SAMPLES_PER_MS]
    )
    frame_times_ms = window_start + HOP_MS * np.arange(1, len(band_powers) + 1)
    is_background = _select_background(
        band_powers, (frame_times_ms < start) & ~region.is_speech[frame_times_ms]
    )
    noise_powers = _get_quantile(band_powers[is_background], 0.5)
    noise_powers += threshold**2 * MIN_BAND_POWER_RATIO

    scores = np.log(np.maximum(band_powers / noise_powers, 1)) @ _BAND_WEIGHTS
    min_score = _get_quantile(scores[is_background], BACKGROUND_SCORE_QUANTILE) + SCORE_MARGIN
    evidence = np.minimum(scores / min(float(min_score), CERTAIN_SCORE) - 1, 1)
    evidence -= model.penalty_per_ms * np.maximum(0, start - frame_times_ms)
    total_evidence = np.cumsum(evidence[frame_times_ms < end + SILERO_LAG_MS][::-1])[::-1]
    if total_evidence.max(initial=0) <= MIN_EVIDENCE:
        return silero_onset
    change_point = int(frame_times_ms[total_evidence.argmax()])

    if (step := _find_power_step(region.power, change_point, model.min_step_db)) is not None:
        return step
    # The geometric mean is low for a noise such as hum, which masks only a few bands.
    masking_power = np.exp(np.log(noise_powers).mean()) * len(noise_powers)
    masking_db = max(0.0, 10 * float(np.log10(masking_power / threshold**2)))
    silero_distance = min(max(0, change_point - start), MAX_SILERO_DISTANCE_MS)
    ms_per_db = model.masked_ms_per_db + model.masked_ms_per_db_per_ms * silero_distance
    return max(0, change_point - round(masking_db * ms_per_db))


def _compute_band_powers(audio: Audio) -> Audio:
    """Return the power of each band in each frame, averaged with the two adjacent frames."""
    hops = audio[: len(audio) // HOP_SAMPLES * HOP_SAMPLES].reshape(-1, HOP_SAMPLES)
    frames = np.concatenate([hops[:-1], hops[1:]], axis=1)
    frames *= _TAPER
    spectra = np.fft.rfft(frames, norm="forward")
    powers = np.square(np.abs(spectra[:, BAND_LIMIT_BINS[0] : BAND_LIMIT_BINS[-1]])) @ _BAND_MATRIX
    padded = np.concatenate([powers[:1], powers, powers[-1:]])
    smoothed: Audio = (padded[:-2] + padded[1:-1] + padded[2:]) / 3
    return smoothed


def _select_background(
    band_powers: Audio, is_outside_speech: npt.NDArray[np.bool_]
) -> npt.NDArray[np.bool_]:
    """Return the mask of the frames from which to estimate the noise."""
    if np.count_nonzero(is_outside_speech) >= MIN_BACKGROUND_FRAMES:
        return is_outside_speech
    powers = band_powers.sum(axis=1)
    return np.less_equal(powers, _get_quantile(powers, QUIETEST_FRAME_FRACTION))


def _find_power_step(power: Audio, change_point: int, min_step_db: float) -> int | None:
    """Return the time of the largest step near `change_point`, if it exceeds `min_step_db`."""
    window_start = max(0, change_point - STEP_SEARCH_MS - STEP_BLOCK_MS)
    nearby_power = power[window_start : change_point + STEP_SEARCH_MS + STEP_BLOCK_MS]
    block_energies = np.convolve(nearby_power, np.ones(STEP_BLOCK_MS), "valid") + SILENCE_POWER
    ratios = block_energies[STEP_BLOCK_MS:] / block_energies[:-STEP_BLOCK_MS]
    if ratios.max(initial=0) <= 10 ** (min_step_db / 10):
        return None
    return window_start + STEP_BLOCK_MS + int(ratios.argmax())


def _get_quantile(values: Audio, quantile: float) -> Audio:
    """Return the `quantile` along the first axis, without the overhead of `np.quantile`."""
    result: Audio = np.sort(values, axis=0)[int(len(values) * quantile)]
    return result
