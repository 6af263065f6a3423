"""Supervision of an agent during a shard: start it, diagnose its failures and restart it."""

import asyncio
import math
import time
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from duplex_sim.adapters.connection_config import DEFAULT_CONNECTION_CONFIG
from duplex_sim.errors import AgentError, ArenaError, Fault, PlatformError
from duplex_sim.limits import SessionLimits
from duplex_sim.recording import Recording, SessionLog
from duplex_sim.session.duplex import DuplexScript
from duplex_sim.session.turns import TurnScript
from duplex_sim.transport.connection import WebSocketConnection
from duplex_sim.transport.session_driver import run_session
from orchestrator.runs.agent_factory import AgentSpec
from orchestrator.sandboxes.interface import GIB, Resources, Sandbox, SandboxState

MIN_RETRY_DELAY_S, MAX_RETRY_DELAY_S = 0.02, 0.5

EXIT_DETECTION_TIMEOUT_S = 2.0
"""The time to wait for an exit status, since an agent's sockets close before its sandbox has one.
"""

HANG_FAULTS = (Fault.NOT_READY, Fault.NO_REPLY, Fault.STALLED)
MAX_CONSECUTIVE_HANGS = 3
"""An agent that hangs in this many consecutive sessions is restarted."""

ADMISSION_TIMEOUT_S = 5.0
"""The value of `SupervisorConfig.admission_timeout_s` in rounds with concurrent sessions.

It is far longer than a normal handshake takes.
"""

LONG_STALL_S = 1.0
"""A simulator stall that is longer than this may be why an agent reaches its time limit.

Every sample lasts longer than this, so a shorter stall cannot be the cause.
"""

MAX_LOG_LINES_SHOWN = 10


@dataclass(frozen=True)
class SupervisorConfig:
    """The resource limits, timeouts and restart limit that apply to an agent."""

    resources: Resources = field(default_factory=Resources)
    start_timeout_s: float = 120.0
    max_restarts: int = 3
    session_limits: SessionLimits = field(default_factory=SessionLimits)
    exit_detection_timeout_s: float = EXIT_DETECTION_TIMEOUT_S
    admission_timeout_s: float | None = None
    """How long an agent may delay a new duplex session while it serves other sessions.

    The timeout applies once the agent has finished one session: first to the handshake, and again
    to `session.ready`. Without it, an agent could reserve its GPU for one session at a time. None
    disables the timeout.
    """


class AgentUnreachableError(ArenaError):
    """The agent never accepted a connection, or an agent at a URL stopped accepting them.

    No sample is at fault, so the run stops and can be resumed.
    """

    def __init__(self, cause: AgentError, log_path: Path | None) -> None:
        hint = " If it needs longer, raise --start-timeout." * (
            cause.fault is Fault.NO_PORT and bool(log_path)
        )
        super().__init__(f"{cause}{hint}{_format_log_tail(log_path)}")
        self.cause = cause


class OverloadedError(PlatformError):
    """The host is too busy to pace sessions in real time. This is a platform error."""

    def __init__(self, symptom: str) -> None:
        super().__init__(
            f"{symptom}: this machine is too busy to pace audio in real time. Nothing is held "
            "against the agent. Free a core or lower --concurrency, and run the same command "
            "again to resume."
        )


@dataclass
class _AgentInstance:
    """The state of one start of the agent, until it exits or is stopped."""

    sandbox: Sandbox
    idle_since: float
    active_session_count: int = 0
    is_warm: bool = False
    """Whether the instance has finished at least one session."""
    consecutive_hang_count: int = 0
    stop_cause: AgentError | None = None
    """The reason why the instance stopped, or None while it is running."""
    log_path: Path | None = None
    is_refunded: bool = False
    """Whether the instance has been exempted from the restart limit."""


