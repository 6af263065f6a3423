"""A namespace for teams' pods.

It is configured like the chart's namespace, except that the worker runs outside the cluster.
"""

import socket
from contextlib import closing, contextmanager

from orchestrator.sandboxes.interface import GIB, Resources
from orchestrator.sandboxes.kubernetes.agent_pod import AgentPod
from orchestrator.sandboxes.kubernetes.client import ClusterClient
from orchestrator.sandboxes.kubernetes.labels import RELAY_PORT, ROLE_LABEL
from orchestrator.sandboxes.kubernetes.manifests import PodPlacement
from orchestrator.sandboxes.kubernetes.sandbox import KubernetesSandbox
from orchestrator.sandboxes.kubernetes.settings import ClusterSettings
from tests.support.images.server import load_server_image
from tests.support.kubernetes import cluster

SMALL_RESOURCES = {"cpus": 0.5, "memory_bytes": GIB // 2}
"""The default resources are small because the test node may have only two cores."""


@contextmanager
def create_team_namespace(**setting_overrides):
    """Create the namespace and yield its `ClusterSettings`.

    Tests act as simulators, so the policies also allow the test host to reach the relays.
    """
    address = cluster.get_host_address()
    with socket.create_server((address, 0)) as reservation:
        port = reservation.getsockname()[1]
    test_host = {"ipBlock": {"cidr": f"{address}/32"}}
    agents, simulators = ({"matchLabels": {ROLE_LABEL: role}} for role in ("agent", "simulator"))
    relay_ports = [{"protocol": "TCP", "port": RELAY_PORT}]
    policies = {
        "deny-all": {"podSelector": {}, "policyTypes": ["Ingress", "Egress"]},
        "agent": {
            "podSelector": agents,
            "policyTypes": ["Ingress"],
            "ingress": [{"from": [{"podSelector": simulators}, test_host], "ports": relay_ports}],
        },
        "simulator": {
            "podSelector": simulators,
            "policyTypes": ["Egress"],
            "egress": [
                {"to": [{"podSelector": agents}], "ports": relay_ports},
                {"to": [test_host], "ports": [{"protocol": "TCP", "port": port}]},
            ],
        },
    }
    restricted_labels = {"pod-security.kubernetes.io/enforce": "restricted"}
    with (
        cluster.get_cluster_lock(),
        cluster.create_temporary_namespace(restricted_labels) as namespace,
    ):
        policy_header = {"apiVersion": "networking.k8s.io/v1", "kind": "NetworkPolicy"}
        cluster.apply_manifests(
            *(
                policy_header | {"metadata": {"name": name, "namespace": namespace}, "spec": spec}
                for name, spec in policies.items()
            )
        )
        yield ClusterSettings(
            namespace=namespace,
            image=load_server_image(),
            address=address,
            port=port,
            simulator_cpus=0.1,
            simulator_memory_gb=1,
            **setting_overrides,
        )


@contextmanager
def open_sandbox_factory(image, **setting_overrides):
    """Yield a function that creates a `KubernetesSandbox`.

    The function's `cluster` attribute is the `ClusterClient` that its sandboxes use.
    """
    with (
        create_team_namespace(**setting_overrides) as settings,
        closing(ClusterClient(settings)) as cluster_client,
    ):

        def create_sandbox(image=image, gpu_product=None, excluded_nodes=(), **limits):
            resources = Resources(**SMALL_RESOURCES | limits)
            placement = PodPlacement(
                cluster_client.settings, "test", 0, gpu_product, excluded_nodes
            )
            pod = AgentPod(cluster_client, placement, image, resources, 8000)
            sandbox = KubernetesSandbox(pod, resources)
            sandbox.job_handle = pod.job
            return sandbox

        create_sandbox.cluster = cluster_client
        yield create_sandbox


def list_remaining_objects(settings):
    """Return the kind and name of every Job, pod and Secret in the teams' namespace."""
    remaining = cluster.list_objects("jobs,pods,secrets", settings.namespace)
    return [f"{resource['kind']} {resource['metadata']['name']}" for resource in remaining]
