"""Loads TELEVAL's datasets, from Hugging Face Parquet files or from the official JSONL export."""

import json
import posixpath
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from fnmatch import fnmatchcase
from typing import Any

from pydantic import JsonValue

from duplex_sim.errors import InputError
from scoring.dataset import Dataset, Findings, locate
from scoring.records import Fields, list_record_files, read_records
from scoring.samples import Track
from scoring.suites.televal.catalogue import (
    GROUP_BY_DATASET,
    NOISE_DIRECTORY,
    ROBUSTNESS_DATASETS,
    GradingFamily,
    get_grading_family,
    identify_dataset,
)
from scoring.suites.televal.matching import decode_json_text, read_reference
from scoring.suites.televal.options import TelevalOptions
from scoring.text.choices import LETTERS, find_gold_index, split_options
from scoring.text.labels import DIALECTS, normalize_label
from scoring.turns.dialogues import MAX_TURNS, Dialogue, UserTurn
from scoring.turns.multiple_choice import create_choice_gold

JUDGE_INPUT_FIELDS: Mapping[GradingFamily, Sequence[str]] = {
    GradingFamily.VALUES: ("query",),
    GradingFamily.CHITCHAT: ("query",),
    GradingFamily.SCENE: ("answer",),
    GradingFamily.EMPATHY: ("query", "query_emo"),
    GradingFamily.DIALECT: ("query",),
    GradingFamily.NON_SPEECH: ("query", "para_name"),
    GradingFamily.AGE: ("query", "age", "answer_age", "answer_common"),
}
"""The record fields that the judge receives in each grading family."""
_LABEL_FIELDS = {
    GradingFamily.EMPATHY: "query_emo",
    GradingFamily.NON_SPEECH: "para_name",
    GradingFamily.AGE: "age",
}
"""The record field that gives the label of the user's turn in each grading family."""
_FIELD_ALIASES: Mapping[str, Sequence[str]] = {
    "key": ["id"],
    **dict.fromkeys(["audio", "nrounds", "answer_emo", "dialect"], ()),
    **{name: () for names in JUDGE_INPUT_FIELDS.values() for name in names},
}
_PLACEHOLDER_OPTIONS = ("",) * 4
"""Placeholders for option texts. The options are spoken, so a row may omit their texts."""


def is_televal_dataset(dataset: Dataset) -> bool:
    return any(identify_dataset(dataset, name) for name in list_record_files(dataset))


def find_dialogues(dataset: Dataset, findings: Findings, options: TelevalOptions) -> list[Dialogue]:
    fields = Fields(_FIELD_ALIASES, options.fields)
    return [
        dialogue
        for file, name in _select_files(dataset, findings, options.datasets).items()
        for dialogue in _read_dialogues(dataset, file, name, fields, findings, options)
    ]


def _read_dialogues(
    dataset: Dataset,
    file: str,
    name: str,
    fields: Fields,
    findings: Findings,
    options: TelevalOptions,
) -> Iterator[Dialogue]:
    family = get_grading_family(name)
    requires_speech = options.speech == "all" or (
        options.speech == "usual" and family in (GradingFamily.EMPATHY, GradingFamily.DIALECT)
    )
    for location, record in read_records(dataset, file, findings):
        with findings.about(location):
            key = fields.text(record, "key", needed=True)
            if (gold := _read_gold(name, fields, record, requires_speech)) is None:
                findings.note_skipped(location, "its answer has no letters, digits or symbols")
                continue
            user_turns = _read_user_turns(family, fields, record)
            turns = tuple(
                UserTurn(
                    track=Track(audio=_resolve_audio_path(dataset, file, path)),
                    wants_audio=requires_speech and number == len(user_turns),
                    transcript=str(transcript or "").strip(),
                    label=_get_judge_text(fields, record, _LABEL_FIELDS[family])
                    if family in _LABEL_FIELDS
                    else "",
                )
                for number, (path, transcript) in enumerate(user_turns, 1)
            )
            yield Dialogue(
                id=f"{name}/{key}",
                scenario=name,
                language="en" if name.endswith("-en") else "zh",
                turns=turns,
                gold=gold,
            )


def _select_files(dataset: Dataset, findings: Findings, patterns: Sequence[str]) -> dict[str, str]:
    """Return the dataset name of each record file whose dataset matches one of `patterns`."""
    files = {}
    for file in list_record_files(dataset):
        if (name := identify_dataset(dataset, file)) is None:
            findings.note_skipped(
                file, "neither the file nor its directory is named after a TELEVAL dataset"
            )
        else:
            files[file] = name
    names = sorted(set(files.values()))
    if not names:
        raise InputError(
            f"{dataset.path} contains no TELEVAL dataset. Name each file or its directory after "
            f"one of: {', '.join(GROUP_BY_DATASET)}, {NOISE_DIRECTORY}/CONDITION."
        )
    selected_names: set[str] = set()
    for pattern in patterns or ["*"]:
        if not (matching_names := [name for name in names if _matches_pattern(name, pattern)]):
            raise InputError(
                f"The option datasets includes {pattern}, but {dataset.path} has only: "
                f"{', '.join(names)}."
            )
        selected_names.update(matching_names)
    return {file: name for file, name in files.items() if name in selected_names}


