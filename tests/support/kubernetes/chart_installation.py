"""Installation of the Helm chart on the test cluster, with a real database, bucket and registry."""

import itertools
import json
import os
import socket
import socketserver
import tempfile
import threading
from collections.abc import Callable
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import urlsplit

import httpx
from psycopg.conninfo import conninfo_to_dict

from tests.support.buckets import create_temporary_storage, get_s3_environment
from tests.support.images.registry import open_registry
from tests.support.images.server import load_server_image
from tests.support.kubernetes import cluster
from tests.support.paths import ROOT
from tests.support.server.processes import create_temporary_database
from tests.support.waiting import wait_until

CHART = ROOT / "charts" / "duplex-arena"
RELEASE = "arena"
SMALL_RESOURCES = {"requests": {"cpu": "50m", "memory": "256Mi"}}


@dataclass
class ChartInstallation:
    """An installed release of the chart, and the services that it uses."""

    namespace: str
    values_path: Path
    storage: str
    registry: str
    create_database_secret: Callable[[str], str]
    """Creates a Secret for the given database connection string, and returns the Secret's name."""

    def run_helm(self, verb, *options):
        arguments = (
            "-n",
            self.namespace,
            "-f",
            self.values_path,
            "--wait",
            "--timeout",
            "3m",
            *options,
        )
        return cluster.run_helm(verb, RELEASE, CHART, *arguments)

    def run_kubectl(self, *arguments):
        return cluster.run_kubectl("-n", self.namespace, *arguments)

    def list_pods(self, component):
        pods = cluster.list_objects(
            "pods", self.namespace, f"-lapp.kubernetes.io/component={component}"
        )
        return [pod for pod in pods if "deletionTimestamp" not in pod["metadata"]]

    def run_job(self, name):
        """Run the release's CronJob `name` once, and assert that it succeeds."""
        self.run_kubectl("create", "job", name, f"--from=cronjob/{RELEASE}-{name}")

        def get_job_outcome():
            [job] = cluster.list_objects(
                "jobs", self.namespace, f"--field-selector=metadata.name={name}"
            )
            return job["status"].keys() & {"succeeded", "failed"}

        outcome = wait_until(get_job_outcome, cluster.CLUSTER_TIMEOUT_S, cluster.POLL_INTERVAL_S)
        assert outcome == {"succeeded"}, self.run_kubectl("logs", f"job/{name}")

    def get_api_replicas(self):
        return ApiReplicas(f"http://{pod['status']['podIP']}:8080" for pod in self.list_pods("api"))


class ApiReplicas:
    """Round-robin access to the API replicas, because Services do not work in the test cluster."""

    def __init__(self, urls):
        self.urls = list(urls)
        self._url_cycle = itertools.cycle(self.urls)

    def create_client(self, token=None):
        headers = {"Authorization": f"Bearer {token}"} if token else {}
        return httpx.Client(
            base_url=next(self._url_cycle), headers=headers, timeout=60, trust_env=False
        )


