"""This module implements the organiser's operations on a whole round."""

from collections.abc import Sequence

from sqlalchemy import ColumnElement, delete, exists, select, update
from sqlalchemy.orm import defer

from orchestrator.server.listening.score_source import get_score_source, is_not_disqualified
from orchestrator.server.model.enums import (
    UNFINISHED_SUBMISSION_STATES,
    UNRESOLVED_SUBMISSION_STATES,
    JobKind,
    JobState,
    SubmissionState,
)
from orchestrator.server.model.errors import ConflictError
from orchestrator.server.queue import pipeline
from orchestrator.server.services import ranking, submissions
from orchestrator.server.store import Transaction
from orchestrator.server.store.tables import Disqualification, Job, Round, Submission, Team


def freeze_leaderboard(tx: Transaction, round_id: str) -> None:
    """Store a snapshot of the leaderboard, which everyone except organisers then sees."""
    round_ = tx.get_row(Round, round_id)
    if round_.frozen_at is None:
        _require_rescored(tx, round_id, "Freeze")
        round_.frozen_ranking = get_score_source(tx, round_).model_dump(mode="json")
        round_.frozen_board = [
            row.model_dump(mode="json") for row in ranking.compute_live_rows(tx, round_)
        ]
        round_.frozen_at = tx.now
        _record_round_change(tx, round_, "freeze")


def unfreeze_leaderboard(tx: Transaction, round_id: str) -> None:
    round_ = tx.get_row(Round, round_id)
    round_.frozen_at = round_.frozen_board = round_.frozen_ranking = None
    _record_round_change(tx, round_, "unfreeze")


def publish_round(tx: Transaction, round_id: str) -> None:
    """Make the live scores public. The logs and audio of a hidden round stay hidden."""
    round_ = tx.get_row(Round, round_id)
    _require_rescored(tx, round_id, "Publish")
    has_failed = exists().where(Job.submission_id == Submission.id, Job.state == JobState.FAILED)
    failure_conditions = (
        Submission.state.in_(UNRESOLVED_SUBMISSION_STATES),
        Submission.team_id.is_not(None),
        has_failed,
    )
    if failed_ids := [
        str(submission.id)
        for submission in _list_submissions(
            tx, round_id, *failure_conditions, is_not_disqualified()
        )
    ]:
        raise ConflictError(
            f"These submissions failed with a platform error, and could change the leaderboard: "
            f"{', '.join(failed_ids)}. Rerun or rescore them, and wait for the results. "
            "Disqualify any that "
            "its team has replaced, which costs the team nothing."
        )
    round_.frozen_at = round_.frozen_board = round_.frozen_ranking = None
    round_.published_at = round_.published_at or tx.now
    _record_round_change(tx, round_, "publish")


def unpublish_round(tx: Transaction, round_id: str) -> None:
    round_ = tx.get_row(Round, round_id)
    round_.published_at = None
    _record_round_change(tx, round_, "unpublish")


def rescore_round(tx: Transaction, round_id: str) -> None:
    """Rescore every submission with complete recordings. Running ones are scored later anyway."""
    round_ = tx.get_row(Round, round_id)
    _enqueue_rescoring(tx, round_id)
    _record_round_change(tx, round_, "rescore")


def clear_scores_and_rescore(tx: Transaction, round_: Round) -> None:
    """Clear all scores and rescore, so that no leaderboard mixes old and new scoring settings."""
    query = update(Submission).filter_by(round_id=round_.id)
    tx.db.execute(query.values(score=None, scores=None, resamples=None))
    rescore_round(tx, round_.id)


def retry_scoring(tx: Transaction, round_: Round) -> None:
    """Rescore the failed submissions after a change that may fix them, such as the judge's URL."""
    _enqueue_rescoring(tx, round_.id, Submission.state == SubmissionState.FAILED)


