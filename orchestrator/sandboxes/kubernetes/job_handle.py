"""The lifecycle of one Job and its single pod, driven by watch events instead of polling."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from typing import Self

from duplex_sim.errors import ArenaError
from orchestrator.sandboxes.cancellation import run_to_completion
from orchestrator.sandboxes.kubernetes import pod_status
from orchestrator.sandboxes.kubernetes.client import ClusterClient, KubernetesObject, ResourceKind
from orchestrator.sandboxes.kubernetes.labels import ROLE_LABEL, PodRole
from orchestrator.sandboxes.kubernetes.manifests import create_token_secret_manifest
from orchestrator.sandboxes.kubernetes.pod_status import ClusterError

REMOVAL_TIMEOUT_S = 30
"""The timeout for a pod's deletion, which usually takes a few seconds.

On a lost node the deletion never completes, and that node's resources are unusable anyway.
"""


class KubernetesJob:
    """A handle on one Job. As an async context manager, it creates the Job and later removes it."""

    def __init__(self, cluster: ClusterClient, manifest: KubernetesObject) -> None:
        self.name: str = manifest["metadata"]["name"]
        self.role = PodRole(manifest["metadata"]["labels"][ROLE_LABEL])
        self.pod: KubernetesObject | None = None
        """The latest pod object.

        It is not updated after termination or the first error, so that the cause is preserved.
        """
        self.error: ArenaError | None = None
        """The first error that prevented the pod from running, or None."""
        self.is_removed = False
        """Whether removal has been requested. Later changes of the pod are then not errors."""
        self._cluster = cluster
        self._manifest = manifest
        self._is_created = False
        self._is_pod_deleted = False
        self._changed = asyncio.Event()

    async def create(self, token: str | None = None) -> None:
        """Create the Job, and a Secret for `token` if there is one. Repeated calls do nothing."""
        if self._is_created or self.is_removed:
            return
        self._is_created = True
        loop, api = asyncio.get_running_loop(), self._cluster.api

        def on_pod_change(pod: KubernetesObject, is_deleted: bool) -> None:
            with suppress(RuntimeError):  # The event loop can already be closed.
                loop.call_soon_threadsafe(self._record_pod_change, pod, is_deleted)

        def create_objects() -> None:
            job = api.create_if_absent(ResourceKind.JOBS, self._manifest)
            if token:
                name_selector = f"metadata.name={self.name}"
                job = job or api.list(ResourceKind.JOBS, fieldSelector=name_selector)["items"][0]
                api.create_if_absent(ResourceKind.SECRETS, create_token_secret_manifest(job, token))

        self._cluster.pod_listeners[self.name] = on_pod_change
        await run_to_completion(create_objects)

    async def __aenter__(self) -> Self:
        try:
            await self.create()
        except BaseException:
            await self.remove()
            raise
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.remove()

    async def wait_until[T](
        self, condition: Callable[[KubernetesObject], T], timeout_s: float | None
    ) -> T | None:
        """Return the first truthy result of `condition(pod)`, or None on timeout or removal.

        If the pod has an error, raise that error.
        """
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout_s):
                while not self.error:
                    if self.pod and (result := condition(self.pod)):
                        return result
                    if self.is_removed:
                        return None
                    await self._changed.wait()
                raise self.error
        return None

    async def wait_for_scheduling_decision(self, timeout_s: float) -> str | None:
        """Return the pod's node, or None on timeout or as soon as the pod is reported
        unschedulable.
        """
        await self.wait_until(
            lambda pod: _get_node_name(pod) or pod_status.get_unschedulable_reason(pod), timeout_s
        )
        return _get_node_name(self.pod) if self.pod else None

    async def wait_until_scheduled(self) -> str:
        """Return the pod's node.

        Raise `ClusterError` if the pod is not scheduled within `placing_s`.
        """
        if node := await self.wait_until(_get_node_name, self._cluster.settings.placing_s):
            return node
        if self.pod:
            reason = (
                pod_status.get_unschedulable_reason(self.pod)
                or "The scheduler has not processed the pod."
            )
            raise ClusterError(
                "unschedulable", f"No node has capacity for the {self.role}. {reason}"
            )
        reason = await self._fetch_last_warning(self.name)
        # An exceeded quota is also a lack of capacity, which ends when other pods terminate.
        raise ClusterError(
            "unschedulable" if "exceeded quota" in reason else "error",
            f"Kubernetes created no pod for the {self.role}. {reason}",
        )

    async def wait_until_started(self) -> KubernetesObject:
        """Return the pod once its main container is running or has terminated."""
        node, timeout_s = await self.wait_until_scheduled(), self._cluster.settings.pulling_s

        def has_started(pod: KubernetesObject) -> bool:
            return bool(
                pod_status.get_container_state(pod, self.role, "running")
            ) or pod_status.has_terminated(pod)

        is_started = await self.wait_until(has_started, timeout_s)
        assert self.pod
        if is_started:
            return self.pod
        reason = await self._fetch_last_warning(self.pod["metadata"]["name"])
        raise ClusterError(
            "failed_pull", f"The {self.role} did not start on {node} in {timeout_s:g} s. {reason}"
        )

    async def wait_until_terminated(self) -> KubernetesObject:
        """Wait for the pod to terminate, and return the `terminated` state of its main
        container.
        """
        await self.wait_until_started()
        await self.wait_until(pod_status.has_terminated, None)
        return pod_status.get_container_state(self.pod or {}, self.role, "terminated")

    async def remove(self) -> None:
        """Delete the Job, and wait until its pod has released its resources on the node."""
        self.is_removed = True
        self._notify_waiters()
        if self.name not in self._cluster.pod_listeners:
            return
        try:
            await run_to_completion(lambda: self._cluster.api.delete(ResourceKind.JOBS, self.name))
            with suppress(TimeoutError):
                async with asyncio.timeout(REMOVAL_TIMEOUT_S):
                    while self.pod and not self._is_pod_deleted:
                        await self._changed.wait()
        finally:
            self._cluster.pod_listeners.pop(self.name, None)

    def _record_pod_change(self, pod: KubernetesObject, is_deleted: bool) -> None:
        if self.pod and self.pod["metadata"]["uid"] != pod["metadata"]["uid"]:
            return
        self._is_pod_deleted = is_deleted
        if not (
            self.is_removed or self.error or (self.pod and pod_status.has_terminated(self.pod))
        ):
            self.pod, self.error = (
                pod,
                pod_status.get_infrastructure_error(pod, self.role, is_deleted),
            )
        self._notify_waiters()

    def _notify_waiters(self) -> None:
        self._changed.set()
        self._changed = asyncio.Event()

    async def _fetch_last_warning(self, name: str) -> str:
        """Return the last warning event of the object `name`. Some causes appear only in events."""
        field_selector = f"involvedObject.name={name},type=Warning"
        events = await asyncio.to_thread(
            self._cluster.api.list, ResourceKind.EVENTS, fieldSelector=field_selector
        )
        return (
            str(events["items"][-1]["message"])
            if events["items"]
            else "Kubernetes reported no reason."
        )


def _get_node_name(pod: KubernetesObject) -> str | None:
    node: str | None = pod["spec"].get("nodeName")
    return node
