"""The base classes for the samples and sessions of every suite, and access to their audio."""

import hashlib
import re
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from io import BytesIO
from pathlib import Path
from typing import ClassVar, Self

from pydantic import BaseModel

from duplex_sim.audio import SAMPLE_RATE_HZ, Audio, read_audio
from duplex_sim.errors import InputError
from duplex_sim.limits import SessionLimits
from duplex_sim.recording import StoredRecording
from duplex_sim.session.duplex import DuplexScript
from duplex_sim.session.turns import TurnScript
from scoring.common.enums import Mode
from scoring.common.languages import Language
from scoring.dataset import Dataset, Findings
from scoring.settings import PlaybackSettings


class Track(BaseModel, frozen=True):
    """An audio file of a dataset that is played to the agent."""

    audio: str
    """The file's name in the dataset."""
    output: str = ""
    """The benchmark's file name for a system's output for this track, without an extension."""
    sha256: str = ""
    duration_s: float = 0.0

    def with_directory_prefix(self, directory: str) -> Track:
        """Return a copy whose `audio` name is inside `directory`."""
        return self.model_copy(update={"audio": f"{directory}/{self.audio}"})


class BaseSample(BaseModel, ABC, frozen=True):
    """One item of a dataset, which becomes one row of `samples.jsonl`."""

    mode: ClassVar[Mode]
    """The protocol mode in which the sample's sessions run."""

    id: str
    scenario: str | None = None
    language: Language | None = None
    part: str = ""
    """The name of the sample's part if the dataset is a mix of suites, and otherwise empty.

    It is the prefix of the sample's id and file names.
    """

    @property
    def local_id(self) -> str:
        """The id without the prefix of the part."""
        return self.id.removeprefix(f"{self.part}/") if self.part else self.id

    @abstractmethod
    def list_sessions(self, playback: PlaybackSettings) -> Sequence[SessionSpec]:
        """Return the sessions to run for this sample, with the main session first."""

    @abstractmethod
    def get_fingerprint(self) -> tuple[object, ...]:
        """Return the values that identify the sample's content. They exclude file locations."""

    def with_part_prefix(self, part: str) -> Self:
        """Return a copy that belongs to the mix part named `part`."""
        return self.model_copy(update={"id": f"{part}/{self.id}", "part": part})

    def get_stored_recording(self, run_directory: Path, is_clean: bool = False) -> StoredRecording:
        """Return the stored recording of the sample, or of its clean file if `is_clean`."""
        # The hash distinguishes ids that differ only in case or in unsafe characters.
        readable_id = re.sub(r"[^A-Za-z0-9_]+", "-", self.id)[-80:].strip("-")
        digest = hashlib.sha256(self.id.encode()).hexdigest()[:10]
        name = f"{readable_id}-{digest}{'-clean' * is_clean}".lstrip("-")
        return StoredRecording(run_directory.joinpath("recordings", name))


@dataclass(frozen=True)
class SessionSpec(ABC):
    """One session to run: a sample, or its clean file, which is the sample without the event."""

    sample: BaseSample
    is_clean: bool = False

    @property
    @abstractmethod
    def tracks(self) -> Sequence[Track]:
        """The audio files that the session plays, in order."""

    @property
    @abstractmethod
    def expected_duration_s(self) -> float:
        """The estimated duration of the session."""

    @abstractmethod
    def compute_max_duration_s(self, limits: SessionLimits) -> float:
        """Return an upper bound on the session's duration if the agent stays within `limits`."""

    @abstractmethod
    def build_script(
        self, dataset: Dataset, playback: PlaybackSettings
    ) -> DuplexScript | TurnScript:
        """Load the session's audio from `dataset`, and return its script without stress."""

    @property
    def plays_last(self) -> bool:
        """Whether the session runs after all others, because it would reveal their content."""
        return self.is_clean

    def get_stored_recording(self, run_directory: Path) -> StoredRecording:
        return self.sample.get_stored_recording(run_directory, self.is_clean)


def compute_dataset_hash(samples: Sequence[BaseSample]) -> str:
    """Hash the audio and annotations of `samples`. A directory and its zip have the same hash."""
    digest = hashlib.sha256()
    for sample in samples:
        digest.update(ascii(sample.get_fingerprint()).encode())
    return digest.hexdigest()


def check_unique_ids(samples: Sequence[BaseSample], findings: Findings) -> None:
    """Add a problem to `findings` for each id that several samples have."""
    samples_by_id = defaultdict(list)
    for sample in samples:
        samples_by_id[sample.id].append(sample)
    for sample_id, duplicates in samples_by_id.items():
        if len(duplicates) > 1:
            track_lists = (
                sample.list_sessions(PlaybackSettings())[0].tracks for sample in duplicates
            )
            names = " and ".join(
                tracks[0].audio if tracks else "a text item" for tracks in track_lists
            )
            findings.problems.append(
                f"{names}: they have the same id, {sample_id}. Use one dataset at a time, or give "
                "each sample a unique id."
            )


def read_track(dataset: Dataset, track: Track) -> tuple[Track, Audio]:
    """Return a copy of `track` with its hash and duration filled in, and its decoded audio."""
    content = dataset.read(track.audio)
    audio = read_audio(BytesIO(content))
    if not len(audio):
        raise InputError("it contains no audio")
    measured_fields = {
        "sha256": hashlib.sha256(content).hexdigest(),
        "duration_s": len(audio) / SAMPLE_RATE_HZ,
    }
    return track.model_copy(update=measured_fields), audio


def load_audio(dataset: Dataset, track: Track) -> Audio:
    """Return the audio of a validated `track`. Raises `InputError` if the file has changed."""
    try:
        current_track, audio = read_track(dataset, track)
    except InputError as error:
        raise InputError(f"{track.audio}: {error}") from error
    if current_track.sha256 != track.sha256:
        raise InputError(f"{track.audio} changed during the run. Restore it to resume.")
    return audio


def hash_to_unit_interval(seed: int, *keys: str) -> float:
    """Return a pseudo-random number in [0, 1) that depends only on `seed` and `keys`."""
    digest = hashlib.sha256("\0".join([str(seed), *keys]).encode()).digest()
    return int.from_bytes(digest[:6]) / 2**48
