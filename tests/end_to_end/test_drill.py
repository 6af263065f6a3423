"""Runs the short configuration of the deadline drill (`python -m benchmarks.drill --short`)."""

import os

import pytest

from tests.support.drill.plan import FULL_DRILL, SHORT_DRILL
from tests.support.drill.scenario import run_drill
from tests.support.requirements import skip_or_fail_in_ci


def test_seed_determines_a_plan_of_100_submissions_from_25_teams_within_a_minute():
    plan = FULL_DRILL.create_plan(1)
    assert plan == FULL_DRILL.create_plan(1) != FULL_DRILL.create_plan(2)
    assert (len(plan.arrivals), len({arrival.team for arrival in plan.arrivals})) == (100, 25)
    assert max(arrival.at_s for arrival in plan.arrivals) < 60


@pytest.mark.docker
@pytest.mark.postgres
def test_deadline_drill_reports_no_problems(tmp_path):
    if os.geteuid():
        skip_or_fail_in_ci("the drill mounts a disk, which needs root")
    assert run_drill(SHORT_DRILL.create_plan(seed=0), log_directory=tmp_path).problems == []
