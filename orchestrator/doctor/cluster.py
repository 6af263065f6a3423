"""Checks of a Kubernetes cluster: API access, GPUs, capacity, isolation, image pulls and timing."""

import asyncio
import os
from collections import Counter
from collections.abc import Sequence
from contextlib import closing

from duplex_sim.errors import PlatformError
from orchestrator.doctor import clock
from orchestrator.doctor.results import DoctorResult
from orchestrator.images.registry_mirror import RegistryMirror
from orchestrator.sandboxes.kubernetes import pod_status, preflight
from orchestrator.sandboxes.kubernetes.client import ClusterClient, KubernetesApi, ResourceKind
from orchestrator.sandboxes.kubernetes.job_handle import KubernetesJob
from orchestrator.sandboxes.kubernetes.manifests import (
    PodPlacement,
    create_pull_check_manifest,
    create_simulator_manifest,
)
from orchestrator.sandboxes.kubernetes.settings import ClusterSettings
from orchestrator.server.model.specs import RoundSpec
from orchestrator.telemetry.gpu_metrics import PROMETHEUS_VARIABLE, read_dcgm
from orchestrator.worker.kubernetes.capacity import ClusterCapacity, ShardRequirements

CLOCK_TIMEOUT_S = 60
PULL_TIMEOUT_S = 120
TERMINATION_LOG = "/dev/termination-log"


def check_access(settings: ClusterSettings) -> DoctorResult:
    preflight.check_access(settings)
    return DoctorResult.create_ok(
        f"The API responds, and grants all required permissions in {settings.namespace}."
    )


def check_gpus(settings: ClusterSettings) -> DoctorResult:
    nodes = _read_capacity(settings).nodes
    gpu_counts = Counter(
        node.gpu_product or "unlabelled" for node in nodes for _ in range(node.gpus)
    )
    if not gpu_counts:
        return DoctorResult.create_warning(
            "No usable node offers a GPU. Rounds that ask for one will wait.",
            "Install NVIDIA's GPU Operator, and check the node selector and the tolerations.",
        )
    detail = ", ".join(f"{count} × {name}" for name, count in gpu_counts.items())
    remediation = (
        f"Set {PROMETHEUS_VARIABLE} (the chart's monitoring.prometheusUrl) to a Prometheus that "
        "scrapes the DCGM exporter."
    )
    url = os.environ.get(PROMETHEUS_VARIABLE)
    try:
        readings = read_dcgm(url) if url else []
    except PlatformError as error:
        return DoctorResult.create_warning(f"{detail}. {error}", remediation)
    if not readings:
        return DoctorResult.create_warning(
            f"{detail}. Their utilization and memory are unknown.", remediation
        )
    return DoctorResult.create_ok(f"{detail}. DCGM reports metrics for {len(readings)}.")


def check_capacity(settings: ClusterSettings, rounds: Sequence[RoundSpec]) -> DoctorResult:
    """Check that a shard of each round fits on a node.

    A node can have free GPUs, but lack the CPU cores or the memory that a shard also needs.
    """
    if not rounds:
        return DoctorResult.create_skipped("There is no round yet.")
    capacity = _read_capacity(settings)
    shard_counts = {
        round_spec.id: capacity.count_max_shards(
            ShardRequirements.from_round_resources(round_spec.resources)
        )
        for round_spec in rounds
    }
    detail = "Concurrent shards: " + ", ".join(
        f"{count} of {name}" for name, count in shard_counts.items()
    )
    if all(shard_counts.values()):
        return DoctorResult.create_ok(f"{detail}.")
    return DoctorResult.create_warning(
        f"{detail}.",
        "For a round with 0 shards, lower its cpus or memory_gb, or correct its gpu_product.",
    )


def check_isolation(settings: ClusterSettings) -> DoctorResult:
    preflight.check_isolation(settings)
    return DoctorResult.create_ok(
        "The canary shows that a team's pod cannot reach the worker's port."
    )


def check_pull(settings: ClusterSettings, registry: RegistryMirror) -> DoctorResult:
    """Check that a node can pull from `registry`.

    Nodes have their own credentials, routes and certificate authorities, so a pull can fail even if
    the worker can push.
    """
    settings = settings.model_copy(update={"pulling_s": PULL_TIMEOUT_S})
    manifest = create_pull_check_manifest(
        PodPlacement(settings, preflight.CANARY_OWNER), registry.push_test_image()
    )

    async def pull_image(job_handle: KubernetesJob) -> DoctorResult:
        async with job_handle:
            node = await job_handle.wait_until_scheduled()
            try:
                await job_handle.wait_until_started()
            except PlatformError:
                # The image has no executable, and runtimes report that in different ways. An image
                # id proves that the pull succeeded.
                if not pod_status.get_container_status(job_handle.pod or {}, job_handle.role).get(
                    "imageID"
                ):
                    raise
        return DoctorResult.create_ok(f"{node} pulled an image from {registry.prefix}.")

    with closing(ClusterClient(settings)) as cluster:
        return asyncio.run(pull_image(KubernetesJob(cluster, manifest)))


def check_clock(settings: ClusterSettings) -> DoctorResult:
    """Measure frame timing in a simulator pod, because that is where sessions run."""
    manifest = create_simulator_manifest(
        PodPlacement(settings, preflight.CANARY_OWNER), CLOCK_TIMEOUT_S
    )
    (container,) = manifest["spec"]["template"]["spec"]["containers"]
    container.update(command=["python", "-m", clock.__name__, TERMINATION_LOG], env=[])
    with closing(ClusterClient(settings)) as cluster:
        return asyncio.run(_run_clock_job(KubernetesJob(cluster, manifest), settings.placing_s))


async def _run_clock_job(job_handle: KubernetesJob, scheduling_timeout_s: float) -> DoctorResult:
    async with job_handle:
        if not (node := await job_handle.wait_for_scheduling_decision(scheduling_timeout_s)):
            return DoctorResult.create_skipped(
                "No node currently has capacity for a simulator pod."
            )
        termination = await job_handle.wait_until_terminated()
    if termination["exitCode"]:
        raise PlatformError(f"A simulator's pod failed on {node}. {termination.get('message', '')}")
    result = DoctorResult.model_validate_json(termination["message"])
    return result.model_copy(update={"found": f"On {node}: {result.found}"})


def _read_capacity(settings: ClusterSettings) -> ClusterCapacity:
    with closing(KubernetesApi(settings.namespace)) as api:
        return ClusterCapacity(settings, api.list(ResourceKind.NODES)["items"])
