"""The base class of both session modes: the handshake, the text limits and the shutdown."""

import math
import secrets
from abc import ABC, abstractmethod
from collections.abc import Callable
from enum import Enum, auto
from typing import TYPE_CHECKING, Any, Protocol, TypeAlias

from duplex_sim import protocol
from duplex_sim.errors import AgentError, Fault
from duplex_sim.limits import SessionLimits
from duplex_sim.recording import Recording

if TYPE_CHECKING:
    from duplex_sim.session.pacer import Pacer

BackgroundRunner: TypeAlias = Callable[[Callable[[], Any], Callable[[Any], None]], None]
"""A function that runs its first argument outside the event loop, and then passes the result to its
second argument on the event loop."""


class MessageSender(Protocol):
    """The interface through which a session sends messages to the agent."""

    @property
    def unsent_bytes(self) -> int:
        """The number of bytes that wait in the send buffer."""

    def get_receive_cpu_time_s(self, since: float) -> float:
        """Return the CPU time spent receiving agent messages since the monotonic time `since`."""

    def send(self, message: bytes | str) -> None: ...

    def prepare_frame(self, frame: bytes) -> bytes:
        """Encode a 20 ms audio `frame` in advance, so that `send_prepared` has little to do."""

    def send_prepared(self, prepared: bytes) -> None: ...

    def close(self) -> None: ...


class SessionState(Enum):
    """The states of a session, in the order in which it passes through them."""

    HANDSHAKE = auto()
    STREAMING = auto()
    CLOSING = auto()
    CLOSED = auto()


class BaseSession(ABC):
    """A session state machine without I/O. Callers pass the current time as `now`.

    Call `tick` at `deadline`, and forward the connection's events, until `state` is CLOSED.
    """

    pacer: "Pacer | None" = None
    """The frame pacer, or None if the mode does not send audio in real time."""

    def __init__(
        self, mode: protocol.SessionMode, sender: MessageSender, limits: SessionLimits, now: float
    ) -> None:
        self.state = SessionState.HANDSHAKE
        self.deadline = now + limits.ready_timeout_s
        self._sender = sender
        self._limits = limits
        self._error: AgentError | None = None
        self._started_at = now
        self._text_parts: list[str] = []
        self._text_character_count = 0
        sender.send(protocol.encode_session_start(secrets.token_hex(16), mode))

    @abstractmethod
    def tick(self, now: float) -> None:
        """Perform every action that is due at `now`."""

    @abstractmethod
    def start_background_work(self, run_in_background: BackgroundRunner) -> None:
        """Pass any CPU-bound work that is due after `tick` to `run_in_background`."""

    @abstractmethod
    def get_recording(self) -> Recording:
        """Return the recording of the session so far."""

    @abstractmethod
    def _start_streaming(self, sample_rate: int, now: float) -> None:
        """Start streaming after `session.ready` has declared the agent's `sample_rate`."""

    @abstractmethod
    def _handle_audio(self, chunk: bytes, now: float) -> None: ...

    @abstractmethod
    def _handle_control_message(
        self, control_message: protocol.AudioClear | protocol.ResponseEnd, now: float
    ) -> None: ...

    def message_received(self, message: bytes | str, now: float) -> None:
        """Handle a message that arrived at `now`. An invalid message fails the session."""
        try:
            if self.state is SessionState.STREAMING and isinstance(message, bytes):
                self._handle_audio(message, now)
            elif self.state is SessionState.CLOSING or self.state is SessionState.CLOSED:
                return
            elif isinstance(message, bytes):
                raise AgentError(Fault.BAD_MESSAGE, "The agent sent audio before session.ready.")
            else:
                self._handle_json(message, now)
        except AgentError as error:
            self._finish(error)

    def connection_ended(self, error: AgentError) -> None:
        """End the session, failing it with `error` unless it was already closing."""
        if self.state is not SessionState.CLOSED:
            self._finish(None if self.state is SessionState.CLOSING else error)

    def _handle_json(self, message: str, now: float) -> None:
        if len(message) > self._limits.max_json_characters:
            raise AgentError(
                Fault.MESSAGE_TOO_LARGE,
                f"The agent sent a text message of more than {self._limits.max_json_characters:,} "
                "characters.",
            )
        match protocol.parse_agent_message(message):
            case protocol.SessionReady(rate) if self.state is SessionState.HANDSHAKE:
                self.state, self._started_at = SessionState.STREAMING, now
                self._start_streaming(rate, now)
            case protocol.AudioClear() | protocol.ResponseEnd() as control_message if (
                self.state is SessionState.STREAMING
            ):
                self._handle_control_message(control_message, now)
            case protocol.ReplyText(text):
                self._text_character_count += len(text)
                if self._text_character_count > self._limits.max_text_characters:
                    raise AgentError(
                        Fault.TOO_MUCH_TEXT,
                        f"The agent sent more than {self._limits.max_text_characters:,} characters "
                        "of reply text.",
                    )
                self._text_parts.append(text)

    def _fail_not_ready(self) -> None:
        message = f"The agent did not send session.ready within {self._limits.ready_timeout_s:g} s."
        self._finish(AgentError(Fault.NOT_READY, message))

    def _close(self, deadline: float) -> None:
        """Send `session.end`, and start the closing handshake, which times out at `deadline`."""
        self._sender.send(protocol.encode_message("session.end"))
        self._sender.close()
        self.state, self.deadline = SessionState.CLOSING, deadline

    def _finish(self, error: AgentError | None) -> None:
        """Enter the CLOSED state. `error` is the agent's fault, or None if there is none."""
        self.state, self.deadline = SessionState.CLOSED, math.inf
        # The traceback would keep this session and all its audio alive in a reference cycle.
        self._error = error and error.with_traceback(None)
