"""Storage for recordings, logs, reports and caches, in the data directory or in an S3 bucket.

A key is a path relative to the storage root, such as runs/7/played-3f/run.json. Both backends use
the same keys.
"""

import errno
import os
import posixpath
import re
import secrets
import shutil
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from itertools import count
from pathlib import Path

from duplex_sim.atomic_write import write_atomically
from duplex_sim.errors import PlatformError
from orchestrator.server.store.bucket import is_valid_key

TOP_LEVEL_DIRECTORIES = ("uploads", "rounds", "runs")
"""The top-level directories of the storage."""
PROBE_PREFIX = "rounds/probe-"
"""The key prefix of the temporary file that `FileStorage.check_capabilities` writes."""
_JOB_DIRECTORY_PATTERN = re.compile(r"(runs/\d+/(played|scored)|rounds/[^/]+/checked)-[^/]+")


@dataclass(frozen=True)
class FileStorage(ABC):
    """The interface to the stored files. Instances are picklable and never use the database.

    A missing file raises FileNotFoundError, and an S3 failure raises PlatformError.
    """

    data_directory: Path

    @abstractmethod
    def walk(self, directory: str) -> Iterator[tuple[str, int]]:
        """Yield the relative name and the size of every file under `directory`."""

    @abstractmethod
    def list_directories(self, directory: str) -> list[str]:
        """Return the names of the directories directly inside `directory`."""

    @abstractmethod
    def get_size(self, key: str) -> int | None:
        """Return the size of the file `key` in bytes, or None if it does not exist."""

    @abstractmethod
    def read(self, key: str, start: int = 0) -> bytes:
        """Return the content of the file `key` from the byte offset `start`."""

    @abstractmethod
    def write(self, key: str, content: bytes | Path) -> None:
        """Atomically write the file `key`, from bytes or from a local file."""

    @abstractmethod
    def create(self, key: str, content: bytes) -> bool:
        """Write the file `key` unless it exists. Exactly one concurrent writer gets True."""

    @abstractmethod
    def delete(self, *keys: str) -> None: ...

    @abstractmethod
    def open_local_file(self, key: str) -> AbstractContextManager[Path]:
        """Return a context manager that provides a read-only local path for the file `key`."""

    @abstractmethod
    def open_directory(self, directory: str, *patterns: str) -> AbstractContextManager[Path]:
        """Return a context manager that provides a read-only local path for `directory`.

        If `patterns` such as recordings/*.json are given, files that match none may be absent.
        """

    @abstractmethod
    def open_working_directory(
        self, directory: str, *patterns: str
    ) -> AbstractContextManager[Path]:
        """Return a context manager like `open_directory`, whose local directory is writable.

        Changes are stored periodically and when the block exits, even after an exception.
        """

    @abstractmethod
    def get_free_bytes(self) -> int | None:
        """Return the free space in bytes, or None if it is unknown."""

    def list_sizes(self, directory: str) -> dict[str, int]:
        """Return the size of every file under `directory`, by relative name."""
        return dict(self.walk(directory))

    def walk_job_files(self) -> Iterator[tuple[str, int]]:
        """Yield the key and the size of every file that is not an upload."""
        for top_directory in ("rounds", "runs"):
            yield from (
                (f"{top_directory}/{name}", size) for name, size in self.walk(top_directory)
            )

    def delete_directory(self, directory: str) -> None:
        self.delete(*(f"{directory}/{name}" for name in self.list_sizes(directory)))

    def add_log(self, directory: str, content: bytes, number: int = 1) -> str:
        """Store an agent log in `directory`, and return its key.

        The log gets the first unused log number that is at least `number`. That number may already
        be in use, because the shards of a run share one directory.
        """
        existing_logs = self.list_sizes(f"{directory}/logs")
        names = (
            name
            for log_number in count(number)
            if (name := f"agent-{log_number}.log") not in existing_logs
        )
        keys = (f"{directory}/logs/{name}" for name in names)
        return next(key for key in keys if self.create(key, content))

    def compute_usage(self) -> dict[str, int]:
        """Return the bytes used by each top-level directory. This can take minutes."""
        return {
            top_directory: sum(size for _, size in self.walk(top_directory))
            for top_directory in TOP_LEVEL_DIRECTORIES
        }

    def check_capabilities(self) -> None:
        """Raise PlatformError unless exclusive creation, reading and deletion all work."""
        key = f"{PROBE_PREFIX}{secrets.token_hex(8)}"
        try:
            results = self.create(key, b"first"), self.create(key, b"second"), self.read(key)
            self.delete(key)
        except OSError as error:
            raise PlatformError(f"The storage cannot be written to ({error}).") from error
        if results != (True, False, b"first"):
            raise PlatformError(
                "The storage ignores If-None-Match, so one log could replace another. Upgrade it."
            )


