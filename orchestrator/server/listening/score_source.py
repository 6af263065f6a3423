"""Selection of the kind of score that a round's leaderboard uses.

A ranking never mixes provisional scores, fallback judge grades and listener ratings.
"""

from collections.abc import Sequence
from typing import Any, Literal

from sqlalchemy import ColumnElement, and_, exists, select

from orchestrator.server.listening.rateable_replies import (
    list_rated_metrics,
    select_provisional_metric,
)
from orchestrator.server.model.specs import RankingSpec
from orchestrator.server.store import Transaction
from orchestrator.server.store.listening_tables import JudgeAudit, ListeningState, ListeningTest
from orchestrator.server.store.tables import Disqualification, Round, Submission
from scoring.audit.results import AuditSummary
from scoring.suite import AnySuite
from scoring.suites import list_suites

RatingsState = Literal["awaited", "stand_in", "in"]
"""The state of the listener ratings: pending ("awaited"), replaced by a fallback judge's grades
("stand_in"), or complete ("in").
"""


class ScoreSource(RankingSpec, frozen=True):
    """The ranking metric of a leaderboard, and the source of the metrics that need ratings.

    A frozen leaderboard stores its own copy.
    """

    ratings: RatingsState | None = None
    """The state of the listener ratings, or None if the suite has no rated dimensions."""
    is_provisional: bool = False
    """Whether `metric` replaces the round's own metric, which needs ratings that are pending."""
    from_ratings: tuple[str, ...] = ()
    """The names of the metrics that need listener ratings."""
    provisional_metric: str = ""
    """The metric on which all submissions can be compared, whether or not they are rated."""
    rated_entries: tuple[int, ...] = ()
    """The ids of the submissions whose scores include the listener ratings."""
    judge: str | None = None
    """The model of the fallback judge, if its grades replace listener ratings."""

    @property
    def ranks_only_rated(self) -> bool:
        """Whether only the submissions that listeners have rated get a rank."""
        return self.ratings == "in" and self.metric in self.from_ratings

    def list_withheld_metrics(self, submission_id: int) -> Sequence[str]:
        """Return the metrics to hide for a submission, because their values may come from a
        different source than those of the other submissions.
        """
        is_shown = self.ratings == "stand_in" or submission_id in self.rated_entries
        return () if is_shown else self.from_ratings


def get_score_source(tx: Transaction, round_: Round) -> ScoreSource:
    """Return the score source of the live leaderboard of `round_`.

    Ratings are complete when the listening test is closed and every shortlisted submission has been
    scored with them.
    """
    ranking, dimensions = round_.stored_spec["ranking"], get_rated_dimensions(round_)
    if not (dimensions and round_.dataset):
        return ScoreSource(**ranking)
    provisional_metric_name = select_provisional_metric(round_.dataset["metrics"], dimensions)
    rated_metrics = list_rated_metrics(round_.dataset["metrics"], dimensions)
    weights = dict(_get_suite_option(round_, "weights") or ())
    if not any(weights.get(name, 1) for name in dimensions):
        rated_metrics = [name for name in rated_metrics if name in dimensions]
    common_fields = ranking | {
        "from_ratings": rated_metrics,
        "provisional_metric": provisional_metric_name,
    }
    listening_test = tx.db.get(ListeningTest, round_.id)
    round_states = (
        select(ListeningState).join(Submission).where(ListeningState.round_id == round_.id)
    )
    if listening_test and listening_test.closed_at:
        shortlisted_states = tx.db.scalars(
            round_states.where(ListeningState.shortlisted.is_(True), is_not_disqualified())
        ).all()
        if all(
            listening_state.edition == listening_test.edition
            for listening_state in shortlisted_states
        ):
            return ScoreSource(
                **common_fields,
                ratings="in",
                rated_entries=[
                    listening_state.submission_id for listening_state in shortlisted_states
                ],
            )
    elif (judge := get_fallback_judge(round_)) and not tx.db.scalar(
        round_states.where(ListeningState.edition.is_not(None), is_not_disqualified()).limit(1)
    ):
        return ScoreSource(**common_fields, ratings="stand_in", judge=judge)
    if ranking["metric"] in rated_metrics:
        common_fields |= {
            "metric": provisional_metric_name,
            "lower_is_better": False,
            "is_provisional": True,
        }
    return ScoreSource(**common_fields, ratings="awaited")


def is_not_disqualified() -> ColumnElement[bool]:
    """Return the SQL condition that neither a submission nor its team is disqualified."""
    is_team_disqualified = exists().where(
        Disqualification.round_id == Submission.round_id,
        Disqualification.team_id == Submission.team_id,
    )
    return and_(Submission.disqualified.is_(None), ~is_team_disqualified)


def get_round_suite(round_: Round) -> AnySuite | None:
    """Return the suite of `round_`, or None until the spec names it or validation detects it."""
    return list_suites().get((round_.dataset or round_.stored_spec).get("suite") or "")


def get_rated_dimensions(round_: Round) -> Sequence[str]:
    """Return the dimensions that listeners rate in `round_`. The result can be empty."""
    return suite.rated_dimensions if (suite := get_round_suite(round_)) else ()


def get_fallback_judge(round_: Round) -> str | None:
    """Return the judge's model if its grades replace pending listener ratings, or else None."""
    judge = round_.spec.judge
    return judge.model if judge and _get_suite_option(round_, "stand_in") else None


def _get_suite_option(round_: Round, name: str) -> Any:
    """Return the round's value of the suite option `name`, or None if there is no such option."""
    suite = get_round_suite(round_)
    return getattr(suite.options(round_.spec.options), name, None) if suite else None


def get_judge_audit(tx: Transaction, round_id: str, judge: str | None) -> AuditSummary | None:
    """Return the round's judge audit if it is an audit of the model `judge`, or else None.

    An audit of an earlier judge does not apply to the judge that has replaced it.
    """
    stored_audit = tx.db.get(JudgeAudit, round_id) if judge else None
    summary = AuditSummary.model_validate(stored_audit.summary) if stored_audit else None
    return summary if summary and summary.judge_model == judge else None
