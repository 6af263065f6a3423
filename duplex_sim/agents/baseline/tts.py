"""Speech synthesis with Piper, using one voice for each language."""

import json
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime

from duplex_sim.agents.baseline.models import (
    INFERENCE_THREAD_COUNT,
    TTS_SAMPLE_RATE_HZ,
    run_inference_step,
)
from duplex_sim.audio import Audio, resample

CHINESE_PATTERN = re.compile(r"[\u4e00-\u9fff]")
MARKUP_PATTERN = re.compile(r"[*#_`\[\]]")
"""These characters are removed, because Piper would read some of them aloud and would interpret
text in double brackets as phonemes."""


class PiperTts:
    def __init__(self, voice_paths: Iterable[Path]) -> None:
        """Load the voices in `voice_paths`. The first is the default for other languages."""
        self.voices = dict(map(_load_voice, voice_paths))

    async def __call__(self, text: str) -> Audio:
        return await run_inference_step(self._synthesize, MARKUP_PATTERN.sub(" ", text))

    def _synthesize(self, text: str) -> Audio:
        default_voice, *_ = self.voices.values()
        voice = self.voices.get("zh" if CHINESE_PATTERN.search(text) else "en", default_voice)
        sentences = [chunk.audio_float_array for chunk in voice.synthesize(text)]
        speech = np.concatenate([np.zeros(0, np.float32), *sentences])
        return resample(speech, voice.config.sample_rate, TTS_SAMPLE_RATE_HZ)


def _load_voice(voice_path: Path) -> tuple[str, Any]:
    """Return the language code and the Piper voice of the ONNX file at `voice_path`."""
    from piper import PiperConfig, PiperVoice

    config = json.loads(Path(f"{voice_path}.json").read_bytes())
    # `PiperVoice.load` would start one thread per host core, ignoring the container's CPU limit.
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = INFERENCE_THREAD_COUNT
    session = onnxruntime.InferenceSession(voice_path, options)
    return config["language"]["family"], PiperVoice(session, PiperConfig.from_dict(config))
