"""Prometheus counters, stored in the database so that they survive restarts and replicas agree."""

import math
from collections.abc import Iterator, Mapping

from prometheus_client.metrics_core import Metric
from sqlalchemy import select

from duplex_sim.errors import Fault
from orchestrator.server.store import Transaction
from orchestrator.server.store.tables import Counter, Job
from orchestrator.telemetry.job_metrics import (
    RetryCause,
    collect_metric_families,
    collect_totals,
    format_fault_series_key,
    format_series_key,
)

__all__ = ["RetryCause", "collect_stored_families", "count_platform_fault", "record_job_totals"]

_KNOWN_SERIES = frozenset(collect_totals())
"""The only series that are stored. Any other series that a job reports is ignored."""

_AGENT_FAULT_SERIES = frozenset(format_fault_series_key("agent", fault) for fault in Fault)
"""The series that count agent faults.

They are not counted in a hidden round, because an agent could fail deliberately to encode the test
set in their values.
"""


def record_job_totals(tx: Transaction, job: Job, observed: Mapping[str, float] | None) -> None:
    """Add to each counter the increase of its value in `observed` since the previous call.

    `observed` holds the totals of the current attempt of `job`, by series. Calls are idempotent and
    may arrive in any order.
    """
    if not observed:
        return
    recorded_totals = (
        job.observed["totals"] if job.observed and job.observed["lease"] == job.lease else {}
    )
    increased_totals = {
        series: value
        for series, value in observed.items()
        if series in _KNOWN_SERIES and recorded_totals.get(series, 0) < value < math.inf
    }
    if not increased_totals:
        return
    job.observed = {"lease": job.lease, "totals": recorded_totals | increased_totals}
    excluded_series = () if job.round.stored_spec["visibility"] == "public" else _AGENT_FAULT_SERIES
    _increment_counters(
        tx,
        {
            series: increased_totals[series] - recorded_totals.get(series, 0)
            for series in increased_totals
            if series not in excluded_series
        },
    )


def count_platform_fault(tx: Transaction, cause: RetryCause = "error") -> None:
    _increment_counters(tx, {format_fault_series_key("platform", cause): 1})


def collect_stored_families(tx: Transaction) -> Iterator[Metric]:
    """Yield every metric family with its stored values.

    A series that has no row is reported as 0, because Prometheus would otherwise miss its first
    increase.
    """
    stored_values = {counter.series: counter.value for counter in tx.db.scalars(select(Counter))}
    for family in collect_metric_families():
        family.samples = [
            sample._replace(
                value=stored_values.get(format_series_key(sample.name, sample.labels), 0)
            )
            for sample in family.samples
        ]
        yield family


def _increment_counters(tx: Transaction, amounts: Mapping[str, float]) -> None:
    """Add `amounts` to their series. The write lock makes the read-modify-write atomic."""
    existing_rows = tx.db.scalars(select(Counter).where(Counter.series.in_(amounts)))
    rows = {row.series: row for row in existing_rows}
    for series, amount in amounts.items():
        row = rows.get(series) or tx.add_row(Counter(series=series, value=0))
        row.value += amount
