"""Fixtures shared by the judge audit tests."""

import pytest

from scoring.audit import runner


@pytest.fixture
def disabled_report(monkeypatch):
    """Disable the HTML report, because plotting takes longer than the audit itself."""
    monkeypatch.setattr(runner, "write_report", lambda *_: None)
