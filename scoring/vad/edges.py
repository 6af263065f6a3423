"""Moves the edges of a Silero segment to the first and last audible sound of the speech.

Sound is audible if it is within 40 dB of the speech's peak. On a quiet background, the edge is read
from the waveform. On a noisy background, `scoring.vad.edges_in_noise` estimates it.

All times are in ms. An end is refined as the onset of the time-reversed audio.
"""

from dataclasses import dataclass

import numpy as np

from duplex_sim.audio import find_true_runs
from scoring.vad.edges_in_noise import END_MODEL, ONSET_MODEL, EdgeModel, estimate_onset_in_noise
from scoring.vad.region import BACKGROUND_SPAN_MS, SILENCE_POWER, Region

AUDIBLE_AMPLITUDE_RATIO = 10 ** (-40 / 20)

LOCAL_PEAK_SPAN_MS, MAX_RATIO_TO_LOCAL_PEAK = 1000, 10 ** (13 / 20)
"""If the peak of the 1 s inside the edge is 13 dB below the speech's peak, the speaker has reduced
the volume. That local peak is then the reference, so that the speech is audible to its end.
"""

MAX_EDGE_EXTENSION_MS = 300
"""On a quiet background, an edge may move at most this far outside Silero's segment."""

MAX_WORD_GAP_MS = 150
"""The longest silence inside a word, which is the closure of a stop consonant.

Sound beyond a longer gap, such as a breath, is not part of the speech.
"""

SILERO_MARGIN_MS = 100
"""Sound within this distance outside Silero's edge may be speech, so it is not background."""

MIN_BACKGROUND_MS, MAX_AUDIBLE_BACKGROUND_FRACTION = 50, 0.005
"""A background of at least 50 ms is quiet if at most 0.5% of it is audible."""

MIN_QUIET_MS, QUIET_AMPLITUDE_RATIO = 5, 10 ** (-4 / 20)
"""If less than `MIN_BACKGROUND_MS` of background is available, it counts as quiet when 5 ms of the
audio near the edge are 4 dB below the audibility threshold.
"""


@dataclass(frozen=True)
class _EdgeKind:
    """The parameters for refining one kind of edge: an onset or an end."""

    peak_span_ms: int
    """The reference peak is measured over this span inside the edge."""
    model: EdgeModel


# The onset's span is short so that the onset does not depend on when the speech is cut off.
_ONSET, _END = _EdgeKind(1000, ONSET_MODEL), _EdgeKind(3000, END_MODEL)


def refine_edges(region: Region, start: int, end: int) -> tuple[int, int] | None:
    """Return the edges of the Silero segment [start, end), or None if it is only background."""
    length = region.length_ms
    onset = _refine_onset(region, start, end, _ONSET)
    ms_after_end = _refine_onset(region.reverse(), length - end, length - start, _END)
    if onset is None or ms_after_end is None or onset >= length - ms_after_end:
        return None
    return onset, length - ms_after_end


def _refine_onset(region: Region, start: int, end: int, kind: _EdgeKind) -> int | None:
    local_end = min(end, start + LOCAL_PEAK_SPAN_MS)
    peak = region.peaks[start : start + kind.peak_span_ms].max()
    local_peak = region.peaks[start:local_end].max()
    if peak > local_peak * MAX_RATIO_TO_LOCAL_PEAK:
        peak = local_peak
    threshold = max(float(peak) * AUDIBLE_AMPLITUDE_RATIO, SILENCE_POWER**0.5)
    if not _has_quiet_background(region, start, threshold):
        return estimate_onset_in_noise(region, start, end, threshold, kind.model)
    search_start = max(0, start - MAX_EDGE_EXTENSION_MS)
    sounds = find_true_runs(region.peaks[search_start:local_end] > threshold, MAX_WORD_GAP_MS)
    return next(
        (search_start + onset for onset, offset in sounds if search_start + offset > start), None
    )


def _has_quiet_background(region: Region, start: int, threshold: float) -> bool:
    """Return whether the background before `start` stays below the amplitude `threshold`."""
    if region.adjoins_silence and start <= SILERO_MARGIN_MS:
        return True
    window_start = max(0, start - BACKGROUND_SPAN_MS)
    background_slice = slice(window_start, max(0, start - SILERO_MARGIN_MS))
    background_peaks = region.peaks[background_slice][~region.is_speech[background_slice]]
    if len(background_peaks) >= MIN_BACKGROUND_MS:
        return bool(
            np.count_nonzero(background_peaks > threshold)
            <= len(background_peaks) * MAX_AUDIBLE_BACKGROUND_FRACTION
        )
    nearby_peaks = region.peaks[window_start : start + _END.peak_span_ms]
    return bool(np.count_nonzero(nearby_peaks < threshold * QUIET_AMPLITUDE_RATIO) >= MIN_QUIET_MS)