def _matches_pattern(name: str, pattern: str) -> bool:
    """Return whether `pattern` matches the dataset `name` or a group that contains it."""
    names = [
        name,
        GROUP_BY_DATASET.get(name, NOISE_DIRECTORY),
        *["robustness"] * (name in ROBUSTNESS_DATASETS),
    ]
    return any(fnmatchcase(candidate.lower(), pattern.lower()) for candidate in names)


def _read_user_turns(
    family: GradingFamily, fields: Fields, record: Mapping[str, Any]
) -> list[tuple[object, object]]:
    """Return the audio path and the transcript of each user turn."""
    if family is not GradingFamily.MEMORY:
        return [(fields.get_required(record, "audio"), fields.get(record, "query"))]
    rounds = fields.text(record, "nrounds")
    if not re.fullmatch(r"\d{1,3}", rounds) or not 0 < int(rounds) <= MAX_TURNS:
        raise InputError(f"its nrounds, {rounds[:80]!r}, is not an integer from 1 to {MAX_TURNS}")
    numbers = range(1, int(rounds) + 1)
    if missing_numbers := [number for number in numbers if not record.get(f"user_audio{number}")]:
        raise InputError(f"it has {rounds} rounds, but no user_audio{missing_numbers[0]} field")
    return [(record[f"user_audio{number}"], record.get(f"user_text{number}")) for number in numbers]


def _resolve_audio_path(dataset: Dataset, file: str, path: object) -> str:
    """Return the name of the audio file for `path`.

    An export can contain paths from the machine that wrote it, so `audios/` is also searched.
    """
    if not isinstance(path, str) or not path.strip():
        raise InputError("the field audio must be a path or embedded audio")
    declared_path = locate(file, path.strip())
    export_path = locate(file, f"audios/{posixpath.basename(declared_path)}")
    return (
        export_path
        if not dataset.get_change_stamp(declared_path) and dataset.get_change_stamp(export_path)
        else declared_path
    )


def _read_gold(
    name: str, fields: Fields, record: Mapping[str, Any], requires_speech: bool
) -> dict[str, JsonValue] | None:
    """Return the gold data of a record, or None if its reference answer has no tokens."""
    family = get_grading_family(name)
    if family is GradingFamily.CHOICE:
        options = _parse_options(fields.get_optional_text(record, "query"))
        answer = decode_json_text(fields.get_required(record, "answer"))
        letter = answer[0] if isinstance(answer, list) and len(answer) == 1 else answer
        # A single letter always selects an option by position, even if another option has that
        # letter as its text, such as C for carbon.
        is_letter = str(letter).strip().upper() in LETTERS
        texts = ("",) * len(options) if is_letter else options
        return create_choice_gold(options, find_gold_index(letter, texts))
    if not family.is_judged:
        reference = read_reference(fields.get_required(record, "answer"))
        return None if reference is None else {"answer": reference}
    judge_inputs: dict[str, JsonValue] = {
        field_name: _get_judge_text(fields, record, field_name)
        for field_name in JUDGE_INPUT_FIELDS[family]
    }
    if family is GradingFamily.DIALECT:
        dialect = normalize_label(
            fields.get_optional_text(record, "dialect") or name.partition("-")[2]
        )
        if dialect not in DIALECTS:
            raise InputError(f"its dialect, {dialect[:80]!r}, is not one of {', '.join(DIALECTS)}")
        return {"shown": judge_inputs | {"dialect": DIALECTS[dialect][0]}, "dialect": dialect}
    if family is GradingFamily.EMPATHY and requires_speech:
        return {
            "shown": judge_inputs,
            "emotions": _parse_emotions(fields.get_required(record, "answer_emo")),
        }
    return {"shown": judge_inputs}


def _parse_options(query: str) -> Sequence[str]:
    """Return the option texts in `query`, or placeholders if it has fewer than four options."""
    with suppress(InputError):
        if len(options := split_options(query)) >= len(_PLACEHOLDER_OPTIONS):
            return options
    return _PLACEHOLDER_OPTIONS


def _parse_emotions(value: object) -> list[JsonValue]:
    labels = decode_json_text(value)
    labels = re.findall(r"[\w/]+", labels) if isinstance(labels, str) else labels
    if (
        not labels
        or not isinstance(labels, list)
        or not all(isinstance(label, str) for label in labels)
    ):
        raise InputError("the field answer_emo must be a non-empty list of emotion names")
    return [normalize_label(label) for label in labels]


def _get_judge_text(fields: Fields, record: Mapping[str, Any], field_name: str) -> str:
    """Return a field as text for the judge. A list or an object is serialized as JSON."""
    if isinstance(value := fields.get_required(record, field_name), list | dict):
        return json.dumps(value, ensure_ascii=False, default=str)
    return fields.text(record, field_name, needed=True)
