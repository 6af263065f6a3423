"""Tests of the checks of `arena doctor`."""

import json
import os
import sqlite3
from contextlib import closing

import docker
import pytest

from duplex_sim.errors import PlatformError
from orchestrator.doctor import clock, server_checks
from orchestrator.doctor import docker as docker_checks
from orchestrator.doctor.runner import run_doctor_checks
from orchestrator.sandboxes.docker import sandbox
from orchestrator.sandboxes.kubernetes.settings import ClusterSettings
from orchestrator.server.model.settings import ServerSettings
from orchestrator.server.store import Store
from orchestrator.server.store.bucket import Bucket
from tests.support.buckets import create_temporary_storage
from tests.support.datasets import run_arena
from tests.support.endpoints import FakeResponse, create_chat_response, serve_fake_endpoint
from tests.support.images.registry import open_registry
from tests.support.nvidia.fakes import load_nvml
from tests.support.server.processes import create_temporary_database

CHECK_NAMES = ["engine", "clock", "gpus", "isolation", "storage", "database", "judge"]


@pytest.mark.parametrize(
    ("p95_lateness_s", "max_lateness_s", "expected_status"),
    [(0.001, 0.04, "ok"), (0.007, 0.007, "warning"), (0.011, 0.011, "failed"), (0, 0.06, "failed")],
)
def test_clock_check_uses_the_session_replay_thresholds(
    p95_lateness_s, max_lateness_s, expected_status
):
    assert clock.assess_lateness([p95_lateness_s] * 99 + [max_lateness_s]).status == expected_status


def test_each_failure_has_a_remediation_and_no_files_are_created(tmp_path, nvml_directory):
    with serve_fake_endpoint(lambda _: FakeResponse(401)) as judge:
        process = run_arena(
            *("doctor", "--json", "--data", tmp_path / "new", "--min-free-gb", 1e6),
            *("--judge-url", judge.url, "--judge-model", "m"),
            status=1,
            DOCKER_HOST=f"unix://{tmp_path}/no-engine",
            LD_LIBRARY_PATH=str(nvml_directory),
            NVML_GPUS="2",
        )
    report = json.loads(process.stdout)
    results_by_name = {result["check"]: result for result in report["checks"]}
    assert (report["ok"], list(results_by_name)) == (False, CHECK_NAMES)
    statuses = [results_by_name[name]["status"] for name in CHECK_NAMES if name != "clock"]
    assert statuses == ["failed", "warning", "skipped", "failed", "skipped", "failed"]
    assert "Start Docker" in results_by_name["engine"]["fix"]
    assert "2 × NVIDIA RTX A6000" in results_by_name["gpus"]["found"]
    assert "larger disk" in results_by_name["storage"]["fix"]
    assert "ARENA_JUDGE_API_KEY" in results_by_name["judge"]["fix"]
    assert list(tmp_path.iterdir()) == []


def test_unreachable_cluster_does_not_prevent_other_checks(tmp_path, monkeypatch):
    monkeypatch.setenv("KUBECONFIG", os.devnull)
    unreachable_cluster = ClusterSettings(namespace="teams", image="arena:1", address="127.0.0.1")
    results = run_doctor_checks(
        ServerSettings(tmp_path, min_free_bytes=0), unreachable_cluster, None
    )
    assert {name: result.status for name, result in results if result.status != "skipped"} == {
        "cluster": "failed",
        "storage": "ok",
        "registry": "failed",
    }


def test_each_distinct_round_judge_receives_one_request(harness):
    with serve_fake_endpoint(lambda _: create_chat_response("yes")) as judge:
        for name, model in (("dev", "small"), ("test", "small"), ("final", "large")):
            harness.apply_round(name, judge={"url": judge.url, "model": model})
        assert server_checks.check_judges(harness.store.settings, None).status == "ok"
    assert sorted(request.json["model"] for request in judge.requests) == ["large", "small"]


