"""Measures how one worker with SQLite handles the load at a submission deadline on Kubernetes.

By default, 100 teams submit at once, which queues 1,000 shards.

The worker, the API server, the scheduler, the controllers and the registry are real. The nodes have
no kubelet, so this script marks their pods as running and acts as each simulator. Like the tests,
it needs ARENA_TEST_KUBECONFIG and ARENA_TEST_DOCKER_HOST.
"""

import argparse
import base64
import multiprocessing
import os
import resource
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from typing import Any

import numpy as np
from sqlalchemy import func, select

from duplex_sim.errors import Fault
from duplex_sim.recording import Recording
from orchestrator.images.registry_mirror import RegistryMirror
from orchestrator.sandboxes.kubernetes.client import (
    KubernetesApi,
    KubernetesApiError,
    KubernetesObject,
    ResourceKind,
    ResourceWatcher,
)
from orchestrator.sandboxes.kubernetes.labels import JOB_LABEL, OWNER_LABEL, ROLE_LABEL
from orchestrator.sandboxes.kubernetes.settings import ClusterSettings
from orchestrator.server.model.enums import JobKind, JobState
from orchestrator.server.model.settings import ServerSettings, WorkerSettings
from orchestrator.server.model.specs import ChallengeSpec
from orchestrator.server.queue import leases
from orchestrator.server.queue.job_results import LoadResult, SmokeResult
from orchestrator.server.services import challenges, submissions
from orchestrator.server.store import Store
from orchestrator.server.store.tables import Job, Round, Submission, Team
from orchestrator.worker.kubernetes.messages import SimulatorPlan
from orchestrator.worker.kubernetes.simulator import GatewayClient, upload_recording
from orchestrator.worker.loop import Worker
from orchestrator.worker.task_factory import create_task
from scoring.pipeline.session_plan import STORED_SAMPLE_ADAPTER
from tests.support.datasets import write_short_dataset
from tests.support.images.registry import open_registry
from tests.support.kubernetes import cluster
from tests.support.kubernetes.fakes import (
    FAKE_NODE_LABELS,
    GPUS_PER_NODE,
    create_fake_nodes,
    format_current_time,
)
from tests.support.waiting import wait_until

SHARDS_PER_TEAM = 10


def enqueue_submissions(store: Store, teams: int) -> None:
    """Queue one submission for each of `teams` teams, with its smoke test already passed."""
    dataset = write_short_dataset(store.data_directory.with_name("set"), SHARDS_PER_TEAM)
    spec = {"id": "dev", "dataset": str(dataset), "samples_per_shard": 1}
    spec["ranking"] = {"metric": "rejection"}
    archive = Path(os.environ["ARENA_TEST_KUBECONFIG"]).with_name("busybox.tar")
    image = RegistryMirror.from_address(store.settings.registry).copy_image(
        archive, "busybox", None
    )
    worker_settings = WorkerSettings("set-up")
    with store.begin_write() as tx:
        challenges.apply_challenge(tx, ChallengeSpec(id="c", title="C", rounds=[spec]), {})
        job = leases.claim_job(tx, worker_settings, [JobKind.CHECK])
        leases.finish_job(
            tx, job.lease, leases.JobOutcome("done", result=create_task(tx, job).run(print))
        )
        for team_index in range(teams):
            team = tx.add_row(Team(name=f"Team {team_index}", folded_name=f"team {team_index}"))
            submission = Submission(team_id=team.id, source=image, reference=image)
            submissions.enqueue_submission(tx, tx.get_row(Round, "dev"), submission, None, tx.now)
        while job := leases.claim_job(tx, worker_settings, [JobKind.LOAD, JobKind.SMOKE], "0"):
            result = LoadResult(image) if job.kind is JobKind.LOAD else SmokeResult()
            leases.finish_job(tx, job.lease, leases.JobOutcome("done", result=result))


