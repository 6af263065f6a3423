"""Loads an EIBench dataset.

Its file and field names are not documented, so the field names are configurable.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, get_args

from pydantic import JsonValue

from duplex_sim.errors import InputError
from scoring.common.languages import Language, detect_language_in_names
from scoring.dataset import Dataset, Findings, RecurringError, locate, normalize_name
from scoring.records import Fields, iter_first_records, list_record_files, read_records
from scoring.samples import Track
from scoring.text.choices import find_gold_index, shuffle_options, split_options
from scoring.turns.dialogues import Dialogue, UserTurn
from scoring.turns.multiple_choice import create_choice_gold, format_choice_prompt

type EIBenchTask = Literal["trajectory", "reasoning", "empathy", "conflict"]

TASKS: tuple[EIBenchTask, ...] = get_args(EIBenchTask.__value__)
CHOICE_TASKS: tuple[EIBenchTask, ...] = tuple(task for task in TASKS if task != "empathy")
CONDITIONS = {
    "agreeing": ("agree", "consistent", "congruent", "matched", "match", "一致"),
    "conflicting": ("conflict", "inconsistent", "incongruent", "mismatched", "冲突", "不一致"),
}
"""The accepted spellings of the conflict task's conditions: words and voice agree or conflict."""
FIELD_ALIASES = {
    "id": ["dialogue_id", "question_id"],
    "task": [],
    "language": ["lang"],
    "question": [],
    "options": ["choices"],
    "answer": [],
    "condition": [],
    "turns": [],
    # The remaining fields belong to a turn. An item without turns has its own `audio` field.
    "audio": ["split_audio_file", "input_audio", "audio_path"],
    "turn_id": [],
    "input_text": ["text"],
    "input_emotion": ["emotion"],
}
"""The alternative names under which each field is looked up."""

_PROMPT_DIRECTORY = Path(__file__).with_name("prompts")
_TASK_PATTERN = re.compile(r"(?:^(?=\d$)|(?<![a-z])(?:t|task)[ _-]?)([1-4])(?!\d)", re.IGNORECASE)


def is_eibench_dataset(dataset: Dataset) -> bool:
    if "eibench" in normalize_name(dataset.name):
        return bool(_list_item_files(dataset))
    return any(
        {"task", "options", "answer"} <= record.keys() for record in iter_first_records(dataset)
    )


def find_items(
    dataset: Dataset, findings: Findings, fields: Fields, tasks: Sequence[str], seed: int | None
) -> list[Dialogue]:
    """Return a dialogue for each item of `tasks`. `seed` shuffles the options if it is not None."""
    dialogues = []
    for name in _list_item_files(dataset):
        path_parts = (name.rpartition("/")[2], *dataset.list_parent_directories(name))
        for location, record in read_records(dataset, name, findings):
            with findings.about(location):
                item = _ItemRecord(record, fields, name, path_parts)
                if item.get_task() in tasks:
                    dialogues.append(item.to_dialogue(seed))
    return dialogues


def _list_item_files(dataset: Dataset) -> list[str]:
    """Return the record files outside `eval/`, which contains the benchmark's official scorer."""
    return [
        name for name in list_record_files(dataset) if "eval" not in name.lower().split("/")[:-1]
    ]


