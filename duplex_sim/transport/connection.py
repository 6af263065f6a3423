"""A WebSocket client that records precise arrival times.

It drives the sans-I/O protocol of `websockets` directly. That library's asyncio client passes
messages to a task through a queue, which loses their arrival time, and makes each send a coroutine.
This client timestamps a message in the callback that reads it, and sends with a single write.
"""

import asyncio
import gc
import os
import struct
import time
from collections.abc import Mapping
from itertools import chain, repeat
from pathlib import Path
from ssl import SSLContext
from typing import Protocol, Self, cast

from websockets.client import ClientProtocol
from websockets.exceptions import InvalidStatus, PayloadTooBig
from websockets.frames import CloseCode, Frame, Opcode
from websockets.protocol import State
from websockets.speedups import apply_mask
from websockets.uri import parse_uri

from duplex_sim.errors import AgentError, Fault
from duplex_sim.limits import SessionLimits
from duplex_sim.protocol import FRAME_BYTES
from duplex_sim.transport.receive_cpu_time import RECEIVE_CPU_TIME

# After a read that fills the buffer, the connection yields to the event loop, so that a burst from
# one agent cannot delay the frames of other sessions.
READ_BUFFER_BYTES = 32 * 1024

AUDIO_FRAME_HEADER = struct.pack("!BBH", 0x80 | Opcode.BINARY, 0x80 | 126, FRAME_BYTES)
"""The RFC 6455 header of an unfragmented, masked binary message with a 16-bit length."""

_MASKS = chain.from_iterable(map(struct.Struct("4s" * 64).unpack, map(os.urandom, repeat(4 * 64))))
"""Each message needs a new random mask. Generating 64 at a time avoids a system call per
message."""


class HandshakeRefusedError(ConnectionError):
    """An HTTP server answered the request but did not upgrade it to a WebSocket."""

    def __init__(self, status: int) -> None:
        super().__init__(f"it answered HTTP {status}")
        self.status = status


class ConnectionListener(Protocol):
    """Receives the events of a `WebSocketConnection`."""

    def message_received(self, message: bytes | str, now: float) -> None:
        """Handle one complete message that arrived at `now`. This method may raise `AgentError`."""

    def connection_ended(self, error: AgentError) -> None:
        """Handle the end of the connection. This method is called once, after the last message."""


