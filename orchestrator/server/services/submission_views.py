"""Read access to submissions, restricted to what the caller is allowed to see.

This module decides what a hidden round withholds from teams.
"""

import re
from collections.abc import Sequence
from datetime import datetime

from pydantic import BaseModel
from sqlalchemy import func, select

from orchestrator.server.model.enums import UNFINISHED_SUBMISSION_STATES, JobKind, SubmissionState
from orchestrator.server.model.errors import ForbiddenError, NotFoundError
from orchestrator.server.queue.scheduler import QueuePosition, estimate_queue_positions
from orchestrator.server.services.submissions import get_own_submission
from orchestrator.server.store import Caller, Transaction
from orchestrator.server.store.tables import Disqualification, Job, Round, Submission
from scoring.statistics import Interval

LOG_TAIL_BYTES = 256 * 1024
MAX_FILE_NAME_LENGTH = 200
MAX_LOG_FILES = 20
"""The maximum number of log files that one request returns."""

_DOWNLOADABLE_FILE_PATTERN = re.compile(
    r"report\.html|result\.json|samples\.jsonl|recordings/[\w-]+\.flac|logs/agent-\d+\.log",
    re.ASCII,
)
"""Matches the relative paths of the files of a run that can be downloaded."""


class SubmissionScores(BaseModel):
    """The metrics of a submission, with their confidence intervals."""

    metrics: dict[str, float | None]
    intervals: dict[str, Interval | None]
    scenarios: dict[str, float | None]
    """The success rate of each scenario."""


class SubmissionView(BaseModel):
    """A submission, as the API returns it. Fields that the caller may not see are null."""

    id: int
    round_id: str
    team_id: int | None
    team: str | None
    """The team's name, or null for a baseline."""
    name: str
    source: str
    """The file name of the archive, or the image reference as it was submitted."""
    reference: str | None
    image_id: str | None
    received_at: datetime
    state: SubmissionState
    finished: bool
    message: str | None
    uses_quota: bool
    chosen: bool
    """Whether the team has chosen this submission to be carried over to a final round."""
    disqualified: str | None
    """The reason why the submission or its team is disqualified, or null if neither is."""
    place: QueuePosition | None
    """The position in the queue, while the submission is waiting."""
    samples_done: int | None
    samples: int | None
    score: float | None
    scores: SubmissionScores | None
    """Null until the submission is scored and, in a hidden round, until the round is published."""
    statuses: dict[str, int] | None
    """The number of samples with each status."""
    fault_messages: dict[str, str] | None
    """One example message for each status other than `ok`."""
    has_logs: bool
    """Whether the caller may fetch the logs."""
    has_report: bool
    """Whether a report exists and the caller may fetch it."""


class LogView(BaseModel):
    """The end of one container log, as the API returns it."""

    name: str
    text: str
    truncated: bool


def can_see_scores(caller: Caller, round_: Round) -> bool:
    """Return whether `caller` may see the scores of `round_`."""
    return can_see_details(caller, round_) or round_.published_at is not None


def can_see_details(caller: Caller, round_: Round) -> bool:
    """Return whether `caller` may see the logs, audio, transcripts and faults of `round_`.

    An agent could leak a hidden dataset through any of them.
    """
    return caller.is_organiser or round_.stored_spec["visibility"] == "public"


def get_submission(tx: Transaction, submission_id: int) -> SubmissionView:
    return _build_views(tx, [get_own_submission(tx, submission_id)])[0]


def list_submissions(
    tx: Transaction,
    round_id: str | None = None,
    team_id: int | None = None,
    before: int | None = None,
    limit: int = 100,
) -> list[SubmissionView]:
    """Return up to `limit` submissions, newest first. A team gets only its own submissions.

    `before` is an exclusive upper bound on the submission id.
    """
    query = select(Submission).order_by(Submission.id.desc()).limit(limit)
    if not tx.caller.is_organiser:
        query = query.where(
            Submission.team_id.is_not(None), Submission.team_id == tx.caller.team_id
        )
    if round_id is not None:
        query = query.filter_by(round_id=tx.get_row(Round, round_id).id)
    if team_id is not None:
        query = query.filter_by(team_id=team_id)
    if before is not None:
        query = query.where(Submission.id < before)
    return _build_views(tx, tx.db.scalars(query).all())


