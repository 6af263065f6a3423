"""End-to-end tests of a server and its worker, with real pods on a node that has two GPUs."""

import json
from contextlib import ExitStack, closing
from dataclasses import dataclass, field

import pytest

from orchestrator.sandboxes.kubernetes import pod_status
from orchestrator.sandboxes.kubernetes.client import KubernetesApi, ResourceKind, ResourceWatcher
from orchestrator.sandboxes.kubernetes.labels import format_agent_pod_prefix
from tests.support.datasets import write_short_dataset
from tests.support.images.registry import open_registry
from tests.support.kubernetes import cluster, namespace_fixture
from tests.support.server.api_client import (
    ApiClient,
    build_agent_image,
    create_round_spec,
    export_image_archive,
    kill_process,
)
from tests.support.server.processes import run_server_process, run_worker_process
from tests.support.waiting import wait_until

pytestmark = [pytest.mark.docker, pytest.mark.kubernetes]

RESOURCES = {"gpus": 1, "cpus": 0.4, "memory_gb": 0.125}


@dataclass
class PodRecorder:
    """The pods that the test's own watch has observed, and their peak GPU use."""

    pods_by_name: dict = field(default_factory=dict)
    gpu_pod_names: set = field(default_factory=set)
    max_gpu_count: int = 0

    def record_event(self, pod, is_gone):
        name = pod["metadata"]["name"]
        self.pods_by_name[name] = pod
        uses_gpu = name.startswith("agent-") and not name.startswith(format_agent_pod_prefix(0))
        if uses_gpu and not (is_gone or pod_status.has_terminated(pod)):
            self.gpu_pod_names.add(name)
        else:
            self.gpu_pod_names.discard(name)
        self.max_gpu_count = max(self.max_gpu_count, len(self.gpu_pod_names))

    def list_for_job(self, job, role):
        prefix = f"{role}-{job['id']}-"
        return [pod for name, pod in list(self.pods_by_name.items()) if name.startswith(prefix)]


class ClusterDeployment:
    """A server with two rounds, a Kubernetes worker, and organiser and team API clients."""

    def __init__(self, stack, directory):
        self.settings = stack.enter_context(namespace_fixture.create_team_namespace())
        registry = stack.enter_context(open_registry(cluster.get_host_address()))
        cluster.trust_registry(registry)
        (directory / "cluster.yaml").write_text(self.settings.model_dump_json())
        self.options = (
            "--cluster",
            directory / "cluster.yaml",
            "--registry",
            f"http://{registry}/arena",
        )
        self.data, self.directory, self.pods = directory / "data", directory, PodRecorder()
        api = stack.enter_context(closing(KubernetesApi(self.settings.namespace)))
        stack.enter_context(
            closing(ResourceWatcher(api, ResourceKind.PODS, self.pods.record_event))
        )
        server = stack.enter_context(run_server_process(self.data, "--no-worker"))
        self.organiser = ApiClient(server, server.token)
        self.team = self.organiser.invite_team("Team")
        self.organiser.create_challenge(
            self.create_spec("dev", 6, 1.4, samples_per_shard=2),
            self.create_spec("long", 3, 20, resources=RESOURCES | {"restarts": 1}),
        )
        self._stack = stack
        self.start_worker()

    def create_spec(self, name, sample_count, length_s, **changes):
        defaults = {"resources": RESOURCES, "sessions_per_container": 1, "quota": {"per_day": 9}}
        return create_round_spec(
            write_short_dataset(self.directory / name, sample_count, length_s),
            name,
            **defaults | changes,
        )

    def start_worker(self):
        self.worker = self._stack.enter_context(run_worker_process(self.data, "one", *self.options))

    def submit(self, mode, round_id):
        return self.team.submit_archive(export_image_archive(build_agent_image(mode)), round_id)

    def list_shard_jobs(self, submission_id, state="running"):
        jobs = self.organiser.list_jobs(state, "shard")
        return [job for job in jobs if job["submission_id"] == submission_id]

    def read_result_rows(self, submission_id):
        response = self.organiser.request(
            "GET", f"/submissions/{submission_id}/files/samples.jsonl"
        )
        return [json.loads(line) for line in response.text.splitlines()]

    def get_recording_mtimes(self, submission_id):
        logs = self.data.glob(f"runs/{submission_id}/played-*/recordings/*.json")
        return {path.name: path.stat().st_mtime_ns for path in logs}


@pytest.fixture(scope="module")
def deployment(tmp_path_factory):
    with ExitStack() as stack:
        yield ClusterDeployment(stack, tmp_path_factory.mktemp("contest"))