def test_world_readable_data_directory_is_a_warning_and_a_file_is_a_failure(tmp_path):
    for mode, expected_status in ((0o700, "ok"), (0o755, "warning")):
        tmp_path.chmod(mode)
        assert (
            server_checks.check_storage(ServerSettings(tmp_path, min_free_bytes=0)).status
            == expected_status
        )
    (tmp_path / "file").touch()
    assert server_checks.check_storage(ServerSettings(tmp_path / "file")).status == "failed"


@pytest.mark.s3
def test_bucket_check_leaves_no_objects_and_fails_with_a_wrong_key(tmp_path, monkeypatch):
    with create_temporary_storage() as address:
        settings = ServerSettings(tmp_path, storage=address)
        assert server_checks.check_storage(settings).status == "ok"
        assert list(Bucket.from_address(address).walk()) == []
        with monkeypatch.context() as patch:
            patch.setenv("AWS_SECRET_ACCESS_KEY", "wrong")
            with pytest.raises(PlatformError, match="AWS_"):
                server_checks.check_storage(settings)


@pytest.mark.docker
def test_registry_that_accepts_a_push_passes():
    with open_registry("127.0.0.1") as address:
        result = server_checks.check_registry(ServerSettings(registry=f"http://{address}/arena"))
    assert result.found == f"{address}/arena accepts pushed images."


def test_database_of_another_release_is_reported_and_not_modified(tmp_path):
    settings = ServerSettings(tmp_path)
    Store(settings).engine.dispose()
    assert server_checks.check_database(settings).status == "ok"
    with closing(sqlite3.connect(tmp_path / "arena.db", isolation_level=None)) as database:
        for revision, expected_text in (
            ("0001", "an older release"),
            ("9999", "a newer Duplex Arena"),
        ):
            database.execute("UPDATE alembic_version SET version_num = ?", [revision])
            assert expected_text in server_checks.check_database(settings).found
            assert database.execute("SELECT * FROM alembic_version").fetchall() == [(revision,)]


@pytest.mark.postgres
def test_clock_skew_from_the_database_fails_the_check(tmp_path, monkeypatch):
    with create_temporary_database("postgres") as url:
        assert "is empty" in server_checks.check_database(ServerSettings(tmp_path, url)).found
        real_time = server_checks.time.time
        monkeypatch.setattr(server_checks.time, "time", lambda: real_time() + 60)
        assert "NTP" in server_checks.check_database(ServerSettings(tmp_path, url)).fix


@pytest.mark.docker
def test_a_sandbox_cannot_reach_a_listener_that_a_plain_container_can():
    assert docker_checks.check_engine(0).status == "ok"
    result = docker_checks.check_isolation()
    assert (result.status, result.found[:25]) == ("ok", "A plain container reached")
    with closing(docker.from_env()) as engine:
        images = engine.api.images(all=True, filters={"label": "duplex-arena.owner"})
    assert [image for image in images if "doctor" in image["Labels"]["duplex-arena.owner"]] == []
    assert sandbox.list_owners("doctor-") == set()


@pytest.mark.docker
def test_a_sandbox_that_is_given_a_network_fails_the_check(monkeypatch):
    create_isolated_config = sandbox.create_agent_container_config

    def create_networked_config(*arguments):
        settings = create_isolated_config(*arguments)
        settings["HostConfig"]["NetworkMode"] = "bridge"
        return settings

    monkeypatch.setattr(sandbox, "create_agent_container_config", create_networked_config)
    result = docker_checks.check_isolation()
    assert result.status == "failed"
    assert result.found == "A sandbox reached the test listener, has a network."


@pytest.mark.docker
def test_gpus_that_the_engine_cannot_assign_fail_the_check(nvml_directory, monkeypatch):
    load_nvml(nvml_directory, monkeypatch)
    result = docker_checks.check_gpus(has_engine=True)
    assert result.status == "failed"
    assert "Container Toolkit" in result.fix
