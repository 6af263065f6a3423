"""The sequence of a submission's jobs: load, smoke test, shards and score.

Each job is created in the transaction that ends the previous job, so every unfinished submission
has an open job even after a crash.
"""

import math
import secrets
from collections.abc import Sequence

from sqlalchemy import ColumnElement, Text, cast, insert, literal, select, update
from sqlalchemy.orm import load_only

from orchestrator.server.listening import clip_sync
from orchestrator.server.model.enums import (
    OPEN_JOB_STATES,
    SLOT_JOB_KINDS,
    JobKind,
    JobState,
    SubmissionState,
)
from orchestrator.server.queue.job_results import (
    CheckResult,
    JobResult,
    LoadResult,
    ScoreResult,
    ShardResult,
    SmokeResult,
)
from orchestrator.server.store import Transaction
from orchestrator.server.store.state_change_log import queue_state_changes
from orchestrator.server.store.tables import Job, Round, Submission, Upload

START_ESTIMATE_S = 30.0
"""The assumed startup duration of a container, for estimates of queue waiting times."""

SUBMISSION_BATCH_SIZE = 10_000
"""The maximum number of submission ids in one statement. SQLite allows 32,766 parameters."""

PLATFORM_ERROR_MESSAGE = (
    "The platform could not evaluate this submission. It is not your fault and uses no quota. "
    "The organisers can run it again."
)
RESCORE_REQUIRED_MESSAGE = (
    "The round's scoring has changed. The organisers must score this submission again."
)
PREVIOUS_RESULT_KEPT_MESSAGE = "A rerun or rescore did not finish. The earlier result stands."


def enqueue_dataset_check(tx: Transaction, round_: Round) -> None:
    """Enqueue a check job for the dataset of `round_`, and discard the previous result."""
    cancel_jobs(tx, Job.round_id == round_.id, Job.kind == JobKind.CHECK)
    round_.dataset = round_.problem = None
    directory = _add_random_suffix(f"rounds/{round_.id}/checked")
    tx.add_row(
        Job(kind=JobKind.CHECK, round_id=round_.id, folder=directory, **_get_waiting_columns(tx))
    )


def start_submission(tx: Transaction, submission: Submission) -> None:
    """Run `submission` from its first job. Any previous result stays until it is replaced."""
    cancel_jobs(tx, Job.submission_id == submission.id)
    submission.state, submission.message = SubmissionState.CHECKING, None
    submission.recordings_folder = _add_random_suffix(f"runs/{submission.id}/played")
    _enqueue_job(tx, submission, JobKind.LOAD)


def enqueue_scoring(tx: Transaction, submission_ids: Sequence[int]) -> None:
    """Enqueue a score job for each of `submission_ids`.

    This uses bulk statements, so that rescoring a whole round blocks other writers only briefly.
    """
    directory = "runs/" + cast(Submission.id, Text) + _add_random_suffix("/scored")
    shared_columns = {"kind": JobKind.SCORE, **_get_waiting_columns(tx)}
    columns = ["submission_id", "round_id", "team_id", "folder", *shared_columns]
    job_rows = select(
        Submission.id, Submission.round_id, Submission.team_id, directory
    ).add_columns(
        *(literal(value, getattr(Job, name).type) for name, value in shared_columns.items())
    )
    state_update = update(Submission).values(state=SubmissionState.SCORING, message=None)
    returning_update = state_update.returning(Submission).options(
        load_only(Submission.round_id, Submission.state)
    )
    for offset in range(0, len(submission_ids), SUBMISSION_BATCH_SIZE):
        batch_ids = submission_ids[offset : offset + SUBMISSION_BATCH_SIZE]
        cancel_jobs(tx, Job.submission_id.in_(batch_ids))
        jobs = job_rows.where(Submission.id.in_(batch_ids)).order_by(Submission.id)
        queue_state_changes(
            tx.db, tx.db.scalars(insert(Job).from_select(columns, jobs).returning(Job))
        )
        queue_state_changes(
            tx.db, tx.db.scalars(returning_update.where(Submission.id.in_(batch_ids)))
        )


def stop_submission(
    tx: Transaction, submission: Submission, state: SubmissionState, message: str
) -> None:
    """End `submission` without a new result. Workers stop its jobs at their next heartbeat."""
    cancel_jobs(tx, Job.submission_id == submission.id)
    was_scoring = submission.state is SubmissionState.SCORING
    # The submission reverts to the recordings of its previous result. If only the scoring failed,
    # it keeps the new recordings instead, so that a rescore can use them without a rerun.
    if submission.result_folder and not (was_scoring and state is SubmissionState.FAILED):
        submission.recordings_folder = submission.result_folder
    if submission.scores is not None:
        submission.state, submission.message = SubmissionState.DONE, PREVIOUS_RESULT_KEPT_MESSAGE
    elif submission.result_folder and not was_scoring:
        # The round's scoring changed during the rerun, so the earlier run needs a new score.
        enqueue_scoring(tx, [submission.id])
    elif submission.result_folder and state is SubmissionState.FAILED:
        # The submission had a score and will get a new one, so it still uses quota.
        submission.state, submission.message, submission.uses_quota = (
            state,
            RESCORE_REQUIRED_MESSAGE,
            True,
        )
    else:
        submission.state, submission.message, submission.uses_quota = state, message, False
        submission.is_attempt &= state is not SubmissionState.FAILED
        # The archive's retention period restarts now, to leave time for a rerun.
        tx.db.execute(update(Upload).filter_by(id=submission.upload_id).values(touched_at=tx.now))


def cancel_jobs(tx: Transaction, *conditions: ColumnElement[bool]) -> None:
    """Cancel the open jobs that match all `conditions`."""
    _close_jobs(tx, JobState.CANCELLED, *conditions)


