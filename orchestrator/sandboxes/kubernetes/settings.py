"""The cluster settings file that `arena worker --cluster` reads."""

import os
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, Field, IPvAnyAddress, ValidationError
from ruamel.yaml import YAML
from ruamel.yaml.error import YAMLError

from duplex_sim.errors import InputError
from scoring.dataset import describe_errors

ADDRESS_VARIABLE = "ARENA_POD_IP"

type KubernetesName = Annotated[
    str, Field(pattern=r"^[a-z0-9]([a-z0-9.-]*[a-z0-9])?$", max_length=253)
]


class ClusterSettings(BaseModel, frozen=True, extra="forbid"):
    """The settings of a worker that runs agents on Kubernetes. Field names are the file's keys."""

    namespace: KubernetesName
    """The namespace of teams' pods. It must not be shared between servers."""
    image: str = Field(min_length=1)
    """The server's image, which runs the simulator, the relay and the canary pods."""
    address: IPvAnyAddress
    """The IP address at which pods reach this worker. Pods have no DNS."""
    port: int = Field(8081, ge=1, le=65535)
    runtime_class: KubernetesName | None = None
    pull_secrets: tuple[KubernetesName, ...] = ()
    node_selector: dict[str, str] = {}
    tolerations: tuple[dict[str, Any], ...] = ()
    simulator_cpus: float = Field(1.0, ge=0.01, le=64)
    simulator_memory_gb: float = Field(2.0, ge=0.25, le=256)
    slots: int | None = Field(None, ge=1, le=10_000)
    """A fixed number of concurrent shards that ignores node capacity, for an
    autoscaling cluster.
    """
    allow_node_traffic: bool = False
    """Whether an agent may reach its own node. Some network plugins never filter that traffic."""
    also_blocked: tuple[Annotated[str, Field(pattern=r"^[0-9a-fA-F.:]+:[0-9]{1,5}$")], ...] = ()
    """Further ADDRESS:PORT targets that must be unreachable before an agent starts.

    NetworkPolicies are additive, and many clusters have one that allows all pods to reach DNS.
    """
    most_processes: int | None = Field(16_384, ge=100, le=60_000)
    """The maximum `podPidsLimit` that the canary accepts. None disables the check."""
    placing_s: float = Field(60.0, gt=0, le=3600)
    """The timeout for scheduling a pod on a node."""
    pulling_s: float = Field(3600.0, gt=0, le=3 * 3600)
    """The timeout for a scheduled pod to pull its images and start. Images of 50 GB are common."""
    isolating_s: float = Field(30.0, ge=2, le=600)
    """The timeout for a NetworkPolicy to take effect on a new pod."""


def read_cluster_settings(path: Path) -> ClusterSettings:
    """Read the YAML file at `path`. `address` defaults to the variable ARENA_POD_IP."""
    try:
        raw_settings = YAML(typ="safe").load(path.read_bytes())
    except (OSError, YAMLError) as error:
        raise InputError(f"The cluster's settings cannot be read from {path}: {error}") from error
    if not isinstance(raw_settings, dict):
        raise InputError(
            f"{path} must contain a mapping of settings, such as `namespace: arena-teams`."
        )
    if raw_settings.get("address") is None and ADDRESS_VARIABLE in os.environ:
        raw_settings["address"] = os.environ[ADDRESS_VARIABLE]
    try:
        return ClusterSettings.model_validate(raw_settings)
    except ValidationError as error:
        raise InputError(f"{path}: {describe_errors(error.errors())}") from error
