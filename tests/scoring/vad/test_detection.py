"""Tests of speech detection and the accuracy of its edges."""

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from duplex_sim.audio import SAMPLE_RATE_HZ
from scoring.vad.detection import detect_speech, find_abrupt_ends_s
from tests.support.datasets import build_agent_track, build_track, load_utterance
from tests.support.signals import generate_noise


@settings(max_examples=25)
@given(st.floats(0, 3), st.floats(0.3, 1.0), st.sampled_from([0, 0.0005]))
@example(0.00128, 0.6, 0.0005)
def test_onsets_and_cuts_are_found_within_five_milliseconds(start_s, length_s, noise_level):
    audio = build_agent_track(5, (start_s, start_s + length_s))
    audible_s = np.flatnonzero(np.abs(audio) > 0.01 * np.abs(audio).max()) / SAMPLE_RATE_HZ
    segments = detect_speech(audio + noise_level * generate_noise("white", 5))
    assert segments[0].start_s == pytest.approx(audible_s[0], abs=0.005)
    if np.abs(audio[round((start_s + length_s - 0.003) * SAMPLE_RATE_HZ) :]).max() > 0.02:
        assert segments[-1].end_s == pytest.approx(start_s + length_s, abs=0.005)


def test_a_cut_in_mid_word_is_abrupt_and_a_natural_pause_is_not():
    audio = build_agent_track(6, (1, 3))
    speech = detect_speech(audio)
    assert len(speech) == 2
    assert find_abrupt_ends_s(audio, speech) == [3]


def test_a_cut_just_after_a_pause_is_found():
    audio = build_track(4, (1, load_utterance()), (2.5, load_utterance()[3200:3680]))
    assert detect_speech(audio)[-1].end_s == pytest.approx(2.53, abs=0.005)


@pytest.mark.parametrize("kind", ["white", "hum", "rumble"])
@pytest.mark.parametrize("level", [0, 0.002, 0.2])
def test_silence_and_noise_contain_no_speech(kind, level):
    assert detect_speech(build_track(6, (1, level * generate_noise(kind, 4)))) == []


@pytest.mark.parametrize("frequency", range(150, 900, 70))
def test_a_tone_is_not_detected_as_speech(frequency):
    tone = 0.2 * np.sin(
        np.arange(2 * SAMPLE_RATE_HZ) * 2 * np.pi * frequency / SAMPLE_RATE_HZ, dtype=np.float32
    )
    assert all(span.length_s < 0.15 for span in detect_speech(build_track(4, (1, tone))))


def test_detection_does_not_depend_on_earlier_audio():
    expected = detect_speech(build_agent_track(12, (8, 11)))
    assert detect_speech(build_agent_track(12, (1, 4), (8, 11)))[-len(expected) :] == expected


@pytest.mark.parametrize("sample_count", [0, 1, 17, 600])
def test_very_short_audio_does_not_raise(sample_count):
    assert (
        sum(span.length_s for span in detect_speech(load_utterance()[:sample_count]))
        <= sample_count / SAMPLE_RATE_HZ
    )
