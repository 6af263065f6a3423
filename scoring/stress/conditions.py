"""Signal processing that applies stress conditions to 16 kHz audio.

No condition delays the audio or changes its length.
"""

import hashlib
import math
from functools import reduce
from typing import NamedTuple, assert_never

import numpy as np
import numpy.typing as npt

from duplex_sim.agents import SAMPLE_RATE, answer
from duplex_sim.audio import SAMPLE_RATE_HZ, Audio
from duplex_sim.protocol import FRAME_SAMPLES
from scoring.stress import Stress, StressKind
from scoring.stress.parsing import decode_noise

MAX_PEAK = 0.99
"""The output is attenuated so that its peak does not exceed this fraction of full scale."""
MIN_SPEECH_POWER_RATIO = 10 ** (-15.9 / 10)
"""The fraction of the speech power below which a frame is silence. ITU-T P.56 gives the 15.9 dB."""

ROOM_VOLUME_M3 = 150
"""The volume of a meeting room that is long enough for a speaker 5 m away."""
REFERENCE_DISTANCE_M = 1
DISTANCE_RT60_S = 0.4
"""The reverberation time of the distance condition, which is the same as in TELEVAL."""
FIRST_ECHO_S = 0.005
"""The delay between the direct sound and the first reflection in the room impulse response."""

LOW_PASS_ORDER = 4
LOW_PASS_PADDING_S = 0.25
"""The duration of the zero padding before the FFT of the low-pass filter.

It exceeds the ringing at the lowest cutoff, so that the end of a clip cannot wrap around to its
start.
"""

BABBLE_SPEEDS = (0.72, 0.78, 0.84, 0.9, 0.96, 1.04, 1.1, 1.16)
"""The playback speed of each babble talker.

A speed change shifts pitch and formants, which produces a different voice.
"""
SPEED_JITTER_BLOCK_SAMPLES = SAMPLE_RATE_HZ // 20
SPEED_JITTER = 0.04
"""The relative random change of a talker's speed in each block.

The source recording is public, so at a constant speed an agent could align and subtract it.
"""


class StressLayers(NamedTuple):
    """Separate voice and noise signals, whose sum stays below full scale at any time offset."""

    voice: Audio
    noise: Audio | None


def apply_stress(audio: Audio, stress: Stress, seed_key: str) -> Audio:
    """Return `audio` degraded by `stress`. The result is deterministic for a given `seed_key`."""
    voice, noise = create_stress_layers(audio, stress, seed_key, len(audio))
    return voice if noise is None else voice + noise


def create_stress_layers(
    audio: Audio, stress: Stress, seed_key: str, noise_samples: int
) -> StressLayers:
    """Return the degraded voice, and separately `noise_samples` of noise if `stress` adds any.

    A session whose timing is not known in advance mixes the two during playback.
    """
    if not (power := compute_speech_power(audio)):
        return StressLayers(audio, None)
    # The seed includes the secret audio, so that an agent cannot reproduce and subtract the noise.
    # It excludes the level, so that the conditions of a sweep differ only in level.
    seed = hashlib.sha256(seed_key.encode() + audio.tobytes()).digest()
    rng = np.random.default_rng(int.from_bytes(seed))
    voice, noise, level = audio, None, stress.level
    match stress.kind:
        case StressKind.WHITE:
            noise = _normalize_power(rng.standard_normal(noise_samples, np.float32))
        case StressKind.BABBLE:
            talkers = (_create_babble_voice(speed, noise_samples, rng) for speed in BABBLE_SPEEDS)
            noise = _normalize_power(reduce(np.add, talkers))
        case StressKind.NOISE:
            # The recording is normalized as a whole, so that its quiet parts stay quiet.
            noise = _loop_audio(
                _normalize_power(decode_noise(stress.recording or "")), noise_samples, rng
            )
        case StressKind.REVERB:
            voice = _apply_reverb(audio, level / 1000, REFERENCE_DISTANCE_M, rng)
        case StressKind.DISTANCE:
            voice = _apply_reverb(audio, DISTANCE_RT60_S, level, rng)
        case StressKind.PACKET_LOSS:
            is_received = rng.random(math.ceil(len(audio) / FRAME_SAMPLES)) >= level / 100
            voice = audio * is_received.repeat(FRAME_SAMPLES)[: len(audio)]
        case StressKind.DISTORTION:
            voice = _match_speech_power(audio, _clip_samples(audio, level))
        case StressKind.LOW_PASS:
            voice = _match_speech_power(audio, _apply_low_pass(audio, level))
        case _:
            assert_never(stress.kind)
    if noise is None:
        return StressLayers(voice * min(1, MAX_PEAK / (_compute_peak(voice) or 1)), None)
    noise = noise * math.sqrt(power / 10 ** (level / 10))
    gain = min(1, MAX_PEAK / (_compute_peak(voice) + _compute_peak(noise)))
    return StressLayers(voice * gain, noise * gain)


def compute_speech_power(audio: Audio) -> float:
    """Return the mean square of the speech in `audio`, so that silence does not affect the SNR."""
    return _compute_power(audio[_compute_speech_mask(audio)]) if audio.any() else 0.0


