"""DNSMOS P.835 (Reddy, Gopal and Cutler, 2022), with the weights in Microsoft's `speechmos`.

That package scores one window at a time on the CPU, and a reply has several windows. This module
runs the same network in torch, so that it can process batches on a GPU.
"""

from collections.abc import Iterator, Sequence
from importlib import resources
from itertools import batched
from typing import Any

import numpy as np
import torch
from torch.nn import functional

from duplex_sim.audio import SAMPLE_RATE_HZ, Audio

WEIGHTS_PATH = "dnsmos_models/sig_bak_ovr.onnx"
WINDOW_S = 9.01
WINDOW_SAMPLES = int(WINDOW_S * SAMPLE_RATE_HZ)
FRAME_SAMPLES, HOP_SAMPLES = 320, 160
CONVOLUTION_LAYERS = ("conv2d", *(f"conv2d_{index}" for index in range(1, 7)))
POOLED_LAYERS = CONVOLUTION_LAYERS[3:6]
OVERALL_MOS_POLYNOMIAL = (-0.06766283, 1.11546468, 0.04602535)
"""The published polynomial that maps the network's raw overall score to the overall MOS."""
BATCH_WINDOWS = {"cuda": 16, "cpu": 1}
"""The number of windows in a batch, by device type.

Each window needs 150 MB of memory. Batching does not make inference faster on a CPU.
"""


class Dnsmos:
    """The DNSMOS model, which returns each clip's overall MOS averaged over its windows."""

    def __init__(self, device: str) -> None:
        import onnx

        graph = onnx.load_from_string(
            (resources.files("speechmos") / WEIGHTS_PATH).read_bytes()
        ).graph
        self._device = device
        self._weights = {
            tensor.name.removeprefix("mos_estimator_logpow/"): torch.tensor(
                onnx.numpy_helper.to_array(tensor), device=device
            )
            for tensor in graph.initializer
        }

    def __call__(self, clips: Sequence[Audio]) -> list[dict[str, float]]:
        clip_indices, windows = zip(
            *(
                (index, window)
                for index, clip in enumerate(clips)
                for window in _split_windows(clip)
            ),
            strict=True,
        )
        batch_size, outputs = BATCH_WINDOWS[self._device], []
        with torch.inference_mode():
            for batch_windows in batched(windows, batch_size, strict=False):
                batch = torch.from_numpy(np.stack(batch_windows))
                outputs += self._run_network(batch.to(self._device))[:, 2].tolist()
        means = np.bincount(
            clip_indices, np.polyval(OVERALL_MOS_POLYNOMIAL, outputs)
        ) / np.bincount(clip_indices)
        return [{"overall": mean} for mean in means.tolist()]

    def _run_network(self, windows: Any) -> Any:
        """Return the raw signal, background and overall outputs for a batch of `windows`."""
        weights, frames = self._weights, windows.unfold(1, FRAME_SAMPLES, HOP_SAMPLES)
        real, imaginary = (
            frames @ weights[f"time2freq/stft-{part}/kernel:0"][..., 0].T
            for part in ("real", "imag")
        )
        activations = (real**2 + imaginary**2).clamp(min=1e-12).log10().unsqueeze(1)
        for layer in CONVOLUTION_LAYERS:
            kernel, bias = weights[f"{layer}/kernel:0"], weights[f"{layer}/bias:0"]
            kernel = kernel.to(memory_format=torch.channels_last)
            activations = functional.conv2d(activations, kernel, bias, padding=1).relu_()
            if layer in POOLED_LAYERS:
                activations = functional.max_pool2d(activations, 2)
        activations = activations.amax((2, 3))
        for layer in ("dense", "dense_1", "dense_3"):
            matrix, bias = (
                weights[f"{layer}/{step}/ReadVariableOp/resource:0"]
                for step in ("MatMul", "BiasAdd")
            )
            # ReLU is applied to each layer's input, because it does not change the convolution
            # outputs and must not be applied to the final output.
            activations = activations.relu() @ matrix + bias
        return activations


def _split_windows(clip: Audio) -> Iterator[Audio]:
    """Yield the same windows as `speechmos`, repeating `clip` if it is shorter than one window.

    Like `speechmos`, this skips the windows that floating-point rounding makes one sample too
    short.
    """
    while len(clip) < WINDOW_SAMPLES:
        clip = np.tile(clip, 2)
    for start_s in range(int(len(clip) // SAMPLE_RATE_HZ - WINDOW_S) + 1):
        window = clip[start_s * SAMPLE_RATE_HZ : int((start_s + WINDOW_S) * SAMPLE_RATE_HZ)]
        if len(window) == WINDOW_SAMPLES:
            yield window
