"""Import and export of the replies of a turn-based system."""

import hashlib
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from io import BytesIO
from pathlib import Path

from pydantic import BaseModel, TypeAdapter

from duplex_sim.atomic_write import write_atomically
from duplex_sim.audio import EMPTY_PCM, Pcm, read_audio, to_pcm, write_audio
from duplex_sim.errors import Fault, InputError
from duplex_sim.limits import SessionLimits
from duplex_sim.recording import Exchange, Recording, SessionLog
from scoring.common.progress import Progress
from scoring.common.thread_pool import map_in_threads
from scoring.dataset import Dataset, Findings, locate, validate_value
from scoring.records import Fields, list_record_files, read_first_record, read_records
from scoring.results import Record
from scoring.samples import load_audio
from scoring.suite import Outputs
from scoring.turns.dialogues import Dialogue

REPLY_SAMPLE_RATE_HZ = 24_000
"""The sample rate of reply audio files. At 16 kHz, human raters would hear a loss of quality."""


@dataclass(frozen=True)
class Reply:
    """A system's reply to one turn, as its output files give it."""

    text: str = ""
    audio: str | None = None
    """The name of the reply's audio file in the outputs."""


@dataclass(frozen=True)
class OutputForm:
    """The format in which a benchmark's own runner writes replies."""

    key_fields: set[str]
    """A record that has any of these fields is in this format."""
    read: Callable[[Dataset, Sequence[Dialogue], Findings], Iterator[tuple[str, Sequence[Reply]]]]
    """Yields the local id of each dialogue with its replies, given the outputs."""

    def matches_outputs(self, outputs: Dataset) -> bool:
        """Return whether any record file of `outputs` is in this format."""
        records = (read_first_record(outputs, name) for name in list_record_files(outputs))
        return any(self.key_fields & record.keys() for record in records)


class _ReplyRecord(BaseModel, coerce_numbers_to_str=True):
    text: str | None = None
    audio: str | None = None


_REPLIES_ADAPTER = TypeAdapter(list[_ReplyRecord])
_FIELDS = Fields({"id": [], "replies": [], "text": [], "audio": []})


def read_replies(outputs: Dataset, findings: Findings) -> Iterator[tuple[str, list[Reply]]]:
    """Yield the id and replies of each record in the platform's own format.

    A record is `{"id", "replies": [{"text", "audio"}]}`, or `{"id", "text", "audio"}` for one turn.
    """
    for name in list_record_files(outputs):
        for location, record in read_records(outputs, name, findings):
            with findings.about(location):
                sample_id, raw_replies = _FIELDS.text(record, "id"), _FIELDS.get(record, "replies")
                if raw_replies is None:
                    text, audio = _FIELDS.get_required(record, "text"), _FIELDS.get(record, "audio")
                    raw_replies = [{"text": text, "audio": audio}]
                yield (
                    sample_id,
                    [
                        Reply(reply.text or "", locate(name, reply.audio) if reply.audio else None)
                        for reply in validate_value(_REPLIES_ADAPTER, raw_replies)
                    ],
                )


def check_replies(
    dataset: Dataset,
    outputs: Dataset,
    dialogues: Sequence[Dialogue],
    parsed_replies: Iterator[tuple[str, Sequence[Reply]]],
    findings: Findings,
    progress: Progress,
) -> Outputs:
    """Validate `parsed_replies` against `dialogues`, and return them ready for import.

    A dialogue with no replies is imported as a failed sample, so it stays in the counts.
    """
    replies: dict[str, Sequence[Reply]] = {}
    for sample_id, dialogue_replies in parsed_replies:
        if replies.setdefault(sample_id, dialogue_replies) is not dialogue_replies:
            findings.problems.append(
                f"{sample_id}: the outputs contain more than one record with this id"
            )
    answered_dialogues = [dialogue for dialogue in dialogues if dialogue.local_id in replies]
    if not answered_dialogues and not findings.problems:
        findings.problems.append(
            "no record id matches a sample id of the dataset. "
            f"The first sample id is {dialogues[0].local_id}"
        )

    def check_and_hash(dialogue: Dialogue) -> bytes:
        dialogue_replies = replies[dialogue.local_id]
        digest = hashlib.sha256(
            ascii((dialogue.id, [reply.text for reply in dialogue_replies])).encode()
        )
        with findings.about(dialogue.local_id):
            _check_reply_limits(dialogue, dialogue_replies)
            for turn, reply in zip(dialogue.turns, dialogue_replies, strict=True):
                if reply.audio and turn.wants_audio:
                    with findings.about(reply.audio):
                        digest.update(_load_reply_audio(outputs, reply).tobytes())
        return digest.digest()

    digests = b"".join(
        map_in_threads(
            check_and_hash,
            answered_dialogues,
            progress("Checking the outputs", len(answered_dialogues)),
        )
    )
    findings.raise_problems(outputs.path)

    def store_recordings(run_directory: Path) -> None:
        def store_recording(dialogue: Dialogue) -> None:
            dialogue.get_stored_recording(run_directory).save(
                _build_recording(dataset, outputs, dialogue, replies)
            )

        unrecorded_dialogues = [
            dialogue
            for dialogue in dialogues
            if not dialogue.get_stored_recording(run_directory).exists()
        ]
        list(
            map_in_threads(
                store_recording,
                unrecorded_dialogues,
                progress("Importing the outputs", len(unrecorded_dialogues)),
            )
        )

    return Outputs(hashlib.sha256(digests).hexdigest(), store_recordings)


