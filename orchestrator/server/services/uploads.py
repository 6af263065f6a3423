"""This module receives image archives as resumable uploads of checksummed, unordered chunks."""

import hashlib
import math
import secrets
from contextlib import AbstractContextManager
from datetime import timedelta

from pydantic import BaseModel
from sqlalchemy import delete, exists, select

from duplex_sim.errors import InputError
from orchestrator.images.tar_reader import ImageArchiveFile
from orchestrator.server.model.enums import SubmissionState
from orchestrator.server.model.errors import (
    ConflictError,
    DiskFullError,
    NotFoundError,
    TooLargeError,
)
from orchestrator.server.model.settings import GB
from orchestrator.server.services.admission import check_admission
from orchestrator.server.store import Caller, Store, Transaction
from orchestrator.server.store.archives import CHUNK_BYTES
from orchestrator.server.store.deletions import delete_uploads, remove_deleted_archives
from orchestrator.server.store.files import is_disk_full_error
from orchestrator.server.store.tables import Chunk, Round, Submission, Upload

RESERVED_BYTES = GB
"""The disk space reserved for recordings of running jobs, in addition to `min_free_bytes`."""

MAX_UNFINISHED_UPLOADS = 3
"""The limit for each team. Starting another upload deletes the least recently used one."""

UPLOAD_RETENTION = timedelta(hours=48)
"""How long unfinished uploads and archives of rejected or cancelled submissions are kept."""

_DISK_FULL_MESSAGE = (
    "The server's disk is too full for this upload. Tell the organisers, and try again later."
)


class UploadView(BaseModel):
    """The state of an upload, from which a client can resume it."""

    id: str
    filename: str
    size: int
    chunk_bytes: int
    chunks: list[str | None]
    """The SHA-256 of each stored chunk, or null for a missing chunk.

    A client must send each chunk whose SHA-256 differs from that of the same part of its file.
    """


def start_upload(tx: Transaction, round_id: str, filename: str, size: int) -> UploadView:
    """Start an upload, or resume the team's unfinished upload with this `filename` and `size`."""
    check_admission(tx, tx.get_row(Round, round_id), tx.now)
    if size > (max_bytes := tx.store.settings.max_upload_bytes):
        raise TooLargeError(
            f"{filename} is {size / GB:.3g} GB, and the limit is {max_bytes / GB:.3g} GB. Compress "
            "it, or make the image smaller."
        )
    team_uploads = select(Upload).filter_by(team_id=tx.caller.team_id, sealed=False)
    unfinished = tx.db.scalars(team_uploads.order_by(Upload.touched_at.desc())).all()
    upload = next(
        (
            candidate
            for candidate in unfinished
            if (candidate.filename, candidate.size) == (filename, size)
        ),
        None,
    )
    if upload is None:
        if _get_available_bytes(tx.store) < size:
            raise DiskFullError(_DISK_FULL_MESSAGE)
        for stale_upload in unfinished[MAX_UNFINISHED_UPLOADS - 1 :]:
            delete_uploads(tx, Upload.id == stale_upload.id)
        upload = Upload(
            id=secrets.token_hex(16), team_id=tx.caller.team_id, filename=filename, size=size
        )
    upload.round_id, upload.touched_at = round_id, tx.now
    return build_upload_view(tx, tx.add_row(upload))


def get_own_upload(tx: Transaction, upload_id: str) -> Upload:
    """Return the upload `upload_id` of the caller's team, or raise NotFoundError."""
    upload = tx.db.get(Upload, upload_id)
    if upload is None or upload.team_id != tx.caller.team_id:
        raise NotFoundError("There is no such upload. It may have expired: start it again.")
    return upload


def build_upload_view(tx: Transaction, upload: Upload) -> UploadView:
    rows = tx.db.execute(select(Chunk.number, Chunk.sha256).filter_by(upload_id=upload.id))
    checksums = dict(rows.all())
    return UploadView(
        id=upload.id,
        filename=upload.filename,
        size=upload.size,
        chunk_bytes=CHUNK_BYTES,
        chunks=[checksums.get(number) for number in range(math.ceil(upload.size / CHUNK_BYTES))],
    )


def list_chunks(tx: Transaction, upload_id: str) -> list[Chunk]:
    return list(tx.db.scalars(select(Chunk).filter_by(upload_id=upload_id).order_by(Chunk.number)))