def _compute_speech_mask(audio: Audio) -> npt.NDArray[np.bool_]:
    """Return a mask of the samples that belong to speech frames.

    Removing quiet frames raises the mean power, so the threshold is reapplied until it converges.
    """
    frames = np.pad(audio, (0, -len(audio) % FRAME_SAMPLES)).reshape(-1, FRAME_SAMPLES)
    powers = np.square(frames, dtype=float).mean(axis=1)
    speech_frames = np.ones(len(powers), bool)
    while (
        speech_frames
        & ~(above_threshold := powers >= powers[speech_frames].mean() * MIN_SPEECH_POWER_RATIO)
    ).any():
        speech_frames &= above_threshold
    return speech_frames.repeat(FRAME_SAMPLES)[: len(audio)]


def _compute_power(audio: Audio) -> float:
    return float(np.square(audio, dtype=float).mean())


def _normalize_power(audio: Audio) -> Audio:
    return audio / math.sqrt(_compute_power(audio) or 1)


def _compute_peak(audio: Audio) -> float:
    return float(np.abs(audio).max())


def _match_speech_power(original: Audio, processed: Audio) -> Audio:
    """Scale `processed` to the speech power of `original`, so that volume is not a confound."""
    speech_mask = _compute_speech_mask(original)
    power = _compute_power(processed[speech_mask])
    return (
        processed * math.sqrt(_compute_power(original[speech_mask]) / power) if power else processed
    )


def _clip_samples(audio: Audio, fraction: float) -> Audio:
    """Clip `audio` at the amplitude that `fraction` of its speech samples exceed."""
    amplitudes = np.abs(audio[_compute_speech_mask(audio)])
    limit = float(np.quantile(amplitudes[amplitudes > 0], 1 - fraction))
    return audio.clip(-limit, limit)


def _apply_low_pass(audio: Audio, cut_off_hz: float) -> Audio:
    """Apply the magnitude response of a Butterworth filter with zero phase, which adds no delay."""
    fft_size = _compute_fft_size(len(audio) + round(LOW_PASS_PADDING_S * SAMPLE_RATE_HZ))
    gain = (
        1 + (np.fft.rfftfreq(fft_size, 1 / SAMPLE_RATE_HZ) / cut_off_hz) ** (2 * LOW_PASS_ORDER)
    ) ** -0.5
    return _apply_filter(audio, gain)


def _apply_reverb(
    audio: Audio, rt60_s: float, distance_m: float, rng: np.random.Generator
) -> Audio:
    """Convolve `audio` with a synthetic room impulse response (Sabine and Polack models).

    The direct sound has no delay and decays with `distance_m`, while the diffuse tail is constant.
    At `REFERENCE_DISTANCE_M`, the result has the energy of the original.
    """
    times_s = np.arange(round(rt60_s * SAMPLE_RATE_HZ)) / SAMPLE_RATE_HZ
    impulse_response = rng.standard_normal(len(times_s)) * 10 ** (-3 * times_s / rt60_s)
    impulse_response[times_s < FIRST_ECHO_S] = 0
    critical_distance_m = 0.057 * math.sqrt(ROOM_VOLUME_M3 / rt60_s)
    impulse_response /= np.linalg.norm(impulse_response) * critical_distance_m
    impulse_response[0] = 1 / distance_m
    impulse_response /= math.hypot(1 / REFERENCE_DISTANCE_M, 1 / critical_distance_m)
    return _apply_filter(
        audio, np.fft.rfft(impulse_response, _compute_fft_size(len(audio) + len(impulse_response)))
    )


def _compute_fft_size(sample_count: int) -> int:
    """Return the smallest power of two that exceeds `sample_count`."""
    return 1 << sample_count.bit_length()


def _apply_filter(audio: Audio, spectrum: npt.NDArray[np.inexact]) -> Audio:
    """Multiply the spectrum of `audio` by the frequency response `spectrum`."""
    fft_size = 2 * (len(spectrum) - 1)
    return np.fft.irfft(np.fft.rfft(audio, fft_size) * spectrum)[: len(audio)].astype(np.float32)


def _loop_audio(sound: Audio, sample_count: int, rng: np.random.Generator) -> Audio:
    """Repeat `sound` from a random offset until it has `sample_count` samples."""
    return np.resize(np.roll(sound, rng.integers(len(sound))), sample_count)


def _create_babble_voice(speed: float, sample_count: int, rng: np.random.Generator) -> Audio:
    """Return one babble voice, time-reversed so that it has no words for an agent to answer."""
    # `answer()` returns the speech recording that the built-in agents play as their reply.
    voice = answer()[::-1]
    block_speeds = speed * rng.uniform(
        1 - SPEED_JITTER, 1 + SPEED_JITTER, sample_count // SPEED_JITTER_BLOCK_SAMPLES + 1
    )
    steps = (block_speeds * SAMPLE_RATE / SAMPLE_RATE_HZ).repeat(SPEED_JITTER_BLOCK_SAMPLES)[
        :sample_count
    ]
    positions = (rng.uniform(0, len(voice)) + steps.cumsum()) % (len(voice) - 1)
    return np.asarray(np.interp(positions, np.arange(len(voice)), voice), np.float32)
