"""The sandbox that runs an agent in a pod isolated by a NetworkPolicy, behind a sidecar relay."""

import asyncio
import time
from dataclasses import replace
from typing import Protocol

from duplex_sim.adapters.connect import connect_to_host
from duplex_sim.adapters.connection_config import DEFAULT_CONNECTION_CONFIG, ConnectionConfig
from duplex_sim.errors import PlatformError
from duplex_sim.transport.connection import WebSocketConnection
from orchestrator.sandboxes.interface import Resources, SandboxState, SandboxStatus
from orchestrator.sandboxes.kubernetes.labels import RELAY_PORT
from orchestrator.sandboxes.oom_monitor import HostOomMonitor

RELAY_REACHABLE_TIMEOUT_S = 60
"""The timeout for the NetworkPolicy that admits the simulator to take effect."""
CONNECT_TIMEOUT_S, RETRY_INTERVAL_S = 1.0, 0.2
TERMINATION_STATUS_TIMEOUT_S = 60
"""The timeout for Kubernetes to report why a pod terminated, which usually takes 2 or 3 s."""


class AgentPodController(Protocol):
    """Control of an agent's pod.

    `AgentPod` implements it directly. A simulator has no Kubernetes credentials, so its
    implementation forwards each call to the worker.
    """

    async def start(self, time_limit_s: float | None) -> str:
        """Start the pod, and return its IP address once the agent's process has started."""

    async def get_status(self, timeout_s: float) -> SandboxStatus:
        """Return the status as soon as the pod terminates, or after `timeout_s` seconds."""

    async def read_logs(self) -> bytes: ...

    async def stop(self) -> None: ...


class KubernetesSandbox:
    """Implements `Sandbox` for a pod.

    This code runs on the agent's node, so it can detect that the node ran out of memory.
    """

    def __init__(
        self,
        pod: AgentPodController,
        resources: Resources,
        connection_config: ConnectionConfig = DEFAULT_CONNECTION_CONFIG,
    ) -> None:
        self._pod = pod
        self._time_limit_s = resources.time_limit_s
        self._connection_config = replace(connection_config, port=RELAY_PORT)
        self._address = ""
        self._oom_monitor: HostOomMonitor | None = None
        self._liveness_connection: asyncio.BaseTransport | None = None
        """An idle connection to the relay, which detects the pod's termination.

        The connection closes before Kubernetes reports the termination.
        """

    async def start(self) -> None:
        self._oom_monitor = HostOomMonitor()
        try:
            self._address = await self._pod.start(self._time_limit_s)
            await self._connect_to_relay()
        except BaseException:
            await self.stop()
            raise

    async def connect(self) -> WebSocketConnection:
        try:
            if self._is_terminating:
                # The IP address may already have been reassigned to another pod.
                raise ConnectionRefusedError("The agent's pod has terminated.")
            return await connect_to_host(self._address, self._connection_config)
        except OSError:
            # The status check raises `PlatformError` if the platform caused the connection failure.
            await self.get_status()
            raise

    async def get_status(self) -> SandboxStatus:
        # An evicted pod is killed before the eviction is reported, and must not be mistaken for an
        # agent crash in the meantime.
        is_terminating = self._is_terminating
        status = await self._pod.get_status(TERMINATION_STATUS_TIMEOUT_S if is_terminating else 0)
        if is_terminating and status.state is SandboxState.RUNNING:
            raise PlatformError(
                "The agent's pod stopped responding, and Kubernetes reported no reason within "
                f"{TERMINATION_STATUS_TIMEOUT_S} s."
            )
        return self._oom_monitor.check_status(status) if self._oom_monitor else status

    async def read_logs(self) -> bytes:
        return await self._pod.read_logs()

    async def stop(self) -> None:
        if self._oom_monitor:
            self._oom_monitor.stop()
        if self._liveness_connection:
            self._liveness_connection.close()
        await self._pod.stop()

    @property
    def _is_terminating(self) -> bool:
        return self._liveness_connection is None or self._liveness_connection.is_closing()

    async def _connect_to_relay(self) -> None:
        loop, deadline = asyncio.get_running_loop(), time.monotonic() + RELAY_REACHABLE_TIMEOUT_S
        while (await self._pod.get_status(0)).state is SandboxState.RUNNING:
            try:
                async with asyncio.timeout(CONNECT_TIMEOUT_S):
                    self._liveness_connection, _ = await loop.create_connection(
                        asyncio.Protocol, self._address, RELAY_PORT
                    )
                return
            except OSError as error:
                if time.monotonic() > deadline:
                    raise PlatformError(
                        f"The simulator cannot reach the agent's pod on port {RELAY_PORT}. "
                        "Check the NetworkPolicies of its namespace."
                    ) from error
                await asyncio.sleep(RETRY_INTERVAL_S)