class Supervisor:
    """Runs sessions against an agent, which it starts on demand and restarts after a failure.

    When no restarts remain, every session fails immediately with the last instance's error.
    """

    def __init__(
        self, agent: AgentSpec, config: SupervisorConfig, time_limit_s: float, log_directory: Path
    ) -> None:
        self._agent = agent
        self._config = config
        self._time_limit_s = time_limit_s
        self._deadline = time.monotonic() + time_limit_s
        self._log_directory = log_directory
        self._instance: _AgentInstance | None = None
        self._start_count = 0
        self._platform_lost_time = False
        """Whether a simulator stall or a replay has used up a part of the agent's time limit."""
        self.has_connected = asyncio.Event()
        """Set once the agent has accepted its first connection."""
        self._connect_lock = asyncio.Lock()
        self._stop_lock = asyncio.Lock()

    async def run_session(self, script: DuplexScript | TurnScript) -> Recording:
        """Run `script` and return its recording. An agent failure is recorded in the log."""
        limits = self._config.session_limits
        admission_timeout_s = (script.is_paced and self._config.admission_timeout_s) or math.inf
        request_time = time.monotonic()
        try:
            async with self._connect_lock:
                instance, connection = await self._connect(request_time + admission_timeout_s)
        except AgentError as error:
            return Recording.from_failure(error.fault, str(error), script.unanswered_shift_s)
        if instance.is_warm and instance.active_session_count:
            limits = replace(
                limits, ready_timeout_s=min(limits.ready_timeout_s, admission_timeout_s)
            )
        instance.active_session_count += 1
        try:
            recording = await run_session(script, connection, limits)
        finally:
            instance.active_session_count -= 1
            instance.idle_since, instance.is_warm = time.monotonic(), True
        log = recording.log
        self._platform_lost_time |= bool(log.health and log.health.late_max_s > LONG_STALL_S)
        if log.fault not in HANG_FAULTS:
            instance.consecutive_hang_count = 0
        elif not log.is_platform_fault:
            instance.consecutive_hang_count += 1
        if log.fault:
            log = await self._diagnose_failure(instance, log, log.fault)
        self._platform_lost_time |= log.is_platform_fault
        return replace(recording, log=log)

    async def stop(self) -> None:
        """Stop the agent and save its log."""
        if self._instance:
            await self._stop_instance(
                self._instance, AgentError(Fault.DISCONNECTED, "The run ended.")
            )

    @property
    def _is_managed(self) -> bool:
        """Whether the supervisor starts and stops the agent, which it cannot do for a URL."""
        return self._agent.identity.kind != "url"

    async def _connect(
        self, admission_deadline: float
    ) -> tuple[_AgentInstance, WebSocketConnection]:
        """Connect to the agent with backoff, and restart it if necessary.

        `admission_deadline` is the monotonic time by which a busy agent must accept the connection.
        """
        retry_delay_s, timeout_s = MIN_RETRY_DELAY_S, self._config.start_timeout_s
        while True:
            instance = await self._ensure_running()
            remaining_s = (
                admission_deadline - time.monotonic()
                if instance.is_warm and instance.active_session_count
                else math.inf
            )
            try:
                async with asyncio.timeout(min(timeout_s, max(remaining_s, 2 * MAX_RETRY_DELAY_S))):
                    connection = await instance.sandbox.connect()
            except OSError as error:
                await self._detect_exit(instance, 0)
                if remaining_s <= 0 and instance.active_session_count and not instance.stop_cause:
                    message = "The agent rejected a session while it served others."
                    raise AgentError(Fault.NOT_READY, message) from error
                # An agent that has active sessions may be at capacity, so the start timeout does
                # not apply.
                if (
                    not instance.active_session_count
                    and time.monotonic() - instance.idle_since >= timeout_s
                ):
                    await self._stop_instance(instance, self._create_connection_error(error))
                await asyncio.sleep(retry_delay_s)
                retry_delay_s = min(1.2 * retry_delay_s, MAX_RETRY_DELAY_S)
            else:
                self.has_connected.set()
                return instance, connection

    async def _ensure_running(self) -> _AgentInstance:
        """Return the running instance. Start one if there is none and a restart is allowed."""
        instance = self._instance
        if instance and not instance.stop_cause:
            return instance
        if instance and instance.stop_cause:
            # The previous instance must release its GPU before the next one starts.
            async with self._stop_lock:
                pass
            if not self.has_connected.is_set() or not self._is_managed:
                raise AgentUnreachableError(instance.stop_cause, instance.log_path)
            if instance.stop_cause.fault is Fault.TIME_LIMIT:
                raise instance.stop_cause
            if self._start_count > self._config.max_restarts:
                restarts = self._config.max_restarts
                raise AgentError(
                    instance.stop_cause.fault,
                    f"Not played, with all {restarts} restarts spent. {instance.stop_cause}",
                )
        remaining_s = max(0.0, self._deadline - time.monotonic())
        sandbox = self._agent.create_sandbox(
            replace(self._config.resources, time_limit_s=remaining_s)
        )
        await sandbox.start()
        self._start_count += 1
        self._instance = _AgentInstance(sandbox, time.monotonic())
        return self._instance

    async def _diagnose_failure(
        self, instance: _AgentInstance, log: SessionLog, fault: Fault
    ) -> SessionLog:
        """Return the `log` of a failed session, with the exit cause if the agent has exited.

        An agent that has hung in too many consecutive sessions is stopped.
        """
        timeout_s = self._config.exit_detection_timeout_s
        await self._detect_exit(instance, timeout_s if fault is Fault.DISCONNECTED else 0)
        if instance.stop_cause:
            log = log.model_copy(
                update={
                    "fault": instance.stop_cause.fault,
                    "fault_message": str(instance.stop_cause),
                }
            )
            # The session is replayed because the simulator ran late, and the agent may crash in it
            # again. This restart therefore does not count.
            if log.is_platform_fault and not instance.is_refunded:
                self._start_count, instance.is_refunded = self._start_count - 1, True
                self._agent.on_restart_refunded()
        elif instance.consecutive_hang_count >= MAX_CONSECUTIVE_HANGS and self._is_managed:
            await self._stop_instance(
                instance, AgentError(fault, "The agent hung in several sessions in a row.")
            )
        return log

    async def _detect_exit(self, instance: _AgentInstance, timeout_s: float) -> None:
        """Poll the sandbox for up to `timeout_s`, and stop `instance` if the agent has exited."""
        deadline = time.monotonic() + timeout_s * self._is_managed
        while not instance.stop_cause:
            status = await instance.sandbox.get_status()
            if status.state is SandboxState.TIMED_OUT and self._platform_lost_time:
                raise OverloadedError(
                    "The simulator's stalls and replays used up a part of the time limit"
                )
            if status.state is not SandboxState.RUNNING:
                await self._stop_instance(
                    instance, self._create_exit_error(status.state, status.exit_code)
                )
            elif time.monotonic() >= deadline:
                return
            else:
                await asyncio.sleep(EXIT_DETECTION_TIMEOUT_S / 10)

    def _create_exit_error(self, state: SandboxState, exit_code: int | None) -> AgentError:
        if state is SandboxState.OUT_OF_MEMORY:
            limit_gib = self._config.resources.memory_bytes / GIB
            return AgentError(
                Fault.OUT_OF_MEMORY,
                f"The agent ran out of memory (the limit is {limit_gib:.3g} GiB).",
            )
        if state is SandboxState.TIMED_OUT:
            return AgentError(
                Fault.TIME_LIMIT, f"The agent reached its time limit of {self._time_limit_s:g} s."
            )
        return AgentError(Fault.CRASHED, f"The agent crashed or quit, with exit code {exit_code}.")

    def _create_connection_error(self, error: OSError) -> AgentError:
        if not self._is_managed:
            message = (
                f"No agent answers at {self._agent.identity.name} ({str(error) or 'timed out'}). "
                "Start it, and run the same command again."
            )
        else:
            connection_config = self._agent.connection_config
            uses_assigned_port = (
                self._agent.identity.kind == "command"
                and connection_config == DEFAULT_CONNECTION_CONFIG
            )
            port = (
                "the port in $ARENA_PORT"
                if uses_assigned_port
                else f"port {connection_config.port}"
            )
            message = (
                f"The agent did not accept a websocket on {port} within "
                f"{self._config.start_timeout_s:g} s."
            )
        return AgentError(Fault.NO_PORT, message)

    async def _stop_instance(self, instance: _AgentInstance, cause: AgentError) -> None:
        """Record `cause`, save the agent's log and stop its sandbox. A second call does nothing."""
        if instance.stop_cause:
            return
        instance.stop_cause = cause
        async with self._stop_lock:
            try:
                if self._is_managed:
                    instance.log_path = self._save_log(await instance.sandbox.read_logs())
            except PlatformError:
                # If the container engine is down, no log is available and `stop` reports the cause.
                pass
            finally:
                await instance.sandbox.stop()

    def _save_log(self, output: bytes) -> Path:
        """Write `output` to the first unused `agent-N.log`, and return its path."""
        self._log_directory.mkdir(parents=True, exist_ok=True)
        number = 1
        while True:
            path = self._log_directory / f"agent-{number}.log"
            # Exclusive creation is needed because shards that share a directory may stop together.
            with suppress(FileExistsError), path.open("xb") as file:
                file.write(output)
                return path
            number += 1


def _format_log_tail(log_path: Path | None) -> str:
    """Return the location and last lines of an agent's log, for an error message."""
    if log_path is None:
        return ""
    lines = log_path.read_text("utf-8", errors="replace").splitlines()[-MAX_LOG_LINES_SHOWN:]
    tail = "".join(f"\n  {line[:200]}" for line in lines)
    return f"\nIts log is in {log_path}" + (f", and ends:{tail}" if lines else ", and is empty.")
