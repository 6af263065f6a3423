"""Stores and selects the server address and its access token."""

import ipaddress
import json
import os
import re
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import urlsplit

from platformdirs import user_config_path

from duplex_sim.atomic_write import write_atomically
from duplex_sim.errors import InputError

DEFAULT_PORTS = {"http": 80, "https": 443}


@dataclass(frozen=True)
class ServerLogin:
    """A server address with an optional token.

    Plain HTTP to a remote host requires `allow_http`.
    """

    server: str
    token: str | None = field(default=None, repr=False)
    allow_http: bool = False

    def __post_init__(self) -> None:
        if self.server.startswith("http:") and not (self.is_local or self.allow_http):
            raise InputError(
                f"{self.server} uses plain HTTP, so the token could be read on the network. Use "
                "https. On a trusted network, log in with --allow-http or set ARENA_ALLOW_HTTP=1."
            )
        # The token is validated here because httpx includes an invalid header value in its error
        # message, which would expose the token.
        if self.token is not None and not re.fullmatch(r"\w+", self.token, re.ASCII):
            raise InputError(
                "The token is malformed. A token is a single word that begins with arena_token_."
            )

    @property
    def is_local(self) -> bool:
        """Whether the server's host is `localhost` or a loopback address."""
        host = urlsplit(self.server).hostname or ""
        try:
            return ipaddress.ip_address(host).is_loopback
        except ValueError:
            return host == "localhost"


def get_config_path() -> Path:
    return Path(os.environ.get("ARENA_CONFIG") or user_config_path("duplex-arena") / "logins.json")


def normalize_server_url(address: str) -> str:
    """Return the canonical URL of a server, from its address or its login or invitation link."""
    invalid_address_error = InputError(
        "The server address is not valid. Give a full URL without a user name, such as "
        "https://arena.example.org."
    )
    try:
        parts = urlsplit(address.strip())
        host, port = parts.hostname, parts.port
    except ValueError:
        raise invalid_address_error from None
    if parts.scheme not in DEFAULT_PORTS or not host or parts.username is not None:
        raise invalid_address_error
    host = f"[{host}]" if ":" in host else host
    host += "" if port in (None, DEFAULT_PORTS[parts.scheme]) else f":{port}"
    return f"{parts.scheme}://{host}{re.sub(r'(/login|/join)?/*$', '', parts.path)}"


def list_saved_logins() -> list[ServerLogin]:
    """Return the saved logins, most recent first.

    Logins for other servers are kept, because a token from an invitation is stored nowhere else.
    """
    path = get_config_path()
    if not path.is_file():
        return []
    try:
        return [ServerLogin(**fields) for fields in json.loads(path.read_bytes())]
    except (ValueError, TypeError, AttributeError) as error:
        raise InputError(
            f"The login file {path} is corrupt. Rename or delete it, and log in again."
        ) from error


def get_saved_login(server: str) -> ServerLogin | None:
    return next((login for login in list_saved_logins() if login.server == server), None)


def get_current_login() -> ServerLogin:
    """Return the login to use.

    Environment variables override the saved login. A saved token is sent only to its own server.
    """
    if address := os.environ.get("ARENA_SERVER"):
        server = normalize_server_url(address)
    elif logins := list_saved_logins():
        server = logins[0].server
    else:
        raise InputError("You are not logged in. Run arena login with your invitation's link.")
    saved_login = get_saved_login(server)
    return ServerLogin(
        server,
        os.environ.get("ARENA_TOKEN", "").strip() or (saved_login.token if saved_login else None),
        os.environ.get("ARENA_ALLOW_HTTP") == "1" or bool(saved_login and saved_login.allow_http),
    )


def save_login(login: ServerLogin) -> None:
    """Save `login` as the most recent login, replacing any other for the same server."""
    _write_logins(
        [
            login,
            *(
                other_login
                for other_login in list_saved_logins()
                if other_login.server != login.server
            ),
        ]
    )


def delete_login(server: str) -> None:
    _write_logins([login for login in list_saved_logins() if login.server != server])


def _write_logins(logins: list[ServerLogin]) -> None:
    with write_atomically(get_config_path()) as temporary_path:
        temporary_path.touch(0o600)
        temporary_path.write_text(
            json.dumps([vars(login) for login in logins], indent=2), encoding="utf-8"
        )
