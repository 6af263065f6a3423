"""Construction of single-turn pairs from an emotional speech corpus with repeated sentences."""

import itertools
import os
import tomllib
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from importlib import resources
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from duplex_sim.atomic_write import write_text_atomically
from duplex_sim.errors import InputError
from scoring.audit.enums import PairFamily
from scoring.audit.pairs import CounterfactualPair
from scoring.common.cache import compute_cache_key
from scoring.dataset import Findings, normalize_name, validate_value
from scoring.tables.formats import read_table
from scoring.text.labels import normalize_label

MAX_EMOTIONS = 50
"""The maximum number of emotions in a replies table. The largest corpora have about 30.

The number of pairs is quadratic in the number of emotions.
"""


@dataclass(frozen=True)
class _LabelledClip:
    """One row of the corpus table."""

    audio: Path
    sentence: str
    emotion: str
    speaker: str
    shuffle_key: str
    """A hash of the file name, which shuffles the clips independently of the order of the rows."""


type _ClipPair = tuple[_LabelledClip, _LabelledClip]


def build_pairs(
    table: Path, output_path: Path, replies_table: Path | None, max_pairs: int
) -> list[str]:
    """Write up to `max_pairs` pairs, built from the clips in `table`, to `output_path`.

    `replies_table` replaces the bundled reply for each emotion. Return the messages to show to the
    user: a summary, followed by any warnings.
    """
    if output_path.suffix.lower() != ".jsonl":
        raise InputError(f"--out is {output_path}, but it must name a file that ends in .jsonl.")
    replies = _read_replies(replies_table) if replies_table else _load_bundled_replies()
    clips = _read_clips(table)
    usable_clips = [clip for clip in clips if clip.emotion in replies]
    unknown_emotions = ", ".join(sorted({clip.emotion for clip in clips} - replies.keys()))
    warnings = (
        [f"Skipped the emotions that have no reply in --replies: {unknown_emotions}."]
        if unknown_emotions
        else []
    )
    clip_pairs = _select_clip_pairs(list(_generate_clip_pairs(usable_clips)), max_pairs)
    if not clip_pairs:
        message = f"In {table}, no speaker says one sentence in two emotions that have replies."
        raise InputError(" ".join([message, *warnings]))
    if not all(clip.speaker for clip in usable_clips):
        warnings.append(
            "Some clips have no speaker, so the two recordings of a pair may differ in speaker as "
            "well as in emotion. Add a speaker column if there are several speakers."
        )
    findings, lines = Findings(), []
    for clip_pair in clip_pairs:
        with findings.about(" and ".join(clip.audio.name for clip in clip_pair)):
            lines.append(
                _create_pair(clip_pair, replies, output_path.resolve().parent).model_dump_json()
                + "\n"
            )
    findings.raise_problems(table)
    # The user may have edited the replies in an existing file, so it is never overwritten.
    if output_path.exists() and output_path.read_bytes() != "".join(lines).encode():
        raise InputError(
            f"{output_path} already exists and contains other pairs. Delete it, or use another "
            "--out."
        )
    write_text_atomically(output_path, "".join(lines))
    used_clip_count = len({clip for clip_pair in clip_pairs for clip in clip_pair})
    return [
        f"Pairs: {len(clip_pairs):,}, from {used_clip_count:,} of {len(clips):,} clips, in "
        f"{output_path}",
        *warnings,
    ]


def _read_clips(table: Path) -> list[_LabelledClip]:
    """Return the distinct clips that `table` lists, in shuffled order."""
    findings, columns = Findings(), ("audio", "sentence", "emotion")
    clips: dict[Path, _LabelledClip] = {}
    for line_number, row in read_table(table, columns, optional=["speaker"]).items():
        with findings.about(f"line {line_number}"):
            if empty_columns := [column for column in columns if not row[column]]:
                raise InputError(f"the {empty_columns[0]} column is empty")
            name = row["audio"].replace("\\", "/")
            audio = Path(os.path.normpath(table.resolve().parent / name))
            if not os.path.isfile(audio):  # noqa: PTH113 - Path.is_file raises for long names.
                raise InputError(f"there is no file {audio}")
            emotion, speaker = _normalize_emotion(row["emotion"]), row["speaker"].lower()
            clip = _LabelledClip(audio, row["sentence"], emotion, speaker, compute_cache_key(name))
            if clips.setdefault(audio, clip) != clip:
                raise InputError(
                    f"an earlier line has a different sentence, emotion or speaker for {name}"
                )
    findings.raise_problems(table)
    return sorted(clips.values(), key=lambda clip: clip.shuffle_key)


