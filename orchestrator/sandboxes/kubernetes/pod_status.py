"""Interpretation of a pod's status, and attribution of a failure to the agent or to the platform.

Only fields that Kubernetes itself writes are used. An agent cannot make its failure look like a
platform error through its output or its exit code.
"""

import re

from duplex_sim.errors import InputError, PlatformError
from orchestrator.sandboxes.docker.container_config import EXECUTION_ERROR_PATTERN
from orchestrator.sandboxes.interface import SandboxState, SandboxStatus
from orchestrator.sandboxes.kubernetes.client import KubernetesObject
from orchestrator.sandboxes.kubernetes.labels import (
    KUBELET_PORT,
    PROBE_FAILED_EXIT_CODE,
    RELAY_CONTAINER,
    PodRole,
)
from orchestrator.telemetry.job_metrics import RetryCause

SIGKILL_EXIT_CODE = 137
DEADLINE_REASON = "DeadlineExceeded"
PULL_FAILURE_REASONS = (
    *("ErrImagePull", "ImagePullBackOff", "ErrImageNeverPull", "InvalidImageName"),
    *("ImageInspectError", "RegistryUnavailable", "SignatureValidationFailed"),
)
PROCESS_EXIT_REASONS = ("Completed", "Error", "OOMKilled")
"""The termination reasons of a container whose process exited. Any other is a runtime failure."""
LOST_NODE_REASONS = ("DeletionByTaintManager", "DeletionByPodGC")
AGENT_EVICTION_PATTERN = re.compile(
    r"Usage of EmptyDir volume|Pod ephemeral local storage usage exceeds"
    r"|Container agent exceeded its local ephemeral"
)
"""Matches an eviction for exceeding the pod's own storage limit, which is the agent's fault.

A node under resource pressure also evicts pods that stayed within their limits.
"""


class ClusterError(PlatformError):
    """A failure of the cluster. If `should_postpone` is set, the job waits and runs again later."""

    def __init__(self, cause: RetryCause, message: str, should_postpone: bool = False) -> None:
        super().__init__(message)
        self.cause = cause
        self.should_postpone = should_postpone or cause == "unschedulable"


def get_container_status(pod: KubernetesObject, container_name: str) -> KubernetesObject:
    """Return the status of a container or an init container, or an empty object if
    there is none.
    """
    status = pod["status"]
    statuses = status.get("initContainerStatuses", []) + status.get("containerStatuses", [])
    return next(
        (
            container_status
            for container_status in statuses
            if container_status["name"] == container_name
        ),
        {},
    )


def get_container_state(
    pod: KubernetesObject, container_name: str, state_name: str
) -> KubernetesObject:
    """Return the details of a container's state, or an empty object if it is in another state.

    `state_name` is "waiting", "running" or "terminated".
    """
    details: KubernetesObject = (
        get_container_status(pod, container_name).get("state", {}).get(state_name, {})
    )
    return details


def get_condition(resource: KubernetesObject, condition_type: str) -> KubernetesObject:
    conditions = resource["status"].get("conditions", [])
    return next((candidate for candidate in conditions if candidate["type"] == condition_type), {})


def has_terminated(pod: KubernetesObject) -> bool:
    """Return whether the pod's phase is final.

    Container states are not used, because the kubelet reports why it killed the containers only
    together with the final phase.
    """
    return pod["status"]["phase"] in ("Succeeded", "Failed")


def get_unschedulable_reason(pod: KubernetesObject) -> str | None:
    scheduled = get_condition(pod, "PodScheduled")
    return scheduled.get("message") if scheduled.get("reason") == "Unschedulable" else None


