"""Parsing and formatting of the transcript files of HumDial and Full-Duplex-Bench."""

import json
from collections.abc import Sequence

from pydantic import BaseModel, TypeAdapter

from scoring.dataset import parse_json, validate_value
from scoring.transcription import Word
from scoring.transcription.types import join_words

TRANSCRIPT_SUFFIX = ".words.json"
"""The suffix of the transcript file that is stored beside an imported recording."""

FIRST_CJK_CHARACTER = "\u2e80"
"""Words that start at or above this code point are written without a leading space."""


class _Chunk(BaseModel, allow_inf_nan=False):
    text: str
    timestamp: tuple[float, float | None]
    """The start and end in seconds. Whisper omits the end of a word that the audio cuts off."""


class _Transcript(BaseModel):
    chunks: list[_Chunk]


_TRANSCRIPT_ADAPTER = TypeAdapter(_Transcript)


def parse_transcript(content: bytes) -> list[Word]:
    """Return the non-empty words of a transcript file, sorted by start time."""
    words = []
    for chunk in validate_value(_TRANSCRIPT_ADAPTER, parse_json(content)).chunks:
        if text := chunk.text.strip():
            start_s, end_s = chunk.timestamp
            spaced_text = text if text[0] >= FIRST_CJK_CHARACTER else f" {text}"
            words.append(Word(spaced_text, start_s, start_s if end_s is None else end_s))
    return sorted(words, key=lambda word: word.start_s)


def format_transcript(words: Sequence[Word]) -> str:
    chunks = [
        {"text": word.text.strip(), "timestamp": [word.start_s, word.end_s]} for word in words
    ]
    return json.dumps({"text": join_words(words), "chunks": chunks}, ensure_ascii=False)
