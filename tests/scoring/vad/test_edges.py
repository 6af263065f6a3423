"""Tests of speech edges on quiet and noisy backgrounds.

The expected edges are the first and last samples within 40 dB of the clean clip's peak.
"""

import functools

import numpy as np
import pytest

from duplex_sim.audio import SAMPLE_RATE_HZ, read_audio
from orchestrator.paths import DEMO_SET
from scoring.vad.detection import detect_speech, find_abrupt_ends_s
from tests.support.datasets import build_agent_track, build_track
from tests.support.signals import generate_noise

START_S, TRACK_S = 1, 5
CUT_S = 1.95
"""The reference answer is in the middle of a word at this time."""


def trim_to_audible(clip):
    indices = np.flatnonzero(np.abs(clip) > 0.01 * np.abs(clip).max())
    return clip[indices[0] : indices[-1] + 1]


@functools.cache
def load_requests():
    """Return the opening requests of the demo samples that the voice `john` speaks."""
    excluded_names = "pause-1", "third_party_before-1"
    paths = [path for path in sorted(DEMO_SET.glob("*-1.flac")) if path.stem not in excluded_names]
    return [trim_to_audible(read_audio(path)[: 4 * SAMPLE_RATE_HZ]) for path in paths]


def create_noise(kind):
    """Return `TRACK_S` of "pink" noise, "clicks" or a kind that `tests.support.signals` has."""
    white = generate_noise("white", TRACK_S)
    if kind == "pink":
        frequencies_hz = np.fft.rfftfreq(len(white), 1 / SAMPLE_RATE_HZ)
        return np.fft.irfft(np.fft.rfft(white) / np.sqrt(np.maximum(frequencies_hz, 20)))
    if kind == "clicks":
        return white * np.exp(-(np.arange(len(white)) / SAMPLE_RATE_HZ % 0.17) / 0.004)
    return generate_noise(kind, TRACK_S)


def mix_with_noise(clip, kind, snr_db):
    background = create_noise(kind)
    background = background * clip.std() / background.std() * 10 ** (-snr_db / 20)
    return (build_track(TRACK_S, (START_S, clip)) + background).astype(np.float32)


def measure_errors_ms(audio, clip, start_s=START_S):
    """Return the signed errors of the onset and the end of `clip` in `audio`."""
    speech = detect_speech(audio)
    edges_s = np.array([speech[0].start_s, speech[-1].end_s])
    return 1000 * (edges_s - [start_s, start_s + len(clip) / SAMPLE_RATE_HZ])


def load_cut_answer():
    return build_agent_track(2, (0, 2))[: round(CUT_S * SAMPLE_RATE_HZ)]


def measure_latency_errors_ms(kind, snr_db):
    """Return the absolute error of the latency from each request's end to each request's onset."""
    onsets_ms, ends_ms = np.transpose(
        [measure_errors_ms(mix_with_noise(clip, kind, snr_db), clip) for clip in load_requests()]
    )
    return np.abs(onsets_ms[:, None] - ends_ms)


@pytest.mark.parametrize(
    ("kind", "snr_db", "max_error_ms"),
    [
        ("white", np.inf, 5),
        ("pink", 20, 30),
        ("clicks", 30, 30),
        ("white", 20, 30),
        ("hum", 10, 30),
    ],
)
def test_mean_latency_error_is_within_the_goal(kind, snr_db, max_error_ms):
    assert measure_latency_errors_ms(kind, snr_db).mean() <= max_error_ms


def test_median_latency_error_is_within_30_ms_in_loud_pink_noise():
    # This noise masks the whole of some final consonants, which dominate the mean.
    assert np.median(measure_latency_errors_ms("pink", 10)) <= 30


def test_edges_stay_out_of_noise_that_digital_silence_surrounds():
    clip = load_requests()[0]
    audio = mix_with_noise(clip, "pink", 20)
    audio[: round((START_S - 0.4) * SAMPLE_RATE_HZ)] = audio[
        round((START_S + 0.4) * SAMPLE_RATE_HZ) + len(clip) :
    ] = 0
    assert np.abs(measure_errors_ms(audio, clip)).max() <= 30


@pytest.mark.parametrize(("kind", "snr_db"), [("white", np.inf), ("pink", 30)])
def test_only_a_cut_is_abrupt(kind, snr_db):
    audio = mix_with_noise(load_cut_answer(), kind, snr_db)
    assert find_abrupt_ends_s(audio, detect_speech(audio)) == [
        pytest.approx(START_S + CUT_S, abs=0.002)
    ]
    for clip in load_requests():
        audio = mix_with_noise(clip, kind, snr_db)
        assert find_abrupt_ends_s(audio, detect_speech(audio)) == []


@pytest.mark.parametrize("fade_s", [0.05, 0.1, 0.3])
def test_a_fade_is_detected_to_its_end_and_is_not_abrupt(fade_s):
    clip = load_cut_answer()
    clip[-round(fade_s * SAMPLE_RATE_HZ) :] *= np.linspace(1, 0, round(fade_s * SAMPLE_RATE_HZ))
    audio = build_track(TRACK_S, (START_S, clip))
    speech = detect_speech(audio)
    assert speech[-1].end_s == pytest.approx(START_S + CUT_S, abs=fade_s / 5)
    assert find_abrupt_ends_s(audio, speech) == []


@pytest.mark.parametrize(("snr_db", "max_error_ms"), [(np.inf, 15), (30, 50)])
def test_speech_ducked_by_15_db_is_detected_to_its_end(snr_db, max_error_ms):
    errors_ms = []
    for request in load_requests():
        clip = request.copy()
        clip[len(clip) // 4 :] *= 10 ** (-15 / 20)
        errors_ms.append(measure_errors_ms(mix_with_noise(clip, "pink", snr_db), clip)[1])
    assert np.abs(errors_ms).mean() <= max_error_ms


@pytest.mark.parametrize("snr_db", [np.inf, 10])
@pytest.mark.parametrize("offset_s", [0.501, 7.013])
def test_edges_do_not_depend_on_the_position_in_the_track(snr_db, offset_s):
    clip = load_requests()[0]
    audio = mix_with_noise(clip, "pink", snr_db)
    expected = measure_errors_ms(build_track(15, (1, audio)), clip, 1 + START_S)
    errors_ms = measure_errors_ms(build_track(15, (offset_s, audio)), clip, offset_s + START_S)
    assert errors_ms == pytest.approx(expected, abs=0.01)


def test_a_click_before_digital_silence_is_not_a_cut_word():
    clip = load_requests()[0]
    click = 0.05 * create_noise("clicks")[: SAMPLE_RATE_HZ // 10]
    audio = build_track(
        TRACK_S, (START_S, clip), (START_S + len(clip) / SAMPLE_RATE_HZ + 0.3, click)
    )
    assert abs(measure_errors_ms(audio, clip)[1]) <= 30
