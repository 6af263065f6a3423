"""The layout of a leaderboard as a paginated HTML table."""

import math
import re
from collections import Counter
from dataclasses import dataclass
from functools import lru_cache
from string import ascii_uppercase
from typing import Literal

from markupsafe import Markup

from orchestrator.server.services.leaderboard import Leaderboard
from orchestrator.server.services.ranking import LeaderboardRow
from orchestrator.server.web.rendering import get_template_environment
from scoring.statistics import Interval

ColumnSet = Literal["metrics", "scenarios"]

ROWS_PER_PAGE = 100

_ERROR_METRIC_PATTERN = re.compile(
    r"(^|[._])(early_interrupt_rate|js_distance|[wc]er|error_rate)($|[._])"
)
"""Matches the names of metrics that measure errors, for which lower values are better."""


@dataclass(frozen=True)
class LeaderboardTable:
    """One page of a leaderboard, prepared for the template round.html."""

    columns: list[str]
    """The names of the metrics or scenarios, starting with the ranking metric."""
    rows: list[tuple[LeaderboardRow, Markup]]
    """Each row with the HTML of its cells. Every page includes the row of the viewer's team."""
    tie_labels: dict[int | None, str]
    """The label of each tie group that has more than one submission."""
    page_number: int
    page_count: int


def build_leaderboard_table(
    leaderboard: Leaderboard, column_set: ColumnSet, page_number: int, viewer_team_id: int | None
) -> LeaderboardTable | None:
    """Return page `page_number` of `leaderboard`, or None if the leaderboard has no rows.

    A `page_number` beyond the end gives the last page, because a leaderboard can shrink.
    """
    if not leaderboard.standings:
        return None
    other_columns = (
        leaderboard.scenarios
        if column_set == "scenarios"
        else _list_metrics_with_values(leaderboard)
    )
    columns, axis_range = (
        list(dict.fromkeys([leaderboard.metric, *other_columns])),
        _compute_axis_range(leaderboard),
    )
    page_count = math.ceil(len(leaderboard.standings) / ROWS_PER_PAGE)
    page_number = min(page_number, page_count)
    rows = [
        (row, _render_cells(tuple(_get_cell_data(row, name) for name in columns), axis_range))
        for index, row in enumerate(leaderboard.standings)
        if index // ROWS_PER_PAGE + 1 == page_number
        or (viewer_team_id and row.team_id == viewer_team_id)
    ]
    group_sizes = Counter(row.tie_group for row in leaderboard.standings)
    tied_groups = sorted(group for group, size in group_sizes.items() if group and size > 1)
    return LeaderboardTable(
        columns,
        rows,
        {group: _format_tie_label(index) for index, group in enumerate(tied_groups)},
        page_number,
        page_count,
    )


def is_lower_better(leaderboard: Leaderboard, column: str) -> bool:
    """Return whether lower values of `column` are better, which sets its initial sort order."""
    if column == leaderboard.metric:
        return leaderboard.lower_is_better
    is_duration = column.endswith("_s") and not column.endswith("_per_s")
    return is_duration or _ERROR_METRIC_PATTERN.search(column) is not None


def _list_metrics_with_values(leaderboard: Leaderboard) -> list[str]:
    """Return the metrics for which at least one row has a value.

    A suite can define dozens of metrics, and a round's data and models may produce only some.
    """
    return [
        name
        for name in leaderboard.metrics
        if any(row.metrics.get(name) is not None for row in leaderboard.standings)
    ]


def _get_cell_data(row: LeaderboardRow, name: str) -> tuple[str, float | None, Interval | None]:
    """Return `name` with the value and the confidence interval that `row` has for it."""
    value = row.get_value(name)
    return name, value, None if value is None else row.intervals.get(name)


@lru_cache(maxsize=20 * ROWS_PER_PAGE)
def _render_cells(cells: tuple[object, ...], axis_range: Interval) -> Markup:
    """Render the cells of one row from the results of `_get_cell_data`.

    The HTML is cached because number formatting takes most of a page's rendering time, and a new
    score changes only one row.
    """
    low, high = axis_range

    def compute_axis_percent(value: float) -> float:
        return round(100 * (value - low) / (high - low), 1) if high > low else 50.0

    template = get_template_environment().get_template("leaderboard_cells.html")
    return Markup(template.render(cells=cells, compute_axis_percent=compute_axis_percent))


def _compute_axis_range(leaderboard: Leaderboard) -> Interval:
    """Return the range that contains the score and the confidence interval of every row."""
    values = [
        value
        for row in leaderboard.standings
        for value in (
            row.metrics.get(leaderboard.metric),
            *(row.intervals.get(leaderboard.metric) or ()),
        )
        if value is not None
    ]
    return min(values, default=0.0), max(values, default=0.0)


def _format_tie_label(index: int) -> str:
    """Return the label of the tie group at `index`: A to Z, then A2 to Z2, and so on."""
    cycle, letter_index = divmod(index, len(ascii_uppercase))
    return ascii_uppercase[letter_index] + (str(cycle + 1) if cycle else "")
