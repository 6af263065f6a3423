"""The rating page for raters, and the page on which an organiser manages a listening test."""

from fastapi import APIRouter, Request, Response

from orchestrator.server.api.authorization import OrganiserCaller, RoundId, StoreDependency
from orchestrator.server.api.listening import RaterCaller
from orchestrator.server.model.enums import UserRole
from orchestrator.server.services import accounts, challenges
from orchestrator.server.services.listening_status import get_listening_status
from orchestrator.server.store.tables import User
from orchestrator.server.web.rendering import render_page

router = APIRouter(include_in_schema=False)


@router.get("/listen")
def show_rating_page(request: Request, caller: RaterCaller) -> Response:
    return render_page(request, "rating.html")


@router.get("/console/rounds/{round_id}/listening")
def show_listening_test(
    request: Request, store: StoreDependency, caller: OrganiserCaller, round_id: RoundId
) -> Response:
    with store.begin_read(caller) as tx:
        return render_page(
            request,
            "listening_test.html",
            round=challenges.get_round(tx, round_id),
            listening_test=get_listening_status(tx, round_id),
            existing_raters=accounts.list_users(
                tx, User.role == UserRole.RATER, User.revoked_at.is_(None)
            ),
        )
