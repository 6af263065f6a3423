"""This module manages users, teams, invitations, tokens and browser sessions."""

import hashlib
import secrets
from dataclasses import replace
from datetime import datetime, timedelta
from typing import Literal

from pydantic import BaseModel
from sqlalchemy import ColumnElement, delete, select

from duplex_sim.errors import InputError
from orchestrator.server.model.enums import CredentialKind, UserRole
from orchestrator.server.model.errors import ConflictError, NotFoundError, NotLoggedInError
from orchestrator.server.store import Caller, Transaction
from orchestrator.server.store.tables import Credential, Team, User
from scoring.ratings.spreadsheet import normalize_rater_name

CREDENTIAL_LIFETIMES = {
    CredentialKind.INVITATION: timedelta(days=14),
    CredentialKind.SESSION: timedelta(days=14),
}
MAX_CREDENTIALS_PER_KIND = 50
"""The limit applies separately to the tokens and to the browser sessions of each user."""


class UserView(BaseModel):
    """A user as the API returns it."""

    id: int
    name: str
    role: UserRole
    team_id: int | None
    team: str | None
    state: Literal["invited", "active", "revoked"]


class Invitation(BaseModel):
    """A new invitation, with the secret that accepts it."""

    user: UserView
    secret: str
    """The secret is returned only once. The invitation link is `SERVER/join#SECRET`."""
    expires_at: datetime


class TokenView(BaseModel):
    """The metadata of an API token, without its secret."""

    id: int
    label: str
    created_at: datetime


class NewToken(TokenView):
    """A new API token, with its secret."""

    token: str
    """The token is returned only once."""


def build_user_view(user: User) -> UserView:
    return UserView(
        id=user.id,
        name=user.name,
        role=user.role,
        team_id=user.team_id,
        team=user.team.name if user.team else None,
        state="revoked" if user.revoked_at else "active" if user.joined_at else "invited",
    )


def get_current_user(tx: Transaction) -> UserView:
    return build_user_view(tx.get_row(User, tx.caller.user_id))


def list_users(tx: Transaction, *conditions: ColumnElement[bool]) -> list[UserView]:
    return [
        build_user_view(user)
        for user in tx.db.scalars(select(User).where(*conditions).order_by(User.id))
    ]


def search_users(tx: Transaction, text: str, before: int | None, limit: int) -> list[UserView]:
    """Return the users whose name or team name contains `text`, newest first.

    `before` is an exclusive upper bound on the user id, for pagination.
    """
    users = select(User).order_by(User.id.desc()).limit(limit)
    if text := text.strip():
        team_matches = User.team.has(
            Team.folded_name.contains(normalize_rater_name(text), autoescape=True)
        )
        users = users.where(team_matches | User.name.icontains(text, autoescape=True))
    if before is not None:
        users = users.where(User.id < before)
    return [build_user_view(user) for user in tx.db.scalars(users)]


def get_team_names(tx: Transaction) -> dict[int, str]:
    """Return the name of each team by team id."""
    return dict(tx.db.execute(select(Team.id, Team.name)).all())


def has_organiser(tx: Transaction) -> bool:
    organisers = select(User.id).filter_by(role=UserRole.ORGANISER, revoked_at=None)
    return tx.db.scalar(organisers.limit(1)) is not None


def create_organiser(tx: Transaction) -> str:
    """Create an organiser and return its token.

    This requires only database access, so an operator can use it to get the server's first token or
    to replace a lost token.
    """
    user = tx.add_row(User(name="Organiser", role=UserRole.ORGANISER, joined_at=tx.now))
    tx.record_audit_event("user.create", f"user {user.id}", role=user.role)
    return _issue_credential(tx, user.id, CredentialKind.TOKEN, "first token")[1]


def invite_user(
    tx: Transaction, role: UserRole, name: str | None, team_name: str | None
) -> Invitation:
    """Create a user and an invitation for it.

    The first invitation for `team_name` creates the team, and each later one adds a member.
    """
    if (role is UserRole.TEAM) != (team_name is not None):
        raise InputError(
            "A team name is required with the role team, and is not allowed with any other "
            f"role. The request has the role {role} and {'no' if team_name is None else 'a'} "
            "team name."
        )
    team = None if team_name is None else _get_or_create_team(tx, team_name)
    user = tx.add_row(User(name=name or team_name or role.capitalize(), role=role, team=team))
    credential, secret = _issue_credential(tx, user.id, CredentialKind.INVITATION, "invitation")
    tx.record_audit_event(
        "user.invite", f"user {user.id}", name=user.name, role=role, team=team_name
    )
    return Invitation.model_validate(
        {"user": build_user_view(user), "secret": secret, "expires_at": credential.expires_at}
    )


def accept_invitation(tx: Transaction, secret: str) -> NewToken:
    """Consume the invitation `secret`, and return the user's first token."""
    invitation = _get_valid_credential(tx, secret, CredentialKind.INVITATION)
    user = invitation.user
    user.joined_at = tx.now
    tx.db.delete(invitation)
    replace(tx, caller=Caller(user.id, user.name)).record_audit_event(
        "user.join", f"user {user.id}"
    )
    return _issue_token(tx, user.id, "first token")


