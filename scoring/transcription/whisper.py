"""The ASR back end that runs Whisper locally through faster-whisper."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

import numpy as np

from duplex_sim.audio import SAMPLE_RATE_HZ, Pcm, to_audio
from scoring.common.languages import Language
from scoring.transcription.types import TranscriptionError, Word, load_style_prompt

Device = Literal["auto", "cpu", "cuda"]

BEAM_SIZE = 5
"""The beam size of the decoder, which is the same as in Whisper's published results."""
MAX_TOKENS_PER_S = 20
"""The token rate at which a transcript is truncated, which is twice that of fast Mandarin.

A higher rate means that the decoder is repeating itself.
"""
OPENING_PUNCTUATION = "\"'“¿([{-"
CLOSING_PUNCTUATION = "\"'.。,，!！?？:：;；”)]}、"


class LocalWhisper:
    """A `SpeechRecognizer` that imports faster-whisper and loads the model on first use."""

    def __init__(self, model: str, device: Device) -> None:
        self._model_name = model
        self._requested_device = device

    @cached_property
    def device(self) -> str:
        if self._requested_device != "auto":
            return self._requested_device
        import ctranslate2

        return "cuda" if ctranslate2.get_cuda_device_count() else "cpu"

    @property
    def name(self) -> str:
        return f"faster-whisper, {self.device}, {self._compute_type}"

    @property
    def _compute_type(self) -> str:
        return "float16" if self.device == "cuda" else "int8"

    @cached_property
    def _model(self) -> Any:
        from faster_whisper import WhisperModel

        # Without tokenizer.json, faster-whisper falls back to whisper-tiny's tokenizer, whose
        # "transcribe" token is the "translate" token of large-v3.
        if (model_directory := Path(self._model_name)).is_dir() and not (
            model_directory / "tokenizer.json"
        ).exists():
            raise TranscriptionError(
                f"The speech model {model_directory} cannot be loaded: it has no "
                "tokenizer.json.\nSet --asr-model to a directory converted with --copy_files "
                "tokenizer.json preprocessor_config.json."
            )
        try:
            return WhisperModel(self._model_name, self.device, compute_type=self._compute_type)
        # The hub client, the tokenizer and CTranslate2 have no more specific common exception type.
        except Exception as error:
            raise TranscriptionError(
                f"The speech model {self._model_name} cannot be loaded on {self.device}: "
                f"{' '.join(str(error).split())}\nSet --asr-model to a faster-whisper name, a hub "
                "id or a directory in CTranslate2's format, and check --asr-device."
            ) from error

    def recognize_batch(self, batch: Sequence[Pcm], language: Language) -> Iterator[list[Word]]:
        if language != "en" and not self._model.model.is_multilingual:
            raise TranscriptionError(
                f"The speech model {self._model_name} supports only English, not {language}. Set "
                "--asr-model to a multilingual model."
            )
        try:
            alignments = self._decode_and_align(batch, language)
        # CUDA libraries are loaded and GPU memory is allocated only at the first inference.
        except RuntimeError as error:
            raise TranscriptionError(
                f"The speech model {self._model_name} failed on {self.device}: {error}\n"
                "A GPU needs free memory and NVIDIA's cuBLAS; --asr-device cpu needs neither."
            ) from error
        except ValueError as error:
            raise TranscriptionError(
                f"The speech model {self._model_name} rejected its input: {error}\nCheck that the "
                "model directory has the model's own preprocessor_config.json."
            ) from error
        return map(_convert_alignment, alignments)

    def _decode_and_align(
        self, batch: Sequence[Pcm], language: Language
    ) -> list[list[dict[str, Any]]]:
        """Decode each window of `batch`, and return faster-whisper's word alignment for it."""
        # BatchedInferencePipeline is not used, because it treats a batch as consecutive parts of
        # one recording and shifts the first words of each part by the end of the previous part's
        # speech.
        from faster_whisper.audio import pad_or_trim
        from faster_whisper.tokenizer import Tokenizer
        from faster_whisper.transcribe import get_suppressed_tokens

        model = self._model
        tokenizer = Tokenizer(
            model.hf_tokenizer, model.model.is_multilingual, "transcribe", language
        )
        features = [model.feature_extractor(to_audio(pcm))[:, :-1] for pcm in batch]
        encoded = model.encode(np.stack([pad_or_trim(feature) for feature in features]))
        prompt = model.get_prompt(
            tokenizer, tokenizer.encode(load_style_prompt(language)), without_timestamps=True
        )
        results = model.model.generate(
            encoded,
            [prompt] * len(batch),
            beam_size=BEAM_SIZE,
            suppress_tokens=get_suppressed_tokens(tokenizer, [-1]),
        )
        tokens = []
        for pcm, result in zip(batch, results, strict=True):
            text_tokens = [token for token in result.sequences_ids[0] if token < tokenizer.eot]
            tokens.append(text_tokens[: len(pcm) * MAX_TOKENS_PER_S // SAMPLE_RATE_HZ])
        frame_counts = [feature.shape[1] for feature in features]
        return list(model.find_alignment(tokenizer, tokens, encoded, frame_counts))


def _convert_alignment(alignment: list[dict[str, Any]]) -> list[Word]:
    """Convert an `alignment` to words, attaching each punctuation mark to its word."""
    from faster_whisper.transcribe import merge_punctuations

    merge_punctuations(alignment, OPENING_PUNCTUATION, CLOSING_PUNCTUATION)
    return [
        Word(text, float(timing["start"]), float(timing["end"]))
        for timing in alignment
        # The model generates bytes, so its output can end in the middle of a character.
        if (text := timing["word"].replace("\N{REPLACEMENT CHARACTER}", "")).strip()
    ]
