"""Checksum manifests: the size and SHA-256 of the files in a job directory.

A job writes a manifest when it finishes, and the transaction that ends the job records it. A
manifest is named by its own SHA-256, so it is never overwritten and can itself be verified. A
directory's checksums are the union of the manifests that the database records for it.
"""

import hashlib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Literal, NamedTuple

from pydantic import BaseModel, ValidationError
from sqlalchemy import select
from sqlalchemy.orm import Session

from orchestrator.server.store.archives import CorruptChunkError
from orchestrator.server.store.bucket import is_valid_key
from orchestrator.server.store.bucket_files import transfer_concurrently
from orchestrator.server.store.files import FileStorage
from orchestrator.server.store.tables import Manifest

MANIFEST_DIRECTORY = "checksums"
"""The subdirectory of a job directory that holds its manifests."""


class Checksum(NamedTuple):
    size: int
    sha256: str


type Checksums = dict[str, Checksum]
"""A mapping from a file's path, relative to its job directory, to its checksum."""


class _ManifestFile(BaseModel):
    format: Literal[1] = 1
    files: Checksums


def compute_checksum(path: Path) -> Checksum:
    with path.open("rb") as file:
        sha256 = hashlib.file_digest(file, "sha256").hexdigest()
        return Checksum(file.tell(), sha256)


def compute_stored_checksums(files: FileStorage, directory: str, names: Iterable[str]) -> Checksums:
    checksums = {}

    def add_checksum(name: str) -> None:
        with files.open_local_file(f"{directory}/{name}") as path:
            checksums[name] = compute_checksum(path)

    transfer_concurrently(add_checksum, names)
    return checksums


def find_damage(path: Path, expected: Checksum) -> str | None:
    """Return how the file at `path` differs from `expected`, or None if it is intact."""
    try:
        if (size := path.stat().st_size) != expected.size:
            return f"has {size:,} bytes instead of {expected.size:,}"
        return None if compute_checksum(path) == expected else "does not match its checksum"
    except OSError as error:
        return describe_read_error(error)


def find_stored_damage(files: FileStorage, key: str, expected: Checksum) -> str | None:
    """Return how the stored file `key` differs from `expected`, or None if it is intact."""
    try:
        with files.open_local_file(key) as path:
            return find_damage(path, expected)
    except FileNotFoundError as error:
        return describe_read_error(error)


def describe_read_error(error: OSError) -> str:
    is_missing = isinstance(error, FileNotFoundError | NotADirectoryError)
    return "is missing" if is_missing else f"cannot be read ({error.strerror})"


def is_manifest(name: str) -> bool:
    return name.startswith(f"{MANIFEST_DIRECTORY}/")


def get_manifest_key(directory: str, sha256: str) -> str:
    return f"{directory}/{MANIFEST_DIRECTORY}/{sha256}.json"


def write_manifest(files: FileStorage, directory: str, checksums: Checksums) -> str:
    """Store a manifest of `checksums` in `directory`, and return its SHA-256."""
    content = _ManifestFile(files=dict(sorted(checksums.items()))).model_dump_json().encode()
    sha256 = hashlib.sha256(content).hexdigest()
    files.write(get_manifest_key(directory, sha256), content)
    return sha256


def read_manifest(files: FileStorage, directory: str, sha256: str) -> Checksums | None:
    """Return the manifest's checksums, or None if it is missing or damaged."""
    try:
        content = files.read(get_manifest_key(directory, sha256))
        checksums = _ManifestFile.model_validate_json(content).files
    except OSError, ValidationError:
        return None
    is_intact = hashlib.sha256(content).hexdigest() == sha256 and all(map(is_valid_key, checksums))
    return checksums if is_intact else None


def read_checksums(files: FileStorage, directory: str, manifests: Iterable[str]) -> Checksums:
    """Return the union of `manifests`. Raise CorruptChunkError if one is missing or damaged."""
    union: Checksums = {}
    for sha256 in manifests:
        if (checksums := read_manifest(files, directory, sha256)) is None:
            raise CorruptChunkError(
                f"{get_manifest_key(directory, sha256)} is missing or damaged. Copy it from a "
                "backup."
            )
        union |= checksums
    return union


def list_manifests(db: Session, directory: str) -> list[str]:
    return list(db.scalars(select(Manifest.sha256).filter_by(directory=directory)))


def record_manifests(db: Session, manifests: Mapping[str, str]) -> None:
    """Record `manifests`, which maps job directories to the SHA-256 of a manifest in each."""
    for directory, sha256 in manifests.items():
        db.merge(Manifest(directory=directory, sha256=sha256, is_provisional=False))
