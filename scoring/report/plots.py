"""Renders figures as HTML for an offline page that includes `palette.css` and `report.css`."""

import itertools
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from markupsafe import Markup

from scoring.figures import Cell, Chart, Figure, Series, Table
from scoring.report.charts import SERIES_COLORS, render_svg
from scoring.report.pages import get_template_environment, write_html


@dataclass(frozen=True)
class ReportSection:
    """A heading with its text and figures on a page that `write_figure_page` writes."""

    heading: str
    text: str
    figures: Sequence[Figure]
    reports: Sequence[str] = ()
    """The subdirectories whose reports the section links to."""
    cards: Mapping[str, tuple[str, str]] = field(default_factory=dict)
    """The section's main values, keyed by name. Each is a value and a caption."""


def write_figure_page(
    output_directory: Path, heading: str, description: str, sections: Sequence[ReportSection]
) -> None:
    """Write a `report.html` that consists of `sections`.

    Line charts of the same measure share their y-axis range. Otherwise a small decrease would look
    as steep as a large one.
    """
    values_by_axis: dict[str, list[float]] = defaultdict(list)
    for figure in itertools.chain.from_iterable(section.figures for section in sections):
        if figure.kind == "lines":
            values_by_axis[figure.y_label] += figure.plotted_values

    def render_with_shared_range(figure: Figure) -> Markup:
        if figure.kind == "lines" and (axis_values := values_by_axis[figure.y_label]):
            figure = figure.model_copy(
                update={"span": figure.span or (min(axis_values), max(axis_values))}
            )
        return render_figure(figure)

    write_html(
        "figures.html",
        output_directory,
        heading=heading,
        description=description,
        sections=sections,
        render_figure=render_with_shared_range,
    )


def render_figure(figure: Figure) -> Markup:
    """Return `figure` as a `<figure>` element, with every label escaped."""
    template = get_template_environment().get_template("figure.html")
    if isinstance(figure, Table):
        return Markup(
            template.render(
                figure=figure, table=figure, plot=None, compute_row_fraction=_compute_row_fraction
            )
        )
    return Markup(
        template.render(
            figure=figure,
            table=_build_value_table(figure),
            plot=render_svg(figure) if figure.categories and figure.series else Markup(),
            legend=zip(figure.series, itertools.cycle(SERIES_COLORS)),
        )
    )


def _compute_row_fraction(cell: Cell, row: Sequence[Cell]) -> float:
    """Return the magnitude of `cell` as a fraction of the row's total, for shading."""
    total = sum(abs(other) for other in row if isinstance(other, int | float))
    return abs(cell) / total if total and isinstance(cell, int | float) else 0


def _build_value_table(chart: Chart) -> Table:
    """Return the values and intervals of `chart` as a table."""

    def format_cell(series: Series, index: int) -> str:
        interval = series.intervals[index] if series.intervals else None
        interval_text = (
            f" ({chart.format_value(interval[0])} to {chart.format_value(interval[1])})"
            if interval
            else ""
        )
        return chart.format_value(series.values[index]) + interval_text

    return Table(
        title=chart.title,
        columns=[chart.x_label, *(series.name for series in chart.series)],
        rows=[
            [category, *(format_cell(series, index) for series in chart.series)]
            for index, category in enumerate(chart.categories)
        ],
    )
