"""Tests of image and machine failures, and of whether the team or the platform is at fault."""

import json
import re
import threading
from contextlib import closing, suppress

import docker
import pytest

from tests.support.datasets import write_short_dataset
from tests.support.docker_proxy import serve_docker_proxy
from tests.support.server.api_client import (
    ApiClient,
    build_agent_image,
    create_round_spec,
    create_unloaded_archive,
    is_image_in_engine,
    kill_process,
    list_container_ids,
)
from tests.support.server.processes import run_server_process, run_worker_process
from tests.support.waiting import wait_until

pytestmark = pytest.mark.docker


def test_cancel_kills_the_container_keeps_its_log_and_frees_the_slot(tmp_path):
    data_directory = tmp_path / "data"
    with run_server_process(data_directory) as server:
        organiser = ApiClient(server, server.token)
        organiser.create_challenge(
            create_round_spec(write_short_dataset(tmp_path / "long", 1, length_s=300)),
            create_round_spec(write_short_dataset(tmp_path / "short", 1), "short"),
        )
        long_submission_id = organiser.submit_reference(build_agent_image("polite"))
        wait_until(
            lambda: (
                organiser.list_jobs("running", "shard")
                and len(list_container_ids(data_directory)) == 2
            )
        )
        cancelled_containers = list_container_ids(data_directory)
        waiting_submission_id = organiser.submit_reference(build_agent_image("polite"), "short")
        wait_until(lambda: "free slot" in organiser.get_wait_reason(waiting_submission_id))

        organiser.post(f"/submissions/{long_submission_id}/cancel")
        wait_until(lambda: list_container_ids(data_directory) - cancelled_containers)
        assert not list_container_ids(data_directory) & cancelled_containers
        organiser.wait_for_submission(waiting_submission_id)
        organiser.wait_for_submission(long_submission_id, "cancelled")
        assert len(organiser.get(f"/submissions/{long_submission_id}/logs")) == 2


def test_a_full_disk_evicts_reloadable_images_and_pauses_claims_until_space_is_free(tmp_path):
    data_directory, (image_id, archive) = tmp_path / "data", create_unloaded_archive("polite")
    image_without_archive = build_agent_image("import_error", str(tmp_path))
    with run_server_process(data_directory, "--no-worker") as server:
        organiser = ApiClient(server, server.token)
        organiser.create_challenge(create_round_spec(write_short_dataset(tmp_path / "set", 1)))
        team = organiser.invite_team("Team")
        with run_worker_process(data_directory, "one"):
            organiser.wait_for_submission(
                organiser.submit_reference(image_without_archive), "rejected"
            )
            submission_id = team.submit_archive(archive)
            wait_until(lambda: team.get_submission(submission_id)["image_id"])

        with run_worker_process(data_directory, "one", "--min-free-gb", 1e6):
            wait_until(lambda: "disk has less than" in team.get_wait_reason(submission_id))
            assert not is_image_in_engine(image_id)
            assert is_image_in_engine(image_without_archive)
            assert not organiser.list_jobs("running", "smoke")
        with run_worker_process(data_directory, "one"):
            assert team.wait_for_submission(submission_id)["statuses"] == {"ok": 1}


def test_an_image_eviction_and_a_failed_shard_start_do_not_count_against_the_team(
    tmp_path, monkeypatch
):
    (image_id, archive), agent_container_names = create_unloaded_archive("polite"), []
    with closing(docker.from_env()) as engine:

        def inject_fault(request):
            create_match = re.search(rb"/containers/create\?name=(\S+)-(agent|relay)", request)
            if create_match and create_match[2] == b"agent":
                agent_container_names.append(f"{create_match[1].decode()}-agent")
                if len(agent_container_names) == 1:
                    engine.api.remove_image(image_id, noprune=True)
            # The second agent container is the smoke test's retry, and the third is the shard's
            # first attempt.
            elif create_match and len(agent_container_names) == 3:
                engine.api.kill(agent_container_names[-1])

        with serve_docker_proxy(inject_fault) as host:
            monkeypatch.setenv("DOCKER_HOST", host)
            with run_server_process(tmp_path / "data") as server:
                organiser, resources = ApiClient(server, server.token), {"gpus": 0, "restarts": 0}
                organiser.create_challenge(
                    create_round_spec(write_short_dataset(tmp_path / "set", 1), resources=resources)
                )
                team = organiser.invite_team("Team")
                assert team.wait_for_submission(team.submit_archive(archive))["statuses"] == {
                    "ok": 1
                }
    assert len(agent_container_names) >= 4


def test_each_slot_requests_its_own_gpu_from_the_engine(tmp_path, monkeypatch):
    image_id, requested_gpu_ids, barrier = build_agent_image("polite"), [], threading.Barrier(2)

    def record_gpu_request(request):
        if (ids_match := re.search(rb'"DeviceIDs": (\[.*?\])', request)) and len(
            requested_gpu_ids
        ) < 2:
            requested_gpu_ids.append(json.loads(ids_match[1]))
            # Block until both jobs get here, so that they must use different slots.
            with suppress(threading.BrokenBarrierError):
                barrier.wait(60)

    with serve_docker_proxy(record_gpu_request) as host:
        monkeypatch.setenv("DOCKER_HOST", host)
        with run_server_process(tmp_path / "data", "--gpus", "3,GPU-abc") as server:
            organiser = ApiClient(server, server.token)
            organiser.create_challenge(
                create_round_spec(
                    write_short_dataset(tmp_path / "set", 1), resources={"gpus": 1, "cpus": 0.5}
                )
            )
            submission_ids = [organiser.submit_reference(image_id) for _ in range(2)]
            wait_until(lambda: len(requested_gpu_ids) == 2)
            assert sorted(requested_gpu_ids) == [["3"], ["GPU-abc"]]
            # The test engine has no GPU, which is a platform error and not a fault of the image.
            wait_until(
                lambda: "A platform error occurred" in organiser.get_wait_reason(submission_ids[0])
            )


def test_a_new_worker_removes_orphaned_containers_from_its_gpu_before_their_lease_expires(tmp_path):
    data_directory, options = tmp_path / "data", ("--gpus", "0", "--lease", 3600)
    with run_server_process(data_directory, "--no-worker") as server:
        organiser = ApiClient(server, server.token)
        organiser.create_challenge(
            create_round_spec(write_short_dataset(tmp_path / "set", 1, length_s=300))
        )
        organiser.submit_reference(build_agent_image("polite"))
        with run_worker_process(data_directory, "old", *options) as process:
            wait_until(lambda: len(list_container_ids(data_directory)) == 2)
            kill_process(process, whole_tree=True)
        orphans = list_container_ids(data_directory)
        assert orphans
        organiser.submit_reference(build_agent_image("polite"))
        with run_worker_process(data_directory, "new", *options):
            wait_until(lambda: list_container_ids(data_directory) - orphans)
            assert not list_container_ids(data_directory) & orphans
