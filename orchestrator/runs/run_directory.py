"""The run directory: its manifest `run.json`, its sample list and its write lock."""

import secrets
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from datetime import UTC, datetime
from importlib.metadata import version
from pathlib import Path
from typing import Literal

from filelock import FileLock, Timeout
from pydantic import BaseModel, Field, JsonValue, ValidationError

from duplex_sim.adapters.connection_config import WireProtocol
from duplex_sim.atomic_write import write_atomically, write_text_atomically
from duplex_sim.errors import InputError
from orchestrator.runs.hardware import describe_hardware
from orchestrator.sandboxes.interface import Resources
from scoring.common.enums import Modes
from scoring.pipeline.session_plan import STORED_SAMPLE_ADAPTER
from scoring.results import Provenance
from scoring.samples import BaseSample
from scoring.settings import PlaybackSettings, Scoring
from scoring.suites import get_suite

RUN_FILE_NAMES = (
    "result.json",
    "samples.jsonl",
    "report.html",
    "dataset.jsonl",
    "recordings",
    "logs",
    "ratings.json",
)
"""The files and directories that a run would overwrite."""


class AgentIdentity(BaseModel, frozen=True):
    """The agent or the set of outputs that a run evaluates."""

    kind: Literal["url", "command", "image", "outputs"]
    name: str
    digest: str
    """The image id, or a hash of the URL, the command or the output files."""
    protocol: WireProtocol = WireProtocol.ARENA


class RunManifest(BaseModel, frozen=True):
    """The content of `run.json`.

    `format` also versions `dataset.jsonl`, which holds the validated samples.
    """

    format: Literal[1] = 1
    id: str = Field(default_factory=lambda: secrets.token_hex(8))
    """The identifier of the set of recordings. A rescored run keeps it."""
    started: str = Field(default_factory=lambda: datetime.now(UTC).isoformat(timespec="seconds"))
    suite: str
    subject: AgentIdentity
    """The agent or the set of outputs that the run evaluates."""
    dataset: str
    dataset_hash: str
    dataset_notes: list[str]
    mode: Modes = "duplex"
    playing: PlaybackSettings
    """The settings with which the samples are played to the agent."""
    scoring: Scoring
    resources: dict[str, JsonValue] | None = None
    """The resource limits of the agent's container, or None if it has no container."""
    hardware: dict[str, JsonValue] = Field(default_factory=describe_hardware)

    def get_resume_key(self) -> dict[str, object]:
        """Return the settings that must be unchanged to resume the run.

        Each key is the name by which an error message refers to the setting.
        """
        scoring = self.scoring
        return {
            "suite": self.suite,
            "agent": (self.subject.kind, self.subject.digest, self.subject.protocol),
            "dataset": self.dataset_hash,
            "resources": self.resources,
            "timing": (self.playing.timing, self.playing.end_early, self.playing.clean_files),
            "seed": self.playing.seed,
            "stress": self.playing.stress,
            "rules": (scoring.rules, scoring.both_rules, scoring.anchors),
            "options": get_suite(self.suite).options(scoring.options),
            "judge": scoring.judge_name,
            "transcriber": scoring.transcriber and scoring.transcriber.model,
        }

    def with_container_limits(self, resources: Resources) -> RunManifest:
        """Return a copy that records `resources`.

        The GPU ids and the time limit are omitted, since they may change when the run is resumed.
        """
        limits = asdict(resources)
        del limits["time_limit_s"], limits["gpu_ids"]
        return self.model_copy(update={"resources": limits})

    def copy_for_agent(self, identity: AgentIdentity) -> RunManifest:
        """Return a new run of `identity` with the same settings, on this host and starting now."""
        regenerated_fields = ("id", "started", "hardware")
        return RunManifest(
            **{name: value for name, value in self if name not in regenerated_fields}
            | {"subject": identity}
        )

    def build_provenance(self) -> Provenance:
        scoring, is_turn_based = self.scoring, self.mode == "turns"
        return Provenance(
            version=version("duplex-arena"),
            started=self.started,
            agent=self.subject.name,
            image_digest=self.subject.digest if self.subject.kind == "image" else None,
            protocol=self.subject.protocol,
            mode=self.mode,
            dataset=self.dataset,
            dataset_hash=self.dataset_hash,
            rules=scoring.rules,
            anchors=scoring.anchors,
            judge="none" if is_turn_based and not scoring.judge else scoring.judge_name,
            transcriber=scoring.transcriber.model if scoring.transcriber else None,
            timing="turns" if is_turn_based else self.playing.timing,
            seed=self.playing.seed,
            stress=str(self.playing.stress) if self.playing.stress else None,
            options=scoring.options,
            resources=self.resources,
            hardware=self.hardware,
        )


