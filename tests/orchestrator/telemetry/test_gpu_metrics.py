"""Tests of GPU measurements, and of their presentation in the API, pages, CLI and metrics."""

import threading
from datetime import timedelta

import pytest

from duplex_sim.errors import PlatformError
from orchestrator.cli.output import admin_tables
from orchestrator.server.model.enums import JobKind
from orchestrator.server.store.tables import Job, Worker
from orchestrator.telemetry.background_poller import BackgroundPoller
from orchestrator.telemetry.gpu_metrics import GpuPoller, read_dcgm, read_nvml
from tests.support.endpoints import FakeClock, reserve_closed_url
from tests.support.nvidia.fakes import load_nvml, serve_fake_dcgm_exporter
from tests.support.server.metrics import scrape_metrics, start_shard_job
from tests.support.waiting import wait_until

GIB = 2**30


@pytest.fixture
def nvml(nvml_directory, monkeypatch):
    load_nvml(nvml_directory, monkeypatch)


def register_worker(harness, gpus, readings, gpu_by_job_id):
    """Store a live worker with GPU `readings`, and assign running jobs to GPUs by
    `gpu_by_job_id`.
    """
    with harness.store.begin_write() as transaction:
        alive_until = harness.now + timedelta(minutes=1)
        transaction.db.merge(
            Worker(
                name="worker", gpus=gpus, slots=2, gpu_readings=readings, alive_until=alive_until
            )
        )
        for job_id, gpu in gpu_by_job_id.items():
            transaction.get_row(Job, job_id).gpu = gpu


def fetch_gpu_fields(harness, *fields):
    (worker,) = harness.call_api("ops", "GET", "/jobs")["workers"]
    return [tuple(gpu[name] for name in fields) for gpu in worker["gpu_use"]]


def test_unsupported_nvml_metric_is_null_and_a_lost_gpu_does_not_hide_the_others(nvml):
    assert [
        (reading.uuid, reading.utilisation, reading.memory_used_bytes) for reading in read_nvml()
    ] == [
        ("GPU-abc0", 0.87, 12 * GIB),
        ("GPU-abc1", None, 0),
    ]


def test_missing_driver_is_a_platform_error(nvml, monkeypatch):
    monkeypatch.setenv("NVML_GPUS", "0")
    with pytest.raises(PlatformError, match="Driver Not Loaded"):
        read_nvml()


def test_a_worker_reports_only_its_own_gpus(nvml):
    assert [reading["uuid"] for reading in wait_until(GpuPoller(["1"]).get_latest, 20)] == [
        "GPU-abc1"
    ]


def test_the_api_the_page_the_command_and_the_metrics_show_each_gpu(nvml, harness, capsys):
    job, gpus = start_shard_job(harness), ["0", "GPU-abc1", "2"]
    register_worker(harness, gpus, wait_until(GpuPoller(gpus).get_latest, 20), {job.id: "0"})
    assert fetch_gpu_fields(harness, "id", "job_id", "utilisation", "memory_used_bytes") == [
        ("0", job.id, 0.87, 12 * GIB),
        ("GPU-abc1", None, None, 0),
        ("2", None, None, None),
    ]
    admin_tables.print_jobs(harness.call_api("ops", "GET", "/jobs"))
    for text in (capsys.readouterr().out, harness.send_request("ops", "GET", "/jobs").text):
        assert [text.count(fragment) for fragment in ("87%", "12.0 of 48 GiB", "0.0 of 48")] == [
            1,
            1,
            1,
        ]
        assert "0%" not in text
    utilization_series = {
        name: value for name, value in scrape_metrics(harness).items() if "utilization" in name
    }
    assert utilization_series == {"arena_gpu_utilization_ratio,gpu=0,host=worker": 0.87}
    harness.advance_clock(minutes=2)
    assert fetch_gpu_fields(harness, "id") == []


def test_cluster_gpu_is_matched_to_its_job_by_pod_name(harness):
    first_job_id, second_job_id = start_shard_job(harness).id, harness.claim_job(JobKind.SHARD).id
    pods = {"GPU-a": f"agent-{second_job_id}-x", "GPU-b": f"agent-{first_job_id}0-x", "GPU-c": None}
    readings = [{"uuid": uuid, "host": "n1", "pod": pod} for uuid, pod in pods.items()]
    register_worker(harness, ["n1"] * 3, readings, {first_job_id: "n1", second_job_id: "n1"})
    assert fetch_gpu_fields(harness, "id", "job_id") == [
        ("GPU-a", second_job_id),
        ("GPU-b", None),
        ("GPU-c", None),
    ]
    register_worker(harness, ["n1"] * 3, None, {})
    assert sorted(fetch_gpu_fields(harness, "job_id"), key=str) == [
        (first_job_id,),
        (second_job_id,),
        (None,),
    ]


def test_non_prometheus_url_raises_an_error_without_the_password():
    with serve_fake_dcgm_exporter() as exporter, reserve_closed_url() as closed_url:
        for address in (exporter, closed_url.removeprefix("http://")):
            with pytest.raises(PlatformError, match="valid Prometheus response") as exc_info:
                read_dcgm(f"http://me:hunter2@{address}")
            assert "hunter2" not in str(exc_info.value)


def test_hanging_read_does_not_block_or_repeat_and_the_cached_value_expires():
    clock, call_times, released = FakeClock(), [], threading.Event()

    def read_and_hang():
        call_times.append(clock.now_s)
        return len(call_times) == 1 or released.wait()

    poller = BackgroundPoller(
        "The test value", read_and_hang, interval_s=5, stale_after_s=30, now_s=lambda: clock.now_s
    )
    wait_until(poller.get_latest, 20)
    clock.sleep(10)
    wait_until(lambda: poller.get_latest() and len(call_times) == 2, 20)
    clock.sleep(21)
    assert (poller.get_latest(), call_times) == (None, [0, 10])
    released.set()
