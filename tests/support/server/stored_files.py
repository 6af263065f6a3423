"""Helpers that create test servers with job output files, or with data from version 0.1.0."""

import shutil
import sqlite3
from contextlib import closing, contextmanager, nullcontext
from pathlib import Path

from alembic import command
from sqlalchemy import MetaData, create_engine, func, insert, select

from orchestrator.server.model.enums import JobKind
from orchestrator.server.model.settings import ServerSettings
from orchestrator.server.queue.leases import JobOutcome
from orchestrator.server.store import Store
from orchestrator.server.store.database import create_database_engine, create_migration_config
from orchestrator.server.store.tables import Submission
from orchestrator.worker.job_checksums import write_stored_manifest
from tests.support.buckets import create_temporary_storage
from tests.support.images.archives import SyntheticImage, create_docker_archive
from tests.support.paths import ROOT
from tests.support.server.harness import create_job_result
from tests.support.server.processes import create_temporary_database

RELEASED_FILES = ROOT / "tests/stored/backup-0004"
RELEASED_DUMP = ROOT / "tests/stored/database-0004.sql"
"""The database dump of a backup from version 0.1.0. `RELEASED_FILES` holds the backup's files.

The submission of team Red is scored. The submission of team Blue has an unfinished shard job.
"""
RELEASED_CHECK = "rounds/dev/checked-7181a2d6ab337978"
RELEASED_RUN = "runs/1/played-b255e3edb2e74fbf"
RELEASED_RESULT = "runs/1/scored-935ecc2a0b26681d"
"""`RELEASED_CHECK`, `RELEASED_RUN` and `RELEASED_RESULT` are job output directories.

They belong to a check, a shard and a score job, and are relative to `RELEASED_FILES`.
"""
RECORDING = "recordings/en-pause-0000-0129ce87e4.flac"

_JOB_OUTPUTS = {
    JobKind.CHECK: RELEASED_CHECK,
    JobKind.SHARD: RELEASED_RUN,
    JobKind.SCORE: RELEASED_RESULT,
}


def read_tree(directory):
    """Return the content of every file under `directory`, by its relative path."""
    paths = (path for path in directory.rglob("[!.]*") if path.is_file())
    return {path.relative_to(directory).as_posix(): path.read_bytes() for path in paths}


def flip_byte(content):
    """Return `content` with its middle byte changed."""
    index = len(content) // 2
    return content[:index] + bytes([content[index] ^ 1]) + content[index + 1 :]


def run_jobs(harness, score=50.0, excluded_kind=None):
    """Finish every waiting job with output files and their checksum manifest."""
    files = harness.store.files
    while job := harness.claim_job(*(kind for kind in JobKind if kind is not excluded_kind)):
        source = _JOB_OUTPUTS.get(job.kind)
        contents = read_tree(RELEASED_FILES / source) if source else {}
        for name, content in contents.items():
            files.write(f"{job.folder}/{name}", content)
        manifests = write_stored_manifest(files, job.folder, contents)
        harness.finish_job(
            job, JobOutcome("done", result=create_job_result(job, score), manifests=manifests)
        )


def open_round(harness, **spec):
    """Create a round from `spec`, and finish its dataset check job with output files."""
    harness.apply_round(samples_per_shard=4, **spec)
    run_jobs(harness)


def add_submission(harness, team, score):
    """Add a scored submission. Return its id, its upload and its result directory."""
    harness.advance_clock(seconds=1)
    content = create_docker_archive(SyntheticImage())
    upload = harness.begin_upload(team, content)
    harness.put_chunk(team, upload, 0, content)
    submission_id = harness.submit_upload(team, upload)["id"]
    run_jobs(harness, score)
    return submission_id, upload, get_result_directory(harness.store, submission_id)


def get_result_directory(store, submission_id):
    with store.begin_read() as tx:
        return tx.get_row(Submission, submission_id).result_folder


@contextmanager
def create_settings(data_directory, backend="sqlite"):
    """Yield the settings of a server with a new database and storage, without opening them."""
    with (
        create_temporary_database(backend) as url,
        create_temporary_storage() if backend == "bucket" else nullcontext() as storage,
    ):
        yield ServerSettings(data_directory, url, storage=storage, min_free_bytes=0)


@contextmanager
def open_store(settings):
    store = Store(settings)
    try:
        yield store
    finally:
        store.engine.dispose()


@contextmanager
def create_store(data_directory, backend="sqlite"):
    with create_settings(data_directory, backend) as settings, open_store(settings) as store:
        yield store


def create_released_backup(directory):
    """Write the backup from version 0.1.0 to `directory`, and return `directory`."""
    shutil.copytree(RELEASED_FILES, directory)
    load_released_dump(directory / "backup.db")
    return directory


def load_released_dump(path, *statements):
    """Load `RELEASED_DUMP` into the SQLite database at `path`, then run the SQL `statements`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with closing(sqlite3.connect(path)) as database:
        database.executescript("\n".join([RELEASED_DUMP.read_text(), *statements]))


def load_released_database(settings, *statements):
    """Load `RELEASED_DUMP` into the database of `settings`, at schema revision 0004.

    The SQL `statements` modify the data of the dump.
    """
    if not settings.database_url:
        return load_released_dump(settings.data_directory / "arena.db", *statements)
    dump_path = Path(f"{settings.data_directory}.dump")
    load_released_dump(dump_path, *statements)
    source, target = (
        create_engine(f"sqlite:///{dump_path}"),
        create_database_engine(settings.database_url),
    )
    with source.connect() as reader, target.begin() as writer:
        command.upgrade(create_migration_config(writer), "0004")
        metadata = MetaData()
        metadata.reflect(reader)
        for table in metadata.sorted_tables:
            rows = [dict(row) for row in reader.execute(select(table)).mappings()]
            if rows and table.name != "alembic_version":
                for column in table.columns:
                    column.type.none_as_null = True
                writer.execute(insert(table), rows)
                if (key := table.autoincrement_column) is not None:
                    sequence = func.pg_get_serial_sequence(table.name, key.name)
                    writer.execute(select(func.setval(sequence, func.max(key))))
    source.dispose()
    target.dispose()
    return None


def create_released_server(settings, *statements):
    """Create the data directory and the database of a server of version 0.1.0."""
    shutil.copytree(RELEASED_FILES, settings.data_directory)
    load_released_database(settings, *statements)
