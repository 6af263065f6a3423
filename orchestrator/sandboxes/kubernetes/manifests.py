"""Manifests of the Jobs that the platform creates. All meet Pod Security's `restricted` level."""

import math
import secrets
from collections.abc import Mapping
from dataclasses import dataclass, replace

from orchestrator.sandboxes.docker.container_config import (
    AGENT_ENVIRONMENT,
    AGENT_UID,
    RELAY_UID,
    SCRATCH_PATH,
    SHARED_MEMORY_PATH,
)
from orchestrator.sandboxes.interface import GIB, Resources
from orchestrator.sandboxes.kubernetes.client import KubernetesObject
from orchestrator.sandboxes.kubernetes.labels import (
    AGENT_TERMINATION_LOG,
    GPU_PRODUCT_LABEL,
    GPU_RESOURCE,
    KUBELET_PORT,
    OWNER_LABEL,
    RELAY_CONTAINER,
    RELAY_PORT,
    ROLE_LABEL,
    SHARED_DIRECTORY,
    TOKEN_VARIABLE,
    PodRole,
)
from orchestrator.sandboxes.kubernetes.settings import ClusterSettings

RELAY_CPU_FRACTION = 1 / 32
"""The relay's CPU request as a fraction of the agent's: 0.25 cores for the default of 8.

The relay has no CPU limit, so it can use more when more is available.
"""
RELAY_MEMORY_BYTES = GIB // 2
"""The relay's memory limit.

It includes socket buffers, which hold about 0.5 MB per connection when both directions are full.
"""
SESSION_MEMORY_BYTES = GIB // 2
"""The simulator's extra memory limit per session.

It exceeds what an agent can make the simulator buffer, so that no agent can cause an OOM kill.
"""
ISOLATION_PROBE_MODULE = "orchestrator.sandboxes.kubernetes.isolation_probe"
PID_LIMIT_PROBE_MODULE = "orchestrator.sandboxes.kubernetes.pid_limit_probe"
SIMULATOR_MODULE = "orchestrator.worker.kubernetes.simulator"

CANARY_CPUS, CANARY_MEMORY_BYTES = 0.01, GIB // 8
THREAD_MEMORY_BYTES = 2**16
"""The PID limit probe's memory allowance per thread.

It is twice the memory of a sleeping thread, most of which is kernel memory.
"""
LOG_DISK_BYTES = GIB
"""The agent's ephemeral storage limit.

The kubelet rotates logs only every 10 s, and excessive output must not fill the node's disk.
"""
LOST_NODE_TOLERATION_S = 30
"""The time before the pods of an unresponsive node are evicted. The default is five minutes."""
MAX_POD_LIFETIME_S = 7 * 24 * 3600
FINISHED_JOB_TTL_S = 3600
"""Kubernetes deletes a finished Job after this time, even if no worker is running."""


@dataclass(frozen=True)
class PodPlacement:
    """The ownership and the scheduling constraints that the pods of one shard share."""

    settings: ClusterSettings
    owner: str
    job_id: int = 0
    gpu_product: str | None = None
    excluded_nodes: tuple[str, ...] = ()
    node: str | None = None
    """The node that all the shard's pods must use, which is set once the first pod is scheduled."""

    def pin_to_node(self, node: str) -> PodPlacement:
        return replace(self, node=node)


def compute_shard_requests(settings: ClusterSettings, resources: Resources) -> dict[str, float]:
    """Return the total resources that the containers of one shard request from their node."""
    return {
        GPU_RESOURCE: resources.gpus,
        "cpu": resources.cpus * (1 + RELAY_CPU_FRACTION) + settings.simulator_cpus,
        "memory": resources.memory_bytes + RELAY_MEMORY_BYTES + settings.simulator_memory_gb * GIB,
        "pods": 2,
    }


