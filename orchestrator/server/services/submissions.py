"""This module creates submissions and implements the team and organiser operations on them."""

from collections.abc import Sequence
from contextlib import suppress
from datetime import datetime

from sqlalchemy import ColumnElement, or_, select, update

from duplex_sim.errors import InputError, PlatformError
from orchestrator.images import archive
from orchestrator.images import reference as registry
from orchestrator.images.registry_mirror import RegistryMirror
from orchestrator.server.model.enums import (
    OPEN_JOB_STATES,
    UNFINISHED_SUBMISSION_STATES,
    JobKind,
    JobState,
    SubmissionState,
)
from orchestrator.server.model.errors import ConflictError, NotFoundError
from orchestrator.server.queue import pipeline
from orchestrator.server.queue.scheduler import is_blocked_by_platform
from orchestrator.server.services import uploads
from orchestrator.server.services.admission import check_admission
from orchestrator.server.store import Caller, Store, Transaction
from orchestrator.server.store.archives import CorruptChunkError
from orchestrator.server.store.database import TRANSIENT_DATABASE_ERRORS
from orchestrator.server.store.deletions import delete_uploads, remove_deleted_archives
from orchestrator.server.store.tables import Job, Round, Submission, Upload

MAX_INLINE_VALIDATION_BYTES = 256 * 2**20
"""The maximum size of a compressed archive that is validated during the submission request.

A larger one takes too long, so its load job validates it.
"""


def submit_upload(
    store: Store,
    caller: Caller,
    round_id: str,
    upload_id: str,
    name: str | None,
    received_at: datetime,
) -> int:
    """Validate and seal an upload, and return its submission's id. The call is idempotent."""
    with uploads.lock_upload(store, caller, upload_id):
        with store.begin_read(caller) as tx:
            upload = uploads.get_own_upload(tx, upload_id)
            if upload.sealed:
                return _get_existing_submission_id(tx, round_id, upload_id)
            check_admission(tx, tx.get_row(Round, round_id), received_at)
            if missing_count := uploads.build_upload_view(tx, upload).chunks.count(None):
                raise ConflictError(
                    f"The upload lacks {missing_count:,} of its chunks. Send them first."
                )
            archive_file, validated_chunks = (
                uploads.get_upload_archive(tx, upload_id),
                _list_chunk_identities(tx, upload_id),
            )
        try:
            if upload.size <= MAX_INLINE_VALIDATION_BYTES or not archive.is_compressed(
                archive_file
            ):
                archive.check_archive(archive_file, upload.filename)
        except InputError, CorruptChunkError:
            # The upload is deleted, because a client that resumed it would not resend a damaged
            # chunk: the stored checksum still matches the client's file.
            with store.begin_write(caller) as tx:
                _require_unchanged(tx, upload_id, validated_chunks)
                delete_uploads(tx, Upload.id == upload_id, ~Upload.sealed)
            remove_deleted_archives(store, [upload_id])
            raise
        with store.begin_write(caller) as tx:
            upload = uploads.get_own_upload(tx, upload_id)
            if upload.sealed:
                return _get_existing_submission_id(tx, round_id, upload_id)
            _require_unchanged(tx, upload_id, validated_chunks)
            round_ = tx.get_row(Round, round_id)
            check_admission(tx, round_, received_at)
            upload.sealed = True
            submission = Submission(
                team_id=caller.team_id, source=upload.filename, upload_id=upload_id
            )
            submission_id = enqueue_submission(tx, round_, submission, name, received_at).id
    # Without a new checkpoint, an older copy of the database would expire this archive as an
    # unfinished upload. If the checkpoint fails, the submission is still valid, and the next
    # periodic checkpoint includes it.
    with suppress(PlatformError, OSError, *TRANSIENT_DATABASE_ERRORS):
        store.record_checkpoint()
    return submission_id


def _list_chunk_identities(tx: Transaction, upload_id: str) -> list[tuple[str, str | None]]:
    return [(chunk.sha256, chunk.piece) for chunk in uploads.list_chunks(tx, upload_id)]


