"""Tables and charts as data that `result.json` stores. `scoring.report.plots` renders them."""

from itertools import chain
from typing import Annotated, Literal, Self

from pydantic import BaseModel, Field, FiniteFloat, model_validator

type Cell = str | int | FiniteFloat | None
"""The value of a table cell. None means that the value is unknown."""


def format_cell(cell: Cell, max_magnitude: float = 0) -> str:
    """Format `cell` for display, with a dash for an unknown value.

    A float gets about three significant digits. If `max_magnitude` is larger than the float, it
    sets the number of decimals, so that related values have the same precision.
    """
    if cell is None:
        return "–"
    if isinstance(cell, float):
        magnitude = max(abs(cell), max_magnitude)
        return (
            f"{cell:z,.{1 if magnitude == 0 or magnitude >= 10 else 2 if magnitude >= 1 else 3}f}"
        )
    return cell if isinstance(cell, str) else f"{cell:,}"


class Table(BaseModel, frozen=True):
    """A table of results in a report."""

    kind: Literal["table"] = "table"
    title: str
    note: str = ""
    columns: list[str]
    rows: list[list[Cell]]
    """Each row has one cell per column, and its first cell is the row's label."""
    shaded: bool = False
    """Whether to shade each number by its fraction of the row sum, as in a confusion matrix."""

    @model_validator(mode="after")
    def _check_row_lengths(self) -> Self:
        if any(len(row) != len(self.columns) for row in self.rows):
            raise ValueError(
                f"each row of the table {self.title!r} must have {len(self.columns)} cells, one "
                "for each column"
            )
        return self


class Series(BaseModel, frozen=True):
    """One named sequence of values in a chart."""

    name: str
    values: list[FiniteFloat | None]
    """There is one value per category. None means unknown, and is drawn as a gap."""
    intervals: list[tuple[FiniteFloat, FiniteFloat] | None] | None = None


class Chart(BaseModel, frozen=True):
    """A bar chart or a line chart in a report."""

    kind: Literal["bars", "lines"]
    title: str
    note: str = ""
    x_label: str = ""
    """The label of the category axis."""
    y_label: str = ""
    """The label of the value axis."""
    categories: list[str]
    series: list[Series]
    baseline: FiniteFloat | None = None
    """The value of a dashed reference line, such as the chance level. `note` explains the line."""
    span: tuple[FiniteFloat, FiniteFloat] | None = None
    """The range of the value axis. None fits the axis to the values."""

    @property
    def plotted_values(self) -> list[float]:
        """All known values and interval bounds of all series."""
        intervals = [
            interval for series in self.series for interval in series.intervals or () if interval
        ]
        values = [value for series in self.series for value in series.values]
        return [number for number in chain(values, *intervals) if number is not None]

    def format_value(self, value: float | None) -> str:
        """Format `value` with the same number of decimals as every other value in the chart."""
        return format_cell(value, max(map(abs, self.plotted_values), default=0))

    @model_validator(mode="after")
    def _check_series_lengths(self) -> Self:
        for series in self.series:
            for points in (series.values, series.intervals):
                if points is not None and len(points) != len(self.categories):
                    raise ValueError(
                        f"the series {series.name!r} has {len(points)} entries, and needs one "
                        f"entry for each category ({len(self.categories)})"
                    )
        return self


type Figure = Annotated[Table | Chart, Field(discriminator="kind")]