class FakeKubelets:
    """Starts and removes scheduled pods as a kubelet would, and emulates the simulator pods."""

    def __init__(self, api: KubernetesApi, settings: ClusterSettings, shard_s: float) -> None:
        self._api, self._settings, self._shard_s = api, settings, shard_s
        self._started_actions: set[object] = set()

    def handle_pod_event(self, pod: KubernetesObject, is_gone: bool) -> None:
        action = self._remove_pod if "deletionTimestamp" in pod["metadata"] else self._run_pod
        if (
            pod["spec"].get("nodeName")
            and (key := (pod["metadata"]["uid"], action)) not in self._started_actions
        ):
            self._started_actions.add(key)
            threading.Thread(target=action, args=(pod,), daemon=True).start()

    def _run_pod(self, pod: KubernetesObject) -> None:
        labels = pod["metadata"]["labels"]
        if labels[OWNER_LABEL] == "canary":
            self._set_pod_status(
                pod, "Succeeded", {"terminated": {"exitCode": 0, "reason": "Completed"}}
            )
            return
        self._set_pod_status(pod, "Running", {"running": {"startedAt": format_current_time()}})
        if labels[ROLE_LABEL] == "simulator":
            secret = wait_until(
                lambda: self._get_secret(labels[JOB_LABEL]),
                cluster.CLUSTER_TIMEOUT_S,
                cluster.POLL_INTERVAL_S,
            )
            self._act_as_simulator(base64.b64decode(secret["data"]["token"]).decode())

    def _get_secret(self, name: str) -> KubernetesObject | None:
        with suppress(KubernetesApiError):
            return self._api.list(f"{ResourceKind.SECRETS}/{name}")
        return None

    def _set_pod_status(self, pod: KubernetesObject, phase: str, state: KubernetesObject) -> None:
        main_container = {"name": pod["metadata"]["labels"][ROLE_LABEL], "state": state}
        status = {
            "phase": phase,
            "startTime": format_current_time(),
            "containerStatuses": [main_container],
        }
        self._api.patch(ResourceKind.PODS, f"{pod['metadata']['name']}/status", {"status": status})

    def _remove_pod(self, pod: KubernetesObject) -> None:
        path = f"{ResourceKind.PODS}/{pod['metadata']['name']}"
        with (
            suppress(KubernetesApiError),
            self._api.open_request("DELETE", path, gracePeriodSeconds="0"),
        ):
            pass

    def _act_as_simulator(self, token: str) -> None:
        gateway = GatewayClient(str(self._settings.address), self._settings.port, token)
        plan = SimulatorPlan.model_validate_json(
            gateway.send_request("POST", "/plan", json={"hardware": {}}).content
        )
        gateway.send_request("PUT", "/lives/0", json={"time_limit_s": 3600})
        sample = STORED_SAMPLE_ADAPTER.validate_json(plan.batches[0][0].sample)
        gateway.send_request("GET", "/audio", params={"name": sample.track.audio})
        # A real simulator polls in the same way while its agent loads a model.
        for _ in range(round(self._shard_s)):
            gateway.send_request("GET", "/lives/0", params={"patience_s": 0})
            time.sleep(1)
        with tempfile.TemporaryDirectory() as directory:
            stored = sample.get_stored_recording(Path(directory))
            stored.save(Recording.from_failure(Fault.NOT_READY, "Nothing was played."))
            upload_recording(gateway, stored)
        gateway.send_request("DELETE", "/lives/0")
        gateway.send_request("PUT", "/report", json={})


def run_worker(server: ServerSettings, settings: ClusterSettings, stop: Any, results: Any) -> None:
    """Run the worker until `stop` is set, and put its usage into the queue `results`.

    The usage is a tuple of API request counts, CPU seconds and peak memory in MB. The worker runs
    in its own process, so that these can be measured separately.
    """
    requests: Counter[str] = Counter()
    original_open = KubernetesApi.open_request

    def open_and_count(
        api: KubernetesApi, method: str, path: str, body: Any = None, **query: str
    ) -> Any:
        kind = next(kind for kind in ResourceKind if path.startswith(kind))
        verb = (
            "watch" if "watch" in query else "list" if (method, path) == ("GET", kind) else method
        )
        requests[f"{verb.lower()} {kind.name.lower()}{'/log' * path.endswith('/log')}"] += 1
        return original_open(api, method, path, body, **query)

    KubernetesApi.open_request = open_and_count
    worker, start_cpu_s = (
        Worker(Store(server), WorkerSettings("one", cluster=settings)),
        time.process_time(),
    )
    worker.run(stop)
    peak_mb = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    results.put((requests, time.process_time() - start_cpu_s, peak_mb))


