"""Backup and restore of a server.

A backup is a directory with a SQLite file. It can be restored into any type of database and
storage.
"""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path

from filelock import FileLock, Timeout
from sqlalchemy import Connection, delete, func, insert, select
from sqlalchemy.orm import Session

from duplex_sim.errors import InputError, PlatformError
from orchestrator.server.store import Store, checksums, deletions, verified_copy
from orchestrator.server.store.backup_metadata import (
    DATABASE_NAME,
    METADATA_NAME,
    UNFINISHED_DATABASE_NAME,
    BackupMetadata,
    is_backup,
    read_metadata,
)
from orchestrator.server.store.database import create_database_engine, upgrade_schema
from orchestrator.server.store.files import LocalFileStorage, parse_job_directory
from orchestrator.server.store.identity import Checkpoint, get_latest_event
from orchestrator.server.store.job_directories import iterate_job_directories
from orchestrator.server.store.pairing import Storage
from orchestrator.server.store.scratch import create_scratch_directory
from orchestrator.server.store.tables import (
    Challenge,
    Chunk,
    Deletion,
    LoadedImage,
    Manifest,
    StorageIdentity,
    Table,
    Team,
    Upload,
    Worker,
)
from orchestrator.server.store.verified_copy import DirectoryBackup, Problem

ROWS_PER_BATCH = 500

_NOT_COPIED = (StorageIdentity.__table__, Worker.__table__, LoadedImage.__table__)
"""The tables that backups and restores skip.

A restored server has its own identity, and must not evict the original server's images.
"""


@dataclass
class BackupReport:
    problems: list[Problem] = field(default_factory=list)
    """The files that are missing or damaged on the server."""
    repaired_keys: list[str] = field(default_factory=list)
    """The damaged copies in the backup that were replaced by intact originals."""


def back_up(store: Store, directory: Path) -> BackupReport:
    """Create or update the backup in `directory`, and verify every file.

    The server can keep running during the backup.
    """
    other_names = {path.name for path in directory.glob("[!.]*")} - {"lost+found"}
    if directory.is_file() or (other_names and not is_backup(directory)):
        raise InputError(f"{directory} is neither empty nor a backup. Give another directory.")
    directory.mkdir(parents=True, exist_ok=True)
    directory.chmod(0o700)
    try:
        lock = FileLock(directory / ".lock").acquire(timeout=0)
    except Timeout as error:
        raise InputError(f"Another backup is running in {directory}. Wait for it.") from error
    with lock, create_scratch_directory(store.data_directory) as scratch_directory:
        return _update_backup(store, directory, scratch_directory / DATABASE_NAME)


def restore(store: Store, directory: Path) -> list[Problem]:
    """Restore the intact files and the database into an empty server, and return the problems.

    The database is written last, so an interrupted restore can be repeated.
    """
    database_path = directory / DATABASE_NAME
    if not database_path.is_file():
        raise InputError(f"{directory} contains no finished backup: it has no {DATABASE_NAME}.")
    _require_empty_server(store)
    store.verify_pairing()
    backup, metadata = Storage(directory), read_metadata(directory)
    if metadata and not _is_database_intact(directory, metadata):
        raise PlatformError(
            f"{database_path} does not match its checksum in {METADATA_NAME}, so nothing was "
            "restored. Repeat the backup if the server still exists, or use another backup."
        )
    for key, _ in store.files.walk_job_files():
        is_manifest = checksums.is_manifest(key.removeprefix(f"{parse_job_directory(key)}/"))
        if not is_manifest and backup.files.get_size(key) is None:
            raise InputError(
                f"{key} in {store.storage} is not from this backup. Use an empty storage."
            )
    with _open_copy(store, database_path) as snapshot:
        # If a later backup was interrupted, it may have replaced the files that the provisional
        # manifests list. Those manifests are then ignored.
        is_complete = metadata is None or metadata.is_complete
        problems = _restore_directories(store, snapshot, directory, is_complete)
        for upload, chunks in _iterate_uploads(snapshot):
            problems += verified_copy.restore_archive(
                upload, chunks, backup.archives, store.archives
            )
        snapshot.flush()
        store.verify_pairing()
        with store.begin_write() as tx:
            _require_empty_server(store)
            _copy_tables(snapshot.connection(), tx.db.connection())
            tx.record_audit_event("server.restore", "server")
    store.record_checkpoint()
    return sorted(problems)