def carry_over_submissions(tx: Transaction, round_id: str) -> None:
    """Copy each team's chosen submission, or else its counted one, into the round `round_id`.

    A repeated call adds only the teams that do not have a submission in that round yet.
    """
    final_round = tx.get_row(Round, round_id)
    if final_round.spec.entries_from is None:
        raise ConflictError(
            f"The round {round_id} has no entries_from. Set it to the id of the source round."
        )
    source_round = tx.get_row(Round, final_round.spec.entries_from)
    if (deadline := source_round.spec.deadline) and tx.now <= deadline:
        raise ConflictError(
            f"Teams may still submit and choose submissions in {source_round.id}. Wait for its "
            "deadline, or move it."
        )
    counted_ids = set(ranking.list_counted_submission_ids(tx, source_round))
    is_candidate = (
        Submission.id.in_(counted_ids)
        | Submission.chosen
        | Submission.state.in_(UNRESOLVED_SUBMISSION_STATES)
    )
    candidates = _list_submissions(tx, source_round.id, is_candidate)
    counted_by_team = {
        submission.team_id: submission for submission in candidates if submission.id in counted_ids
    }
    chosen_by_team = {
        submission.team_id: submission
        for submission in candidates
        if submission.chosen and submissions.is_eligible(submission)
    }
    excluded_team_ids = {
        None,
        *ranking.get_disqualified_team_ids(tx, source_round),
        *ranking.get_disqualified_team_ids(tx, final_round),
    }
    excluded_team_ids |= {
        submission.team_id
        for submission in _list_submissions(tx, final_round.id)
        if submission.state is not SubmissionState.CANCELLED
    }
    unresolved_ids = [
        str(submission.id)
        for submission in candidates
        if submission.state in UNRESOLVED_SUBMISSION_STATES
        and submission.disqualified is None
        and submission.team_id not in excluded_team_ids
        and chosen_by_team.get(submission.team_id, submission) is submission
    ]
    if unresolved_ids:
        raise ConflictError(
            f"Which submissions are carried over to {final_round.id} depends on submissions that "
            "have not finished: "
            f"{', '.join(unresolved_ids)}. Wait for them or cancel them. Any that failed with a "
            "platform error must be rerun, or else disqualified."
        )
    selected_submissions = [
        submission
        for team_id, submission in (counted_by_team | chosen_by_team).items()
        if team_id not in excluded_team_ids
    ]
    if pruned_ids := [
        str(submission.id)
        for submission in selected_submissions
        if not (submission.upload_id or submission.reference)
    ]:
        raise ConflictError(
            f"These submissions would be carried over to {final_round.id}, but their archives "
            "are no longer kept: "
            f"{', '.join(pruned_ids)}. Choose another submission for each team, or let the team "
            "submit the image again."
        )
    for submission in selected_submissions:
        copy = Submission(
            team_id=submission.team_id,
            source=submission.source,
            upload_id=submission.upload_id,
            reference=submission.reference,
        )
        submissions.enqueue_submission(tx, final_round, copy, submission.name, tx.now)
    _record_round_change(tx, final_round, "carry_over")


def disqualify_team(tx: Transaction, round_id: str, team_id: int, reason: str | None) -> None:
    """Disqualify a team from the round, or reinstate it if `reason` is None."""
    round_, team = tx.get_row(Round, round_id), tx.get_row(Team, team_id)
    tx.db.execute(delete(Disqualification).filter_by(round_id=round_id, team_id=team_id))
    if reason:
        tx.add_row(Disqualification(round_id=round_id, team_id=team_id, reason=reason))
    _record_round_change(
        tx, round_, "disqualify" if reason else "reinstate", team=team.name, reason=reason
    )


def has_started_shards(tx: Transaction, round_: Round) -> bool:
    """Return whether any shard job of `round_` has started."""
    shard_jobs = select(Job.id).filter_by(round_id=round_.id, kind=JobKind.SHARD)
    return tx.db.scalar(shard_jobs.where(Job.started_at.is_not(None)).limit(1)) is not None


def restart_unfinished_submissions(tx: Transaction, round_: Round) -> None:
    """Restart the unfinished submissions, whose jobs were planned for outdated settings."""
    for submission in _list_submissions(
        tx, round_.id, Submission.state.in_(UNFINISHED_SUBMISSION_STATES)
    ):
        pipeline.start_submission(tx, submission)


def _require_rescored(tx: Transaction, round_id: str, action: str) -> None:
    """Raise ConflictError, naming `action`, if any submission is waiting to be rescored."""
    is_score_cleared = Submission.result_folder.is_not(None) & Submission.scores.is_(None)
    awaits_rescore = Submission.state.in_(UNRESOLVED_SUBMISSION_STATES) & is_score_cleared
    if pending_count := len(_list_submissions(tx, round_id, awaits_rescore, is_not_disqualified())):
        raise ConflictError(
            f"The leaderboard is missing submissions that await rescoring ({pending_count}). "
            f"{action} it after they are scored."
        )


def _enqueue_rescoring(tx: Transaction, round_id: str, *conditions: ColumnElement[bool]) -> None:
    pipeline.enqueue_scoring(
        tx, submissions.list_rescorable_ids(tx, Submission.round_id == round_id, *conditions)
    )


def _list_submissions(
    tx: Transaction, round_id: str, *conditions: ColumnElement[bool]
) -> Sequence[Submission]:
    """Return the matching submissions without their `scores`, which dominate the load time."""
    query = select(Submission).filter_by(round_id=round_id).where(*conditions)
    return tx.db.scalars(query.options(defer(Submission.scores)).order_by(Submission.id)).all()


def _record_round_change(tx: Transaction, round_: Round, action: str, **details: object) -> None:
    """Invalidate the cached leaderboard of `round_`, and record `action` in the audit log."""
    round_.board_version += 1
    tx.record_audit_event(f"round.{action}", f"round {round_.id}", **details)
