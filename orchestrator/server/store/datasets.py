"""Access to a round's dataset, either on local disk or in S3 through a size-limited LRU cache."""

import fcntl
import hashlib
import os
import posixpath
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from duplex_sim.errors import InputError, PlatformError
from orchestrator.server.model.settings import GB
from orchestrator.server.model.specs import RoundSpec
from orchestrator.server.store.bucket import Bucket, ObjectMetadata, is_valid_key
from orchestrator.server.store.bucket_files import transfer_concurrently
from orchestrator.server.store.files import walk_local_files
from orchestrator.server.store.scratch import (
    create_scratch_directory,
    lock_directory,
    remove_if_unused,
)
from scoring.dataset import MAX_FILES, Dataset
from scoring.dataset.parquet import parse_clip_name

_ENTRY_PATTERN = "[0-9a-f]" * 64
"""The glob pattern of a cache entry's name, which is a SHA-256. Other files are not evicted."""
_CONTENT_DIRECTORY = "whole"
"""The directory inside a cache entry that holds the files. It exists only after a full download."""


@dataclass(frozen=True)
class DatasetProvider:
    """Provides the files of datasets, and caches those that are in S3. Instances are picklable.

    The `version` parameter of its methods is the round's dataset fingerprint, which locates a
    cached copy without a request to the bucket.
    """

    data_directory: Path
    cache_bytes: int

    @contextmanager
    def open_local_copy(self, spec: RoundSpec, version: str | None = None) -> Iterator[Path]:
        """Yield a local path of the dataset, which is downloaded in full if it is not cached."""
        if not is_dataset_in_bucket(spec):
            yield spec.dataset_path
            return
        bucket_dataset, cache_directory = (
            BucketDataset.from_address(spec.dataset),
            self.data_directory / "cache",
        )
        cache_directory.mkdir(exist_ok=True)
        with ExitStack() as entry_locks:
            content_directory = (
                _acquire_entry(cache_directory / version, entry_locks) if version else None
            )
            if content_directory is None or not content_directory.exists():
                # The dataset may have been edited, so playback verifies the hash of each file.
                listing = bucket_dataset.list_objects()
                version = bucket_dataset.compute_version(listing)
                content_directory = _acquire_entry(cache_directory / version, entry_locks)
                self._download(content_directory, bucket_dataset, listing)
            yield content_directory / bucket_dataset.key

    def read_file(self, spec: RoundSpec, name: str, version: str | None = None) -> bytes:
        """Return the content of the file `name`, as `Dataset.read` does.

        A dataset in S3 is downloaded only if the file is inside a zip or a Parquet file.
        """
        if is_dataset_in_bucket(spec):
            bucket_dataset = BucketDataset.from_address(spec.dataset)
            if not bucket_dataset.is_zip and not parse_clip_name(name):
                return bucket_dataset.read_file(name)
        with self.open_local_copy(spec, version) as path:
            return Dataset(path).read(name)

    def _download(
        self,
        content_directory: Path,
        bucket_dataset: BucketDataset,
        listing: dict[str, ObjectMetadata],
    ) -> None:
        if content_directory.exists():
            return
        # Downloads are serialized, so that two of them cannot rely on the same free space.
        with (
            lock_directory(self.data_directory, fcntl.LOCK_EX),
            create_scratch_directory(self.data_directory) as staging_directory,
        ):
            if content_directory.exists():
                return
            self._evict_entries(bucket_dataset, sum(metadata.size for metadata in listing.values()))
            transfer_concurrently(
                lambda key: bucket_dataset.bucket.download(
                    key, staging_directory / _CONTENT_DIRECTORY / key
                ),
                listing,
            )
            if bucket_dataset.list_objects() != listing:
                raise PlatformError(f"{bucket_dataset} changed while it was being downloaded.")
            (staging_directory / _CONTENT_DIRECTORY).rename(content_directory)

    def _evict_entries(self, bucket_dataset: BucketDataset, required_bytes: int) -> None:
        """Evict unused cache entries, oldest first, until `required_bytes` fit in the cache."""
        cache_directory, advice = self.data_directory / "cache", "Increase --cache-gb."
        if required_bytes > self.cache_bytes:
            raise InputError(
                f"{bucket_dataset} needs {required_bytes / GB:.3g} GB, but the dataset cache is "
                f"limited to {self.cache_bytes / GB:.3g} GB. {advice}"
            )
        with lock_directory(cache_directory, fcntl.LOCK_EX):
            entries = sorted(
                cache_directory.glob(_ENTRY_PATTERN), key=lambda entry: entry.stat().st_mtime_ns
            )
            sizes = {
                entry: sum(file.st_size for _, file in walk_local_files(entry)) for entry in entries
            }
            for entry in entries:
                is_over_limit = sum(sizes.values()) + required_bytes > self.cache_bytes
                if is_over_limit and remove_if_unused(entry):
                    del sizes[entry]
        if sum(sizes.values()) + required_bytes > self.cache_bytes:
            raise PlatformError(
                f"The dataset cache has no space for {bucket_dataset}, because the cached datasets "
                f"are in use. {advice}"
            )


