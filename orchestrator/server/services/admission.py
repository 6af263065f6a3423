"""Admission of submissions to a round, according to its schedule and the team's quota."""

from datetime import datetime, timedelta
from typing import Literal

from pydantic import BaseModel
from sqlalchemy import select

from orchestrator.server.model.errors import ConflictError, ForbiddenError
from orchestrator.server.model.specs import RoundSpec, format_utc
from orchestrator.server.store import Transaction
from orchestrator.server.store.tables import Disqualification, Round, Submission

QUOTA_WINDOW = timedelta(days=1)

RoundPhase = Literal["upcoming", "open", "closed"]


class RemainingQuota(BaseModel):
    """A team's remaining quota. A submission that is still being checked counts as used."""

    today: int
    """The number of submissions that remain in the sliding window of 24 hours."""
    total: int | None
    """The number of submissions that remain in the round, or None if there is no limit."""
    attempts_today: int
    """The remainder of `Quota.attempts_per_day`, which also counts rejected images."""
    refusal: str | None
    """The reason why the team cannot submit now, or None if it can."""


def get_round_phase(spec: RoundSpec, timestamp: datetime) -> RoundPhase:
    """Return whether the round of `spec` is upcoming, open or closed at `timestamp`."""
    if spec.opens and timestamp < spec.opens:
        return "upcoming"
    return "closed" if spec.deadline and timestamp > spec.deadline else "open"


def get_remaining_quota(tx: Transaction, round_: Round, timestamp: datetime) -> RemainingQuota:
    """Return the quota that the caller's team has left in `round_` at `timestamp`."""
    spec, quota = round_.spec, round_.spec.quota
    submissions = tx.db.execute(
        select(Submission.received_at, Submission.uses_quota, Submission.is_attempt)
        .filter_by(round_id=round_.id, team_id=tx.caller.team_id)
        .order_by(Submission.received_at)
    ).all()
    quota_timestamps = [
        submission.received_at for submission in submissions if submission.uses_quota
    ]
    recent_quota_timestamps = [
        received_at for received_at in quota_timestamps if received_at > timestamp - QUOTA_WINDOW
    ]
    recent_attempt_timestamps = [
        submission.received_at
        for submission in submissions
        if submission.is_attempt and submission.received_at > timestamp - QUOTA_WINDOW
    ]
    disqualification = tx.db.get(Disqualification, (round_.id, tx.caller.team_id))
    phase, rejection_reason = get_round_phase(spec, timestamp), None
    if disqualification:
        rejection_reason = f"Your team is disqualified from this round: {disqualification.reason}"
    elif spec.entries_from:
        rejection_reason = (
            "This round does not accept new submissions. It takes each team's chosen submission "
            f"from the round {spec.entries_from}."
        )
    elif phase == "upcoming" and spec.opens:
        rejection_reason = f"This round opens at {format_utc(spec.opens)}."
    elif phase == "closed" and spec.deadline:
        rejection_reason = f"This round closed at {format_utc(spec.deadline)}."
    elif quota.total is not None and len(quota_timestamps) >= quota.total:
        rejection_reason = f"Your team has used all {quota.total} of its submissions in this round."
    elif len(recent_quota_timestamps) >= quota.per_day:
        retry_at = format_utc(recent_quota_timestamps[-quota.per_day] + QUOTA_WINDOW)
        rejection_reason = (
            f"Your team has used its daily quota of {quota.per_day}. "
            f"You can submit again at {retry_at}."
        )
    elif len(recent_attempt_timestamps) >= quota.attempts_per_day:
        retry_at = format_utc(recent_attempt_timestamps[-quota.attempts_per_day] + QUOTA_WINDOW)
        rejection_reason = (
            f"Your team has reached its limit of {quota.attempts_per_day} attempts a day. "
            f"You can submit again at {retry_at}. Until then, test the image with arena evaluate."
        )
    return RemainingQuota(
        today=max(0, quota.per_day - len(recent_quota_timestamps)),
        total=None if quota.total is None else max(0, quota.total - len(quota_timestamps)),
        attempts_today=max(0, quota.attempts_per_day - len(recent_attempt_timestamps)),
        refusal=rejection_reason,
    )


def check_admission(tx: Transaction, round_: Round, timestamp: datetime) -> None:
    """Raise an error unless the caller may submit to `round_` at `timestamp`.

    An organiser's submissions are baselines, to which neither the schedule nor the quota applies.
    """
    if tx.caller.is_organiser:
        return
    if tx.caller.team_id is None:
        raise ForbiddenError("Only teams and organisers can submit.")
    if rejection_reason := get_remaining_quota(tx, round_, timestamp).refusal:
        raise ConflictError(rejection_reason)
