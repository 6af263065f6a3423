"""Speech probabilities from Silero VAD v6, computed three times as fast as by its original graph.

The original graph computes the spectrum by convolution and then convolves over four frames at a
time, which leaves the CPU mostly idle. Here the spectrum is an FFT, and each convolution is one
matrix product over a batch of windows.

`scripts/make_silero_graph.py` builds `silero.onnx`. Its weights are the Silero Team's, under the
MIT licence in `silero.LICENSE`.
"""

from functools import cache
from pathlib import Path

import numpy as np
import onnxruntime
from numpy.lib.stride_tricks import sliding_window_view

from duplex_sim.audio import Audio

WINDOW_SAMPLES = 512
"""The model returns one probability for each window of this many samples at 16 kHz."""

FRAME_SAMPLES, HOP_SAMPLES = 256, 128
FRAMES_PER_WINDOW = WINDOW_SAMPLES // HOP_SAMPLES

CONTEXT_SAMPLES = 64
"""The frames of a window extend this far beyond each of its ends.

The context before the window is the preceding audio. The context after it is a reflection of the
window's own end.
"""

MAX_BATCH_WINDOWS = 64
"""The maximum number of windows per model call. A batch of this size fits in the CPU cache."""

_CONTEXT_PADDING = np.zeros(CONTEXT_SAMPLES, np.float32)
_INITIAL_LSTM_STATE = np.zeros((1, 1, 128), np.float32)

_TAPER = FRAME_SAMPLES * np.hanning(FRAME_SAMPLES + 1)[:-1].astype(np.float32)
"""Silero's periodic Hann window, multiplied by the FFT length to undo the FFT's normalization.

The FFT is normalized because NumPy otherwise computes it in double precision.
"""


def compute_speech_probabilities(audio: Audio) -> Audio:
    """Return the speech probability of each window of `audio`.

    The length of `audio` must be a positive multiple of `WINDOW_SAMPLES`.
    """
    model = load_silero_model()
    window_count = len(audio) // WINDOW_SAMPLES
    padded = np.concatenate([_CONTEXT_PADDING, audio, _CONTEXT_PADDING])
    frames = sliding_window_view(padded, FRAME_SAMPLES)[::HOP_SAMPLES]
    frames = frames.reshape(window_count, FRAMES_PER_WINDOW, FRAME_SAMPLES)
    window_end = FRAME_SAMPLES - CONTEXT_SAMPLES
    batch_probabilities, hidden, cell = [], _INITIAL_LSTM_STATE, _INITIAL_LSTM_STATE
    for batch_start in range(0, window_count, MAX_BATCH_WINDOWS):
        batch = frames[batch_start : batch_start + MAX_BATCH_WINDOWS]
        tapered = batch * _TAPER
        reflection = batch[:, -1, window_end - 2 : window_end - 2 - CONTEXT_SAMPLES : -1]
        tapered[:, -1, window_end:] = reflection * _TAPER[window_end:]
        spectra = np.abs(np.fft.rfft(tapered, norm="forward")).reshape(len(batch), -1)
        inputs = {"spectra": spectra, "hidden": hidden, "cell": cell}
        probabilities, hidden, cell = model.run(None, inputs)
        batch_probabilities.append(probabilities.ravel())
    return np.concatenate(batch_probabilities)


@cache
def load_silero_model() -> onnxruntime.InferenceSession:
    """Return a single-threaded inference session for the bundled model, loading it only once."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = options.inter_op_num_threads = 1
    return onnxruntime.InferenceSession(
        Path(__file__).with_suffix(".onnx"), options, providers=["CPUExecutionProvider"]
    )
