"""The input and output types of transcription, and the interface of its back ends."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from importlib import resources
from typing import Protocol

from duplex_sim.audio import Audio, Pcm
from duplex_sim.errors import PlatformError
from scoring.common.languages import Language


class TranscriptionError(PlatformError):
    """The ASR model or endpoint failed. Completed transcripts are cached, so a retry resumes."""


@dataclass(frozen=True)
class Word:
    """One transcribed word and its timestamps."""

    text: str
    """The word with any leading space, so that concatenating words gives readable text."""
    start_s: float
    end_s: float


@dataclass(frozen=True)
class Clip:
    """One audio track to transcribe."""

    audio: Audio
    """The whole track at 16 kHz."""
    language: Language
    speech: Sequence[tuple[float, float]]
    """The start and end, in seconds, of each speech segment that VAD detected."""


class SpeechRecognizer(Protocol):
    """The interface of an ASR back end."""

    @property
    def name(self) -> str:
        """A description of the back end, which is stored in each cache record."""

    def recognize_batch(self, batch: Sequence[Pcm], language: Language) -> Iterator[list[Word]]:
        """Yield the words of each window in `batch`, with times relative to the window's start."""


@cache
def load_style_prompt(language: Language) -> str:
    """Return the initial prompt for `language`, which is empty for English.

    Without a prompt, Whisper mixes traditional and simplified Chinese characters.
    """
    if language != "zh":
        return ""
    file = resources.files("scoring.transcription").joinpath("mandarin.txt")
    return file.read_text(encoding="utf-8").strip()


def join_words(words: Sequence[Word]) -> str:
    """Return the transcript text of `words`."""
    return "".join(word.text for word in words).strip()
