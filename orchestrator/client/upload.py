"""Uploads an archive in checksummed chunks, and skips the chunks that the server already has."""

import hashlib
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import tenacity

from duplex_sim.errors import InputError
from orchestrator.client.connection import ArenaClient, JsonObject, RequestRejectedError

MAX_CONCURRENT_CHUNKS = 4
"""The number of parallel chunk uploads.

It is enough to saturate a high-latency connection while the server stores earlier chunks. Memory
use is proportional to it.
"""
BUFFER_BYTES = 2**18
"""The size of each buffer in a chunk.

Buffers are small because httpx copies the remainder of a buffer after each partial write.
"""
CHECKSUM_MISMATCH_STATUS = 422
MAX_CHUNK_ATTEMPTS = 3


@dataclass(frozen=True)
class ArchiveSnapshot:
    """The path and metadata of an archive file when the upload started, to detect later changes."""

    path: Path
    size: int
    modified_ns: int
    inode: int

    @classmethod
    def from_path(cls, path: Path) -> Self:
        file_stat = path.stat()
        return cls(path.absolute(), file_stat.st_size, file_stat.st_mtime_ns, file_stat.st_ino)

    def read(self, start: int, size: int) -> list[bytes]:
        """Return `size` bytes from offset `start`, in buffers of at most `BUFFER_BYTES`."""
        with self.path.open("rb") as file:
            file.seek(start)
            buffers = [
                file.read(min(BUFFER_BYTES, size - offset))
                for offset in range(0, size, BUFFER_BYTES)
            ]
        self.check_unchanged()
        return buffers

    def check_unchanged(self) -> None:
        if not self.path.exists() or self.from_path(self.path) != self:
            raise InputError(
                f"{self.path.name} changed during the upload, so nothing was submitted. Wait for "
                "`docker save` to finish, and run the same command again."
            )


def upload_archive(
    client: ArenaClient, round_id: str, archive: ArchiveSnapshot, advance: Callable[[int], None]
) -> str:
    """Upload `archive`, and return the ID of an upload that contains exactly that file.

    `advance` is called with the size of each completed chunk.
    """

    def start_upload() -> JsonObject:
        file_metadata = {"filename": archive.path.name, "size": archive.size}
        response: JsonObject = client.call_with_retries(
            lambda: client.post(f"/rounds/{round_id}/uploads", **file_metadata)
        )
        return response

    upload_state = start_upload()
    pool = ThreadPoolExecutor(MAX_CONCURRENT_CHUNKS)
    try:
        futures = [
            pool.submit(_ensure_chunk, client, upload_state, archive, chunk_index, advance)
            for chunk_index in range(len(upload_state["chunks"]))
        ]
        for future in as_completed(futures):
            future.result()
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
    # The server identifies an upload by team, file name and size, so a teammate's concurrent upload
    # can overwrite chunks of this one.
    if start_upload() != upload_state | {"chunks": [future.result() for future in futures]}:
        raise InputError(
            f"Another member of your team is also uploading a file named {archive.path.name}. "
            "Rename your file or wait for that upload to finish, and run the command again."
        )
    archive.check_unchanged()
    return str(upload_state["id"])


def _ensure_chunk(
    client: ArenaClient,
    upload_state: JsonObject,
    archive: ArchiveSnapshot,
    chunk_index: int,
    advance: Callable[[int], None],
) -> str:
    """Upload one chunk unless the server already has it, and return its SHA-256 digest."""
    start = chunk_index * upload_state["chunk_bytes"]
    size = min(upload_state["chunk_bytes"], archive.size - start)
    buffers, digest = archive.read(start, size), hashlib.sha256()
    for buffer in buffers:
        digest.update(buffer)
    if digest.hexdigest() != upload_state["chunks"][chunk_index]:
        _put_chunk(
            client,
            f"/uploads/{upload_state['id']}/chunks/{chunk_index}",
            buffers,
            size,
            digest.hexdigest(),
        )
    # httpx leaves the request in a reference cycle, which would keep its body in memory until the
    # next garbage collection.
    buffers.clear()
    advance(size)
    return digest.hexdigest()


@tenacity.retry(
    retry=tenacity.retry_if_exception(
        lambda error: (
            isinstance(error, RequestRejectedError) and error.status == CHECKSUM_MISMATCH_STATUS
        )
    ),
    stop=tenacity.stop_after_attempt(MAX_CHUNK_ATTEMPTS),
    reraise=True,
)
def _put_chunk(
    client: ArenaClient, path: str, buffers: list[bytes], size: int, sha256: str
) -> None:
    headers = {"X-SHA256": sha256, "Content-Length": str(size)}
    client.call_with_retries(lambda: client.request("PUT", path, content=buffers, headers=headers))
