"""Selects and downloads the baseline's models. When run as a script, it only downloads them.

This module imports nothing from the project, so that a Docker build does not download the weights
again when other code changes.
"""

import argparse
import os
import re
from dataclasses import dataclass
from pathlib import Path

from huggingface_hub import hf_hub_download, snapshot_download

OPTION_DEFAULTS_AND_HELP = {
    "whisper": (
        "openai/whisper-large-v3-turbo",
        "the Hugging Face name or the directory of a multilingual Whisper model",
    ),
    "llm": (
        "Qwen/Qwen3-4B-Instruct-2507",
        "the Hugging Face name or the directory of a chat model",
    ),
    "llm_url": (
        "",
        "the base URL of an OpenAI-compatible API for --llm, with the key $BASELINE_API_KEY",
    ),
    "voices": (
        "en_US-ljspeech-medium,zh_CN-huayan-medium",
        "comma-separated Piper voice names or .onnx files",
    ),
}
VOICE_REPOSITORY = "rhasspy/piper-voices"
VOICE_NAME_PATTERN = re.compile(r"(([a-z]+)_[A-Z]+)-(\w+)-(\w+)")
DOWNLOAD_PATTERNS = ["*.json", "*.txt", "*.jinja", "model.safetensors", "model-*.safetensors"]
"""Only these files are downloaded, because a repository often holds the same weights in several
formats."""


@dataclass(frozen=True)
class ModelLocations:
    """The locations of the baseline's models."""

    whisper: str
    llm: str
    """The model's directory or, if `llm_url` is set, the model's name on that server."""
    llm_url: str
    voices: list[Path]


def resolve_models_from_arguments() -> ModelLocations:
    """Parse the command line, download any missing models, and return their locations."""
    parser = argparse.ArgumentParser("python -m duplex_sim.agents.baseline")
    for name, (default, help_text) in OPTION_DEFAULTS_AND_HELP.items():
        variable = f"BASELINE_{name.upper()}"
        parser.add_argument(
            f"--{name.replace('_', '-')}",
            default=os.environ.get(variable) or default,
            help=f"{help_text} (default: ${variable} or %(default)r)",
        )
    options = parser.parse_args()
    try:
        return ModelLocations(
            voices=[_resolve_voice_path(name.strip()) for name in options.voices.split(",")],
            whisper=_resolve_model_directory(options.whisper),
            llm=options.llm if options.llm_url else _resolve_model_directory(options.llm),
            llm_url=options.llm_url,
        )
    except (OSError, ValueError) as error:
        parser.error(
            f"cannot find or download a model. Check --whisper, --llm and --voices.\n{error}"
        )


def _resolve_model_directory(name: str) -> str:
    return (
        name if Path(name).is_dir() else snapshot_download(name, allow_patterns=DOWNLOAD_PATTERNS)
    )


def _resolve_voice_path(name: str) -> Path:
    if Path(name).is_file():
        return Path(name)
    if not (name_match := VOICE_NAME_PATTERN.fullmatch(name)):
        raise ValueError(
            f"The voice {name!r} is neither a file nor a name like en_US-ljspeech-medium."
        )
    path = name_match.expand(r"\2/\1/\3/\4/\g<0>.onnx")
    hf_hub_download(VOICE_REPOSITORY, f"{path}.json")
    return Path(hf_hub_download(VOICE_REPOSITORY, path))


if __name__ == "__main__":
    resolve_models_from_arguments()
