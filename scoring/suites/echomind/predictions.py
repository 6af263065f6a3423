"""Reads the output files of EchoMind's official runners, which are the dataset's records with the
replies added.
"""

import posixpath
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence

from pydantic import AliasChoices, BaseModel, Field, TypeAdapter

from scoring.dataset import Dataset, Findings, RecurringError, locate, validate_value
from scoring.records import list_files_with_keys, read_records
from scoring.suites.echomind.options import PROMPTS, QUESTION_TASKS, VERSIONS
from scoring.turns.dialogues import Dialogue
from scoring.turns.outputs import OutputForm, Reply


class _VariantResponse(BaseModel):
    response_text: str | None = None
    response_audio_transcript: str | None = None
    file: str | None = None


class _PredictionRecord(BaseModel, coerce_numbers_to_str=True, str_strip_whitespace=True):
    case_id: str | None = None
    question_id: str | None = None
    predicted_answer: str | None = None
    predicted_text_answer: str | None = None
    predicted_audio_answer: str | None = None
    # The official runner writes the misspelled key.
    prompt: str | None = Field(None, validation_alias=AliasChoices("ouput_prompt", "output_prompt"))
    output_content: dict[str, _VariantResponse | None] = {}

    def iter_replies(self) -> Iterator[tuple[Sequence[str], str, Reply]]:
        """Yield each reply with its candidate tasks and the last part of its sample id."""
        if self.predicted_answer is not None:
            yield ["transcription"], str(self.case_id), Reply(self.predicted_answer)
        if (choice := self.predicted_text_answer or self.predicted_audio_answer) is not None:
            yield QUESTION_TASKS, str(self.question_id), Reply(choice)
        for variant, response in self.output_content.items():
            if response and response.model_fields_set:
                reply = Reply(
                    response.response_audio_transcript or response.response_text or "",
                    response.file,
                )
                yield ["conversation"], f"{self.case_id}/{variant}", reply


_RECORD_ADAPTER = TypeAdapter(_PredictionRecord)
_ID_FIELDS = {"case_id", "question_id"}
"""The fields whose presence shows that a file is an output file.

The reply fields are not used for this, because a runner adds none to a record whose audio it did
not find.
"""


def read_predictions(
    outputs: Dataset, dialogues: Sequence[Dialogue], findings: Findings
) -> Iterator[tuple[str, list[Reply]]]:
    """Yield each answered sample's id with its replies.

    The gold answers that the output files repeat are untrusted, and are ignored.
    """
    dialogues_by_key = defaultdict(list)
    for dialogue in dialogues:
        dialogues_by_key[dialogue.gold["task"], dialogue.local_id.partition("/")[2]].append(
            dialogue
        )
    output_prompts = set()
    for file in list_files_with_keys(outputs, _ID_FIELDS):
        version, task, prompt = (
            _find_name_in_path(outputs, file, names)
            for names in (VERSIONS, QUESTION_TASKS, PROMPTS)
        )
        for location, record in read_records(outputs, file, findings):
            with findings.about(location):
                prediction = validate_value(_RECORD_ADAPTER, record)
                for tasks, key, reply in prediction.iter_replies():
                    hints = {"version": version, "task": task if task in tasks else None}
                    if "conversation" in tasks:
                        hints["prompt"] = prediction.prompt or prompt
                        output_prompts.add(hints["prompt"])
                    candidates = [
                        dialogue
                        for candidate_task in tasks
                        for dialogue in dialogues_by_key.get((candidate_task, key), ())
                        if all(hint in (None, dialogue.gold[name]) for name, hint in hints.items())
                    ]
                    for dialogue in _require_unique_match(candidates, file):
                        yield dialogue.local_id, [_resolve_audio(outputs, file, dialogue, reply)]
    selected_prompts = {
        dialogue.gold["prompt"] for dialogue in dialogues if "prompt" in dialogue.gold
    }
    if selected_prompts and output_prompts and output_prompts.isdisjoint([*selected_prompts, None]):
        prompt_list = ",".join(sorted(filter(None, output_prompts)))
        findings.problems.append(
            f"the replies are for prompts that are not selected. Pass --set prompts={prompt_list}"
        )


def _find_name_in_path(outputs: Dataset, file: str, names: Sequence[str]) -> str | None:
    """Return the item of `names` that is a word in the name of `file`, or None.

    If the file name has no unique match, its directories are searched, innermost first.
    """
    runner_directories = (part for part in outputs.path.parts if part.startswith("output_"))
    for path_part in (
        posixpath.basename(file),
        *outputs.list_parent_directories(file),
        *runner_directories,
    ):
        if len(matching_names := set(re.findall("[a-z]+", path_part.lower())) & set(names)) == 1:
            return str(matching_names.pop())
    return None


def _require_unique_match(candidates: Sequence[Dialogue], file: str) -> Sequence[Dialogue]:
    """Return `candidates` if there is at most one and its options are not shuffled."""
    if len(candidates) > 1:
        raise RecurringError(
            file,
            f"the reply matches both {candidates[0].local_id} and {candidates[1].local_id}. "
            "Include the version, and the task or the prompt, in the file's path, as in "
            "output_human/model_mcq_reasoning.json",
        )
    if candidates and candidates[0].gold.get("is_shuffled"):
        raise RecurringError(
            "seed", "the reply refers to options that are not shuffled. Remove the option seed"
        )
    return candidates


def _resolve_audio(outputs: Dataset, file: str, dialogue: Dialogue, reply: Reply) -> Reply:
    """Return `reply` with the path of its audio file, or with no audio if the file is absent.

    The official runner writes a file name even when it is configured not to save audio.
    """
    if not reply.audio:
        return reply
    name = posixpath.basename(locate("", reply.audio))
    cue_directory = posixpath.basename(posixpath.dirname(dialogue.tracks[0].audio))
    candidate_paths = (locate(file, f"{cue_directory}/{name}"), locate(file, name))
    return Reply(
        reply.text, next((path for path in candidate_paths if outputs.get_change_stamp(path)), None)
    )


OUTPUT_FORMAT = OutputForm(_ID_FIELDS, read_predictions)
