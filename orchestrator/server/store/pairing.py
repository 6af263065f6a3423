"""Pairs one database with one storage, and detects any other combination.

Pairing has three steps: the database gets its id, the storage gets a marker with that id and an id
of its own, and the database records the storage's id. Each startup completes the remaining steps,
so a startup can be interrupted or can run concurrently with another.
"""

import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from sqlalchemy import Connection, Engine, column, insert, inspect, or_, select, table, update

from duplex_sim.errors import InputError, PlatformError
from orchestrator.server.model.settings import ServerSettings
from orchestrator.server.store import identity, inventory
from orchestrator.server.store.archives import (
    ArchiveStorage,
    BucketArchiveStorage,
    LocalArchiveStorage,
)
from orchestrator.server.store.backup_metadata import reject_backup
from orchestrator.server.store.bucket import Bucket
from orchestrator.server.store.bucket_files import BucketFileStorage
from orchestrator.server.store.database import convert_database_errors, create_database_engine
from orchestrator.server.store.files import FileStorage, LocalFileStorage
from orchestrator.server.store.identity import MARKER_KEY, InvalidMarkerError, Marker
from orchestrator.server.store.tables import Round, StorageIdentity, Team

SQLITE_NAME = "arena.db"
BUCKET_MARK_KEY = "database-mark"
"""The object in which version 0.1.0 stored the database's id."""

_OVERRIDE = "If they do belong together, run `arena admin pair` with the same options."
"""The advice that ends an error message if the user can force the pairing."""


class PairingLostError(PlatformError):
    """The database or the storage was replaced while the server was running."""


@dataclass(frozen=True)
class Storage:
    """A data directory or a bucket."""

    data_directory: Path
    bucket: Bucket | None = None

    @classmethod
    def from_settings(cls, settings: ServerSettings) -> Self:
        if settings.storage and not settings.database_url:
            raise InputError("--storage needs PostgreSQL as well. Pass --database.")
        data_directory = settings.data_directory.resolve()
        reject_backup(data_directory)
        return cls(
            data_directory, Bucket.from_address(settings.storage) if settings.storage else None
        )

    def __str__(self) -> str:
        return (
            f"the storage {self.bucket}"
            if self.bucket
            else f"the data directory {self.data_directory}"
        )

    @property
    def files(self) -> FileStorage:
        return (
            BucketFileStorage(self.data_directory, self.bucket)
            if self.bucket
            else LocalFileStorage(self.data_directory)
        )

    @property
    def archives(self) -> ArchiveStorage:
        return (
            BucketArchiveStorage(self.bucket)
            if self.bucket
            else LocalArchiveStorage(self.data_directory / "uploads")
        )


@dataclass(frozen=True)
class DatabaseState:
    """The `StorageIdentity` row of a database of any revision, or defaults if it has no row."""

    has_schema: bool = False
    is_empty: bool = True
    """True if the database has no rounds and no teams, and so refers to no files."""
    database_id: str | None = None
    is_bucket: bool = False
    storage_id: str | None = None
    location: str | None = None
    checkpoint: str | None = None


