"""Ranking of teams by their final score."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from scoring.statistics import FloatArray


def rank_by_final_score(rows: Sequence[dict[str, Any]]) -> list[dict[str, Any]]:
    """Sort `rows` by descending `final` and add a `rank` to each.

    Equal scores share a rank, and null scores come last.
    """
    ranked: list[dict[str, Any]] = []
    ordered = sorted(rows, key=lambda row: (row["final"] is None, -(row["final"] or 0)))
    for position, row in enumerate(ordered, 1):
        is_tied = bool(ranked) and ranked[-1]["final"] == row["final"]
        ranked.append({"rank": ranked[-1]["rank"] if is_tied else position, **row})
    return ranked


def rank_teams(teams: Sequence[str], columns: Mapping[str, FloatArray]) -> list[dict[str, Any]]:
    """Return a ranked row for each of `teams`. Each of `columns` has one value per team."""
    return rank_by_final_score(
        [
            {"team": team}
            | {name: _round_or_none(values[index]) for name, values in columns.items()}
            for index, team in enumerate(teams)
        ]
    )


def _round_or_none(value: float) -> float | None:
    """Return `value` rounded to six decimals, or None if it is NaN."""
    return None if math.isnan(value) else round(float(value), 6)
