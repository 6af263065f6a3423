"""Tests in which a real Prometheus scrapes two replicas while an image is evaluated."""

import json
import math
import os
import re
import subprocess
from contextlib import ExitStack, contextmanager
from pathlib import Path
from types import SimpleNamespace

import httpx
import pytest
from ruamel.yaml import YAML

from orchestrator.telemetry.gpu_metrics import read_dcgm
from tests.support.datasets import write_short_dataset
from tests.support.endpoints import (
    create_chat_response,
    create_transcription_response,
    serve_fake_endpoint,
)
from tests.support.monitoring_files import ALERT_RULES, DASHBOARD_PANELS, MONITORING_DIRECTORY
from tests.support.nvidia.fakes import serve_fake_dcgm_exporter
from tests.support.paths import ROOT
from tests.support.server.api_client import ApiClient, build_agent_image, create_round_spec
from tests.support.server.processes import run_server_process
from tests.support.waiting import wait_until

pytestmark = pytest.mark.programs

SAMPLE_COUNT = 2


def get_program_path(name):
    return Path(os.environ["ARENA_TEST_PROGRAMS"], "bin", name)


def run_promtool(*arguments, stdin=None):
    process = subprocess.run(
        [get_program_path("promtool"), *arguments], input=stdin, capture_output=True, text=True
    )
    assert process.returncode == 0, process.stdout + process.stderr


@contextmanager
def run_prometheus(directory, replicas, exporter):
    """Run a Prometheus that scrapes `replicas` and the DCGM `exporter`, and yield its URL."""
    arena_job = {
        "authorization": {"credentials": "sesame"},
        "static_configs": [{"targets": replicas}],
    }
    # As with the Prometheus Operator, the `pod` label names the exporter's pod instead of the pod
    # that uses the GPU.
    dcgm_job = {"static_configs": [{"targets": [exporter], "labels": {"pod": "exporter"}}]}
    config = {
        "global": {"scrape_interval": "1s"},
        "scrape_configs": [{"job_name": "arena"} | arena_job, {"job_name": "dcgm"} | dcgm_job],
    }
    (directory / "prometheus.yaml").write_text(json.dumps(config))
    log_path = directory / "prometheus.log"
    options = ["--config.file=prometheus.yaml", "--storage.tsdb.path=tsdb"]
    command = [get_program_path("prometheus"), *options, "--web.listen-address=127.0.0.1:0"]
    with (
        log_path.open("w") as output,
        subprocess.Popen(command, cwd=directory, stderr=output) as process,
    ):
        try:
            wait_until(
                lambda: "ready to receive" in log_path.read_text() or process.poll() is not None
            )
            yield "http://" + re.search(r'"Listening on" address=(\S+)', log_path.read_text())[1]
        finally:
            process.kill()


def answer_model_request(request):
    """Answer a request to the fake ASR and judge endpoint."""
    if request.path.endswith("/transcriptions"):
        return create_transcription_response([("hello", 0, 0.5)])
    return create_chat_response("yes")


@pytest.fixture(scope="module")
def scraped_run(tmp_path_factory, nvml_directory):
    """Evaluate one submission while Prometheus scrapes the server, and yield handles to both."""
    directory = tmp_path_factory.mktemp("scraped")
    with ExitStack() as stack:
        patch = stack.enter_context(pytest.MonkeyPatch.context())
        patch.setenv("LD_LIBRARY_PATH", str(nvml_directory), prepend=":")
        patch.setenv("ARENA_METRICS_TOKEN", "sesame")
        endpoint = stack.enter_context(serve_fake_endpoint(answer_model_request))
        server = stack.enter_context(run_server_process(directory / "data", "--gpus", "0"))
        replica = stack.enter_context(run_server_process(directory / "data", "--no-worker"))
        targets = [instance.url.removeprefix("http://") for instance in (server, replica)]
        url = stack.enter_context(
            run_prometheus(directory, targets, stack.enter_context(serve_fake_dcgm_exporter()))
        )

        def query_values(expression):
            response = httpx.get(
                f"{url}/api/v1/query", params={"query": expression}, trust_env=False
            )
            assert response.is_success, response.text
            return [float(series["value"][1]) for series in response.json()["data"]["result"]]

        image, model = build_agent_image("polite"), {"url": endpoint.url, "model": "m"}
        # rate() needs a scrape from before the counter increases.
        wait_until(lambda: query_values("count(arena_build_info)") == [2], interval_s=0.25)
        organiser = ApiClient(server, server.token)
        dataset = write_short_dataset(directory / "set", SAMPLE_COUNT)
        organiser.create_challenge(
            create_round_spec(dataset, judge=model, transcriber=model, sessions_per_container=2)
        )
        submission_id = organiser.submit_reference(image)
        organiser.wait_for_submission(submission_id)
        wait_until(lambda: query_values('arena_runs{state="done"}') == [1, 1], interval_s=0.25)
        yield SimpleNamespace(
            query_values=query_values,
            url=url,
            server=server,
            submission_id=submission_id,
            endpoint=endpoint,
        )


