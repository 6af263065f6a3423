"""Import and export of duplex outputs, with the file names that the benchmarks use."""

import hashlib
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from io import BytesIO
from pathlib import Path

import numpy as np

from duplex_sim.atomic_write import write_text_atomically
from duplex_sim.audio import SAMPLE_RATE_HZ, Audio, read_audio, to_pcm, write_audio
from duplex_sim.errors import Fault, InputError
from duplex_sim.recording import Recording, SessionLog
from scoring.common.progress import Progress
from scoring.common.thread_pool import map_in_threads
from scoring.dataset import MAX_JSON_BYTES, Dataset, Findings, is_audio, strip_extension
from scoring.duplex.features import load_agent_clip
from scoring.duplex.samples import DuplexSessionSpec
from scoring.duplex.transcripts import TRANSCRIPT_SUFFIX, format_transcript, parse_transcript
from scoring.samples import load_audio
from scoring.transcription import Transcriber

type PathParts = tuple[str, ...]

MAX_SHORTFALL_S = 1.0
"""An output may be this much shorter than its input, as when a system drops the last block."""


@dataclass(frozen=True)
class OutputFiles:
    """The names of the audio and transcript that a system produced for one session, if any."""

    session_spec: DuplexSessionSpec
    audio: str | None
    transcript: str | None


def check_outputs(
    dataset: Dataset, outputs: Dataset, specs: Sequence[DuplexSessionSpec], progress: Progress
) -> tuple[list[OutputFiles], str]:
    """Validate the output files of `specs`, and return them with a hash of their content."""
    findings = Findings()
    output_files = [
        OutputFiles(spec, name, name and outputs.find_file(strip_extension(name), ".json"))
        for spec, name in zip(specs, _match_output_files(dataset, outputs, specs), strict=True)
    ]

    def check_and_hash(output: OutputFiles) -> bytes:
        digest = hashlib.sha256(output.session_spec.track.output.encode())
        if output.audio:
            with findings.about(output.audio):
                content = outputs.read(output.audio)
                digest.update(content)
                _fit_to_input_length(
                    read_audio(BytesIO(content), require_single_speaker=True), output.session_spec
                )
        if output.transcript:
            with findings.about(output.transcript):
                content = outputs.read(output.transcript, MAX_JSON_BYTES)
                digest.update(content)
                parse_transcript(content)
        return digest.digest()

    digests = sorted(
        map_in_threads(
            check_and_hash, output_files, progress("Checking the outputs", len(output_files))
        )
    )
    findings.raise_problems(outputs.path)
    return output_files, hashlib.sha256(b"".join(digests)).hexdigest()


def import_outputs(
    dataset: Dataset,
    outputs: Dataset,
    output_files: Sequence[OutputFiles],
    run_directory: Path,
    progress: Progress,
) -> None:
    """Store each output as a recording, so that it is scored in the same way as a live session."""

    def store_output(output: OutputFiles) -> None:
        spec, recording = (
            output.session_spec,
            output.session_spec.get_stored_recording(run_directory),
        )
        if output.audio is None:
            if not spec.is_clean:
                message = f"The outputs contain no {spec.track.output}.wav."
                recording.save(Recording.from_failure(Fault.MISSING_OUTPUT, message))
            return
        if output.transcript:
            words = parse_transcript(outputs.read(output.transcript))
            write_text_atomically(
                recording.get_sibling_path(TRANSCRIPT_SUFFIX), format_transcript(words)
            )
        agent_audio = _fit_to_input_length(read_audio(BytesIO(outputs.read(output.audio))), spec)
        user_audio = load_audio(dataset, spec.track)
        recording.save(
            Recording(
                SessionLog(duration_s=len(user_audio) / SAMPLE_RATE_HZ),
                to_pcm(user_audio),
                to_pcm(agent_audio),
                SAMPLE_RATE_HZ,
            )
        )

    unrecorded_outputs = [
        output
        for output in output_files
        if not output.session_spec.get_stored_recording(run_directory).exists()
    ]
    list(
        map_in_threads(
            store_output,
            unrecorded_outputs,
            progress("Importing the outputs", len(unrecorded_outputs)),
        )
    )