def create_agent_manifest(
    placement: PodPlacement, image: str, resources: Resources, port: int
) -> KubernetesObject:
    """Return the Job that runs `image`, with a relay sidecar that first verifies
    network isolation.
    """
    settings = placement.settings
    targets = [
        _format_worker_address(settings),
        "$(KUBERNETES_SERVICE_HOST):$(KUBERNETES_SERVICE_PORT)",
    ]
    targets += [] if settings.allow_node_traffic else [f"$(NODE_IP):{KUBELET_PORT}"]
    targets += settings.also_blocked
    relay = _create_platform_container(
        settings,
        RELAY_CONTAINER,
        [
            ISOLATION_PROBE_MODULE,
            "relay",
            str(settings.isolating_s),
            "$(POD_IP)",
            str(port),
            *targets,
        ],
        resources.cpus * RELAY_CPU_FRACTION,
        RELAY_MEMORY_BYTES,
    ) | {
        "restartPolicy": "Always",
        "env": [
            {"name": name, "valueFrom": {"fieldRef": {"fieldPath": path}}}
            for name, path in {"POD_IP": "status.podIP", "NODE_IP": "status.hostIP"}.items()
        ],
        "startupProbe": {
            "tcpSocket": {"port": RELAY_PORT},
            "periodSeconds": 1,
            # The isolation probe must time out before the startup probe, because it reports the
            # cause.
            "failureThreshold": math.ceil(settings.isolating_s) + 60,
        },
        "volumeMounts": [{"name": "shared", "mountPath": SHARED_DIRECTORY}],
    }
    environment = AGENT_ENVIRONMENT | {"ARENA_PORT": str(port)}
    limits = _format_quantities(resources.cpus, resources.memory_bytes)
    limits["ephemeral-storage"] = str(LOG_DISK_BYTES)
    if resources.gpus:
        limits[GPU_RESOURCE] = str(resources.gpus)
        # The device plugin passes the GPU in this variable, and a value in the manifest would
        # override it.
        del environment["NVIDIA_VISIBLE_DEVICES"]
    agent = {
        "name": PodRole.AGENT,
        "image": image,
        "imagePullPolicy": "IfNotPresent",
        "env": [{"name": name, "value": value} for name, value in environment.items()],
        "resources": {"requests": limits, "limits": limits},
        "securityContext": _create_security_context(AGENT_UID),
        "terminationMessagePath": AGENT_TERMINATION_LOG,
        "volumeMounts": [
            {"name": "scratch", "mountPath": SCRATCH_PATH},
            {"name": "shm", "mountPath": SHARED_MEMORY_PATH},
            {"name": "shared", "mountPath": SHARED_DIRECTORY, "readOnly": True},
        ],
    }
    volume_sizes = {"scratch": resources.scratch_bytes, "shm": resources.shared_memory_bytes}
    pod_spec = {
        "initContainers": [relay],
        "containers": [agent],
        "volumes": _create_memory_volumes(volume_sizes | {"shared": 2**20}),
    }
    return _create_job_manifest(placement, PodRole.AGENT, pod_spec, resources.time_limit_s)


def create_simulator_manifest(
    placement: PodPlacement, time_limit_s: float, sessions: int = 1
) -> KubernetesObject:
    """Return the simulator's Job. It reads its token from a Secret that has the Job's name."""
    settings = placement.settings
    memory_bytes = round(settings.simulator_memory_gb * GIB)
    simulator: KubernetesObject = _create_platform_container(
        settings,
        PodRole.SIMULATOR,
        [SIMULATOR_MODULE, str(settings.address), str(settings.port)],
        settings.simulator_cpus,
        memory_bytes,
    ) | {"volumeMounts": [{"name": "scratch", "mountPath": SCRATCH_PATH}]}
    simulator["resources"]["limits"]["memory"] = str(memory_bytes + sessions * SESSION_MEMORY_BYTES)
    pod_spec = {
        "containers": [simulator],
        "volumes": _create_memory_volumes({"scratch": memory_bytes}),
    }
    job = _create_job_manifest(placement, PodRole.SIMULATOR, pod_spec, time_limit_s)
    token = {"secretKeyRef": {"name": job["metadata"]["name"], "key": "token"}}
    simulator["env"] = [{"name": TOKEN_VARIABLE, "valueFrom": token}]
    return job


