"""Tests of pod status interpretation, with statuses that the test cluster cannot produce."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from orchestrator.agent_check.results import find_log_evidence
from orchestrator.sandboxes.interface import SandboxState, SandboxStatus
from orchestrator.sandboxes.kubernetes import pod_status
from orchestrator.sandboxes.kubernetes.labels import PodRole

MEMORY_PRESSURE_MESSAGE = (
    "The node was low on resource: memory. Threshold quantity: 100Mi, available: 8Mi."
)
PID_PRESSURE_MESSAGE = "The node was low on resource: pids. "
STORAGE_LIMIT_MESSAGE = 'Container agent exceeded its local ephemeral storage limit "1Gi". '


def create_pod(
    phase="Failed", termination=None, disruption_reason=None, relay_restarts=0, **status
):
    termination = {"exitCode": 137, "reason": "Error"} | (termination or {})
    conditions = [{"type": "DisruptionTarget", "status": "True", "reason": disruption_reason}]
    status |= {
        "phase": phase,
        "conditions": conditions if disruption_reason else [],
        "initContainerStatuses": [{"name": "relay", "restartCount": relay_restarts}],
        "containerStatuses": [{"name": "agent", "state": {"terminated": termination}}],
    }
    return {"metadata": {}, "spec": {"nodeName": "gpu-3"}, "status": status}


@pytest.mark.parametrize(
    ("pod", "expected_cause", "expected_message"),
    [
        (
            create_pod("Running", disruption_reason="DeletionByTaintManager"),
            "lost_node",
            "gpu-3 was lost",
        ),
        (create_pod(disruption_reason="DeletionByPodGC"), "lost_node", "gpu-3 was lost"),
        (
            create_pod("Running", disruption_reason="PreemptionByScheduler"),
            "evicted",
            "was evicted",
        ),
        (
            create_pod(disruption_reason="TerminationByKubelet", reason="Terminated"),
            "evicted",
            "was evicted",
        ),
        (
            create_pod(reason="Evicted", message=MEMORY_PRESSURE_MESSAGE),
            "evicted",
            "low on resource: memory",
        ),
        (
            create_pod(
                reason="Evicted",
                message=PID_PRESSURE_MESSAGE,
                disruption_reason="TerminationByKubelet",
            ),
            "evicted",
            "evicted",
        ),
        (
            create_pod(reason="UnexpectedAdmissionError", message="no healthy GPU"),
            "error",
            "healthy GPU",
        ),
        (
            create_pod(termination={"reason": "Unknown", "exitCode": 255}),
            "error",
            "because of a node error",
        ),
        (
            create_pod(termination={"reason": "StartError", "message": "nvml error"}),
            "error",
            "nvml error",
        ),
        (create_pod("Running", relay_restarts=1), "error", "had a relay failure"),
    ],
)
def test_cluster_caused_failure_is_a_platform_error(pod, expected_cause, expected_message):
    error = pod_status.get_infrastructure_error(pod, PodRole.AGENT)
    assert error.cause == expected_cause
    assert expected_message in str(error)


def test_eviction_for_the_agent_storage_limit_is_a_crash_with_the_reason_in_the_log():
    pod = create_pod(
        reason="Evicted",
        message=STORAGE_LIMIT_MESSAGE,
        termination={"reason": "ContainerStatusUnknown"},
    )
    assert pod_status.get_infrastructure_error(pod, PodRole.AGENT) is None
    assert pod_status.get_agent_status(pod) == SandboxStatus(SandboxState.EXITED, 137)
    assert pod["status"]["message"] in pod_status.get_substitute_log(pod)


def test_driver_version_requirement_appears_in_the_log():
    message = "nvidia-container-cli: requirement error: unsatisfied condition: cuda>=13.0"
    pod = create_pod(termination={"reason": "StartError", "exitCode": 128, "message": message})
    assert pod_status.get_infrastructure_error(pod, PodRole.AGENT) is None
    assert "cuda>=13.0" in find_log_evidence("newer_cuda", pod_status.get_substitute_log(pod))


@given(
    st.integers(0, 255),
    st.text() | st.sampled_from([MEMORY_PRESSURE_MESSAGE, 'exec: "x"', "ErrImagePull", "Evicted"]),
)
def test_no_exit_code_or_termination_message_makes_a_crash_a_platform_error(
    exit_code, termination_message
):
    pod = create_pod(termination={"exitCode": exit_code, "message": termination_message})
    assert pod_status.get_infrastructure_error(pod, PodRole.AGENT) is None
    assert pod_status.get_agent_status(pod) == SandboxStatus(SandboxState.EXITED, exit_code)
    assert pod_status.get_substitute_log(pod) is None


def test_killed_container_counts_as_running_until_the_pod_phase_is_final():
    assert pod_status.get_agent_status(create_pod("Running")).state is SandboxState.RUNNING
