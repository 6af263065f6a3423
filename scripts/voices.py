"""TTS voices for the bundled example datasets. They need `pip install piper-tts` and espeak-ng.

The English voices are Piper's public-domain ljspeech, john and cori. Piper samples random noise, so
two runs produce slightly different audio.
"""

import subprocess
from functools import cache
from io import BytesIO
from pathlib import Path

import numpy as np
import soundfile
from huggingface_hub import hf_hub_download
from piper import PiperVoice

from duplex_sim.audio import SAMPLE_RATE_HZ, Audio, read_audio, resample

JOHN = "en/en_US/john/medium/en_US-john-medium"
CORI = "en/en_GB/cori/high/en_GB-cori-high"
LJSPEECH = "en/en_US/ljspeech/medium/en_US-ljspeech-medium"
MANDARIN = "cmn-latn-pinyin"

TRIM_THRESHOLD = 0.01
"""The amplitude, as a fraction of the peak, below which leading and trailing audio is trimmed."""


@cache
def _load_piper_voice(name: str) -> PiperVoice:
    hf_hub_download("rhasspy/piper-voices", f"{name}.onnx.json")
    return PiperVoice.load(hf_hub_download("rhasspy/piper-voices", f"{name}.onnx"))


def synthesize_speech(
    voice: str, text: str, rate: int = SAMPLE_RATE_HZ, peak: float = 0.5
) -> Audio:
    """Synthesize `text` at `rate` Hz, trim its leading and trailing silence and scale it to
    `peak`."""
    if voice == MANDARIN:
        command = ["espeak-ng", "-v", voice, "-s", "200", "--stdout", "--", text]
        audio = read_audio(BytesIO(subprocess.check_output(command)), rate)
    else:
        chunks = list(_load_piper_voice(voice).synthesize(text))
        audio = np.concatenate([chunk.audio_float_array for chunk in chunks])
        audio = resample(audio, chunks[0].sample_rate, rate)
    audio = audio / np.abs(audio).max()
    audible_indices = np.flatnonzero(np.abs(audio) > TRIM_THRESHOLD)
    return peak * audio[audible_indices[0] : audible_indices[-1] + 1]


def write_opus(path: Path, audio: Audio) -> None:
    """Write `audio` to `path` as Ogg/Opus, at about 2 kB per second."""
    path.parent.mkdir(parents=True, exist_ok=True)
    soundfile.write(
        path, audio, SAMPLE_RATE_HZ, format="OGG", subtype="OPUS", compression_level=0.96
    )