def revoke_user(tx: Transaction, user_id: int) -> UserView:
    """Revoke the user `user_id` and delete all of its credentials."""
    user = tx.get_row(User, user_id)
    if user.id == tx.caller.user_id:
        raise ConflictError("You cannot revoke yourself. Ask another organiser.")
    user.revoked_at = user.revoked_at or tx.now
    tx.db.execute(delete(Credential).where(Credential.user_id == user.id))
    tx.record_audit_event("user.revoke", f"user {user.id}", name=user.name)
    return build_user_view(user)


def create_token(tx: Transaction, label: str) -> NewToken:
    user = tx.get_row(User, tx.caller.user_id)
    if len(list_tokens(tx)) >= MAX_CREDENTIALS_PER_KIND:
        raise ConflictError(
            f"You have {MAX_CREDENTIALS_PER_KIND} tokens, which is the limit. Revoke a token first."
        )
    token = _issue_token(tx, user.id, label)
    tx.record_audit_event("token.create", f"token {token.id}", label=label)
    return token


def list_tokens(tx: Transaction) -> list[TokenView]:
    own_tokens = select(Credential).filter_by(user_id=tx.caller.user_id, kind=CredentialKind.TOKEN)
    tokens = tx.db.scalars(own_tokens.order_by(Credential.id))
    return [TokenView.model_validate(token, from_attributes=True) for token in tokens]


def revoke_token(tx: Transaction, token_id: int) -> None:
    """Delete the caller's token `token_id` and the browser sessions that were created with it."""
    if token_id not in [token.id for token in list_tokens(tx)]:
        raise NotFoundError(f"You have no token {token_id}.")
    tx.db.execute(delete(Credential).where(Credential.id == token_id))
    tx.record_audit_event("token.revoke", f"token {token_id}")


def create_browser_session(tx: Transaction, token: str) -> tuple[UserView, str]:
    """Create a browser session for `token`, and return the user and the cookie value."""
    token_credential = _get_valid_credential(tx, token, CredentialKind.TOKEN)
    sessions = select(Credential.id).filter_by(
        user_id=token_credential.user_id, kind=CredentialKind.SESSION
    )
    excess_session_ids = sessions.order_by(Credential.id.desc()).offset(
        MAX_CREDENTIALS_PER_KIND - 1
    )
    tx.db.execute(delete(Credential).where(Credential.id.in_(excess_session_ids)))
    session, secret = _issue_credential(
        tx, token_credential.user_id, CredentialKind.SESSION, "browser"
    )
    session.parent_id = token_credential.id
    return build_user_view(token_credential.user), secret


def delete_browser_session(tx: Transaction) -> None:
    """Delete the caller's browser session."""
    session_filter = {"id": tx.caller.credential_id, "kind": CredentialKind.SESSION}
    tx.db.execute(delete(Credential).filter_by(**session_filter))


def authenticate_caller(tx: Transaction, secret: str, kind: CredentialKind) -> Caller:
    """Return the caller that owns the credential `secret`, or raise NotLoggedInError."""
    credential = _get_valid_credential(tx, secret, kind)
    user = build_user_view(credential.user)
    return Caller(user.id, user.name, user.role, user.team_id, user.team, credential.id)


def compute_csrf_token(session_secret: str) -> str:
    """Return the CSRF token for `session_secret`.

    Only pages served to that session contain the token, and it does not reveal the secret.
    """
    return _hash_secret(f"csrf {session_secret}")


def _get_or_create_team(tx: Transaction, name: str) -> Team:
    """Return the team whose normalized name matches `name`, creating it if necessary."""
    if not (normalized_name := normalize_rater_name(name)):
        raise InputError(f"The team name {name!r} must contain a visible character.")
    existing_team = tx.db.scalar(select(Team).filter_by(folded_name=normalized_name))
    return existing_team or tx.add_row(Team(name=name, folded_name=normalized_name))


def _issue_token(tx: Transaction, user_id: int, label: str) -> NewToken:
    credential, secret = _issue_credential(tx, user_id, CredentialKind.TOKEN, label)
    return NewToken(id=credential.id, label=label, created_at=tx.now, token=secret)


def _issue_credential(
    tx: Transaction, user_id: int, kind: CredentialKind, label: str
) -> tuple[Credential, str]:
    """Store a new credential, and return it with its plaintext secret."""
    secret = f"arena_{kind}_{secrets.token_hex(24)}"
    credential = Credential(
        kind=kind,
        sha256=_hash_secret(secret),
        user_id=user_id,
        label=label,
        created_at=tx.now,
        expires_at=tx.now + CREDENTIAL_LIFETIMES[kind] if kind in CREDENTIAL_LIFETIMES else None,
    )
    return tx.add_row(credential), secret


def _get_valid_credential(tx: Transaction, secret: str, kind: CredentialKind) -> Credential:
    credential = tx.db.scalar(select(Credential).filter_by(sha256=_hash_secret(secret), kind=kind))
    if credential is None or (credential.expires_at and credential.expires_at <= tx.now):
        remediation = (
            "Ask an organiser for a new invitation."
            if kind is CredentialKind.INVITATION
            else "Log in again."
        )
        raise NotLoggedInError(
            f"That {kind} is unknown, used up, expired or revoked. {remediation}"
        )
    return credential


def _hash_secret(secret: str) -> str:
    """Return the SHA-256 of `secret`. A slow hash is unnecessary for 192 random bits."""
    return hashlib.sha256(secret.encode()).hexdigest()
