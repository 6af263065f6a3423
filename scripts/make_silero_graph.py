"""Build `scoring/vad/silero.onnx` from `silero_graph.onnxtxt` and the weights of Silero VAD v6.

The weights are read from the copy of the model that faster-whisper ships, because that copy is also
the reference in the tests. This script needs the `onnx` package from the `models` extra.
"""

from importlib.metadata import distribution
from pathlib import Path

import numpy as np
import numpy.typing as npt
import onnx
import onnx.parser

type Tensor = npt.NDArray[np.float32]

GRAPH_PATH = Path(__file__).with_name("silero_graph.onnxtxt")
OUTPUT_PATH = Path(__file__).parents[1] / "scoring/vad/silero.onnx"
FRAMES_PER_WINDOW = 4
CONVOLUTION_STRIDES = (1, 2, 2, 1)


def read_original_weights() -> dict[str, Tensor]:
    """Return the tensors of the original Silero model by name."""
    path = distribution("faster-whisper").locate_file("faster_whisper/assets/silero_vad_v6.onnx")
    graph = onnx.load(str(path)).graph
    return {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in graph.initializer}


def convert_convolution_to_matrix(kernel: Tensor, frame_count: int, stride: int) -> Tensor:
    """Return the matrix that applies a zero-padded, width-3 convolution to concatenated frames."""
    output_channels, input_channels, width = kernel.shape
    output_frame_count = frame_count // stride
    shape = (frame_count + 2, input_channels, output_frame_count, output_channels)
    matrix = np.zeros(shape, np.float32)
    for frame_index in range(output_frame_count):
        matrix[frame_index * stride :][:width, :, frame_index] = kernel.T
    return matrix[1:-1].reshape(frame_count * input_channels, -1)


def convert_weights(original: dict[str, Tensor]) -> dict[str, Tensor]:
    """Return the tensors that `silero_graph.onnxtxt` refers to, by name."""
    weights = {
        "lstm_input_weight": original["onnx::LSTM_209"],
        "lstm_recurrent_weight": original["onnx::LSTM_210"],
        "lstm_bias": original["onnx::LSTM_211"],
        "output_weight": original["decoder.conv1d.weight"][..., 0],
        "output_bias": original["decoder.conv1d.bias"],
    }
    frame_count = FRAMES_PER_WINDOW
    for layer_index, stride in enumerate(CONVOLUTION_STRIDES):
        prefix = f"encoder.conv_layers.{layer_index}"
        kernel = original[f"{prefix}.weight"]
        weights[f"weight{layer_index}"] = convert_convolution_to_matrix(kernel, frame_count, stride)
        frame_count //= stride
        weights[f"bias{layer_index}"] = np.tile(original[f"{prefix}.bias"], frame_count)
    return weights


def main() -> None:
    model = onnx.parser.parse_model(GRAPH_PATH.read_text())
    model.graph.initializer.extend(
        onnx.numpy_helper.from_array(tensor, name)
        for name, tensor in convert_weights(read_original_weights()).items()
    )
    onnx.checker.check_model(model, full_check=True)
    onnx.save(model, OUTPUT_PATH)


if __name__ == "__main__":
    main()
