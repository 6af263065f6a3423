"""This module implements the organiser's operations on a listening test."""

import secrets
from collections.abc import Sequence
from typing import Annotated, Self

from pydantic import BaseModel, Field, model_validator
from sqlalchemy import delete, select

from duplex_sim.errors import InputError
from orchestrator.server.listening import clip_sync
from orchestrator.server.listening.assignment import list_clip_coverage
from orchestrator.server.listening.score_source import get_rated_dimensions, is_not_disqualified
from orchestrator.server.model.enums import (
    UNFINISHED_SUBMISSION_STATES,
    UNRESOLVED_SUBMISSION_STATES,
    UserRole,
)
from orchestrator.server.model.errors import ConflictError, NotFoundError
from orchestrator.server.model.specs import StrictModel
from orchestrator.server.queue import pipeline
from orchestrator.server.services import accounts, ranking
from orchestrator.server.services.accounts import Invitation
from orchestrator.server.store import Transaction
from orchestrator.server.store.listening_tables import (
    JudgeAudit,
    ListeningState,
    ListeningTest,
    Rater,
)
from orchestrator.server.store.tables import Round, Submission, User
from scoring.audit.results import parse_summary
from scoring.ratings.spreadsheet import normalize_rater_name

DEFAULT_DIALOGUE_COUNT = 30
DEFAULT_RATINGS_PER_CLIP = 3


class ListeningTestSettings(StrictModel, frozen=True):
    """The requested settings of a listening test.

    Omitted fields keep their values. By default, a new test shortlists every counted submission.
    """

    top: int | None = Field(default=None, ge=1, le=100_000)
    """The worst rank to shortlist. The baselines are shortlisted too."""
    entries: list[Annotated[int, Field(ge=1, lt=2**31)]] | None = Field(
        default=None, min_length=1, max_length=10_000
    )
    """The ids of the submissions to shortlist, as an alternative to `top`."""
    dialogues: int | None = Field(default=None, ge=1, le=100_000)
    """The number of dialogues to rate in each language."""
    ratings_per_clip: int | None = Field(default=None, ge=1, le=100)

    @model_validator(mode="after")
    def _validate_shortlist(self) -> Self:
        if self.top and self.entries:
            raise ValueError("specify top or entries, not both")
        return self


class RaterEnrolment(BaseModel):
    """The result of enrolling a rater in a round."""

    rater_id: int
    invitation: Invitation | None
    """The invitation is null if the rater already has an account."""


def get_rated_round(tx: Transaction, round_id: str) -> Round:
    """Return the round `round_id`, or raise ConflictError if listeners do not rate its suite."""
    round_ = tx.get_row(Round, round_id)
    if not get_rated_dimensions(round_):
        raise ConflictError(f"The round {round_id} has no suite that listeners rate.")
    return round_


def get_open_test(tx: Transaction, round_id: str) -> ListeningTest:
    """Return the round's listening test, or raise ConflictError if it is missing or closed."""
    test = tx.db.get(ListeningTest, get_rated_round(tx, round_id).id)
    if test is None:
        raise ConflictError(
            f"The round {round_id} has no listening test yet. Select a shortlist first."
        )
    _require_open(test)
    return test


def configure_test(tx: Transaction, round_id: str, settings: ListeningTestSettings) -> None:
    """Create or update a listening test. Ratings that it no longer needs are kept but ignored."""
    round_, test = get_rated_round(tx, round_id), tx.db.get(ListeningTest, round_id)
    _require_open(test)
    if test is None or settings.top or settings.entries:
        _select_shortlist(tx, round_, settings)
    test = test or ListeningTest(round_id=round_id, secret=secrets.token_hex(16))
    test.dialogues = settings.dialogues or test.dialogues or DEFAULT_DIALOGUE_COUNT
    test.ratings_per_clip = (
        settings.ratings_per_clip or test.ratings_per_clip or DEFAULT_RATINGS_PER_CLIP
    )
    clip_sync.sync_clips(tx, tx.add_row(test))
    tx.record_audit_event(
        "listening.plan",
        f"round {round_id}",
        entries=[state.submission_id for state in clip_sync.list_shortlisted_states(tx, test)],
        dialogues=test.dialogues,
        ratings_per_clip=test.ratings_per_clip,
    )


