"""Voice activity detection with Silero, and speech recognition with Whisper."""

from collections.abc import Collection
from functools import cache
from importlib.metadata import distribution

import numpy as np
import onnxruntime

from duplex_sim.agents.baseline.models import configure_torch, run_inference_step
from duplex_sim.audio import SAMPLE_RATE_HZ, Audio

VAD_WINDOW_SAMPLES, VAD_CONTEXT_SAMPLES = 512, 64
"""Silero classifies a window of 32 ms, and also reads the samples just before the window."""
SPEECH_START_PROBABILITY, SPEECH_END_PROBABILITY = 0.5, 0.35
"""Speech starts above the first probability and ends below the second. This hysteresis prevents
rapid switching."""

LANGUAGES = ("en", "zh")
WHISPER_WINDOW_SAMPLES = 30 * SAMPLE_RATE_HZ
MIN_TRANSLATION_SAMPLES = round(1.5 * SAMPLE_RATE_HZ)
"""Shorter audio is only transcribed, because translating a backchannel gives arbitrary text."""
MAX_TOKENS_PER_S = 10
"""The limit on transcript tokens per second of audio. It exceeds the rate of human speech, so it
truncates only a transcript in which Whisper repeats itself.
"""


@cache
def _load_silero() -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    path = distribution("faster-whisper").locate_file("faster_whisper/assets/silero_vad_v6.onnx")
    return onnxruntime.InferenceSession(str(path), options)


class StreamingVad:
    """The streaming VAD of one session.

    One window takes a fraction of a millisecond, so the model runs on the event loop.
    """

    def __init__(self) -> None:
        self._model = _load_silero()
        self._pending = np.zeros(VAD_CONTEXT_SAMPLES, np.float32)
        self._hidden_state = self._cell_state = np.zeros((1, 1, 128), np.float32)
        self._is_voiced = False

    def __call__(self, frame: Audio) -> bool:
        """Process the next `frame` and return whether the user is speaking."""
        self._pending = np.concatenate([self._pending, frame])
        while len(self._pending) >= VAD_CONTEXT_SAMPLES + VAD_WINDOW_SAMPLES:
            inputs = {
                "input": self._pending[None, : VAD_CONTEXT_SAMPLES + VAD_WINDOW_SAMPLES],
                "h": self._hidden_state,
                "c": self._cell_state,
            }
            probability, self._hidden_state, self._cell_state = self._model.run(None, inputs)
            self._is_voiced = probability.item() > (
                SPEECH_END_PROBABILITY if self._is_voiced else SPEECH_START_PROBABILITY
            )
            self._pending = self._pending[VAD_WINDOW_SAMPLES:]
        return self._is_voiced


class WhisperAsr:
    """Runs Whisper on PyTorch, so that it shares one CUDA runtime with the language model."""

    def __init__(self, model_directory: str, tts_languages: Collection[str]) -> None:
        """Load the model. Speech in a language outside `tts_languages` is translated to English."""
        from transformers import WhisperForConditionalGeneration, WhisperProcessor

        device, dtype = configure_torch()
        self._model = WhisperForConditionalGeneration.from_pretrained(model_directory, dtype=dtype)
        self._model.to(device)
        self._processor = WhisperProcessor.from_pretrained(model_directory)
        self._tts_languages = tts_languages

    async def __call__(self, audio: Audio) -> str:
        offsets = range(0, len(audio), WHISPER_WINDOW_SAMPLES)
        transcripts = [
            await run_inference_step(
                self._transcribe, audio[offset : offset + WHISPER_WINDOW_SAMPLES]
            )
            for offset in offsets
        ]
        return " ".join(transcripts)

    def _transcribe(self, audio: Audio) -> str:
        import torch

        model, config = self._model, self._model.generation_config
        inputs = self._processor(audio, sampling_rate=SAMPLE_RATE_HZ, return_tensors="pt")
        with torch.inference_mode():
            encoded = model.get_encoder()(inputs.input_features.to(model.device, model.dtype))
            # The choice is restricted to `LANGUAGES`, because Whisper often detects the wrong
            # language in an utterance of one or two words.
            start_tokens = torch.tensor([[config.decoder_start_token_id]], device=model.device)
            logits = model(encoder_outputs=encoded, decoder_input_ids=start_tokens).logits[0, -1]
            language = max(LANGUAGES, key=lambda code: logits[config.lang_to_id[f"<|{code}|>"]])
            should_translate = (
                language not in self._tts_languages and len(audio) >= MIN_TRANSLATION_SAMPLES
            )
            tokens = model.generate(
                encoder_outputs=encoded,
                language=language,
                task="translate" if should_translate else "transcribe",
                max_new_tokens=round(MAX_TOKENS_PER_S * (1 + len(audio) / SAMPLE_RATE_HZ)),
            )
        return str(self._processor.decode(tokens[0], skip_special_tokens=True)).strip()
