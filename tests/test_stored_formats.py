"""Tests that data stored by a release opens in later versions.

The files in `stored/` never change.
"""

import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest
from sqlalchemy import select

from orchestrator.runs.offline import rescore_run
from orchestrator.runs.run_directory import read_run
from orchestrator.server.listening.clip_sync import get_job_ratings
from orchestrator.server.model.enums import JobKind
from orchestrator.server.model.settings import ServerSettings
from orchestrator.server.services import (
    accounts,
    audit_log,
    challenges,
    leaderboard,
    submission_views,
)
from orchestrator.server.store import ANONYMOUS_CALLER, Store
from orchestrator.server.store.tables import Job
from scoring.common.progress import ignore_progress
from scoring.results import read_results
from scoring.suites.humdial_emotion.formula import LISTENER_DIMENSIONS

STORED_DIRECTORY = Path(__file__).with_name("stored")


def test_run_of_format_1_opens_and_can_be_rescored(tmp_path):
    run_directory = shutil.copytree(STORED_DIRECTORY / "run-1", tmp_path / "run")
    result, [row] = read_results(run_directory)
    assert (result.metrics["interruption"], row["id"]) == (100, "en/stop/1")
    rescored_result = rescore_run(
        run_directory, tmp_path / "again", read_run(run_directory).scoring, ignore_progress
    )
    assert rescored_result.metrics["stop_latency_s"] == pytest.approx(
        row["stop_latency_s"], abs=0.01
    )


def test_database_of_revision_0001_migrates_without_data_loss(tmp_path):
    with closing(sqlite3.connect(tmp_path / "arena.db")) as database:
        database.executescript((STORED_DIRECTORY / "database-0001.sql").read_text())
    store = Store(ServerSettings(tmp_path))

    def get_standings(tx):
        return [
            (standing.team, standing.score)
            for standing in leaderboard.get_leaderboard(tx, "dev").standings
        ]

    with store.begin_read(ANONYMOUS_CALLER) as tx:
        assert get_standings(tx) == [("Red", 70), ("Blue", 60)]
    with store.begin_read() as tx:
        assert get_standings(tx) == [("Blue", 80), ("Red", 70)]
        assert [submission.state for submission in submission_views.list_submissions(tx)] == [
            "checking",
            *["done"] * 3,
        ]
        assert [user.team for user in accounts.list_users(tx)] == [None, "Red", "Blue"]
        assert challenges.get_round(tx, "dev").deadline.isoformat() == "2030-04-02T11:59:59+00:00"
        assert "round.freeze" in [event.action for event in audit_log.list_events(tx)]


def test_a_rated_run_in_turns_mode_opens_and_keeps_its_ratings_in_a_rescore(tmp_path):
    run_directory = shutil.copytree(STORED_DIRECTORY / "run-1-turns", tmp_path / "run")
    expected = pytest.approx(0.2 * 3 + 0.2 * 5 + 0.1 * 4 + 0.25 * 2 + 0.25 * 4)
    assert read_results(run_directory)[0].metrics["final"] == expected
    scoring_without_judge = read_run(run_directory).scoring.model_copy(update={"judge": None})
    rescored_result = rescore_run(
        run_directory, tmp_path / "again", scoring_without_judge, ignore_progress
    )
    assert [rescored_result.metrics[name] for name in LISTENER_DIMENSIONS] == [2, 4]


def test_database_of_revision_0003_keeps_its_ratings_and_leaderboard(tmp_path):
    with closing(sqlite3.connect(tmp_path / "arena.db")) as database:
        database.executescript((STORED_DIRECTORY / "database-0003.sql").read_text())
    with Store(ServerSettings(tmp_path)).begin_read() as tx:
        standings = leaderboard.get_leaderboard(tx, "dev").standings
        assert [(standing.team, standing.score) for standing in standings] == [
            ("Blue", 4),
            ("Red", 3),
        ]
        jobs = tx.db.scalars(select(Job).filter_by(kind=JobKind.SCORE, submission_id=1))
        ratings = get_job_ratings(tx, max(jobs, key=lambda job: job.id))
        assert [set(rating.marks.values()) for rating in ratings] == [{2}, {2}]
