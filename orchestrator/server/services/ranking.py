"""Selection of each team's counted submission, and computation of ranks and tie groups."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Any, Literal
from weakref import WeakKeyDictionary

import numpy as np
from sqlalchemy import Row, SQLColumnExpression, Text, cast, func, select

from orchestrator.server.listening.score_source import ScoreSource, get_score_source
from orchestrator.server.services.submission_views import SubmissionScores
from orchestrator.server.store import Store, Transaction
from orchestrator.server.store.listening_tables import ListeningState
from orchestrator.server.store.tables import (
    RANKABLE_CONDITION,
    Disqualification,
    Round,
    Submission,
    Team,
)
from scoring.pipeline.comparison import SIGNIFICANCE_LEVEL
from scoring.statistics import compute_p_value

ScoreKind = Literal["provisional", "stand_in", "listeners", "unrated"]
"""The source of a score: a provisional metric, a fallback judge, listener ratings, or none."""
_SubmissionRow = Row[*tuple[Any, ...]]


class LeaderboardRow(SubmissionScores, frozen=True):
    """One row of a leaderboard: the counted submission of a team, or a baseline."""

    rank: int | None = None
    """The rank, which equal scores share. Baselines and unrated submissions have none."""
    tie_group: int | None = None
    """The number of the row's tie group.

    No row of a group is significantly worse than the group's best row, according to a paired test.
    """
    team_id: int | None
    team: str
    baseline: bool
    submission_id: int
    received_at: datetime
    score: float | None
    kind: ScoreKind | None = None
    """The source of the score, if the round's metric needs listener ratings."""

    def get_value(self, metric_or_scenario: str) -> float | None:
        """Return the value of a metric or the success rate of a scenario, or None if unknown."""
        return self.metrics.get(metric_or_scenario, self.scenarios.get(metric_or_scenario))


@dataclass(frozen=True, eq=False)
class _Contender:
    """A leaderboard row and the bootstrap resamples of its score. It is hashed by identity."""

    row: LeaderboardRow
    """The row, without a rank or a tie group."""
    resamples: bytes | None


@dataclass(frozen=True)
class _RankingCache:
    """The intermediate results of a round's last ranking.

    A new score changes only one submission, so the next ranking can reuse the rest.
    """

    score_source: ScoreSource
    contenders: dict[_SubmissionRow, _Contender]
    """The contenders, keyed by the database rows from which they were built.

    The key has no resamples, because its result directory changes whenever they change.
    """
    is_significantly_worse: dict[tuple[_Contender, _Contender], bool]
    """For each tested (contender, leader) pair, whether the contender is significantly worse."""


_ranking_caches: WeakKeyDictionary[Store, dict[str, _RankingCache]] = WeakKeyDictionary()


def list_counted_submission_ids(tx: Transaction, round_: Round) -> list[int]:
    """Return the ids of each team's best or latest scored submission, and each baseline's latest.

    Once listener ratings are complete, a team's rated submission takes precedence.
    """
    scored_submissions = select(Submission.id).where(
        Submission.round_id == round_.id, RANKABLE_CONDITION
    )
    score_source = get_score_source(tx, round_)
    latest_first = (Submission.received_at.desc(), Submission.id.desc())
    order: Sequence[SQLColumnExpression[Any]]
    if round_.spec.counts == "latest":
        order = latest_first
    elif score_source.is_provisional or score_source.ranks_only_rated:
        # Only some submissions are ever rated, so a team's submissions are compared by the
        # provisional metric, which all of them have.
        provisional_score = Submission.scores["metrics"][score_source.provisional_metric].as_float()
        order = provisional_score.desc().nulls_last(), Submission.received_at, Submission.id
    else:
        best_first = (
            Submission.score.asc() if score_source.lower_is_better else Submission.score.desc()
        )
        order = best_first.nulls_last(), Submission.received_at, Submission.id
    rated_first = (
        [Submission.id.in_(score_source.rated_entries).desc()]
        if score_source.ranks_only_rated
        else []
    )
    team_submission = (
        scored_submissions.where(Submission.team_id == Team.id)
        .order_by(*rated_first, *order)
        .limit(1)
    )
    submission_per_team = select(team_submission.scalar_subquery()).select_from(Team)
    team_submission_ids = tx.db.scalars(
        submission_per_team.where(Team.id.not_in(get_disqualified_team_ids(tx, round_)))
    )
    baselines = tx.db.execute(
        scored_submissions.add_columns(Submission.name)
        .where(Submission.team_id.is_(None))
        .order_by(*rated_first, *latest_first)
    ).all()
    return [
        *filter(None, team_submission_ids),
        *{name: submission_id for submission_id, name in reversed(baselines)}.values(),
    ]


def get_disqualified_team_ids(tx: Transaction, round_: Round) -> set[int]:
    """Return the ids of the teams that are disqualified from `round_`."""
    return set(tx.db.scalars(select(Disqualification.team_id).filter_by(round_id=round_.id)))


def compute_live_rows(tx: Transaction, round_: Round) -> list[LeaderboardRow]:
    """Compute the current leaderboard rows of `round_`, in rank order and with tie groups."""
    score_source, caches_by_round = (
        get_score_source(tx, round_),
        _ranking_caches.setdefault(tx.store, {}),
    )
    previous_cache = caches_by_round.get(round_.id)
    if previous_cache is None or previous_cache.score_source != score_source:
        previous_cache = _RankingCache(score_source, {}, {})
    cache = _RankingCache(score_source, _load_contenders(tx, round_, previous_cache), {})
    sorted_contenders = sorted(
        cache.contenders.values(),
        key=lambda contender: _get_row_sort_key(contender.row, score_source),
    )
    tie_groups: list[int | None] = []
    tie_group, leader = 0, None
    for contender in sorted_contenders:
        if contender.row.score is None or not contender.resamples:
            tie_groups.append(None)
            continue
        if leader:
            cached_result = previous_cache.is_significantly_worse.get(pair := (contender, leader))
            cache.is_significantly_worse[pair] = (
                _is_significantly_worse(*pair) if cached_result is None else cached_result
            )
        if leader is None or cache.is_significantly_worse[contender, leader]:
            tie_group, leader = tie_group + 1, contender
        tie_groups.append(tie_group)
    caches_by_round[round_.id] = cache
    return _assign_ranks([contender.row for contender in sorted_contenders], tie_groups)


