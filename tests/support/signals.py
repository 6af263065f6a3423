"""Synthetic noise signals for tests of speech detection."""

import numpy as np

from duplex_sim.audio import SAMPLE_RATE_HZ


def generate_noise(kind, length_s):
    """Return `length_s` seconds of "white", "hum" or "rumble" noise with unit variance."""
    white = np.random.default_rng(0).standard_normal(length_s * SAMPLE_RATE_HZ)
    hum = np.sin(np.arange(len(white)) * 2 * np.pi * 120 / SAMPLE_RATE_HZ)
    rumble = np.convolve(white, np.ones(200), "same")
    sound = {"white": white, "hum": hum, "rumble": rumble}[kind]
    return (sound / sound.std()).astype(np.float32)
