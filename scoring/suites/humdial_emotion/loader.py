"""Reads HumDial Track I files. Test sets and submissions have the same format."""

import posixpath
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise

from pydantic import BaseModel, Field, TypeAdapter, field_validator

from duplex_sim.errors import InputError
from scoring.common.languages import Language, detect_language_in_names
from scoring.dataset import (
    AUDIO_EXTENSIONS,
    Dataset,
    Findings,
    RecurringError,
    get_stem,
    locate,
    strip_extension,
    validate_value,
)
from scoring.records import list_files_with_keys, list_record_files, read_first_record, read_records
from scoring.samples import Track
from scoring.turns.dialogues import MAX_TURNS, Dialogue, UserTurn
from scoring.turns.outputs import OutputForm, Reply

TASKS = ("trajectory", "reasoning", "empathy")
_TRACK_PATTERN = re.compile(r"track[ _-]?1", re.IGNORECASE)
_TASK_PATTERN = re.compile(r"(?<![a-z])(?:t|task)[ _-]?([123])(?![0-9])", re.IGNORECASE)


class _TurnRecord(BaseModel, coerce_numbers_to_str=True, str_strip_whitespace=True):
    turn_id: int
    text: str | None = None
    input_text: str | None = None
    emotion: str | None = None
    input_emotion: str | None = None
    split_audio_file: str | None = None
    response_text: str | None = None
    response_audio: str | None = None


class _DialogueRecord(BaseModel, coerce_numbers_to_str=True, str_strip_whitespace=True):
    dialogue_id: str = Field(min_length=1, max_length=200)
    turns: list[_TurnRecord] = Field(min_length=1, max_length=MAX_TURNS)

    @field_validator("turns", mode="before")
    @classmethod
    def _number_turns(cls, turns: object) -> object:
        """Number the turns from 1 if none has an id, as in EIBench's submission format."""
        if not isinstance(turns, list) or not all(isinstance(turn, dict) for turn in turns):
            return turns
        if any("turn_id" in turn for turn in turns):
            return turns
        return [turn | {"turn_id": position} for position, turn in enumerate(turns, 1)]


_RECORD_ADAPTER = TypeAdapter(_DialogueRecord)
_TURN_IDS_ADAPTER = TypeAdapter(list[int])


@dataclass(frozen=True)
class _LocatedRecord:
    """A parsed record, with its location and the language and task that its path gives."""

    file: str
    location: str
    language: Language | None
    task: str | None
    dialogue_record: _DialogueRecord


def is_track_1_dataset(dataset: Dataset) -> bool:
    files = list_record_files(dataset)
    track_files = (name for name in files if _TRACK_PATTERN.search(f"{dataset.name}/{name}"))
    return any("dialogue_id" in read_first_record(dataset, name) for name in track_files)


def find_dialogues(dataset: Dataset, findings: Findings) -> list[Dialogue]:
    """Return the dialogues of a test set, and add invalid records to `findings`."""
    dialogues = []
    for located_record in _iter_records(dataset, findings):
        with findings.about(located_record.location):
            if located_record.task is None or located_record.language is None:
                raise RecurringError(
                    located_record.file,
                    "its path must include a language and a task, as in en/HD-Track1-T1.jsonl",
                )
            turns = tuple(
                UserTurn(
                    track=Track(audio=_find_user_audio(dataset, located_record, turn)),
                    wants_audio=located_record.task == "empathy",
                    transcript=turn.input_text or turn.text or "",
                    label=turn.input_emotion or turn.emotion or "",
                )
                for turn in located_record.dialogue_record.turns
            )
            dialogues.append(
                Dialogue(
                    id=f"{located_record.language}/{located_record.task}/{located_record.dialogue_record.dialogue_id}",
                    scenario=located_record.task,
                    language=located_record.language,
                    turns=turns,
                    gold={
                        "turn_ids": [turn.turn_id for turn in located_record.dialogue_record.turns]
                    },
                )
            )
    return dialogues


def read_submission(
    outputs: Dataset, dialogues: Sequence[Dialogue], findings: Findings
) -> Iterator[tuple[str, list[Reply]]]:
    """Yield each answered sample's id with its replies.

    The labels and transcripts in a submission are untrusted, and are ignored.
    """
    dialogues_by_id: dict[str, list[Dialogue]] = {}
    for dialogue in dialogues:
        dialogues_by_id.setdefault(dialogue.local_id.split("/", 2)[2], []).append(dialogue)
    answered_ids: set[str] = set()
    # A team's directory name can look like a language code. The first pass therefore uses the
    # language to disambiguate records, and the second pass ignores it for unmatched records.
    for match_language in (True, False):
        previously_answered_ids = set(answered_ids)
        for located_record in _iter_records(outputs, findings if match_language else Findings()):
            same_task_dialogues = [
                dialogue
                for dialogue in dialogues_by_id.get(located_record.dialogue_record.dialogue_id, ())
                if located_record.task in (None, dialogue.scenario)
            ]
            candidates = [
                dialogue
                for dialogue in same_task_dialogues
                if located_record.language in (None, dialogue.language)
            ]
            if not match_language:
                candidates = (
                    []
                    if candidates
                    else [
                        dialogue
                        for dialogue in same_task_dialogues
                        if dialogue.local_id not in previously_answered_ids
                    ]
                )
            with findings.about(located_record.location):
                if candidates:
                    answered_ids.add(candidates[0].local_id)
                    yield candidates[0].local_id, _read_replies(outputs, located_record, candidates)


