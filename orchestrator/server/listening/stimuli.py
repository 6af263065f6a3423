"""The text and audio that a listening test presents to a rater.

This module reads files, so it must not be used inside a write transaction.
"""

import io
import tomllib
from dataclasses import dataclass
from functools import cache, lru_cache
from importlib.resources import files
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import BaseModel

from duplex_sim.audio import Audio, encode_audio, read_audio, to_pcm
from duplex_sim.errors import InputError, PlatformError
from duplex_sim.recording import StoredRecording
from duplex_sim.span import Span
from orchestrator.runs.run_directory import read_samples
from orchestrator.server.listening.score_source import get_rated_dimensions
from orchestrator.server.model.errors import NotFoundError
from orchestrator.server.store import Store
from orchestrator.server.store.files import FileStorage
from orchestrator.server.store.listening_tables import ReplyClip
from orchestrator.server.store.tables import Round
from scoring.report.formatting import format_metric_title
from scoring.stress.conditions import MAX_PEAK, compute_speech_power
from scoring.turns.dialogues import Dialogue, UserTurn

CLIP_SAMPLE_RATE_HZ = 48_000
"""The sample rate of all clips, so that the rate does not identify a submission.

It is at least as high as any agent's rate, so resampling loses nothing.
"""
TARGET_SPEECH_RMS = 10 ** (-26 / 20)
"""The RMS level of all clips: -26 dBFS, as is usual in listening tests.

Without level normalization, a louder reply would be rated higher.
"""
CHECK_SLICE_SAMPLES = CLIP_SAMPLE_RATE_HZ // 20
"""The length of the 50 ms slices that an attention check is assembled from."""
MAX_CHECK_SOURCE_S = 10
"""The maximum duration of the user audio that an attention check is generated from."""
PADDING_SAMPLES = CLIP_SAMPLE_RATE_HZ // 10
"""The silence added at each end of a clip.

Browsers reject an empty clip, and wireless headphones drop the start of playback.
"""


class UserTurnView(BaseModel):
    """One user turn of the dialogue that a rater sees."""

    transcript: str
    emotion: str
    has_audio: bool


class RatingScale(BaseModel):
    """The question and the labelled levels on which a rater rates one dimension."""

    name: str
    title: str
    question: str
    levels: list[str]
    """The labels of the scores 1 to 5, in that order."""


class RatingForm(BaseModel):
    """The text that a rater sees with a clip. It is the same for every submission.

    It never contains an agent's text, which could identify the team.
    """

    language: str
    dialogue: list[UserTurnView]
    scales: list[RatingScale]
    words: dict[str, str]
    """The page's user interface strings, in the rater's language."""


