"""Tests of the log formats, and of the logging of state changes."""

import json
import logging

import pytest

from duplex_sim.errors import InputError
from orchestrator.server.model.enums import JobKind, JobState
from orchestrator.server.store import state_change_log
from orchestrator.server.store.tables import Job
from orchestrator.telemetry import logging_config


def capture_log_output(monkeypatch, capsys, format_name, write_records):
    monkeypatch.setenv("ARENA_LOG_FORMAT", format_name)
    with monkeypatch.context() as patch:
        patch.setattr(logging.root, "handlers", [])
        logging_config.start_logging({"run": 7})
        logging.captureWarnings(False)
        write_records(logging.getLogger("orchestrator.anything"))
    return capsys.readouterr().err


def test_default_format_without_a_terminal_is_one_json_line_with_the_run_field(monkeypatch, capsys):
    def write_records(log):
        log.warning("Team %s", 'Red"\n{"run": 8}', exc_info=ValueError("why"), extra={"job": 3})

    record = json.loads(capture_log_output(monkeypatch, capsys, "", write_records))
    assert record.pop("time").endswith("+00:00")
    assert record == {
        "level": "WARNING",
        "logger": "orchestrator.anything",
        "message": 'Team Red"\n{"run": 8}',
        "traceback": "ValueError: why",
        "run": 7,
        "job": 3,
    }


def test_text_format_includes_the_run_field(monkeypatch, capsys):
    line = capture_log_output(monkeypatch, capsys, "Text", lambda log: log.info("Hello."))
    assert line.endswith(" INFO Hello. run=7\n")


def test_unknown_log_format_is_rejected(monkeypatch):
    monkeypatch.setenv("ARENA_LOG_FORMAT", "xml")
    with pytest.raises(InputError, match="json or text"):
        logging_config.start_logging()


def test_only_committed_changes_of_state_are_logged(harness, caplog, monkeypatch):
    monkeypatch.setattr(state_change_log, "start_logging", lambda: None)
    state_change_log.start_server_logging()
    harness.open_round(visibility="hidden")
    caplog.set_level(logging.INFO, state_change_log.log.name)
    caplog.clear()
    submission_id = harness.submit_reference("Red")
    job = harness.claim_job(JobKind.LOAD)

    def change_and_fail():
        with harness.store.begin_write() as transaction:
            transaction.get_row(Job, job.id).state = JobState.FAILED
            transaction.db.flush()
            raise OSError

    with pytest.raises(OSError):  # noqa: PT011
        change_and_fail()
    harness.post_submission_action(submission_id, "cancel", "Red")
    logged_states = [
        (record.run, getattr(record, "job", None), record.state) for record in caplog.records
    ]
    assert logged_states[:3] == [
        (submission_id, None, "checking"),
        (submission_id, job.id, "waiting"),
        (submission_id, job.id, "running"),
    ]
    assert set(logged_states[3:]) == {
        (submission_id, job.id, "cancelled"),
        (submission_id, None, "cancelled"),
    }
