"""Tests of pruning superseded runs and the image archives of submissions."""

from datetime import timedelta

import pytest

from orchestrator.server.model.enums import JobKind
from orchestrator.server.model.errors import ConflictError
from orchestrator.server.model.settings import ServerSettings
from orchestrator.server.services.retention import RetentionPolicy, prune_storage
from orchestrator.server.store import Store
from orchestrator.server.store.files import parse_job_directory
from tests.support.datasets import run_arena
from tests.support.server.harness import ServerHarness, parametrize_backends
from tests.support.server.processes import DATABASES
from tests.support.server.stored_files import (
    RECORDING,
    RELEASED_RESULT,
    RELEASED_RUN,
    add_submission,
    create_released_server,
    create_settings,
    flip_byte,
    open_round,
    open_store,
    run_jobs,
)

QUOTA = {"per_day": 100}


def run_prune(harness, *round_ids, best_count=1, delete=True):
    return prune_storage(
        harness.store, RetentionPolicy(round_ids, best_count, timedelta(days=2)), delete
    )


def list_job_directory_prefixes(harness):
    """Return the sorted paths of the stored job directories, without their job ID suffixes."""
    directories = {parse_job_directory(key) for key, _ in harness.store.files.walk_job_files()}
    return sorted(directory.partition("-")[0] for directory in directories)


@parametrize_backends
def test_pruning_deletes_only_runs_superseded_over_two_days_ago_and_keeps_reports(harness):
    open_round(harness)
    (rescored_id, *_), (rerun_id, *_) = (
        add_submission(harness, "Red", 70),
        add_submission(harness, "Blue", 60),
    )
    harness.post_submission_action(rescored_id, "rescore")
    run_jobs(harness, 71)
    harness.post_submission_action(rerun_id, "rerun")
    run_jobs(harness, excluded_kind=JobKind.SCORE)
    harness.store.files.write(f"{harness.claim_job(JobKind.SCORE).folder}/run.json", b"{}")
    harness.store.files.write(
        "runs/1/played-99/run.json", b"The output of a job that is not in the database."
    )
    initial_prefixes = list_job_directory_prefixes(harness)
    assert not run_prune(harness).directories
    harness.advance_clock(days=3)
    assert len(run_prune(harness, delete=False).directories) == 2
    assert list_job_directory_prefixes(harness) == initial_prefixes

    run_prune(harness)
    assert list_job_directory_prefixes(harness) == [
        "rounds/dev/checked",
        *("runs/1/played", "runs/1/scored"),
        *("runs/2/played", "runs/2/played", "runs/2/scored", "runs/2/scored"),
    ]
    assert harness.store.files.get_size("runs/1/played-99/run.json")
    assert not run_prune(harness).directories
    harness.post_submission_action(rescored_id, "rescore")
    assert harness.send_request(
        "Blue", "GET", f"/api/submissions/{rerun_id}/files/report.html"
    ).is_success


@parametrize_backends
def test_a_run_is_retained_while_the_result_that_supersedes_it_is_corrupt(harness):
    open_round(harness)
    key = f"{add_submission(harness, 'Red', 70)[2]}/{RECORDING}"
    harness.advance_clock(days=3)
    harness.store.files.write(key, flip_byte(content := harness.store.files.read(key)))
    assert list(run_prune(harness).retained.values()) == [f"{key} does not match its checksum."]
    assert "runs/1/played" in list_job_directory_prefixes(harness)
    harness.store.files.write(key, content)
    assert not run_prune(harness).retained
    assert "runs/1/played" not in list_job_directory_prefixes(harness)


@pytest.mark.parametrize("database", DATABASES)
def test_a_run_stored_by_the_released_version_is_pruned_only_if_its_result_is_complete(
    tmp_path, database
):
    with create_settings(tmp_path / "data", database) as settings:
        create_released_server(settings)
        with open_store(settings) as store:
            harness = ServerHarness(store)
            harness.advance_clock(days=3)
            assert run_prune(harness, delete=False).directories == {RELEASED_RUN}
            store.files.delete(f"{RELEASED_RESULT}/{RECORDING}")
            assert list(run_prune(harness).retained) == [RELEASED_RUN]
            assert store.files.get_size(f"{RELEASED_RUN}/{RECORDING}")


@parametrize_backends
def test_the_archives_of_a_teams_best_chosen_and_latest_submissions_are_retained(harness):
    harness.open_round(quota=QUOTA)
    submission_ids, uploads, contents = {}, {}, {}
    for score in (10, 90, 20, 80, 70, 5):
        submission_ids[score], uploads[score], contents[score] = (
            harness.create_scored_archive_submission("Red", score)
        )
    harness.post_submission_action(submission_ids[20], "choose", "Red")
    assert not run_prune(harness, "dev").archives
    harness.advance_clock(days=3)
    assert not run_prune(harness).archives

    assert run_prune(harness, "dev", best_count=2).archive_bytes == 2 * len(contents[10])
    retained_upload_ids = {
        name.partition("/")[0] for name in harness.store.files.list_sizes("uploads")
    }
    assert [score for score in uploads if uploads[score]["id"] in retained_upload_ids] == [
        90,
        20,
        80,
        5,
    ]
    assert harness.get_submission(submission_ids[70])["score"] == 70
    for action in ("choose", "rerun"):
        assert (
            "no longer kept"
            in harness.post_submission_action(submission_ids[70], action, status=409)["detail"]
        )


def test_retention_respects_lower_is_better_and_keeps_carried_over_archives(harness):
    harness.open_round(quota=QUOTA, ranking={"lower_is_better": True})
    harness.open_round("final", entries_from="dev")
    upload_ids = [harness.create_scored_archive_submission("Red", 50)[1]["id"]]
    harness.post_round_action("carry-over", "final")
    harness.complete_jobs()
    upload_ids += [
        harness.create_scored_archive_submission("Red", score)[1]["id"]
        for score in (10, 20, 90, 60)
    ]
    harness.advance_clock(days=3)
    assert list(run_prune(harness, "dev", best_count=2).archives) == [upload_ids[3]]


def test_the_archive_of_a_submission_on_a_frozen_leaderboard_is_retained(harness):
    harness.open_round(quota=QUOTA)
    harness.create_scored_archive_submission("Red", 10)
    harness.post_round_action("freeze")
    upload_ids = [
        harness.create_scored_archive_submission("Red", score)[1]["id"] for score in (70, 80)
    ]
    harness.advance_clock(days=3)
    assert list(run_prune(harness, "dev").archives) == upload_ids[:1]


def test_pruning_archives_of_a_hidden_round_is_rejected_because_it_would_leak_scores(harness):
    harness.open_round(visibility="hidden")
    with pytest.raises(ConflictError, match="Publish the round first"):
        run_prune(harness, "dev")


def test_the_prune_command_is_a_dry_run_without_the_delete_flag(tmp_path):
    harness = ServerHarness(Store(ServerSettings(tmp_path, min_free_bytes=0)))
    harness.advance_clock(days=-3650)
    harness.open_round()
    for score in (10, 20):
        harness.create_scored_archive_submission("Red", score)
    command = ("admin", "prune", "--data", tmp_path, "--archives", "dev", "--keep", 1)
    assert (
        "With --delete, this would delete: 0 replaced directories, and 1 archives"
        in run_arena(*command).stdout
    )
    assert len(harness.store.archives.list_upload_ids()) == 2
    run_arena(*command, "--delete")
    assert len(harness.store.archives.list_upload_ids()) == 1
