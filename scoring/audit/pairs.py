"""Schema and loader of counterfactual pairs.

A pair has two recordings of the same words with different emotions, and the reply that suits each
recording.
"""

import hashlib
import posixpath
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from io import BytesIO
from pathlib import Path
from typing import Annotated, Literal, Self

import numpy as np
from pydantic import BaseModel, BeforeValidator, Field, TypeAdapter, model_validator

from duplex_sim.audio import MAX_FILE_DURATION_S, SAMPLE_RATE_HZ, Audio, read_audio, to_pcm
from duplex_sim.errors import InputError
from scoring.audit.enums import MAX_PAIRS, PairFamily
from scoring.common.cache import compute_audio_hash
from scoring.common.progress import Progress
from scoring.common.thread_pool import map_in_threads
from scoring.dataset import Dataset, Findings, locate, normalize_name, validate_value
from scoring.records import RECORD_EXTENSIONS, read_records

PAIRS_FILE = "pairs.jsonl"
MAX_TURNS = 100
TURN_GAP_S = 1.5
"""The duration of the silence between the user's turns. It exceeds a pause inside a turn."""


def _wrap_string_in_list(value: object) -> object:
    return [value] if isinstance(value, str) else value


def _normalize_case(value: object) -> object:
    return value.strip().lower() if isinstance(value, str) else value


def _parse_family(value: object) -> object:
    """Return the family that `value` names, ignoring case and punctuation, or else `value`."""
    return next(
        (family for family in PairFamily if normalize_name(family) == normalize_name(str(value))),
        value,
    )


_Text = Annotated[str, Field(min_length=1, max_length=10_000)]
_State = Annotated[str, BeforeValidator(_normalize_case), Field(min_length=1, max_length=100)]


class _PairModel(BaseModel, frozen=True, coerce_numbers_to_str=True, str_strip_whitespace=True):
    """The base class that gives the models of `pairs.jsonl` their parsing options."""


class TranscriptTurn(_PairModel, frozen=True):
    """One turn of the transcript that both variants of a pair share."""

    role: Annotated[Literal["user", "assistant"], BeforeValidator(_normalize_case)]
    text: _Text


class PairVariant(_PairModel, frozen=True):
    """One of the two versions of a pair's conversation."""

    audio: Annotated[list[_Text], BeforeValidator(_wrap_string_in_list)]
    """The audio file of each user turn."""
    states: Annotated[list[_State], BeforeValidator(_wrap_string_in_list)]
    """The emotion of each user turn."""
    response: _Text
    """The assistant reply that suits this variant."""


class CounterfactualPair(_PairModel, frozen=True):
    """One record of `pairs.jsonl`."""

    id: str = Field(min_length=1, max_length=200)
    family: Annotated[PairFamily, BeforeValidator(_parse_family)]
    transcript: list[TranscriptTurn] = Field(min_length=1, max_length=MAX_TURNS)
    variants: tuple[PairVariant, PairVariant]

    @model_validator(mode="after")
    def _validate_counterfactual(self) -> Self:
        first, second = self.variants
        user_turn_count = sum(turn.role == "user" for turn in self.transcript)
        if any(
            len(variant.audio) != user_turn_count or len(variant.states) != user_turn_count
            for variant in self.variants
        ):
            raise ValueError(
                f"audio and states must each have one item per user turn ({user_turn_count} in "
                "this pair)"
            )
        if first.states == second.states:
            raise ValueError("both variants have the same states, but they must differ")
        if first.response == second.response:
            raise ValueError("both variants have the same response, but they must differ")
        if self.family is PairFamily.SINGLE_TURN and first.states[:-1] != second.states[:-1]:
            raise ValueError("the states differ before the last turn, so family must be positional")
        if self.family is PairFamily.POSITIONAL and user_turn_count < 2:
            raise ValueError("the transcript has one user turn, so family must be single-turn")
        return self


@dataclass(frozen=True)
class ValidatedPair:
    """A pair whose audio files have been read and validated."""

    pair: CounterfactualPair
    """The pair, with audio paths relative to the root of the dataset."""
    audio_hashes: tuple[str, ...]
    """The hash of each variant's audio."""


