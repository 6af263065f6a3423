"""A round's validated dataset, and the sessions that one shard still has to record."""

import threading
import weakref
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import ClassVar

from pydantic import JsonValue

from orchestrator.runs.run_directory import AgentIdentity, read_run, read_samples
from orchestrator.sandboxes.interface import Resources
from orchestrator.server.model.specs import RoundSpec
from orchestrator.server.store.datasets import DatasetProvider
from orchestrator.server.store.files import FileStorage
from scoring.dataset import Dataset
from scoring.pipeline.session_plan import plan_sessions
from scoring.samples import SessionSpec


@dataclass(frozen=True)
class DatasetLocation:
    """The storage locations of a round's dataset and of its check job's output."""

    files: FileStorage
    check_directory: str
    """The check job's output, which is a run directory without an agent."""
    datasets: DatasetProvider
    spec: RoundSpec
    version: str | None
    """The dataset's fingerprint at the time of the check job."""


@dataclass(frozen=True)
class ShardPlan:
    """The sessions of a shard that have no recording yet."""

    batches: list[list[SessionSpec]]
    recorded_count: int
    """The number of samples that earlier attempts recorded."""


class ValidatedDataset:
    """A dataset that passed its check job. All methods block."""

    _instances: ClassVar[weakref.WeakValueDictionary[object, ValidatedDataset]]
    _instances, _instances_lock = weakref.WeakValueDictionary(), threading.Lock()

    def __init__(self, location: DatasetLocation) -> None:
        self._location, self._files = location, location.files
        with self._files.open_directory(location.check_directory, "run.json") as directory:
            self.run = read_run(directory)

    @classmethod
    def open(cls, location: DatasetLocation) -> ValidatedDataset:
        """Return the instance for `location`, which all running shards of a round share."""
        key = location.files.data_directory, location.check_directory
        with cls._instances_lock:
            return cls._instances.get(key) or cls._instances.setdefault(key, cls(location))

    @cached_property
    def dataset(self) -> Dataset:
        """The dataset's files. The first access downloads them if necessary."""
        location, stack = self._location, ExitStack()
        weakref.finalize(self, stack.close)
        return Dataset(
            stack.enter_context(location.datasets.open_local_copy(location.spec, location.version))
        )

    @cached_property
    def _all_batches(self) -> list[list[SessionSpec]]:
        with self._files.open_directory(
            self._location.check_directory, "dataset.jsonl"
        ) as directory:
            return plan_sessions(read_samples(directory), self.run.playing)

    def plan_shard(self, run_directory: str, shard_index: int, shard_count: int) -> ShardPlan:
        """Return the sessions of shard `shard_index` that have no recording in `run_directory`."""
        sample_ids = self._get_sample_ids(shard_index, shard_count)
        stored_names = self._files.list_sizes(f"{run_directory}/recordings")
        batches = [
            [
                session
                for session in batch
                if session.sample.id in sample_ids
                and _get_recording_path(session, ".json").name not in stored_names
            ]
            for batch in self._all_batches
        ]
        pending_count = sum(not session.is_clean for batch in batches for session in batch)
        return ShardPlan(batches, len(sample_ids) - pending_count)

    def list_output_names(self, shard_index: int, shard_count: int) -> set[str]:
        """Return the names of the files, other than logs, that are final when the shard ends."""
        sample_ids = self._get_sample_ids(shard_index, shard_count)
        recordings = (
            _get_recording_path(session, suffix).as_posix()
            for batch in self._all_batches
            for session in batch
            if session.sample.id in sample_ids
            for suffix in (".json", ".flac")
        )
        return {"run.json", "dataset.jsonl", *recordings}

    def create_run(
        self,
        run_directory: str,
        agent: AgentIdentity,
        limits: Resources,
        hardware: dict[str, JsonValue],
    ) -> None:
        """Write the manifest and sample list to `run_directory`, unless another shard has."""
        files, key = self._files, f"{run_directory}/run.json"
        if files.get_size(key) is None:
            with files.open_local_file(
                f"{self._location.check_directory}/dataset.jsonl"
            ) as samples:
                files.write(f"{run_directory}/dataset.jsonl", samples)
            run = self.run.copy_for_agent(agent).with_container_limits(limits)
            run = run.model_copy(update={"hardware": hardware})
            files.create(key, f"{run.model_dump_json(indent=2)}\n".encode())

    def _get_sample_ids(self, shard_index: int, shard_count: int) -> set[str]:
        sample_ids = [
            session.sample.id
            for batch in self._all_batches
            for session in batch
            if not session.is_clean
        ]
        return set(sample_ids[shard_index::shard_count])


def _get_recording_path(session: SessionSpec, suffix: str) -> Path:
    return session.get_stored_recording(Path()).get_sibling_path(suffix)
