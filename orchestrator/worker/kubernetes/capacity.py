"""An estimate of the number of shards that the cluster's nodes can run.

Kubernetes chooses the node. Jobs that exceed the estimate stay in the server's queue, which is fair
between teams. The limit also prevents a pending pod from taking the GPU of an agent that is being
restarted.
"""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from fractions import Fraction

from kubernetes.utils.quantity import parse_quantity

from orchestrator.sandboxes.interface import Resources
from orchestrator.sandboxes.kubernetes.client import KubernetesObject
from orchestrator.sandboxes.kubernetes.labels import GPU_PRODUCT_LABEL, GPU_RESOURCE
from orchestrator.sandboxes.kubernetes.manifests import compute_shard_requests
from orchestrator.sandboxes.kubernetes.pod_status import get_condition
from orchestrator.sandboxes.kubernetes.settings import ClusterSettings
from orchestrator.server.model.specs import RoundResources
from orchestrator.worker.tasks import create_resource_limits


@dataclass(frozen=True)
class ShardRequirements:
    """The resources and the GPU model that one shard of a round needs."""

    resources: Resources
    gpu_product: str | None
    """The required GPU model, or None if the shard uses no GPU."""

    @classmethod
    def from_round_resources(cls, resources: RoundResources) -> ShardRequirements:
        return cls(
            create_resource_limits(resources), resources.gpu_product if resources.gpus else None
        )


@dataclass(frozen=True)
class Node:
    """A schedulable node and its allocatable resources."""

    name: str
    gpu_product: str | None
    allocatable: Mapping[str, float]

    @property
    def gpus(self) -> int:
        return int(self.allocatable.get(GPU_RESOURCE, 0))


class ClusterCapacity:
    """A snapshot of the usable nodes and of the number of shards that they can run."""

    def __init__(self, settings: ClusterSettings, nodes: Iterable[KubernetesObject]) -> None:
        self._settings = settings
        self._max_shard_counts: dict[ShardRequirements, int] = {}
        self.nodes = [
            Node(
                node["metadata"]["name"],
                node["metadata"].get("labels", {}).get(GPU_PRODUCT_LABEL),
                {
                    name: float(parse_quantity(amount))  # type: ignore[no-untyped-call]
                    for name, amount in node["status"].get("allocatable", {}).items()
                },
            )
            for node in nodes
            if _is_usable(settings, node)
        ]

    def list_suitable_nodes(self, requirements: ShardRequirements) -> list[Node]:
        return [node for node in self.nodes if requirements.gpu_product in (None, node.gpu_product)]

    def count_max_shards(self, requirements: ShardRequirements) -> int:
        """Return the number of shards with `requirements` that fit on otherwise empty nodes."""
        if requirements not in self._max_shard_counts:
            requests = compute_shard_requests(self._settings, requirements.resources).items()
            self._max_shard_counts[requirements] = sum(
                int(
                    min(
                        node.allocatable.get(name, 0) / amount
                        for name, amount in requests
                        if amount
                    )
                )
                for node in self.list_suitable_nodes(requirements)
            )
        return self._max_shard_counts[requirements]

    def can_admit(
        self, requirements: ShardRequirements, running: Counter[ShardRequirements]
    ) -> bool:
        """Return whether a shard with `requirements` can start while `running` shards run."""
        if self._settings.slots:
            return running.total() < self._settings.slots
        if not self.count_max_shards(requirements):
            # One shard starts anyway, so that the Kubernetes scheduler reports the missing
            # resource.
            return not running[requirements]
        used_fraction = sum(
            Fraction(count, self.count_max_shards(other_requirements))
            for other_requirements, count in running.items()
            if other_requirements.gpu_product == requirements.gpu_product
            and self.count_max_shards(other_requirements)
        )
        return used_fraction + Fraction(1, self.count_max_shards(requirements)) <= 1


def _is_usable(settings: ClusterSettings, node: KubernetesObject) -> bool:
    tolerated_keys = {GPU_RESOURCE, *(toleration.get("key") for toleration in settings.tolerations)}
    blocking_taints = [
        taint
        for taint in node["spec"].get("taints", [])
        if taint["effect"] != "PreferNoSchedule" and not tolerated_keys & {taint["key"], None}
    ]
    return (
        get_condition(node, "Ready").get("status") == "True"
        and not (blocking_taints or node["spec"].get("unschedulable"))
        and settings.node_selector.items() <= node["metadata"].get("labels", {}).items()
    )