def create_token_secret_manifest(job: KubernetesObject, token: str) -> KubernetesObject:
    """Return a Secret with `token` that Kubernetes deletes together with `job`.

    `job` must be the object that the API server returned, because the owner reference needs its
    uid.
    """
    name, uid = job["metadata"]["name"], job["metadata"]["uid"]
    owner = {"apiVersion": "batch/v1", "kind": "Job", "name": name, "uid": uid}
    return {
        "metadata": {"name": name, "labels": job["metadata"]["labels"], "ownerReferences": [owner]},
        "immutable": True,
        "stringData": {"token": token},
    }


def create_canary_manifest(placement: PodPlacement, role: PodRole) -> KubernetesObject:
    """Return a canary Job, which tests the NetworkPolicy of `role`.

    A simulator canary succeeds if it can reach the worker's port. An agent canary succeeds if it
    cannot.
    """
    settings = placement.settings
    expected_result = "blocked" if role is PodRole.AGENT else "reachable"
    arguments = [
        ISOLATION_PROBE_MODULE,
        expected_result,
        str(settings.isolating_s),
        _format_worker_address(settings),
    ]
    container = _create_platform_container(
        settings, role, arguments, CANARY_CPUS, CANARY_MEMORY_BYTES
    )
    return _create_job_manifest(
        placement, role, {"containers": [container]}, 2 * settings.isolating_s
    )


def create_pull_check_manifest(placement: PodPlacement, image: str) -> KubernetesObject:
    """Return a Job that makes a node pull `image`, even if the node has cached it.

    The pod has the agent role, so the pull works as it does for an agent. It runs no program.
    """
    settings = placement.settings
    container = _create_platform_container(
        settings, PodRole.AGENT, ["none"], CANARY_CPUS, CANARY_MEMORY_BYTES
    )
    container |= {"image": image, "imagePullPolicy": "Always"}
    return _create_job_manifest(
        placement, PodRole.AGENT, {"containers": [container]}, 2 * settings.isolating_s
    )


def create_pid_limit_probe_manifest(
    placement: PodPlacement, max_processes: int
) -> KubernetesObject:
    """Return a Job that succeeds if its pod cannot start more than `max_processes` processes.

    The pod has the simulator role, because an agent's threads under gVisor are not the node's
    threads.
    """
    settings, role = placement.settings, PodRole.SIMULATOR
    container = _create_platform_container(
        settings,
        role,
        [PID_LIMIT_PROBE_MODULE, str(max_processes)],
        CANARY_CPUS,
        CANARY_MEMORY_BYTES,
    )
    container["resources"]["limits"]["memory"] = str(
        CANARY_MEMORY_BYTES + max_processes * THREAD_MEMORY_BYTES
    )
    return _create_job_manifest(
        placement, role, {"containers": [container]}, 2 * settings.isolating_s + 60
    )


