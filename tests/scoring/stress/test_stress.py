"""Tests of parsing stress conditions and of their effect on audio."""

import numpy as np
import pydantic
import pytest
import soundfile
from hypothesis import given
from hypothesis import strategies as st

from duplex_sim.agents import SAMPLE_RATE, answer
from duplex_sim.audio import SAMPLE_RATE_HZ, resample
from duplex_sim.errors import InputError
from scoring.stress import LEVEL_SCALES, Stress, StressKind
from scoring.stress.conditions import apply_stress, create_stress_layers
from scoring.stress.parsing import parse_stress_conditions

SPEECH = resample(answer()[: 2 * SAMPLE_RATE], SAMPLE_RATE, SAMPLE_RATE_HZ) * 0.5
IMPULSE = np.pad(np.float32([0.5]), (SAMPLE_RATE_HZ // 4, 2 * SAMPLE_RATE_HZ))


def apply_condition(audio, condition, seed_key="sample"):
    return apply_stress(audio, Stress.model_validate(condition), seed_key)


def create_tone(frequency_hz, amplitude=0.1, duration_s=1):
    return (
        amplitude
        * np.sin(2 * np.pi * frequency_hz * np.arange(duration_s * SAMPLE_RATE_HZ) / SAMPLE_RATE_HZ)
    ).astype(np.float32)


def compute_power_db(audio):
    return 10 * np.log10(np.mean(np.square(audio, dtype=float)))


@pytest.mark.parametrize("kind", ["white", "babble"])
@pytest.mark.parametrize("silence_s", [0, 20])
def test_the_snr_is_that_of_the_speech_however_much_silence_there_is(kind, silence_s):
    room_tone = (
        np.random.default_rng(0).normal(0, 1e-4, silence_s * SAMPLE_RATE_HZ).astype(np.float32)
    )
    audio = np.concatenate([create_tone(440), room_tone])
    assert compute_power_db(create_tone(440)) - compute_power_db(
        apply_condition(audio, f"{kind}=10") - audio
    ) == pytest.approx(10, abs=0.01)


def test_a_mix_that_would_clip_is_attenuated_and_keeps_its_snr():
    voice, noise = create_stress_layers(
        create_tone(440, amplitude=1), Stress(kind="white", level=-5), "", SAMPLE_RATE_HZ
    )
    assert np.abs(voice).max() + np.abs(noise).max() < 1
    assert compute_power_db(voice) - compute_power_db(noise) == pytest.approx(-5, abs=0.01)


def test_babble_has_the_spectrum_of_speech_and_no_pauses():
    noise = create_stress_layers(
        SPEECH, Stress(kind="babble", level=0), "", 30 * SAMPLE_RATE_HZ
    ).noise
    spectrum = np.abs(np.fft.rfft(noise)) ** 2
    assert spectrum[: len(spectrum) // 4].sum() > 0.8 * spectrum.sum()
    assert (
        min(map(compute_power_db, noise.reshape(-1, SAMPLE_RATE_HZ // 4)))
        > compute_power_db(noise) - 10
    )


def test_custom_noise_is_embedded_in_the_condition(tmp_path):
    soundfile.write(tmp_path / "a=hum.wav", create_tone(100, amplitude=0.01), SAMPLE_RATE_HZ)
    soundfile.write(tmp_path / "whine.wav", create_tone(3000), SAMPLE_RATE_HZ)
    [hum], [whine] = (
        parse_stress_conditions([f"{tmp_path / name}=6"]) for name in ("a=hum.wav", "whine.wav")
    )
    (tmp_path / "a=hum.wav").unlink()
    speech = create_tone(440, duration_s=3)
    noise = apply_stress(speech, Stress.model_validate_json(hum.model_dump_json()), "") - speech
    assert np.abs(np.fft.rfft(noise)).argmax() == 3 * 100
    assert compute_power_db(speech) - compute_power_db(noise) == pytest.approx(6, abs=0.01)
    assert str(hum) != str(whine)
    with pytest.raises(InputError, match="no such file"):
        parse_stress_conditions([f"{tmp_path}/a=hum.wav=6"])


def test_noise_depends_on_the_seed_key_and_the_audio_but_not_the_level():
    def extract_noise(audio, condition, seed_key):
        return apply_condition(audio, condition, seed_key) - audio

    baseline = extract_noise(create_tone(440), "white=10", "a")
    assert np.array_equal(baseline, extract_noise(create_tone(440), "white=10", "a"))
    assert np.corrcoef(baseline, extract_noise(create_tone(440), "white=20", "a"))[0, 1] > 0.999
    assert abs(np.corrcoef(baseline, extract_noise(create_tone(440), "white=10", "b"))[0, 1]) < 0.05
    assert abs(np.corrcoef(baseline, extract_noise(create_tone(441), "white=10", "a"))[0, 1]) < 0.05


@pytest.mark.parametrize(
    "condition",
    ["white=-5", "babble=-5", "reverb=1000", "packet-loss=50", "distortion=0.6", "low-pass=100"],
)
def test_no_condition_delays_the_audio(condition):
    sample_count = 4 * len(SPEECH)
    spectra = (
        np.fft.rfft(apply_condition(SPEECH, condition), sample_count)
        * np.fft.rfft(SPEECH, sample_count).conj()
    )
    assert np.fft.irfft(spectra / (np.abs(spectra) + 1e-3)).argmax() == 0


@pytest.mark.parametrize("rt60_ms", [500, 2000])
def test_reverberation_decays_by_60_db_in_the_configured_time(rt60_ms):
    response = apply_condition(IMPULSE, f"reverb={rt60_ms}")[SAMPLE_RATE_HZ // 4 + 1 :].astype(
        float
    )
    decay_db = 10 * np.log10(np.cumsum(response[::-1] ** 2)[::-1] / (response @ response) + 1e-20)
    t30_ms = 2 * 1000 * ((decay_db < -35).argmax() - (decay_db < -5).argmax()) / SAMPLE_RATE_HZ
    assert t30_ms == pytest.approx(rt60_ms, rel=0.05)


def test_distance_attenuates_only_the_direct_sound_and_adds_no_delay():
    near, far = (apply_condition(IMPULSE, f"distance={metres}") for metres in (1, 5))
    onset = SAMPLE_RATE_HZ // 4
    assert np.abs(far[:onset]).max() < 1e-6
    assert far[onset] == pytest.approx(near[onset] / 5, rel=1e-4)
    assert far[onset + 1 :] == pytest.approx(near[onset + 1 :], abs=1e-6)
    assert compute_power_db(near) == pytest.approx(compute_power_db(IMPULSE), abs=0.01)


def test_packet_loss_drops_whole_frames_and_a_higher_rate_drops_a_superset():
    audio = np.full(60 * SAMPLE_RATE_HZ, 0.1, np.float32)
    mild, harsh = (
        apply_condition(audio, f"packet-loss={percent}").reshape(-1, 320) == 0
        for percent in (10, 50)
    )
    assert (mild.all(axis=1) == mild.any(axis=1)).all()
    assert (mild.mean(), harsh.mean()) == pytest.approx((0.1, 0.5), abs=0.03)
    assert harsh[mild].all()


def test_distortion_clips_the_configured_fraction_and_preserves_power():
    distorted = apply_condition(
        np.pad(create_tone(437), (0, 9 * SAMPLE_RATE_HZ)), "distortion=0.4"
    )[:SAMPLE_RATE_HZ]
    assert np.mean(np.abs(distorted) == np.abs(distorted).max()) == pytest.approx(0.4, abs=0.01)
    assert compute_power_db(distorted) == pytest.approx(
        compute_power_db(create_tone(437)), abs=0.01
    )


def test_the_low_pass_is_3_db_down_at_its_cut_off_and_falls_24_db_an_octave():
    spectrum = np.abs(
        np.fft.rfft(
            apply_condition(create_tone(50) + create_tone(500) + create_tone(2000), "low-pass=500")
        )
    )
    assert 20 * np.log10(spectrum[[500, 2000]] / spectrum[50]) == pytest.approx([-3, -48], abs=0.5)


@given(
    st.sampled_from([kind for kind in StressKind if kind is not StressKind.NOISE]),
    st.floats(0, 1),
    st.integers(0, 3000),
    st.sampled_from([0, 1e-4, 1]),
    st.integers(0, 1000),
)
def test_any_condition_keeps_the_length_and_stays_below_full_scale(
    kind, fraction, sample_count, amplitude, seed
):
    low, high = sorted(LEVEL_SCALES[kind][1:])
    audio = (np.random.default_rng(seed).uniform(-1, 1, sample_count) * amplitude).astype(
        np.float32
    )
    original = audio.copy()
    degraded = apply_stress(
        audio, Stress(kind=kind, level=min(high, low + fraction * (high - low))), "key"
    )
    assert (degraded.shape, degraded.dtype) == (audio.shape, np.float32)
    assert (np.abs(degraded) < 1).all()
    assert np.array_equal(audio, original)


def test_levels_are_sorted_from_mildest_to_harshest():
    assert list(map(str, parse_stress_conditions(["White = 0, 20,-5,20"]))) == [
        "white=20",
        "white=0",
        "white=-5",
    ]
    assert list(map(str, parse_stress_conditions(["packet_loss=50,10"]))) == [
        "packet-loss=10",
        "packet-loss=50",
    ]
    assert Stress.model_validate_json('"lowpass=800"') == Stress(kind="low-pass", level=800)


@pytest.mark.parametrize(
    ("condition", "cause"),
    [
        ("pink=10", "one of white, babble"),
        ("white", "must be one number without a unit"),
        ("white=10dB", "must be one number without a unit"),
        ("white=nan", "from -20 to 60"),
        ("reverb=0.5", r"from 50 to 5000 \(reverberation time, ms\)"),
        ("packet-loss=0.2", "from 1 to 90"),
    ],
)
def test_an_invalid_condition_is_rejected_with_its_range_or_unit(condition, cause):
    with pytest.raises(InputError, match=cause):
        parse_stress_conditions([condition])
    with pytest.raises(pydantic.ValidationError, match=cause):
        Stress.model_validate(condition)


@pytest.mark.parametrize("name", ["~no-such-user/cafe.wav", 300 * "x" + ".wav"], ids=["~", "long"])
def test_an_invalid_noise_file_name_is_an_input_error(name):
    with pytest.raises(InputError, match="there is no such file"):
        parse_stress_conditions([f"{name}=5"])