def measure_deadline_load(teams: int, nodes: int, shard_s: float) -> Iterator[str]:
    """Run all shards of `teams` teams on `nodes` fake nodes, and yield the lines of the report.

    `shard_s` is the simulated duration of one shard.
    """
    os.environ["KUBECONFIG"] = os.environ["ARENA_TEST_KUBECONFIG"]
    shard_count, gpu_count, context = (
        teams * SHARDS_PER_TEAM,
        nodes * GPUS_PER_NODE,
        multiprocessing.get_context("spawn"),
    )
    with ExitStack() as stack:
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        stack.enter_context(cluster.get_cluster_lock())
        registry = stack.enter_context(open_registry())
        store = Store(ServerSettings(directory / "data", registry=f"http://{registry}/arena"))
        enqueue_submissions(store, teams)
        settings = ClusterSettings(
            namespace=stack.enter_context(cluster.create_temporary_namespace()),
            image="never-run",
            address=cluster.get_host_address(),
            node_selector=FAKE_NODE_LABELS,
        )
        api = stack.enter_context(closing(KubernetesApi(settings.namespace)))
        stack.enter_context(create_fake_nodes(api, nodes))
        stack.enter_context(
            closing(
                ResourceWatcher(
                    api, ResourceKind.PODS, FakeKubelets(api, settings, shard_s).handle_pod_event
                )
            )
        )
        stop, results = context.Event(), context.SimpleQueue()
        worker = context.Process(target=run_worker, args=(store.settings, settings, stop, results))
        worker.start()
        stack.callback(worker.join)
        stack.callback(stop.set)
        is_shard = Job.kind == JobKind.SHARD
        retried_job_ids, max_lease_age_s, done_count = set(), 0.0, 0
        while done_count < shard_count and worker.is_alive():
            time.sleep(1)
            with store.begin_read() as tx:
                done_count = tx.db.scalar(
                    select(func.count()).where(is_shard, Job.state == JobState.DONE)
                )
                retried_job_ids.update(
                    tx.db.scalars(select(Job.id).where(is_shard, Job.error.is_not(None)))
                )
                if earliest_expiry := tx.db.scalar(select(func.min(Job.lease_until))):
                    age_s = WorkerSettings.lease_s - (earliest_expiry - tx.now).total_seconds()
                    max_lease_age_s = max(max_lease_age_s, age_s)
        stop.set()
        requests, cpu_s, peak_mb = results.get()
        with store.begin_read() as tx:
            jobs = tx.db.scalars(select(Job).where(is_shard).order_by(Job.started_at)).all()
        orphan_count = len(
            api.list(ResourceKind.JOBS)["items"] + api.list(ResourceKind.PODS)["items"]
        )
    start_times = np.array([job.started_at.timestamp() for job in jobs])
    end_times = np.array([job.finished_at.timestamp() for job in jobs])
    wall_s, ideal_s = end_times.max() - start_times[0], np.ceil(shard_count / gpu_count) * shard_s
    yield f"{teams} teams, {shard_count} shards of {shard_s:g} s, {gpu_count} GPUs on {nodes} nodes"
    yield f"All done in {wall_s:.0f} s ({ideal_s:.0f} s with no cost to start or end a shard)"
    yield f"Retried: {len(retried_job_ids)}. Jobs and pods left: {orphan_count}."
    yield f"Load average: {os.getloadavg()[0]:.1f}"
    yield f"Teams among the first {teams} shards: {len({job.team_id for job in jobs[:teams]})}"
    for name, times_s in {
        "From a shard's end to the claim of the next shard": start_times[gpu_count:]
        - np.sort(end_times)[:-gpu_count],
        "A shard's scheduling, start and removal": end_times - start_times - shard_s,
    }.items():
        median_s, p99_s = np.percentile(times_s, [50, 99])
        yield f"{name}: median {median_s:.2f} s, p99 {p99_s:.2f} s"
    yield f"Longest lease renewal gap: {max_lease_age_s:.1f} s of {WorkerSettings.lease_s:g}"
    yield f"The worker: {1000 * cpu_s / shard_count:.0f} ms of CPU per shard, {peak_mb:.0f} MB peak"
    request_count = requests.total()
    yield f"Requests to Kubernetes: {request_count}, or {request_count / shard_count:.2f} per shard"
    yield from (f"  {count:6} {name}" for name, count in requests.most_common())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--teams", type=int, default=100)
    parser.add_argument("--nodes", type=int, default=16)
    parser.add_argument("--shard-s", type=float, default=30)
    print(*measure_deadline_load(**vars(parser.parse_args())), sep="\n")
