"""The ASR back end that uses an OpenAI-compatible transcription endpoint."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise

import pydantic

from duplex_sim.audio import SAMPLE_RATE_HZ, Pcm, encode_audio
from scoring.common.languages import Language
from scoring.endpoint import Endpoint, EndpointError, RetryPolicy, run_in_background
from scoring.transcription.types import TranscriptionError, Word, load_style_prompt

KEY_VARIABLE = "ARENA_ASR_API_KEY"

_NON_WHITESPACE = re.compile(r"\S+")


class _TimedWord(pydantic.BaseModel):
    """A word in a response. WhisperX omits the times of words it cannot align, such as numbers."""

    word: str
    start: pydantic.FiniteFloat | None = None
    end: pydantic.FiniteFloat | None = None


class _Segment(pydantic.BaseModel):
    words: list[_TimedWord] | None = None


class _Transcription(pydantic.BaseModel):
    text: str
    words: list[_TimedWord] | None = None
    segments: list[_Segment] | None = None
    """The transcript's segments. Some servers return the words here instead of in `words`."""


@dataclass(frozen=True)
class RemoteWhisper:
    """A `SpeechRecognizer` that sends audio to the endpoint at `url`."""

    url: str
    model: str
    retry_policy: RetryPolicy
    name: str = "endpoint"

    def recognize_batch(self, batch: Sequence[Pcm], language: Language) -> Iterator[list[Word]]:
        """Yield the words of each window.

        The API takes one file per request, so the requests are sent concurrently.
        """
        with Endpoint(self.url, KEY_VARIABLE, self.retry_policy) as endpoint:
            futures = [
                run_in_background(partial(self._transcribe_window, endpoint, pcm, language))
                for pcm in batch
            ]
            for future in futures:
                try:
                    yield future.result()
                except EndpointError as error:
                    raise TranscriptionError(f"Transcription failed: {error}") from None

    def _transcribe_window(self, endpoint: Endpoint, pcm: Pcm, language: Language) -> list[Word]:
        form = {
            "model": self.model,
            "language": language,
            "temperature": "0",
            "response_format": "verbose_json",
            "timestamp_granularities[]": "word",
        }
        if prompt := load_style_prompt(language):
            form["prompt"] = prompt
        files = {"file": ("speech.wav", encode_audio(pcm, SAMPLE_RATE_HZ), "audio/wav")}
        reply = endpoint.post("/audio/transcriptions", _Transcription, data=form, files=files)
        timed_words = reply.words or [
            word for segment in reply.segments or () for word in segment.words or ()
        ]
        if not timed_words and any(map(str.isalnum, reply.text)):
            raise TranscriptionError(
                f"{self.url} returned text but no word timestamps for {self.model}. Use a server "
                "and model that support timestamp_granularities[]=word, or omit --asr-url."
            )
        return _convert_words(timed_words, reply.text, language)


def _convert_words(timed_words: list[_TimedWord], text: str, language: Language) -> list[Word]:
    """Convert the server's words to `Word`s with the spacing and punctuation of `text`.

    A word without timestamps is placed at the end of the previous word.
    """
    timed_words = [word for word in timed_words if word.word.strip()]
    bare_words = [word.word.strip() for word in timed_words]
    words: list[Word] = []
    formatted_words = _restore_punctuation(
        text, bare_words, " " if language == "en" else ""
    ) or _insert_spaces(bare_words, language)
    for word, formatted in zip(timed_words, formatted_words, strict=True):
        start_s = word.start if word.start is not None else words[-1].end_s if words else 0.0
        words.append(Word(formatted, start_s, start_s if word.end is None else word.end))
    return words


def _restore_punctuation(text: str, bare_words: list[str], first_prefix: str) -> list[str] | None:
    """Return `bare_words` with their spacing and punctuation in `text`, or None on a mismatch.

    OpenAI strips spaces and punctuation from its words, and whisper.cpp returns parts of words.
    `first_prefix` separates the first word from the previous window.
    """
    formatted, offset = list[str](), 0
    for word in bare_words:
        start = text.find(word, offset)
        if start < 0 or any(map(str.isalnum, text[offset:start])):
            return None
        if formatted and (trailing_punctuation := _NON_WHITESPACE.match(text, offset, start)):
            formatted[-1] += trailing_punctuation[0]
            offset = trailing_punctuation.end()
        formatted.append((text[offset:start] if formatted else first_prefix) + word)
        offset = start + len(word)
    if formatted and not any(map(str.isalnum, text[offset:])):
        formatted[-1] += text[offset:].rstrip()
    return formatted


def _insert_spaces(bare_words: list[str], language: Language) -> list[str]:
    """Prefix each word with a space in English, or only between ASCII characters in Mandarin."""
    return [
        " " * (language == "en" or (previous[-1] + word[0]).isascii()) + word
        for previous, word in pairwise(["。", *bare_words])
    ]