def get_frozen_rows(tx: Transaction, round_: Round) -> list[LeaderboardRow]:
    """Return the frozen leaderboard rows of `round_`. Only a disqualification changes them."""
    stored_rows = [
        LeaderboardRow.model_validate(stored_row) for stored_row in round_.frozen_board or []
    ]
    disqualified_query = select(Submission.id).where(
        Submission.id.in_([row.submission_id for row in stored_rows]),
        Submission.disqualified.is_not(None),
    )
    disqualified_submission_ids = set(tx.db.scalars(disqualified_query))
    disqualified_team_ids = get_disqualified_team_ids(tx, round_)
    remaining_rows = [
        row
        for row in stored_rows
        if row.submission_id not in disqualified_submission_ids
        and row.team_id not in disqualified_team_ids
    ]
    return _assign_ranks(remaining_rows, [row.tie_group for row in remaining_rows])


def compute_score_sort_key(value: float | None, ascending: bool) -> tuple[bool, float]:
    """Return a sort key for `value` that puts None last in both directions."""
    return value is None, (value or 0) * (1 if ascending else -1)


def _load_contenders(
    tx: Transaction, round_: Round, previous_cache: _RankingCache
) -> dict[_SubmissionRow, _Contender]:
    """Load a contender for each counted submission, reusing those that are in `previous_cache`."""
    rows = tx.db.execute(
        select(
            Submission.id,
            Submission.team_id,
            func.coalesce(Team.name, Submission.name).label("team"),
            Submission.received_at,
            Submission.score,
            cast(Submission.scores, Text).label("scores"),
            Submission.result_folder,
        )
        .outerjoin(Team)
        .where(Submission.id.in_(list_counted_submission_ids(tx, round_)))
    ).all()
    id_column, resamples_column = Submission.id, Submission.resamples
    if previous_cache.score_source.is_provisional:
        id_column, resamples_column = ListeningState.submission_id, ListeningState.resamples
    uncached_ids = [row.id for row in rows if row not in previous_cache.contenders]
    resamples_by_id = dict(
        tx.db.execute(select(id_column, resamples_column).where(id_column.in_(uncached_ids))).all()
    )
    return {
        row: previous_cache.contenders.get(row)
        or _Contender(_build_row(row, previous_cache.score_source), resamples_by_id.get(row.id))
        for row in rows
    }


def _build_row(submission: _SubmissionRow, score_source: ScoreSource) -> LeaderboardRow:
    """Build the unranked leaderboard row of `submission`."""
    scores = SubmissionScores.model_validate_json(submission.scores)
    withheld_metrics, score = (
        dict.fromkeys(score_source.list_withheld_metrics(submission.id)),
        submission.score,
    )
    kind: ScoreKind | None = None
    if score_source.is_provisional:
        kind, score = "provisional", scores.metrics[score_source.metric]
    elif score_source.metric in withheld_metrics:
        kind, score = "unrated", None
    elif score_source.metric in score_source.from_ratings:
        kind = "stand_in" if score_source.judge else "listeners"
    return LeaderboardRow(
        metrics=scores.metrics | withheld_metrics,
        intervals=scores.intervals | withheld_metrics,
        scenarios=scores.scenarios,
        team_id=submission.team_id,
        team=submission.team,
        baseline=submission.team_id is None,
        submission_id=submission.id,
        received_at=submission.received_at,
        score=score,
        kind=kind,
    )


def _get_row_sort_key(row: LeaderboardRow, score_source: ScoreSource) -> tuple[object, ...]:
    """Return the sort key of `row`. Unrated rows are ordered by their provisional metric."""
    provisional_score = (
        row.metrics.get(score_source.provisional_metric) if row.kind == "unrated" else 0
    )
    return (
        compute_score_sort_key(row.score, score_source.lower_is_better),
        compute_score_sort_key(provisional_score, False),
        row.received_at,
        row.submission_id,
    )


def _is_significantly_worse(contender: _Contender, leader: _Contender) -> bool:
    """Return whether `contender` differs significantly from `leader` in a paired bootstrap test.

    `leader` is the best row of the current tie group, so `contender` is never better.
    """
    contender_resamples, leader_resamples = (
        np.frombuffer(operand.resamples or b"", "<f4").astype(float)
        for operand in (contender, leader)
    )
    return (compute_p_value(leader_resamples - contender_resamples) or 0) < SIGNIFICANCE_LEVEL


def _assign_ranks(
    rows: Sequence[LeaderboardRow], tie_groups: Sequence[int | None]
) -> list[LeaderboardRow]:
    """Return copies of the sorted `rows` with their ranks and tie groups set."""
    scores = [row.score for row in rows if not row.baseline and row.kind != "unrated"]
    ranks = {score: position for position, score in reversed(list(enumerate(scores, 1)))}
    return [
        row.model_copy(
            update={
                "rank": None if row.baseline or row.kind == "unrated" else ranks[row.score],
                "tie_group": tie_group,
            }
        )
        for row, tie_group in zip(rows, tie_groups, strict=True)
    ]
