"""Creates the task of a job from its database rows."""

from typing import Any

from orchestrator.server.listening.clip_sync import get_job_ratings
from orchestrator.server.model.enums import JobKind
from orchestrator.server.queue import leases
from orchestrator.server.services import uploads
from orchestrator.server.store import Transaction, checksums, tables
from orchestrator.server.store.state_change_log import get_job_log_fields
from orchestrator.worker import garbage_collection
from orchestrator.worker.image_stores import DockerImageStore, ImageStore, SubmissionImage
from orchestrator.worker.shard_plan import DatasetLocation
from orchestrator.worker.tasks import CheckTask, LoadTask, ScoreTask, ShardTask, SmokeTask, Task

_DEFAULT_IMAGE_STORE = DockerImageStore()


def create_task(
    tx: Transaction, job: tables.Job, image_store: ImageStore = _DEFAULT_IMAGE_STORE
) -> Task:
    """Return the task for `job`. A task that needs an image loads it into `image_store`."""
    submission, store = job.submission, tx.store
    fields: dict[str, Any] = {
        "job_id": job.id,
        "spec": job.round.spec,
        "owner": garbage_collection.get_owner_label(store, job.lease or ""),
        "files": store.files,
        "directory": job.folder or "",
        "gpu": job.gpu,
        "log_fields": get_job_log_fields(job),
    }
    if submission is None:
        return CheckTask(**fields, display_name=f"round {job.round_id}", datasets=store.datasets)

    name = submission.team.name if submission.team else submission.name
    fields["display_name"] = f"{name} #{submission.id}"
    if job.kind is JobKind.SCORE:
        recordings_directory = submission.recordings_folder or ""
        return ScoreTask(
            **fields,
            recordings_directory=recordings_directory,
            recordings_manifests=checksums.list_manifests(tx.db, recordings_directory),
            ratings=get_job_ratings(tx, job),
        )

    fields["image_store"] = image_store
    fields["image"] = SubmissionImage(
        name=submission.source,
        archive=uploads.get_upload_archive(tx, submission.upload_id)
        if submission.upload_id
        else None,
        reference=submission.reference,
        team_id=submission.team_id,
        image_id=submission.image_id,
    )
    if job.kind is JobKind.LOAD:
        return LoadTask(**fields)

    dataset = job.round.dataset or {}
    fields["time_limit_s"] = leases.compute_time_limit(job).total_seconds()
    fields["dataset_location"] = DatasetLocation(
        store.files,
        dataset.get("folder", ""),
        store.datasets,
        job.round.spec,
        dataset.get("outline"),
    )
    if job.kind is JobKind.SMOKE:
        return SmokeTask(**fields)
    return ShardTask(**fields, shard_index=job.shard, shard_count=job.shards)