class WebSocketConnection(asyncio.BufferedProtocol):
    """A WebSocket connection to an agent. It drops messages that arrive while `listener` is
    None."""

    def __init__(self, url: str, limits: SessionLimits) -> None:
        self.listener: ConnectionListener | None = None
        self.error: AgentError | None = None
        """The reason why the connection ended, or None if it has not ended."""
        self.last_pong_at = 0.0
        """The monotonic time at which the last pong arrived, or 0 if none has."""
        self._limits = limits
        self._loop = asyncio.get_running_loop()
        self._handshake_done: asyncio.Future[None] = self._loop.create_future()
        self._websocket = ClientProtocol(parse_uri(url), max_size=limits.max_message_bytes)
        # The library's debug log would contain the request headers, including the API key.
        self._websocket.debug = False
        self._request = self._websocket.connect()
        self._buffer = memoryview(bytearray(READ_BUFFER_BYTES))
        self._fragments: list[Frame] = []
        self._frame_count = 0
        self._created_at = time.monotonic()

    @classmethod
    async def open(
        cls, url: str, *, unix_socket: Path | None = None, limits: SessionLimits | None = None
    ) -> Self:
        """Connect to `url`, through `unix_socket` if one is given, or raise `OSError`."""
        connection = cls(url, limits or SessionLimits())
        await connection.perform_handshake(unix_socket)
        return connection

    async def perform_handshake(
        self,
        unix_socket: Path | None = None,
        headers: Mapping[str, str] | None = None,
        tls: SSLContext | None = None,
    ) -> None:
        """Connect and complete the WebSocket handshake, or raise `OSError`.

        The caller must apply a timeout. Redirects are not followed.
        """
        uri = self._websocket.uri
        self._request.headers.update(headers or {})
        if unix_socket:
            await self._loop.create_unix_connection(lambda: self, str(unix_socket))
        else:
            await self._loop.create_connection(
                lambda: self, uri.host, uri.port, ssl=tls or uri.secure or None
            )
        try:
            await self._handshake_done
        except BaseException:
            self.abort()
            raise

    @property
    def unsent_bytes(self) -> int:
        return self._transport.get_write_buffer_size()

    @property
    def _is_open(self) -> bool:
        return not self.error and self._websocket.state is State.OPEN

    def get_receive_cpu_time_s(self, since: float) -> float:
        return RECEIVE_CPU_TIME.get_cpu_s_since(since)

    def send(self, message: bytes | str) -> None:
        if not self._is_open:
            return
        if isinstance(message, str):
            self._websocket.send_text(message.encode())
        else:
            self._websocket.send_binary(message)
        self._flush()

    def prepare_frame(self, frame: bytes) -> bytes:
        """Return the audio `frame` as a masked WebSocket frame for `send_prepared`.

        The library's general framing code is bypassed, because it costs as much as the write
        itself.
        """
        mask: bytes = next(_MASKS)
        return AUDIO_FRAME_HEADER + mask + apply_mask(frame, mask)

    def send_prepared(self, prepared: bytes) -> None:
        """Write a frame from `prepare_frame`. This method must not be called after `close`."""
        if not self._transport.is_closing():
            self._transport.write(prepared)

    def ping(self) -> None:
        if self._is_open:
            self._websocket.send_ping(b"")
            self._flush()

    def close(self) -> None:
        """Start the closing handshake. The agent's reply proves that it read all earlier
        messages."""
        if self._is_open:
            self._websocket.send_close(CloseCode.NORMAL_CLOSURE)
            self._flush()

    def abort(self) -> None:
        """Close the socket immediately, without a closing handshake or a call to `listener`."""
        self.listener = None
        self._transport.abort()
        # Closing the parser breaks reference cycles that only a full garbage collection would free,
        # and such a collection stalls every session.
        self._websocket.parser.close()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._websocket.send_request(self._request)
        self._flush()

    def connection_lost(self, exc: Exception | None) -> None:
        self._end(AgentError(Fault.DISCONNECTED, "The agent closed the connection."))

    def get_buffer(self, sizehint: int) -> memoryview:
        return self._buffer

    def buffer_updated(self, nbytes: int) -> None:
        now, start_cpu_s, was_gc_enabled = time.monotonic(), time.thread_time(), gc.isenabled()
        # A garbage collection is the simulator's own stall, and must not be counted as time spent
        # receiving the agent's messages.
        gc.disable()
        try:
            self._process_data(nbytes, now)
        finally:
            RECEIVE_CPU_TIME.record_read(time.monotonic(), time.thread_time() - start_cpu_s)
            if was_gc_enabled:
                gc.enable()

    def _process_data(self, nbytes: int, now: float) -> None:
        self._websocket.receive_data(bytes(self._buffer[:nbytes]))
        try:
            events = self._websocket.events_received()
            if len(events) > self._limits.max_messages_per_read:
                raise self._create_rate_limit_error()
            for event in events:
                if isinstance(event, Frame):
                    self._handle_frame(event, now)
                elif self._websocket.handshake_exc is None and not self._handshake_done.done():
                    self._handshake_done.set_result(None)
            self._check_stream()
        except AgentError as error:
            self._end(error)
            return
        self._flush()
        if nbytes == READ_BUFFER_BYTES:
            self._transport.pause_reading()
            self._loop.call_soon(self._transport.resume_reading)

    def _handle_frame(self, frame: Frame, now: float) -> None:
        self._frame_count += 1
        limits = self._limits
        if self._frame_count > limits.max_message_burst + limits.max_messages_per_s * (
            now - self._created_at
        ):
            raise self._create_rate_limit_error()
        if frame.opcode is Opcode.CLOSE:
            self._flush()
            raise AgentError(Fault.DISCONNECTED, "The agent closed the connection.")
        if frame.opcode is Opcode.PING or frame.opcode is Opcode.PONG:
            if frame.opcode is Opcode.PONG:
                self.last_pong_at = now
            return
        if not frame.fin:
            self._fragments.append(frame)
            return
        opcode: Opcode = frame.opcode
        data = bytes(frame.data)
        if self._fragments:
            opcode = self._fragments[0].opcode
            data = b"".join([*(fragment.data for fragment in self._fragments), data])
            self._fragments.clear()
        self._deliver(data.decode(errors="replace") if opcode is Opcode.TEXT else data, now)

    def _deliver(self, message: bytes | str, now: float) -> None:
        if self.listener:
            self.listener.message_received(message, now)

    def _create_rate_limit_error(self) -> AgentError:
        return AgentError(
            Fault.TOO_MANY_MESSAGES,
            f"The agent sent more than {self._limits.max_message_burst:,} messages plus "
            f"{self._limits.max_messages_per_s:,} per second, or too many tiny messages at once. "
            "Send audio in chunks of 10 ms or more.",
        )

    def _check_stream(self) -> None:
        """Raise `AgentError` if the handshake or the frame parser has failed."""
        if isinstance(self._websocket.parser_exc, PayloadTooBig):
            raise AgentError(
                Fault.MESSAGE_TOO_LARGE,
                f"The agent sent a message of more than {self._limits.max_message_bytes:,} bytes. "
                "Split long audio into several messages.",
            )
        if self._websocket.parser_exc or self._websocket.handshake_exc:
            raise AgentError(Fault.BAD_MESSAGE, "The agent violated the WebSocket protocol.")

    def _flush(self) -> None:
        for data in self._websocket.data_to_send():
            if data and not self._transport.is_closing():
                self._transport.write(data)

    def _end(self, error: AgentError) -> None:
        """Abort the connection, and report `error` to the pending handshake and to `listener`."""
        if self.error:
            return
        self.error = error.with_traceback(None)
        listener = self.listener
        self.abort()
        if not self._handshake_done.done():
            handshake_error = self._websocket.handshake_exc
            self._handshake_done.set_exception(
                HandshakeRefusedError(handshake_error.response.status_code)
                if isinstance(handshake_error, InvalidStatus)
                else ConnectionError(str(error))
            )
        if listener:
            listener.connection_ended(error)
