"""A round's leaderboard, restricted to what the caller is allowed to see."""

from datetime import datetime
from itertools import chain
from typing import Any
from weakref import WeakKeyDictionary

from pydantic import BaseModel
from sqlalchemy import func, select

from duplex_sim.errors import InputError
from orchestrator.server.listening.score_source import (
    RatingsState,
    ScoreSource,
    get_judge_audit,
    get_score_source,
    is_not_disqualified,
)
from orchestrator.server.model.enums import UNRESOLVED_SUBMISSION_STATES
from orchestrator.server.services.ranking import (
    LeaderboardRow,
    compute_live_rows,
    compute_score_sort_key,
    get_frozen_rows,
)
from orchestrator.server.services.submission_views import can_see_scores
from orchestrator.server.store import Store, Transaction
from orchestrator.server.store.tables import Round, Submission
from scoring.audit.results import AuditSummary


class Leaderboard(BaseModel):
    """The leaderboard of one round, as the API returns it."""

    round_id: str
    version: int
    """A counter that increases with every change that could affect the leaderboard."""
    metric: str
    lower_is_better: bool
    ratings: RatingsState | None
    """The state of the listener ratings, or null if the suite has no rated dimensions."""
    is_provisional: bool
    """Whether `metric` replaces the round's own metric, which needs ratings that are pending."""
    stand_in: str | None
    """The model of the fallback judge, if its grades replace listener ratings."""
    judge_audit: AuditSummary | None
    hidden: bool
    """Whether the caller may not see scores yet, in which case `standings` is empty."""
    frozen_at: datetime | None
    """When the rows were frozen, or null if they are live."""
    published_at: datetime | None
    rescoring: int
    """The number of submissions with a pending rescore or rerun, which can change the rows."""
    metrics: list[str]
    scenarios: list[str]
    standings: list[LeaderboardRow]


_cache: WeakKeyDictionary[
    Store, dict[tuple[str, bool], tuple[int, ScoreSource, list[LeaderboardRow]]]
] = WeakKeyDictionary()
"""The leaderboard version, score source and rows, by store and by (round id, is frozen)."""


def get_leaderboard(
    tx: Transaction, round_id: str, sort: str | None = None, ascending: bool = False
) -> Leaderboard:
    """Return the round's leaderboard for the caller. Organisers always get the live one.

    `sort` names a metric or a scenario by which to order the rows. It does not change any rank.
    """
    round_ = tx.get_row(Round, round_id)
    is_hidden = not can_see_scores(tx.caller, round_)
    is_frozen = round_.frozen_at is not None and not tx.caller.is_organiser
    score_source, rows = ScoreSource(**round_.stored_spec["ranking"]), list[LeaderboardRow]()
    if not is_hidden:
        score_source, rows = _get_cached_rows(tx, round_, is_frozen)
    metrics = (round_.dataset or {}).get("metrics", [])
    scenarios = list(dict.fromkeys(chain.from_iterable(row.scenarios for row in rows)))
    if sort is not None and rows:
        if sort not in (*metrics, *scenarios):
            raise InputError(
                f"Cannot sort by {sort!r}. Sort by one of: {', '.join([*metrics, *scenarios])}."
            )
        rows = sorted(rows, key=lambda row: compute_score_sort_key(row.get_value(sort), ascending))
    rescoring_count_query = select(func.count()).where(
        Submission.state.in_(UNRESOLVED_SUBMISSION_STATES),
        Submission.round_id == round_.id,
        Submission.result_folder.is_not(None),
        is_not_disqualified(),
    )
    return Leaderboard(
        round_id=round_.id,
        version=round_.board_version,
        metric=score_source.metric,
        lower_is_better=score_source.lower_is_better,
        ratings=score_source.ratings,
        is_provisional=score_source.is_provisional,
        stand_in=score_source.judge,
        judge_audit=get_judge_audit(tx, round_.id, score_source.judge),
        hidden=is_hidden,
        frozen_at=round_.frozen_at if is_frozen else None,
        published_at=round_.published_at,
        rescoring=0 if is_hidden or is_frozen else tx.db.scalar(rescoring_count_query) or 0,
        metrics=metrics,
        scenarios=scenarios,
        standings=rows,
    )


def flatten_leaderboard(leaderboard: Leaderboard) -> list[dict[str, Any]]:
    """Return the rows of `leaderboard` as flat dictionaries, for export as a table."""
    flat_rows = []
    for row in leaderboard.standings:
        flat_row = row.model_dump(
            mode="json", exclude={"metrics", "intervals", "scenarios", "score"}
        )
        if row.kind is None:
            del flat_row["kind"]
        for name, value in row.metrics.items():
            low, high = row.intervals.get(name) or (None, None)
            flat_row |= {name: value, f"{name}_low": low, f"{name}_high": high}
        flat_rows.append(
            flat_row
            | {name: value for name, value in row.scenarios.items() if name not in flat_row}
        )
    return flat_rows


def _get_cached_rows(
    tx: Transaction, round_: Round, is_frozen: bool
) -> tuple[ScoreSource, list[LeaderboardRow]]:
    """Return the score source and rows, recomputing them only if the version has changed."""
    store_cache, key = _cache.setdefault(tx.store, {}), (round_.id, is_frozen)
    cached = store_cache.get(key)
    if cached is None or cached[0] != round_.board_version:
        if is_frozen:
            score_source = ScoreSource(**(round_.frozen_ranking or round_.stored_spec["ranking"]))
            cached = round_.board_version, score_source, get_frozen_rows(tx, round_)
        else:
            cached = (
                round_.board_version,
                get_score_source(tx, round_),
                compute_live_rows(tx, round_),
            )
        store_cache[key] = cached
    return cached[1:]