def list_blockers(tx: Transaction, test: ListeningTest) -> list[str]:
    """List what prevents closing `test` or, once it is closed, finalizing the leaderboard."""
    eligible = select(Submission.id).where(
        Submission.round_id == test.round_id, is_not_disqualified()
    )
    counted_ids = ranking.list_counted_submission_ids(tx, tx.get_row(Round, test.round_id))
    unreviewed = select(ListeningState.submission_id).where(
        ListeningState.submission_id.in_(counted_ids), ListeningState.shortlisted.is_(None)
    )
    blockers = []
    if unreviewed_ids := sorted(tx.db.scalars(unreviewed)):
        blockers.append(
            "The leaderboard has changed since the shortlist was selected, so the shortlist "
            f"omits these submissions: {_format_ids(unreviewed_ids)}. "
            f"{'Reopen the test and select' if test.closed_at else 'Select'} the shortlist "
            "again, with or without them."
        )
    if test.closed_at:
        unscored = eligible.join(
            ListeningState, ListeningState.submission_id == Submission.id
        ).where(
            ListeningState.shortlisted.is_(True),
            ListeningState.edition.is_distinct_from(test.edition),
            Submission.state.not_in(UNFINISHED_SUBMISSION_STATES),
        )
        unscored_ids = sorted(tx.db.scalars(unscored))
        message = (
            "Scoring with the ratings did not finish. "
            f"Rescore these submissions: {_format_ids(unscored_ids)}."
        )
        return [message, *blockers] if unscored_ids else blockers
    has_new_run = Submission.recordings_folder.is_distinct_from(Submission.result_folder)
    is_unresolved = Submission.state.in_(UNRESOLVED_SUBMISSION_STATES) | (
        has_new_run & Submission.scores.is_not(None)
    )
    unresolved_ids = sorted(tx.db.scalars(eligible.where(is_unresolved)))
    if unresolved_ids:
        blockers.append(
            f"These submissions have not finished: {_format_ids(unresolved_ids)}. Wait for them "
            "or cancel them. "
            "Any that failed with a platform error must be rerun or rescored, or else disqualified."
        )
    if incomplete_clip_count := sum(
        coverage.rating_count < test.ratings_per_clip
        for coverage in list_clip_coverage(tx, test.round_id)
    ):
        blockers.append(
            f"Clips with fewer than {test.ratings_per_clip} ratings: {incomplete_clip_count:,}. "
            "Wait for the "
            "raters, invite more, or reduce ratings_per_clip or dialogues."
        )
    return blockers


def close_test(tx: Transaction, round_id: str) -> None:
    """Close the listening test to new ratings, and score the shortlist with its ratings."""
    test, round_ = get_open_test(tx, round_id), tx.get_row(Round, round_id)
    if blockers := list_blockers(tx, test):
        raise ConflictError("\n".join(blockers))
    counted_ids = set(ranking.list_counted_submission_ids(tx, round_))
    test.closed_at, test.edition = tx.now, test.edition + 1
    for state in clip_sync.list_shortlisted_states(tx, test):
        if state.submission_id not in counted_ids:
            # The submission is disqualified, so its clips may lack ratings.
            state.shortlisted = None
    clip_sync.sync_clips(tx, test)
    # All counted submissions are rescored. Otherwise a submission's state would reveal to a team in
    # a hidden round whether it was shortlisted.
    pipeline.enqueue_scoring(tx, sorted(counted_ids))
    round_.board_version += 1
    tx.record_audit_event("listening.close", f"round {round_id}")


def reopen_test(tx: Transaction, round_id: str) -> None:
    """Reopen the round's listening test if it is closed, and rescore the affected submissions."""
    round_, test = get_rated_round(tx, round_id), tx.db.get(ListeningTest, round_id)
    if test and test.closed_at:
        pipeline.enqueue_scoring(tx, clip_sync.reopen_listening_test(tx, test))
        round_.board_version += 1