def test_the_rules_pass_promtool_and_each_has_a_runbook_and_a_test_that_fires():
    run_promtool("check", "rules", "--lint-fatal", MONITORING_DIRECTORY / "alerts.yaml")
    run_promtool("test", "rules", MONITORING_DIRECTORY / "alerts.test.yaml")
    cases = YAML(typ="safe").load(MONITORING_DIRECTORY / "alerts.test.yaml")["tests"]
    fired_alerts = {
        alert_test["alertname"]
        for case in cases
        for alert_test in case["alert_rule_test"]
        if "exp_alerts" in alert_test
    }
    assert fired_alerts == {rule["alert"] for rule in ALERT_RULES if rule["annotations"]["runbook"]}
    guide = (ROOT / "docs/how-to/ops/monitor-the-server.md").read_text()
    assert [name for name in fired_alerts if name not in guide] == []


@pytest.mark.docker
def test_every_dashboard_query_returns_a_number(scraped_run):
    queries = [target["expr"] for panel in DASHBOARD_PANELS for target in panel.get("targets", ())]
    expanded_queries = [
        re.sub(r"\$__\w+", "10m", expression).replace("$job", "arena") for expression in queries
    ]
    assert len(expanded_queries) > 20
    assert [
        expression
        for expression in expanded_queries
        if not any(map(math.isfinite, scraped_run.query_values(expression)))
    ] == []


@pytest.mark.docker
def test_every_series_that_an_alert_reads_exists(scraped_run):
    selectors = {
        selector
        for rule in ALERT_RULES
        for selector in re.findall(r"arena_\w+(?:\{.*?\})?", rule["expr"])
    }
    assert len(selectors) > 15
    assert [selector for selector in selectors if not scraped_run.query_values(selector)] == []


@pytest.mark.docker
def test_the_metrics_pass_promtool_lint_and_are_all_documented(scraped_run):
    with scraped_run.server.create_client("sesame") as client:
        text = client.get("/metrics").text
    run_promtool("check", "metrics", stdin=text)
    guide = (ROOT / "docs/how-to/ops/monitor-the-server.md").read_text()
    assert [name for name in re.findall(r"# TYPE (\w+)", text) if name not in guide] == []


@pytest.mark.docker
def test_both_replicas_report_the_metrics_of_job_processes(scraped_run):
    assert scraped_run.query_values('arena_sessions_total{outcome="played"}') == [
        SAMPLE_COUNT,
        SAMPLE_COUNT,
    ]
    request_count = len(scraped_run.endpoint.requests)
    assert scraped_run.query_values("sum by (instance) (arena_judge_requests_total)") == [
        request_count,
        request_count,
    ]
    assert scraped_run.query_values("arena_gpu_utilization_ratio") == [0.87, 0.87]
    assert scraped_run.query_values("max(max_over_time(arena_gpu_slots_in_use[10m]))") == [1]
    # The smoke test alone plays 3 s of audio.
    assert scraped_run.query_values("min(arena_gpu_seconds_total)")[0] > 3


@pytest.mark.docker
def test_log_records_of_the_server_and_of_job_processes_carry_the_run_id(scraped_run):
    lines = [
        line
        for line in scraped_run.server.log_path.read_text().splitlines()
        if line.startswith("{")
    ]
    records = [
        record
        for record in map(json.loads, lines)
        if record.get("run") == scraped_run.submission_id
    ]
    states = [record["state"] for record in records if "state" in record and "job" not in record]
    assert list(dict.fromkeys(states)) == ["checking", "queued", "running", "scoring", "done"]
    job_process_kinds = {
        record["kind"] for record in records if record["logger"].endswith("job_metrics")
    }
    assert job_process_kinds == {"load", "smoke", "shard", "score"}


@pytest.mark.docker
def test_dcgm_metrics_are_read_through_prometheus_with_either_hostname_label(scraped_run):
    wait_until(lambda: scraped_run.query_values("DCGM_FI_DEV_GPU_TEMP"))
    busy_gpu, unknown_gpu = read_dcgm(scraped_run.url + "/")
    assert (busy_gpu.host, busy_gpu.pod, busy_gpu.utilisation) == ("n1", "agent-7-x", 0.87)
    assert (busy_gpu.memory_used_bytes, busy_gpu.memory_total_bytes) == (12 * 2**30, 48 * 2**30)
    assert (unknown_gpu.host, unknown_gpu.utilisation, unknown_gpu.memory_total_bytes) == (
        "n2",
        None,
        None,
    )