@dataclass(frozen=True)
class Pairing:
    """Creates and verifies the pairing of the database `engine` with `storage`."""

    engine: Engine
    storage: Storage

    def check(self) -> None:
        """Raise InputError unless the database and the storage are paired or can be paired.

        Nothing is written.
        """
        self._get_compatible_state()

    def establish(self) -> str:
        """Pair the migrated database with the storage if necessary, and return the storage id."""
        files = self.storage.files
        while True:
            state = self._get_compatible_state()
            marker = identity.read_marker(files)
            if marker and marker.storage_id == state.storage_id:
                return marker.storage_id
            if state.database_id is None:
                self._create_database_id()
            elif marker is None:
                if self.storage.bucket:
                    files.check_capabilities()
                files.create(MARKER_KEY, self._create_marker(state.database_id).encode())
            elif marker.database_id == state.database_id:
                is_unchanged = StorageIdentity.storage_id.is_not_distinct_from(state.storage_id)
                with self._writer.begin() as connection:
                    statement = update(StorageIdentity).where(is_unchanged)
                    if connection.execute(statement.values(self._get_values(marker))).rowcount:
                        return marker.storage_id

    def force(self) -> str:
        """Pair the database and the storage without any check, and return the new storage id.

        The new id invalidates every other copy of the database or the storage.
        """
        marker = self._create_marker(self._create_database_id())
        self.storage.files.write(MARKER_KEY, marker.encode())
        identity.delete_checkpoints(self.storage.files, retained_count=0)
        with self._writer.begin() as connection:
            connection.execute(update(StorageIdentity).values(self._get_values(marker)))
        return marker.storage_id

    def verify(self, storage_id: str) -> None:
        """Raise PairingLostError unless the pairing is still valid and has the id `storage_id`."""
        try:
            state = self._get_compatible_state(must_be_paired=True)
        except InputError as error:
            raise PairingLostError(str(error)) from error
        self._require_same_id(state.storage_id, storage_id)

    def verify_database(self, connection: Connection, storage_id: str) -> None:
        """Verify the database alone, with one query that is cheap enough for every write."""
        stored_id = connection.exec_driver_sql("SELECT storage_id FROM storage_identity").scalar()
        self._require_same_id(stored_id, storage_id)

    def record_checkpoint(self) -> None:
        """Record the latest audit event in the storage, and then in the database.

        The caller must verify the pairing first.
        """
        with self.engine.connect() as connection:
            # A server without rounds gets no checkpoint, since a restore may replace its audit log.
            if connection.scalar(select(Round.id).limit(1)) is None:
                return
            latest_event = identity.get_latest_event(connection)
            if latest_event is None or latest_event.name == connection.scalar(
                select(StorageIdentity.checkpoint)
            ):
                return
        identity.write_checkpoint(self.storage.files, latest_event)
        checkpoint_column = StorageIdentity.checkpoint
        is_older = or_(checkpoint_column.is_(None), checkpoint_column < latest_event.name)
        with self._writer.begin() as connection:
            connection.execute(
                update(StorageIdentity).where(is_older).values(checkpoint=latest_event.name)
            )
        identity.delete_checkpoints(self.storage.files)

    def compare_contents(self) -> inventory.Inventory:
        stored_keys = inventory.list_stored_keys(self.storage.files, self.storage.archives)
        if not self.read_state().has_schema:
            return inventory.Inventory(set(), set(), stored_keys)
        with self.engine.connect() as connection:
            return inventory.compare_keys(stored_keys, connection)

    @property
    def database(self) -> str:
        """A description of the database for error messages, without its credentials."""
        return identity.describe_database(self.engine)

    @property
    def _writer(self) -> Engine:
        return self.engine.execution_options(writes=True)

    @property
    def sqlite_path(self) -> Path | None:
        is_sqlite = self.engine.dialect.name == "sqlite"
        return Path(self.engine.url.database or "") if is_sqlite else None

    def _require_same_id(self, stored_id: str | None, expected_id: str) -> None:
        if stored_id != expected_id:
            raise PairingLostError(
                f"This process started with {self.storage}, but {self.database} has since been "
                "replaced or paired again. Check --database, and restart the process."
            )

    def _create_database_id(self) -> str:
        """Return the database's id, after creating it if there is none."""
        with self._writer.begin() as connection:
            if database_id := connection.scalar(select(StorageIdentity.database_id)):
                return database_id
            database_id, is_bucket = secrets.token_hex(16), self.storage.bucket is not None
            connection.execute(
                insert(StorageIdentity).values(database_id=database_id, is_bucket=is_bucket)
            )
        return database_id

    def _create_marker(self, database_id: str) -> Marker:
        return Marker(
            database_id=database_id, storage_id=secrets.token_hex(16), database=self.database
        )

    def _get_values(self, marker: Marker) -> dict[str, object]:
        """Return the `StorageIdentity` column values that pair the database with `marker`."""
        return {
            "storage_id": marker.storage_id,
            "is_bucket": self.storage.bucket is not None,
            "location": str(self.storage),
            "checkpoint": None,
        }

    def read_state(self) -> DatabaseState:
        # Connecting would create the SQLite file, or race with the process that is creating it.
        if (path := self.sqlite_path) and not (path.is_file() and path.stat().st_size):
            return DatabaseState()
        with self.engine.connect() as connection:
            if inspect(connection).has_table(StorageIdentity.__tablename__):
                return _read_migrated_state(connection)
        # The write lock excludes a concurrent migration, which would drop `bucket_marks`.
        with self._writer.connect() as connection:
            inspector = inspect(connection)
            if not inspector.has_table(Round.__tablename__):
                return DatabaseState()
            if inspector.has_table(StorageIdentity.__tablename__):
                return _read_migrated_state(connection)
            marks = select(table("bucket_marks", column("mark")))
            mark = connection.scalar(marks) if inspector.has_table("bucket_marks") else None
            return DatabaseState(True, _is_empty(connection), mark, is_bucket=mark is not None)

    def _get_compatible_state(self, must_be_paired: bool = False) -> DatabaseState:
        """Return the database's state, or raise InputError if it does not match the storage."""
        state = self.read_state()
        while reason := self._find_mismatch(state, must_be_paired):
            # Another process may have paired them between the two reads.
            if (latest_state := self.read_state()) == state:
                raise InputError(f"Cannot use {self.storage} with {self.database}. {reason}")
            state = latest_state
        return state

    def _find_mismatch(self, state: DatabaseState, must_be_paired: bool) -> str | None:
        """Return a message with the cause and the fix if `state` does not match the storage."""
        if state.is_bucket and not self.storage.bucket:
            location = state.location or "a bucket"
            return f"The database's files are in {location}. Give its --storage."
        if self.storage.bucket and not (state.is_bucket or state.is_empty):
            return (
                f"The database's files are in {state.location or 'a data directory'}. To move them "
                "to a bucket, use arena admin backup, then arena admin restore into an empty "
                "database."
            )
        try:
            marker = identity.read_marker(self.storage.files)
            if marker and marker.database_id != state.database_id:
                return self._explain_other_database(state, marker)
            if marker and marker.storage_id == state.storage_id:
                return self._find_older_database() or self._find_older_storage(state)
            if marker and (reason := self._find_older_database()):
                return reason
        except InvalidMarkerError as error:
            return f"The file {error} is damaged or comes from a newer Duplex Arena. {_OVERRIDE}"
        if must_be_paired or (state.storage_id and not state.is_empty):
            return self._explain_other_storage(state)
        return self._find_missing_evidence(state)

    def _find_older_database(self) -> str | None:
        """Return an error message if the database lacks the storage's latest checkpoint event."""
        if latest := identity.read_latest_checkpoint(self.storage.files):
            with self.engine.connect() as connection:
                if not latest.exists_in(connection):
                    return (
                        "The database is an older copy: it does not have audit event "
                        f"{latest.event_id} of {latest.event_time:%Y-%m-%d %H:%M:%S} UTC, which "
                        "the storage recorded. Use the current database. To continue with this "
                        "copy, run `arena admin pair` with the same options."
                    )
        return None

    def _find_older_storage(self, state: DatabaseState) -> str | None:
        """Return an error message if the storage lacks the checkpoint recorded in `state`."""
        if state.checkpoint and not identity.has_checkpoint(self.storage.files, state.checkpoint):
            return (
                f"The storage is an older copy: it does not have checkpoint {state.checkpoint}, "
                f"which the database recorded. Use the current copy of {state.location}. To "
                "continue with this copy, run `arena admin pair` with the same options."
            )
        return None

    def _find_missing_evidence(self, state: DatabaseState) -> str | None:
        """Return why an empty or unpaired database cannot use the storage, or None if it can."""
        files = self.storage.files
        if self.storage.bucket and files.get_size(BUCKET_MARK_KEY) is not None:
            has_same_database_id = (
                files.read(BUCKET_MARK_KEY).decode(errors="replace") == state.database_id
            )
            return None if has_same_database_id else self._explain_other_storage(state)
        stored_key = inventory.find_stored_file(files)
        if state.is_empty:
            return stored_key and (
                f"The storage contains {stored_key}, but {self._describe_emptiness(state)}. "
                f"{self._suggest_database()}"
            )
        if self.storage.bucket:
            return self._explain_other_storage(state)
        contents = self.compare_contents()
        if contents.matching and contents.unknown_directories:
            return (
                f"The database does not know {min(contents.unknown_directories)}, so it may be an "
                f"older copy. Use the current database. {_OVERRIDE}"
            )
        is_inside_storage = self.sqlite_path == self.storage.data_directory / SQLITE_NAME
        if contents.matching or (not stored_key and (is_inside_storage or not contents.missing)):
            return None
        if stored_key:
            return (
                f"The storage contains {stored_key}, and the database refers to none of its "
                f"files. {self._suggest_database()} {_OVERRIDE}"
            )
        return self._explain_other_storage(state)

    def _explain_other_database(self, state: DatabaseState, marker: Marker) -> str:
        cause = self._describe_emptiness(state) if state.is_empty else "this is another database"
        return (
            f"The storage was paired with {marker.database} (id {marker.database_id}), but "
            f"{cause}. {self._suggest_database()}{'' if state.is_empty else f' {_OVERRIDE}'}"
        )

    def _explain_other_storage(self, state: DatabaseState) -> str:
        location_clause = f", which were in {state.location}" if state.location else ""
        fix = (
            "Give the --storage that the database was used with, or an empty prefix for a new one."
            if self.storage.bucket
            else "Mount its volume, or give the --data that the database was used with."
        )
        return (
            f"The storage does not hold this database's files{location_clause}. {fix} {_OVERRIDE}"
        )

    def _describe_emptiness(self, state: DatabaseState) -> str:
        if (path := self.sqlite_path) and not state.has_schema:
            return f"{path.name} is missing or empty"
        return "this database has no rounds"

    def _suggest_database(self) -> str:
        if self.sqlite_path:
            return (
                "If the server uses PostgreSQL, give its --database. If the database is lost, "
                "restore a backup into an empty directory. For a new server, give an empty --data."
            )
        option = "--storage" if self.storage.bucket else "--data"
        return f"Give the --database of that server, or for a new server an empty {option}."


def _read_migrated_state(connection: Connection) -> DatabaseState:
    row = connection.execute(select(StorageIdentity)).mappings().first()
    return DatabaseState(True, _is_empty(connection), **dict(row or {}))


def _is_empty(connection: Connection) -> bool:
    return all(connection.scalar(select(table.id).limit(1)) is None for table in (Round, Team))


@contextmanager
def inspect_pairing(settings: ServerSettings) -> Iterator[Pairing]:
    """Yield the pairing that `settings` name, without creating or migrating anything."""
    storage = Storage.from_settings(settings)
    engine = create_database_engine(settings.database_url or storage.data_directory / SQLITE_NAME)
    try:
        with convert_database_errors():
            yield Pairing(engine, storage)
    finally:
        engine.dispose()