def _read_replies(
    outputs: Dataset, located_record: _LocatedRecord, candidates: Sequence[Dialogue]
) -> list[Reply]:
    """Return one reply for each turn of the dialogue that `located_record` answers.

    `candidates` has the dialogues that match the record. More than one is an error.
    """
    if len(candidates) > 1:
        raise RecurringError(
            located_record.file,
            "its dialogue_id occurs in several of the dataset's files. Include the language and "
            "the task in its path, as in en/HD-Track1-T1.jsonl",
        )
    replies_by_turn_id = {
        turn.turn_id: _read_reply(outputs, located_record, turn)
        for turn in located_record.dialogue_record.turns
    }
    turn_ids = _TURN_IDS_ADAPTER.validate_python(candidates[0].gold["turn_ids"])
    if not replies_by_turn_id.keys() <= set(turn_ids):
        raise RecurringError(
            located_record.file,
            f"each turn_id must be one of {turn_ids}, "
            f"but the record has {sorted(replies_by_turn_id)}",
        )
    return [replies_by_turn_id.get(turn_id, Reply()) for turn_id in turn_ids]


def _iter_records(files: Dataset, findings: Findings) -> Iterator[_LocatedRecord]:
    files_with_turns = set(list_files_with_keys(files, {"turns"}))
    for name in list_record_files(files):
        # The directory can contain unrelated JSON files, such as a team's notes.
        if not name.lower().endswith(".jsonl") and name not in files_with_turns:
            continue
        language, task = (
            detect_language_in_names(get_stem(name), *files.list_parent_directories(name)),
            _get_task_from_path(files, name),
        )
        for location, record in read_records(files, name, findings):
            with findings.about(location):
                dialogue_record = validate_value(_RECORD_ADAPTER, record)
                dialogue_record.turns.sort(key=lambda turn: turn.turn_id)
                for turn, next_turn in pairwise(dialogue_record.turns):
                    if turn.turn_id == next_turn.turn_id:
                        raise InputError(f"turn_id {turn.turn_id} occurs more than once")
                yield _LocatedRecord(name, location, language, task, dialogue_record)


def _get_task_from_path(files: Dataset, name: str) -> str | None:
    """Return the task that a token such as "T1" or "task1" in the path gives, or None."""
    for path_part in (posixpath.basename(name), *files.list_parent_directories(name)[:-2]):
        if task_match := _TASK_PATTERN.search(path_part):
            return TASKS[int(task_match[1]) - 1]
    return None


def _find_user_audio(dataset: Dataset, located_record: _LocatedRecord, turn: _TurnRecord) -> str:
    """Return the name of the audio file of `turn`, or its expected name if it is missing."""
    default_name = f"{located_record.dialogue_record.dialogue_id}_{turn.turn_id}.wav"
    return _find_audio_file(
        dataset, located_record, turn.split_audio_file or default_name
    ) or locate(
        located_record.file,
        turn.split_audio_file or f"{get_stem(located_record.file)}/{default_name}",
    )


def _read_reply(outputs: Dataset, located_record: _LocatedRecord, turn: _TurnRecord) -> Reply:
    """Return the reply in `turn`.

    If `response_audio` names a missing file, the path is kept so that validation reports it. If the
    field is absent and no default file exists, the reply has no audio.
    """
    path = (
        turn.response_audio
        or f"{located_record.dialogue_record.dialogue_id}_{turn.turn_id}_response.wav"
    )
    missing_path = locate(located_record.file, path) if turn.response_audio else None
    return Reply(
        turn.response_text or "", _find_audio_file(outputs, located_record, path) or missing_path
    )


def _find_audio_file(files: Dataset, located_record: _LocatedRecord, path: str) -> str | None:
    """Return the name of the audio file for `path`, or None if there is none.

    Paths are often specific to the machine that wrote them, so the base name alone also matches.
    """
    declared_stem = strip_extension(locate(located_record.file, path))
    stem = posixpath.basename(declared_stem)
    default_stems = (
        f"{strip_extension(located_record.file)}/{stem}",
        locate(located_record.file, stem),
    )
    if files.path.is_file() and files.path.suffix.lower() != ".zip":
        # A dataset that is a single file does not list the files next to it.
        extension = posixpath.splitext(path)[1]
        return next(
            (
                name + extension
                for name in (declared_stem, *default_stems)
                if files.get_change_stamp(name + extension)
            ),
            None,
        )
    return next(
        filter(
            None,
            (files.find_file(name, *AUDIO_EXTENSIONS) for name in (declared_stem, *default_stems)),
        ),
        None,
    )


SUBMISSION_FORMAT = OutputForm({"dialogue_id"}, read_submission)
