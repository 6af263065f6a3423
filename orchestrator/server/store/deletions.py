"""Deletion records. A stored file is deleted only if the database records it as deleted.

A file that has no database row is never deleted, because the database may be an older copy.
"""

from collections.abc import Iterable
from itertools import batched

from sqlalchemy import ColumnElement, delete, select
from sqlalchemy.orm import Session

from orchestrator.server.store import Store, Transaction
from orchestrator.server.store.tables import Deletion, Manifest, Upload

KEYS_PER_QUERY = 1000


def get_archive_key(upload_id: str) -> str:
    return f"uploads/{upload_id}"


def delete_uploads(tx: Transaction, *conditions: ColumnElement[bool]) -> None:
    """Delete the uploads that match `conditions`, and record that their archives may be deleted."""
    upload_ids = tx.db.scalars(delete(Upload).where(*conditions).returning(Upload.id)).all()
    tx.db.add_all(
        Deletion(key=get_archive_key(upload_id), deleted_at=tx.now) for upload_id in upload_ids
    )


def record_deleted_directories(store: Store, directories: Iterable[str]) -> None:
    """Record job directories as deleted, in batches that each hold the write lock briefly."""
    for batch in batched(directories, KEYS_PER_QUERY, strict=False):
        with store.begin_write() as tx:
            new_keys = set(batch) - filter_deleted(tx.db, batch)
            tx.db.add_all(Deletion(key=key, deleted_at=tx.now) for key in new_keys)
            tx.db.execute(delete(Manifest).where(Manifest.directory.in_(batch)))


def filter_deleted(db: Session, keys: Iterable[str]) -> set[str]:
    """Return those of `keys` that have a deletion record."""
    return {
        key
        for batch in batched(keys, KEYS_PER_QUERY, strict=False)
        for key in db.scalars(select(Deletion.key).where(Deletion.key.in_(batch)))
    }


def filter_deleted_uploads(db: Session, upload_ids: Iterable[str]) -> list[str]:
    """Return the ids in `upload_ids` whose archives have a deletion record."""
    ids_by_key = {get_archive_key(upload_id): upload_id for upload_id in upload_ids}
    return [ids_by_key[key] for key in filter_deleted(db, ids_by_key)]


def remove_deleted_archives(store: Store, upload_ids: Iterable[str]) -> None:
    """Remove the archive of each upload in `upload_ids` that has a deletion record."""
    with store.begin_read() as tx:
        deleted_ids = filter_deleted_uploads(tx.db, upload_ids)
    if deleted_ids:
        store.verify_pairing()
    for upload_id in deleted_ids:
        store.archives.remove_archive(upload_id)