def _require_unchanged(
    tx: Transaction, upload_id: str, validated_chunks: list[tuple[str, str | None]]
) -> None:
    """Raise ConflictError if the upload's chunks differ from `validated_chunks`.

    Servers that share a bucket have no common lock, so a chunk can arrive during validation.
    """
    if _list_chunk_identities(tx, upload_id) != validated_chunks:
        raise ConflictError("The upload changed while it was being checked. Submit it again.")


def submit_reference(
    store: Store,
    caller: Caller,
    round_id: str,
    reference: str,
    name: str | None,
    received_at: datetime,
) -> int:
    """Submit the image `reference`, and return the submission's id.

    A team's reference is pinned to a digest now, so moving the tag after the deadline has no
    effect.
    """
    with store.begin_read(caller) as tx:
        round_ = tx.get_row(Round, round_id)
        check_admission(tx, round_, received_at)
    pinned_reference = reference
    if not caller.is_organiser:
        allowed_prefixes = [
            registry_prefix.replace("{team}", str(caller.team_id))
            for registry_prefix in round_.spec.registries
        ]
        mirror_address = store.settings.registry
        pinned_reference = (
            RegistryMirror.from_address(mirror_address).pin_reference
            if mirror_address
            else registry.pin_reference
        )(reference, allowed_prefixes)
    with store.begin_write(caller) as tx:
        round_ = tx.get_row(Round, round_id)
        check_admission(tx, round_, received_at)
        submission = Submission(
            team_id=caller.team_id, source=reference, reference=pinned_reference
        )
        return enqueue_submission(tx, round_, submission, name, received_at).id


def enqueue_submission(
    tx: Transaction, round_: Round, submission: Submission, name: str | None, received_at: datetime
) -> Submission:
    """Add `submission` to `round_`, and enqueue its first job."""
    submission.round, submission.received_at, submission.state = (
        round_,
        received_at,
        SubmissionState.CHECKING,
    )
    submission.name = name or submission.source[-100:]
    pipeline.start_submission(tx, tx.add_row(submission))
    tx.record_audit_event(
        "submission.create",
        f"submission {submission.id}",
        round=round_.id,
        image=submission.reference or submission.source,
    )
    return submission


def get_own_submission(tx: Transaction, submission_id: int) -> Submission:
    """Return a submission of the caller's team, or any submission for an organiser."""
    submission = tx.db.get(Submission, submission_id)
    if submission and (
        tx.caller.is_organiser or (submission.team_id and submission.team_id == tx.caller.team_id)
    ):
        return submission
    raise NotFoundError(f"There is no submission {submission_id}.")


def cancel_submission(tx: Transaction, submission_id: int) -> None:
    submission = get_own_submission(tx, submission_id)
    # This check comes first so that the response does not reveal a rescore that is hidden from the
    # team.
    if submission.result_folder and not tx.caller.is_organiser:
        raise ConflictError(
            f"Submission {submission.id} has a result already. Only an organiser can cancel a "
            "rerun or "
            "a rescore."
        )
    if submission.state not in UNFINISHED_SUBMISSION_STATES:
        raise ConflictError(f"Submission {submission.id} is {submission.state} already.")
    if submission.round.spec.entries_from and not tx.caller.is_organiser:
        raise ConflictError("Only an organiser can cancel a submission in a final round.")
    costs_quota = not tx.caller.is_organiser and _is_cancellation_charged(tx, submission)
    actor = "an organiser" if tx.caller.is_organiser else "its team"
    pipeline.stop_submission(tx, submission, SubmissionState.CANCELLED, f"Cancelled by {actor}.")
    submission.uses_quota |= costs_quota
    tx.record_audit_event("submission.cancel", f"submission {submission.id}")


def _is_cancellation_charged(tx: Transaction, submission: Submission) -> bool:
    """Return whether `submission` still uses quota if its team cancels it.

    A submission that has started to run uses quota. Otherwise a team could use GPUs without limit
    by cancelling just before the end. A submission that a platform error delays never uses quota
    when it is cancelled.
    """
    has_started = submission.state in (SubmissionState.RUNNING, SubmissionState.SCORING)
    is_failing = (Job.failures > 0) | (Job.lease_until < tx.now)
    failing_jobs = select(Job.id).where(
        Job.submission_id == submission.id, Job.state.in_(OPEN_JOB_STATES), is_failing
    )
    has_platform_error = tx.db.scalar(failing_jobs.limit(1)) is not None or is_blocked_by_platform(
        tx, submission.id
    )
    return submission.uses_quota and has_started and not has_platform_error


