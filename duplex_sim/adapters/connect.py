"""Opens connections that present the arena protocol to a session, whatever the agent's protocol."""

import time
from collections.abc import Mapping
from pathlib import Path
from ssl import SSLContext

from duplex_sim.adapters.connection_config import ConnectionConfig, WireProtocol
from duplex_sim.adapters.interface import Adapter, ToAgent, Translation
from duplex_sim.adapters.moshi import MoshiAdapter
from duplex_sim.adapters.pipecat import PipecatAdapter
from duplex_sim.adapters.realtime import RealtimeAdapter
from duplex_sim.errors import AgentError
from duplex_sim.limits import SessionLimits
from duplex_sim.transport.connection import WebSocketConnection

ADAPTERS: dict[WireProtocol, type[Adapter]] = {
    WireProtocol.OPENAI_REALTIME: RealtimeAdapter,
    WireProtocol.MOSHI: MoshiAdapter,
    WireProtocol.PIPECAT: PipecatAdapter,
}


async def connect_to_host(
    host: str, config: ConnectionConfig, *, unix_socket: Path | None = None
) -> WebSocketConnection:
    """Make one attempt to connect to the agent on `host`, or raise `OSError`.

    The caller must apply a timeout.
    """
    address = f"[{host}]" if ":" in host else host
    url = f"ws://{address}:{config.port}{config.path}"
    return await connect_to_url(url, config.protocol, unix_socket=unix_socket)


async def connect_to_url(
    url: str,
    protocol: WireProtocol,
    *,
    unix_socket: Path | None = None,
    headers: Mapping[str, str] | None = None,
    tls: SSLContext | None = None,
) -> WebSocketConnection:
    """Connect like `connect_to_host`, but to `url`, with optional `headers` and `tls` context."""
    adapter_class, limits = ADAPTERS.get(protocol), SessionLimits()
    connection = (
        AdaptedConnection(url, limits, adapter_class())
        if adapter_class
        else WebSocketConnection(url, limits)
    )
    await connection.perform_handshake(unix_socket, headers, tls)
    return connection


class AdaptedConnection(WebSocketConnection):
    """A connection that translates every message with an adapter.

    Agent messages that arrive before `session.start` is sent are buffered until then.
    """

    def __init__(self, url: str, limits: SessionLimits, adapter: Adapter) -> None:
        super().__init__(url, limits)
        self._adapter = adapter
        self._buffered_messages: list[bytes | str] | None = []
        self._session_bytes = self._wire_bytes = 1
        """The total sizes of the sent messages before and after translation. Both start at 1 to
        avoid a division by zero.
        """

    @property
    def unsent_bytes(self) -> int:
        """The size that the send buffer's content would have in the arena protocol.

        The session converts this size to a duration of audio, whatever the agent's protocol.
        """
        return super().unsent_bytes * self._session_bytes // self._wire_bytes

    def send(self, message: bytes | str) -> None:
        if self._buffered_messages is None:
            self._session_bytes += len(message)
            self._route(self._adapter.translate_session_message(message), time.monotonic())
        else:
            # The start is deferred, because the adapter may answer immediately while the listener
            # is still being constructed.
            self._loop.call_soon(self._start_session, message)

    def prepare_frame(self, frame: bytes) -> bytes:
        """Return `frame` unchanged.

        Adapters are stateful, so a frame is translated only when `send_prepared` sends it.
        """
        return frame

    def send_prepared(self, prepared: bytes) -> None:
        self.send(prepared)

    def _start_session(self, session_start: bytes | str) -> None:
        buffered_messages, self._buffered_messages = self._buffered_messages or [], None
        now = time.monotonic()
        try:
            self.send(session_start)
            for message in buffered_messages:
                self._deliver(message, now)
        except AgentError as error:
            self._end(error)

    def _deliver(self, message: bytes | str, now: float) -> None:
        if self._buffered_messages is not None:
            self._buffered_messages.append(message)
        elif self.listener:
            self._route(self._adapter.translate_agent_message(message, now), now)

    def _end(self, error: AgentError) -> None:
        """Translate the buffered messages, and then end the connection.

        An agent may send its reason for rejecting the connection, and disconnect, before the
        session has started.
        """
        buffered_messages, self._buffered_messages, now = (
            self._buffered_messages or [],
            None,
            time.monotonic(),
        )
        try:
            for message in buffered_messages:
                self._route(self._adapter.translate_agent_message(message, now), now)
        except AgentError as cause:
            error = cause
        super()._end(error)

    def _route(self, translation: Translation, now: float) -> None:
        """Pass each message of `translation` to its recipient, the agent or the session."""
        for translated in translation:
            if isinstance(translated, ToAgent):
                self._wire_bytes += len(translated.message)
                super().send(translated.message)
            else:
                super()._deliver(translated.message, now)
