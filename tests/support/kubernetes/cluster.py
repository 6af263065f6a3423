"""Access to the test cluster that .ci/k8s-up.sh starts. Its tests need the `kubernetes` marker."""

import json
import os
import secrets
import subprocess
from contextlib import closing, contextmanager
from pathlib import Path

import docker
from filelock import FileLock

from tests.support.paths import K8S_UP
from tests.support.waiting import wait_until

CLUSTER_TIMEOUT_S = 180
"""The timeout after which a test fails if the cluster does not reach the expected state."""
POLL_INTERVAL_S = 0.25


def _get_state_directory():
    return Path(os.environ["ARENA_TEST_KUBECONFIG"]).parent


def get_host_address():
    """Return the IP address at which the node and its pods reach a test's listeners."""
    return (_get_state_directory() / "host").read_text().strip()


def get_cluster_lock():
    """Return the lock for exclusive use of the cluster.

    The cluster has enough CPUs and GPUs for only one test file at a time.
    """
    return FileLock(_get_state_directory() / "tests.lock", is_singleton=True, thread_local=False)


def _run_command(*command, stdin=None):
    environment = os.environ | {
        "DIR": str(_get_state_directory().parent),
        "KUBECONFIG": os.environ["ARENA_TEST_KUBECONFIG"],
        "KUBECACHEDIR": str(_get_state_directory() / "cache"),
    }
    result = subprocess.run(command, input=stdin, env=environment, capture_output=True)
    assert result.returncode == 0, result.stderr.decode()
    return result.stdout.decode()


def run_kubectl(*arguments, stdin=None):
    return _run_command(
        _get_state_directory().parent / "pkg/conda/bin/kubectl", *arguments, stdin=stdin
    )


def run_helm(*arguments):
    return _run_command(_get_state_directory().parent / "pkg/conda/bin/helm", *arguments)


def apply_manifests(*manifests):
    manifest_list = {"apiVersion": "v1", "kind": "List", "items": manifests}
    run_kubectl("apply", "--validate=false", "-f", "-", stdin=json.dumps(manifest_list).encode())


def list_objects(kinds, namespace, *arguments):
    return json.loads(run_kubectl("get", kinds, "-n", namespace, "-o", "json", *arguments))["items"]


def trust_registry(host_and_port):
    """Allow the node to pull from the registry at `host_and_port` over plain HTTP."""
    _run_command(K8S_UP, "trust", host_and_port)


def load_image(image_id):
    """Copy an image from the test engine to the node, and return its name on the node.

    Each image is copied only once.
    """
    repository, tag = "localhost/test", image_id.removeprefix("sha256:")[:12]
    marker_path = _get_state_directory() / f"image-{tag}"
    if not marker_path.exists():
        with closing(docker.from_env()) as client:
            client.api.tag(image_id, repository, tag)
            _run_command(
                K8S_UP, "load", "-", stdin=b"".join(client.api.get_image(f"{repository}:{tag}"))
            )
        marker_path.touch()
    return f"{repository}:{tag}"


@contextmanager
def create_temporary_namespace(labels=None):
    name = f"test-{secrets.token_hex(4)}"
    metadata = {"name": name, "labels": labels or {}}
    apply_manifests({"apiVersion": "v1", "kind": "Namespace", "metadata": metadata})
    # No pod can be created until the namespace's default service account exists.
    wait_until(lambda: list_objects("serviceaccounts", name), CLUSTER_TIMEOUT_S, POLL_INTERVAL_S)
    try:
        yield name
    finally:
        run_kubectl("delete", "jobs", "--all", "-n", name, "--wait=false")
        run_kubectl("delete", "namespace", name, "--wait=false")


@contextmanager
def ignore_network_policies(namespace):
    """Disable the enforcement of the NetworkPolicies of `namespace` inside the context.

    This simulates the many clusters that accept NetworkPolicies but do not enforce them.
    """
    run_kubectl("label", "namespace", namespace, "test/policies=ignored")
    try:
        yield
    finally:
        run_kubectl("label", "namespace", namespace, "test/policies-")
