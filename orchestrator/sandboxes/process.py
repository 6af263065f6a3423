"""The back end that runs an agent as a local process.

It has no isolation, so it is for trusted code.
"""

import asyncio
import math
import os
import signal
import socket
import subprocess
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from duplex_sim.adapters.connect import connect_to_host
from duplex_sim.adapters.connection_config import DEFAULT_CONNECTION_CONFIG, ConnectionConfig
from duplex_sim.errors import InputError
from duplex_sim.transport.connection import WebSocketConnection
from orchestrator.sandboxes.cancellation import run_to_completion, run_with_rollback
from orchestrator.sandboxes.interface import Resources, SandboxState, SandboxStatus

HOST = "127.0.0.1"
SECRET_VARIABLES = ("ARENA_JUDGE_API_KEY", "ARENA_ASR_API_KEY", "ARENA_AGENT_API_KEY")
POLL_INTERVAL_S = 0.02
"""The interval between reads of the agent's output, which bounds the CPU cost of reading it.

An agent that prints more than the pipe's capacity per interval (64 KiB, or 3 MB/s) blocks.
"""
READ_BYTES = 2**20
"""The maximum capacity of a pipe, so that one read always empties it."""


class ProcessSandbox:
    """Runs `command` as a local process.

    Without `connection_config`, the agent must use the arena protocol and listen on $ARENA_PORT.
    """

    def __init__(
        self,
        command: Sequence[str],
        resources: Resources,
        connection_config: ConnectionConfig | None = None,
    ) -> None:
        self._command = list(command)
        self._resources = resources
        self._agent_process: _AgentProcess | None = None
        self._connection_config = connection_config or DEFAULT_CONNECTION_CONFIG
        self._port = connection_config.port if connection_config else 0

    async def start(self) -> None:
        await run_with_rollback(self._launch_process, self.stop)

    async def connect(self) -> WebSocketConnection:
        return await connect_to_host(HOST, self._connection_config)

    async def get_status(self) -> SandboxStatus:
        return (
            await asyncio.to_thread(self._agent_process.poll_status)
            if self._agent_process
            else SandboxStatus(SandboxState.EXITED)
        )

    async def read_logs(self) -> bytes:
        return (
            await asyncio.to_thread(self._agent_process.read_output) if self._agent_process else b""
        )

    async def stop(self) -> None:
        if self._agent_process:
            await run_to_completion(self._agent_process.kill)

    def _launch_process(self) -> None:
        if not self._command:
            raise InputError("The agent's command is empty. Specify the program that starts it.")
        port = _find_free_port(self._port)
        self._connection_config = replace(self._connection_config, port=port)
        environment = {
            name: value for name, value in os.environ.items() if name not in SECRET_VARIABLES
        }
        # Without PYTHONUNBUFFERED, a Python agent would lose its buffered output when it is killed.
        environment |= {"ARENA_HOST": HOST, "ARENA_PORT": str(port), "PYTHONUNBUFFERED": "1"}
        try:
            self._agent_process = _AgentProcess(self._command, environment, self._resources)
        except OSError as error:
            raise InputError(
                f"Cannot run {self._command[0]}: {error.strerror}. "
                "Specify an executable file, or a program on PATH."
            ) from error


def _find_free_port(port: int) -> int:
    """Return `port` after checking that it is free, or any free port if `port` is 0."""
    try:
        with socket.create_server((HOST, port)) as reservation:
            return int(reservation.getsockname()[1])
    except OSError as error:
        # The process that already listens on the port would be scored instead of the agent.
        raise InputError(
            f"Port {port} is not free for the agent ({os.strerror(error.errno or 0)}). Stop the "
            "process that uses it, or choose another port with --port."
        ) from error


class _AgentProcess:
    """A process group, with a thread that keeps the tail of its output and enforces its
    time limit.
    """

    def __init__(
        self, command: list[str], environment: dict[str, str], resources: Resources
    ) -> None:
        self._process = subprocess.Popen(
            command,
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            bufsize=0,
            start_new_session=True,
        )
        assert self._process.stdout
        self._pipe = self._process.stdout
        os.set_blocking(self._pipe.fileno(), False)
        time_limit_s = resources.time_limit_s
        self._deadline = math.inf if time_limit_s is None else time.monotonic() + time_limit_s
        self._log_bytes = resources.log_bytes
        self._output_tail = bytearray()
        self._status = SandboxStatus(SandboxState.RUNNING)
        self._lock = threading.RLock()
        threading.Thread(target=self._poll_until_exit, name="agent-watch", daemon=True).start()

    def poll_status(self) -> SandboxStatus:
        with self._lock:
            if self._status.state is SandboxState.RUNNING:
                self._drain_pipe()
                if self._process.poll() is not None:
                    self.kill()
                elif time.monotonic() >= self._deadline:
                    self.kill(SandboxState.TIMED_OUT)
            return self._status

    def read_output(self) -> bytes:
        with self._lock:
            self.poll_status()
            return bytes(self._output_tail)

    def kill(self, state: SandboxState = SandboxState.EXITED) -> None:
        """Kill the process group at most once, because its id can later be reused by
        another group.
        """
        with self._lock:
            if self._status.state is not SandboxState.RUNNING:
                return
            # The group can be empty already. macOS raises PermissionError if only zombies remain.
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, signal.SIGKILL)
            return_code = self._process.wait()
            self._drain_pipe()
            self._pipe.close()
            # Termination by a signal is reported as 128 plus the signal number, as in shells and
            # Docker.
            self._status = SandboxStatus(
                state, return_code if return_code >= 0 else 128 - return_code
            )

    def _poll_until_exit(self) -> None:
        while self.poll_status().state is SandboxState.RUNNING:
            time.sleep(POLL_INTERVAL_S)

    def _drain_pipe(self) -> None:
        self._output_tail += self._pipe.read(READ_BYTES) or b""
        del self._output_tail[: max(0, len(self._output_tail) - self._log_bytes)]