@contextmanager
def install_chart(directory):
    with ExitStack() as stack:
        image, host = load_server_image(), cluster.get_host_address()
        stack.enter_context(cluster.get_cluster_lock())
        database = stack.enter_context(create_temporary_database("postgres"))
        storage = stack.enter_context(create_temporary_storage())
        registry = stack.enter_context(open_registry(host))
        cluster.trust_registry(registry)
        postgres, s3 = conninfo_to_dict(database), urlsplit(os.environ["ARENA_TEST_S3"])
        postgres_port = stack.enter_context(
            _forward_port(host, socket.AF_UNIX, f"{postgres['host']}/.s.PGSQL.5432")
        )
        s3_port = stack.enter_context(_forward_port(host, socket.AF_INET, (s3.hostname, s3.port)))
        namespace = stack.enter_context(
            cluster.create_temporary_namespace({"pod-security.kubernetes.io/enforce": "restricted"})
        )
        variables = get_s3_environment(f"http://{host}:{s3_port}")

        def create_database_secret(database):
            name = conninfo_to_dict(database)["dbname"]
            url = f"postgresql://{postgres['user']}@{host}:{postgres_port}/{name}"
            content = {"stringData": variables | {"ARENA_DATABASE_URL": url}}
            cluster.apply_manifests(
                _create_manifest("Secret", name.replace("_", "-"), namespace) | content
            )
            return name.replace("_", "-")

        stack.enter_context(_create_bound_claim("backup", namespace))
        # The test cluster has no Services, so the API server's usual in-cluster address is
        # unreachable.
        [cluster_entry] = json.loads(cluster.run_kubectl("config", "view", "-o", "json"))[
            "clusters"
        ]
        api_server = urlsplit(cluster_entry["cluster"]["server"])
        values = {
            "image": image,
            "storage": {"url": storage, "endpoint": variables.pop("AWS_ENDPOINT_URL")},
            "secret": create_database_secret(database),
            "backup": {"claim": "backup", "schedule": "0 0 29 2 *"},
            "registry": {"address": f"http://{registry}/entries"},
            "env": [
                {"name": "KUBERNETES_SERVICE_HOST", "value": api_server.hostname},
                {"name": "KUBERNETES_SERVICE_PORT", "value": str(api_server.port)},
            ],
            "api": {"resources": SMALL_RESOURCES},
            "worker": {"resources": SMALL_RESOURCES},
            "teams": {"simulator": {"cpus": 0.5, "memoryGb": 1}},
        }
        (directory / "values.json").write_text(json.dumps(values))
        installation = ChartInstallation(
            namespace, directory / "values.json", storage, registry, create_database_secret
        )
        stack.callback(_uninstall_chart, installation)
        installation.run_helm("install")
        yield installation


def _create_manifest(kind, name, namespace=None):
    return {"apiVersion": "v1", "kind": kind, "metadata": {"name": name, "namespace": namespace}}


@contextmanager
def _create_bound_claim(name, namespace):
    """Create a PersistentVolumeClaim that is bound to a temporary directory on this machine."""
    with tempfile.TemporaryDirectory() as directory:
        # The kubelet does not apply the pod's fsGroup to a hostPath volume.
        Path(directory).chmod(0o777)
        size, modes = {"storage": "1Gi"}, {"accessModes": ["ReadWriteOnce"]}
        volume = modes | {"capacity": size, "hostPath": {"path": directory}}
        claim = modes | {"resources": {"requests": size}, "volumeName": namespace}
        cluster.apply_manifests(
            _create_manifest("PersistentVolume", namespace) | {"spec": volume},
            _create_manifest("PersistentVolumeClaim", name, namespace) | {"spec": claim},
        )
        yield
        cluster.run_kubectl("delete", "persistentvolume", namespace, "--wait=false")


def _uninstall_chart(installation):
    with suppress(AssertionError):
        print(
            installation.run_kubectl("logs", f"-lapp.kubernetes.io/instance={RELEASE}", "--tail=60")
        )
    with suppress(AssertionError):
        cluster.run_helm("uninstall", RELEASE, "-n", installation.namespace)


@contextmanager
def _forward_port(host, family, target):
    """Yield a port on `host` that forwards to the local address `target`.

    Pods reach `target` through this port. `family` is the socket address family of `target`.
    """

    def copy_stream(source, sink):
        with suppress(OSError):
            while data := source.recv(2**18):
                sink.sendall(data)
        with suppress(OSError):
            sink.shutdown(socket.SHUT_RDWR)

    class ForwardingHandler(socketserver.BaseRequestHandler):
        def handle(self):
            self.request.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            with socket.socket(family) as upstream:
                upstream.connect(target)
                threading.Thread(
                    target=copy_stream, args=(upstream, self.request), daemon=True
                ).start()
                copy_stream(self.request, upstream)

    class ForwardingServer(socketserver.ThreadingTCPServer):
        daemon_threads, request_queue_size = True, 64

    with ForwardingServer((host, 0), ForwardingHandler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield server.server_address[1]
        finally:
            server.shutdown()
