"""Client operations for logins, invitations and teams."""

from collections.abc import Callable
from dataclasses import replace
from urllib.parse import urlsplit

from duplex_sim.errors import InputError, PlatformError
from orchestrator.client import credentials
from orchestrator.client.connection import ArenaClient, JsonObject
from orchestrator.client.credentials import ServerLogin


def log_in(address: str, allow_http: bool, ask_for_token: Callable[[], str]) -> JsonObject:
    """Log in, save the token and return the user.

    `address` is an invitation link or a server address. For a server address, `ask_for_token`
    supplies a token or an invitation secret.
    """
    login = ServerLogin(credentials.normalize_server_url(address), None, allow_http)
    if secret := urlsplit(address.strip()).fragment:
        return get_current_user(_accept_invitation(login, secret))
    token = ask_for_token().strip()
    if token.startswith("arena_invitation_"):
        return get_current_user(_accept_invitation(login, token))
    login = replace(login, token=token)
    user = get_current_user(login)
    credentials.save_login(login)
    return user


def get_current_user(login: ServerLogin) -> JsonObject:
    """Return the user that `login` authenticates, with the server's address."""
    with ArenaClient(login) as client:
        return {"server": login.server, **client.get("/me")}


def log_out() -> str:
    """Delete the saved token of the current server, and return that server's address."""
    server = credentials.get_current_login().server
    if credentials.get_saved_login(server) is None:
        raise InputError(f"No token is saved for {server}.")
    credentials.delete_login(server)
    return server


def create_invitation(
    client: ArenaClient, role: str, team: str | None, name: str | None
) -> JsonObject:
    """Create an invitation, and return it with its link."""
    return add_invitation_link(client, client.post("/invitations", role=role, team=team, name=name))


def add_invitation_link(client: ArenaClient, invitation: JsonObject) -> JsonObject:
    return invitation | {"link": f"{client.login.server}/join#{invitation['secret']}"}


def list_teams(client: ArenaClient) -> list[JsonObject]:
    """Return each team with its members."""
    teams: dict[int, JsonObject] = {}
    for user in client.get("/users"):
        if team_id := user["team_id"]:
            team = teams.setdefault(team_id, {"id": team_id, "name": user["team"], "members": []})
            team["members"].append(user)
    return list(teams.values())


def find_team(client: ArenaClient, name_or_id: str) -> JsonObject:
    """Return the team with the given name or ID. Names are compared case-insensitively."""
    normalized_query = name_or_id.strip().casefold()
    matching_teams = [
        team
        for team in list_teams(client)
        if normalized_query in (team["name"].casefold(), str(team["id"]))
    ]
    if not matching_teams:
        raise InputError(f"There is no team {name_or_id}. See arena team list.")
    if len(matching_teams) > 1:
        raise InputError(
            f"{name_or_id} is the name of one team and the ID of another. Use the ID of the first "
            "team or the name of the second."
        )
    return matching_teams[0]


def disqualify_team(
    client: ArenaClient, round_id: str, name_or_id: str, reason: str | None
) -> JsonObject:
    """Disqualify a team from a round, or reinstate it if `reason` is None."""
    team = find_team(client, name_or_id)
    path = f"/rounds/{round_id}/disqualified-teams/{team['id']}"
    if reason is None:
        client.request("DELETE", path)
    else:
        client.request("PUT", path, json={"reason": reason})
    return {"round_id": round_id, "team_id": team["id"], "team": team["name"], "reason": reason}


def _accept_invitation(login: ServerLogin, secret: str) -> ServerLogin:
    """Redeem the invitation `secret`, then save and return the new login."""
    if credentials.get_saved_login(login.server):
        raise InputError(
            f"A token for {login.server} is already saved, and this invitation would replace it. "
            "Run arena logout first, or set ARENA_CONFIG to another file to keep both."
        )
    with ArenaClient(login) as client:
        login = replace(login, token=client.post("/invitations/accept", secret=secret)["token"])
    try:
        credentials.save_login(login)
    except OSError as error:
        raise PlatformError(
            f"The invitation was accepted, but {credentials.get_config_path()} cannot be written "
            f"({error.strerror}). Keep this token, which is not shown again:\n\n    {login.token}"
            f"\n\nSet ARENA_CONFIG to a writable file, and run: arena login {login.server}"
        ) from error
    return login
