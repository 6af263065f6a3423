"""The samples of a turn-based dataset. A single question is a dialogue of one turn."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, Self

from pydantic import BaseModel, JsonValue

from duplex_sim.audio import EMPTY_PCM, to_pcm
from duplex_sim.errors import InputError
from duplex_sim.limits import SessionLimits
from duplex_sim.session.turns import ScriptedTurn, TurnScript
from scoring.common.enums import Mode
from scoring.common.languages import Language
from scoring.common.progress import Progress
from scoring.common.thread_pool import map_in_threads
from scoring.dataset import Dataset, Findings
from scoring.samples import BaseSample, SessionSpec, Track, load_audio, read_track
from scoring.settings import PlaybackSettings

MAX_TURNS = 100
MAX_PROMPT_CHARACTERS = 100_000
MAX_DIALOGUE_S = 1800
"""The limit on the total duration of the user's audio in one dialogue."""

TYPICAL_TEXT_REPLY_S, TYPICAL_SPOKEN_REPLY_S = 3.0, 10.0
"""The typical time that an agent takes to reply, for estimates of waiting time."""


class UserTurn(BaseModel, frozen=True):
    """One turn of the user. The agent receives only the audio, `text` and `wants_audio`."""

    track: Track | None = None
    text: str | None = None
    """An instruction or a question that is sent as text."""
    wants_audio: bool = False
    """Whether the agent is asked to reply with speech."""
    transcript: str = ""
    """The words of the audio, as the dataset gives them."""
    label: str = ""
    """The dataset's annotation of the audio, such as an emotion or a vocal cue."""


class Dialogue(BaseSample, frozen=True):
    """One item of a turn-based dataset, which is played in one session."""

    mode: ClassVar[Mode] = "turns"

    scenario: str
    language: Language
    turns: tuple[UserTurn, ...]
    gold: dict[str, JsonValue] = {}  # noqa: RUF012
    """The reference data that the suite needs for grading. It never reaches the agent."""

    @property
    def tracks(self) -> list[Track]:
        return [turn.track for turn in self.turns if turn.track]

    def list_sessions(self, playback: PlaybackSettings) -> Sequence[TurnSessionSpec]:
        return [TurnSessionSpec(self)]

    def get_fingerprint(self) -> tuple[object, ...]:
        turns = [
            (
                turn.track and turn.track.sha256,
                turn.text,
                turn.wants_audio,
                turn.transcript,
                turn.label,
            )
            for turn in self.turns
        ]
        return self.id, self.scenario, self.language, turns, json.dumps(self.gold, sort_keys=True)

    def with_part_prefix(self, part: str) -> Self:
        return (
            super()
            .with_part_prefix(part)
            .with_tracks([track.with_directory_prefix(part) for track in self.tracks])
        )

    def with_tracks(self, tracks: Sequence[Track]) -> Self:
        """Return a copy in which `tracks` replace the tracks of the turns that have audio."""
        replacements = iter(tracks)
        turns = (
            turn.model_copy(update={"track": next(replacements)}) if turn.track else turn
            for turn in self.turns
        )
        return self.model_copy(update={"turns": tuple(turns)})


@dataclass(frozen=True)
class TurnSessionSpec(SessionSpec):
    """A turn-based session, which sends each turn of a dialogue and waits for the reply."""

    sample: Dialogue

    @property
    def tracks(self) -> Sequence[Track]:
        return self.sample.tracks

    @property
    def expected_duration_s(self) -> float:
        return sum(
            TYPICAL_SPOKEN_REPLY_S if turn.wants_audio else TYPICAL_TEXT_REPLY_S
            for turn in self.sample.turns
        )

    def compute_max_duration_s(self, limits: SessionLimits) -> float:
        return (
            limits.ready_timeout_s
            + len(self.sample.turns) * limits.reply_timeout_s
            + limits.max_read_lag_s
        )

    def build_script(self, dataset: Dataset, playback: PlaybackSettings) -> TurnScript:
        turns = []
        for turn in self.sample.turns:
            pcm = to_pcm(load_audio(dataset, turn.track)) if turn.track else EMPTY_PCM
            turns.append(ScriptedTurn(pcm, turn.text, turn.wants_audio))
        return TurnScript(turns)


def check_dialogues(
    dataset: Dataset, dialogues: Sequence[Dialogue], findings: Findings, progress: Progress
) -> list[Dialogue]:
    """Validate the audio and size of `dialogues`. A file that several share is decoded once."""

    def check_track(track: Track) -> Track:
        with findings.about(track.audio):
            return read_track(dataset, track)[0]
        return track

    tracks = list(dict.fromkeys(track for dialogue in dialogues for track in dialogue.tracks))
    measured_tracks = map_in_threads(
        check_track, tracks, progress("Checking the dataset", len(tracks))
    )
    measured_by_track = dict(zip(tracks, measured_tracks, strict=True))
    dialogues = [
        dialogue.with_tracks([measured_by_track[track] for track in dialogue.tracks])
        for dialogue in dialogues
    ]
    for dialogue in dialogues:
        with findings.about(dialogue.id):
            _check_size(dialogue)
    return list(dialogues)


def _check_size(dialogue: Dialogue) -> None:
    if not 0 < len(dialogue.turns) <= MAX_TURNS:
        raise InputError(f"it has {len(dialogue.turns):,} turns, and needs 1 to {MAX_TURNS}")
    if not all(turn.track or turn.text for turn in dialogue.turns):
        raise InputError("it has a turn with neither audio nor text")
    if any(len(turn.text or "") > MAX_PROMPT_CHARACTERS for turn in dialogue.turns):
        raise InputError(f"it has a text of more than {MAX_PROMPT_CHARACTERS:,} characters")
    if sum(track.duration_s for track in dialogue.tracks) > MAX_DIALOGUE_S:
        raise InputError(f"its audio is longer than {MAX_DIALOGUE_S:,} s")
