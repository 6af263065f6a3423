"""Tests of submission admission: quotas, refunds, deadlines and allowed registries."""

import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta

import pytest

from orchestrator.images import reference as image_references
from orchestrator.server.model.enums import JobKind
from orchestrator.server.queue.leases import JobOutcome
from orchestrator.server.services import accounts
from tests.support.server.harness import IMAGE_REFERENCE, parametrize_databases


@parametrize_databases
def test_only_one_concurrent_request_gets_the_last_quota_slot(harness, monkeypatch):
    harness.open_round(quota={"total": 2})
    harness.submit_reference("Red")
    admission_barrier = threading.Barrier(6, timeout=60)

    def pin_reference_after_barrier(reference, allowed_registries):
        """Block until every request has passed the initial quota check."""
        admission_barrier.wait()
        return reference

    def post_submission(_):
        request_body = {"reference": IMAGE_REFERENCE}
        return harness.send_request(
            "Red", "POST", "/api/rounds/dev/submissions", request_body
        ).status_code

    monkeypatch.setattr(image_references, "pin_reference", pin_reference_after_barrier)
    with ThreadPoolExecutor(6) as pool:
        assert sorted(pool.map(post_submission, range(6))) == [201, *[409] * 5]


@parametrize_databases
def test_a_daily_quota_slot_is_released_after_24_hours_but_the_total_quota_is_not(harness):
    harness.open_round(quota={"per_day": 1, "total": 2})
    harness.submit_reference("Red")
    harness.advance_clock(days=1, seconds=-1)
    assert "submit again at 2030-03-02 00:00:00 UTC" in harness.get_submission_rejection("Red")
    harness.submit_reference("Blue")
    harness.advance_clock(seconds=1)
    harness.submit_reference("Red")
    harness.advance_clock(days=2)
    assert "all 2" in harness.get_submission_rejection("Red")


def test_concurrent_requests_are_limited_per_team_and_do_not_block_other_teams(
    harness, monkeypatch
):
    harness.open_round(quota={"per_day": 20})
    harness.submit_reference("Red")
    registry_barrier, release_event = threading.Barrier(17, timeout=60), threading.Event()

    def pin_reference_after_release(reference, allowed_registries):
        registry_barrier.wait()
        release_event.wait(60)
        return reference

    request = ("Red", "POST", "/api/rounds/dev/submissions", {"reference": IMAGE_REFERENCE})
    with ThreadPoolExecutor(16) as pool:
        with monkeypatch.context() as patch:
            patch.setattr(image_references, "pin_reference", pin_reference_after_release)
            blocked_futures = [pool.submit(harness.send_request, *request) for _ in range(16)]
            registry_barrier.wait()
        excess_request_status = harness.send_request(*request).status_code
        harness.submit_reference("Blue")
        release_event.set()
    assert (excess_request_status, {future.result().status_code for future in blocked_futures}) == (
        429,
        {201},
    )
    harness.submit_reference("Red")


def test_rejected_images_use_no_quota_but_count_toward_the_attempt_limit(harness):
    harness.open_round(quota={"per_day": 1, "attempts_per_day": 2})
    for _ in range(2):
        submission_id = harness.submit_reference("Red")
        harness.complete_jobs(excluded_kind=JobKind.SMOKE)
        harness.finish_job(
            harness.claim_job(), JobOutcome("refused", "The agent did not open its port.")
        )
        assert (
            harness.get_submission(submission_id, "Red")["message"]
            == "The agent did not open its port."
        )
    assert harness.get_allowance("Red")["today"] == 1
    assert "2 attempts a day" in harness.get_submission_rejection("Red")
    harness.advance_clock(days=1)
    harness.submit_reference("Red")


