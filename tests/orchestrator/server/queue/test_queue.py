"""Tests of the job queue: leases, retries, timeouts, cancellation and wait estimates."""

import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from orchestrator.server.model.enums import JobKind
from orchestrator.server.queue import leases
from orchestrator.server.queue.leases import JobOutcome
from orchestrator.server.store.tables import Job
from orchestrator.worker.task_factory import create_task
from tests.support.server.harness import (
    AGENT_TEXT,
    WORKER_SETTINGS,
    create_score_result,
    parametrize_databases,
)


@pytest.fixture(autouse=True)
def _dev_round(harness):
    harness.open_round()


@parametrize_databases
def test_a_job_with_an_expired_lease_is_reassigned_and_stale_outcomes_are_ignored(harness):
    submission_id = harness.submit_reference("Red")
    harness.complete_jobs(excluded_kind=JobKind.SCORE)
    expired_job = harness.claim_job()
    harness.advance_clock(seconds=29)
    assert harness.renew_lease(expired_job)
    harness.advance_clock(seconds=29)
    harness.enforce_time_limits()
    assert harness.claim_job() is None
    harness.advance_clock(seconds=2)
    harness.enforce_time_limits()
    reassigned_job = harness.claim_job()
    assert reassigned_job.id == expired_job.id
    assert not harness.renew_lease(expired_job)
    for job, score in [
        (expired_job, 10),
        (reassigned_job, 20),
        (reassigned_job, 30),
        (expired_job, 40),
    ]:
        harness.finish_job(job, JobOutcome("done", result=create_score_result(score)))
    assert harness.get_submission(submission_id)["score"] == 20


def test_a_duplicate_outcome_enqueues_the_next_jobs_only_once(harness):
    harness.submit_reference("Red")
    harness.complete_jobs(excluded_kind=JobKind.SMOKE)
    smoke_job = harness.claim_job()
    harness.finish_job(smoke_job)
    harness.finish_job(smoke_job)
    waiting_jobs = harness.call_api("ops", "GET", "/jobs")["waiting"]
    assert [(job["shard"], job["total"]) for job in waiting_jobs] == [(0, 2), (1, 2)]


@parametrize_databases
def test_concurrent_claims_never_return_the_same_job(harness):
    submission_ids = [harness.submit_reference("Red") for _ in range(3)]
    barrier = threading.Barrier(6, timeout=60)

    def claim_concurrently(_):
        barrier.wait()
        return harness.claim_job()

    with ThreadPoolExecutor(6) as pool:
        assert (
            sorted(job.submission_id for job in pool.map(claim_concurrently, range(6)) if job)
            == submission_ids
        )


@parametrize_databases
def test_a_platform_error_is_retried_with_exponential_backoff(harness):
    submission_id = harness.submit_reference("Red")
    job = harness.claim_job()
    for backoff_s in (5, 10, 20):
        harness.finish_job(job, JobOutcome("error", "The message contains \0 and \ud800."))
        harness.advance_clock(seconds=backoff_s - 1)
        assert harness.claim_job() is None
        harness.advance_clock(seconds=1)
        job = harness.claim_job()
    harness.finish_job(job)
    harness.complete_jobs()
    assert harness.get_submission(submission_id)["state"] == "done"


def test_a_shard_that_makes_progress_between_failures_never_exhausts_its_retries(harness):
    harness.submit_reference("Red")
    harness.complete_jobs(excluded_kind=JobKind.SHARD)
    harness.finish_job(harness.claim_job())
    for completed_sample_count in range(1, 2 * leases.MAX_FAILURES):
        job = harness.claim_job(JobKind.SHARD)
        harness.renew_lease(job, completed_sample_count)
        harness.finish_job(job, JobOutcome("error", "The engine restarted."))
        harness.advance_clock(seconds=5)
    assert harness.claim_job(JobKind.SHARD)


def test_running_and_waiting_jobs_time_out_even_if_the_lease_is_renewed(harness):
    submission_id = harness.submit_reference("Red")
    job = harness.claim_job()
    harness.advance_clock(hours=3, seconds=1)
    assert harness.renew_lease(job)
    harness.enforce_time_limits()
    assert not harness.renew_lease(job)
    harness.advance_clock(days=15)
    harness.enforce_time_limits()
    assert (
        harness.get_submission(submission_id)["state"],
        harness.get_allowance("Red")["attempts_today"],
    ) == (
        "failed",
        20,
    )


def test_cancellation_revokes_the_lease_and_cancels_waiting_shards(harness):
    submission_id = harness.submit_reference("Red")
    harness.complete_jobs(excluded_kind=JobKind.SHARD)
    job = harness.claim_job()
    harness.post_submission_action(submission_id, "cancel", "Red")
    assert not harness.renew_lease(job)
    harness.finish_job(job)
    assert harness.claim_job() is None
    for action in ("cancel", "rescore"):
        harness.post_submission_action(submission_id, action, status=409)


@pytest.mark.parametrize("kind", [JobKind.SHARD, JobKind.SCORE])
def test_a_rejection_reason_from_a_job_with_dataset_access_is_hidden_from_the_team(harness, kind):
    submission_id = harness.submit_reference("Red")
    harness.complete_jobs(excluded_kind=kind)
    harness.finish_job(harness.claim_job(), JobOutcome("refused", AGENT_TEXT))
    team_view = harness.get_submission(submission_id, "Red")
    assert team_view["state"] == "failed"
    assert AGENT_TEXT not in str(team_view)


