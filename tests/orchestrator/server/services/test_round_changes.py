"""Tests of how round updates and outages affect submissions, and of database file permissions."""

import shutil

from orchestrator.paths import DEMO_SET
from orchestrator.server.model.enums import JobKind
from orchestrator.server.model.settings import ServerSettings
from orchestrator.server.model.specs import RoundSpec
from orchestrator.server.queue.leases import JobOutcome
from orchestrator.server.store import Store
from orchestrator.server.store.dataset_fingerprint import compute_dataset_fingerprint
from tests.support.server.harness import DATASET_CHECK_RESULT, create_check_result


def test_an_invalid_judge_url_refunds_no_quota_and_correcting_it_restores_the_leaderboard(harness):
    quota = {"total": 1}
    harness.open_round(quota=quota)
    harness.create_scored_submission("Red", 60)
    harness.apply_round(quota=quota, judge={"url": "http://typo.invalid/v1", "model": "m"})
    harness.fail_all_attempts(JobKind.SCORE)
    assert "all 1" in harness.get_submission_rejection("Red")
    harness.post_round_action("freeze", status=409)
    harness.apply_round(quota=quota, judge={"url": "http://judge.invalid/v1", "model": "m"})
    harness.complete_jobs(55)
    assert harness.get_standings() == [("Red", 55)]


def test_reapplying_a_round_revalidates_its_dataset_only_if_the_dataset_changed(harness, tmp_path):
    dataset_path = str(shutil.copytree(DEMO_SET, tmp_path / "set"))
    harness.apply_round(dataset=dataset_path)
    validation_result = DATASET_CHECK_RESULT | {
        "outline": compute_dataset_fingerprint(RoundSpec(id="dev", dataset=dataset_path))
    }
    harness.finish_job(
        harness.claim_job(JobKind.CHECK),
        JobOutcome("done", result=create_check_result(**validation_result)),
    )
    assert harness.apply_round(dataset=dataset_path)["rounds"][0]["dataset_state"] == "ready"
    shutil.copy(DEMO_SET / "stop-2.flac", tmp_path / "set/stop-1.flac")
    assert harness.apply_round(dataset=dataset_path)["rounds"][0]["dataset_state"] == "checking"


def test_changing_a_published_round_to_hidden_hides_its_scores(harness):
    harness.open_round()
    harness.create_scored_submission("Red", 60)
    harness.post_round_action("publish")
    harness.apply_round(visibility="hidden")
    assert harness.get_standings() == []


def test_cancellation_uses_no_quota_while_no_worker_is_running(harness):
    harness.open_round()
    submission_id = harness.submit_reference("Red")
    for kind in (JobKind.LOAD, JobKind.SMOKE, JobKind.SHARD):
        harness.finish_job(harness.claim_job(kind))
    assert not harness.post_submission_action(submission_id, "cancel", "Red")["uses_quota"]


def test_the_database_files_are_private_even_in_a_world_readable_directory(tmp_path):
    tmp_path.chmod(0o755)
    store = Store(ServerSettings(tmp_path))
    assert {path.stat().st_mode & 0o077 for path in store.data_directory.glob("arena.db*")} == {0}
