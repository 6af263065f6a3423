"""Tests of the worker's reaction to the result of the network isolation canary."""

import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

from orchestrator.sandboxes.kubernetes.preflight import NotIsolatedError
from orchestrator.server.model.enums import JobKind
from orchestrator.server.model.settings import WorkerSettings
from orchestrator.worker import loop
from orchestrator.worker.kubernetes import executor
from orchestrator.worker.kubernetes.shard_controller import ShardController
from tests.support.kubernetes.fakes import FakeCluster
from tests.support.server.harness import create_harness
from tests.support.waiting import wait_until

ISOLATION_ERROR = "NetworkPolicy is not enforced."


def test_submissions_run_only_while_the_canary_passes(tmp_path, monkeypatch):
    is_enforced, stop = threading.Event(), threading.Event()

    async def run_fake_canary(_):
        if not is_enforced.is_set():
            raise NotIsolatedError(ISOLATION_ERROR)

    async def skip_pod_creation(*_):
        pass

    monkeypatch.setattr(executor, "run_canary", run_fake_canary)
    monkeypatch.setattr(executor, "ClusterClient", lambda _: FakeCluster())
    monkeypatch.setattr(ShardController, "_supervise_pods", skip_pod_creation)
    monkeypatch.setattr(loop, "start_forkserver", lambda _: None)
    for module, name in [
        (executor, "CANARY_INTERVAL_S"),
        (executor, "CANARY_RETRY_DELAY_S"),
        (loop, "MAINTENANCE_INTERVAL_S"),
    ]:
        monkeypatch.setattr(module, name, 0.05)
    settings = WorkerSettings("one", cluster=FakeCluster.settings.model_copy(update={"port": 0}))
    with create_harness(tmp_path, "sqlite") as harness, ThreadPoolExecutor() as pool:
        harness.open_round()
        submission_id = harness.submit_reference("Red")
        harness.store.settings = replace(harness.store.settings, registry="registry.invalid/arena")
        harness.complete_jobs(excluded_kind=JobKind.SMOKE)

        def list_jobs(state):
            return harness.call_api("ops", "GET", "/jobs")[state]

        worker_future = pool.submit(loop.Worker(harness.store, settings).run, stop)
        try:
            wait_until(
                lambda: (
                    ISOLATION_ERROR
                    in harness.get_submission(submission_id, "Red")["place"]["reason"]
                )
            )
            assert list_jobs("waiting")[0]["started_at"] is None
            is_enforced.set()
            wait_until(lambda: list_jobs("running"))
            is_enforced.clear()
            assert wait_until(lambda: list_jobs("waiting"))[0]["error"] == ISOLATION_ERROR
        finally:
            stop.set()
        worker_future.result()
