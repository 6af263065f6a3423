"""Reads the output files of TELEVAL's official runner, `prediction/MODEL/DATASET.jsonl`."""

import posixpath
from collections.abc import Iterator, Sequence

from pydantic import BaseModel, TypeAdapter

from scoring.dataset import Dataset, Findings, locate, strip_extension, validate_value
from scoring.records import list_files_with_keys, read_records
from scoring.suites.televal.catalogue import identify_dataset
from scoring.turns.dialogues import Dialogue
from scoring.turns.outputs import OutputForm, Reply


class _HistoryTurn(BaseModel, coerce_numbers_to_str=True):
    bot: str | None = None


class _PredictionRecord(BaseModel, coerce_numbers_to_str=True):
    key: str
    pred: str | None
    pred_audio: str | None = None
    nround: int | None = None
    history: list[_HistoryTurn] | None = None


_RECORD_ADAPTER = TypeAdapter(_PredictionRecord)


def read_predictions(
    outputs: Dataset, dialogues: Sequence[Dialogue], findings: Findings
) -> Iterator[tuple[str, list[Reply]]]:
    """Yield each answered sample's id with its replies.

    The reference answers that the output files repeat are untrusted, and are ignored.
    """
    turn_counts = {dialogue.local_id: len(dialogue.turns) for dialogue in dialogues}
    datasets = {dialogue.scenario for dialogue in dialogues}
    dataset_by_file = {
        file: identify_dataset(outputs, file)
        for file in list_files_with_keys(outputs, OUTPUT_FORMAT.key_fields)
    }
    if not any(dataset_by_file.values()):
        if len(dataset_by_file) > 1 or len(datasets) > 1:
            findings.problems.append("name each file after its dataset, as in llamaqa-zh.jsonl")
            return
        dataset_by_file = dict.fromkeys(dataset_by_file, min(datasets))
    for file in (file for file, name in dataset_by_file.items() if name in datasets):
        for location, record in read_records(outputs, file, findings):
            with findings.about(location):
                prediction = validate_value(_RECORD_ADAPTER, record)
                sample_id = f"{dataset_by_file[file]}/{prediction.key.strip()}"
                if sample_id in turn_counts and prediction.nround in (None, turn_counts[sample_id]):
                    earlier_replies = [Reply(turn.bot or "") for turn in prediction.history or ()]
                    earlier_replies = (earlier_replies + [Reply()] * turn_counts[sample_id])[
                        : turn_counts[sample_id] - 1
                    ]
                    yield (
                        sample_id,
                        [
                            *earlier_replies,
                            Reply(
                                prediction.pred or "",
                                _resolve_audio_path(outputs, file, prediction),
                            ),
                        ],
                    )


def _resolve_audio_path(outputs: Dataset, file: str, prediction: _PredictionRecord) -> str | None:
    """Return the name of the prediction's audio file, or None if the prediction has no audio.

    `pred_audio` is relative to the runner's working directory, so only its last parts are used.
    """
    if not prediction.pred_audio:
        return None
    parts = locate("", prediction.pred_audio).split("/")
    default_path = f"{strip_extension(file)}/{parts[-1]}"
    nearby_paths = (locate(file, posixpath.join(*parts[-depth:])) for depth in (2, 1))
    return next(
        (name for name in (default_path, *nearby_paths) if outputs.get_change_stamp(name)),
        default_path,
    )


OUTPUT_FORMAT = OutputForm({"pred"}, read_predictions)