@dataclass(frozen=True)
class _ItemRecord:
    """One record of the dataset, with the path that may give its task and language."""

    record: Mapping[str, Any]
    fields: Fields
    file: str
    path_parts: Sequence[str]
    """The file name followed by its parent directories, innermost first."""

    def get_task(self) -> str:
        """Return the item's task, from its `task` field or else from its path."""
        raw_task = self.fields.get_optional_text(self.record, "task")
        if raw_task.lower() in TASKS:
            return raw_task.lower()
        # The dataset's parent directory and purely numeric directory names are ignored, because
        # they may be unrelated to the task.
        path_parts = (
            [raw_task]
            if raw_task
            else [part for part in self.path_parts[:-1] if not part.isdigit()]
        )
        if task_match := next(filter(None, map(_TASK_PATTERN.search, path_parts)), None):
            return TASKS[int(task_match[1]) - 1]
        raise self._create_unknown_value_error("task", "1 to 4")

    def to_dialogue(self, seed: int | None) -> Dialogue:
        task, language = self.get_task(), self._get_language()
        item_id = self.fields.text(self.record, "id", needed=True)
        turns_by_id = self._read_turns(wants_audio=task == "empathy")
        turns = list(turns_by_id.values())
        gold: dict[str, JsonValue] = {"turn_ids": list(turns_by_id)}
        if task in CHOICE_TASKS:
            question = self.fields.text(self.record, "question", needed=True)
            options = split_options(self.fields.get_required(self.record, "options"))
            correct_option = options[
                find_gold_index(self.fields.get_required(self.record, "answer"), options)
            ]
            if len(set(options)) < len(options):
                raise InputError(
                    "two of its options have the same text. Make every option distinct"
                )
            if seed is not None:
                options = shuffle_options(options, seed, item_id)
            prompt = (
                _PROMPT_DIRECTORY / f"{'letter' if task == 'conflict' else 'reason'}.{language}.md"
            )
            text = format_choice_prompt(prompt, options, question=question)
            turns[-1] = turns[-1].model_copy(update={"text": text})
            gold |= create_choice_gold(options, options.index(correct_option)) | {
                "question": question
            }
        if task == "conflict":
            gold["condition"] = self._get_condition()
        return Dialogue(
            id=f"{language}/{task}/{item_id}",
            scenario=task,
            language=language,
            turns=tuple(turns),
            gold=gold,
        )

    def _get_language(self) -> Language:
        raw_language = self.fields.get_optional_text(self.record, "language")
        if language := detect_language_in_names(
            *([raw_language] if raw_language else self.path_parts)
        ):
            return language
        raise self._create_unknown_value_error("language", "en or zh")

    def _read_turns(self, wants_audio: bool) -> dict[int, UserTurn]:
        """Return the user's turns, keyed and sorted by turn id."""
        raw_turns = self.fields.get(self.record, "turns")
        if raw_turns is None:
            audio = self.fields.get_required(self.record, "audio")
            paths = audio if isinstance(audio, list) else [audio]
            if not paths or not all(path and isinstance(path, str) for path in paths):
                raise InputError("the field audio must be a path or a list of paths")
            return {
                position: UserTurn(
                    track=Track(audio=locate(self.file, path)), wants_audio=wants_audio
                )
                for position, path in enumerate(paths, 1)
            }
        if (
            not raw_turns
            or not isinstance(raw_turns, list)
            or not all(isinstance(turn, dict) for turn in raw_turns)
        ):
            raise InputError("the field turns must be a non-empty list of objects")
        turns = {}
        for position, turn in enumerate(raw_turns, 1):
            turn_id = self.fields.get_optional_text(turn, "turn_id") or str(position)
            if not re.fullmatch(r"\d{1,9}", turn_id):
                raise InputError(
                    f"its turn_id, {turn_id[:80]!r}, is not an integer of at most 9 digits"
                )
            turns[int(turn_id)] = UserTurn(
                track=Track(audio=locate(self.file, self.fields.text(turn, "audio", needed=True))),
                wants_audio=wants_audio,
                transcript=self.fields.get_optional_text(turn, "input_text"),
                label=self.fields.get_optional_text(turn, "input_emotion"),
            )
        if len(turns) < len(raw_turns):
            raise InputError("a turn_id occurs more than once in the field turns")
        return dict(sorted(turns.items()))

    def _get_condition(self) -> str | None:
        raw_condition = self.fields.get_optional_text(self.record, "condition")
        for name, spellings in CONDITIONS.items():
            if normalize_name(raw_condition) in (name, *spellings):
                return name
        if raw_condition:
            raise RecurringError(
                "condition",
                f"its condition, {raw_condition[:80]!r}, is neither consistent nor conflict",
            )
        return None

    def _create_unknown_value_error(self, field_name: str, allowed_values: str) -> InputError:
        """Return the error for a task or language that neither the record nor its path gives."""
        return RecurringError(
            f"{field_name} of {self.file}",
            f"its {field_name} must be {allowed_values}, in a field or in its path, as in "
            f"en/task1.jsonl. {self.fields.format_hint(self.record, field_name)}",
        )
