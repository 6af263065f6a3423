"""Batched transcription of a stream of clips, with a disk cache."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from itertools import batched
from pathlib import Path
from typing import get_args

import pydantic

from duplex_sim.agents import SAMPLE_RATE, answer
from duplex_sim.audio import SAMPLE_RATE_HZ, Pcm, resample, to_pcm
from duplex_sim.errors import InputError
from scoring.common.cache import Cache, compute_audio_hash, compute_cache_key
from scoring.common.languages import Language
from scoring.endpoint import BaseUrl, RetryPolicy
from scoring.transcription.remote import RemoteWhisper
from scoring.transcription.types import Clip, SpeechRecognizer, Word, load_style_prompt
from scoring.transcription.whisper import Device, LocalWhisper
from scoring.transcription.windows import WindowPlacement, split_into_windows

FORMAT_VERSION = 1
"""Increment this when decoding changes, to invalidate cached transcripts."""
DEFAULT_MODEL = "large-v3-turbo"
"""The default ASR model, which has Whisper's largest encoder and a small decoder.

The distilled Whisper models do not support Mandarin.
"""
MAX_BATCH_WINDOWS = 8
"""The number of windows in a batch, which is the default batch size of faster-whisper."""
MAX_BACKLOG_WINDOWS = 4 * MAX_BATCH_WINDOWS
"""The number of pending windows at which the backlog is transcribed.

It is enough to fill batches of similar-length windows in both languages, in at most 20 MB.
"""
MAX_BACKLOG_CLIPS = 256
"""The maximum number of clips in the backlog.

Clips are yielded in order, so cached clips wait there until an earlier uncached clip is
transcribed.
"""

_LANGUAGES: tuple[Language, ...] = get_args(Language.__value__)


class TranscriberSettings(
    pydantic.BaseModel, frozen=True, extra="forbid", hide_input_in_errors=True
):
    """The ASR model, and either the URL of its endpoint or the local device that runs it."""

    model: str = pydantic.Field(default=DEFAULT_MODEL, min_length=1)
    url: BaseUrl | None = None
    device: Device = "auto"


class _TranscriptRecord(pydantic.BaseModel):
    """The cache entry with the transcript of one window."""

    format_version: int
    model: str
    recogniser: str
    language: Language
    audio_sha256: str
    words: list[Word]
    """The words, with times relative to the start of the window."""


@dataclass
class _Backlog:
    """The clips that have been read but not yet yielded. Windows are identified by cache key."""

    clips: list[list[tuple[str, WindowPlacement]]] = field(default_factory=list)
    words: dict[str, list[Word]] = field(default_factory=dict)
    pending_windows: dict[str, tuple[Pcm, Language]] = field(default_factory=dict)

    @property
    def should_flush(self) -> bool:
        """Whether the backlog is full, or has no window that still needs transcription."""
        return (
            not self.pending_windows
            or len(self.pending_windows) >= MAX_BACKLOG_WINDOWS
            or len(self.clips) >= MAX_BACKLOG_CLIPS
        )


class Transcriber:
    """Transcribes English and Mandarin speech, and caches the results in `cache_directory`."""

    def __init__(
        self,
        settings: TranscriberSettings,
        cache_directory: Path,
        retry_policy: RetryPolicy | None = None,
    ) -> None:
        self.settings = settings
        self._cache = Cache(cache_directory, _TranscriptRecord)
        self._recognizer: SpeechRecognizer = (
            LocalWhisper(settings.model, settings.device)
            if settings.url is None
            else RemoteWhisper(settings.url, settings.model, retry_policy or RetryPolicy())
        )

    @property
    def uses_local_gpu(self) -> bool:
        return isinstance(self._recognizer, LocalWhisper) and self._recognizer.device == "cuda"

    def check(self) -> None:
        """Raise `TranscriptionError` unless one second of speech can be transcribed.

        Silence would not reveal a server that returns text without word timestamps.
        """
        speech = to_pcm(resample(answer()[:SAMPLE_RATE], SAMPLE_RATE, SAMPLE_RATE_HZ))
        list(self._recognizer.recognize_batch([speech], "en"))

    def transcribe(self, clips: Iterable[Clip]) -> Iterator[list[Word]]:
        """Yield the words of each clip in order, reading a bounded number of clips ahead."""
        backlog = _Backlog()
        for clip in clips:
            self._enqueue_clip(clip, backlog)
            if backlog.should_flush:
                yield from self._flush_backlog(backlog)
                backlog = _Backlog()
        yield from self._flush_backlog(backlog)

    def _enqueue_clip(self, clip: Clip, backlog: _Backlog) -> None:
        """Add the windows of `clip` to `backlog`, with their words if they are cached."""
        if clip.language not in _LANGUAGES:
            raise InputError(f"The language {clip.language!r} cannot be transcribed. Use en or zh.")
        placements = []
        for pcm, placement in split_into_windows(clip):
            key = compute_cache_key(
                FORMAT_VERSION,
                self.settings.model,
                clip.language,
                load_style_prompt(clip.language),
                compute_audio_hash(pcm),
            )
            placements.append((key, placement))
            if record := self._cache.read(key):
                backlog.words[key] = record.words
            else:
                backlog.pending_windows[key] = (pcm, clip.language)
        backlog.clips.append(placements)

    def _flush_backlog(self, backlog: _Backlog) -> Iterator[list[Word]]:
        """Transcribe the pending windows of `backlog`, and yield the words of each of its clips."""
        for language in _LANGUAGES:
            pending_windows = [
                (key, pcm)
                for key, (pcm, window_language) in backlog.pending_windows.items()
                if window_language == language
            ]
            # A batch takes as long as its longest window, so windows of similar length are batched
            # together.
            pending_windows.sort(key=lambda window: len(window[1]))
            for batch in map(dict, batched(pending_windows, MAX_BATCH_WINDOWS, strict=False)):
                transcripts = self._recognizer.recognize_batch(list(batch.values()), language)
                for (key, pcm), words in zip(batch.items(), transcripts, strict=True):
                    backlog.words[key] = self._cache_words(key, pcm, language, words)
        for placements in backlog.clips:
            words = [
                word
                for key, placement in placements
                for word in placement.map_to_track(backlog.words[key])
            ]
            yield [replace(word, text=word.text.lstrip()) for word in words[:1]] + words[1:]

    def _cache_words(self, key: str, pcm: Pcm, language: Language, words: list[Word]) -> list[Word]:
        """Cache `words`, and return the cached words. Another process may have written first."""
        record = _TranscriptRecord(
            format_version=FORMAT_VERSION,
            model=self.settings.model,
            recogniser=self._recognizer.name,
            language=language,
            audio_sha256=compute_audio_hash(pcm),
            words=words,
        )
        return self._cache.write_once(key, record).words
