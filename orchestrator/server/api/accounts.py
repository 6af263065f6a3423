"""API routes for users, invitations, tokens and browser sessions."""

from fastapi import APIRouter, Request, Response

from orchestrator.server.api.authorization import (
    SESSION_COOKIE,
    AnyCaller,
    AuthenticatedCaller,
    OrganiserCaller,
    RecordId,
    StoreDependency,
)
from orchestrator.server.model.enums import CredentialKind, UserRole
from orchestrator.server.model.specs import Name, SingleLineText, StrictModel
from orchestrator.server.services import accounts
from orchestrator.server.services.accounts import Invitation, NewToken, TokenView, UserView

router = APIRouter(prefix="/api", tags=["People"])


class InvitationRequest(StrictModel, frozen=True):
    """The role, the team and the name of a user to invite."""

    role: UserRole = UserRole.TEAM
    team: Name | None = None
    name: Name | None = None


class SecretRequest(StrictModel, frozen=True):
    """A request body that holds the secret of an invitation or a token."""

    secret: SingleLineText


class TokenRequest(StrictModel, frozen=True):
    """The label of a token to create."""

    label: Name


@router.get("/me", operation_id="me_api_me_get")
def get_current_user(store: StoreDependency, caller: AuthenticatedCaller) -> UserView:
    """Return the user who sent the request."""
    with store.begin_read(caller) as tx:
        return accounts.get_current_user(tx)


@router.get("/users")
def list_users(store: StoreDependency, caller: OrganiserCaller) -> list[UserView]:
    with store.begin_read(caller) as tx:
        return accounts.list_users(tx)


@router.post("/users/{user_id}/revoke")
def revoke_user(store: StoreDependency, caller: OrganiserCaller, user_id: RecordId) -> UserView:
    """Revoke all tokens, sessions and invitations of a user."""
    with store.begin_write(caller) as tx:
        return accounts.revoke_user(tx, user_id)


@router.post("/invitations", status_code=201, operation_id="invite_api_invitations_post")
def create_invitation(
    store: StoreDependency, caller: OrganiserCaller, invitee: InvitationRequest
) -> Invitation:
    with store.begin_write(caller) as tx:
        return accounts.invite_user(tx, invitee.role, invitee.name, invitee.team)


@router.post("/invitations/accept", status_code=201)
def accept_invitation(
    store: StoreDependency, caller: AnyCaller, invitation: SecretRequest
) -> NewToken:
    """Exchange an invitation for a token. An invitation can be accepted only once."""
    with store.begin_write(caller) as tx:
        return accounts.accept_invitation(tx, invitation.secret)


@router.get("/tokens")
def list_tokens(store: StoreDependency, caller: AuthenticatedCaller) -> list[TokenView]:
    with store.begin_read(caller) as tx:
        return accounts.list_tokens(tx)


@router.post("/tokens", status_code=201)
def create_token(
    store: StoreDependency, caller: AuthenticatedCaller, body: TokenRequest
) -> NewToken:
    with store.begin_write(caller) as tx:
        return accounts.create_token(tx, body.label)


@router.delete("/tokens/{token_id}", status_code=204)
def revoke_token(store: StoreDependency, caller: AuthenticatedCaller, token_id: RecordId) -> None:
    with store.begin_write(caller) as tx:
        accounts.revoke_token(tx, token_id)


@router.post("/session", status_code=201)
def log_in(
    store: StoreDependency,
    caller: AnyCaller,
    token: SecretRequest,
    request: Request,
    response: Response,
) -> UserView:
    """Exchange a token for a browser session cookie."""
    with store.begin_write(caller) as tx:
        user, session_secret = accounts.create_browser_session(tx, token.secret)
    response.set_cookie(
        SESSION_COOKIE,
        session_secret,
        max_age=int(accounts.CREDENTIAL_LIFETIMES[CredentialKind.SESSION].total_seconds()),
        httponly=True,
        samesite="lax",
        secure=request.url.scheme == "https",
    )
    return user


@router.delete("/session", status_code=204)
def log_out(store: StoreDependency, caller: AuthenticatedCaller, response: Response) -> None:
    """End the browser session and delete its cookie."""
    with store.begin_write(caller) as tx:
        accounts.delete_browser_session(tx)
    response.delete_cookie(SESSION_COOKIE)