def get_upload_archive(tx: Transaction, upload_id: str) -> ImageArchiveFile:
    """Return the archive, which is picklable and stays readable after `tx` ends."""
    return tx.store.archives.get_archive(tx.get_row(Upload, upload_id), list_chunks(tx, upload_id))


def lock_upload(store: Store, caller: Caller, upload_id: str) -> AbstractContextManager[object]:
    """Return a lock that prevents chunk writes while the upload is validated or sealed."""
    store.verify_pairing()
    with store.begin_read(caller) as tx:
        return store.archives.lock_upload(get_own_upload(tx, upload_id).id)


def put_chunk(
    store: Store, caller: Caller, upload_id: str, number: int, sha256: str, content: bytes
) -> None:
    """Verify `content` against `sha256`, and store it as chunk `number` of the upload."""
    if hashlib.sha256(content).hexdigest() != sha256:
        raise InputError(
            f"Chunk {number} was damaged in transit: its SHA-256 differs. Send it again."
        )
    with lock_upload(store, caller, upload_id):
        with store.begin_read(caller) as tx:
            size = _get_unsealed_upload(tx, upload_id).size
            expected_bytes = min(CHUNK_BYTES, size - number * CHUNK_BYTES)
            if expected_bytes <= 0 or len(content) != expected_bytes:
                raise InputError(f"Chunk {number} must hold {max(0, expected_bytes):,} bytes.")
            is_replacement = tx.db.get(Chunk, (upload_id, number)) is not None
        if is_replacement:
            # The row is deleted first, so that a crash during the write leaves no stale checksum.
            with store.begin_write(caller) as tx:
                replaced_object_name = _delete_chunk_row(
                    tx, _get_unsealed_upload(tx, upload_id).id, number
                )
            store.archives.discard_chunk(upload_id, replaced_object_name)
        object_name = _write_chunk(store, upload_id, number, content)
        try:
            with store.begin_write(caller) as tx:
                _get_unsealed_upload(tx, upload_id).touched_at = tx.now
                # Another server may have stored the same chunk concurrently.
                replaced_object_name = _delete_chunk_row(tx, upload_id, number)
                tx.add_row(
                    Chunk(upload_id=upload_id, number=number, sha256=sha256, piece=object_name)
                )
        except InputError:
            store.archives.discard_chunk(upload_id, object_name)
            raise
        store.archives.discard_chunk(upload_id, replaced_object_name)


def _get_unsealed_upload(tx: Transaction, upload_id: str) -> Upload:
    upload = get_own_upload(tx, upload_id)
    if upload.sealed:
        raise ConflictError("This upload has been submitted, and cannot change.")
    return upload


def _delete_chunk_row(tx: Transaction, upload_id: str, number: int) -> str | None:
    """Delete the row of chunk `number`, and return the name of its stored object, if any."""
    statement = delete(Chunk).filter_by(upload_id=upload_id, number=number)
    return tx.db.scalar(statement.returning(Chunk.piece))


def _get_available_bytes(store: Store) -> float:
    """Return the number of bytes available for uploads, which is infinite for a bucket."""
    free_bytes = store.files.get_free_bytes()
    return (
        math.inf
        if free_bytes is None
        else free_bytes - store.settings.min_free_bytes - RESERVED_BYTES
    )


def _write_chunk(store: Store, upload_id: str, number: int, content: bytes) -> str | None:
    """Store chunk `number`, and return the name of its S3 object, or None for a local disk."""
    if _get_available_bytes(store) < len(content):
        raise DiskFullError(_DISK_FULL_MESSAGE)
    try:
        return store.archives.write_chunk(upload_id, number, content)
    except OSError as error:
        if is_disk_full_error(error):
            raise DiskFullError(_DISK_FULL_MESSAGE) from error
        raise


def delete_expired_uploads(store: Store) -> None:
    """Delete old uploads that no submission needs, and the archives of all deleted uploads."""
    store.verify_pairing()
    with store.begin_write() as tx:
        is_referenced = exists().where(
            Submission.upload_id == Upload.id,
            Submission.state.not_in((SubmissionState.REJECTED, SubmissionState.CANCELLED))
            | Submission.result_folder.is_not(None),
        )
        delete_uploads(tx, Upload.touched_at < tx.now - UPLOAD_RETENTION, ~is_referenced)
    remove_deleted_archives(store, store.archives.list_upload_ids())