def check_destination(run_directory: Path, *sources: Path) -> None:
    """Raise `InputError` if `run_directory` is inside one of `sources` or has unrelated files.

    `sources` are the input paths of the command. These checks do not read the dataset, so they
    report an error without delay.
    """
    for source in sources:
        if run_directory.resolve().is_relative_to(source.resolve()):
            raise InputError(
                f"{run_directory} is inside {source}, which is only read. Use another --out."
            )
    if run_directory.exists() and not run_directory.is_dir():
        raise InputError(f"{run_directory} is a file, but --out must name a directory.")
    conflicting_names = [name for name in RUN_FILE_NAMES if (run_directory / name).exists()]
    if conflicting_names and not (run_directory / "run.json").exists():
        raise InputError(
            f"{run_directory} holds {conflicting_names[0]}, which is not from a run. "
            "Use another --out."
        )


@contextmanager
def claim_run_directory(
    run_directory: Path,
    run: RunManifest,
    samples: Sequence[BaseSample],
    require_same_id: bool = False,
) -> Iterator[RunManifest]:
    """Lock `run_directory`, write the manifest, and yield the manifest that applies.

    If the directory has recordings, the stored run is resumed, and its settings must match those of
    `run`. With `require_same_id`, its id must match too.
    """
    run_directory.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(run_directory / ".lock").acquire(timeout=0)
    except Timeout as error:
        raise InputError(f"Another arena command is working in {run_directory}.") from error
    with lock:
        # A directory without recordings can be reused by any run, for example after an image
        # failed to start.
        if any(run_directory.glob("recordings/*.json")):
            stored_run = read_run(run_directory)
            new_key, stored_key = run.get_resume_key(), stored_run.get_resume_key()
            changed_names = [name for name in new_key if new_key[name] != stored_key[name]]
            if changed_names or (require_same_id and run.id != stored_run.id):
                differences = ", ".join(changed_names) or "recordings"
                raise InputError(
                    f"{run_directory} holds a different run (not the same {differences}). "
                    "Use another --out. To score its recordings in another way, use arena rescore."
                )
            # The new scoring settings are used because the judge's URL may have changed.
            run = stored_run.model_copy(update={"scoring": run.scoring})
        write_run(run_directory, run, samples)
        yield run


def write_run(run_directory: Path, run: RunManifest, samples: Sequence[BaseSample]) -> None:
    """Write `dataset.jsonl` and `run.json` to `run_directory`."""
    path = run_directory / "dataset.jsonl"
    with (
        write_atomically(path) as temporary_path,
        temporary_path.open("w", encoding="utf-8") as file,
    ):
        file.writelines(sample.model_dump_json() + "\n" for sample in samples)
    write_text_atomically(run_directory / "run.json", run.model_dump_json(indent=2) + "\n")


def read_run(run_directory: Path) -> RunManifest:
    with _translate_read_errors(run_directory):
        return RunManifest.model_validate_json((run_directory / "run.json").read_bytes())


def read_samples(run_directory: Path) -> Sequence[BaseSample]:
    with (
        _translate_read_errors(run_directory),
        (run_directory / "dataset.jsonl").open("rb") as file,
    ):
        return [STORED_SAMPLE_ADAPTER.validate_json(line) for line in file]


@contextmanager
def _translate_read_errors(run_directory: Path) -> Iterator[None]:
    """Convert errors from missing or invalid run files into an `InputError`."""
    try:
        yield
    except (FileNotFoundError, NotADirectoryError) as error:
        name = Path(error.filename).name
        raise InputError(f"{run_directory} is not a run directory: it has no {name}.") from error
    except ValidationError as error:
        raise InputError(
            f"The run in {run_directory} is damaged, or comes from a newer Duplex Arena."
        ) from error
