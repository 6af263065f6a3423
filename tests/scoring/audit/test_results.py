"""Tests of reading a stored `audit.json`."""

from pathlib import Path

import pytest

from duplex_sim.errors import InputError
from scoring.audit.results import AuditResult, parse_summary

STORED_AUDIT = (Path(__file__).parents[2] / "stored/audit-1.json").read_text()


def test_a_format_1_audit_round_trips_unchanged():
    assert (
        AuditResult.model_validate_json(STORED_AUDIT).model_dump_json(indent=2) + "\n"
        == STORED_AUDIT
    )
    assert [headline.family for headline in parse_summary(STORED_AUDIT).headlines] == [
        "single-turn",
        "positional",
    ]


def test_a_newer_format_is_rejected():
    with pytest.raises(InputError, match="newer Duplex Arena"):
        parse_summary(STORED_AUDIT.replace('"format": 1', '"format": 2'))