def rerun_submission(tx: Transaction, submission_id: int) -> None:
    submission = get_own_submission(tx, submission_id)
    if submission.state in UNFINISHED_SUBMISSION_STATES:
        raise ConflictError(
            f"Submission {submission.id} is still {submission.state}. Cancel it first."
        )
    _require_image(submission)
    pipeline.start_submission(tx, submission)
    tx.record_audit_event("submission.rerun", f"submission {submission.id}")


def list_rescorable_ids(tx: Transaction, *conditions: ColumnElement[bool]) -> Sequence[int]:
    """Return the ids of the matching submissions whose latest run has all of its recordings."""
    is_latest_job_scoring = (
        select((Job.kind == JobKind.SCORE) & (Job.state != JobState.CANCELLED))
        .where(Job.submission_id == Submission.id)
        .order_by(Job.id.desc())
        .limit(1)
    )
    has_all_recordings = or_(
        Submission.recordings_folder == Submission.result_folder,
        is_latest_job_scoring.scalar_subquery(),
    )
    return tx.db.scalars(
        select(Submission.id).where(has_all_recordings, *conditions).order_by("id")
    ).all()


def rescore_submission(tx: Transaction, submission_id: int) -> None:
    submission = get_own_submission(tx, submission_id)
    if not list_rescorable_ids(tx, Submission.id == submission.id):
        raise ConflictError(
            f"Submission {submission.id} has no complete recordings to score. Wait for its run, "
            "or rerun it."
        )
    pipeline.enqueue_scoring(tx, [submission.id])
    tx.record_audit_event("submission.rescore", f"submission {submission.id}")


def choose_submission(tx: Transaction, submission_id: int) -> None:
    """Select the submission that its team carries over to a final round."""
    submission = get_own_submission(tx, submission_id)
    if submission.team_id is None or not is_eligible(submission):
        raise ConflictError("Only a team's submission that is scored or in progress can be chosen.")
    _require_image(submission)
    final_round_ids = [
        round_.id
        for round_ in tx.db.scalars(select(Round))
        if round_.spec.entries_from == submission.round_id
    ]
    carried_over_round_ids = select(Submission.round_id).where(
        Submission.team_id == submission.team_id,
        Submission.round_id.in_(final_round_ids),
        Submission.state != SubmissionState.CANCELLED,
    )
    if final_round_ids and set(tx.db.scalars(carried_over_round_ids)) == set(final_round_ids):
        raise ConflictError(
            "The team's submission has already been carried over to "
            f"{', '.join(sorted(final_round_ids))}."
        )
    team_update = update(Submission).filter_by(
        round_id=submission.round_id, team_id=submission.team_id
    )
    tx.db.execute(team_update.values(chosen=Submission.id == submission.id))
    tx.record_audit_event("submission.choose", f"submission {submission.id}")


def _require_image(submission: Submission) -> None:
    if not (submission.upload_id or submission.reference):
        raise ConflictError(
            f"The archive of submission {submission.id} is no longer kept. Submit the image again."
        )


def is_eligible(submission: Submission) -> bool:
    """Return whether `submission` is scored or in progress, and is not disqualified."""
    return submission.disqualified is None and (
        submission.state in UNFINISHED_SUBMISSION_STATES or bool(submission.scores)
    )


def disqualify_submission(tx: Transaction, submission_id: int, reason: str | None) -> None:
    """Disqualify a submission, or reinstate it if `reason` is None."""
    submission = get_own_submission(tx, submission_id)
    submission.disqualified = reason
    submission.round.board_version += 1
    action = "disqualify" if reason else "reinstate"
    tx.record_audit_event(f"submission.{action}", f"submission {submission.id}", reason=reason)


def _get_existing_submission_id(tx: Transaction, round_id: str, upload_id: str) -> int:
    submission_id = tx.db.scalar(
        select(Submission.id).filter_by(upload_id=upload_id, round_id=round_id)
    )
    if submission_id is None:
        raise ConflictError("This upload was submitted to another round. Upload the archive again.")
    return submission_id
