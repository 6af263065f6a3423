"""The server's persistent state: a database, and files in a data directory or an S3 bucket."""

import logging
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

from filelock import FileLock
from pydantic_core import to_jsonable_python
from sqlalchemy import Engine
from sqlalchemy.exc import OperationalError
from sqlalchemy.orm import Session

from duplex_sim.errors import PlatformError
from orchestrator.server.model.enums import UserRole
from orchestrator.server.model.errors import NotFoundError
from orchestrator.server.model.settings import ServerSettings
from orchestrator.server.store import listening_tables  # noqa: F401
from orchestrator.server.store.archives import ArchiveStorage
from orchestrator.server.store.bucket import Bucket
from orchestrator.server.store.database import (
    convert_database_errors,
    create_database_engine,
    upgrade_schema,
)
from orchestrator.server.store.datasets import DatasetProvider
from orchestrator.server.store.files import TOP_LEVEL_DIRECTORIES, FileStorage
from orchestrator.server.store.pairing import SQLITE_NAME, Pairing, PairingLostError, Storage
from orchestrator.server.store.tables import AuditEvent, Table

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Caller:
    """The identity on whose behalf a transaction runs. The default is an anonymous caller."""

    user_id: int | None = None
    name: str = "anonymous"
    role: UserRole | None = None
    team_id: int | None = None
    team: str | None = None
    credential_id: int | None = None

    @property
    def is_organiser(self) -> bool:
        return self.role is UserRole.ORGANISER


ANONYMOUS_CALLER = Caller()
SYSTEM_CALLER = Caller(name="system", role=UserRole.ORGANISER)


@dataclass(frozen=True)
class Transaction:
    """A database transaction, with its caller and the time at which it began."""

    store: Store
    db: Session
    caller: Caller
    now: datetime

    def get_row[TableT: Table](self, table: type[TableT], key: object) -> TableT:
        """Return the row of `table` with the primary key `key`, or raise NotFoundError."""
        if row := self.db.get(table, key):
            return row
        raise NotFoundError(f"There is no {table.__name__.lower()} {key}.")

    def add_row[TableT: Table](self, row: TableT) -> TableT:
        """Insert `row` and flush the session, so that the row has its generated id."""
        self.db.add(row)
        self.db.flush()
        return row

    def record_audit_event(self, action: str, subject: str, **details: object) -> None:
        """Record in the audit log that the caller performed `action` on `subject`."""
        caller = self.caller
        actor = f"{caller.name} (user {caller.user_id})" if caller.user_id else caller.name
        self.db.add(
            AuditEvent(
                at=self.now,
                actor=actor,
                action=action,
                subject=subject,
                details=to_jsonable_python(details),
            )
        )


class Store:
    """Provides database transactions and access to the stored files, archives and datasets."""

    def __init__(
        self,
        settings: ServerSettings,
        clock: Callable[[], datetime] = lambda: datetime.now(UTC),
        force_pairing: bool = False,
    ) -> None:
        """Open, migrate and pair the database and the storage, creating them if they are new.

        Raise InputError before anything is written if they do not belong together, unless
        `force_pairing` is set.
        """
        self.settings = settings
        self.clock = clock
        self.storage = Storage.from_settings(settings)
        self.engine = create_database_engine(
            settings.database_url or self.data_directory / SQLITE_NAME
        )
        self._writer = self.engine.execution_options(writes=True)
        try:
            with convert_database_errors():
                if not force_pairing:
                    self.pairing.check()
                self._create_and_migrate()
                self.storage_id = (
                    self.pairing.force() if force_pairing else self.pairing.establish()
                )
                self._record_pending_checkpoint()
        except BaseException:
            self.engine.dispose()
            raise
        self._sqlite_inode = self._get_sqlite_inode()

    @property
    def data_directory(self) -> Path:
        return self.storage.data_directory

    @property
    def bucket(self) -> Bucket | None:
        return self.storage.bucket

    @property
    def files(self) -> FileStorage:
        return self.storage.files

    @property
    def archives(self) -> ArchiveStorage:
        return self.storage.archives

    @property
    def pairing(self) -> Pairing:
        return Pairing(self.engine, self.storage)

    @property
    def datasets(self) -> DatasetProvider:
        return DatasetProvider(self.data_directory, self.settings.cache_bytes)

    def begin_read(self, caller: Caller = SYSTEM_CALLER) -> AbstractContextManager[Transaction]:
        """Return a read-only transaction, which sees a single snapshot of the database."""
        return self._transaction(self.engine, caller)

    def begin_write(self, caller: Caller = SYSTEM_CALLER) -> AbstractContextManager[Transaction]:
        """Return an atomic transaction that holds the global write lock.

        Keep slow work outside it, because every other writer waits for the lock.
        """
        return self._transaction(self._writer, caller)

    def verify_pairing(self) -> None:
        """Raise PairingLostError if the database or the storage has been replaced.

        Call it before deleting or overwriting stored files, and outside the write lock.
        """
        self._verify_sqlite_file()
        self.pairing.verify(self.storage_id)

    def record_checkpoint(self) -> None:
        """Verify the pairing, and make any older copy of the database or the storage detectable."""
        self.verify_pairing()
        self.pairing.record_checkpoint()

    def _record_pending_checkpoint(self) -> None:
        """Record a checkpoint. A failure is only logged, so that a full disk can still be pruned.

        The pairing is already verified, and a failed write leaves the earlier checkpoints valid.
        """
        try:
            self.pairing.record_checkpoint()
        except (PlatformError, OSError, OperationalError) as error:
            log.warning("The storage checkpoint will be recorded later: %s", error)

    def _create_and_migrate(self) -> None:
        # The directory is private because it holds hidden test audio and the teams' images.
        self.data_directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        for directory_name in TOP_LEVEL_DIRECTORIES:
            (self.data_directory / directory_name).mkdir(mode=0o700, exist_ok=True)
        # SQLite fails at once, without waiting, if two processes enable WAL mode concurrently.
        with FileLock(self.data_directory / "migration.lock"):
            if (
                self.settings.database_url is None
                and not (self.data_directory / SQLITE_NAME).exists()
            ):
                # The data directory may already have existed with public permissions.
                (self.data_directory / SQLITE_NAME).touch(0o600)
            upgrade_schema(self.engine)

    def _get_sqlite_inode(self) -> int | None:
        path = self.pairing.sqlite_path
        return path.stat().st_ino if path and path.exists() else None

    def _verify_sqlite_file(self) -> None:
        """Detect a replaced SQLite file, which open connections would continue to write to."""
        if self._get_sqlite_inode() != self._sqlite_inode:
            raise PairingLostError(
                f"{self.pairing.sqlite_path} was replaced or removed while this process was using "
                f"it with {self.storage}. Restore the original file, and restart the process."
            )

    @contextmanager
    def _transaction(self, engine: Engine, caller: Caller) -> Iterator[Transaction]:
        is_writer = engine is self._writer
        if is_writer:
            self._verify_sqlite_file()
        with Session(engine, expire_on_commit=False) as db, db.begin():
            # Acquire the write lock before reading the clock. Otherwise a lease could already
            # have expired when it is granted.
            connection = db.connection()
            if is_writer:
                self.pairing.verify_database(connection, self.storage_id)
            yield Transaction(self, db, caller, self.clock())