@dataclass(frozen=True)
class Stimulus:
    """A loader for the text and audio that belong to one clip."""

    store: Store
    round: Round
    clip: ReplyClip
    result_directory: str

    @classmethod
    def from_clip(cls, store: Store, clip: ReplyClip) -> Stimulus:
        """Create the stimulus of `clip`.

        Call this inside the transaction that loaded `clip`, and use the result after it ends.
        """
        return cls(store, clip.submission.round, clip, clip.submission.result_folder or "")

    def build_rating_form(self) -> RatingForm:
        """Return the dialogue, rating scales and page strings in the clip's language."""
        strings = _load_strings()[self.clip.language]
        return RatingForm(
            language=self.clip.language,
            dialogue=[
                UserTurnView(
                    transcript=turn.transcript, emotion=turn.label, has_audio=bool(turn.track)
                )
                for turn in self._get_user_turns()
            ],
            scales=[
                RatingScale(
                    name=name,
                    **strings.get(name, strings["other"] | {"title": format_metric_title(name)}),
                )
                for name in get_rated_dimensions(self.round)
            ],
            words=strings["page"],
        )

    def read_user_turn_audio(self, turn_number: int) -> Audio:
        """Return the audio of the user turn `turn_number`, which counts from 1.

        It is read from the dataset, because the recording has it at the agent's sample rate.
        """
        turns = self._get_user_turns()
        if turn_number > len(turns) or (track := turns[turn_number - 1].track) is None:
            raise NotFoundError(f"The dialogue has no audio for turn {turn_number}.")
        fingerprint = (self.round.dataset or {}).get("outline")
        try:
            content = self.store.datasets.read_file(self.round.spec, track.audio, fingerprint)
            return read_audio(io.BytesIO(content), CLIP_SAMPLE_RATE_HZ)
        except (InputError, OSError) as error:
            raise PlatformError(
                f"Cannot read the dataset file {track.audio} of round {self.round.id}: {error}"
            ) from error

    def read_reply_audio(self) -> Audio:
        """Return the audio of the agent's reply, read from the recording."""
        key = (
            self._get_dialogue()
            .get_stored_recording(Path(self.result_directory))
            .audio_path.as_posix()
        )
        try:
            with self.store.files.open_local_file(key) as path:
                span = Span(self.clip.start_s, self.clip.end_s)
                return StoredRecording(path.with_suffix("")).read_excerpt(
                    span, "agent", CLIP_SAMPLE_RATE_HZ
                )
        except (InputError, OSError) as error:
            # This message identifies the submission. That is safe because the message of a
            # platform error is only logged, and is never sent to the rater.
            raise PlatformError(f"Cannot read the recording {key}: {error}") from error

    def generate_attention_check(self, seed: int) -> Audio:
        """Return the audio of an attention check: shuffled, distorted speech with added noise.

        It is generated from the user's voice, so that no submission's voice is heard degraded.
        """
        audio_turn_numbers = [
            turn_number for turn_number, turn in enumerate(self._get_user_turns(), 1) if turn.track
        ]
        voice = (
            self.read_user_turn_audio(audio_turn_numbers[-1])[
                : MAX_CHECK_SOURCE_S * CLIP_SAMPLE_RATE_HZ
            ]
            if audio_turn_numbers
            else np.ones(CLIP_SAMPLE_RATE_HZ, np.float32)
        )
        rng = np.random.default_rng(seed)
        slices = np.pad(voice, (0, -len(voice) % CHECK_SLICE_SAMPLES)).reshape(
            -1, CHECK_SLICE_SAMPLES
        )
        # The length is random. Otherwise a rater could recognize an attention check, because it
        # would last exactly as long as the user's turn.
        shuffled_slices = slices[rng.integers(len(slices), size=len(slices) + rng.integers(10, 40))]
        degraded_audio: Audio = np.sign(shuffled_slices) + rng.standard_normal(
            shuffled_slices.shape, np.float32
        )
        degraded_audio *= rng.random((len(shuffled_slices), 1)) > 0.3
        return degraded_audio.ravel()

    def _get_dialogue(self) -> Dialogue:
        return _load_dialogues(self.store.files, (self.round.dataset or {})["folder"])[
            self.clip.sample
        ]

    def _get_user_turns(self) -> tuple[UserTurn, ...]:
        """Return the user turns up to and including the one that the clip replies to."""
        return self._get_dialogue().turns[: self.clip.turn]


def encode_normalized_wav(audio: Audio) -> bytes:
    """Encode `audio` as a WAV file with a fixed format and level, and without metadata.

    The file size reveals only the duration, which a rater can hear anyway.
    """
    if power := compute_speech_power(audio):
        audio = audio * min(TARGET_SPEECH_RMS / power**0.5, MAX_PEAK / float(abs(audio).max()))
    return encode_audio(np.pad(to_pcm(audio), PADDING_SAMPLES), CLIP_SAMPLE_RATE_HZ)


@lru_cache(maxsize=4)
def _load_dialogues(file_store: FileStorage, directory: str) -> dict[str, Dialogue]:
    """Return the dialogues of a validated dataset by id.

    The result can be cached because the files in `directory` never change.
    """
    with file_store.open_directory(directory, "dataset.jsonl") as path:
        return {sample.id: sample for sample in read_samples(path) if isinstance(sample, Dialogue)}


@cache
def _load_strings() -> dict[str, Any]:
    return tomllib.loads((files(__package__) / "wording.toml").read_text("utf-8"))