@dataclass(frozen=True)
class LocalFileStorage(FileStorage):
    """Stores the server's files in the local data directory."""

    def walk(self, directory: str) -> Iterator[tuple[str, int]]:
        return (
            (name, file_stat.st_size)
            for name, file_stat in walk_local_files(self._get_path(directory))
        )

    def list_directories(self, directory: str) -> list[str]:
        return [path.name for path in self._get_path(directory).glob("[!.]*/")]

    def get_size(self, key: str) -> int | None:
        return path.stat().st_size if (path := self._get_path(key)).is_file() else None

    def read(self, key: str, start: int = 0) -> bytes:
        with self._get_path(key).open("rb") as file:
            file.seek(start)
            return file.read()

    def write(self, key: str, content: bytes | Path) -> None:
        with write_atomically(self._get_path(key)) as temporary_path:
            if isinstance(content, Path):
                shutil.copyfile(content, temporary_path)
            else:
                temporary_path.write_bytes(content)

    def create(self, key: str, content: bytes) -> bool:
        temporary_key = posixpath.join(posixpath.dirname(key), f".{secrets.token_hex(8)}.partial")
        self.write(temporary_key, content)
        try:
            os.link(self._get_path(temporary_key), self._get_path(key))
        except FileExistsError:
            return False
        finally:
            self.delete(temporary_key)
        # The database may refer to the file next, so its name must survive a power failure.
        descriptor = os.open(self._get_path(key).parent, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
        return True

    def delete(self, *keys: str) -> None:
        for key in keys:
            self._get_path(key).unlink(missing_ok=True)

    def delete_directory(self, directory: str) -> None:
        shutil.rmtree(self._get_path(directory))

    @contextmanager
    def open_local_file(self, key: str) -> Iterator[Path]:
        if self.get_size(key) is None:
            raise FileNotFoundError(key)
        yield self._get_path(key)

    def open_directory(self, directory: str, *patterns: str) -> AbstractContextManager[Path]:
        return nullcontext(self._get_path(directory))

    def open_working_directory(
        self, directory: str, *patterns: str
    ) -> AbstractContextManager[Path]:
        self._get_path(directory).mkdir(parents=True, exist_ok=True)
        return self.open_directory(directory)

    def get_free_bytes(self) -> int:
        return shutil.disk_usage(self.data_directory).free

    def compute_usage(self) -> dict[str, int]:
        """Return the bytes used by each top-level directory, counting hard-linked files once.

        The recordings of a scored run are hard links.
        """
        return {
            top_directory: sum(
                file_stat.st_size // max(1, file_stat.st_nlink)
                for _, file_stat in walk_local_files(self.data_directory / top_directory)
            )
            for top_directory in TOP_LEVEL_DIRECTORIES
        }

    def _get_path(self, key: str) -> Path:
        return self.data_directory / validate_key(key)


def parse_job_directory(key: str) -> str | None:
    """Return the job directory (`Job.folder`) that contains `key`, or None if there is none."""
    match = _JOB_DIRECTORY_PATTERN.match(key)
    return match[0] if match else None


def is_disk_full_error(error: BaseException | None) -> bool:
    """Return whether `error` or one of its causes reports a full disk or an exceeded quota."""
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
        return True
    return error is not None and is_disk_full_error(error.__cause__)


def validate_key(key: str) -> str:
    """Return `key`, or raise ValueError if it is not a normalized path inside the storage."""
    if not is_valid_key(key):
        raise ValueError(f"{key!r} is not a path inside the storage.")
    return key


def walk_local_files(directory: Path) -> Iterator[tuple[str, os.stat_result]]:
    """Yield the relative name and the stat result of every file under `directory`.

    Names that start with a dot are skipped, because they are locks or partially written files.
    """
    for parent, _, names in os.walk(directory):
        relative_parent = Path(parent).relative_to(directory)
        for name in names:
            if not name.startswith("."):
                with suppress(FileNotFoundError):
                    yield (relative_parent / name).as_posix(), Path(parent, name).stat()
