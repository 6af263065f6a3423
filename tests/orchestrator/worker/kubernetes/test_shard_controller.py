"""Tests of a shard's pods and gateway token, in a fake cluster that the tests control."""

import asyncio
import math
from contextlib import asynccontextmanager
from dataclasses import replace
from datetime import timedelta
from functools import wraps
from types import SimpleNamespace

import httpx
import pytest

from duplex_sim.recording import SessionLog
from orchestrator.server.model.enums import JobKind
from orchestrator.server.queue.job_results import ShardResult
from orchestrator.server.queue.leases import JobOutcome
from orchestrator.worker.image_stores import RegistryImageStore
from orchestrator.worker.kubernetes.gateway import MAX_RECORDING_BYTES, create_gateway
from orchestrator.worker.kubernetes.messages import SimulatorPlan
from orchestrator.worker.kubernetes.shard_controller import ShardController, ShardLocks, hash_token
from orchestrator.worker.task_factory import create_task
from scoring.pipeline.session_plan import STORED_SAMPLE_ADAPTER
from tests.support.datasets import write_short_dataset
from tests.support.kubernetes.fakes import FakeCluster
from tests.support.server.harness import create_harness

SESSION_LOG_JSON = SessionLog().model_dump_json().encode()
IMAGE_STORE = RegistryImageStore(SimpleNamespace(get_image_labels=lambda image: {}))


@pytest.fixture(scope="module")
def tasks(tmp_path_factory):
    """Return a smoke task and the two shard tasks of a dataset with four samples."""
    directory = tmp_path_factory.mktemp("shards")
    with (
        create_harness(directory / "data", "sqlite") as harness,
        pytest.MonkeyPatch.context() as patch,
    ):
        patch.setenv("CUDA_VISIBLE_DEVICES", "")

        def claim_task(kind):
            job = harness.claim_job(kind)
            with harness.store.begin_read() as tx:
                return job, create_task(tx, tx.get_row(type(job), job.id), IMAGE_STORE)

        dataset = str(write_short_dataset(directory / "set", 4))
        harness.apply_round(
            dataset=dataset, ranking={"metric": "rejection"}, resources={"gpus": 0, "restarts": 1}
        )
        check_job, task = claim_task(JobKind.CHECK)
        harness.finish_job(check_job, JobOutcome("done", result=task.run(print)))
        harness.submit_reference("Red")
        harness.finish_job(harness.claim_job(JobKind.LOAD))
        job, smoke_task = claim_task(JobKind.SMOKE)
        harness.finish_job(job)
        return smoke_task, claim_task(JobKind.SHARD)[1], claim_task(JobKind.SHARD)[1]


@pytest.fixture
def shard_task(tasks, request):
    """Return the first shard task, with an output directory for the current test."""
    return replace(tasks[1], directory=f"runs/{request.node.originalname}")


@asynccontextmanager
async def connect_simulator(task, **controller_options):
    """Start a controller for `task`, and yield a client that has its token and its plan."""
    cluster = FakeCluster()
    shard = ShardController(task, math.inf, cluster, IMAGE_STORE, **controller_options)
    transport = httpx.ASGITransport(create_gateway({hash_token(shard.token): shard}))
    headers = {"Authorization": f"Bearer {shard.token}"}
    outcome = asyncio.create_task(shard.run(ShardLocks()))
    while "simulator" not in cluster.created_roles:
        assert not outcome.done(), outcome.result()
        await asyncio.sleep(0.005)
    async with httpx.AsyncClient(
        transport=transport, base_url="http://w", headers=headers
    ) as client:
        plan = SimulatorPlan.model_validate(
            (await client.post("/plan", json={"hardware": {}})).json()
        )
        sessions = [session for batch in plan.batches or () for session in batch]
        client.samples = [
            STORED_SAMPLE_ADAPTER.validate_json(session.sample) for session in sessions
        ]
        client.shard, client.cluster, client.outcome, client.plan = shard, cluster, outcome, plan
        yield client
    shard.end(None)
    await outcome
    assert not cluster.pods


async def fetch_audio(simulator, sample):
    return await simulator.get("/audio", params={"name": sample.track.audio})


async def upload_sample(simulator, sample, log=SESSION_LOG_JSON, **options):
    name = sample.get_stored_recording(simulator.shard.task.files.data_directory).stem.name
    return await simulator.put(f"/recordings/{name}", content=log + b"\nsound", **options)


def async_test(test):
    """Wrap the coroutine function `test` in a synchronous test with a timeout."""

    @wraps(test)
    def run(*arguments, **keyword_arguments):
        asyncio.run(asyncio.wait_for(test(*arguments, **keyword_arguments), 60))

    return run


@async_test
async def test_token_grants_access_only_to_the_samples_of_its_shard(tasks, shard_task):
    async with (
        connect_simulator(shard_task) as simulator,
        connect_simulator(tasks[2]) as other_simulator,
    ):
        own_sample, other_sample = simulator.samples[0], other_simulator.samples[0]
        assert len({sample.id for sample in simulator.samples + other_simulator.samples}) == 4
        assert (await fetch_audio(simulator, own_sample)).content == (
            shard_task.spec.dataset_path / own_sample.track.audio
        ).read_bytes()
        assert (await fetch_audio(simulator, other_sample)).is_error
        assert (await upload_sample(simulator, other_sample)).is_error
        assert (await simulator.get("/lives/0", headers=other_simulator.headers)).status_code == 401
        async with connect_simulator(tasks[0]) as smoke_simulator:
            assert not smoke_simulator.samples
            assert (await fetch_audio(smoke_simulator, own_sample)).is_error


