"""Loads a LISTEN dataset and builds the questions of each experiment from its rows."""

import posixpath
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from duplex_sim.errors import InputError
from scoring.dataset import Dataset, Findings, RecurringError, locate
from scoring.records import Fields, iter_first_records, list_record_files, read_records
from scoring.samples import Track
from scoring.suites.listen.experiments import EXPERIMENTS, MISMATCH_OPTIONS, NEUTRAL, Experiment
from scoring.text.choices import LETTERS, shuffle_options, split_options
from scoring.text.labels import normalize_label
from scoring.turns.dialogues import Dialogue, UserTurn
from scoring.turns.multiple_choice import create_choice_gold, format_choice_prompt

FIELD_ALIASES = {
    "id": [],
    "experiment_type": [],
    "question": [],
    "choices": ["options"],
    "answer": [],
    "explicit_emotion": [],
    "transcription": ["transcript"],
    "audio": [],
}
"""The alternative names under which each field is looked up."""
MAX_LABEL_COUNT = 100
"""The limit on distinct labels, each of which adds a row and a column to every confusion matrix.

LISTEN has about twenty.
"""

_PROMPT_DIRECTORY = Path(__file__).with_name("prompts")
_UNSCORED_SPLIT_PATTERN = re.compile(r"(test|validation)(-\d+-of-\d+.*)?\.\w+", re.IGNORECASE)
_EXPERIMENT_TYPES = tuple(
    dict.fromkeys(experiment.experiment_type for experiment in EXPERIMENTS.values())
)


class _UnusableRowError(Exception):
    """A well-formed row cannot form a question in one experiment.

    The official LISTEN code also skips such rows.
    """


def is_listen_dataset(dataset: Dataset) -> bool:
    fields = Fields(FIELD_ALIASES)
    return any(
        fields.get(record, "experiment_type") is not None for record in iter_first_records(dataset)
    )


def find_questions(
    dataset: Dataset, findings: Findings, fields: Fields, experiment_names: Sequence[str], seed: int
) -> list[Dialogue]:
    """Return a dialogue for each row in each selected experiment that uses the row."""
    questions: list[Dialogue] = []
    labels: set[str] = set()
    for name in _iter_scored_files(dataset, findings):
        for location, record in read_records(dataset, name, findings):
            with findings.about(location):
                row = _DatasetRow(record, fields, name)
                for experiment_name in row.select_experiments(experiment_names):
                    try:
                        options, answer_index = row.build_options(
                            EXPERIMENTS[experiment_name], seed
                        )
                        questions.append(row.build_question(experiment_name, options, answer_index))
                        labels.update(map(normalize_label, options))
                    except _UnusableRowError as error:
                        findings.note_skipped(f"{location}, run {experiment_name}", error)
    if len(labels) > MAX_LABEL_COUNT:
        findings.problems.append(
            f"the choices have {len(labels):,} distinct labels, and the limit is {MAX_LABEL_COUNT}"
        )
    return questions


def _iter_scored_files(dataset: Dataset, findings: Findings) -> Iterator[str]:
    """Yield the record files, without the test and validation splits if there is a train split."""
    names = list_record_files(dataset)
    has_train = any(posixpath.basename(name).lower().startswith("train") for name in names)
    for name in names:
        if has_train and _UNSCORED_SPLIT_PATTERN.fullmatch(posixpath.basename(name)):
            findings.note_skipped(name, "LISTEN is scored on the train split")
        else:
            yield name


@dataclass(frozen=True)
class _DatasetRow:
    """One record of the dataset, which can form a question in several experiments."""

    record: Mapping[str, Any]
    fields: Fields
    file: str

    def select_experiments(self, selected_names: Sequence[str]) -> list[str]:
        """Return the experiments among `selected_names` that use this row."""
        experiment_type = self._get_text("experiment_type").upper()
        if experiment_type not in _EXPERIMENT_TYPES:
            raise RecurringError(
                f"type {experiment_type}",
                f"its experiment_type, {experiment_type!r}, is not one of "
                f"{', '.join(_EXPERIMENT_TYPES)}",
            )
        return [
            name for name in selected_names if EXPERIMENTS[name].experiment_type == experiment_type
        ]

    def build_options(self, experiment: Experiment, seed: int) -> tuple[tuple[str, ...], int]:
        """Return the options in display order, and the index of the correct option.

        The order depends only on `seed` and the row's id, not on the experiment.
        """
        extra_options = MISMATCH_OPTIONS if experiment.text_relation == "mismatched" else ()
        options_by_label: dict[str, str] = {}
        for option in (
            *sorted(split_options(self.fields.get_required(self.record, "choices"))),
            *extra_options,
        ):
            options_by_label.setdefault(normalize_label(option), option)
        if len(options_by_label) > len(LETTERS):
            raise InputError(f"it has more than {len(LETTERS)} options")
        expects_text_emotion = experiment.can_conflict and not experiment.has_audio
        gold_label = (
            self._get_text_emotion(experiment)
            if expects_text_emotion
            else normalize_label(self._get_text("answer"))
        )
        if gold_label not in options_by_label:
            raise _UnusableRowError(f"its answer, {gold_label[:80]!r}, is not one of its options")
        options = shuffle_options(options_by_label.values(), seed, self._id)
        return options, options.index(options_by_label[gold_label])

    def build_question(self, name: str, options: Sequence[str], answer_index: int) -> Dialogue:
        experiment = EXPERIMENTS[name]
        transcript = self._get_text("transcription") if experiment.has_transcript else ""
        if experiment.has_transcript and not transcript:
            raise _UnusableRowError("it has no transcription")
        track = (
            Track(audio=locate(self.file, self._get_required_text("audio")))
            if experiment.has_audio
            else None
        )
        prompt = _PROMPT_DIRECTORY / f"{experiment.modality}.md"
        text = format_choice_prompt(
            prompt, options, question=self._get_required_text("question"), transcript=transcript
        )
        gold = create_choice_gold(options, answer_index)
        if experiment.has_audio and experiment.can_conflict:
            text_emotion = self._get_text_emotion(experiment)
            if text_emotion != normalize_label(options[answer_index]) and text_emotion in map(
                normalize_label, options
            ):
                gold["words"] = text_emotion
        return Dialogue(
            id=f"{name}/{self._id}",
            scenario=name,
            language="en",
            turns=(UserTurn(track=track, text=text),),
            gold=gold,
        )

    @property
    def _id(self) -> str:
        return self._get_required_text("id")

    def _get_text_emotion(self, experiment: Experiment) -> str:
        """Return the emotion that the row's words express in `experiment`."""
        return (
            NEUTRAL
            if experiment.text_relation == "neutral"
            else normalize_label(self._get_text("explicit_emotion"))
        )

    def _get_text(self, field_name: str) -> str:
        return self.fields.text(self.record, field_name)

    def _get_required_text(self, field_name: str) -> str:
        return self.fields.text(self.record, field_name, needed=True)
