import pytest

from orchestrator.runs import evaluation
from scoring.results import read_results
from tests.support.endpoints import serve_fake_endpoint


@pytest.fixture
def no_report(monkeypatch):
    """Skip report rendering, which takes half of a run's time, where another test covers it."""
    monkeypatch.setattr(evaluation, "write_report", lambda *_: None)


@pytest.fixture(scope="module")
def judge(judge_handler):
    """A fake judge endpoint that responds with the test module's `judge_handler` fixture."""
    with serve_fake_endpoint(judge_handler) as server:
        yield server


@pytest.fixture(scope="module")
def wire_messages():
    """The messages that the simulator sends to the agent during the module's run."""
    return []


@pytest.fixture(scope="module")
def result(run_directory):
    """The result of the run in the test module's `run_directory` fixture."""
    return read_results(run_directory)[0]