def _acquire_entry(entry: Path, entry_locks: ExitStack) -> Path:
    """Lock `entry` against eviction until `entry_locks` closes, and return its content directory.

    The entry is also marked as recently used.
    """
    with lock_directory(entry.parent, fcntl.LOCK_EX):
        entry.mkdir(exist_ok=True)
        os.utime(entry)
        entry_locks.enter_context(lock_directory(entry, fcntl.LOCK_SH))
    return entry / _CONTENT_DIRECTORY


@dataclass(frozen=True)
class BucketDataset:
    """A dataset in S3. As on disk, `key` is a directory, a zip, or a manifest beside its audio."""

    bucket: Bucket
    key: str

    @classmethod
    def from_address(cls, address: str) -> BucketDataset:
        location = Bucket.from_address(address)
        return cls(Bucket(location.name, ""), location.prefix)

    def __str__(self) -> str:
        return f"{self.bucket}/{self.key}"

    @property
    def is_zip(self) -> bool:
        return self.key.lower().endswith(".zip")

    def list_objects(self) -> dict[str, ObjectMetadata]:
        """Return the metadata of every file in the dataset, by object key."""
        if self.is_zip and (metadata := self._get_file_metadata()):
            return {self.key: metadata}
        root, objects = self._get_root_key(), {}
        for name, metadata in self.bucket.walk(root):
            # Some S3 tools create an empty object for each directory.
            if metadata.size and is_valid_key(name):
                objects[posixpath.join(root, name)] = metadata
            if len(objects) > MAX_FILES:
                raise InputError(f"{self} contains more than {MAX_FILES:,} files.")
        if not objects:
            raise InputError(
                f"There are no files at {self}. Upload them with arena admin put-dataset."
            )
        return objects

    def compute_version(self, listing: dict[str, ObjectMetadata]) -> str:
        """Return a hash that changes when any file in `listing` changes."""
        files = sorted((key, metadata.size, metadata.version) for key, metadata in listing.items())
        return hashlib.sha256(f"{self}{files}".encode()).hexdigest()

    def read_file(self, name: str) -> bytes:
        if is_valid_key(key := posixpath.normpath(posixpath.join(self._get_root_key(), name))):
            with suppress(FileNotFoundError):
                return self.bucket.read(key)
        raise InputError("there is no such file")

    def _get_root_key(self) -> str:
        """Return the key of the dataset's directory: `key`, or its parent if `key` is a file."""
        return posixpath.dirname(self.key) if self._get_file_metadata() else self.key

    def _get_file_metadata(self) -> ObjectMetadata | None:
        """Return the metadata of the object `key`, or None if it is missing or empty."""
        with suppress(FileNotFoundError):
            if self.key and (metadata := self.bucket.get_metadata(self.key)).size:
                return metadata
        return None


def put_dataset(path: Path, address: str) -> int:
    """Upload the dataset at `path` to `address`, and return the number of files.

    A zip is unpacked, so that its files can be read individually.
    """
    dataset, bucket = Dataset(path), Bucket.from_address(address)
    if path.is_file() and path.suffix.lower() != ".zip":
        raise InputError(
            f"{path} is not a directory or a zip. "
            f"Pass the directory that contains {path.name} and its audio."
        )
    if invalid_names := [name for name in dataset.names if not is_valid_key(name)]:
        raise InputError(f"The file name {invalid_names[0]!r} is not a valid S3 key. Rename it.")
    if not dataset.names:
        raise InputError(f"{path} contains no files.")
    existing_objects = dict(bucket.walk())
    if extra_names := existing_objects.keys() - dataset.names:
        raise InputError(
            f"{bucket} already contains {min(extra_names)}, which is not in {path}. "
            "Use an empty prefix."
        )

    def upload_file(name: str) -> None:
        try:
            content = path / name if path.is_dir() else dataset.read(name)
        except InputError as error:
            raise InputError(f"{name} in {path}: {error}. Unpack the zip first.") from error
        bucket.write(name, content)

    transfer_concurrently(upload_file, dataset.names)
    return len(dataset.names)


def is_dataset_in_bucket(spec: RoundSpec) -> bool:
    return spec.dataset.startswith("s3://")
