"""The successive agent pods of one shard, which run one at a time on the simulator's node."""

import asyncio
from collections.abc import Callable
from contextlib import suppress

from duplex_sim.errors import PlatformError
from orchestrator.sandboxes.interface import SandboxState, SandboxStatus
from orchestrator.sandboxes.kubernetes import pod_status
from orchestrator.sandboxes.kubernetes.agent_pod import AgentPod
from orchestrator.sandboxes.kubernetes.labels import PodRole
from orchestrator.worker.kubernetes.messages import AgentStartRequest


class AgentRestarts:
    """Starts and stops a shard's agent instances, within the round's restart limit.

    Instances are numbered from 0, so that a delayed request for one instance does not affect the
    next.
    """

    def __init__(
        self,
        create_pod: Callable[[], AgentPod],
        max_restarts: int,
        store_log: Callable[[bytes], object],
    ) -> None:
        self.pod = create_pod()
        """The current pod. The first one is scheduled before the simulator that requests it."""
        self.instance_index = 0
        self.used_restarts = 0
        self._create_pod = create_pod
        self._max_restarts = max_restarts
        self._is_closed = False
        self._store_log = store_log
        self._pod_lock = asyncio.Lock()

    async def start(self, instance_index: int, request: AgentStartRequest) -> str:
        """Start instance `instance_index`, and return its IP address.

        It must be the current instance, or the next one if the current instance has been removed.
        """
        async with self._pod_lock:
            used_restarts = instance_index - request.refunded
            is_next = instance_index == self.instance_index + 1 and self.pod.job.is_removed
            if is_next and used_restarts <= self._max_restarts and not self._is_closed:
                self.pod, self.instance_index, self.used_restarts = (
                    self._create_pod(),
                    instance_index,
                    used_restarts,
                )
            if instance_index != self.instance_index or self.pod.job.is_removed:
                raise PlatformError(
                    f"Agent instance {instance_index} cannot start: it is out of order or "
                    "exceeds the restart limit."
                )
            await self.pod.job.create()
        return await self.pod.start(request.time_limit_s)

    async def get_status(self, instance_index: int, timeout_s: float) -> SandboxStatus:
        return (
            await self.pod.get_status(timeout_s)
            if instance_index == self.instance_index
            else SandboxStatus(SandboxState.EXITED)
        )

    async def stop(self, instance_index: int) -> None:
        """Store the log of instance `instance_index`, and remove its pod."""
        async with self._pod_lock:
            if instance_index == self.instance_index and not self.pod.job.is_removed:
                try:
                    await self._save_log()
                finally:
                    await self.pod.stop()

    async def close(self) -> None:
        self._is_closed = True
        await self.stop(self.instance_index)

    async def _save_log(self) -> None:
        pod = self.pod.job.pod
        if pod and (
            pod_status.has_terminated(pod)
            or pod_status.get_container_state(pod, PodRole.AGENT, "running")
        ):
            # The log of an evicted pod is no longer available.
            with suppress(PlatformError):
                await asyncio.to_thread(self._store_log, await self.pod.read_logs())