def read_logs(tx: Transaction, submission_id: int) -> list[LogView]:
    """Return the end of each of a submission's latest logs.

    A container's log is stored when the container stops.
    """
    files = tx.store.files
    directory = f"{_get_run_directory(tx, submission_id, is_result=False)}/logs"
    sizes = files.list_sizes(directory)
    names = [name for name in sizes if _DOWNLOADABLE_FILE_PATTERN.fullmatch(f"logs/{name}")]
    logs = []
    for name in sorted(names, key=lambda name: (len(name), name))[-MAX_LOG_FILES:]:
        skipped_bytes = max(0, sizes[name] - LOG_TAIL_BYTES)
        text = files.read(f"{directory}/{name}", skipped_bytes).decode(errors="replace")
        logs.append(LogView(name=name, text=text, truncated=skipped_bytes > 0))
    return logs


def get_result_file_key(tx: Transaction, submission_id: int, name: str) -> str:
    """Return the storage key of the submission's file `name`, if the caller may download it."""
    key = f"{_get_run_directory(tx, submission_id, is_result=not name.startswith('logs/'))}/{name}"
    if (
        len(name) > MAX_FILE_NAME_LENGTH
        or not _DOWNLOADABLE_FILE_PATTERN.fullmatch(name)
        or tx.store.files.get_size(key) is None
    ):
        raise NotFoundError(
            f"Submission {submission_id} has no file {name[:MAX_FILE_NAME_LENGTH]!r}."
        )
    return key


def _get_run_directory(tx: Transaction, submission_id: int, is_result: bool) -> str:
    """Return the submission's result directory if `is_result`, or else its recordings directory.

    Raise ForbiddenError if the caller may not see the round's details.
    """
    submission = get_own_submission(tx, submission_id)
    if not can_see_details(tx.caller, submission.round):
        raise ForbiddenError("Teams cannot access the logs, audio or reports of a hidden round.")
    directory = submission.result_folder if is_result else submission.recordings_folder
    if directory is None:
        raise NotFoundError(f"Submission {submission_id} has no result yet.")
    return directory


def _get_visible_state(caller: Caller, submission: Submission) -> SubmissionState:
    """Return the state to show to `caller`, which hides a rescore while scores are hidden.

    A listening test rescores only its shortlist, so a visible rescore would reveal a team's rank.
    """
    is_rescore = submission.state is SubmissionState.SCORING and submission.scores is not None
    is_secret = is_rescore and not can_see_scores(caller, submission.round)
    return SubmissionState.DONE if is_secret else submission.state


def _build_views(tx: Transaction, submissions: Sequence[Submission]) -> list[SubmissionView]:
    states = {
        submission.id: _get_visible_state(tx.caller, submission) for submission in submissions
    }
    unfinished_submissions = [
        submission
        for submission in submissions
        if states[submission.id] in UNFINISHED_SUBMISSION_STATES
    ]
    queue_positions = estimate_queue_positions(tx) if unfinished_submissions else {}
    progress_query = (
        select(Job.folder, func.sum(Job.done), func.sum(Job.total))
        .where(
            Job.submission_id.in_([submission.id for submission in unfinished_submissions]),
            Job.kind == JobKind.SHARD,
        )
        .group_by(Job.folder)
    )
    progress = {
        directory: (done_count, total_count)
        for directory, done_count, total_count in tx.db.execute(progress_query)
    }
    disqualification_reasons = {
        (disqualification.round_id, disqualification.team_id): disqualification.reason
        for disqualification in tx.db.scalars(select(Disqualification))
    }
    views = []
    for submission in submissions:
        shows_details = can_see_details(tx.caller, submission.round)
        scores = submission.scores if can_see_scores(tx.caller, submission.round) else None
        done_count, total_count = progress.get(submission.recordings_folder, (None, None))
        views.append(
            SubmissionView(
                id=submission.id,
                round_id=submission.round_id,
                team_id=submission.team_id,
                team=submission.team.name if submission.team else None,
                name=submission.name,
                source=submission.source,
                reference=submission.reference,
                image_id=submission.image_id,
                received_at=submission.received_at,
                state=states[submission.id],
                finished=states[submission.id] not in UNFINISHED_SUBMISSION_STATES,
                message=submission.message,
                uses_quota=submission.uses_quota,
                chosen=submission.chosen,
                disqualified=submission.disqualified
                or disqualification_reasons.get((submission.round_id, submission.team_id or 0)),
                place=queue_positions.get(submission.id)
                if states[submission.id] in UNFINISHED_SUBMISSION_STATES
                else None,
                # An agent could leak a hidden dataset through the rate at which this count grows.
                samples_done=done_count if shows_details else None,
                samples=total_count if shows_details else None,
                score=submission.score if scores else None,
                scores=SubmissionScores.model_validate(scores) if scores else None,
                statuses=scores["statuses"] if scores and shows_details else None,
                fault_messages=scores["fault_messages"] if scores and shows_details else None,
                has_logs=shows_details,
                has_report=shows_details and submission.result_folder is not None,
            )
        )
    return views
