"""Tests that the bundled Silero model matches the original graph."""

import numpy as np
import pytest
from faster_whisper.vad import get_vad_model

from scoring.vad.silero import MAX_BATCH_WINDOWS, WINDOW_SAMPLES, compute_speech_probabilities
from tests.support.datasets import build_agent_track
from tests.support.signals import generate_noise


@pytest.mark.parametrize("window_count", [2, MAX_BATCH_WINDOWS, 3 * MAX_BATCH_WINDOWS + 1])
def test_probabilities_match_the_original_silero_graph(window_count):
    audio = (build_agent_track(8, (0, 2), (3, 7)) + 0.003 * generate_noise("white", 8))[
        : window_count * WINDOW_SAMPLES
    ]
    # faster-whisper silences the end of the last window.
    expected = get_vad_model()(np.pad(audio, (0, WINDOW_SAMPLES))).ravel()[:-1]
    assert compute_speech_probabilities(audio) == pytest.approx(expected, abs=1e-4)
