"""Prometheus metrics of this process's requests to judges and transcribers."""

from itertools import product
from typing import Literal, get_args

from prometheus_client import CollectorRegistry, Counter, Histogram

type Service = Literal["judge", "transcriber"]
type RequestOutcome = Literal["ok", "rate_limited", "timed_out", "failed", "refused", "denied"]

METRICS_REGISTRY = CollectorRegistry()
"""The registry of the metrics that the server sums over job processes.

It must hold only counters and histograms, and every series must be created at import time.
"""

_REQUESTS = Counter(
    "arena_judge_requests",
    "Requests to a judge or a transcriber. Each retry is one.",
    ["service", "outcome"],
    registry=METRICS_REGISTRY,
)
_LATENCY = Histogram(
    "arena_judge_latency_seconds",
    "Time to a successful answer.",
    ["service"],
    buckets=(0.1, 0.25, 0.5, 1, 2, 4, 8, 15, 30, 60, 120, 300),
    registry=METRICS_REGISTRY,
)
INVALID_REPLIES = Counter(
    "arena_judge_invalid_replies",
    "Answers that did not match their schema.",
    registry=METRICS_REGISTRY,
)
for _service, _outcome in product(get_args(Service.__value__), get_args(RequestOutcome.__value__)):
    _REQUESTS.labels(_service, _outcome)
    _LATENCY.labels(_service)


def observe_request(service: Service, outcome: RequestOutcome, duration_s: float) -> None:
    """Count one request to `service`, and record its duration if it succeeded."""
    _REQUESTS.labels(service, outcome).inc()
    if outcome == "ok":
        _LATENCY.labels(service).observe(duration_s)
