"""Storage for uploaded image archives: one file per archive, or one S3 object per chunk."""

import hashlib
import io
import os
import secrets
from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from filelock import FileLock

from duplex_sim.errors import PlatformError
from orchestrator.images.tar_reader import ImageArchiveFile
from orchestrator.server.store.bucket import Bucket
from orchestrator.server.store.tables import Chunk, Upload

if TYPE_CHECKING:
    from _typeshed import WriteableBuffer

CHUNK_BYTES = 8 * 2**20
"""The chunk size, which is small enough to hash in a browser and to resend after a failure."""


class CorruptChunkError(PlatformError):
    """A stored chunk or file is unreadable, or does not match its recorded checksum."""


@dataclass(frozen=True)
class _ChunkRecord:
    """The columns of a `Chunk` row, which remain usable outside its session and process."""

    upload_id: str
    number: int
    piece: str | None
    """The name of the chunk's S3 object, or None if archives are stored on local disk."""
    sha256: str

    @classmethod
    def from_row(cls, chunk: Chunk) -> _ChunkRecord:
        return cls(chunk.upload_id, chunk.number, chunk.piece, chunk.sha256)


class ArchiveStorage(ABC):
    """The interface for writing, reading and deleting the chunks of uploaded archives."""

    @abstractmethod
    def lock_upload(self, upload_id: str) -> AbstractContextManager[object]:
        """Return a lock that keeps the stored chunks consistent with their recorded checksums."""

    @abstractmethod
    def write_chunk(self, upload_id: str, number: int, content: bytes) -> str | None:
        """Store chunk `number`, and return the object name to record in `Chunk.piece`, if any."""

    @abstractmethod
    def discard_chunk(self, upload_id: str, object_name: str | None) -> None:
        """Delete the object `object_name` of a chunk that has been replaced."""

    def get_archive(self, upload: Upload, chunks: Sequence[Chunk]) -> ImageArchiveFile:
        """Return the archive of `upload`. Reading a damaged chunk raises CorruptChunkError."""
        records = {chunk.number: _ChunkRecord.from_row(chunk) for chunk in chunks}
        return _StoredArchive(self, records, upload.size)

    def read_chunk(self, chunk: Chunk, size: int) -> bytes | None:
        """Return the chunk of an archive of `size` bytes, or None if it is missing or damaged."""
        try:
            return self.read_verified_chunk(_ChunkRecord.from_row(chunk), size)
        except CorruptChunkError:
            return None

    def read_verified_chunk(self, chunk: _ChunkRecord, size: int) -> bytes:
        """Return the chunk of an archive of `size` bytes, or raise CorruptChunkError."""
        name = f"Chunk {chunk.number} of the stored archive uploads/{chunk.upload_id}"
        try:
            content = self._read_chunk(chunk)[: size - chunk.number * CHUNK_BYTES]
        except OSError as error:
            cause = "it is missing" if isinstance(error, FileNotFoundError) else error.strerror
            raise CorruptChunkError(
                f"{name} cannot be read ({cause}). Check the storage, or restore it from a backup."
            ) from error
        if hashlib.sha256(content).hexdigest() != chunk.sha256:
            raise CorruptChunkError(f"{name} is damaged. Restore it from a backup.")
        return content

    @abstractmethod
    def _read_chunk(self, chunk: _ChunkRecord) -> bytes: ...

    @abstractmethod
    def list_upload_ids(self) -> set[str]:
        """Return the id of every upload that has stored content."""

    @abstractmethod
    def remove_archive(self, upload_id: str) -> None: ...


@dataclass(frozen=True)
class LocalArchiveStorage(ArchiveStorage):
    """Stores each archive as a single file in `directory`."""

    directory: Path

    def lock_upload(self, upload_id: str) -> AbstractContextManager[object]:
        return FileLock(self.directory / f"{upload_id}.lock")

    def write_chunk(self, upload_id: str, number: int, content: bytes) -> None:
        path = self.directory / upload_id
        path.touch(0o600)
        with path.open("r+b") as file:
            file.seek(number * CHUNK_BYTES)
            file.write(content)
            file.flush()
            os.fsync(file.fileno())

    def discard_chunk(self, upload_id: str, object_name: str | None) -> None:
        """Do nothing, because a replacement chunk overwrites the same range of the file."""

    def _read_chunk(self, chunk: _ChunkRecord) -> bytes:
        with (self.directory / chunk.upload_id).open("rb") as file:
            file.seek(chunk.number * CHUNK_BYTES)
            return file.read(CHUNK_BYTES)

    def list_upload_ids(self) -> set[str]:
        return {path.stem for path in self.directory.glob("*")}

    def remove_archive(self, upload_id: str) -> None:
        for name in (upload_id, f"{upload_id}.lock"):
            (self.directory / name).unlink(missing_ok=True)


@dataclass(frozen=True)
class BucketArchiveStorage(ArchiveStorage):
    """Stores each chunk as an object in `bucket`.

    Every write creates a new object, so servers need no shared lock.
    """

    bucket: Bucket

    def lock_upload(self, upload_id: str) -> AbstractContextManager[object]:
        return nullcontext()

    def write_chunk(self, upload_id: str, number: int, content: bytes) -> str:
        object_name = f"{number}-{secrets.token_hex(8)}"
        self.bucket.write(f"uploads/{upload_id}/{object_name}", content)
        return object_name

    def discard_chunk(self, upload_id: str, object_name: str | None) -> None:
        if object_name:
            self.bucket.delete([f"uploads/{upload_id}/{object_name}"])

    def _read_chunk(self, chunk: _ChunkRecord) -> bytes:
        return self.bucket.read(f"uploads/{chunk.upload_id}/{chunk.piece}")

    def list_upload_ids(self) -> set[str]:
        return set(self.bucket.list_directories("uploads"))

    def remove_archive(self, upload_id: str) -> None:
        prefix = f"uploads/{upload_id}"
        self.bucket.delete([f"{prefix}/{name}" for name, _ in self.bucket.walk(prefix)])


@dataclass(frozen=True)
class _StoredArchive:
    """An archive that is read and verified one chunk at a time, without a temporary copy."""

    storage: ArchiveStorage
    chunks: dict[int, _ChunkRecord]
    """The recorded chunks, by chunk number."""
    size: int

    def open(self, mode: Literal["rb"], /) -> io.BufferedReader:
        return io.BufferedReader(_StoredArchiveReader(self))

    def read_chunk(self, number: int) -> bytes:
        return self.storage.read_verified_chunk(self.chunks[number], self.size)


class _StoredArchiveReader(io.RawIOBase):
    """A seekable stream over a `_StoredArchive` that keeps one chunk in memory."""

    def __init__(self, archive: _StoredArchive) -> None:
        self._archive = archive
        self._position = 0
        self._chunk_number, self._chunk = -1, b""

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._archive.size)[whence]
        return self._position

    def readinto(self, buffer: WriteableBuffer) -> int:
        if self._position >= self._archive.size:
            return 0
        chunk_number, chunk_offset = divmod(self._position, CHUNK_BYTES)
        if chunk_number != self._chunk_number:
            self._chunk_number, self._chunk = chunk_number, self._archive.read_chunk(chunk_number)
        target = memoryview(buffer)
        part = memoryview(self._chunk)[chunk_offset : chunk_offset + len(target)]
        target[: len(part)] = part
        self._position += len(part)
        return len(part)