def enrol_rater(
    tx: Transaction, round_id: str, language: str, name: str | None, user_id: int | None
) -> RaterEnrolment:
    """Invite a new rater called `name`, or enrol the existing user `user_id`.

    A rater with the name of a revoked rater takes over that rater's ratings.
    """
    get_rated_round(tx, round_id)
    if (name is None) == (user_id is None):
        raise InputError("Specify either a new rater's name or an existing rater's user_id.")
    invitation = accounts.invite_user(tx, UserRole.RATER, name, None) if name else None
    user = tx.get_row(User, invitation.user.id if invitation else user_id)
    if user.role is not UserRole.RATER or user.revoked_at:
        raise InputError(f"User {user.id} is not a rater.")
    rater = get_or_create_rater(tx, round_id, language, user.name)
    if rater.user and not rater.user.revoked_at:
        raise ConflictError(
            f"{rater.name} is a rater of {language} already, as user {rater.user_id}. Choose "
            "another name. If their token is lost, revoke that user and invite the name again."
        )
    rater.user = user
    tx.record_audit_event(
        "rater.enrol", f"rater {rater.id}", round=round_id, language=language, user=user.id
    )
    return RaterEnrolment(rater_id=rater.id, invitation=invitation)


def get_or_create_rater(tx: Transaction, round_id: str, language: str, name: str) -> Rater:
    """Return the rater `name` of the round and language, creating it if necessary."""
    columns = {
        "round_id": round_id,
        "language": language,
        "folded_name": normalize_rater_name(name),
    }
    return tx.db.scalar(select(Rater).filter_by(**columns)) or tx.add_row(
        Rater(name=name, **columns)
    )


def set_rater_exclusion(tx: Transaction, round_id: str, rater_id: int, reason: str | None) -> None:
    """Exclude a rater's ratings without deleting them, or reinstate them if `reason` is None."""
    rater = tx.get_row(Rater, rater_id)
    if rater.round_id != round_id:
        raise NotFoundError(f"The round {round_id} has no rater {rater_id}.")
    _require_open(tx.db.get(ListeningTest, round_id))
    rater.excluded = reason
    action = "exclude" if reason else "reinstate"
    tx.record_audit_event(f"rater.{action}", f"rater {rater.id}", name=rater.name, reason=reason)


def attach_audit(tx: Transaction, round_id: str, text: str | None) -> None:
    """Attach the audit.json content `text` to the round, or remove the audit if it is None."""
    judge, summary = get_rated_round(tx, round_id).spec.judge, parse_summary(text) if text else None
    tx.db.execute(delete(JudgeAudit).filter_by(round_id=round_id))
    if summary:
        if judge is None or summary.judge_model != judge.model:
            raise InputError(
                f"This is an audit of {summary.judge_model}, and the round's judge is "
                f"{judge.model if judge else 'not set'}. Attach an audit of the round's judge."
            )
        tx.add_row(JudgeAudit(round_id=round_id, summary=summary.model_dump(mode="json")))
    findings = [headline.finding for headline in summary.headlines] if summary else None
    tx.record_audit_event("round.judge_audit", f"round {round_id}", findings=findings)


def _select_shortlist(tx: Transaction, round_: Round, settings: ListeningTestSettings) -> None:
    ranks = {row.submission_id: row.rank for row in ranking.compute_live_rows(tx, round_)}
    if not ranks:
        raise ConflictError(f"No submission to {round_.id} has been scored yet.")
    if unknown_ids := sorted(set(settings.entries or ()) - set(ranks)):
        raise InputError(
            f"These submissions are not on the round's leaderboard: {_format_ids(unknown_ids)}."
        )
    max_rank = settings.top or len(ranks)
    selected_ids = set(
        settings.entries
        or (submission_id for submission_id, rank in ranks.items() if (rank or 0) <= max_rank)
    )
    for state in tx.db.scalars(select(ListeningState).filter_by(round_id=round_.id)):
        submission_id = state.submission_id
        state.shortlisted = submission_id in selected_ids if submission_id in ranks else None


def _require_open(test: ListeningTest | None) -> None:
    if test and test.closed_at:
        raise ConflictError(
            "The listening test is closed, and scores depend on it. Reopen it first."
        )


def _format_ids(ids: Sequence[int]) -> str:
    return ", ".join(map(str, ids))