@async_test
async def test_token_expires_with_the_lease(shard_task):
    async with connect_simulator(shard_task) as simulator:
        simulator.shard.deadline = 0
        assert (await fetch_audio(simulator, simulator.samples[0])).status_code == 401


@async_test
async def test_recording_is_stored_once_and_only_if_valid_and_within_the_size_limit(shard_task):
    async with connect_simulator(shard_task) as simulator:
        sample, oversize_headers = (
            simulator.samples[0],
            {"Content-Length": str(MAX_RECORDING_BYTES + 1)},
        )
        assert (await upload_sample(simulator, sample, b"{")).is_error
        assert (await upload_sample(simulator, sample, headers=oversize_headers)).status_code == 413
        assert (await upload_sample(simulator, sample)).is_success
        assert (await upload_sample(simulator, sample)).is_error
        assert sorted(
            shard_task.files.list_sizes(f"{shard_task.directory}/recordings").values()
        ) == [
            5,
            len(SESSION_LOG_JSON),
        ]
        await simulator.put("/report", json={})
        assert "unrecorded samples" in (await simulator.outcome).message


@async_test
async def test_retry_after_a_lost_node_records_only_the_missing_samples(shard_task):
    async with connect_simulator(shard_task) as simulator:
        recorded, missing = simulator.samples
        await upload_sample(simulator, recorded)
        simulator.cluster.disrupt_pod("simulator", "DeletionByTaintManager")
        outcome = await simulator.outcome
    assert (outcome.kind, outcome.cause) == ("error", "lost_node")
    async with connect_simulator(shard_task) as simulator:
        assert (simulator.samples, simulator.shard.recorded_count) == ([missing], 1)
        await upload_sample(simulator, missing)
        await simulator.put("/report", json={})
        assert await simulator.outcome == JobOutcome("done", result=ShardResult())


@async_test
async def test_recording_is_discarded_while_the_agent_pod_is_being_evicted(shard_task):
    async with connect_simulator(shard_task) as simulator:
        simulator.cluster.disrupt_pod("agent", "EvictionByEvictionAPI")
        error_response = await upload_sample(simulator, simulator.samples[0])
        await simulator.put("/report", json={"error": error_response.text})
        assert (await simulator.outcome).cause == "evicted"
    assert not shard_task.files.list_sizes(f"{shard_task.directory}/recordings")


@async_test
async def test_simulator_runs_one_agent_at_a_time_within_the_restart_limit(shard_task):
    async with connect_simulator(shard_task) as simulator:

        async def try_start_agent(instance_index):
            return (
                await simulator.put(f"/lives/{instance_index}", json={"time_limit_s": 9})
            ).is_success

        assert [await try_start_agent(0), await try_start_agent(1)] == [True, False]
        await simulator.delete("/lives/0")
        assert await try_start_agent(1)
        await simulator.delete("/lives/1")
        assert not await try_start_agent(2)
        assert simulator.cluster.created_roles == ["agent", "simulator", "agent"]
    assert shard_task.files.list_sizes(f"{shard_task.directory}/logs") == {
        "agent-1.log": 10,
        "agent-2.log": 10,
    }


@async_test
async def test_refunded_agent_instance_uses_no_restart(shard_task):
    async with connect_simulator(shard_task) as simulator:
        for instance_index, expected_used_restarts in ((1, 0), (2, 1)):
            await simulator.delete(f"/lives/{instance_index - 1}")
            start_request = {"time_limit_s": 9, "refunded": 1}
            assert (await simulator.put(f"/lives/{instance_index}", json=start_request)).is_success
            assert simulator.shard.used_restarts == expected_used_restarts


@async_test
async def test_unschedulable_restart_still_counts_in_the_next_attempt(shard_task):
    async with connect_simulator(shard_task) as simulator:
        await simulator.delete("/lives/0")
        simulator.cluster.unschedulable_role = "agent"
        error_response = await simulator.put("/lives/1", json={"time_limit_s": 9})
        await simulator.put("/report", json={"error": error_response.text})
        assert (await simulator.outcome).postponement
    async with connect_simulator(
        shard_task, used_restarts=simulator.shard.used_restarts
    ) as simulator:
        assert (simulator.plan.supervision.max_restarts, simulator.shard.used_restarts) == (
            0,
            1,
        )


@pytest.mark.parametrize("unschedulable_role", ["agent", "simulator"])
@async_test
async def test_shard_with_an_unschedulable_pod_removes_all_its_pods(shard_task, unschedulable_role):
    cluster = FakeCluster(unschedulable_role)
    outcome = await ShardController(shard_task, math.inf, cluster, IMAGE_STORE).run(ShardLocks())
    assert (
        outcome.message == f"No node has capacity for the {unschedulable_role}. 1 Insufficient cpu."
    )
    assert (outcome.cause, outcome.postponement) == ("unschedulable", timedelta(seconds=30))
    assert cluster.created_roles[-1] == unschedulable_role
    assert not cluster.pods


@async_test
async def test_agent_and_simulator_pods_are_scheduled_in_pairs(tasks):
    cluster, locks = FakeCluster("simulator"), ShardLocks()
    await asyncio.gather(
        *(ShardController(task, math.inf, cluster, IMAGE_STORE).run(locks) for task in tasks)
    )
    assert cluster.created_roles == ["agent", "simulator"] * 3
