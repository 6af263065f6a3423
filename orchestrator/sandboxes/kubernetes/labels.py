"""Labels, ports and paths that the worker, its pods and the chart's NetworkPolicies must share."""

from enum import StrEnum

ROLE_LABEL = "duplex-arena/role"
OWNER_LABEL = "duplex-arena/owner"
JOB_LABEL = "batch.kubernetes.io/job-name"
GPU_PRODUCT_LABEL = "nvidia.com/gpu.product"
GPU_RESOURCE = "nvidia.com/gpu"

RELAY_CONTAINER = "relay"
RELAY_PORT = 18790
KUBELET_PORT = 10250
PROBE_FAILED_EXIT_CODE = 3
"""The exit code of an isolation probe or a PID limit probe whose check failed."""
SHARED_DIRECTORY = "/dev/.arena"
"""The mount that the relay and the agent share.

The runtime recreates /dev, so a symbolic link in an image cannot redirect this mount.
"""
AGENT_TERMINATION_LOG = f"{SHARED_DIRECTORY}/private/termination-log"
"""The path of the agent's termination log, in a directory that the agent cannot enter."""
TOKEN_VARIABLE = "ARENA_SHARD_TOKEN"


class PodRole(StrEnum):
    """The role of a pod, which selects its NetworkPolicy and is the name of its main container."""

    AGENT = "agent"
    SIMULATOR = "simulator"


def format_agent_pod_prefix(job_id: int) -> str:
    """Return the prefix of the names of the agent pods of the job `job_id`."""
    return f"{PodRole.AGENT}-{job_id}-"
