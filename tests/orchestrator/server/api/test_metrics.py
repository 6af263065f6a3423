"""Tests of the values that `/metrics` reports, and of which callers can read them."""

import math
import queue

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from duplex_sim.errors import Fault, PlatformError
from duplex_sim.recording import SessionLog, TimingStats
from orchestrator.server.model.enums import JobKind
from orchestrator.server.queue import leases
from orchestrator.server.queue.leases import JobOutcome
from orchestrator.server.store.files import LocalFileStorage
from orchestrator.telemetry import job_metrics
from orchestrator.telemetry.job_metrics import observe_session, report_job_metrics
from scoring.judge import Judge, JudgeSettings
from tests.support.endpoints import (
    FakeClock,
    FakeResponse,
    create_chat_response,
    create_sequence_handler,
    serve_fake_endpoint,
)
from tests.support.server.harness import parametrize_databases
from tests.support.server.metrics import scrape_metrics, start_shard_job
from tests.support.waiting import wait_until

PLAYED_SERIES = "arena_sessions_total,outcome=played"
CRASHED_SERIES = "arena_faults_total,cause=crashed,owner=agent"
ON_TIME_LOG = SessionLog(health=TimingStats.from_lateness([0.001]))


@pytest.fixture(autouse=True)
def _unchanged_logging(monkeypatch):
    monkeypatch.setattr(job_metrics, "start_logging", lambda fields: None)


def compute_session_totals(*session_logs):
    """Return the metric totals that a job reports after it has observed `session_logs`."""
    reports = []
    with report_job_metrics(reports.append, {}):
        for log in session_logs:
            observe_session(log)
    return reports[-1]


@parametrize_databases
def test_queue_and_slot_gauges_match_job_states(harness):
    harness.register_worker(slots=3)
    start_shard_job(harness)
    harness.advance_clock(seconds=90)
    harness.submit_reference("Blue")
    expected = {
        "arena_queue_depth,kind=shard": 1,
        "arena_queue_depth,kind=load": 1,
        "arena_queue_depth,kind=score": 0,
        "arena_queue_age_seconds,kind=shard": 90,
        "arena_queue_age_seconds,kind=load": 0,
        "arena_runs,state=running": 1,
        "arena_runs,state=checking": 1,
        "arena_workers,state=ready": 1,
        "arena_gpu_slots": 3,
        "arena_gpu_slots_in_use": 1,
        # Each of the two shards takes 200 s plus 30 s to start, and one has run for 90 s.
        "arena_backlog_seconds": 370,
    }
    values = scrape_metrics(harness)
    assert {series: values[series] for series in expected} == expected
    assert values["arena_storage_used_bytes,kind=database"] > 0
    assert scrape_metrics(harness, None)["arena_queue_depth,kind=shard"] == 1


def test_slots_of_blocked_worker_are_not_counted(harness):
    harness.register_worker(slots=3, problem="No engine.")
    values = scrape_metrics(harness)
    assert (values["arena_workers,state=blocked"], values["arena_gpu_slots"]) == (1, 0)


def test_storage_gauges_report_used_bytes_and_outage(harness, monkeypatch):
    harness.store.files.write("runs/1/a.flac", b"x" * 1234)
    wait_until(
        lambda: scrape_metrics(harness).get("arena_storage_used_bytes,kind=runs") == 1234, 20
    )
    wait_until(lambda: scrape_metrics(harness).get("arena_storage_up") == 1, 20)

    def raise_storage_error(*_):
        raise PlatformError("The storage is unavailable.")

    monkeypatch.setattr(LocalFileStorage, "get_size", raise_storage_error)
    wait_until(lambda: scrape_metrics(harness)["arena_storage_up"] == 0, 20)


