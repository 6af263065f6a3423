import pytest

from duplex_sim.audio import SAMPLE_RATE_HZ, resample, to_pcm
from duplex_sim.session.onset import OnsetDetector
from tests.support.datasets import build_agent_track, build_track
from tests.support.signals import generate_noise


def detect_onset_s(audio, rate=SAMPLE_RATE_HZ):
    detector, pcm = OnsetDetector(), to_pcm(resample(audio, SAMPLE_RATE_HZ, rate))
    for frame_index in range(len(pcm) * 50 // rate):
        frame = pcm[frame_index * rate // 50 : (frame_index + 1) * rate // 50]
        if (onset_s := detector.process_frame(frame, (frame_index + 1) / 50)) is not None:
            return onset_s
    return None


@pytest.mark.parametrize("rate", [8000, 16_000, 22_050, 24_000, 48_000])
def test_speech_is_detected_at_any_sample_rate(rate):
    assert detect_onset_s(build_agent_track(3, (1, 3)), rate) == pytest.approx(1, abs=0.07)


@pytest.mark.parametrize("kind", ["white", "hum", "rumble"])
@pytest.mark.parametrize("level", [0.002, 0.2])
def test_steady_noise_is_not_speech_even_when_it_starts_suddenly(kind, level):
    assert detect_onset_s(build_track(6, (1.013, level * generate_noise(kind, 4)))) is None


@pytest.mark.parametrize("kind", ["white", "hum", "rumble"])
def test_speech_is_detected_over_comfort_noise(kind):
    audio = build_agent_track(4, (2, 4)) + 0.002 * generate_noise(kind, 4)
    assert detect_onset_s(audio) == pytest.approx(2, abs=0.1)