@pytest.mark.parametrize("kind", [JobKind.LOAD, JobKind.SMOKE, JobKind.SHARD, JobKind.SCORE])
def test_a_platform_error_refunds_the_quota_and_the_attempt(harness, kind):
    harness.open_round()
    initial_quota, submission_id = harness.get_allowance("Red"), harness.submit_reference("Red")
    harness.complete_jobs(excluded_kind=kind)
    harness.fail_all_attempts(kind, "secret-17.wav cannot be read")
    team_view = harness.get_submission(submission_id, "Red")
    assert team_view["state"] == "failed"
    assert "secret-17" not in str(team_view)
    assert harness.get_allowance("Red") == initial_quota


def test_a_refunded_submission_uses_quota_after_a_rerun_scores_it(harness):
    harness.open_round(quota={"total": 1})
    submission_id = harness.submit_reference("Red")
    harness.fail_all_attempts(JobKind.LOAD)
    harness.post_submission_action(submission_id, "rerun")
    harness.complete_jobs()
    assert "all 1" in harness.get_submission_rejection("Red")


@pytest.mark.parametrize(
    ("actor", "shard_state", "expected_remaining_quota"),
    [
        ("Red", "waiting", 3),
        ("Red", "running", 2),
        ("Red", "failed", 3),
        ("organiser", "running", 3),
        ("Red", "postponed", 3),
        ("Red", "postponed while another is running", 2),
        ("Red", "lease expired", 3),
    ],
)
def test_cancellation_uses_quota_only_if_a_team_cancels_a_healthy_run(
    harness, actor, shard_state, expected_remaining_quota
):
    harness.open_round()
    harness.register_worker()
    submission_id = harness.submit_reference("Red")
    harness.complete_jobs(excluded_kind=JobKind.SHARD)
    job = None if shard_state == "waiting" else harness.claim_job()
    if shard_state == "failed":
        harness.finish_job(job, JobOutcome("error", "The engine is down."))
    if shard_state == "postponed while another is running":
        harness.claim_job()
    if shard_state.startswith("postponed"):
        harness.finish_job(
            job, JobOutcome("error", "The disk is full.", postponement=timedelta(seconds=5))
        )
    if shard_state == "lease expired":
        harness.advance_clock(hours=5)
    assert harness.post_submission_action(submission_id, "cancel", actor)["state"] == "cancelled"
    assert harness.get_allowance("Red")["today"] == expected_remaining_quota


@pytest.mark.parametrize("deadline", ["2030-03-01 23:59:59 AoE", "2030-03-02T19:59:59+08:00"])
def test_a_deadline_is_enforced_to_the_second_in_its_time_zone(harness, deadline):
    harness.open_round(opens="2030-03-01 09:00 +08:00", deadline=deadline)
    assert "opens at 2030-03-01 01:00:00 UTC" in harness.get_submission_rejection("Red")
    harness.advance_clock(hours=1)
    harness.submit_reference("Red")
    harness.now = datetime(2030, 3, 2, 11, 59, 59, tzinfo=UTC)
    harness.submit_reference("Red")
    harness.advance_clock(seconds=1)
    assert "closed at 2030-03-02 11:59:59 UTC" in harness.get_submission_rejection("Red")


@parametrize_databases
def test_a_deadline_is_compared_with_the_receipt_time_regardless_of_processing_delay(
    harness, monkeypatch
):
    harness.open_round(deadline="2030-03-01 00:00:01 UTC")
    original_authenticate = accounts.authenticate_caller

    def authenticate_with_delay(*arguments):
        harness.advance_clock(minutes=1)
        return original_authenticate(*arguments)

    monkeypatch.setattr(accounts, "authenticate_caller", authenticate_with_delay)
    submission_id = harness.submit_reference("Red")
    harness.complete_jobs(50)
    assert harness.get_submission(submission_id)["received_at"] == "2030-03-01T00:00:00Z"
    assert harness.get_standings() == [("Red", 50)]


def test_a_team_can_submit_only_from_its_own_namespace_in_an_allowed_registry(harness):
    harness.open_round(registries=["registry.invalid/{team}"])
    for namespace, status in [("1", 201), ("2", 422), ("11", 422)]:
        request_body = {"reference": IMAGE_REFERENCE.replace("teams", namespace)}
        harness.call_api("Red", "POST", "/rounds/dev/submissions", request_body, status)
