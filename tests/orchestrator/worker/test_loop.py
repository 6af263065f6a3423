"""Tests of the worker without a Docker engine, its CPU budget, and out-of-memory detection."""

import asyncio
import threading
from contextlib import closing
from types import SimpleNamespace

import docker
import pytest

from duplex_sim.adapters.connection_config import ConnectionConfig
from duplex_sim.errors import InputError, PlatformError
from orchestrator.cli import server_main
from orchestrator.runs import smoke_test
from orchestrator.runs.agent_factory import create_command_agent
from orchestrator.runs.supervisor import SupervisorConfig
from orchestrator.sandboxes import oom_monitor
from orchestrator.sandboxes.docker.sandbox import DockerSandbox
from orchestrator.sandboxes.interface import Resources, SandboxState
from orchestrator.server.model.enums import SLOT_JOB_KINDS, JobKind
from orchestrator.server.model.settings import ServerSettings, WorkerSettings
from orchestrator.server.queue import leases
from orchestrator.server.store import Store
from orchestrator.worker import loop
from orchestrator.worker.docker import executor
from orchestrator.worker.task_factory import create_task
from tests.support.datasets import run_arena, write_short_dataset
from tests.support.server.api_client import ApiClient, build_agent_image, create_round_spec
from tests.support.server.processes import run_server_process
from tests.support.waiting import wait_until


@pytest.fixture
def store(tmp_path, monkeypatch):
    monkeypatch.setenv("DOCKER_HOST", f"unix://{tmp_path}/no-engine")
    return Store(ServerSettings(tmp_path / "data"))


def test_submission_stays_queued_with_a_reason_when_docker_is_unavailable(store, tmp_path):
    with run_server_process(store.data_directory) as server:
        organiser = ApiClient(server, server.token)
        organiser.create_challenge(create_round_spec(write_short_dataset(tmp_path / "set", 1)))
        submission_id = organiser.submit_reference("agent:v1")
        wait_until(
            lambda: "No Docker engine is answering" in organiser.get_wait_reason(submission_id)
        )
        assert [job["failures"] for job in organiser.list_jobs("waiting", "load")] == [0]


@pytest.mark.parametrize(
    ("name", "gpus", "expected_message"),
    [("one", ("2",), "A worker called one is running"), ("two", ("2", "1"), "GPU 1 belongs to")],
)
def test_two_workers_cannot_share_a_name_or_a_gpu(store, name, gpus, expected_message):
    workers = [loop.Worker(store, WorkerSettings("one", ("0", "1")))]
    workers.append(loop.Worker(store, WorkerSettings("other", ("3",))))
    with pytest.raises(InputError, match=expected_message):
        loop.Worker(store, WorkerSettings(name, gpus))


def start_jobs_on_16_cores(
    harness, monkeypatch, cpus, machine_gpu_count, machine_core_count=16, **options
):
    """Queue one job for each value in `cpus`, and return the started count and the capacity."""
    monkeypatch.setattr(executor, "get_usable_cpu_count", lambda: 16)
    monkeypatch.setattr("os.cpu_count", lambda: machine_core_count)
    monkeypatch.setattr(executor, "find_gpus", lambda: ["GPU"] * machine_gpu_count)
    for cpu_count in set(cpus):
        harness.open_round(
            f"of-{cpu_count}", quota={"per_day": 9}, resources={"gpus": 0, "cpus": cpu_count}
        )
    for cpu_count in cpus:
        harness.submit_reference("Red", f"of-{cpu_count}")
    harness.complete_jobs(excluded_kind=JobKind.SMOKE)
    settings = WorkerSettings("one", **options)
    with (
        closing(executor.DockerExecutor(harness.store, settings)) as docker_executor,
        harness.store.begin_write() as tx,
    ):
        slots = [slot for slot in docker_executor.job_slots if slot.kinds == SLOT_JOB_KINDS]
        for slot in slots:
            if job := leases.claim_job(
                tx, settings, slot.kinds, slot.gpu, docker_executor.list_schedulable_rounds(tx)
            ):
                slot.handle = SimpleNamespace(task=create_task(tx, job))
        return sum(not slot.is_free for slot in slots), docker_executor.agent_capacity


