"""Checks for files that have no checksum: those of version 0.1.0, and those of unfinished jobs."""

import json
from collections.abc import Collection
from pathlib import Path

import soundfile

from duplex_sim.errors import InputError
from duplex_sim.recording import StoredRecording
from orchestrator.runs.run_directory import read_run, read_samples
from orchestrator.server.model.enums import JobKind
from orchestrator.server.store.checksums import describe_read_error
from orchestrator.server.store.files import FileStorage

DECODED_FRAMES_PER_BLOCK = 2**16

RUN_FILES = ("run.json", "dataset.jsonl")
_RESULT_FILES = ("result.json", "samples.jsonl", "report.html")


def find_format_error(path: Path, name: str) -> str | None:
    """Return why the content at `path` is not valid for the file `name`, or None if it is."""
    suffix = Path(name).suffix
    try:
        if not path.stat().st_size and suffix != ".log":
            return "is empty"
        if suffix == ".flac":
            _decode_audio(path)
        elif suffix == ".json":
            json.loads(path.read_bytes())
        elif suffix == ".jsonl":
            with path.open("rb") as file:
                for line in file:
                    json.loads(line)
    except OSError as error:
        return describe_read_error(error)
    except ValueError, RecursionError, soundfile.LibsndfileError:
        return f"is not a valid {suffix} file"
    return None


def list_required_files(
    files: FileStorage, directory: str, kind: JobKind, stored_names: Collection[str]
) -> set[str]:
    """Return the names of the files that finished jobs of `kind` must have left in `directory`."""
    required = {*RUN_FILES, *(_RESULT_FILES if kind is JobKind.SCORE else ())}
    if kind is JobKind.CHECK or not all(name in stored_names for name in RUN_FILES):
        return required
    with files.open_directory(directory, *RUN_FILES, "recordings/*.json") as local_directory:
        try:
            mode, samples = read_run(local_directory).mode, read_samples(local_directory)
        except InputError:
            return required
        stems = {sample.get_stored_recording(Path()).stem for sample in samples}
        stems.update(
            Path(name).with_suffix("") for name in stored_names if name.startswith("recordings/")
        )
        for stem in stems:
            required.add(f"{stem}.json")
            if _has_audio(StoredRecording(local_directory / stem), mode):
                required.add(f"{stem}.flac")
    return required


def _has_audio(recording: StoredRecording, mode: str) -> bool:
    try:
        log = recording.read_log()
    except InputError, OSError:
        return False
    if mode == "turns":
        return any(exchange.user for exchange in log.exchanges)
    return log.duration_s > 0


def _decode_audio(path: Path) -> None:
    """Decode every frame, which verifies FLAC's own CRCs. Raise ValueError if some are missing."""
    with soundfile.SoundFile(path) as file:
        frame_count = 0
        while len(block := file.read(DECODED_FRAMES_PER_BLOCK, dtype="int16")):
            frame_count += len(block)
        if frame_count != file.frames:
            raise ValueError(f"{path} has {frame_count} of its {file.frames} frames.")
