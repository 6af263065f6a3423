"""Prometheus metrics of one job process. It reports totals, which `store.counters` accumulates."""

import logging
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Literal, get_args

from prometheus_client import Counter, Histogram
from prometheus_client.metrics_core import Metric

from duplex_sim.errors import Fault
from duplex_sim.recording import MAX_LATENESS_S, MAX_P95_LATENESS_S, SessionLog
from orchestrator.telemetry.logging_config import LogFields, start_logging
from scoring.common.request_metrics import METRICS_REGISTRY

log = logging.getLogger(__name__)

type MetricTotals = dict[str, float]
"""The value of each series, by the key that `format_series_key` returns."""

type RetryCause = Literal[
    "error", "lost_worker", "time_limit", "evicted", "lost_node", "failed_pull", "unschedulable"
]
"""The reason for retrying a job. A retry does not count against the team."""

REPORT_INTERVAL_S = 10.0
"""The interval between reports.

Each report is a database write, and Prometheus usually scrapes every 30 s.
"""

MIN_REPORTED_LATENESS_S = 0.005
"""The lower bound of the lateness values in the histogram.

A session that never streamed audio also records this value. Without the bound, the histogram would
reveal how many sessions an agent failed in a hidden round.
"""

_GPU_SECONDS = Counter(
    "arena_gpu_seconds", "Time for which jobs held a GPU.", registry=METRICS_REGISTRY
)
_SESSIONS = Counter(
    "arena_sessions",
    "Sessions by outcome. A replayed session was discarded because the simulator ran late.",
    ["outcome"],
    registry=METRICS_REGISTRY,
)
_PLAYED_SESSIONS, _REPLAYED_SESSIONS = _SESSIONS.labels("played"), _SESSIONS.labels("replayed")
_LATENESS = Histogram(
    "arena_frame_lateness_seconds",
    "How late the simulator's frames were, at each duplex session's 99th percentile.",
    buckets=(MIN_REPORTED_LATENESS_S, 0.0075, MAX_P95_LATENESS_S, 0.02, MAX_LATENESS_S, 0.1, 0.5),
    registry=METRICS_REGISTRY,
)
_FAULTS = Counter(
    "arena_faults",
    "Sessions that an agent failed (public rounds only), and job attempts that the platform "
    "failed.",
    ["owner", "cause"],
    registry=METRICS_REGISTRY,
)
_AGENT_FAULTS = {fault: _FAULTS.labels("agent", fault) for fault in Fault}
for _cause in get_args(RetryCause.__value__):
    _FAULTS.labels("platform", _cause)


def observe_session(session_log: SessionLog) -> None:
    """Record the frame lateness and the outcome of one duplex session."""
    _LATENESS.observe(
        max(MIN_REPORTED_LATENESS_S, session_log.health.late_p99_s if session_log.health else 0)
    )
    if session_log.is_platform_fault:
        _REPLAYED_SESSIONS.inc()
        log.info("The simulator ran late, so a session is played again.")
    else:
        observe_conversation(session_log.fault)


def observe_conversation(fault: Fault | None) -> None:
    """Count one completed session, and the agent's `fault` if there is one."""
    _PLAYED_SESSIONS.inc()
    if fault:
        _AGENT_FAULTS[fault].inc()


def format_series_key(name: str, labels: Mapping[str, str]) -> str:
    """Return the key of a series.

    The database stores counters by this key, so it must not change.
    """
    return name + "".join(f",{label}={value}" for label, value in sorted(labels.items()))


def format_fault_series_key(owner: str, cause: str) -> str:
    return format_series_key("arena_faults_total", {"owner": owner, "cause": cause})


def collect_metric_families() -> Iterator[Metric]:
    """Yield every counter and histogram, with the values of this process."""
    for family in METRICS_REGISTRY.collect():
        family.samples = [
            sample for sample in family.samples if not sample.name.endswith("_created")
        ]
        yield family


def collect_totals() -> MetricTotals:
    return {
        format_series_key(sample.name, sample.labels): sample.value
        for family in collect_metric_families()
        for sample in family.samples
    }


@contextmanager
def report_job_metrics(
    send_totals: Callable[[MetricTotals], object], fields: LogFields, gpus: int = 0
) -> Iterator[None]:
    """Log with `fields` and report metrics while the process runs its only job.

    `send_totals` receives the increases since the job started, periodically and once at the end.
    `gpus` is the number of GPUs that the job holds.
    """
    start_logging(fields)
    log.info("The job's process has started.")
    initial_totals, counted_until, stopped = collect_totals(), time.monotonic(), threading.Event()

    def send_report() -> None:
        nonlocal counted_until
        counted_from, counted_until = counted_until, time.monotonic()
        _GPU_SECONDS.inc(gpus * (counted_until - counted_from))
        increases = {
            series: value - initial_totals[series] for series, value in collect_totals().items()
        }
        send_totals({series: value for series, value in increases.items() if value})

    def report_periodically() -> None:
        while not stopped.wait(REPORT_INTERVAL_S):
            send_report()

    reporter = threading.Thread(target=report_periodically, name="job-metrics", daemon=True)
    reporter.start()
    try:
        yield
    finally:
        stopped.set()
        reporter.join()
        send_report()
