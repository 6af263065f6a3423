"""Compares the job directories and archives in a storage with those in a database.

Their names are random, so a name that occurs in both shows that the storage belongs to the
database. The queries use only columns that every database revision has.
"""

from dataclasses import dataclass

from sqlalchemy import Connection, select

from orchestrator.server.model.enums import JobKind, JobState
from orchestrator.server.store.archives import ArchiveStorage
from orchestrator.server.store.files import (
    PROBE_PREFIX,
    TOP_LEVEL_DIRECTORIES,
    FileStorage,
    parse_job_directory,
)
from orchestrator.server.store.tables import Job, Upload

_KINDS_WITH_OUTPUT = (JobKind.CHECK, JobKind.SHARD, JobKind.SCORE)


@dataclass(frozen=True)
class Inventory:
    """The keys of job directories and archives, grouped by where they occur."""

    matching: set[str]
    """The keys that are in both the storage and the database."""
    missing: set[str]
    """The keys that the database records as written, but that are not in the storage."""
    unknown: set[str]
    """The keys that are in the storage, but not in the database."""

    @property
    def unknown_directories(self) -> set[str]:
        """The job directories in `unknown`.

        Job rows are never deleted, so these come from another database or a newer copy of this one.
        """
        return set(filter(parse_job_directory, self.unknown))


def list_stored_keys(files: FileStorage, archives: ArchiveStorage) -> set[str]:
    directories = (
        f"{top_directory}/{round_or_run_id}/{name}"
        for top_directory in ("rounds", "runs")
        for round_or_run_id in files.list_directories(top_directory)
        for name in files.list_directories(f"{top_directory}/{round_or_run_id}")
    )
    return {*directories, *(f"uploads/{upload_id}" for upload_id in archives.list_upload_ids())}


def compare_keys(stored_keys: set[str], connection: Connection) -> Inventory:
    """Compare `stored_keys` with the job directories and archives that the database records.

    The caller must list `stored_keys` before the transaction begins, so that the transaction sees
    the row of each new file.
    """
    known_keys: set[str] = set()
    written_keys: set[str] = set()
    for directory, kind, state in connection.execute(select(Job.folder, Job.kind, Job.state)):
        if directory is None:
            continue
        known_keys.add(directory)
        if state is JobState.DONE and kind in _KINDS_WITH_OUTPUT:
            written_keys.add(directory)
    for upload_id, is_sealed in connection.execute(select(Upload.id, Upload.sealed)):
        known_keys.add(f"uploads/{upload_id}")
        if is_sealed:
            written_keys.add(f"uploads/{upload_id}")
    return Inventory(stored_keys & known_keys, written_keys - stored_keys, stored_keys - known_keys)


def find_stored_file(files: FileStorage) -> str | None:
    """Return the key of any archive or job output, or None if the storage has none."""
    keys = (
        f"{top_directory}/{name}"
        for top_directory in TOP_LEVEL_DIRECTORIES
        for name, _ in files.walk(top_directory)
    )
    return next((key for key in keys if not key.startswith(PROBE_PREFIX)), None)
