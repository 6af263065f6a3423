"""Splitting of a clip's speech into ASR windows, and mapping of word times back to the clip."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from duplex_sim.audio import SAMPLE_RATE_HZ, Pcm, to_pcm
from scoring.transcription.types import Clip, Word

PADDING_SAMPLES = SAMPLE_RATE_HZ // 5
"""The audio kept on each side of a speech segment, for soft consonants that VAD misses."""
MAX_UTTERANCE_GAP_SAMPLES = SAMPLE_RATE_HZ * 3 // 4
"""The maximum gap between segments of one utterance. Whisper misaligns words across longer gaps."""
MAX_WINDOW_SAMPLES = 20 * SAMPLE_RATE_HZ
"""The maximum length of a window.

Whisper accepts 30 s, but generates at most 224 tokens, which fast Mandarin would exceed.
"""
CUT_SEARCH_SAMPLES = 5 * SAMPLE_RATE_HZ
"""The length of the range, at the end of a window, that is searched for a pause to split at.

It is also the minimum length of the audio that remains after a split.
"""
CUT_FRAME_SAMPLES = SAMPLE_RATE_HZ // 10
"""The frame length of the pause search.

It exceeds the brief silence of a consonant such as "t", which is therefore not taken for a pause.
"""
MIN_WINDOW_SAMPLES = SAMPLE_RATE_HZ // 2
"""The length to which a shorter window is padded.

Word alignment needs several frames, and endpoints reject very short files.
"""


@dataclass(frozen=True)
class WindowPlacement:
    """The position of an ASR window in its track."""

    offset_s: float
    speech: tuple[tuple[float, float], ...]
    """The parts of the clip's speech segments that are inside the window, in track time."""

    def map_to_track(self, words: Sequence[Word]) -> Iterator[Word]:
        """Yield `words` in order and in track time, clamped to the segment each overlaps most."""
        earliest_s = self.speech[0][0]
        segment_index = 0
        for word in words:
            start_s = round(self.offset_s + word.start_s, 3)
            end_s = round(self.offset_s + word.end_s, 3)
            # The overlap is negative for a segment that the word misses, so the nearest segment is
            # selected.
            overlaps_s = [
                min(end_s, high) - max(start_s, low) for low, high in self.speech[segment_index:]
            ]
            segment_index += overlaps_s.index(max(overlaps_s))
            low_s, high_s = self.speech[segment_index]
            start_s = min(max(start_s, low_s, earliest_s), high_s)
            earliest_s = min(max(end_s, start_s), high_s)
            yield Word(word.text, start_s, earliest_s)


def split_into_windows(clip: Clip) -> Iterator[tuple[Pcm, WindowPlacement]]:
    """Yield the audio and the placement of each ASR window of `clip`.

    A window has audio from this clip only, and is silent outside the padded speech segments.
    """
    for utterance in _group_utterances(clip):
        origin = max(0, _to_sample_index(utterance[0][0]) - PADDING_SAMPLES)
        end = min(len(clip.audio), _to_sample_index(utterance[-1][1]) + PADDING_SAMPLES)
        pcm = np.zeros(end - origin, np.int16)
        for start_s, end_s in utterance:
            low, high = (
                max(origin, _to_sample_index(start_s) - PADDING_SAMPLES),
                min(end, _to_sample_index(end_s) + PADDING_SAMPLES),
            )
            pcm[low - origin : high - origin] = to_pcm(clip.audio[low:high])
        for low, high in pairwise(_find_cut_points(pcm)):
            low_s, high_s = (origin + low) / SAMPLE_RATE_HZ, (origin + high) / SAMPLE_RATE_HZ
            speech = tuple(
                (max(start_s, low_s), min(end_s, high_s))
                for start_s, end_s in utterance
                if start_s < high_s and end_s > low_s
            )
            missing_samples = max(0, MIN_WINDOW_SAMPLES - (high - low))
            yield np.pad(pcm[low:high], (0, missing_samples)), WindowPlacement(low_s, speech)


def _to_sample_index(time_s: float) -> int:
    return round(time_s * SAMPLE_RATE_HZ)


def _group_utterances(clip: Clip) -> list[list[tuple[float, float]]]:
    """Group the speech segments into utterances, after clamping, sorting and merging them."""
    utterances: list[list[tuple[float, float]]] = []
    for start_s, end_s in sorted(clip.speech):
        start_s, end_s = max(start_s, 0.0), min(end_s, len(clip.audio) / SAMPLE_RATE_HZ)
        if _to_sample_index(end_s) <= _to_sample_index(start_s):
            continue
        if (
            not utterances
            or _to_sample_index(start_s - utterances[-1][-1][1]) > MAX_UTTERANCE_GAP_SAMPLES
        ):
            utterances.append([(start_s, end_s)])
        elif start_s > (last := utterances[-1][-1])[1]:
            utterances[-1].append((start_s, end_s))
        else:
            utterances[-1][-1] = (last[0], max(last[1], end_s))
    return utterances


def _find_cut_points(pcm: Pcm) -> list[int]:
    """Return the window boundaries, at the quietest frames that keep windows within the limit."""
    cuts = [0]
    while len(pcm) - cuts[-1] > MAX_WINDOW_SAMPLES:
        search_end = min(cuts[-1] + MAX_WINDOW_SAMPLES, len(pcm) - CUT_SEARCH_SAMPLES)
        search_start = search_end - CUT_SEARCH_SAMPLES
        frames = pcm[search_start:search_end].astype(np.float32).reshape(-1, CUT_FRAME_SAMPLES)
        quietest_index = int(np.square(frames).sum(axis=1).argmin())
        cuts.append(search_start + quietest_index * CUT_FRAME_SAMPLES + CUT_FRAME_SAMPLES // 2)
    return [*cuts, len(pcm)]
