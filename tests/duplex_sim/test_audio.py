from io import BytesIO

import numpy as np
import pytest
import soundfile
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from duplex_sim.audio import read_audio, resample, resample_track, to_audio, to_pcm
from duplex_sim.errors import Fault, InputError
from duplex_sim.recording import Recording, SessionLog, StoredRecording


def encode_wav(audio, rate=16_000, subtype="FLOAT"):
    file = BytesIO()
    soundfile.write(file, audio, rate, format="WAV", subtype=subtype)
    return BytesIO(file.getvalue())


@given(arrays(np.int16, 50))
def test_pcm_round_trips_through_float(pcm):
    assert np.array_equal(to_pcm(to_audio(pcm)), pcm)


SAMPLE_RATES = st.sampled_from([8000, 11_025, 16_000, 22_050, 24_000, 44_100, 48_000, 8001])


@settings(max_examples=30)
@given(
    SAMPLE_RATES,
    SAMPLE_RATES,
    st.floats(0, 4),
    st.lists(st.tuples(st.floats(0, 4), st.floats(0, 0.5))),
)
def test_skipping_silence_does_not_change_the_resampled_audio(rate, new_rate, length_s, sounds):
    pcm = np.zeros(round(length_s * rate), "<i2")
    for start_s, sound_length_s in sounds:
        segment = pcm[round(start_s * rate) :][: round(sound_length_s * rate)]
        segment[:] = np.random.default_rng(0).integers(-20_000, 20_000, len(segment))
    expected, actual = resample(to_audio(pcm), rate, new_rate), resample_track(pcm, rate, new_rate)
    assert abs(len(actual) - len(pcm) * new_rate / rate) <= 0.5
    assert np.abs(actual[: len(expected)] - expected).max(initial=0) < 1 / 32_768


def test_out_of_range_samples_are_clipped():
    assert to_pcm(np.array([1.5, -1.5], np.float32)).tolist() == [32767, -32768]


@pytest.mark.parametrize(
    ("open_source", "cause"),
    [
        (lambda: BytesIO(b"not audio"), "cannot be read as audio"),
        (lambda: encode_wav(np.array([0, np.nan])), "NaN or infinite"),
        (lambda: encode_wav(np.zeros(601), rate=1), "longer than 600 s"),
        (lambda: encode_wav(np.zeros(10), rate=10**6), "sample rate"),
    ],
)
def test_invalid_audio_is_rejected_with_its_cause(open_source, cause):
    with pytest.raises(InputError, match=cause):
        read_audio(open_source())


@pytest.mark.parametrize("rate", [16_000, 22_050, 48_000])
def test_agent_track_is_stored_losslessly(tmp_path, rate):
    agent = np.random.default_rng(0).integers(-30_000, 30_000, rate, "<i2")
    stored, log = StoredRecording(tmp_path / "a.b"), SessionLog(duration_s=1, cuts_s=(0.5,))
    stored.save(Recording(log, np.zeros(16_000, "<i2"), agent, rate))
    assert stored.read_log() == log
    assert np.array_equal(stored.read_tracks()[1], agent)


def test_failed_sample_is_stored_as_a_log_without_audio(tmp_path):
    stored = StoredRecording(tmp_path / "a")
    stored.save(Recording.from_failure(Fault.CRASHED, "It crashed."))
    assert [path.name for path in tmp_path.iterdir()] == ["a.json"]
    assert stored.read_log().fault is Fault.CRASHED
