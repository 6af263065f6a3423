"""Tests of SIGKILL to a server that uses SQLite, and of a suspended worker.

The fault injection test in `tests.support.drill` does not cover these failures.
"""

import signal

import pytest

from tests.support.datasets import write_short_dataset
from tests.support.server.api_client import (
    ApiClient,
    build_agent_image,
    create_round_spec,
    export_image_archive,
    kill_process,
    list_container_ids,
)
from tests.support.server.processes import run_server_process
from tests.support.waiting import wait_until

pytestmark = pytest.mark.docker

SAMPLE_COUNT = 3


def get_recording_inodes(data_directory):
    """Return the inode of each recording log by file name. Rewriting a log changes its inode."""
    return {
        path.name: path.stat().st_ino
        for path in data_directory.glob("runs/1/played-*/recordings/*.json")
    }


def test_a_server_killed_in_each_stage_loses_nothing(tmp_path):
    data_directory, archive = tmp_path / "data", export_image_archive(build_agent_image("polite"))
    with run_server_process(data_directory) as server:
        organiser = ApiClient(server, server.token)
        organiser.create_challenge(
            create_round_spec(write_short_dataset(tmp_path / "set", SAMPLE_COUNT))
        )
        team = organiser.invite_team("Team")
        upload = team.start_upload(archive)
        team.send_chunk(upload, archive, 0)
        with team.send_half_chunk(upload, archive, 1):
            kill_process(server.process, whole_tree=False)

    with run_server_process(data_directory) as team.server:
        assert [bool(checksum) for checksum in team.start_upload(archive)["chunks"][:2]] == [
            True,
            False,
        ]
        submission_id = team.submit_archive(archive)
        wait_until(lambda: get_recording_inodes(data_directory))
        assert list_container_ids(data_directory)
        kill_process(team.server.process, whole_tree=False)
    assert not list_container_ids(data_directory)
    inodes_before_restart = get_recording_inodes(data_directory)
    assert len(inodes_before_restart) < SAMPLE_COUNT

    with run_server_process(data_directory) as server:
        wait_until(lambda: any(data_directory.glob("runs/1/scored-*/run.json")), interval_s=0.002)
        kill_process(server.process, whole_tree=False)
    with run_server_process(data_directory) as team.server:
        assert team.wait_for_submission(submission_id)["statuses"] == {"ok": SAMPLE_COUNT}
        assert inodes_before_restart.items() <= get_recording_inodes(data_directory).items()
        round_ = team.get("/rounds/dev")
        assert round_["allowance"]["today"] == round_["quota"]["per_day"] - 1
        organiser.server = team.server
        assert [job["failures"] for job in organiser.list_jobs("finished", "score")] == [1]


def test_the_job_of_a_suspended_worker_stops_when_its_lease_expires(tmp_path):
    data_directory = tmp_path / "data"
    with run_server_process(data_directory, "--lease", 3) as server:
        organiser = ApiClient(server, server.token)
        organiser.create_challenge(
            create_round_spec(write_short_dataset(tmp_path / "set", 1, length_s=300))
        )
        submission_id = organiser.submit_reference(build_agent_image("polite"))
        wait_until(
            lambda: (
                organiser.list_jobs("running", "shard")
                and len(list_container_ids(data_directory)) == 2
            )
        )
        server.process.send_signal(signal.SIGSTOP)
        try:
            wait_until(lambda: not list_container_ids(data_directory), interval_s=0.25)
        finally:
            server.process.send_signal(signal.SIGCONT)
        wait_until(lambda: list_container_ids(data_directory), interval_s=0.25)
        assert organiser.get_submission(submission_id)["state"] == "running"
        assert not get_recording_inodes(data_directory)
    # A graceful shutdown of the server leaves no containers either.
    assert not list_container_ids(data_directory)