@settings(max_examples=15, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(attempts=st.lists(st.lists(st.integers(0, 50), min_size=1, max_size=5), max_size=3))
def test_each_attempt_counts_once_despite_repeated_or_reordered_reports(harness, attempts):
    if not harness.call_api("ops", "GET", "/jobs")["waiting"]:
        start_shard_job(harness)
    before = scrape_metrics(harness)[PLAYED_SERIES]
    for played_counts in attempts:
        job = harness.claim_job(JobKind.SHARD)
        for played_count in played_counts:
            harness.renew_lease(job, observed={PLAYED_SERIES: played_count})
        with harness.store.begin_write() as tx:
            leases.release_jobs(tx, job.worker, None)
        harness.renew_lease(job, observed={PLAYED_SERIES: 1000})
    assert scrape_metrics(harness)[PLAYED_SERIES] - before == sum(map(max, attempts))


@parametrize_databases
def test_job_cannot_add_series_or_corrupt_a_counter(harness):
    job = start_shard_job(harness)
    harness.renew_lease(job, observed={PLAYED_SERIES: 2})
    before = set(scrape_metrics(harness))
    for invalid_value in (math.nan, math.inf, -5):
        harness.renew_lease(
            job,
            observed={
                PLAYED_SERIES: invalid_value,
                "arena_sessions_total,outcome=Red": 1,
                "score": 73.2,
            },
        )
    after = scrape_metrics(harness)
    assert after[PLAYED_SERIES] == 2
    assert {series for series in after.keys() - before if "storage" not in series} == set()


def test_platform_errors_are_counted_by_cause(harness):
    harness.finish_job(start_shard_job(harness), JobOutcome("error", "The disk failed."))
    harness.claim_job(JobKind.SHARD)
    harness.advance_clock(minutes=1)
    harness.enforce_time_limits()
    faults = {
        name: value for name, value in scrape_metrics(harness).items() if "faults" in name and value
    }
    assert faults == {
        "arena_faults_total,cause=error,owner=platform": 1,
        "arena_faults_total,cause=lost_worker,owner=platform": 1,
    }


@pytest.mark.parametrize(
    ("visibility", "expected_differences"), [("public", {CRASHED_SERIES}), ("hidden", set())]
)
def test_agent_crash_is_counted_only_in_public_round(harness, visibility, expected_differences):
    first_job = start_shard_job(harness, visibility=visibility)
    increments = []
    for job, log in (
        (first_job, ON_TIME_LOG),
        (harness.claim_job(JobKind.SHARD), SessionLog(fault=Fault.CRASHED)),
    ):
        before = scrape_metrics(harness)
        harness.renew_lease(job, observed=compute_session_totals(log))
        after = scrape_metrics(harness)
        increments.append(
            {
                series: round(after[series] - before[series], 9)
                for series in job_metrics.collect_totals()
            }
        )
    assert increments[0][PLAYED_SERIES] == 1
    assert {
        series for series in increments[0] if increments[0][series] != increments[1][series]
    } == expected_differences


@pytest.mark.parametrize("caller_name", [None, "Red", "rater"])
def test_public_metrics_do_not_change_while_hidden_round_runs(harness, caller_name):
    before = scrape_metrics(harness, caller_name)
    job = start_shard_job(harness, visibility="hidden")
    harness.renew_lease(job, observed=compute_session_totals(ON_TIME_LOG))
    harness.advance_clock(seconds=5)
    assert scrape_metrics(harness, caller_name) == before
    assert before["arena_metrics_withheld"] == 1


def test_no_label_names_a_team_or_a_round_and_no_value_is_a_score(harness):
    harness.open_round("secret-round", visibility="hidden")
    harness.create_scored_submission("Red", 73.2, "secret-round")
    text = harness.send_request("organiser", "GET", "/metrics").text
    assert 'arena_runs{state="done"} 1' in text
    assert [secret for secret in ("Red", "secret-round", " 73.2") if secret in text] == []


def test_metrics_token_authorizes_only_the_metrics_route(harness, monkeypatch):
    monkeypatch.setenv("ARENA_METRICS_TOKEN", "sesame\n")
    valid_headers, invalid_headers = (
        {"Authorization": f"Bearer {token}"} for token in ("sesame", "other")
    )
    assert scrape_metrics(harness, None, headers=valid_headers)["arena_metrics_withheld"] == 0
    assert harness.send_request(None, "GET", "/metrics", headers=invalid_headers).status_code == 401
    assert harness.send_request(None, "GET", "/api/jobs", headers=valid_headers).status_code == 401


def test_replayed_session_is_not_counted_as_agent_fault():
    late_log = SessionLog(fault=Fault.STALLED, health=TimingStats.from_lateness([0.07]))
    totals = compute_session_totals(late_log, ON_TIME_LOG)
    assert (totals["arena_sessions_total,outcome=replayed"], totals[PLAYED_SERIES]) == (1, 1)
    assert totals["arena_frame_lateness_seconds_bucket,le=0.05"] == 1
    assert totals["arena_frame_lateness_seconds_bucket,le=0.1"] == 2
    assert not [series for series in totals if "faults" in series]


def test_job_reports_metrics_periodically_and_on_failure(monkeypatch):
    monkeypatch.setattr(job_metrics, "REPORT_INTERVAL_S", 0.01)
    reports = queue.Queue()

    def run_failing_job():
        with report_job_metrics(reports.put, {}, gpus=1):
            assert reports.get(timeout=20).keys() == {"arena_gpu_seconds_total"}
            observe_session(ON_TIME_LOG)
            raise PlatformError("The Docker engine is unavailable.")

    with pytest.raises(PlatformError):
        run_failing_job()
    assert reports.queue[-1][PLAYED_SERIES] == 1


def test_every_judge_request_is_counted_and_only_successes_are_timed(tmp_path):
    clock, reports = FakeClock(), []
    get_next_response = create_sequence_handler(
        FakeResponse(429), FakeResponse(500), create_chat_response("yes")
    )

    def respond_after_delay(request):
        clock.sleep(3)
        return get_next_response(request)

    with serve_fake_endpoint(respond_after_delay) as server, report_job_metrics(reports.append, {}):
        Judge(
            JudgeSettings(url=server.url, model="m"), tmp_path, clock.create_retry_policy()
        ).check()
    assert {name: value for name, value in reports[-1].items() if "requests" in name} == {
        f"arena_judge_requests_total,outcome={outcome},service=judge": 1
        for outcome in ("rate_limited", "failed", "ok")
    }
    assert reports[-1]["arena_judge_latency_seconds_sum,service=judge"] == pytest.approx(3)