@dataclass(frozen=True)
class PairDataset:
    """The validated pairs of an audit, and the dataset that contains their audio."""

    files: Dataset
    validated_pairs: Sequence[ValidatedPair]
    """The pairs, sorted by id."""

    @property
    def hash(self) -> str:
        """The hash of the audio, text and states of all pairs. File names do not affect it."""
        digest = hashlib.sha256()
        for validated in self.validated_pairs:
            content = validated.pair.model_dump(
                mode="json", exclude={"variants": {"__all__": {"audio"}}}
            )
            digest.update(ascii((content, validated.audio_hashes)).encode())
        return digest.hexdigest()


def read_pairs(path: Path, progress: Progress) -> PairDataset:
    """Read and validate the pairs at `path`.

    Raise `InputError` with every problem in the dataset, before any request is sent to the judge.
    """
    files, findings, adapter = Dataset(path), Findings(), TypeAdapter(CounterfactualPair)
    pairs = []
    for name in _find_manifests(files):
        for location, record in read_records(files, name, findings):
            with findings.about(location):
                pairs.append(_resolve_audio_paths(validate_value(adapter, record), name))
            if len(pairs) > MAX_PAIRS:
                raise InputError(
                    f"{path} contains more than {MAX_PAIRS:,} pairs. Split the dataset."
                )
    id_counts = Counter(pair.id for pair in pairs)
    findings.problems += [
        f"{count} pairs have the id {pair_id}" for pair_id, count in id_counts.items() if count > 1
    ]
    if not pairs and not findings.problems:
        findings.problems.append("the dataset contains no pairs")

    def validate_audio(pair: CounterfactualPair) -> ValidatedPair | None:
        with findings.about(f"pair {pair.id}"):
            hashes = tuple(
                compute_audio_hash(to_pcm(load_recording(files, variant.audio)))
                for variant in pair.variants
            )
            if hashes[0] == hashes[1]:
                raise InputError("both variants have the same audio, but they must differ")
            return ValidatedPair(pair, hashes)
        return None

    pairs.sort(key=lambda pair: pair.id)
    validated_pairs = list(
        filter(
            None, map_in_threads(validate_audio, pairs, progress("Checking the pairs", len(pairs)))
        )
    )
    findings.raise_problems(path)
    return PairDataset(files, validated_pairs)


def load_recording(files: Dataset, names: Sequence[str]) -> Audio:
    """Concatenate the audio files `names`, with `TURN_GAP_S` of silence between them.

    The turns are sent as one clip because servers limit the number of clips in a request.
    """
    gap = np.zeros(round(TURN_GAP_S * SAMPLE_RATE_HZ), np.float32)
    parts: list[Audio] = []
    for name in names:
        try:
            turn = read_audio(BytesIO(files.read(name)))
            if not turn.any():
                raise InputError("the audio is silent")
        except InputError as error:
            raise InputError(f"{name}: {error}") from error
        parts += [gap, turn]
        if sum(map(len, parts[1:])) > MAX_FILE_DURATION_S * SAMPLE_RATE_HZ:
            raise InputError(f"the total duration of the turns exceeds {MAX_FILE_DURATION_S} s")
    return np.concatenate(parts[1:])


def _find_manifests(files: Dataset) -> list[str]:
    """Return the names of the files in `files` that list pairs."""
    if files.path.is_file() and files.path.suffix.lower() in RECORD_EXTENSIONS:
        return files.names
    manifests = [name for name in files.names if posixpath.basename(name).lower() == PAIRS_FILE]
    if not manifests:
        raise InputError(
            f"No {PAIRS_FILE} was found at {files.path}. Run arena make-pairs to create one from a "
            "table of labelled speech."
        )
    return manifests


def _resolve_audio_paths(pair: CounterfactualPair, manifest: str) -> CounterfactualPair:
    """Return `pair` with its audio paths resolved against the directory of `manifest`."""
    variants = tuple(
        variant.model_copy(update={"audio": [locate(manifest, name) for name in variant.audio]})
        for variant in pair.variants
    )
    return pair.model_copy(update={"variants": variants})