def _generate_clip_pairs(clips: Sequence[_LabelledClip]) -> Iterator[_ClipPair]:
    """Yield pairs of clips that have the same speaker and sentence but different emotions.

    A clip is paired with at most one clip of each other emotion, so repeated recordings of a
    sentence do not multiply the number of pairs.
    """
    groups: dict[tuple[str, str], dict[str, list[_LabelledClip]]] = defaultdict(
        lambda: defaultdict(list)
    )
    for clip in clips:
        groups[clip.speaker, normalize_name(clip.sentence)][clip.emotion].append(clip)
    for clips_by_emotion in groups.values():
        for first, second in itertools.combinations(sorted(clips_by_emotion), 2):
            yield from zip(clips_by_emotion[first], clips_by_emotion[second], strict=False)


def _select_clip_pairs(clip_pairs: list[_ClipPair], max_pairs: int) -> list[_ClipPair]:
    """Select up to `max_pairs` clip pairs, preferring the least used clips.

    An unused recording adds more statistical evidence than a reused one.
    """
    remaining = sorted(clip_pairs, key=_compute_pair_id)
    selected: list[_ClipPair] = []
    use_counts: Counter[_LabelledClip] = Counter()
    max_uses = 0
    while remaining and len(selected) < max_pairs:
        max_uses, candidates, remaining = max_uses + 1, remaining, []
        for clip_pair in candidates:
            if all(use_counts[clip] < max_uses for clip in clip_pair):
                selected.append(clip_pair)
                use_counts.update(clip_pair)
            else:
                remaining.append(clip_pair)
    return selected[:max_pairs]


def _compute_pair_id(clip_pair: _ClipPair) -> str:
    return compute_cache_key(*(clip.shuffle_key for clip in clip_pair))[:12]


def _create_pair(
    clip_pair: _ClipPair, replies: Mapping[str, str], output_directory: Path
) -> CounterfactualPair:
    """Return the pair for `clip_pair`, with audio paths relative to `output_directory`."""
    variants = [
        {
            "audio": [Path(os.path.relpath(clip.audio, output_directory)).as_posix()],
            "states": [clip.emotion],
            "response": replies[clip.emotion],
        }
        for clip in clip_pair
    ]
    transcript = [{"role": "user", "text": clip_pair[0].sentence}]
    pair = {
        "id": _compute_pair_id(clip_pair),
        "family": PairFamily.SINGLE_TURN,
        "transcript": transcript,
    }
    return validate_value(_PAIR_ADAPTER, pair | {"variants": variants})


_PAIR_ADAPTER = TypeAdapter(CounterfactualPair)


def _read_replies(table: Path) -> dict[str, str]:
    """Return the reply for each emotion from the user's `table`."""
    findings, replies = Findings(), dict[str, str]()
    for line_number, row in read_table(table, ("emotion", "reply")).items():
        with findings.about(f"line {line_number}"):
            if not all(row.values()):
                raise InputError("the emotion and reply columns must both have a value")
            if replies.setdefault(_normalize_emotion(row["emotion"]), row["reply"]) != row["reply"]:
                raise InputError(f"an earlier line has another reply for {row['emotion']}")
    findings.raise_problems(table)
    if len(replies) > MAX_EMOTIONS:
        raise InputError(
            f"{table} has replies for {len(replies)} emotions, but the maximum is {MAX_EMOTIONS}."
        )
    return replies


def _load_bundled_replies() -> dict[str, str]:
    return {emotion: definition["reply"] for emotion, definition in _load_emotions().items()}


def _normalize_emotion(label: str) -> str:
    """Return the canonical name of the emotion that a corpus calls `label`."""
    normalized = normalize_label(label)
    for name, definition in _load_emotions().items():
        if normalized in (normalize_label(name), *definition.get("aliases", ())):
            return name
    return normalized


@cache
def _load_emotions() -> dict[str, Any]:
    return tomllib.loads(resources.files(__package__).joinpath("emotions.toml").read_text("utf-8"))
