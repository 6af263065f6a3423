"""Tests of a challenge from creation to leaderboard, with real processes and real Docker."""

import json
from contextlib import ExitStack

import pytest

from tests.support.datasets import write_sample, write_short_dataset
from tests.support.images.registry import open_engine_registry, push_image
from tests.support.server.api_client import (
    ApiClient,
    build_agent_image,
    create_round_spec,
    export_image_archive,
    list_container_ids,
)
from tests.support.server.processes import (
    DATABASES,
    create_temporary_database,
    run_server_process,
    run_worker_process,
)

pytestmark = pytest.mark.docker


@pytest.mark.parametrize("database_kind", DATABASES)
def test_two_teams_upload_images_and_are_ranked(tmp_path, database_kind):
    data_directory, dataset = (
        tmp_path / "data",
        write_short_dataset(tmp_path / "set", 1, length_s=3),
    )
    write_sample(dataset / "en" / "stop" / "0000", (0, 2), length_s=5.2)
    with ExitStack() as stack:
        database = stack.enter_context(create_temporary_database(database_kind))
        options = ["--no-worker"] if database else ["--slots", 2]
        server = stack.enter_context(
            run_server_process(data_directory, *options, database=database)
        )
        for name in ("one", "two") if database else ():
            stack.enter_context(run_worker_process(data_directory, name, database=database))
        organiser = ApiClient(server, server.token)
        organiser.create_challenge(
            create_round_spec(dataset, ranking={"metric": "final"}, samples_per_shard=1)
        )
        deaf_team, polite_team = organiser.invite_team("Deaf"), organiser.invite_team("Polite")

        archive = export_image_archive(build_agent_image("polite"))
        upload = polite_team.start_upload(archive)
        polite_team.send_chunk(upload, archive, 0)
        with polite_team.send_half_chunk(upload, archive, 1):
            pass
        resumed_upload = polite_team.start_upload(archive)
        assert resumed_upload["id"] == upload["id"]
        assert [
            chunk_index for chunk_index, checksum in enumerate(resumed_upload["chunks"]) if checksum
        ] == [0]
        submission_ids = {
            deaf_team: deaf_team.submit_archive(export_image_archive(build_agent_image("deaf")))
        }
        submission_ids[polite_team] = polite_team.submit_archive(archive)

        for team, submission_id in submission_ids.items():
            assert team.wait_for_submission(submission_id)["statuses"] == {"ok": 2}
        assert polite_team.get_submission(submission_ids[polite_team])[
            "image_id"
        ] == build_agent_image("polite")
        leaderboard = ApiClient(server, None).get("/rounds/dev/leaderboard")
        first_row, second_row = leaderboard["standings"]
        assert [(row["rank"], row["team"]) for row in (first_row, second_row)] == [
            (1, "Polite"),
            (2, "Deaf"),
        ]
        assert first_row["metrics"]["final"] > second_row["metrics"]["final"]
        assert first_row["scenarios"]["stop"] > second_row["scenarios"]["stop"]
        shards = organiser.list_jobs("finished", "shard")
        assert len(shards) == 4
        assert any(
            shard["started_at"] < other_shard["started_at"] < shard["finished_at"]
            for shard in shards
            for other_shard in shards
        )
        if database:
            assert {shard["worker"] for shard in shards} == {"one", "two"}
        assert not list_container_ids(data_directory)


def test_a_pinned_reference_survives_retagging_and_carry_over_and_a_baseline_has_no_rank(tmp_path):
    data_directory, dataset = tmp_path / "data", write_short_dataset(tmp_path / "set", 1)
    submitted_image, replacement_image = (
        build_agent_image("polite", f"{tmp_path} {variant}") for variant in "ab"
    )
    with (
        open_engine_registry() as host,
        run_server_process(data_directory, "--no-worker") as server,
    ):
        organiser, tag = ApiClient(server, server.token), f"{host}/teams/agent:v1"
        baselines = [{"name": "Reference", "image": build_agent_image("deaf")}]
        organiser.create_challenge(
            create_round_spec(dataset, registries=[f"{host}/teams"], baselines=baselines),
            create_round_spec(dataset, "final", entries_from="dev"),
        )
        team, digest = organiser.invite_team("Team"), push_image(submitted_image, tag)
        submission_id = team.submit_reference(tag)
        assert push_image(replacement_image, tag) != digest

        with run_worker_process(data_directory, "one", "--slots", 2):
            finished_submission = team.wait_for_submission(submission_id)
            assert (finished_submission["reference"], finished_submission["image_id"]) == (
                f"{host}/teams/agent@{digest}",
                submitted_image,
            )
            organiser.post("/rounds/final/actions/carry-over")
            (carried_submission,) = team.get("/submissions?round_id=final")
            assert team.wait_for_submission(carried_submission["id"])["image_id"] == submitted_image
            (baseline,) = (
                submission for submission in organiser.get("/submissions") if not submission["team"]
            )
            organiser.wait_for_submission(baseline["id"])

        def get_ranks(round_id):
            standings = team.get(f"/rounds/{round_id}/leaderboard")["standings"]
            return {row["team"]: row["rank"] for row in standings}

        assert get_ranks("dev") == {"Reference": None, "Team": 1}
        assert get_ranks("final") == {"Team": 1}


def test_a_hidden_round_shows_a_team_nothing_that_its_image_leaks(tmp_path):
    with run_server_process(tmp_path / "data") as server:
        organiser = ApiClient(server, server.token)
        organiser.create_challenge(
            create_round_spec(
                write_short_dataset(tmp_path / "set", 1, length_s=5), visibility="hidden"
            )
        )
        team = organiser.invite_team("Team")
        submission_id = team.submit_archive(export_image_archive(build_agent_image("later_leaks")))
        assert team.wait_for_submission(submission_id)["score"] is None
        organiser.post("/rounds/dev/actions/publish")
        assert team.get_submission(submission_id)["score"] is not None

        submission_path = f"/submissions/{submission_id}"
        assert "SECRET" in json.dumps(organiser.get(f"{submission_path}/logs"))
        assert organiser.get_submission(submission_id)["statuses"] == {"bad_message": 1}
        (recording_path,) = (tmp_path / "data").glob("runs/*/scored-*/recordings/*.flac")
        filenames = ("report.html", "result.json", "samples.jsonl", "logs/agent-2.log")
        for name in (
            "logs",
            *(
                f"files/{filename}"
                for filename in (*filenames, f"recordings/{recording_path.name}")
            ),
        ):
            assert organiser.request("GET", f"{submission_path}/{name}").status_code == 200
            assert team.request("GET", f"{submission_path}/{name}").status_code == 403
        for path in (submission_path, "/submissions", "/rounds/dev", "/rounds/dev/leaderboard"):
            response_text = json.dumps(team.get(path))
            assert "SECRET" not in response_text
            assert "bad_message" not in response_text