@pytest.mark.parametrize(
    ("options", "machine_gpu_count", "cpus", "expected_count"),
    [
        ({"gpus": tuple("0123")}, 4, 4, 4),
        ({"gpus": tuple("0123")}, 4, 6, 2),
        ({"gpus": tuple("0123")}, 8, 4, 2),
        ({"gpus": tuple("0123")}, 4, 32, 1),
        ({"gpus": tuple("0123"), "machine_core_count": 32}, 8, 4, 4),
        ({"slots": 3}, 0, 32, 3),
    ],
)
def test_concurrent_agents_are_limited_by_the_core_budget(
    harness, monkeypatch, options, machine_gpu_count, cpus, expected_count
):
    assert start_jobs_on_16_cores(
        harness, monkeypatch, [cpus] * 4, machine_gpu_count, **options
    ) == (
        expected_count,
        expected_count,
    )


def test_small_jobs_do_not_overtake_a_large_one_that_waits_for_cores(harness, monkeypatch):
    assert start_jobs_on_16_cores(harness, monkeypatch, [4, 16, 4], 4, gpus=tuple("0123"))[0] == 1


def test_invalid_gpus_option_is_rejected_at_startup(store):
    process = run_arena("worker", "--data", store.data_directory, "--gpus", "all", status=2)
    assert "'all' in --gpus is not a GPU" in process.stderr


def test_image_with_a_session_limit_below_the_round_concurrency_is_rejected(tmp_path):
    agent = create_command_agent("true", ConnectionConfig(sessions=3))
    with pytest.raises(InputError, match="plays 4 sessions at once, and the image serves 3"):
        smoke_test.run_smoke_test(agent, SupervisorConfig(), "duplex", 4, tmp_path)


def test_a_server_whose_worker_dies_stops_with_an_error(store, monkeypatch):
    is_serving = threading.Event()

    def fail_to_start(link):
        is_serving.wait()
        raise OSError("no more processes")

    monkeypatch.setattr(loop, "start_forkserver", fail_to_start)
    with pytest.raises(PlatformError, match="no more processes"):
        server_main.run_server(
            store, "127.0.0.1", 0, WorkerSettings("one"), lambda *_: is_serving.set()
        )


@pytest.mark.docker
@pytest.mark.parametrize(
    ("available_kb", "oom_kill_count", "is_platform_error"),
    [(10, 1, True), (10, 0, False), (500, 1, False)],
)
def test_killed_agent_is_a_platform_error_only_if_the_host_ran_out_of_memory(
    tmp_path, monkeypatch, available_kb, oom_kill_count, is_platform_error
):
    monkeypatch.setattr(oom_monitor, "PROC_DIRECTORY", tmp_path)
    (tmp_path / "vmstat").write_text("oom_kill 7\n")
    sandbox = DockerSandbox(build_agent_image("polite"), Resources(), str(tmp_path))
    asyncio.run(sandbox.start())
    try:
        (tmp_path / "meminfo").write_text(f"MemTotal: 1000 kB\nMemAvailable: {available_kb} kB\n")
        (tmp_path / "vmstat").write_text(f"oom_kill {7 + oom_kill_count}\n")
        with closing(docker.from_env()) as engine:
            filters = {"label": f"duplex-arena.owner={tmp_path}", "name": "-agent"}
            (agent,) = engine.containers.list(filters=filters)
            agent.kill()
            agent.wait()
        if is_platform_error:
            with pytest.raises(PlatformError, match="machine ran out of memory"):
                asyncio.run(sandbox.get_status())
        else:
            assert asyncio.run(sandbox.get_status()).state is SandboxState.EXITED
    finally:
        asyncio.run(sandbox.stop())