def _create_job_manifest(
    placement: PodPlacement, role: PodRole, pod_spec: KubernetesObject, time_limit_s: float | None
) -> KubernetesObject:
    settings = placement.settings
    labels = {ROLE_LABEL: role, OWNER_LABEL: placement.owner}
    product_selector = {GPU_PRODUCT_LABEL: placement.gpu_product} if placement.gpu_product else {}
    pod_spec = pod_spec | {
        "restartPolicy": "Never",
        # With a grace period of 0, the GPU would count as free before the agent had released it.
        "terminationGracePeriodSeconds": 1,
        "automountServiceAccountToken": False,
        "enableServiceLinks": False,
        # DNS lookups then fail immediately, as in Docker, instead of timing out on packets that a
        # policy drops.
        "dnsPolicy": "None",
        "dnsConfig": {"nameservers": ["127.0.0.1"]},
        "imagePullSecrets": [{"name": name} for name in settings.pull_secrets],
        "nodeSelector": settings.node_selector | product_selector,
        "tolerations": [*_create_default_tolerations(), *settings.tolerations],
    }
    if role is PodRole.AGENT and settings.runtime_class:
        pod_spec["runtimeClassName"] = settings.runtime_class
    # Unlike nodeName, node affinity lets the scheduler check that the node has capacity.
    operator, nodes = (
        ("In", (placement.node,)) if placement.node else ("NotIn", placement.excluded_nodes)
    )
    if nodes:
        node_requirements = [
            {"key": "metadata.name", "operator": operator, "values": [node]} for node in nodes
        ]
        terms = {"nodeSelectorTerms": [{"matchFields": node_requirements}]}
        pod_spec["affinity"] = {
            "nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": terms}
        }
    lifetime_s = MAX_POD_LIFETIME_S if time_limit_s is None else time_limit_s
    annotations = {
        "cluster-autoscaler.kubernetes.io/safe-to-evict": "false",
        "karpenter.sh/do-not-disrupt": "true",
    }
    return {
        "metadata": {"name": f"{role}-{placement.job_id}-{secrets.token_hex(4)}", "labels": labels},
        "spec": {
            # The platform's queue handles retries, and resumes after the last finished sample.
            "backoffLimit": 0,
            "activeDeadlineSeconds": math.ceil(
                settings.placing_s + settings.pulling_s + lifetime_s
            ),
            "ttlSecondsAfterFinished": FINISHED_JOB_TTL_S,
            "template": {
                "metadata": {"labels": labels, "annotations": annotations},
                "spec": pod_spec,
            },
        },
    }


def _create_default_tolerations() -> list[KubernetesObject]:
    lost_node_toleration = {
        "operator": "Exists",
        "effect": "NoExecute",
        "tolerationSeconds": LOST_NODE_TOLERATION_S,
    }
    return [
        {"key": GPU_RESOURCE, "operator": "Exists", "effect": "NoSchedule"},
        {"key": "node.kubernetes.io/not-ready"} | lost_node_toleration,
        {"key": "node.kubernetes.io/unreachable"} | lost_node_toleration,
    ]


def _create_platform_container(
    settings: ClusterSettings, name: str, arguments: list[str], cpus: float, memory_bytes: int
) -> KubernetesObject:
    """Return a container that runs `python -m` with `arguments` in the server's image."""
    module, *module_arguments = arguments
    return {
        "name": name,
        "image": settings.image,
        "command": ["python", "-m", module, *module_arguments],
        # There is no CPU limit, because throttling would pause the process for tens of milliseconds
        # and delay audio frames.
        "resources": {
            "requests": _format_quantities(cpus, memory_bytes),
            "limits": {"memory": str(memory_bytes)},
        },
        "securityContext": _create_security_context(RELAY_UID),
        "terminationMessagePolicy": "FallbackToLogsOnError",
    }


def _format_quantities(cpus: float, memory_bytes: int) -> dict[str, str]:
    return {"cpu": f"{math.ceil(cpus * 1000)}m", "memory": str(memory_bytes)}


def _create_security_context(uid: int) -> KubernetesObject:
    return {
        "runAsNonRoot": True,
        "runAsUser": uid,
        "runAsGroup": uid,
        "allowPrivilegeEscalation": False,
        "readOnlyRootFilesystem": True,
        "capabilities": {"drop": ["ALL"]},
        "seccompProfile": {"type": "RuntimeDefault"},
    }


def _create_memory_volumes(volume_sizes: Mapping[str, int]) -> list[KubernetesObject]:
    """Return tmpfs volumes with the given sizes in bytes.

    A full tmpfs volume fails the write, whereas a full disk-backed volume gets its pod evicted.
    """
    return [
        {"name": name, "emptyDir": {"medium": "Memory", "sizeLimit": str(size)}}
        for name, size in volume_sizes.items()
    ]


def _format_worker_address(settings: ClusterSettings) -> str:
    return f"{settings.address}:{settings.port}"
