"""The simulator that talks to an agent in real time, and the SDK for writing agents."""

import os

# ONNX Runtime and Hugging Face would otherwise send telemetry from machines that hold hidden
# datasets.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
