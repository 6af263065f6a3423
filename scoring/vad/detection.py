"""Speech detection for scoring: Silero VAD finds the speech, and the signal refines its edges.

Each result depends only on nearby audio. A reply therefore gets the same measurements at any
position in a track, and the measurements early in a session do not depend on the session's length.
"""

from collections.abc import Iterator, Sequence

import numpy as np

from duplex_sim.audio import SAMPLE_RATE_HZ, Audio, find_true_runs
from duplex_sim.span import Span, merge_spans
from scoring.vad.edges import refine_edges
from scoring.vad.region import SAMPLES_PER_MS, SILENCE_POWER, WINDOW_MS, Region
from scoring.vad.silero import WINDOW_SAMPLES, compute_speech_probabilities

MIN_SKIPPED_SILENCE_MS = 400
"""Digital silence of this length is not passed to Silero, whose state is reset after it."""

ONSET_THRESHOLD, OFFSET_THRESHOLD = 0.5, 0.35
"""These are Silero's default probability thresholds for entering and leaving speech."""

SPEECH_LEVEL_SPAN_MS = 1000
"""The speech level is measured over this span before the end of a segment."""

SMOOTHING_MS = 5

MAX_FRAGMENT_DISTANCE_MS = 600
"""How far after a speech segment to search for a fragment, the start of a word that is cut off.

A fragment can be too short for Silero to detect.
"""

MIN_RATIO_TO_SPEECH, MIN_RATIO_TO_FLOOR = 10 ** (-40 / 10), 10 ** (8 / 10)
"""A fragment must be within 40 dB of the speech level, and 8 dB above the noise floor."""

MIN_FRAGMENT_MS, MIN_FRAGMENT_POWER = 10, 10 ** (-55 / 10)
"""A sound before digital silence is a click if it is shorter than 10 ms or ends below -55 dBFS."""

DECAY_SPAN_MS, MAX_DECAY_RATIO = 30, 10 ** (-9 / 10)
"""A sound that decays by 9 dB in its last 30 ms, as a fade or a click does, is not cut off."""

TONE_BLOCK_MS, MAX_TONE_POWER_RATIO = 40, 10 ** (1.5 / 10)
"""Silero detects the onset of some tones as speech.

Unlike a tone, speech varies by more than 1.5 dB between blocks of 40 ms.
"""

CUT_BLOCK_MS, MIN_CUT_LEVEL_RATIO = 10, 10 ** (-25 / 10)
CUT_DROP_MS, MIN_CUT_DROP_RATIO = 3, 10 ** (20 / 10)
"""Speech ends abruptly if its last 10 ms are within 25 dB of its level, and 20 dB above the
following 3 ms.
"""

MIN_HARD_CUT_DROP_RATIO = 10 ** (40 / 10)
"""Decaying speech counts as cut off if its power then drops by 40 dB at once, unlike a fade."""


