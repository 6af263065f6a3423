"""The S3 implementation of `FileStorage`, which syncs temporary local directories with a bucket."""

import logging
import os
import re
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path

from duplex_sim.errors import PlatformError
from orchestrator.server.store.bucket import Bucket
from orchestrator.server.store.files import FileStorage, validate_key, walk_local_files
from orchestrator.server.store.scratch import create_scratch_directory

log = logging.getLogger(__name__)

MAX_CONCURRENT_TRANSFERS = 8
UPLOAD_INTERVAL_S = 5.0
"""The interval between uploads, which bounds the work that is lost when a job is killed."""

_AGENT_LOG_PATTERN = re.compile(r"logs/agent-(\d+)\.log")


@dataclass(frozen=True)
class BucketFileStorage(FileStorage):
    """Stores the server's files as objects in `bucket`."""

    bucket: Bucket

    def walk(self, directory: str) -> Iterator[tuple[str, int]]:
        return (
            (name, metadata.size) for name, metadata in self.bucket.walk(validate_key(directory))
        )

    def list_directories(self, directory: str) -> list[str]:
        return self.bucket.list_directories(validate_key(directory))

    def get_size(self, key: str) -> int | None:
        try:
            return self.bucket.get_metadata(validate_key(key)).size
        except FileNotFoundError:
            return None

    def read(self, key: str, start: int = 0) -> bytes:
        return self.bucket.read(validate_key(key), start)

    def write(self, key: str, content: bytes | Path) -> None:
        self.bucket.write(validate_key(key), content)

    def create(self, key: str, content: bytes) -> bool:
        return self.bucket.create(validate_key(key), content)

    def delete(self, *keys: str) -> None:
        self.bucket.delete([validate_key(key) for key in keys])

    def get_free_bytes(self) -> None:
        return None

    @contextmanager
    def open_local_file(self, key: str) -> Iterator[Path]:
        with create_scratch_directory(self.data_directory) as local_directory:
            path = local_directory / Path(key).name
            self.bucket.download(validate_key(key), path)
            yield path

    @contextmanager
    def open_directory(self, directory: str, *patterns: str) -> Iterator[Path]:
        names = [
            name
            for name, _ in self.walk(directory)
            if not patterns or any(fnmatchcase(name, pattern) for pattern in patterns)
        ]
        with create_scratch_directory(self.data_directory) as local_directory:
            transfer_concurrently(
                lambda name: self.bucket.download(f"{directory}/{name}", local_directory / name),
                names,
            )
            yield local_directory

    @contextmanager
    def open_working_directory(self, directory: str, *patterns: str) -> Iterator[Path]:
        with self.open_directory(directory, *patterns) as local_directory:
            uploader = _DirectoryUploader(self, directory, local_directory)
            stop_event = threading.Event()
            upload_thread = threading.Thread(
                target=uploader.upload_periodically, args=(stop_event,), daemon=True
            )
            upload_thread.start()
            try:
                yield local_directory
            finally:
                stop_event.set()
                upload_thread.join()
                uploader.upload_changes()
                uploader.upload_logs()


class _DirectoryUploader:
    """Uploads the new and modified files of a local directory to a storage directory."""

    def __init__(self, files: FileStorage, directory: str, local_directory: Path) -> None:
        self._files, self._directory, self._local_directory = files, directory, local_directory
        self._uploaded_versions = {
            name: _get_file_version(file_stat)
            for name, file_stat in walk_local_files(local_directory)
        }

    def upload_periodically(self, stop_event: threading.Event) -> None:
        while not stop_event.wait(UPLOAD_INTERVAL_S):
            try:
                self.upload_changes()
            except (PlatformError, OSError) as error:
                log.warning("Uploading %s failed and will be retried: %s", self._directory, error)

    def upload_changes(self) -> None:
        """Upload every changed file except the agent logs."""
        for batch in split_into_copy_batches(self._iterate_changed_files):
            transfer_concurrently(
                self._upload_file,
                (file for file in batch if not _AGENT_LOG_PATTERN.fullmatch(file[0])),
            )

    def upload_logs(self) -> None:
        """Upload the agent logs under unused names, because another shard may use the same names.

        Call this only after the agent has stopped, because a log file grows while the agent runs.
        """
        for name, _ in self._iterate_changed_files():
            if match := _AGENT_LOG_PATTERN.fullmatch(name):
                self._files.add_log(
                    self._directory, (self._local_directory / name).read_bytes(), int(match[1])
                )

    def _iterate_changed_files(self) -> Iterator[tuple[str, tuple[int, ...]]]:
        versions = (
            (name, _get_file_version(file_stat))
            for name, file_stat in walk_local_files(self._local_directory)
        )
        return (
            (name, version)
            for name, version in versions
            if self._uploaded_versions.get(name) != version
        )

    def _upload_file(self, file: tuple[str, tuple[int, ...]]) -> None:
        name, version = file
        self._files.write(f"{self._directory}/{name}", self._local_directory / name)
        self._uploaded_versions[name] = version


def split_into_copy_batches[T](
    list_files: Callable[[], Iterable[tuple[str, T]]],
) -> list[list[tuple[str, T]]]:
    """Split the files from `list_files` into two batches to copy in order, with JSON files last.

    A JSON file marks its audio as complete, so the JSON files are listed first and copied last.
    """
    json_files = [file for file in list_files() if file[0].endswith(".json")]
    return [[file for file in list_files() if not file[0].endswith(".json")], json_files]


def transfer_concurrently[T](transfer_item: Callable[[T], object], items: Iterable[T]) -> None:
    """Call `transfer_item` on `items` in a thread pool. The first failure cancels the rest."""
    pool = ThreadPoolExecutor(MAX_CONCURRENT_TRANSFERS)
    try:
        for _ in pool.map(transfer_item, items):
            pass
    finally:
        pool.shutdown(cancel_futures=True)


def _get_file_version(file_stat: os.stat_result) -> tuple[int, ...]:
    """Return a value that changes whenever the file is modified or replaced."""
    return file_stat.st_ino, file_stat.st_size, file_stat.st_mtime_ns
