"""Tests of the cluster capacity estimate, node avoidance and cluster settings errors."""

from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from duplex_sim.errors import InputError
from orchestrator.sandboxes.kubernetes.settings import ClusterSettings, read_cluster_settings
from orchestrator.server.model.specs import RoundResources
from orchestrator.worker.kubernetes.capacity import ClusterCapacity, ShardRequirements
from orchestrator.worker.kubernetes.failure_history import FailureHistory

SETTINGS = ClusterSettings(namespace="teams", image="arena", address="127.0.0.1")
DEFAULT_REQUIREMENTS = ShardRequirements.from_round_resources(RoundResources())
SMALL_REQUIREMENTS = ShardRequirements.from_round_resources(RoundResources(cpus=1, memory_gb=4))
H100_REQUIREMENTS = ShardRequirements.from_round_resources(
    RoundResources(gpu_product="NVIDIA-H100")
)


def create_node(gpus=4, cpu="64", memory="512Gi", product="NVIDIA-RTX-A6000", ready="True", **spec):
    allocatable = {"nvidia.com/gpu": str(gpus), "cpu": cpu, "memory": memory, "pods": "110"}
    return {
        "metadata": {"name": "n", "labels": {"nvidia.com/gpu.product": product}},
        "spec": spec,
        "status": {"allocatable": allocatable, "conditions": [{"type": "Ready", "status": ready}]},
    }


def admit_until_full(capacity, requirements, running=None):
    """Admit shards with `requirements` until the cluster is full, and return their number."""
    running = Counter() if running is None else running
    while capacity.can_admit(requirements, running):
        running[requirements] += 1
    return running[requirements]


@pytest.mark.parametrize(
    ("second_node", "extra_shard_count"),
    [
        (create_node(), 4),
        # A shard takes 8 cores, a quarter for its relay and one for its simulator.
        (create_node(cpu="18500m"), 2),
        (create_node(cpu="18400m"), 1),
        (create_node(memory="69Gi"), 2),
        (create_node(product="NVIDIA-H100"), 0),
        (create_node(ready="Unknown"), 0),
        (create_node(unschedulable=True), 0),
        (create_node(taints=[{"key": "nvidia.com/gpu", "effect": "NoSchedule"}]), 4),
        (create_node(taints=[{"key": "physics-only", "effect": "NoSchedule"}]), 0),
    ],
)
def test_node_adds_capacity_for_the_complete_shards_that_fit_on_it(second_node, extra_shard_count):
    assert (
        admit_until_full(
            ClusterCapacity(SETTINGS, [create_node(gpus=1), second_node]), DEFAULT_REQUIREMENTS
        )
        == 1 + extra_shard_count
    )


def test_round_without_a_suitable_node_admits_one_shard_and_blocks_no_other_round():
    capacity, running = ClusterCapacity(SETTINGS, [create_node()]), Counter()
    assert admit_until_full(capacity, H100_REQUIREMENTS, running) == 1
    assert admit_until_full(capacity, DEFAULT_REQUIREMENTS, running) == 4


def test_slots_setting_overrides_node_capacity_to_allow_autoscaling():
    assert (
        admit_until_full(
            ClusterCapacity(SETTINGS.model_copy(update={"slots": 12}), []), DEFAULT_REQUIREMENTS
        )
        == 12
    )


@given(
    st.lists(st.tuples(st.integers(1, 8), st.integers(10, 99)), min_size=1, max_size=4),
    st.lists(st.sampled_from([DEFAULT_REQUIREMENTS, SMALL_REQUIREMENTS]), max_size=40),
)
def test_admitted_shards_never_exceed_the_gpu_count(nodes, requested_shards):
    capacity, running = (
        ClusterCapacity(SETTINGS, [create_node(gpus, str(cpus)) for gpus, cpus in nodes]),
        Counter(),
    )
    for requirements in requested_shards:
        running[requirements] += capacity.can_admit(requirements, running)
    assert bool(requested_shards) <= running.total() <= sum(gpus for gpus, _ in nodes)


def test_submission_avoids_a_node_after_two_consecutive_failures_unless_all_nodes_failed():
    history, nodes = FailureHistory(), ["bad", "good"]
    for has_failed in (True, False, True):
        history.record_attempt("Red #1", "bad", has_failed, 0)
    assert history.list_avoided_nodes("Red #1", nodes, 0) == ()
    history.record_attempt("Red #1", "bad", True, 10)
    assert history.list_avoided_nodes("Red #1", nodes, 1809) == ("bad",)
    assert history.list_avoided_nodes("Red #1", nodes, 1810) == ()
    assert history.list_avoided_nodes("Red #1", ["bad"], 10) == ()
    assert history.list_avoided_nodes("Blue #2", nodes, 10) == ()


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        ("namespace: Teams\nimage: a", "namespace: String should match"),
        ("namespace: t\nimage: a\nruntimeClass: gvisor", "runtimeClass: Extra inputs"),
        ("namespace: t\nimage: a\naddress: worker.arena", "address: value is not a valid IPv4"),
        ("namespace: t\nimage: a\nalso_blocked: [kube-dns]", "also_blocked.0: String should"),
        ("", "must contain a mapping of settings"),
        ("namespace: [", "cannot be read"),
    ],
)
def test_invalid_cluster_settings_error_names_the_field(
    tmp_path, monkeypatch, text, expected_message
):
    monkeypatch.setenv("ARENA_POD_IP", "127.0.0.1")
    (tmp_path / "cluster.yaml").write_text(text)
    with pytest.raises(InputError, match=expected_message):
        read_cluster_settings(tmp_path / "cluster.yaml")