def detect_speech(audio: Audio) -> list[Span]:
    """Return the speech segments in 16 kHz `audio`.

    The edges are accurate to a few milliseconds on a quiet background, and less accurate in noise.
    """
    frames = audio[: len(audio) // SAMPLES_PER_MS * SAMPLES_PER_MS].reshape(-1, SAMPLES_PER_MS)
    power = np.einsum("ij,ij->i", frames, frames) / SAMPLES_PER_MS
    segments: list[tuple[int, int]] = []
    for region_start, region_end in find_true_runs(power > SILENCE_POWER, MIN_SKIPPED_SILENCE_MS):
        silero_segments = list(
            _run_silero(audio[region_start * SAMPLES_PER_MS : region_end * SAMPLES_PER_MS])
        )
        region = Region.from_track(audio, power, region_start, region_end, silero_segments)
        for start, end in silero_segments:
            edges = refine_edges(region, start, end)
            if edges and _has_varying_power(region.power[edges[0] : edges[1]]):
                segments.append((region_start + edges[0], region_start + edges[1]))
        if segments and region_end < len(power):
            segments += _find_cut_fragment(power, segments[-1], region_end)
    return merge_spans((Span(start / 1000, end / 1000) for start, end in segments), 0)


def find_abrupt_ends_s(audio: Audio, speech: Sequence[Span]) -> list[float]:
    """Return the end times of the `speech` segments that are cut off instead of fading out."""
    ends_s = []
    for start, end in ((round(span.start_s * 1000), round(span.end_s * 1000)) for span in speech):
        tail = audio[max(start, end - SPEECH_LEVEL_SPAN_MS) * SAMPLES_PER_MS : end * SAMPLES_PER_MS]
        blocks = tail[len(tail) % (CUT_BLOCK_MS * SAMPLES_PER_MS) :].reshape(
            -1, CUT_BLOCK_MS * SAMPLES_PER_MS
        )
        following_audio = audio[end * SAMPLES_PER_MS :][: CUT_DROP_MS * SAMPLES_PER_MS]
        if not (len(blocks) and len(following_audio)):
            continue
        block_powers, following_power = (
            np.square(blocks).mean(axis=1),
            np.square(following_audio).mean(),
        )
        min_power = block_powers.max() * MIN_CUT_LEVEL_RATIO
        if block_powers[-1] <= max(min_power, following_power * MIN_CUT_DROP_RATIO):
            continue
        is_sustained = (
            block_powers[-1]
            > block_powers[-DECAY_SPAN_MS // CUT_BLOCK_MS :].max() * MAX_DECAY_RATIO
        )
        final_power = np.square(tail[-CUT_DROP_MS * SAMPLES_PER_MS :]).mean()
        if is_sustained or final_power > max(min_power, following_power * MIN_HARD_CUT_DROP_RATIO):
            ends_s.append(end / 1000)
    return ends_s


def detect_speech_with_default_silero(audio: Audio) -> list[Span]:
    """Return Silero's segments with its default settings, as in HumDial's published scripts."""
    # This import loads Whisper's runtime, which the default rules do not need.
    from faster_whisper.vad import VadOptions, get_speech_timestamps

    defaults = VadOptions(min_speech_duration_ms=250, min_silence_duration_ms=100, speech_pad_ms=30)
    timestamps = get_speech_timestamps(audio, defaults)
    return [
        Span(span["start"] / SAMPLE_RATE_HZ, span["end"] / SAMPLE_RATE_HZ) for span in timestamps
    ]


def _run_silero(region: Audio) -> Iterator[tuple[int, int]]:
    """Yield the start and end of each Silero speech segment, in ms from the start of `region`."""
    # The model needs one window of leading silence, and reports the last sound up to two windows
    # late.
    padding = np.zeros(2 * WINDOW_SAMPLES + -len(region) % WINDOW_SAMPLES, np.float32)
    probability = compute_speech_probabilities(
        np.concatenate([padding[:WINDOW_SAMPLES], region, padding])
    )[1:]
    length_ms = len(region) // SAMPLES_PER_MS
    for start, end in find_true_runs(probability >= OFFSET_THRESHOLD, 0):
        confident_windows = np.flatnonzero(probability[start:end] >= ONSET_THRESHOLD)
        if len(confident_windows):
            start_ms = (start + int(confident_windows[0])) * WINDOW_MS
            yield min(start_ms, length_ms - 1), min(end * WINDOW_MS, length_ms)


def _find_cut_fragment(power: Audio, speech: tuple[int, int], cut: int) -> list[tuple[int, int]]:
    """Return the start of a word that follows `speech` and is cut off by digital silence at `cut`.

    The result is empty if there is no such word. All times are in ms.
    """
    start, end = speech
    if not SMOOTHING_MS < cut - end <= MAX_FRAGMENT_DISTANCE_MS:
        return []
    window_start = max(start, end - SPEECH_LEVEL_SPAN_MS)
    smoothed_power = np.convolve(
        power[window_start:cut], np.ones(SMOOTHING_MS) / SMOOTHING_MS, "same"
    )
    speech_power, following_power = (
        smoothed_power[: end - window_start].max(),
        smoothed_power[end - window_start :],
    )
    # The lower quartile is a noise floor that a little speech in the noise does not affect.
    noise_floor = np.partition(following_power, len(following_power) // 4)[
        len(following_power) // 4
    ]
    sounds = find_true_runs(
        following_power > max(speech_power * MIN_RATIO_TO_SPEECH, noise_floor * MIN_RATIO_TO_FLOOR),
        SMOOTHING_MS,
    )
    if not sounds or end + sounds[-1][1] < cut - SMOOTHING_MS:
        return []
    fragment = following_power[sounds[-1][0] : sounds[-1][1]]
    if len(fragment) < MIN_FRAGMENT_MS or (
        power[cut - SMOOTHING_MS : cut].max()
        < max(MIN_FRAGMENT_POWER, fragment[-DECAY_SPAN_MS:].max() * MAX_DECAY_RATIO)
    ):
        return []
    return [(end + sounds[-1][0], cut)]


def _has_varying_power(power: Audio) -> bool:
    """Return whether `power` varies like speech. A segment too short to test counts as speech."""
    inner_power = power[SMOOTHING_MS:-SMOOTHING_MS]
    block_powers = (
        inner_power[: len(inner_power) // TONE_BLOCK_MS * TONE_BLOCK_MS]
        .reshape(-1, TONE_BLOCK_MS)
        .mean(axis=1)
    )
    if len(block_powers) < 3:
        return True
    return bool(block_powers.max() > MAX_TONE_POWER_RATIO * block_powers.min())