@pytest.fixture(scope="module")
def disrupted_run(deployment):
    """Run a submission of three shards, and delete one shard's agent pod after its first sample."""
    submission_id = deployment.submit("polite", "dev")
    wait_until(lambda: len(deployment.list_shard_jobs(submission_id)) == 2, 240)
    waiting_jobs = deployment.list_shard_jobs(submission_id, "waiting")
    mtimes_before = wait_until(lambda: deployment.get_recording_mtimes(submission_id), 240)
    (disrupted_job, *_) = wait_until(
        lambda: [job for job in deployment.list_shard_jobs(submission_id) if job["done"] == 1]
    )
    (pod,) = deployment.pods.list_for_job(disrupted_job, "agent")
    with closing(KubernetesApi(deployment.settings.namespace)) as api:
        api.delete(ResourceKind.PODS, pod["metadata"]["name"])
    (retried_job,) = wait_until(
        lambda: [
            job
            for job in deployment.list_shard_jobs(submission_id, "waiting")
            if job["id"] == disrupted_job["id"]
        ]
    )
    deployment.team.wait_for_submission(submission_id)
    return submission_id, waiting_jobs, mtimes_before, retried_job


def test_with_two_gpus_the_third_shard_waits_and_then_runs(deployment, disrupted_run):
    submission_id, waiting_jobs, _, _ = disrupted_run
    assert [job["shard"] for job in waiting_jobs] == [2]
    assert deployment.pods.max_gpu_count == 2
    assert [job["state"] for job in deployment.list_shard_jobs(submission_id, "finished")] == [
        "done"
    ] * 3


def test_deleting_an_agent_pod_neither_loses_nor_repeats_samples(deployment, disrupted_run):
    submission_id, _, mtimes_before, retried_job = disrupted_run
    assert retried_job["error"] == "The agent's pod on node1 was deleted."
    rows = deployment.read_result_rows(submission_id)
    assert len({row["id"] for row in rows}) == len(rows) == 6
    assert {row["status"] for row in rows} == {"ok"}
    assert mtimes_before.items() <= deployment.get_recording_mtimes(submission_id).items()


def test_a_shard_is_two_pods_on_one_node_and_only_the_agent_has_a_gpu(deployment, disrupted_run):
    job = deployment.list_shard_jobs(disrupted_run[0], "finished")[0]
    agent, simulator = (
        deployment.pods.list_for_job(job, role)[0]["spec"] for role in ("agent", "simulator")
    )
    assert agent["nodeSelector"] == {"nvidia.com/gpu.product": "NVIDIA-RTX-A6000"}
    assert agent["containers"][0]["resources"]["limits"]["nvidia.com/gpu"] == "1"
    assert "@sha256:" in agent["containers"][0]["image"]
    assert simulator["containers"][0]["resources"]["requests"] == {
        "cpu": "100m",
        "memory": str(2**30),
    }
    assert "node1" in json.dumps(simulator["affinity"])
    assert job["gpu"] == "node1"


def test_an_agent_that_dies_is_restarted_as_often_as_the_round_allows(deployment):
    submission_id = deployment.submit("later_eats_memory", "long")
    deployment.team.wait_for_submission(submission_id)
    assert [row["status"] for row in deployment.read_result_rows(submission_id)] == [
        "out_of_memory"
    ] * 3
    (job,) = deployment.list_shard_jobs(submission_id, "finished")
    assert job["failures"] == 0
    # An attempt that is retried because of CPU load has its own simulator and two agent instances.
    assert len(deployment.pods.list_for_job(job, "agent")) <= 2 * len(
        deployment.pods.list_for_job(job, "simulator")
    )
    logs = deployment.team.request("GET", f"/submissions/{submission_id}/logs").text
    assert logs.count("in a session") >= 3


def test_killed_worker_and_cancelled_submission_leave_no_kubernetes_objects(deployment):
    submission_id = deployment.submit("polite", "long")
    (job,) = wait_until(lambda: deployment.organiser.list_jobs("running", "smoke"), 240)
    wait_until(lambda: deployment.pods.list_for_job(job, "simulator"))
    kill_process(deployment.worker, whole_tree=True)
    orphans = namespace_fixture.list_remaining_objects(deployment.settings)
    assert {name.split()[0] for name in orphans} >= {"Job", "Pod"}
    deployment.start_worker()
    wait_until(lambda: len(deployment.pods.list_for_job(job, "simulator")) == 2, 240)
    wait_until(
        lambda: deployment.pods.list_for_job(job, "agent")[-1]["status"]["phase"] == "Running"
    )
    deployment.team.post(f"/submissions/{submission_id}/cancel")
    wait_until(lambda: not namespace_fixture.list_remaining_objects(deployment.settings))
    assert deployment.team.get_submission(submission_id)["state"] == "cancelled"
