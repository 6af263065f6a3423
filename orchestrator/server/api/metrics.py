"""The route `GET /metrics`, which exports the Prometheus metrics that the caller may read."""

import hmac
import os
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Annotated

from fastapi import APIRouter, Depends, Request, Response
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from prometheus_client.metrics_core import Metric
from prometheus_client.registry import Collector

from orchestrator.server.api.authorization import AccessRule, StoreDependency
from orchestrator.server.model.enums import UserRole
from orchestrator.server.services import gauges
from orchestrator.server.store import Caller, Store, counters

METRICS_TOKEN_VARIABLE = "ARENA_METRICS_TOKEN"

router = APIRouter(tags=["Operations"])


class _MetricsAccessRule(AccessRule):
    """An access rule that also accepts the token in the variable `ARENA_METRICS_TOKEN`.

    The Helm chart needs a credential that exists before any user does, and that gives access to no
    other route.
    """

    def __call__(
        self,
        request: Request,
        store: StoreDependency,
        bearer: Annotated[
            HTTPAuthorizationCredentials | None, Depends(HTTPBearer(auto_error=False))
        ],
    ) -> Caller:
        token = os.environ.get(METRICS_TOKEN_VARIABLE, "").strip()
        if token and bearer and hmac.compare_digest(bearer.credentials.encode(), token.encode()):
            return Caller(name="Prometheus", role=UserRole.OPS)
        return super().__call__(request, store, bearer)


@dataclass(frozen=True)
class _StaticCollector(Collector):
    """A Prometheus collector that returns a fixed list of metric families."""

    families: list[Metric]

    def collect(self) -> Iterable[Metric]:
        return self.families


@router.get("/metrics", response_class=Response, operation_id="metrics_metrics_get")
def get_metrics(
    store: StoreDependency,
    caller: Annotated[Caller, Depends(_MetricsAccessRule((None, *UserRole)))],
) -> Response:
    """Return metrics in the Prometheus text format.

    Operators and organisers get all metrics. Other callers get only the queue metrics of public
    rounds.
    """
    return Response(
        generate_latest(_collect_metrics(store, caller)), media_type=CONTENT_TYPE_LATEST
    )


def _collect_metrics(store: Store, caller: Caller) -> _StaticCollector:
    with store.begin_read(caller) as tx:
        # An agent controls its GPU load and the duration of its sessions, so it could leak hidden
        # data to a team that can read those metrics.
        if caller.role not in (UserRole.OPS, UserRole.ORGANISER):
            return _StaticCollector(list(gauges.collect_public_metrics(tx)))
        return _StaticCollector(
            [*gauges.collect_ops_metrics(tx), *counters.collect_stored_families(tx)]
        )
