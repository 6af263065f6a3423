"""Ranking of teams from a table of their HumDial Track II results."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from duplex_sim.errors import InputError
from scoring.common.delay_anchors import DelayAnchors
from scoring.common.enums import Rules
from scoring.dataset import Findings
from scoring.statistics import FloatArray
from scoring.suites.humdial_duplex.formula import compute_delay_score, compute_final_score
from scoring.tables.formats import parse_number, read_table
from scoring.tables.ranking import rank_teams

MAX_TOTAL_DELAY_S = 100
"""A larger total delay was almost certainly entered in milliseconds."""

_MAX_VALUE_BY_COLUMN = {"interruption": 100, "rejection": 100, "total_delay_s": MAX_TOTAL_DELAY_S}


def rank_track_2(path: Path, rules: Rules, anchors: DelayAnchors) -> list[dict[str, Any]]:
    """Compute the delay and final scores of the teams in the table at `path`, and rank them.

    Under the `humdial-2026` rules, `anchors` is replaced by anchors derived from the table.
    """
    teams, columns = _read_track_2_table(path)
    interruption, rejection, total_delay_s = columns.values()
    if rules is Rules.HUMDIAL_2026:
        anchors = _derive_anchors(path, teams, total_delay_s)
    columns["delay_score"] = compute_delay_score(total_delay_s, anchors, rules)
    columns = {
        "final": compute_final_score(interruption, rejection, columns["delay_score"]),
        **columns,
    }
    return rank_teams(teams, columns)


def _read_track_2_table(path: Path) -> tuple[list[str], dict[str, FloatArray]]:
    """Return the team names and the validated numeric columns of a Track II table."""
    findings = Findings()
    values_by_team: dict[str, list[float]] = {}
    for line, row in read_table(path, ["team", *_MAX_VALUE_BY_COLUMN]).items():
        team = row["team"]
        if not team or team in values_by_team:
            findings.problems.append(
                f"line {line}: "
                + (f"{team} is listed twice" if team else "the team column is empty")
            )
        values_by_team[team] = []
        for column, limit in _MAX_VALUE_BY_COLUMN.items():
            with findings.about(f"line {line}, {column}"):
                values_by_team[team].append(number := parse_number(row[column]))
                if number < 0 or number > limit:
                    raise InputError(f"{row[column]} is not between 0 and {limit}")
    if not values_by_team:
        findings.problems.append("the table has no rows")
    findings.raise_problems(path)
    table = np.array(list(values_by_team.values()))
    if 0 < np.nan_to_num(table[:, :2]).max() <= 1:
        raise InputError(
            f"All rates in {path} are at most 1, so they seem to be fractions. Use percentages "
            "from 0 to 100."
        )
    return list(values_by_team), dict(zip(_MAX_VALUE_BY_COLUMN, table.T, strict=True))


def _derive_anchors(path: Path, teams: Sequence[str], total_delay_s: FloatArray) -> DelayAnchors:
    """Return delay anchors from the fastest team and the team named Baseline."""
    baseline_s = dict(zip(map(str.lower, teams), total_delay_s, strict=True)).get(
        "baseline", np.nan
    )
    fastest_s = np.fmin.reduce(total_delay_s)
    if not 0 < fastest_s < baseline_s:
        raise InputError(
            f"Under humdial-2026, {path} needs a team called Baseline that is slower than the "
            "fastest team, and no total_delay_s of 0."
        )
    return DelayAnchors(fastest_s=fastest_s, baseline_s=baseline_s)
