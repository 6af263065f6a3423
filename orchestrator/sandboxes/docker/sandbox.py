"""The sandbox that runs an agent in a Docker container without a network, behind a
sidecar relay.
"""

import asyncio
import re
import secrets
import socket
import tempfile
import threading
import time
from contextlib import suppress
from pathlib import Path

from docker import APIClient
from docker.errors import APIError

from duplex_sim.adapters.connect import connect_to_host
from duplex_sim.adapters.connection_config import DEFAULT_CONNECTION_CONFIG, ConnectionConfig
from duplex_sim.errors import InputError, PlatformError
from duplex_sim.transport.connection import WebSocketConnection
from orchestrator.images.docker_client import (
    QUICK_CALL_TIMEOUT_S,
    get_unsupported_engine_reason,
    open_engine,
    translate_engine_errors,
)
from orchestrator.images.docker_store import inspect_image
from orchestrator.sandboxes.cancellation import run_to_completion, run_with_rollback
from orchestrator.sandboxes.docker.cleanup import (
    compute_name_prefix,
    list_owners,
    remove_orphaned_resources,
    remove_resources_by_prefix,
)
from orchestrator.sandboxes.docker.container_config import (
    EXECUTION_ERROR_PATTERN,
    SOCKET_NAME,
    DockerObject,
    create_agent_container_config,
    create_relay_container_config,
)
from orchestrator.sandboxes.docker.relay_image import (
    INTERPRETER,
    INTERPRETER_OPTIONS,
    ensure_relay_image,
)
from orchestrator.sandboxes.interface import Resources, SandboxState, SandboxStatus
from orchestrator.sandboxes.oom_monitor import HostOomMonitor

__all__ = ["DockerSandbox", "list_owners", "remove_orphaned_resources"]

RELAY_START_TIMEOUT_S = 30
"""The timeout for the relay to listen, which takes a fraction of a second on an idle machine."""
EXIT_DETECTION_TIMEOUT_S = 5
"""How long the engine may take to detect that a container's process has exited."""
POLL_INTERVAL_S = 0.01
MAX_SOCKET_PATH_BYTES = 107
"""Linux's limit on the path length of a unix socket."""
PRINT_FILE_SCRIPT = "import sys; print(open(sys.argv[1]).read())"
LISTENING_SOCKET_PATTERN = re.compile(rb"^ *\d+: \w+:(\w{4}) \w+:0000 0A ", re.MULTILINE)
"""Matches a listening socket in /proc/net/tcp, and captures its local port in hexadecimal."""
INVALID_IMAGE_ERROR_PATTERN = re.compile(r"over existing file|not (a )?directory")
"""Matches the error for a VOLUME or WORKDIR that is a file, which the engine reports as
a server error.
"""
NO_GPU_ERROR_PATTERN = re.compile(
    r"could not select device driver|GPU vendor from CDI|unresolvable CDI devices"
)


