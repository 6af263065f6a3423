"""The pages that list and show submissions.

A team sees only its own submissions. An organiser sees those of all teams, and can submit
baselines.
"""

from collections.abc import Collection

from fastapi import APIRouter, Request, Response

from orchestrator.server.api.authorization import (
    OptionalRecordId,
    RecordId,
    RoundId,
    StoreDependency,
    SubmitterCaller,
)
from orchestrator.server.listening.score_source import get_round_suite
from orchestrator.server.services import challenges, submission_views
from orchestrator.server.services.challenges import RoundView
from orchestrator.server.store import Transaction
from orchestrator.server.store.tables import Round
from orchestrator.server.web.rendering import render_page
from scoring.statistics import Interval

router = APIRouter(include_in_schema=False)

SUBMISSIONS_PER_PAGE = 50


@router.get("/entries")
def show_submissions(
    request: Request,
    store: StoreDependency,
    caller: SubmitterCaller,
    team_id: OptionalRecordId = None,
    before: OptionalRecordId = None,
) -> Response:
    with store.begin_read(caller) as tx:
        return render_page(
            request, "submissions.html", 200, **_build_list_context(tx, None, team_id, before)
        )


@router.get("/rounds/{round_id}/entries")
def show_round_submissions(
    request: Request,
    store: StoreDependency,
    caller: SubmitterCaller,
    round_id: RoundId,
    before: OptionalRecordId = None,
) -> Response:
    with store.begin_read(caller) as tx:
        round_, list_context = (
            challenges.get_round(tx, round_id),
            _build_list_context(tx, round_id, None, before),
        )
    return render_page(request, "round_submissions.html", 200, round=round_, **list_context)


@router.get("/submissions/{submission_id}")
def show_submission(
    request: Request, store: StoreDependency, caller: SubmitterCaller, submission_id: RecordId
) -> Response:
    with store.begin_read(caller) as tx:
        submission = submission_views.get_submission(tx, submission_id)
        scenario_scales = (
            _get_scenario_scales(
                tx.get_row(Round, submission.round_id), submission.scores.scenarios
            )
            if submission.scores
            else {}
        )
        return render_page(
            request,
            "submission.html",
            submission=submission,
            rounds_by_id=_get_rounds_by_id(tx),
            scenario_scales=scenario_scales,
        )


@router.get("/submissions/{submission_id}/logs")
def show_logs(
    request: Request, store: StoreDependency, caller: SubmitterCaller, submission_id: RecordId
) -> Response:
    """Render the container logs of a submission.

    They are not part of the submission's page, because the browser polls that page and logs can
    be several megabytes in size.
    """
    with store.begin_read(caller) as tx:
        submission = submission_views.get_submission(tx, submission_id)
        return render_page(
            request,
            "logs.html",
            submission=submission,
            logs=submission_views.read_logs(tx, submission_id),
        )


def _get_scenario_scales(
    round_: Round, scenarios: Collection[str]
) -> dict[str, tuple[str, Interval | None]]:
    """Return the name of each scenario's primary measure, with its bounds if it has any."""
    suite = get_round_suite(round_)
    if suite is None:
        return {}
    options = suite.options(round_.spec.options)
    measures = suite.measures([], options)
    primary_measures = {scenario: suite.headline(scenario, options) for scenario in scenarios}
    return {
        scenario: (
            measure_name,
            (0, 100) if measures[measure_name].is_rate else measures[measure_name].bounds,
        )
        for scenario, measure_name in primary_measures.items()
    }


def _build_list_context(
    tx: Transaction, round_id: str | None, team_id: int | None, before: int | None
) -> dict[str, object]:
    """Return the template variables for one page of submission_list.html."""
    submissions = submission_views.list_submissions(
        tx, round_id, team_id, before, SUBMISSIONS_PER_PAGE + 1
    )
    scored_round_ids = {submission.round_id for submission in submissions if submission.scores}
    return {
        "ranking_metrics": {
            scored_id: tx.get_row(Round, scored_id).spec.ranking.metric
            for scored_id in scored_round_ids
        },
        "submissions": submissions[:SUBMISSIONS_PER_PAGE],
        "has_older": len(submissions) > SUBMISSIONS_PER_PAGE,
        "team_id": team_id,
        "rounds_by_id": _get_rounds_by_id(tx),
    }


def _get_rounds_by_id(tx: Transaction) -> dict[str, RoundView]:
    return {
        round_.id: round_
        for challenge in challenges.list_challenges(tx)
        for round_ in challenge.rounds
    }
