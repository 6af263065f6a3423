"""Short probe sessions with one agent instance, which record the data that the checks need."""

import asyncio
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum, auto
from http import HTTPStatus

from duplex_sim.errors import Fault
from duplex_sim.limits import SessionLimits
from duplex_sim.recording import Recording
from duplex_sim.session.duplex import DuplexScript
from duplex_sim.session.turns import TurnScript
from duplex_sim.transport.connection import HandshakeRefusedError, WebSocketConnection
from duplex_sim.transport.session_driver import run_session
from orchestrator.runs.supervisor import EXIT_DETECTION_TIMEOUT_S, SupervisorConfig
from orchestrator.sandboxes.docker.sandbox import DockerSandbox
from orchestrator.sandboxes.interface import Sandbox, SandboxState, SandboxStatus

SESSIONS_TIMEOUT_S = 28.0
"""The time for all sessions, in addition to the unused part of the start timeout."""

RECONNECT_TIMEOUT_S = 5.0
POLL_INTERVAL_S = 0.05

WRONG_PATH_STATUSES = (HTTPStatus.OK, HTTPStatus.NOT_FOUND)
"""Handshake statuses that are not retried.

Any other status can mean that the server is loading or busy, so a round would retry.
"""


class ProbeStep(Enum):
    """The probe sessions, in order.

    The lower-case name is part of the saved recording's file name.
    """

    OPENING = auto()
    """A session without user speech, which tests the handshake and detects a greeting."""
    CONVERSATION = auto()
    """A duplex session in which the user interrupts the agent's answer."""
    DIALOGUE = auto()
    """A turn-based session with one speech turn and one text turn."""


@dataclass(frozen=True)
class ProbeSession:
    """The outcome of one probe session."""

    recording: Recording
    max_read_stall_s: float
    """The longest time for which the agent did not read from its connection."""


@dataclass
class ProbeRun:
    """Everything that was observed while probing one agent instance."""

    startup_duration_s: float | None = None
    """The time from launch to the first accepted websocket, or None if none was accepted."""
    sessions: dict[ProbeStep, ProbeSession] = field(default_factory=dict)
    """The sessions that ran. No session runs after the first one that has a fault."""
    connection_error: OSError | None = None
    """The error that prevented the next session from connecting."""
    has_timed_out: bool = False
    status: SandboxStatus = field(default_factory=lambda: SandboxStatus(SandboxState.RUNNING))
    listening_ports: list[int] = field(default_factory=list)
    """The ports on which the container listened. They are read only if it accepted no websocket."""
    log: str = ""


async def run_probe_sessions(
    probe_run: ProbeRun,
    sandbox: Sandbox,
    scripts: Mapping[ProbeStep, DuplexScript | TurnScript],
    supervisor_config: SupervisorConfig,
) -> None:
    """Start `sandbox`, run `scripts` in order, stop it, and store the observations in
    `probe_run`.
    """
    await sandbox.start()
    try:
        try:
            async with asyncio.timeout(supervisor_config.start_timeout_s + SESSIONS_TIMEOUT_S):
                await _run_scripts(probe_run, sandbox, scripts, supervisor_config)
        except TimeoutError:
            probe_run.has_timed_out = True
        probe_run.status = await sandbox.get_status()
        is_running = probe_run.status.state is SandboxState.RUNNING
        if (
            probe_run.startup_duration_s is None
            and is_running
            and isinstance(sandbox, DockerSandbox)
        ):
            probe_run.listening_ports = await sandbox.list_listening_ports()
        probe_run.log = (await sandbox.read_logs()).decode(errors="replace")
    finally:
        await sandbox.stop()


async def _run_scripts(
    probe_run: ProbeRun,
    sandbox: Sandbox,
    scripts: Mapping[ProbeStep, DuplexScript | TurnScript],
    supervisor_config: SupervisorConfig,
) -> None:
    launched_at, timeout_s = time.monotonic(), supervisor_config.start_timeout_s
    for step, script in scripts.items():
        try:
            connection = await _connect_with_retries(sandbox, timeout_s)
        except OSError as connection_error:
            probe_run.connection_error = connection_error
            return
        if probe_run.startup_duration_s is None:
            probe_run.startup_duration_s, timeout_s = (
                time.monotonic() - launched_at,
                RECONNECT_TIMEOUT_S,
            )
        probe_run.sessions[step] = session = await _run_probe_session(
            script, connection, supervisor_config.session_limits
        )
        if session.recording.log.fault is Fault.DISCONNECTED:
            await _wait_for_exit(sandbox)
        if session.recording.log.fault:
            return


async def _connect_with_retries(sandbox: Sandbox, timeout_s: float) -> WebSocketConnection:
    connection_error: OSError = TimeoutError("timed out")
    deadline = time.monotonic() + timeout_s
    while (remaining_s := deadline - time.monotonic()) > 0:
        try:
            return await asyncio.wait_for(sandbox.connect(), remaining_s)
        except TimeoutError:
            break
        except OSError as error:
            connection_error = error
        is_permanent = (
            isinstance(connection_error, HandshakeRefusedError)
            and connection_error.status in WRONG_PATH_STATUSES
        )
        if is_permanent or (await sandbox.get_status()).state is not SandboxState.RUNNING:
            break
        await asyncio.sleep(POLL_INTERVAL_S)
    raise connection_error


def is_wrong_path(connection_error: OSError | None) -> bool:
    """Return whether the server rejected the websocket handshake with a status below 500."""
    return (
        isinstance(connection_error, HandshakeRefusedError)
        and connection_error.status < HTTPStatus.INTERNAL_SERVER_ERROR
    )


async def _run_probe_session(
    script: DuplexScript | TurnScript, connection: WebSocketConnection, limits: SessionLimits
) -> ProbeSession:
    """Run one session, and measure with pings how long the agent stops reading.

    Socket buffers can hold minutes of unread audio, so sends to a slow agent do not block. A late
    pong shows the stall immediately.
    """
    session_task = asyncio.ensure_future(run_session(script, connection, limits))
    max_read_stall_s, pinged_at = 0.0, None
    try:
        while not (await asyncio.wait([session_task], timeout=POLL_INTERVAL_S))[0]:
            if pinged_at is None or connection.last_pong_at >= pinged_at:
                pinged_at = time.monotonic()
                connection.ping()
            elif connection.last_pong_at:
                # Stalls count only after the first pong, because earlier time belongs to the
                # handshake and some servers never send pongs.
                max_read_stall_s = max(max_read_stall_s, time.monotonic() - pinged_at)
    finally:
        session_task.cancel()
    return ProbeSession(session_task.result(), max_read_stall_s)


async def _wait_for_exit(sandbox: Sandbox) -> None:
    for _ in range(round(EXIT_DETECTION_TIMEOUT_S / POLL_INTERVAL_S)):
        if (await sandbox.get_status()).state is not SandboxState.RUNNING:
            return
        await asyncio.sleep(POLL_INTERVAL_S)
