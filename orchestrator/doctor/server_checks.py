"""Checks of the storage, registry, database and judges. They create no server state."""

import shutil
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from alembic.migration import MigrationContext
from alembic.script import ScriptDirectory
from sqlalchemy import Connection, select, text
from sqlalchemy.exc import DatabaseError

from duplex_sim.errors import InputError, PlatformError
from orchestrator.doctor.results import DoctorResult
from orchestrator.images.registry_mirror import RegistryMirror
from orchestrator.server.model.settings import GB, ServerSettings
from orchestrator.server.model.specs import RoundSpec
from orchestrator.server.store.bucket import Bucket
from orchestrator.server.store.bucket_files import BucketFileStorage
from orchestrator.server.store.database import create_database_engine, create_migration_config
from orchestrator.server.store.files import LocalFileStorage
from orchestrator.server.store.pairing import inspect_pairing
from orchestrator.server.store.tables import Round
from scoring.endpoint import RetryPolicy
from scoring.judge import Judge, JudgeSettings

MAX_CLOCK_SKEW_S = 2.0
"""The maximum difference between the database's clock and this machine's clock.

Lease expiry times are compared across machines, and the shortest lease lasts 3 s.
"""

FAIL_FAST_RETRY_POLICY = RetryPolicy(
    max_attempts=2, max_rate_limited_attempts=2, max_timed_out_attempts=1
)


def check_storage(settings: ServerSettings) -> DoctorResult:
    """Check that the bucket or data directory is writable, and that a local disk has space."""
    if settings.storage:
        bucket = Bucket.from_address(settings.storage)
        BucketFileStorage(settings.data_directory, bucket).check_capabilities()
        return DoctorResult.create_ok(f"An object was written to {bucket}, read back and removed.")
    data_directory = settings.data_directory.resolve()
    existing_directory = next(
        directory for directory in (data_directory, *data_directory.parents) if directory.exists()
    )
    try:
        with tempfile.TemporaryDirectory(
            prefix=".doctor-", dir=existing_directory
        ) as temporary_directory:
            LocalFileStorage(Path(temporary_directory)).check_capabilities()
    except (PlatformError, OSError) as error:
        return DoctorResult.create_failed(
            f"Files cannot be stored in {existing_directory}: {error}",
            "Set --data to a directory that this user may write to, on a file system with hard "
            "links.",
        )
    free_bytes, min_free_bytes = shutil.disk_usage(existing_directory).free, settings.min_free_bytes
    summary = f"{data_directory} can be written to, and has {free_bytes / GB:,.1f} GB free."
    if free_bytes < min_free_bytes:
        return DoctorResult.create_failed(
            f"{summary} Uploads and jobs stop below {min_free_bytes / GB:g} GB.",
            "Free some space, or set --data to a directory on a larger disk.",
        )
    if data_directory == existing_directory and data_directory.stat().st_mode & 0o007:
        return DoctorResult.create_warning(
            f"{summary} Every user of this machine can access it.",
            f"Run: chmod o-rwx {data_directory}",
        )
    return DoctorResult.create_ok(summary)


def check_registry(settings: ServerSettings) -> DoctorResult:
    """Check that the image registry accepts a test image."""
    registry = RegistryMirror.from_address(settings.registry)
    registry.push_test_image()
    return DoctorResult.create_ok(f"{registry.prefix} accepts pushed images.")


def check_database(settings: ServerSettings) -> DoctorResult:
    """Check the database's pairing, schema revision and clock, without migrating it.

    The pairing check verifies that the database and the file storage belong to the same server.
    """
    try:
        with inspect_pairing(settings) as pairing:
            pairing.check()
    except InputError as error:
        return DoctorResult.create_failed(str(error), "Check --data, --database and --storage.")
    if _is_database_missing(settings):
        return DoctorResult.create_skipped(
            f"{settings.data_directory} has no database yet. arena serve creates one."
        )
    with _open_connection(settings) as connection:
        stored_revision = MigrationContext.configure(connection).get_current_revision()
        scripts = ScriptDirectory.from_config(create_migration_config(connection))
        version = ".".join(map(str, connection.dialect.server_version_info or ()))
        is_sqlite = connection.dialect.name == "sqlite"
        skew_s = 0.0 if is_sqlite else _measure_clock_skew_s(connection)
    summary = f"{'SQLite' if is_sqlite else 'PostgreSQL'} {version} is reachable"
    if stored_revision and stored_revision not in [
        script.revision for script in scripts.walk_revisions()
    ]:
        return DoctorResult.create_failed(
            f"{summary}, but its tables are from a newer Duplex Arena.",
            "Upgrade this installation.",
        )
    if skew_s > MAX_CLOCK_SKEW_S:
        return DoctorResult.create_failed(
            f"{summary}, but its clock is {skew_s:,.0f} s from this machine's, so jobs may be "
            "taken "
            "from live workers.",
            "Synchronise every machine's clock, with NTP.",
        )
    if stored_revision and stored_revision != scripts.get_current_head():
        return DoctorResult.create_warning(
            f"{summary}. Its tables are from an older release.",
            "Back it up, and stop the older release's processes. The next start upgrades it.",
        )
    return DoctorResult.create_ok(
        f"{summary}, and {'its tables are up to date' if stored_revision else 'is empty'}."
    )


def check_judges(settings: ServerSettings, judge_override: JudgeSettings | None) -> DoctorResult:
    """Send a test request to `judge_override`, or to every round's judge if it is None."""
    judges = [judge_override] if judge_override else _list_round_judges(settings)
    if not judges:
        return DoctorResult.create_skipped(
            "No round has a judge. To test a judge, specify --judge-url and its model."
        )
    summaries = []
    for judge in judges:
        with tempfile.TemporaryDirectory() as cache_directory:
            started_at = time.monotonic()
            Judge(judge, Path(cache_directory), FAIL_FAST_RETRY_POLICY).check()
        summaries.append(f"{judge.model} answered in {time.monotonic() - started_at:.1f} s.")
    return DoctorResult.create_ok(" ".join(summaries))


def _list_round_judges(settings: ServerSettings) -> Sequence[JudgeSettings]:
    judges = (spec.judge for spec in read_round_specs(settings) if spec.judge)
    return list({(judge.url, judge.model): judge for judge in judges}.values())


def read_round_specs(settings: ServerSettings) -> Sequence[RoundSpec]:
    """Return the specs of all stored rounds, or an empty list if there is no schema yet."""
    if _is_database_missing(settings):
        return []
    with _open_connection(settings) as connection:
        if MigrationContext.configure(connection).get_current_revision() is None:
            return []
        return list(map(RoundSpec.model_validate, connection.scalars(select(Round.stored_spec))))


def _is_database_missing(settings: ServerSettings) -> bool:
    return not settings.database_url and not (settings.data_directory / "arena.db").exists()


@contextmanager
def _open_connection(settings: ServerSettings) -> Iterator[Connection]:
    engine = create_database_engine(
        settings.database_url or f"sqlite:///{settings.data_directory / 'arena.db'}"
    )
    try:
        with engine.connect() as connection:
            yield connection
    except DatabaseError as error:
        cause = " ".join(str(error.orig).split())
        raise PlatformError(f"The database cannot be used: {cause}") from error
    finally:
        engine.dispose()


def _measure_clock_skew_s(connection: Connection) -> float:
    """Return a lower bound on the database's clock skew, allowing for the query's duration."""
    sent_at = time.time()
    database_time = float(connection.scalar(text("SELECT extract(epoch FROM clock_timestamp())")))
    return max(0.0, sent_at - database_time, database_time - time.time())
