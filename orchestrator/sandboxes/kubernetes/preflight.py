"""Checks that a cluster is safe for untrusted code.

A failed check raises `PlatformError` with a remediation.
"""

import asyncio
import socket
from contextlib import ExitStack, closing, suppress

from duplex_sim.errors import PlatformError
from orchestrator.sandboxes.kubernetes.client import ClusterClient, KubernetesApi, ResourceKind
from orchestrator.sandboxes.kubernetes.job_handle import KubernetesJob
from orchestrator.sandboxes.kubernetes.labels import PROBE_FAILED_EXIT_CODE, PodRole
from orchestrator.sandboxes.kubernetes.manifests import (
    PodPlacement,
    create_canary_manifest,
    create_pid_limit_probe_manifest,
)
from orchestrator.sandboxes.kubernetes.settings import ClusterSettings

CANARY_OWNER = "canary"
REQUIRED_PERMISSIONS = {
    ("batch", "jobs", ""): ("create", "list", "watch", "delete"),
    ("", "pods", ""): ("list", "watch", "patch"),
    ("", "pods", "log"): ("get",),
    ("", "secrets", ""): ("create",),
    ("", "events", ""): ("list",),
    ("", "nodes", ""): ("list", "watch"),
}
"""The verbs that a worker needs, by API group, resource and subresource."""


class NotIsolatedError(PlatformError):
    """NetworkPolicies are not enforced, so agents that are already running must be stopped too."""


def check_access(settings: ClusterSettings) -> None:
    """Raise `PlatformError` if the current credentials lack any of `REQUIRED_PERMISSIONS`."""
    missing_permissions = []
    with closing(KubernetesApi(settings.namespace)) as api:
        for (group, resource, subresource), verbs in REQUIRED_PERMISSIONS.items():
            namespace = "" if resource == "nodes" else settings.namespace
            attributes = {
                "namespace": namespace,
                "group": group,
                "resource": resource,
                "subresource": subresource,
            }
            for verb in verbs:
                access_review = {"spec": {"resourceAttributes": attributes | {"verb": verb}}}
                if not api.create(ResourceKind.ACCESS_REVIEWS, access_review)["status"]["allowed"]:
                    missing_permissions.append(f"{verb} {resource}/{subresource}".removesuffix("/"))
    if missing_permissions:
        raise PlatformError(
            f"The worker's account may not {', '.join(missing_permissions)}. Bind it to the "
            f"chart's Role in {settings.namespace}, and to the chart's ClusterRole."
        )


def check_isolation(settings: ClusterSettings) -> None:
    """Run the canary pods from a process other than the worker, such as `arena doctor`."""
    with ExitStack() as stack:
        # If a worker is already bound to the port, the canary pods connect to its listener.
        with suppress(OSError):
            stack.enter_context(create_worker_listener(settings))
        asyncio.run(run_canary(stack.enter_context(closing(ClusterClient(settings)))))


def create_worker_listener(settings: ClusterSettings) -> socket.socket:
    family = socket.AF_INET6 if settings.address.version == 6 else socket.AF_INET
    listener = socket.create_server((str(settings.address), settings.port), family=family)
    # Accepted connections inherit TCP_NODELAY. Without it, each response is delayed by 40 ms
    # between its headers and its body.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


async def run_canary(cluster: ClusterClient) -> None:
    """Verify network isolation with two pods that connect to the worker's port, then the PID limit.

    The simulator pod's success proves that the agent pod's failure is caused by a NetworkPolicy,
    and not by a wrong address.
    """
    settings = cluster.settings
    canary_jobs = [
        KubernetesJob(cluster, create_canary_manifest(PodPlacement(settings, CANARY_OWNER), role))
        for role in (PodRole.SIMULATOR, PodRole.AGENT)
    ]
    try:
        for canary in canary_jobs:
            await canary.create()
        is_reachable, is_blocked = [await _wait_for_probe_result(canary) for canary in canary_jobs]
    finally:
        await asyncio.gather(*(canary.remove() for canary in canary_jobs), return_exceptions=True)
    if not is_blocked:
        raise NotIsolatedError(
            f"NetworkPolicy is not enforced in {settings.namespace}: a pod that must be isolated "
            "reached the worker. No team's code will run. Install a network plugin that enforces "
            "policies, such as Calico or Cilium, and keep the chart's policies in place."
        )
    if not is_reachable:
        raise PlatformError(
            f"A simulator's pod cannot reach the worker on port {settings.port}, so isolation "
            "cannot be verified. Check the worker's address, and both namespaces' NetworkPolicies."
        )
    if settings.most_processes and not cluster.is_pid_limit_verified:
        await check_process_limit(cluster, settings.most_processes)
        # The probe runs only once, because its threads could delay the sessions on its node.
        cluster.is_pid_limit_verified = True


async def check_process_limit(cluster: ClusterClient, max_processes: int) -> None:
    """Raise `PlatformError` if a pod can start more than `max_processes` processes.

    Without a limit, one agent could exhaust its node's PIDs, and other agents would appear to
    crash.
    """
    manifest = create_pid_limit_probe_manifest(
        PodPlacement(cluster.settings, CANARY_OWNER), max_processes
    )
    async with KubernetesJob(cluster, manifest) as canary:
        is_limited = await _wait_for_probe_result(canary)
    if not is_limited:
        raise PlatformError(
            f"A pod could start more than {max_processes:,} processes, so one team could make "
            "another team's submission fail. No team's code will run. Set podPidsLimit: 8192 in "
            "the kubelets' configuration."
        )


async def _wait_for_probe_result(canary: KubernetesJob) -> bool:
    """Wait for a probe pod to terminate, and return whether its check passed."""
    termination = await canary.wait_until_terminated()
    if termination["exitCode"] not in (0, PROBE_FAILED_EXIT_CODE):
        raise PlatformError(
            "The canary cannot run. Check that `image` in the cluster settings is this server's "
            f"image. {termination.get('message', '')}"
        )
    return bool(termination["exitCode"] == 0)
