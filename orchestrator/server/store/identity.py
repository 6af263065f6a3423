"""The identity marker and the checkpoints, which a storage keeps to identify its database.

The marker pairs the storage with one database. A checkpoint names an audit event, and the database
records the latest checkpoint, so that an older copy of either one can be detected.
"""

from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Literal, Self

from pydantic import BaseModel, ValidationError
from sqlalchemy import Connection, Engine, select

from orchestrator.server.store.files import FileStorage
from orchestrator.server.store.tables import AuditEvent

MARKER_KEY = "identity/marker.json"
CHECKPOINT_DIRECTORY = "identity/checkpoints"
RETAINED_CHECKPOINTS = 16
"""The number of checkpoint files to keep.

It is more than one, because another process may be about to look up an earlier checkpoint.
"""

_TIME_FORMAT = "%Y%m%dT%H%M%S%fZ"


class Marker(BaseModel, frozen=True):
    """The content of `MARKER_KEY`."""

    format: Literal[1] = 1
    database_id: str
    storage_id: str
    database: str
    """The description of the database when it was paired, for error messages."""

    def encode(self) -> bytes:
        return f"{self.model_dump_json(indent=2)}\n".encode()


class InvalidMarkerError(Exception):
    """The marker or a checkpoint is damaged, or has a newer format. The message is its key."""


@dataclass(frozen=True, order=True)
class Checkpoint:
    """The id and the time of an audit event.

    The id alone is not unique, because a database that was rolled back reuses ids.
    """

    event_id: int
    event_time: datetime

    @classmethod
    def parse(cls, name: str) -> Self:
        """Return the checkpoint with this `name`. Raise ValueError if the name is malformed."""
        event_id, _, event_time = name.partition("-")
        return cls(int(event_id), datetime.strptime(event_time, _TIME_FORMAT).replace(tzinfo=UTC))

    @property
    def name(self) -> str:
        """A file name that sorts in the order of the events."""
        return f"{self.event_id:012}-{self.event_time:{_TIME_FORMAT}}"

    def exists_in(self, connection: Connection) -> bool:
        query = select(AuditEvent.id).filter_by(id=self.event_id, at=self.event_time)
        return connection.scalar(query) is not None


def get_latest_event(connection: Connection) -> Checkpoint | None:
    query = select(AuditEvent.id, AuditEvent.at).order_by(AuditEvent.id.desc()).limit(1)
    row = connection.execute(query).first()
    return Checkpoint(*row) if row else None


def read_marker(files: FileStorage) -> Marker | None:
    try:
        return Marker.model_validate_json(files.read(MARKER_KEY))
    except FileNotFoundError, NotADirectoryError:
        return None
    except ValidationError as error:
        raise InvalidMarkerError(MARKER_KEY) from error


def read_latest_checkpoint(files: FileStorage) -> Checkpoint | None:
    name = max(files.list_sizes(CHECKPOINT_DIRECTORY), default=None)
    try:
        return Checkpoint.parse(name) if name else None
    except ValueError as error:
        raise InvalidMarkerError(f"{CHECKPOINT_DIRECTORY}/{name}") from error


def has_checkpoint(files: FileStorage, name: str) -> bool:
    return files.get_size(f"{CHECKPOINT_DIRECTORY}/{name}") is not None


def write_checkpoint(files: FileStorage, checkpoint: Checkpoint) -> None:
    """Add a file for `checkpoint`. No file is overwritten, so concurrent writers need no lock."""
    files.create(f"{CHECKPOINT_DIRECTORY}/{checkpoint.name}", b"")


def delete_checkpoints(files: FileStorage, retained_count: int = RETAINED_CHECKPOINTS) -> None:
    """Delete all but the latest `retained_count` checkpoints."""
    names = sorted(files.list_sizes(CHECKPOINT_DIRECTORY), reverse=True)
    files.delete(*(f"{CHECKPOINT_DIRECTORY}/{name}" for name in names[retained_count:]))


def describe_database(engine: Engine) -> str:
    """Return the database's address without its credentials."""
    url = engine.url
    if engine.dialect.name == "sqlite":
        return f"the SQLite database {url.database}"
    host = url.host or url.query.get("host", "localhost")
    return f"the PostgreSQL database {host}{f':{url.port}' if url.port else ''}/{url.database}"
