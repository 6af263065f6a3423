"""The pages that require no particular role: challenges, leaderboards, login and the account."""

import re
from typing import Annotated

from fastapi import APIRouter, Query, Request, Response

from orchestrator.server.api.authorization import (
    AnyCaller,
    AuthenticatedCaller,
    RoundId,
    StoreDependency,
)
from orchestrator.server.services import accounts, challenges, leaderboard
from orchestrator.server.web.leaderboard import ColumnSet, build_leaderboard_table, is_lower_better
from orchestrator.server.web.rendering import render_page

router = APIRouter(include_in_schema=False)

_LOCAL_PATH_PATTERN = re.compile(r"/(?!/)[\w\-./?=&%]*", re.ASCII)
"""Matches a path on this site. Browsers treat `//host` and `/\\host` as URLs of another site."""


@router.get("/")
def show_home(request: Request, store: StoreDependency, caller: AnyCaller) -> Response:
    with store.begin_read(caller) as tx:
        return render_page(request, "home.html", challenges=challenges.list_challenges(tx))


@router.get("/login")
def show_login_form(
    request: Request, caller: AnyCaller, next_path: Annotated[str, Query(alias="next")] = "/"
) -> Response:
    redirect_path = next_path if _LOCAL_PATH_PATTERN.fullmatch(next_path) else "/"
    return render_page(request, "login.html", redirect_path=redirect_path)


@router.get("/join")
def show_invitation(request: Request, caller: AnyCaller) -> Response:
    """Render the page on which a user accepts an invitation.

    The secret is in the URL fragment, so it appears in no server log, and a link preview cannot
    consume the invitation.
    """
    return render_page(request, "join.html")


@router.get("/account")
def show_account(request: Request, store: StoreDependency, caller: AuthenticatedCaller) -> Response:
    with store.begin_read(caller) as tx:
        return render_page(request, "account.html", tokens=accounts.list_tokens(tx))


@router.get("/rounds/{round_id}")
def show_round(
    request: Request,
    store: StoreDependency,
    caller: AnyCaller,
    round_id: RoundId,
    columns: ColumnSet = "metrics",
    sort: Annotated[str | None, Query(max_length=100)] = None,
    ascending: bool = False,
    page_number: Annotated[int, Query(alias="page", ge=1)] = 1,
) -> Response:
    with store.begin_read(caller) as tx:
        round_ = challenges.get_round(tx, round_id)
        round_leaderboard = leaderboard.get_leaderboard(tx, round_id, sort, ascending)
    return render_page(
        request,
        "round.html",
        round=round_,
        leaderboard=round_leaderboard,
        table=build_leaderboard_table(round_leaderboard, columns, page_number, caller.team_id),
        column_set=columns,
        sort=sort or round_leaderboard.metric,
        ascending=ascending if sort else round_leaderboard.lower_is_better,
        is_lower_better=is_lower_better,
    )