def handle_job_started(job: Job) -> None:
    """Set the submission's state to RUNNING if `job` is one of its shards."""
    if job.submission and job.kind is JobKind.SHARD:
        job.submission.state = SubmissionState.RUNNING


def handle_job_done(tx: Transaction, job: Job, result: JobResult) -> None:
    """Store the `result` of `job`, and enqueue the submission's next jobs."""
    _close_jobs(tx, JobState.DONE, Job.id == job.id)
    job.done, job.error = job.total, None
    match result, job.submission:
        case CheckResult() as check_result, None:
            job.round.dataset = check_result.to_stored(job.folder)
        case LoadResult(image_id), Submission() as submission:
            submission.image_id = image_id
            _enqueue_job(tx, submission, JobKind.SMOKE, estimate_s=START_ESTIMATE_S)
        case SmokeResult(), Submission() as submission:
            _enqueue_shards(tx, submission)
        case ShardResult(), Submission() as submission:
            open_job_ids = select(Job.id).where(
                Job.submission_id == submission.id, Job.state.in_(OPEN_JOB_STATES)
            )
            if tx.db.scalar(open_job_ids.limit(1)) is None:
                enqueue_scoring(tx, [submission.id])
        case ScoreResult() as score_result, Submission() as submission:
            _store_score(tx, job, submission, score_result)
        case _:
            raise TypeError(f"A {job.kind} job cannot have a {type(result).__name__}.")


def _store_score(tx: Transaction, job: Job, submission: Submission, result: ScoreResult) -> None:
    is_new_run = clip_sync.has_new_run(submission)
    submission.state, submission.message = SubmissionState.DONE, None
    submission.result_folder = submission.recordings_folder = job.folder
    submission.score, submission.scores = result.score, result.scores
    submission.resamples = result.resamples
    # The quota may have been refunded before a rerun, but every ranked submission uses quota.
    submission.uses_quota = True
    job.round.board_version += 1
    tx.record_audit_event(
        "submission.scored",
        f"submission {submission.id}",
        score=submission.score,
        folder=job.folder,
    )
    if result.listening_data:
        enqueue_scoring(
            tx, clip_sync.store_listening_data(tx, submission, result.listening_data, is_new_run)
        )


def handle_job_refused(tx: Transaction, job: Job, message: str) -> None:
    """Fail `job` because its input, a team's image or an organiser's dataset, is invalid."""
    if job.kind in (JobKind.SHARD, JobKind.SCORE):
        # These jobs read the round's dataset, so their messages could disclose it.
        handle_job_abandoned(tx, job, message)
    else:
        _fail_job(tx, job, message, SubmissionState.REJECTED, message)


def handle_job_abandoned(tx: Transaction, job: Job, error: str) -> None:
    """Fail `job` with a platform error.

    The team does not see `error`, because it may name hidden files.
    """
    _fail_job(tx, job, error, SubmissionState.FAILED, PLATFORM_ERROR_MESSAGE)


def _fail_job(tx: Transaction, job: Job, error: str, state: SubmissionState, message: str) -> None:
    """Fail `job` with `error`, and stop its submission, if any, with `state` and `message`.

    `message` is the text that the team sees.
    """
    _close_jobs(tx, JobState.FAILED, Job.id == job.id)
    job.error = error
    if job.submission:
        stop_submission(tx, job.submission, state, message)
        tx.record_audit_event(f"submission.{state}", f"submission {job.submission_id}", error=error)
    else:
        job.round.problem = error


def _close_jobs(tx: Transaction, state: JobState, *conditions: ColumnElement[bool]) -> None:
    statement = update(Job).where(Job.state.in_(OPEN_JOB_STATES), *conditions)
    statement = statement.values(state=state, finished_at=tx.now, lease=None, lease_until=None)
    queue_state_changes(tx.db, tx.db.scalars(statement.returning(Job)))


def _add_random_suffix(prefix: str) -> str:
    """Return `prefix` with a random suffix, as a unique directory name.

    The job id is not a safe suffix, because ids are reused if the database is restored from a
    backup and the files are not.
    """
    return f"{prefix}-{secrets.token_hex(8)}"


def _get_waiting_columns(tx: Transaction) -> dict[str, object]:
    """Return the column values of a job that can start now."""
    return {"state": JobState.WAITING, "not_before": tx.now}


def _enqueue_shards(tx: Transaction, submission: Submission) -> None:
    spec, dataset = submission.round.spec, submission.round.dataset or {}
    sample_count = dataset["samples"]
    shard_count = math.ceil(sample_count / spec.samples_per_shard)
    for shard_index in range(shard_count):
        shard_size = len(range(shard_index, sample_count, shard_count))
        duration_s = (
            dataset["seconds"]
            * shard_size
            / sample_count
            / min(shard_size, spec.sessions_per_container)
        )
        _enqueue_job(
            tx,
            submission,
            JobKind.SHARD,
            shard=shard_index,
            shards=shard_count,
            total=shard_size,
            estimate_s=START_ESTIMATE_S + duration_s,
        )
    submission.state = SubmissionState.QUEUED


def _enqueue_job(tx: Transaction, submission: Submission, kind: JobKind, **columns: object) -> None:
    runs_agent = kind in SLOT_JOB_KINDS
    job = Job(
        kind=kind,
        round_id=submission.round_id,
        submission_id=submission.id,
        team_id=submission.team_id,
        folder=submission.recordings_folder if runs_agent else None,
        needs_gpu=runs_agent and submission.round.spec.resources.gpus > 0,
        **_get_waiting_columns(tx),
        **columns,
    )
    tx.db.add(job)
