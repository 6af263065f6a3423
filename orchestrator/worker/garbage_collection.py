"""Removal of orphaned containers and unused images, and the check that agents can run here."""

import hashlib
import shutil
from collections.abc import Collection
from datetime import timedelta

from sqlalchemy import delete, select

from orchestrator.images import docker_client, docker_store
from orchestrator.sandboxes.docker import sandbox
from orchestrator.server.model.enums import UNFINISHED_SUBMISSION_STATES, JobState, SubmissionState
from orchestrator.server.model.settings import GB, WorkerSettings
from orchestrator.server.store import Store
from orchestrator.server.store.tables import Job, LoadedImage, Submission

IMAGE_RETENTION = timedelta(days=1)
"""The time for which an image is kept after its last use. Its archive can be loaded again."""

_WAS_PULLED = Submission.reference.is_not(None) & (Submission.state != SubmissionState.REJECTED)
"""The SQL condition for a submission that has an image reference and was not rejected."""


def get_owner_label(store: Store, lease: str) -> str:
    """Return the label of a job's containers, with a prefix that only this server has.

    The prefix is a hash of the storage id and the data path, because neither is unique alone. The
    pods of different servers have the same data path, and a copied data directory has the same
    storage id.
    """
    digest = hashlib.sha256(store.storage_id.encode() + bytes(store.data_directory)).hexdigest()
    return f"server-{digest[:12]}-{lease}"


def collect_docker_garbage(
    store: Store, worker: WorkerSettings, active_owners: Collection[str] = ()
) -> str | None:
    """Remove orphans and old images. Return the reason why agents cannot run here, or None."""
    if problem := docker_client.diagnose_engine():
        return problem
    remove_orphans(store, active_owners)
    evict_images(store, worker)
    if (
        min(shutil.disk_usage(store.data_directory).free, _get_free_image_bytes(store))
        <= worker.min_free_bytes
    ):
        return f"The worker's disk has less than {worker.min_free_bytes / GB:.3g} GB free."
    return None


def remove_orphans(store: Store, active_owners: Collection[str] = ()) -> None:
    """Remove the containers of jobs that have no lease, except those of `active_owners`."""
    for owner in find_orphaned_owners(
        store, sandbox.list_owners(get_owner_label(store, ""))
    ).difference(active_owners):
        sandbox.remove_orphaned_resources(owner)


def find_orphaned_owners(store: Store, owners: Collection[str]) -> set[str]:
    """Return the labels in `owners` that belong to jobs of this server without a lease.

    List `owners` before this call reads the leases, so that the lease of a new container is always
    seen.
    """
    with store.begin_read() as tx:
        leases = tx.db.scalars(select(Job.lease).where(Job.lease.is_not(None)))
        leased_owners = {get_owner_label(store, lease) for lease in leases if lease}
    orphaned_owners = {
        owner for owner in owners if owner.startswith(get_owner_label(store, ""))
    } - leased_owners
    if orphaned_owners:
        store.verify_pairing()
    return orphaned_owners


def evict_images(store: Store, worker: WorkerSettings) -> None:
    """Remove expired images, and further images while free disk space is too low.

    The images of running jobs are never removed.
    """
    image_id_query = select(Submission.image_id).distinct()
    with store.begin_read() as tx:
        running_query = image_id_query.join(Job).where(Job.state == JobState.RUNNING)
        running_image_ids = set(tx.db.scalars(running_query))
        queued_image_ids = set(
            tx.db.scalars(image_id_query.where(Submission.state.in_(UNFINISHED_SUBMISSION_STATES)))
        )
        # A team may delete a pulled image from its registry before a rerun or a final round.
        pulled_image_ids = set(tx.db.scalars(image_id_query.where(_WAS_PULLED)))
        loaded_query = (
            select(LoadedImage).filter_by(worker=worker.name).order_by(LoadedImage.used_at)
        )
        loaded_images, expiry_cutoff = tx.db.scalars(loaded_query).all(), tx.now - IMAGE_RETENTION
    # Images of queued submissions are evicted last. If they alone filled the disk, no job could
    # start.
    for image in sorted(
        loaded_images,
        key=lambda candidate: (
            candidate.image_id in queued_image_ids,
            candidate.image_id in pulled_image_ids,
        ),
    ):
        image_id = image.image_id
        is_expired = (
            image.used_at < expiry_cutoff
            and image_id not in queued_image_ids
            and image_id not in pulled_image_ids
        )
        if not is_expired and _get_free_image_bytes(store) >= worker.min_free_bytes:
            return
        if image_id in running_image_ids:
            continue
        store.verify_pairing()
        if docker_store.remove_image(image_id):
            with store.begin_write() as tx:
                tx.db.execute(delete(LoadedImage).filter_by(worker=worker.name, image_id=image_id))


def _get_free_image_bytes(store: Store) -> int:
    """Return the engine's free bytes, or those of the data directory if they are unknown."""
    free_bytes = docker_client.get_engine_free_bytes()
    return shutil.disk_usage(store.data_directory).free if free_bytes is None else free_bytes
