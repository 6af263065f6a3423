"""Read access to the audit log.

`Transaction.record_audit_event` appends events, and nothing modifies them.
"""

from datetime import datetime
from typing import Any

from pydantic import BaseModel
from sqlalchemy import select

from orchestrator.server.store import Transaction
from orchestrator.server.store.tables import AuditEvent


class AuditEventView(BaseModel, from_attributes=True):
    """One event of the audit log, as the API returns it."""

    id: int
    at: datetime
    actor: str
    action: str
    subject: str
    details: dict[str, Any]


def list_events(
    tx: Transaction, before: int | None = None, limit: int = 100
) -> list[AuditEventView]:
    """Return up to `limit` events, newest first. `before` is an exclusive upper bound on the id."""
    query = select(AuditEvent).order_by(AuditEvent.id.desc()).limit(limit)
    if before is not None:
        query = query.where(AuditEvent.id < before)
    return [AuditEventView.model_validate(event) for event in tx.db.scalars(query)]
