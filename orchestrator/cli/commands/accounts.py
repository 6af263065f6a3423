"""The commands for logins, tokens, teams and users."""

import os
import sys
from typing import Annotated, Literal

import typer
from typer import Argument, Option

from orchestrator.cli.options import AsJson, DisqualificationReason, RequiredRound
from orchestrator.cli.remote import create_client, print_response

token_commands = typer.Typer(
    help="Manage your tokens for browsers and other machines.", no_args_is_help=True
)
team_commands = typer.Typer(
    help="Invite, list, disqualify and reinstate teams.", no_args_is_help=True
)
user_commands = typer.Typer(
    help="Invite organisers, raters and ops, and list or revoke users.", no_args_is_help=True
)

TeamArgument = Annotated[str, Argument(metavar="TEAM", help="The team's name or ID.")]
InviteeName = Annotated[
    str | None, Option("--name", metavar="NAME", help="The name of the invited person.")
]


def log_in(
    address: Annotated[
        str, Argument(metavar="URL_OR_LINK", help="An invitation link, or the server's address.")
    ],
    allow_http: Annotated[
        bool,
        Option(
            "--allow-http",
            envvar="ARENA_ALLOW_HTTP",
            help="Allow sending the token to a remote host without encryption.",
        ),
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Accept an invitation, or save a token from $ARENA_TOKEN, a prompt or standard input."""
    from orchestrator.cli.output import admin_tables
    from orchestrator.client import accounts

    print_response(
        accounts.log_in(address, allow_http, _ask_for_token), as_json, admin_tables.print_identity
    )


def _ask_for_token() -> str:
    if token := os.environ.get("ARENA_TOKEN"):
        return token
    if sys.stdin.isatty():
        return str(typer.prompt("Token", hide_input=True, err=True))
    return sys.stdin.readline()


def log_out(as_json: AsJson = False) -> None:
    """Delete the saved token. To log in again, you need a token or a new invitation."""
    from orchestrator.client import accounts

    server = accounts.log_out()
    print_response(
        {"server": server},
        as_json,
        f"Deleted the saved token for {server}. The token is not revoked.",
    )


def show_current_user(as_json: AsJson = False) -> None:
    """Show the current server and your user on it."""
    from orchestrator.cli.output import admin_tables
    from orchestrator.client import accounts, credentials

    print_response(
        accounts.get_current_user(credentials.get_current_login()),
        as_json,
        admin_tables.print_identity,
    )


@token_commands.command("create")
def create_token(
    label: Annotated[str, Argument(metavar="LABEL", help="A description of the token's purpose.")],
    as_json: AsJson = False,
) -> None:
    """Create a token and print it. It cannot be shown again."""
    with create_client() as client:
        created_token = client.post("/tokens", label=label)
    print_response(created_token, as_json, created_token["token"])


@token_commands.command("list")
def list_tokens(as_json: AsJson = False) -> None:
    """List your tokens."""

    from orchestrator.cli.output import admin_tables

    with create_client() as client:
        print_response(client.get("/tokens"), as_json, admin_tables.print_tokens)


@token_commands.command("revoke")
def revoke_token(
    token_id: Annotated[int, Argument(metavar="ID", min=1)], as_json: AsJson = False
) -> None:
    """Revoke a token and the browser sessions that it opened."""
    with create_client() as client:
        client.request("DELETE", f"/tokens/{token_id}")
    print_response({"id": token_id, "revoked": True}, as_json, f"Revoked token {token_id}.")


@team_commands.command("invite")
def invite_team(
    team: Annotated[
        str,
        Argument(metavar="TEAM", help="The team's name. If the team exists, it gains a member."),
    ],
    name: InviteeName = None,
    as_json: AsJson = False,
) -> None:
    """Print a link that lets one person join a team."""
    from orchestrator.cli.output import admin_tables
    from orchestrator.client import accounts

    with create_client() as client:
        print_response(
            accounts.create_invitation(client, "team", team, name),
            as_json,
            admin_tables.print_invitation,
        )


@team_commands.command("list")
def list_teams(as_json: AsJson = False) -> None:
    """List the teams and their members."""
    from orchestrator.cli.output import admin_tables
    from orchestrator.client import accounts

    with create_client() as client:
        print_response(accounts.list_teams(client), as_json, admin_tables.print_teams)


@team_commands.command("disqualify")
def disqualify_team(
    team: TeamArgument,
    round_id: RequiredRound,
    reason: DisqualificationReason,
    as_json: AsJson = False,
) -> None:
    """Remove a team from a round's leaderboard, and reject its submissions to that round."""
    from orchestrator.client import accounts

    with create_client() as client:
        response = accounts.disqualify_team(client, round_id, team, reason)
    print_response(response, as_json, f"{response['team']} is disqualified from {round_id}.")


@team_commands.command("reinstate")
def reinstate_team(team: TeamArgument, round_id: RequiredRound, as_json: AsJson = False) -> None:
    """Undo a team's disqualification."""
    from orchestrator.client import accounts

    with create_client() as client:
        response = accounts.disqualify_team(client, round_id, team, None)
    print_response(response, as_json, f"{response['team']} is reinstated in {round_id}.")


@user_commands.command("invite")
def invite_user(
    role: Annotated[Literal["organiser", "rater", "ops"], Argument()],
    name: InviteeName = None,
    as_json: AsJson = False,
) -> None:
    """Print a link that gives one person a role."""
    from orchestrator.cli.output import admin_tables
    from orchestrator.client import accounts

    with create_client() as client:
        print_response(
            accounts.create_invitation(client, role, None, name),
            as_json,
            admin_tables.print_invitation,
        )


@user_commands.command("list")
def list_users(as_json: AsJson = False) -> None:
    """List all invited users."""

    from orchestrator.cli.output import admin_tables

    with create_client() as client:
        print_response(client.get("/users"), as_json, admin_tables.print_users)


@user_commands.command("revoke")
def revoke_user(
    user_id: Annotated[int, Argument(metavar="ID", min=1)], as_json: AsJson = False
) -> None:
    """Revoke all of a user's tokens, sessions and invitations."""
    with create_client() as client:
        user = client.post(f"/users/{user_id}/revoke")
    print_response(user, as_json, f"Revoked user {user_id}, {user['name']}.")
