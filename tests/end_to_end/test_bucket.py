"""Tests of servers and workers that share a database and a bucket, but no directory."""

import pytest

from orchestrator.server.store.bucket import Bucket
from tests.support.buckets import create_temporary_storage
from tests.support.datasets import write_short_dataset
from tests.support.server.api_client import (
    ApiClient,
    build_agent_image,
    create_round_spec,
    export_image_archive,
    kill_process,
)
from tests.support.server.processes import (
    create_temporary_database,
    run_server_process,
    run_worker_process,
)
from tests.support.waiting import wait_until

pytestmark = [pytest.mark.docker, pytest.mark.postgres, pytest.mark.s3]

SAMPLE_COUNT = 4


def test_a_worker_with_an_empty_disk_continues_the_shard_of_one_that_was_killed(tmp_path):
    with create_temporary_database("postgres") as database, create_temporary_storage() as storage:

        def list_recordings():
            stored_objects = Bucket.from_address(storage).walk("runs")
            return {
                key: metadata
                for key, metadata in stored_objects
                if "played" in key and "recordings" in key
            }

        def start_worker(name):
            options = ("--storage", storage, "--lease", 5)
            return run_worker_process(tmp_path / name, name, *options, database=database)

        options = ("--no-worker", "--storage", storage)
        with run_server_process(tmp_path / "api", *options, database=database) as server:
            organiser = ApiClient(server, server.token)
            organiser.create_challenge(
                create_round_spec(write_short_dataset(tmp_path / "set", SAMPLE_COUNT, length_s=3))
            )
            team = organiser.invite_team("Team")
            submission_id = team.submit_archive(export_image_archive(build_agent_image("polite")))
            with start_worker("first") as first_worker:
                wait_until(
                    lambda: any(key.endswith(".json") for key in list_recordings()), interval_s=0.2
                )
                kill_process(first_worker, whole_tree=False)
            recordings_before_kill = list_recordings()
            with start_worker("second"):
                assert team.wait_for_submission(submission_id)["statuses"] == {"ok": SAMPLE_COUNT}

            assert 0 < len(recordings_before_kill) < len(list_recordings()) == 2 * SAMPLE_COUNT
            assert recordings_before_kill.items() <= list_recordings().items()
            assert "in a session" in team.get(f"/submissions/{submission_id}/logs")[-1]["text"]
    local_paths = [
        path for name in ("api", "first", "second") for path in (tmp_path / name).glob("*/*")
    ]
    assert {path.parent.name for path in local_paths} == {"workers"}