@parametrize_databases
def test_progress_is_visible_to_the_team_only_in_a_public_round(harness):
    submission_id = harness.submit_reference("Red")
    harness.complete_jobs(excluded_kind=JobKind.SHARD)
    harness.finish_job(harness.claim_job())
    harness.renew_lease(harness.claim_job(), 1)
    for visibility, expected_progress in [("public", (3, 4)), ("hidden", (None, None))]:
        harness.apply_round(visibility=visibility)
        team_view = harness.get_submission(submission_id, "Red")
        assert (team_view["samples_done"], team_view["samples"]) == expected_progress


@parametrize_databases
def test_a_queued_submission_reports_its_position_wait_estimate_and_reason(harness):
    submission_ids = [harness.submit_reference(team) for team in ("Red", "Red", "Blue")]
    harness.complete_jobs(excluded_kind=JobKind.SHARD)
    harness.register_worker()
    # Each shard takes 30 s to start and 200 s to play its audio. The shards are scheduled in the
    # order Red, Blue, Red, Blue, followed by the shards of Red's second submission.
    assert [harness.get_submission(submission_id)["place"] for submission_id in submission_ids] == [
        {"position": position, "wait_s": shards_ahead * 230, "reason": "Waiting for a free slot."}
        for position, shards_ahead in [(1, 0), (3, 4), (2, 1)]
    ]


def test_the_wait_estimate_uses_elapsed_time_and_does_not_leak_agent_progress(harness):
    harness.apply_round(visibility="hidden", samples_per_shard=4)
    submission_ids = [harness.submit_reference("Red") for _ in range(2)]
    harness.complete_jobs(excluded_kind=JobKind.SHARD)
    harness.register_worker()
    job = harness.claim_job()
    submission_ids.remove(job.submission_id)
    harness.advance_clock(seconds=20)
    harness.renew_lease(job, 3)
    assert harness.get_submission(submission_ids[0], "Red")["place"]["wait_s"] == 30 + 400 - 20


def test_an_unschedulable_submission_reports_the_reason_and_no_wait_estimate(harness):
    def get_wait_reason():
        queue_status = harness.get_submission(submission_id, "Red")["place"]
        assert queue_status["wait_s"] is None
        return queue_status["reason"]

    harness.apply_round(resources={"gpus": 1})
    submission_id = harness.submit_reference("Red")
    harness.complete_jobs()
    assert get_wait_reason() == "No worker is running."
    harness.register_worker(problem="Docker is not running.")
    assert "Docker is not running." in get_wait_reason()
    harness.register_worker()
    assert "asks for a GPU" in get_wait_reason()


def test_unschedulable_jobs_affect_neither_fair_ordering_nor_wait_estimates(harness):
    harness.open_round("gpu", resources={"gpus": 1})
    for _ in range(2):
        harness.submit_reference("Red", "gpu")
    submission_ids = [harness.submit_reference(team) for team in ("Red", "Blue")]
    harness.complete_jobs(excluded_kind=JobKind.SHARD)
    harness.register_worker()
    assert (
        min(
            harness.get_submission(submission_id)["place"]["wait_s"]
            for submission_id in submission_ids
        )
        == 0
    )
    assert sorted(harness.claim_job().submission_id for _ in range(2)) == submission_ids


def test_a_cluster_without_capacity_postpones_a_submission_and_never_fails_it(harness):
    submission_id = harness.submit_reference("Red")
    harness.complete_jobs(excluded_kind=JobKind.SMOKE)
    no_capacity_outcome = JobOutcome(
        "error", "No node has capacity.", postponement=leases.POSTPONEMENT_DELAY
    )
    for _ in range(2 * leases.MAX_FAILURES):
        harness.finish_job(harness.claim_job(), no_capacity_outcome)
        assert harness.claim_job() is None
        harness.advance_clock(seconds=30)
    assert harness.call_api("ops", "GET", "/jobs")["waiting"][0]["error"] == "No node has capacity."
    harness.complete_jobs()
    assert harness.get_submission(submission_id)["state"] == "done"


def test_a_full_disk_postpones_a_submission_and_never_fails_it(harness):
    submission_id = harness.submit_reference("Red")
    harness.complete_jobs(excluded_kind=JobKind.SCORE)
    with pytest.raises(OSError, match="No space left") as disk_full_error:
        Path("/dev/full").write_bytes(b"a report")
    for _ in range(2 * leases.MAX_FAILURES):
        job = harness.claim_job()
        with harness.store.begin_read() as tx:
            task = create_task(tx, tx.get_row(Job, job.id))
        harness.finish_job(job, task.classify_error(disk_full_error.value))
        harness.advance_clock(seconds=5)
    harness.complete_jobs()
    assert harness.get_submission(submission_id)["state"] == "done"


def test_a_round_without_capacity_does_not_block_other_rounds(harness):
    harness.open_round("other")
    harness.submit_reference("Red")
    other_submission_id = harness.submit_reference("Blue", "other")
    with harness.store.begin_write() as tx:
        assert leases.claim_job(tx, WORKER_SETTINGS, [JobKind.LOAD], rounds=()) is None
        assert (
            leases.claim_job(tx, WORKER_SETTINGS, [JobKind.LOAD], rounds={"other"}).submission_id
            == other_submission_id
        )