class DockerSandbox:
    """Runs the image `image_id` in an isolated container.

    `owner` identifies the run, so that `remove_orphaned_resources` can clean up after a killed run.
    """

    def __init__(
        self,
        image_id: str,
        resources: Resources,
        owner: str,
        connection_config: ConnectionConfig = DEFAULT_CONNECTION_CONFIG,
    ) -> None:
        self._image_id = image_id
        self._connection_config = connection_config
        self._resources = resources
        self._owner = owner
        # Names are chosen in advance, so that a container can be removed even if its creation timed
        # out.
        self._name = f"{compute_name_prefix(owner)}{secrets.token_hex(6)}"
        self._agent_container = f"{self._name}-agent"
        self._relay_container = f"{self._name}-relay"
        self._directory = Path(tempfile.gettempdir(), self._name)
        self._socket_path = self._directory / "relay" / SOCKET_NAME
        self._lock = threading.Lock()
        self._engine: APIClient | None = None
        self._timer: threading.Timer | None = None
        self._oom_monitor: HostOomMonitor | None = None
        self._has_relay_started = False
        self._has_timed_out = False
        self._launch_error = b""

    async def start(self) -> None:
        await run_with_rollback(self._launch_containers, self.stop)

    async def connect(self) -> WebSocketConnection:
        try:
            return await connect_to_host(
                "localhost", self._connection_config, unix_socket=self._socket_path
            )
        except OSError:
            # The status check raises `PlatformError` if the platform caused the connection failure.
            await self.get_status()
            raise

    async def get_status(self) -> SandboxStatus:
        return await asyncio.to_thread(self._inspect_status)

    async def read_logs(self) -> bytes:
        return await asyncio.to_thread(self._read_logs)

    async def stop(self) -> None:
        await run_to_completion(self._remove_resources)

    async def list_listening_ports(self) -> list[int]:
        """Return the TCP ports on which the agent listens, on any address."""
        return await asyncio.to_thread(self._read_ports)

    def _launch_containers(self) -> None:
        with self._lock, translate_engine_errors():
            self._engine = engine = open_engine()
            info = engine.info()
            if reason := get_unsupported_engine_reason(engine.base_url, info):
                raise PlatformError(f"{reason} Or start the container yourself, and pass --url.")
            image = self._inspect_runnable_image(engine)
            container_config = create_agent_container_config(
                image,
                self._resources,
                info["NCPU"],
                self._name,
                self._owner,
                self._connection_config.port,
            )
            relay_tag = ensure_relay_image(engine)
            self._create_agent(engine, container_config)
            # The directory is created after the container, because orphaned resources are
            # discovered through their containers.
            self._create_socket_directory()
            self._oom_monitor = HostOomMonitor()
            if self._start_agent(engine):
                self._start_timer()
                self._start_relay(engine, relay_tag)
            engine.timeout = QUICK_CALL_TIMEOUT_S

    def _inspect_runnable_image(self, engine: APIClient) -> DockerObject:
        image = inspect_image(engine, self._image_id)
        config = image.get("Config") or {}
        if not (config.get("Entrypoint") or config.get("Cmd")):
            raise InputError("The image has no command. Add CMD or ENTRYPOINT to its Dockerfile.")
        return image

    def _create_socket_directory(self) -> None:
        if len(bytes(self._socket_path)) > MAX_SOCKET_PATH_BYTES:
            raise PlatformError(
                f"{self._socket_path} is too long for a unix socket. Set TMPDIR to a shorter path."
            )
        # The outer directory excludes other users. The inner one is world-writable so that the
        # relay's user can create the socket.
        self._directory.mkdir(mode=0o700)
        self._socket_path.parent.mkdir()
        self._socket_path.parent.chmod(0o777)

    def _create_agent(self, engine: APIClient, container_config: DockerObject) -> None:
        try:
            _create_container(engine, container_config, self._agent_container)
        except APIError as error:
            if error.is_client_error() or INVALID_IMAGE_ERROR_PATTERN.search(
                str(error.explanation)
            ):
                raise InputError(
                    f"Docker cannot create a container from this image: {error.explanation}. "
                    "Correct its Dockerfile, or the resource limit that the error names."
                ) from error
            raise

    def _start_agent(self, engine: APIClient) -> bool:
        """Start the agent.

        Return False if the image's command cannot run, which counts as an agent crash.
        """
        try:
            engine.start(self._agent_container)
        except APIError as error:
            explanation = str(error.explanation)
            if cause := EXECUTION_ERROR_PATTERN.search(explanation):
                self._launch_error = f"The image's command cannot run: {cause[0]}\n".encode()
                return False
            if NO_GPU_ERROR_PATTERN.search(explanation):
                raise PlatformError(
                    "This Docker engine cannot give a container a GPU. Install the NVIDIA driver "
                    "and the NVIDIA Container Toolkit and restart Docker, or pass --gpus 0."
                ) from error
            raise
        return True

    def _start_timer(self) -> None:
        if self._resources.time_limit_s is not None:
            self._timer = threading.Timer(self._resources.time_limit_s, self._kill_on_timeout)
            self._timer.daemon = True
            self._timer.start()

    def _start_relay(self, engine: APIClient, image: str) -> None:
        container_config = create_relay_container_config(
            image,
            self._agent_container,
            self._socket_path.parent,
            self._owner,
            self._connection_config.port,
        )
        try:
            _create_container(engine, container_config, self._relay_container)
            engine.start(self._relay_container)
        except APIError:
            # If the agent exits immediately, its network namespace is gone before the relay can
            # join it.
            if self._wait_for_agent_exit(engine):
                return
            raise
        deadline = time.monotonic() + RELAY_START_TIMEOUT_S
        while not self._is_relay_listening():
            if time.monotonic() > deadline or not _is_running(engine, self._relay_container):
                raise self._create_relay_error(engine)
            time.sleep(POLL_INTERVAL_S)
        self._has_relay_started = True

    def _wait_for_agent_exit(self, engine: APIClient) -> bool:
        """Return whether the agent's container exits within `EXIT_DETECTION_TIMEOUT_S`."""
        deadline = time.monotonic() + EXIT_DETECTION_TIMEOUT_S
        while _is_running(engine, self._agent_container):
            if time.monotonic() > deadline:
                return False
            time.sleep(POLL_INTERVAL_S)
        return True

    def _is_relay_listening(self) -> bool:
        """Return whether the relay's socket accepts connections.

        The container's state is not used, because the engine reports the relay's exit with a delay.
        """
        with socket.socket(socket.AF_UNIX) as probe:
            probe.setblocking(False)
            return probe.connect_ex(str(self._socket_path)) == 0

    def _create_relay_error(self, engine: APIClient) -> PlatformError:
        output = engine.logs(self._relay_container, tail=5).decode(errors="replace").strip()
        return PlatformError(
            f"The relay to the agent is not responding (its output was {output!r}). This is not "
            f"the agent's fault. Check that the engine can access {self._directory.parent}, then "
            "run again."
        )

    def _kill_on_timeout(self) -> None:
        # Errors are ignored. The kill fails if the agent has already exited, or if the engine is
        # unreachable, which `get_status` reports.
        with self._lock, suppress(OSError):
            if self._engine:
                self._engine.kill(self._agent_container)
                self._has_timed_out = True

    def _inspect_status(self) -> SandboxStatus:
        with self._lock, translate_engine_errors():
            if not self._engine:
                return SandboxStatus(SandboxState.EXITED)
            state = self._engine.inspect_container(self._agent_container)["State"]
            if self._has_relay_started and not self._is_relay_listening():
                raise self._create_relay_error(self._engine)
            exit_code = None if state["Running"] else state["ExitCode"]
            if self._has_timed_out:
                return SandboxStatus(SandboxState.TIMED_OUT, exit_code)
            process_state = SandboxState.RUNNING if state["Running"] else SandboxState.EXITED
            # If the OOM killer terminates only a child process, the exit code can be 0.
            status = SandboxStatus(
                SandboxState.OUT_OF_MEMORY if state["OOMKilled"] else process_state, exit_code
            )
            return self._oom_monitor.check_status(status) if self._oom_monitor else status

    def _read_logs(self) -> bytes:
        with self._lock, translate_engine_errors():
            if not self._engine:
                return b""
            output = self._launch_error or self._engine.logs(self._agent_container)
            return output[-self._resources.log_bytes :]

    def _read_ports(self) -> list[int]:
        with self._lock, translate_engine_errors():
            if not self._engine:
                return []
            # The command runs in the relay's container, which shares the agent's network namespace
            # and is trusted.
            command = [str(INTERPRETER), *INTERPRETER_OPTIONS, "-c", PRINT_FILE_SCRIPT]
            socket_tables = b"".join(
                self._engine.exec_start(
                    self._engine.exec_create(self._relay_container, [*command, table])["Id"]
                )
                for table in ("/proc/net/tcp", "/proc/net/tcp6")
            )
        return sorted({int(port, 16) for port in LISTENING_SOCKET_PATTERN.findall(socket_tables)})

    def _remove_resources(self) -> None:
        with self._lock, translate_engine_errors():
            if self._timer:
                self._timer.cancel()
            if self._oom_monitor:
                self._oom_monitor.stop()
            if self._engine:
                remove_resources_by_prefix(self._engine, self._owner, self._name)
                self._engine.close()
                self._engine = None


def _create_container(engine: APIClient, container_config: DockerObject, name: str) -> None:
    engine.create_container_from_config(container_config, name)  # type: ignore[no-untyped-call]


def _is_running(engine: APIClient, container: str) -> bool:
    return bool(engine.inspect_container(container)["State"]["Running"])
