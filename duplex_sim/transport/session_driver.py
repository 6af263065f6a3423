"""Drives a session with the real clock and a real connection."""

import asyncio
import time
from collections.abc import Callable
from functools import partial
from typing import Any

from duplex_sim.errors import AgentError
from duplex_sim.executor import run_in_audio_executor
from duplex_sim.limits import SessionLimits
from duplex_sim.protocol import FRAME_S
from duplex_sim.recording import Recording
from duplex_sim.session.base import SessionState
from duplex_sim.session.duplex import DuplexScript
from duplex_sim.session.turns import TurnScript
from duplex_sim.transport.connection import WebSocketConnection
from duplex_sim.transport.tick_scheduler import get_tick_scheduler


async def run_session(
    script: DuplexScript | TurnScript, connection: WebSocketConnection, limits: SessionLimits
) -> Recording:
    """Run `script` as one session, close `connection` and return the recording.

    An agent's fault is not raised. It is stored in the recording's log.
    """
    driver = _SessionDriver(script, connection, limits)
    try:
        await driver.finished
    finally:
        driver.cancel_tick()
        connection.abort()
    return driver.session.get_recording()


class _SessionDriver:
    """Forwards connection events and timer ticks to a session until the session is closed."""

    __slots__ = ("_pacer", "_tick_ms", "_tick_scheduler", "finished", "session")

    def __init__(
        self,
        script: DuplexScript | TurnScript,
        connection: WebSocketConnection,
        limits: SessionLimits,
    ) -> None:
        loop = asyncio.get_running_loop()
        self._tick_scheduler = get_tick_scheduler(loop)
        self._tick_ms = 0
        self.finished: asyncio.Future[None] = loop.create_future()
        self.session = script.create_session(connection, limits, time.monotonic())
        self._pacer = self.session.pacer
        connection.listener = self
        if connection.error:
            self.session.connection_ended(connection.error)
        self._schedule_tick_or_finish()

    def message_received(self, message: bytes | str, now: float) -> None:
        previous_state = self.session.state
        self.session.message_received(message, now)
        if self.session.state is not previous_state:
            self.cancel_tick()
            self._schedule_tick_or_finish()

    def connection_ended(self, error: AgentError) -> None:
        # Record any missed deadline first, because the simulator's lateness may be why the agent
        # disconnected.
        if self.session.state is SessionState.STREAMING:
            self.session.tick(time.monotonic())
        self.session.connection_ended(error)
        self.cancel_tick()
        self._schedule_tick_or_finish()

    def cancel_tick(self) -> None:
        self._tick_scheduler.cancel_tick(self._tick_ms, self)

    def _schedule_tick_or_finish(self) -> None:
        if self.finished.done():
            return
        if self.session.state is SessionState.CLOSED:
            self.finished.set_result(None)
        else:
            self._tick_ms = self._tick_scheduler.schedule_tick(self.session.deadline, self)

    def tick(self) -> bool:
        """Send the frames that are due, and enforce the session's timeouts.

        Return True if the next tick is exactly one frame later.
        """
        now, pacer = time.monotonic(), self._pacer
        try:
            # Fast path: exactly one frame is due and it is not the last frame of its batch, so the
            # session state does not change.
            if pacer and len(pacer.prepared_frames) > 1 and 0 <= now - pacer.deadline < FRAME_S:
                pacer.send_next_frame(now)
                return True
            self.session.tick(now)
            self.session.start_background_work(self._run_in_background)
        except Exception as error:
            self._fail(error)
        self._schedule_tick_or_finish()
        return False

    def _run_in_background(
        self, function: Callable[[], Any], on_result: Callable[[Any], None]
    ) -> None:
        run_in_audio_executor(function).add_done_callback(partial(self._deliver_result, on_result))

    def _deliver_result(
        self, on_result: Callable[[Any], None], future: asyncio.Future[Any]
    ) -> None:
        if error := future.exception():
            self._fail(error)
        else:
            on_result(future.result())

    def _fail(self, error: BaseException) -> None:
        """Make `run_session` raise `error`, which is a bug in the simulator.

        The event loop would only log an exception from a callback, and the session would hang.
        """
        if not self.finished.done():
            self.finished.set_exception(error)
