"""The pytest fixture that provides an in-process server."""

import pytest

from tests.support.server.harness import create_harness


@pytest.fixture
def harness(request, tmp_path):
    """Yield a `ServerHarness` on SQLite, or on the backend that the test is parametrized with."""
    with create_harness(tmp_path / "data", getattr(request, "param", "sqlite")) as server_harness:
        yield server_harness
