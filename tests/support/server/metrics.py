"""Helpers for tests of the route `GET /metrics`."""

from prometheus_client.parser import text_string_to_metric_families

from orchestrator.server.model.enums import JobKind
from orchestrator.telemetry.job_metrics import format_series_key


def scrape_metrics(harness, caller_name="ops", **options):
    """Return the value of each series that `caller_name` can read from `/metrics`."""
    response = harness.send_request(caller_name, "GET", "/metrics", **options)
    assert response.status_code == 200, response.text
    families = text_string_to_metric_families(response.text)
    return {
        format_series_key(sample.name, sample.labels): sample.value
        for family in families
        for sample in family.samples
    }


def start_shard_job(harness, round_id="dev", **spec):
    """Open a round, submit an image for the team Red, and claim and return its first shard job."""
    harness.open_round(round_id, **spec)
    harness.submit_reference("Red", round_id)
    harness.complete_jobs(excluded_kind=JobKind.SHARD)
    return harness.claim_job(JobKind.SHARD)