def write_replies(
    dialogues: Sequence[Dialogue], run_directory: Path, output_directory: Path, progress: Progress
) -> int:
    """Write `replies.jsonl` and the reply audio, and return the number of dialogues written.

    Dialogues whose session failed are omitted.
    """

    def export_dialogue(dialogue: Dialogue) -> Record | None:
        recording = dialogue.get_stored_recording(run_directory)
        if (log := recording.read_log()).fault:
            return None
        replies = [{"text": exchange.text} for exchange in log.exchanges]
        for turn_number, (reply, exchange) in enumerate(
            zip(replies, log.exchanges, strict=True), 1
        ):
            if exchange.agent:
                reply["audio"] = f"audio/{recording.stem.name}_{turn_number}.wav"
                speech = to_pcm(
                    recording.read_excerpt(exchange.agent, "agent", REPLY_SAMPLE_RATE_HZ)
                )
                write_audio(output_directory / reply["audio"], speech, REPLY_SAMPLE_RATE_HZ)
        return {"id": dialogue.local_id, "replies": replies}

    advance, written_count = progress("Writing the outputs", len(dialogues)), 0
    with (
        write_atomically(output_directory / "replies.jsonl") as temporary_path,
        temporary_path.open("w", encoding="utf-8") as file,
    ):
        for record in filter(None, map_in_threads(export_dialogue, dialogues, advance)):
            print(json.dumps(record, ensure_ascii=False), file=file)
            written_count += 1
    return written_count


def _check_reply_limits(dialogue: Dialogue, replies: Sequence[Reply]) -> None:
    if len(replies) != len(dialogue.turns):
        raise InputError(
            f"expected {len(dialogue.turns)} replies, one for each turn, but got {len(replies)}"
        )
    if sum(len(reply.text) for reply in replies) > SessionLimits.max_text_characters:
        raise InputError(
            f"its replies have more than {SessionLimits.max_text_characters:,} characters"
        )


def _load_reply_audio(outputs: Dataset, reply: Reply) -> Pcm:
    if reply.audio is None:
        return EMPTY_PCM
    # A path outside the outputs could submit audio of another team or the dataset for grading.
    root = (outputs.path if outputs.path.is_dir() else outputs.path.parent).resolve()
    if "\0" in reply.audio or not (root / reply.audio).resolve().is_relative_to(root):
        raise InputError("it is outside the outputs directory")
    return to_pcm(read_audio(BytesIO(outputs.read(reply.audio)), REPLY_SAMPLE_RATE_HZ))


def _build_recording(
    dataset: Dataset, outputs: Dataset, dialogue: Dialogue, replies: Mapping[str, Sequence[Reply]]
) -> Recording:
    if dialogue.local_id not in replies:
        return Recording.from_failure(
            Fault.MISSING_OUTPUT, "The outputs contain no reply for this sample."
        )
    dialogue_replies = replies[dialogue.local_id]
    agent_clips = [
        _load_reply_audio(outputs, reply) if turn.wants_audio else EMPTY_PCM
        for turn, reply in zip(dialogue.turns, dialogue_replies, strict=True)
    ]
    user_clips = [
        to_pcm(load_audio(dataset, turn.track))
        if turn.track and any(map(len, agent_clips))
        else EMPTY_PCM
        for turn in dialogue.turns
    ]
    log = SessionLog(exchanges=tuple(Exchange(text=reply.text) for reply in dialogue_replies))
    return Recording.from_turns(log, user_clips, agent_clips, REPLY_SAMPLE_RATE_HZ)