def export_outputs(
    specs: Sequence[DuplexSessionSpec],
    run_directory: Path,
    output_directory: Path,
    transcriber: Transcriber | None,
    progress: Progress,
) -> int:
    """Write the agent's track of each session that did not fail, and return their number."""
    recordings = ((spec, spec.get_stored_recording(run_directory)) for spec in specs)
    successful_specs = [
        spec
        for spec, recording in recordings
        if recording.exists() and not recording.read_log().fault
    ]

    def get_output_path(spec: DuplexSessionSpec, extension: str) -> Path:
        # A manifest id or a zip member name may contain `..`, which must not escape the directory.
        parts = [part for part in spec.track.output.split("/") if part.strip(".")]
        return output_directory / ("/".join(parts) + extension)

    def write_output(spec: DuplexSessionSpec) -> None:
        audio = to_pcm(
            _fit_to_input_length(spec.get_stored_recording(run_directory).read_agent_audio(), spec)
        )
        write_audio(get_output_path(spec, ".wav"), audio, SAMPLE_RATE_HZ)
        transcript_path = spec.get_stored_recording(run_directory).get_sibling_path(
            TRANSCRIPT_SUFFIX
        )
        if transcript_path.exists():
            write_text_atomically(
                get_output_path(spec, ".json"), transcript_path.read_text("utf-8")
            )

    list(
        map_in_threads(
            write_output, successful_specs, progress("Writing the outputs", len(successful_specs))
        )
    )
    if transcriber:
        transcribable_specs = [spec for spec in successful_specs if spec.sample.language]
        advance = progress("Transcribing", len(transcribable_specs))
        transcripts = transcriber.transcribe(
            load_agent_clip(spec, run_directory) for spec in transcribable_specs
        )
        for spec, words in zip(transcribable_specs, transcripts, strict=True):
            write_text_atomically(get_output_path(spec, ".json"), format_transcript(words))
            advance()
    return len(successful_specs)


def _fit_to_input_length(audio: Audio, spec: DuplexSessionSpec) -> Audio:
    """Trim or pad `audio` to the length of the session's input.

    Raises `InputError` if `audio` is more than `MAX_SHORTFALL_S` shorter than the input.
    """
    length = round(spec.track.duration_s * SAMPLE_RATE_HZ)
    if len(audio) < length - MAX_SHORTFALL_S * SAMPLE_RATE_HZ:
        raise InputError(
            f"it lasts {len(audio) / SAMPLE_RATE_HZ:.1f} s and its input "
            f"{spec.track.duration_s:.1f} s, so it seems to hold only the reply. An output must be "
            "on the input's timeline and of its length, with silence where the system said nothing"
        )
    return np.pad(audio[:length], (0, max(0, length - len(audio))))


def _split_normalized_path(path: str) -> PathParts:
    return tuple(part.lower().replace(" ", "_") for part in path.split("/") if part.strip("."))


def _match_output_files(
    dataset: Dataset, outputs: Dataset, specs: Sequence[DuplexSessionSpec]
) -> list[str | None]:
    """Return the name of the output file for each of `specs`, or None where it is missing.

    The root of `outputs` may be above or below the root of `dataset`. File names repeat across
    directories, so all files must use the same alignment of the two trees. If each file were
    matched separately, a missing English output could match the Mandarin file of the same name.
    """
    expected_paths = [_split_normalized_path(spec.track.output) for spec in specs]
    names_by_path = {
        _split_normalized_path(strip_extension(name)): name
        for name in outputs.names
        if is_audio(name)
    }
    expected_path_set = set(expected_paths)
    # An alignment is a pair of directory prefixes, one in `outputs` and one in `dataset`, whose
    # removal makes the paths equal. Each alignment maps expected paths to output file names.
    alignments: dict[tuple[PathParts, PathParts], dict[PathParts, str]] = defaultdict(dict)
    for parts, name in names_by_path.items():
        for depth in range(len(parts)):
            if parts[depth:] in expected_path_set:
                alignments[parts[:depth], ()][parts[depth:]] = name
    for parts in expected_paths:
        for depth in range(1, len(parts)):
            if parts[depth:] in names_by_path:
                alignments[(), parts[:depth]][parts] = names_by_path[parts[depth:]]
    if not alignments:
        raise InputError(
            f"{outputs.path} contains no output for this dataset. "
            f"The first should be {specs[0].track.output}.wav."
        )
    named_alignments = [
        (output_prefix, dataset_prefix)
        for output_prefix, dataset_prefix in alignments
        if output_prefix[-1:] == _split_normalized_path(dataset.name)
        or dataset_prefix[-1:] == _split_normalized_path(outputs.name)
    ]
    candidates = [((), ())] if ((), ()) in alignments else named_alignments or list(alignments)
    if len(candidates) > 1:
        prefixes = " or ".join(
            "/".join(output_prefix or dataset_prefix)
            for output_prefix, dataset_prefix in candidates[:4]
        )
        raise InputError(
            f"The outputs in {outputs.path} match the dataset in several ways ({prefixes}). Give "
            "two directories that have the same layout."
        )
    return [alignments[candidates[0]].get(parts) for parts in expected_paths]
