"""The script and the state machine of a session in turns mode."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from duplex_sim import protocol
from duplex_sim.audio import SAMPLE_RATE_HZ, Pcm
from duplex_sim.errors import AgentError, Fault
from duplex_sim.limits import SessionLimits
from duplex_sim.recording import Exchange, Recording, SessionLog
from duplex_sim.session.base import BackgroundRunner, BaseSession, MessageSender, SessionState
from duplex_sim.session.degrader import AudioDegrader

CHUNK_SAMPLES = SAMPLE_RATE_HZ
"""A turn is sent in chunks of 1 s, far below the default message size limit of WebSocket
servers."""

CLOSE_TIMEOUT_S = 1.0
"""All replies have arrived before the session closes, so this timeout never fails an agent."""

MAX_TIMER_LATENESS_S = 1.0
"""A timer that fires later than this shows that the simulator was stalled. The reply may then be
waiting unread, so the deadline is extended."""


@dataclass(frozen=True)
class ScriptedTurn:
    """One user turn that the simulator sends."""

    pcm: Pcm
    """The user's speech at 16 kHz. It is empty in a text-only turn."""
    text: str | None = None
    wants_audio: bool = False


@dataclass(frozen=True)
class TurnScript:
    """The user's side of a session in turns mode."""

    turns: Sequence[ScriptedTurn]

    def create_session(
        self, sender: MessageSender, limits: SessionLimits, now: float
    ) -> BaseSession:
        """Start a session in turns mode that plays this script through `sender`."""
        return TurnSession(self, sender, limits, now)

    def degrade_audio(self, degrader: AudioDegrader) -> Self:
        """Return a copy in which the audio of each turn has been processed by `degrader`."""
        turns = [replace(turn, pcm=degrader.degrade_pcm(turn.pcm)) for turn in self.turns]
        return replace(self, turns=turns)

    @property
    def unanswered_shift_s(self) -> None:
        """Always None, because turns mode has no event to move."""

    @property
    def is_paced(self) -> bool:
        """A turn-based session sends each turn without pacing."""
        return False


class TurnSession(BaseSession):
    """Sends each user turn without pacing, and waits for the complete reply before the next
    turn."""

    def __init__(
        self, script: TurnScript, sender: MessageSender, limits: SessionLimits, now: float
    ) -> None:
        super().__init__(protocol.SessionMode.TURNS, sender, limits, now)
        self._turns = script.turns
        self._exchanges: list[Exchange] = []
        self._replies: list[Pcm] = []
        self._agent_sample_rate_hz = SAMPLE_RATE_HZ
        self._reply_audio = bytearray()
        self._total_audio_bytes = 0
        self._turn_sent_at = now

    def tick(self, now: float) -> None:
        if now < self.deadline:
            return
        if self.state is SessionState.CLOSING:
            self._finish(None)
        elif (
            now - self.deadline - self._sender.get_receive_cpu_time_s(self.deadline)
            > MAX_TIMER_LATENESS_S
        ):
            self.deadline = now + self._limits.max_read_lag_s
        elif self.state is SessionState.HANDSHAKE:
            self._fail_not_ready()
        else:
            message = (
                f"The agent did not send response.end within {self._limits.reply_timeout_s:g} s."
            )
            self._finish(AgentError(Fault.NO_REPLY, message))

    def start_background_work(self, run_in_background: BackgroundRunner) -> None:
        """Do nothing, because turns mode has no stop policy."""

    def get_recording(self) -> Recording:
        log = SessionLog(
            duration_s=self._turn_sent_at - self._started_at if self._replies else 0.0,
            fault=self._error.fault if self._error else None,
            fault_message=str(self._error) if self._error else None,
            exchanges=tuple(self._exchanges),
        )
        user_turns = [turn.pcm for turn in self._turns[: len(self._replies)]]
        return Recording.from_turns(log, user_turns, self._replies, self._agent_sample_rate_hz)

    def _start_streaming(self, sample_rate: int, now: float) -> None:
        self._agent_sample_rate_hz = sample_rate
        self._send_next_turn(now)

    def _send_next_turn(self, now: float) -> None:
        """Send the next turn, or close the session if every turn has a reply."""
        self._turn_sent_at, self._text_parts, self._reply_audio = now, [], bytearray()
        if len(self._replies) == len(self._turns):
            self._close(now + CLOSE_TIMEOUT_S)
            return
        turn = self._turns[len(self._replies)]
        self._sender.send(protocol.encode_turn_start(turn.text, turn.wants_audio))
        for start in range(0, len(turn.pcm), CHUNK_SAMPLES):
            self._sender.send(turn.pcm[start : start + CHUNK_SAMPLES].tobytes())
        self._sender.send(protocol.encode_message("turn.end"))
        self.deadline = now + self._limits.reply_timeout_s

    def _handle_audio(self, chunk: bytes, now: float) -> None:
        self._total_audio_bytes += len(chunk)
        if self._total_audio_bytes > self._limits.max_reply_audio_bytes:
            raise AgentError(
                Fault.TOO_MUCH_AUDIO,
                f"The agent sent more than {self._limits.max_reply_audio_bytes:,} bytes of audio "
                "in one dialogue.",
            )
        if self._turns[len(self._replies)].wants_audio:
            self._reply_audio += chunk

    def _handle_control_message(
        self, control_message: protocol.AudioClear | protocol.ResponseEnd, now: float
    ) -> None:
        if isinstance(control_message, protocol.AudioClear):
            self._reply_audio.clear()
            return
        self._replies.append(np.frombuffer(self._reply_audio, "<i2", len(self._reply_audio) // 2))
        self._exchanges.append(
            Exchange(text="".join(self._text_parts), took_s=now - self._turn_sent_at)
        )
        self._send_next_turn(now)
