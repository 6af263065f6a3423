"""The pages of the organiser's console, and the jobs page, which operators can also open."""

import io
from typing import Annotated

from fastapi import APIRouter, Path, Query, Request, Response
from ruamel.yaml import YAML
from sqlalchemy import select

from orchestrator.server.api.authorization import (
    OperatorCaller,
    OptionalRecordId,
    OrganiserCaller,
    RoundId,
    StoreDependency,
)
from orchestrator.server.model.enums import CredentialKind
from orchestrator.server.model.specs import (
    NO_CONTROL_CHARACTERS_PATTERN,
    SLUG_PATTERN,
    ChallengeSpec,
    RoundSpec,
)
from orchestrator.server.services import accounts, audit_log, challenges
from orchestrator.server.services.challenges import ChallengeView
from orchestrator.server.services.queue_status import get_queue_overview
from orchestrator.server.store import Transaction
from orchestrator.server.store.tables import Challenge, Round
from orchestrator.server.web.rendering import render_page
from scoring.suites import list_suites

router = APIRouter(include_in_schema=False)

EVENTS_PER_PAGE = USERS_PER_PAGE = 50

DEFAULT_ROUND_SPEC = RoundSpec(id="development", dataset="demo")
"""The initial values of the form that creates a round."""


@router.get("/console")
def show_console(request: Request, store: StoreDependency, caller: OrganiserCaller) -> Response:
    with store.begin_read(caller) as tx:
        return render_page(request, "console.html", challenges=challenges.list_challenges(tx))


@router.get("/console/new")
def show_new_challenge_form(
    request: Request, store: StoreDependency, caller: OrganiserCaller
) -> Response:
    example_yaml = _format_yaml(
        ChallengeSpec(id="my-challenge", title="My challenge", rounds=[DEFAULT_ROUND_SPEC])
    )
    with store.begin_read(caller) as tx:
        choices = _list_form_choices(tx)
    return render_page(
        request,
        "new_challenge.html",
        spec=DEFAULT_ROUND_SPEC,
        yaml_text=example_yaml,
        choices=choices,
    )


@router.get("/console/challenges/{challenge_id}")
def show_challenge_form(
    request: Request,
    store: StoreDependency,
    caller: OrganiserCaller,
    challenge_id: Annotated[str, Path(pattern=SLUG_PATTERN)],
) -> Response:
    with store.begin_read(caller) as tx:
        challenge, choices = challenges.get_challenge(tx, challenge_id), _list_form_choices(tx)
    return render_page(
        request,
        "edit_challenge.html",
        challenge=challenge,
        base_json=_build_base_json(challenge, []),
        spec=DEFAULT_ROUND_SPEC,
        yaml_text=_format_yaml(
            _build_challenge_spec(challenge, [round_.id for round_ in challenge.rounds])
        ),
        choices=choices,
    )


@router.get("/console/rounds/{round_id}")
def show_round_form(
    request: Request, store: StoreDependency, caller: OrganiserCaller, round_id: RoundId
) -> Response:
    with store.begin_read(caller) as tx:
        round_ = challenges.get_round(tx, round_id)
        challenge, choices = (
            challenges.get_challenge(tx, round_.challenge_id),
            _list_form_choices(tx),
        )
        team_names = accounts.get_team_names(tx)
    base_json = _build_base_json(challenge, [round_id])
    return render_page(
        request,
        "edit_round.html",
        round=round_,
        base_json=base_json,
        team_names=team_names,
        choices=choices,
    )


@router.get("/console/people")
def show_users(
    request: Request,
    store: StoreDependency,
    caller: OrganiserCaller,
    name: Annotated[str, Query(max_length=100, pattern=NO_CONTROL_CHARACTERS_PATTERN)] = "",
    before: OptionalRecordId = None,
) -> Response:
    with store.begin_read(caller) as tx:
        users = accounts.search_users(tx, name, before, USERS_PER_PAGE + 1)
    users, has_older = users[:USERS_PER_PAGE], len(users) > USERS_PER_PAGE
    invitation_days = accounts.CREDENTIAL_LIFETIMES[CredentialKind.INVITATION].days
    return render_page(
        request, "users.html", users=users, has_older=has_older, invitation_days=invitation_days
    )


@router.get("/console/audit")
def show_audit_log(
    request: Request,
    store: StoreDependency,
    caller: OrganiserCaller,
    before: OptionalRecordId = None,
) -> Response:
    with store.begin_read(caller) as tx:
        events = audit_log.list_events(tx, before, EVENTS_PER_PAGE + 1)
    events, has_older = events[:EVENTS_PER_PAGE], len(events) > EVENTS_PER_PAGE
    return render_page(request, "audit_log.html", events=events, has_older=has_older)


@router.get("/jobs")
def show_jobs(request: Request, store: StoreDependency, caller: OperatorCaller) -> Response:
    with store.begin_read(caller) as tx:
        return render_page(request, "jobs.html", queue=get_queue_overview(tx))


def _list_form_choices(tx: Transaction) -> dict[str, list[str]]:
    """Return the suite names and the existing challenge and round ids, for use in form fields."""
    return {
        "suites": list(list_suites()),
        "challenges": sorted(tx.db.scalars(select(Challenge.id))),
        "rounds": sorted(tx.db.scalars(select(Round.id))),
    }


def _build_base_json(challenge: ChallengeView, round_ids: list[str]) -> dict[str, object]:
    """Return the request body into which the browser merges the fields of a form.

    Settings that have no field in the form are therefore saved unchanged.
    """
    spec = _build_challenge_spec(challenge, round_ids).model_dump(mode="json")
    return spec | {"revisions": challenge.revisions}


def _build_challenge_spec(challenge: ChallengeView, round_ids: list[str]) -> ChallengeSpec:
    """Return the specification of `challenge` with only the rounds in `round_ids`."""
    rounds = [
        round_.organiser.spec
        for round_ in challenge.rounds
        if round_.organiser and round_.id in round_ids
    ]
    return ChallengeSpec(
        id=challenge.id, title=challenge.title, description=challenge.description, rounds=rounds
    )


def _format_yaml(spec: ChallengeSpec) -> str:
    buffer = io.StringIO()
    YAML().dump(spec.model_dump(mode="json", exclude_none=True), buffer)
    return buffer.getvalue()
