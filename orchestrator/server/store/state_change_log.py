"""Logs every state change of a run or a job after its transaction commits."""

import logging
from collections.abc import Iterable

from sqlalchemy import event
from sqlalchemy.orm import Session
from sqlalchemy.orm.attributes import get_history

from orchestrator.server.model.enums import JobState
from orchestrator.server.store.tables import Job, Submission
from orchestrator.telemetry.logging_config import JOB_FIELDS, LogFields, start_logging

log = logging.getLogger(__name__)

_PENDING_RECORDS_KEY = "transitions"


def start_server_logging() -> None:
    """Configure logging, and register the session listeners that log state changes."""
    start_logging()
    # Session events cover every code path that changes a state, and skip rolled-back changes.
    if not event.contains(Session, "after_flush", _queue_flushed_changes):
        event.listen(Session, "after_flush", _queue_flushed_changes)
        event.listen(Session, "after_commit", _write_pending_records)


def queue_state_changes(session: Session, rows: Iterable[Job | Submission]) -> None:
    """Queue a log record with the state of each of `rows`, to be written at commit.

    Call this after a bulk statement, whose changes no flush reports.
    """
    session.info.setdefault(_PENDING_RECORDS_KEY, []).extend(map(_create_log_record, rows))


def _queue_flushed_changes(session: Session, _: object) -> None:
    rows = [row for row in (*session.new, *session.dirty) if isinstance(row, Job | Submission)]
    queue_state_changes(session, (row for row in rows if get_history(row, "state").added))


def _create_log_record(row: Job | Submission) -> tuple[str, LogFields]:
    state: LogFields = {"state": str(row.state)}
    if isinstance(row, Submission):
        return f"The run is {row.state}.", {"run": row.id, "round": row.round_id, **state}
    worker_field = {"worker": row.worker} if row.worker and row.state is JobState.RUNNING else {}
    return f"The job is {row.state}.", {**get_job_log_fields(row), **state, **worker_field}


def _write_pending_records(session: Session) -> None:
    for message, fields in session.info.pop(_PENDING_RECORDS_KEY, ()):
        log.info(message, extra=fields)


def get_job_log_fields(job: Job) -> dict[str, int | str]:
    """Return the log fields of `job`. The run id is the submission id, which a check job lacks."""
    shard = job.shard if job.kind == "shard" else None
    values = (job.submission_id, job.round_id, job.id, str(job.kind), shard)
    return {
        name: value for name, value in zip(JOB_FIELDS, values, strict=True) if value is not None
    }