def _update_backup(store: Store, directory: Path, snapshot_path: Path) -> BackupReport:
    store.verify_pairing()
    previous_metadata = read_metadata(directory) or _reconstruct_metadata(store, directory)
    with store.begin_read() as tx:
        if previous_metadata and not Checkpoint(
            previous_metadata.event_id, previous_metadata.event_time
        ).exists_in(tx.db.connection()):
            raise InputError(
                f"{directory} is a backup of another server, or of a later state of this one. "
                "Use an empty directory."
            )
    with store.begin_write() as tx:
        tx.record_audit_event("server.backup", "server")
    report = BackupReport()
    if previous_metadata and not _is_database_intact(directory, previous_metadata):
        report.repaired_keys.append(DATABASE_NAME)
    with _open_database(snapshot_path) as snapshot:
        # The database is read before the files, so that every row has its files.
        with store.begin_read() as tx:
            _copy_tables(tx.db.connection(), snapshot.connection())
        # Uploads that are not yet submitted (`sealed` is false) are excluded. They can still
        # change, and their teams can upload them again.
        snapshot.execute(delete(Upload).filter_by(sealed=False))
        event = get_latest_event(snapshot.connection())
        assert event
        metadata = BackupMetadata(
            event_id=event.event_id,
            event_time=event.event_time,
            snapshot_time=previous_metadata.snapshot_time
            if previous_metadata
            else event.event_time,
            database_sha256=previous_metadata.database_sha256 if previous_metadata else (),
            is_complete=False,
        )
        metadata.write_to(directory)
        _back_up_directories(store, snapshot, directory, metadata, event.event_time, report)
        _back_up_archives(store, snapshot, directory, report)
        archives = Storage(directory).archives
        deleted_ids = deletions.filter_deleted_uploads(snapshot, archives.list_upload_ids())
        snapshot.commit()
    store.verify_pairing()
    _replace_database(directory, snapshot_path, metadata)
    for upload_id in deleted_ids:
        archives.remove_archive(upload_id)
    return BackupReport(sorted(report.problems), sorted(report.repaired_keys))


def _back_up_directories(
    store: Store,
    snapshot: Session,
    root: Path,
    metadata: BackupMetadata,
    snapshot_time: datetime,
    report: BackupReport,
) -> None:
    for directory in iterate_job_directories(snapshot):
        key = directory.key
        result = DirectoryBackup(
            directory,
            store.files,
            root,
            previous_snapshot_time=metadata.snapshot_time,
            preserves_replaced_files=not metadata.database_sha256,
        ).run()
        report.repaired_keys += result.repaired_keys
        if result.problems and not directory.complete_kind and _copy_deletion(store, snapshot, key):
            continue
        report.problems += result.problems
        if not result.new_checksums:
            continue
        sha256 = checksums.write_manifest(LocalFileStorage(root), key, result.new_checksums)
        # Without a manifest on the server, the next backup reports the same problems again.
        is_final = directory.is_final(snapshot_time) and not result.problems
        snapshot.merge(Manifest(directory=key, sha256=sha256, is_provisional=not is_final))
        if is_final:
            store.verify_pairing()
            checksums.write_manifest(store.files, key, result.new_checksums)
            with store.begin_write() as tx:
                checksums.record_manifests(tx.db, {key: sha256})


def _back_up_archives(store: Store, snapshot: Session, root: Path, report: BackupReport) -> None:
    (root / "uploads").mkdir(exist_ok=True)
    deleted_ids = []
    for upload, chunks in _iterate_uploads(snapshot):
        result = verified_copy.back_up_archive(upload, chunks, store.storage, Storage(root))
        report.repaired_keys += result.repaired_keys
        key = deletions.get_archive_key(upload.id)
        if result.problems and _copy_deletion(store, snapshot, key):
            deleted_ids.append(upload.id)
        else:
            report.problems += result.problems
    for upload_id in deleted_ids:
        snapshot.execute(delete(Upload).filter_by(id=upload_id))


def _copy_deletion(store: Store, snapshot: Session, key: str) -> bool:
    """If the server has a deletion record for `key`, add it to `snapshot` and return True."""
    with store.begin_read() as tx:
        deletion = tx.db.get(Deletion, key)
    if deletion:
        snapshot.add(Deletion(key=key, deleted_at=deletion.deleted_at))
    return deletion is not None


def _replace_database(directory: Path, snapshot_path: Path, metadata: BackupMetadata) -> None:
    """Replace `backup.db` with `snapshot_path`.

    After each step, `backup.json` lists the checksum of the current `backup.db`.
    """
    sha256, path = checksums.compute_checksum(snapshot_path).sha256, directory / DATABASE_NAME
    previous_checksums = metadata.database_sha256
    if not previous_checksums and path.is_file():
        previous_checksums = (checksums.compute_checksum(path).sha256,)
    metadata.model_copy(update={"database_sha256": (sha256, *previous_checksums)}).write_to(
        directory
    )
    LocalFileStorage(directory).write(DATABASE_NAME, snapshot_path)
    final_fields = {"database_sha256": (sha256,), "snapshot_time": metadata.event_time}
    metadata.model_copy(update=final_fields | {"is_complete": True}).write_to(directory)
    (directory / UNFINISHED_DATABASE_NAME).unlink(missing_ok=True)


