"""The files that identify a directory as a backup, and the format of `backup.json`."""

from pathlib import Path
from typing import Literal

from pydantic import AwareDatetime, BaseModel, ValidationError

from duplex_sim.atomic_write import write_text_atomically
from duplex_sim.errors import InputError

DATABASE_NAME = "backup.db"
"""The file name of a backup's database.

It differs from arena.db, so that a data directory and a backup cannot be confused.
"""
UNFINISHED_DATABASE_NAME = "unfinished.db"
"""The database file that an interrupted backup of version 0.1.0 leaves in its directory."""
METADATA_NAME = "backup.json"


class BackupMetadata(BaseModel, frozen=True):
    """The content of `backup.json`. A backup made by version 0.1.0 has none."""

    format: Literal[1] = 1
    event_id: int
    """The id of the server's latest audit event when the latest backup attempt began."""
    event_time: AwareDatetime
    """The time of the audit event `event_id`."""
    snapshot_time: AwareDatetime
    """The time of the latest complete backup, or of the first attempt if none is complete.

    Files that had stopped changing by then have the same content in the backup as on the server.
    """
    database_sha256: tuple[str, ...]
    """The valid checksums of `backup.db`. There are two while it is being replaced."""
    is_complete: bool
    """Whether the latest backup attempt has finished replacing `backup.db`."""

    def write_to(self, directory: Path) -> None:
        write_text_atomically(directory / METADATA_NAME, f"{self.model_dump_json(indent=2)}\n")


def is_backup(directory: Path) -> bool:
    names = (DATABASE_NAME, UNFINISHED_DATABASE_NAME, METADATA_NAME)
    return any((directory / name).is_file() for name in names)


def reject_backup(data_directory: Path) -> None:
    """Raise InputError if the `--data` option names a backup."""
    if is_backup(data_directory):
        raise InputError(
            f"--data {data_directory} is a backup, not a data directory. Give the server's --data, "
            f"or restore the backup with: arena admin restore {data_directory} --data NEW_DIRECTORY"
        )


def read_metadata(directory: Path) -> BackupMetadata | None:
    path = directory / METADATA_NAME
    try:
        return BackupMetadata.model_validate_json(path.read_bytes())
    except FileNotFoundError:
        return None
    except ValidationError as error:
        raise InputError(
            f"{path} is damaged or comes from a newer Duplex Arena. Upgrade, or delete that file "
            f"to use the backup without verifying the checksum of {DATABASE_NAME}."
        ) from error
