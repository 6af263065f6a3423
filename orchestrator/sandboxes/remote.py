"""The back end for an agent that is already running at a websocket URL."""

import asyncio
import ssl
from http import HTTPStatus
from urllib.parse import parse_qsl, urlencode, urlsplit

from websockets.exceptions import InvalidURI
from websockets.uri import parse_uri

from duplex_sim.adapters.connect import connect_to_url
from duplex_sim.adapters.connection_config import DEFAULT_CONNECTION_CONFIG, ConnectionConfig
from duplex_sim.adapters.interface import AgentAccessError
from duplex_sim.errors import InputError
from duplex_sim.transport.connection import HandshakeRefusedError, WebSocketConnection
from orchestrator.sandboxes.interface import SandboxState, SandboxStatus
from scoring.endpoint import LOOPBACK_HOSTS, read_api_key

AGENT_API_KEY_VARIABLE = "ARENA_AGENT_API_KEY"


def redact_url(url: str) -> str:
    """Return `url` without its credentials, its fragment, and all query parameters except `model`.

    The URL is stored in result files that users share, and its password or query can contain an API
    key.
    """
    try:
        parts = urlsplit(url)
    except ValueError as error:
        raise InputError("--url is not a URL. Specify one such as ws://127.0.0.1:8000.") from error
    model_query = urlencode([pair for pair in parse_qsl(parts.query) if pair[0] == "model"])
    return parts._replace(
        netloc=parts.netloc.rpartition("@")[2], query=model_query, fragment=""
    ).geturl()


class RemoteAgent:
    """Implements `Sandbox` for a URL.

    It provides no isolation and cannot observe the agent's process.
    """

    def __init__(
        self, url: str, connection_config: ConnectionConfig = DEFAULT_CONNECTION_CONFIG
    ) -> None:
        self._url = url
        self._connection_config = connection_config
        self._headers: dict[str, str] = {}
        self._tls_context: ssl.SSLContext | None = None
        self._connections: list[WebSocketConnection] = []

    async def start(self) -> None:
        try:
            address = parse_uri(self._url)
        except InvalidURI, ValueError:
            raise InputError(
                f"{redact_url(self._url)} is not a websocket URL. Specify one such as "
                "ws://127.0.0.1:8000."
            ) from None
        if not address.path:
            self._url = urlsplit(self._url)._replace(path=self._connection_config.path).geturl()
        # Credentials in the URL use the Authorization header too, and take precedence.
        if not address.user_info and (key := read_api_key(AGENT_API_KEY_VARIABLE)):
            if not address.secure and address.host not in LOOPBACK_HOSTS:
                raise InputError(
                    f"{AGENT_API_KEY_VARIABLE} is set, and ws:// would send it to {address.host} "
                    "unencrypted. Use wss://, or unset the variable."
                )
            self._headers = {"Authorization": f"Bearer {key}"}
        if address.secure:
            # Loading the certificates takes longer than one audio frame, so it is done only once.
            self._tls_context = await asyncio.to_thread(ssl.create_default_context)

    async def connect(self) -> WebSocketConnection:
        self._prune_closed_connections()
        try:
            connection = await connect_to_url(
                self._url,
                self._connection_config.protocol,
                headers=self._headers,
                tls=self._tls_context,
            )
        except HandshakeRefusedError as error:
            # A 403 is not treated as an access error, because many servers also use it when they
            # are at capacity.
            if error.status == HTTPStatus.UNAUTHORIZED:
                raise self._create_access_error(
                    "The agent requires a valid API key (HTTP 401)."
                ) from error
            raise
        self._connections.append(connection)
        return connection

    async def get_status(self) -> SandboxStatus:
        """Return RUNNING, or raise `InputError` for an invalid API key or an exhausted quota.

        The error stops the run, so that no sample fails for either cause.
        """
        self._prune_closed_connections()
        return SandboxStatus(SandboxState.RUNNING)

    async def read_logs(self) -> bytes:
        return b""

    async def stop(self) -> None:
        """Do nothing, because the platform does not manage the agent's process."""

    def _prune_closed_connections(self) -> None:
        """Drop closed connections, and raise `InputError` if one of them was denied access."""
        for connection in self._connections:
            if isinstance(connection.error, AgentAccessError):
                raise self._create_access_error(str(connection.error))
        self._connections = [connection for connection in self._connections if not connection.error]

    def _create_access_error(self, cause: str) -> InputError:
        key_state = "set" if self._headers else "not set"
        return InputError(
            f"{cause} {AGENT_API_KEY_VARIABLE} is {key_state}. Correct the key, the account or "
            "the URL, and run the same command again."
        )