def _is_database_intact(directory: Path, metadata: BackupMetadata) -> bool:
    path, valid_checksums = directory / DATABASE_NAME, metadata.database_sha256
    if not valid_checksums or not path.is_file():
        return not (valid_checksums and metadata.is_complete)
    return checksums.compute_checksum(path).sha256 in valid_checksums


def _reconstruct_metadata(store: Store, directory: Path) -> BackupMetadata | None:
    """Return the metadata of a backup that has no `backup.json`, or None if there is no backup."""
    events: list[Checkpoint] = []
    for path in (directory / DATABASE_NAME, directory / UNFINISHED_DATABASE_NAME):
        if path.is_file():
            with _open_copy(store, path) as snapshot:
                events += filter(None, [get_latest_event(snapshot.connection())])
    if not events:
        return None
    return BackupMetadata(
        event_id=events[-1].event_id,
        event_time=events[-1].event_time,
        snapshot_time=events[0].event_time,
        database_sha256=(),
        is_complete=False,
    )


def _restore_directories(
    store: Store, snapshot: Session, root: Path, uses_provisional_manifests: bool
) -> list[Problem]:
    problems, event = [], get_latest_event(snapshot.connection())
    assert event
    for directory in iterate_job_directories(snapshot):
        manifests = directory.manifests
        if uses_provisional_manifests:
            manifests = [*directory.provisional_manifests, *manifests]
        result = verified_copy.restore_directory(directory, manifests, root, store.files)
        problems += result.problems
        is_final = directory.is_final(event.event_time) and not result.problems
        if is_final and result.new_checksums and not directory.manifests:
            sha256 = checksums.write_manifest(store.files, directory.key, result.new_checksums)
            checksums.record_manifests(snapshot, {directory.key: sha256})
    snapshot.execute(delete(Manifest).filter_by(is_provisional=True))
    return problems


def _iterate_uploads(snapshot: Session) -> Iterator[tuple[Upload, list[Chunk]]]:
    for upload in snapshot.scalars(select(Upload).execution_options(yield_per=ROWS_PER_BATCH)):
        query = select(Chunk).filter_by(upload_id=upload.id).order_by(Chunk.number)
        yield upload, list(snapshot.scalars(query))


def _require_empty_server(store: Store) -> None:
    with store.begin_read() as tx:
        if any(tx.db.scalar(select(table).limit(1)) for table in (Challenge, Team)):
            raise InputError("This server has rounds or teams. Restore into an empty one.")
        if worker := tx.db.scalar(select(Worker.name).where(Worker.alive_until > tx.now).limit(1)):
            raise InputError(f"The worker {worker} is running. Stop it until the restore is done.")


@contextmanager
def _open_database(path: Path) -> Iterator[Session]:
    """Open and migrate the SQLite database at `path`, and yield a session."""
    engine = create_database_engine(path)
    try:
        upgrade_schema(engine)
        with Session(engine) as session:
            yield session
    finally:
        engine.dispose()


@contextmanager
def _open_copy(store: Store, path: Path) -> Iterator[Session]:
    """Open a migrated copy of a backup's database, so that the backup itself does not change."""
    with (
        create_scratch_directory(store.data_directory) as scratch_directory,
        _open_database(shutil.copyfile(path, scratch_directory / DATABASE_NAME)) as snapshot,
    ):
        # Every backup adds an audit event. SQLite treats an emptied file as a new database.
        if get_latest_event(snapshot.connection()) is None:
            raise PlatformError(f"{path} is damaged: it has no audit events. Use another backup.")
        yield snapshot


def _copy_tables(source: Connection, target: Connection) -> None:
    """Replace the rows of `target` with those of `source`, except in the `_NOT_COPIED` tables."""
    tables = [table for table in Table.metadata.sorted_tables if table not in _NOT_COPIED]
    for table in reversed(tables):
        target.execute(delete(table))
    for table in tables:
        all_rows_query = select(table).order_by(*table.primary_key)
        rows = source.execute(all_rows_query.execution_options(yield_per=ROWS_PER_BATCH))
        for batch in rows.mappings().partitions():
            target.execute(insert(table), [dict(row) for row in batch])
        if target.dialect.name == "postgresql" and (key := table.autoincrement_column) is not None:
            sequence_name = func.pg_get_serial_sequence(table.name, key.name)
            target.execute(select(func.setval(sequence_name, func.max(key))))
