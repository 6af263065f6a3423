"""Fake nodes and a fake cluster, for behaviour that the single real node cannot produce."""

import threading
from contextlib import contextmanager
from datetime import UTC, datetime
from types import SimpleNamespace

from orchestrator.sandboxes.kubernetes.client import ResourceKind
from orchestrator.sandboxes.kubernetes.labels import GPU_PRODUCT_LABEL, GPU_RESOURCE
from orchestrator.sandboxes.kubernetes.settings import ClusterSettings
from tests.support.kubernetes import cluster
from tests.support.waiting import wait_until

FAKE_NODE_LABELS = {"test/node": "pretend"}
GPUS_PER_NODE = 4
HEARTBEAT_INTERVAL_S = 15
INSUFFICIENT_CPU_CONDITION = {
    "type": "PodScheduled",
    "reason": "Unschedulable",
    "message": "1 Insufficient cpu.",
}


def format_current_time():
    return datetime.now(UTC).isoformat(timespec="seconds")


@contextmanager
def create_fake_nodes(api, node_count):
    """Register Node objects in the real cluster. Pods are scheduled on them, but never run."""
    capacity = {GPU_RESOURCE: str(GPUS_PER_NODE), "cpu": "48", "memory": "256Gi", "pods": "110"}
    capacity["ephemeral-storage"] = "1Ti"
    names, stopped = [f"pretend-{number}" for number in range(node_count)], threading.Event()

    def send_heartbeats():
        for name in names:
            ready = {"type": "Ready", "status": "True", "lastHeartbeatTime": format_current_time()}
            status = {"capacity": capacity, "allocatable": capacity, "conditions": [ready]}
            api.patch(ResourceKind.NODES, f"{name}/status", {"status": status})

    def send_heartbeats_periodically():
        while not stopped.wait(HEARTBEAT_INTERVAL_S):
            send_heartbeats()

    try:
        for name in names:
            labels = FAKE_NODE_LABELS | {GPU_PRODUCT_LABEL: "NVIDIA-RTX-A6000"}
            api.create(ResourceKind.NODES, {"metadata": {"name": name, "labels": labels}})
        send_heartbeats()
        wait_until(
            lambda: (
                not any(
                    node["spec"].get("taints") for node in api.list(ResourceKind.NODES)["items"]
                )
            ),
            cluster.CLUSTER_TIMEOUT_S,
            cluster.POLL_INTERVAL_S,
        )
        threading.Thread(target=send_heartbeats_periodically, daemon=True).start()
        yield
    finally:
        stopped.set()
        for name in names:
            api.delete(ResourceKind.NODES, name)


class FakeCluster:
    """An in-memory `ClusterClient` and `KubernetesApi`. Pods start at once and run until disrupted.

    Pods whose role equals `unschedulable_role` remain pending.
    """

    settings = ClusterSettings(namespace="t", image="arena", address="127.0.0.1", placing_s=0.05)
    error_message = None

    def __init__(self, unschedulable_role=None):
        self.api, self.pod_listeners, self.pods, self.created_roles = self, {}, {}, []
        self.nodes = self.jobs = SimpleNamespace(list_objects=list)
        self.unschedulable_role = unschedulable_role

    def close(self):
        pass

    def create_if_absent(self, kind, body):
        name, labels = body["metadata"]["name"], body["metadata"]["labels"]
        if kind is ResourceKind.JOBS:
            role, started_at = labels["duplex-arena/role"], "2030-01-01T00:00:00Z"
            main_container = {"name": role, "state": {"running": {"startedAt": started_at}}}
            spec = {"nodeName": "gpu-3"}
            status = {
                "phase": "Running",
                "startTime": started_at,
                "containerStatuses": [main_container],
            }
            if role == self.unschedulable_role:
                spec, status = {}, {"phase": "Pending", "conditions": [INSUFFICIENT_CPU_CONDITION]}
            self.pods[name] = {
                "metadata": {"uid": name, "name": name},
                "spec": spec,
                "status": status,
            }
            self.created_roles.append(role)
            self.pod_listeners[name](self.pods[name], False)
        return {"metadata": {"name": name, "uid": name, "labels": labels}}

    def disrupt_pod(self, role, reason):
        (name,) = (name for name in self.pods if name.startswith(role))
        disruption = {"type": "DisruptionTarget", "status": "True", "reason": reason}
        pod = self.pods[name]
        self.pod_listeners[name](
            pod | {"status": pod["status"] | {"conditions": [disruption]}}, False
        )

    def delete(self, kind, name):
        self.pod_listeners[name](self.pods.pop(name), True)

    def patch(self, *_):
        pass

    def read_log_tail(self, *_):
        return b"last words"