def get_infrastructure_error(
    pod: KubernetesObject, role: PodRole, is_deleted: bool = False
) -> ClusterError | InputError | None:
    """Return the error that prevents the pod from running.

    Return None if there is no error, or if the pod's main process caused the failure.
    """
    status, node = pod["status"], pod["spec"].get("nodeName")
    pod_description = f"The {role}'s pod" + (f" on {node}" if node else "")
    reason, message = status.get("reason"), status.get("message", "")
    if role is PodRole.AGENT and reason == "Evicted" and AGENT_EVICTION_PATTERN.match(message):
        return None
    disruption = get_condition(pod, "DisruptionTarget")
    if disruption.get("status") == "True":
        if disruption.get("reason") in LOST_NODE_REASONS:
            return ClusterError("lost_node", f"The node {node} was lost, with the {role}'s pod.")
        return ClusterError(
            "evicted", f"{pod_description} was evicted. {disruption.get('message', '')}"
        )
    if is_deleted or "deletionTimestamp" in pod["metadata"]:
        return ClusterError("evicted", f"{pod_description} was deleted.")
    if reason == "Evicted":
        return ClusterError("evicted", f"{pod_description} was evicted. {message}")
    if has_terminated(pod) and reason not in (None, DEADLINE_REASON):
        return ClusterError(
            "error", f"{pod_description} was rejected by the node ({reason}). {message}"
        )
    return _get_relay_error(pod, pod_description) or _get_container_error(
        pod, role, pod_description
    )


def get_agent_status(pod: KubernetesObject) -> SandboxStatus:
    """Return the sandbox status of a pod that has no infrastructure error."""
    if not has_terminated(pod):
        return SandboxStatus(SandboxState.RUNNING)
    termination = get_container_state(pod, PodRole.AGENT, "terminated")
    exit_code = termination.get("exitCode", SIGKILL_EXIT_CODE)
    if pod["status"].get("reason") == DEADLINE_REASON:
        return SandboxStatus(SandboxState.TIMED_OUT, exit_code)
    return SandboxStatus(
        SandboxState.OUT_OF_MEMORY
        if termination.get("reason") == "OOMKilled"
        else SandboxState.EXITED,
        exit_code,
    )


def get_substitute_log(pod: KubernetesObject) -> str | None:
    """Return the text to use as the log of an agent that never ran or was evicted, or else None.

    The kubelet removes the log of an evicted pod.
    """
    termination = get_container_state(pod, PodRole.AGENT, "terminated")
    cause = EXECUTION_ERROR_PATTERN.search(termination.get("message", ""))
    if cause and termination.get("reason") == "StartError":
        return f"The image's command cannot run: {cause[0]}\n"
    if pod["status"].get("reason") == "Evicted":
        return f"The agent was stopped. {pod['status'].get('message', '')}\n"
    return None


def _get_relay_error(pod: KubernetesObject, pod_description: str) -> ClusterError | None:
    relay = get_container_status(pod, RELAY_CONTAINER)
    termination = relay.get("lastState", {}).get("terminated") or get_container_state(
        pod, RELAY_CONTAINER, "terminated"
    )
    if termination.get("exitCode") == PROBE_FAILED_EXIT_CODE:
        reachable_targets = termination.get("message", "the cluster").strip()
        remediation = (
            "Check that the node enforces NetworkPolicies, and that none allows egress from agents."
        )
        if "," not in reachable_targets and reachable_targets.endswith(f":{KUBELET_PORT}"):
            remediation = (
                "If the network plugin never blocks a pod's own node, see allow_node_traffic."
            )
        message = (
            f"{pod_description} could still reach {reachable_targets}, so the agent was not "
            f"started. {remediation}"
        )
        return ClusterError("error", message, should_postpone=True)
    if relay.get("restartCount"):
        return ClusterError(
            "error", f"{pod_description} had a relay failure. {termination.get('message', '')}"
        )
    return None


def _get_container_error(
    pod: KubernetesObject, role: PodRole, pod_description: str
) -> ClusterError | InputError | None:
    for name in (RELAY_CONTAINER, role):
        waiting = get_container_state(pod, name, "waiting")
        reason, message = waiting.get("reason"), waiting.get("message", "")
        if reason in PULL_FAILURE_REASONS:
            return ClusterError("failed_pull", f"{pod_description} cannot pull an image: {message}")
        if reason == "CreateContainerError" and "no command specified" in message:
            return InputError("The image has no command. Add CMD or ENTRYPOINT to its Dockerfile.")
        if reason == "CreateContainerError":
            return ClusterError("error", f"{pod_description} cannot be set up: {message}")
    termination = get_container_state(pod, role, "terminated")
    if (
        has_terminated(pod)
        and termination.get("reason") not in PROCESS_EXIT_REASONS
        and not get_substitute_log(pod)
    ):
        detail = (
            f"{termination.get('reason', 'it never started')}. {termination.get('message', '')}"
        )
        return ClusterError("error", f"{pod_description} failed because of a node error: {detail}")
    return None
