"""Control of one agent pod, for a process that has credentials for the Kubernetes API."""

import asyncio
import math
from datetime import datetime

from orchestrator.sandboxes.interface import Resources, SandboxState, SandboxStatus
from orchestrator.sandboxes.kubernetes import pod_status
from orchestrator.sandboxes.kubernetes.client import ClusterClient, ResourceKind
from orchestrator.sandboxes.kubernetes.job_handle import KubernetesJob
from orchestrator.sandboxes.kubernetes.labels import PodRole
from orchestrator.sandboxes.kubernetes.manifests import PodPlacement, create_agent_manifest


class AgentPod:
    """One agent instance, which runs as a Kubernetes Job. It implements `AgentPodController`."""

    def __init__(
        self,
        cluster: ClusterClient,
        placement: PodPlacement,
        image: str,
        resources: Resources,
        port: int,
    ) -> None:
        self.job = KubernetesJob(cluster, create_agent_manifest(placement, image, resources, port))
        self._api = cluster.api
        self._log_bytes = resources.log_bytes

    async def start(self, time_limit_s: float | None) -> str:
        """Create the pod and return its IP address once the agent's process has started."""
        await self.job.create()
        pod = await self.job.wait_until_started()
        running_state = pod_status.get_container_state(pod, PodRole.AGENT, "running")
        if running_state and time_limit_s is not None:
            # The kubelet's deadline includes the image pull, which must not count against the
            # agent's time limit.
            pod_started_at = datetime.fromisoformat(pod["status"]["startTime"])
            startup_duration = datetime.fromisoformat(running_state["startedAt"]) - pod_started_at
            # One second is added because both timestamps are rounded down to whole seconds.
            deadline_patch = {
                "activeDeadlineSeconds": math.ceil(
                    startup_duration.total_seconds() + 1 + time_limit_s
                )
            }
            pod_name = pod["metadata"]["name"]
            await asyncio.to_thread(
                self._api.patch, ResourceKind.PODS, pod_name, {"spec": deadline_patch}
            )
        return str(pod["status"].get("podIP", ""))

    async def get_status(self, timeout_s: float) -> SandboxStatus:
        """Return the status as soon as the pod terminates, or after `timeout_s` seconds."""
        if self.job.pod:
            await self.job.wait_until(pod_status.has_terminated, timeout_s)
        if self.job.is_removed or not self.job.pod:
            return SandboxStatus(SandboxState.EXITED)
        return pod_status.get_agent_status(self.job.pod)

    async def read_logs(self) -> bytes:
        pod = self.job.pod
        if self.job.is_removed or not pod:
            return b""
        if substitute_log := pod_status.get_substitute_log(pod):
            return substitute_log.encode()
        pod_name = pod["metadata"]["name"]
        return await asyncio.to_thread(
            self._api.read_log_tail, pod_name, PodRole.AGENT, self._log_bytes
        )

    async def stop(self) -> None:
        await self.job.remove()
