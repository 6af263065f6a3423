"""Renders a chart as inline SVG that uses the colours and the font of the enclosing page."""

import io
import math
import re
import textwrap
import threading
import warnings
from typing import TYPE_CHECKING
from xml.etree import ElementTree

from markupsafe import Markup

from scoring.figures import Chart

if TYPE_CHECKING:
    from matplotlib.axes import Axes

SERIES_COLORS = (
    "var(--request)",
    "var(--event)",
    "var(--agent)",
    "var(--failure)",
    "light-dark(#7c4dcc, #b99af2)",
    "var(--muted)",
    "light-dark(#7a8300, #c4cf4a)",
    "var(--ink)",
)
# Matplotlib accepts only literal colours. It draws with placeholder colours that are then replaced
# with the page's CSS colours, so that a chart follows the light or dark theme.
_PLACEHOLDER_COLORS = {
    color: f"#0000{code:02x}" for code, color in enumerate((*SERIES_COLORS, "var(--line)"), start=1)
}
_TEXT_COLOR, _MUTED_COLOR, _LINE_COLOR = (
    _PLACEHOLDER_COLORS[f"var(--{name})"] for name in ("ink", "muted", "line")
)
_MARKERS = "osD^vPX"
_WIDTH_INCHES = 6.4
_MAX_LABEL_COLUMNS = 30
"""The maximum number of characters in one line of a label.

A longer label wraps once and is then truncated. The table under the chart shows the full label.
"""
_STYLE = {
    # Text is not converted to paths, so that the browser can select a font for any script.
    "svg.fonttype": "none",
    "svg.hashsalt": "arena",
    "text.parse_math": False,
    "font.size": 9,
    "text.color": _TEXT_COLOR,
    "axes.labelcolor": _MUTED_COLOR,
    "axes.edgecolor": _LINE_COLOR,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "axes.formatter.useoffset": False,
    "grid.color": _LINE_COLOR,
    "xtick.color": _MUTED_COLOR,
    "ytick.color": _MUTED_COLOR,
    "xtick.major.size": 0,
    "ytick.major.size": 0,
}
_MATPLOTLIB_LOCK = threading.Lock()
"""Serializes rendering, because Matplotlib's settings are global."""


def render_svg(chart: Chart) -> Markup:
    """Return `chart` as an `<svg>` element."""
    import matplotlib.figure
    import matplotlib.style

    svg_buffer = io.StringIO()
    with _MATPLOTLIB_LOCK, matplotlib.style.context(["default", _STYLE]), warnings.catch_warnings():
        # Matplotlib uses its font only to measure the text, so missing glyphs do not matter.
        warnings.filterwarnings("ignore", "Glyph .* missing from font")
        canvas = matplotlib.figure.Figure((_WIDTH_INCHES, 2.8), layout="constrained")
        if chart.kind == "bars":
            row_height_inches = 0.19 * max(2, len(chart.series) + 0.8)
            canvas.set_figheight(0.7 + row_height_inches * len(chart.categories))
            _draw_bars(canvas.subplots(), chart)
        else:
            _draw_lines(canvas.subplots(), chart)
        canvas.savefig(svg_buffer, format="svg", transparent=True)
    return _to_inline_svg(svg_buffer.getvalue(), chart.title)


def _draw_bars(axes: Axes, chart: Chart) -> None:
    """Draw horizontal bars, which leave space for long category names."""
    thickness = 0.76 / len(chart.series)
    for series_index, series in enumerate(chart.series):
        offset = (series_index - (len(chart.series) - 1) / 2) * thickness
        for index, value in enumerate(series.values):
            position = index + offset
            interval = series.intervals[index] if series.intervals else None
            if value is not None:
                axes.barh(position, value, thickness * 0.9, color=_get_series_color(series_index))
            if interval:
                axes.plot(interval, [position, position], color=_TEXT_COLOR, linewidth=1)
            # The values form a separate column, because a value next to an interval would be read
            # as the interval's bound.
            value_transform = axes.get_yaxis_transform()
            axes.text(
                1.02,
                position,
                chart.format_value(value),
                transform=value_transform,
                va="center",
                fontsize=8,
            )
    axes.set_yticks(
        range(len(chart.categories)), map(_format_label, chart.categories), color=_TEXT_COLOR
    )
    axes.set(ylim=(len(chart.categories) - 0.5, -0.5), xlabel=_format_label(chart.y_label, 80))
    axes.set_ylabel(_format_label(chart.x_label))
    axes.grid(axis="x")
    if chart.span:
        axes.set_xlim(chart.span)
    if chart.baseline is not None:
        axes.axvline(chart.baseline, color=_MUTED_COLOR, linestyle="--", linewidth=1)


def _draw_lines(axes: Axes, chart: Chart) -> None:
    for series_index, series in enumerate(chart.series):
        # Each series is offset slightly, so that its intervals do not hide those of another series.
        offset = (series_index - (len(chart.series) - 1) / 2) * 0.12 / len(chart.series)
        positions = [index + offset for index in range(len(chart.categories))]
        values = [math.nan if value is None else value for value in series.values]
        marker = _MARKERS[series_index % len(_MARKERS)]
        axes.plot(
            positions, values, color=_get_series_color(series_index), marker=marker, markersize=4.5
        )
        for position, interval in zip(positions, series.intervals or (), strict=False):
            if interval:
                axes.plot(
                    [position, position],
                    interval,
                    color=_get_series_color(series_index),
                    marker="_",
                    linewidth=1,
                )
    label_width = max(6, 80 // len(chart.categories))
    axes.set_xticks(
        range(len(chart.categories)),
        [_format_label(category, label_width) for category in chart.categories],
    )
    axes.set(xlim=(-0.4, len(chart.categories) - 0.6), xlabel=_format_label(chart.x_label, 80))
    axes.set_ylabel(_format_label(chart.y_label, 40))
    axes.grid(axis="y")
    if chart.span:
        # The range is added to the data limits, so that it gets the default margin.
        axes.update_datalim([(0, bound) for bound in chart.span])
        axes.autoscale_view(scalex=False)
    if chart.baseline is not None:
        axes.axhline(chart.baseline, color=_MUTED_COLOR, linestyle="--", linewidth=1)


def _get_series_color(series_index: int) -> str:
    return _PLACEHOLDER_COLORS[SERIES_COLORS[series_index % len(SERIES_COLORS)]]


def _format_label(text: str, columns: int = _MAX_LABEL_COLUMNS) -> str:
    # XML cannot contain control characters, even as character references.
    printable_text = "".join(character if character.isprintable() else " " for character in text)
    return textwrap.fill(printable_text, columns, max_lines=2, placeholder="…")


def _to_inline_svg(document: str, title: str) -> Markup:
    """Convert an SVG document to an element that inherits the page's colours and font.

    The element does not affect the rest of the page.
    """
    colors = {placeholder: color for color, placeholder in _PLACEHOLDER_COLORS.items()}
    root = ElementTree.fromstring(document)
    for element in root.iter():
        element.tag = element.tag.rpartition("}")[2]
        # The style sheet would apply to the whole page, and the group ids would be duplicated
        # between charts, so both are removed.
        element[:] = [child for child in element if not child.tag.endswith(("}style", "}metadata"))]
        element.attrib = {
            name.rpartition("}")[2]: value
            for name, value in element.attrib.items()
            if (element.tag, name) != ("g", "id")
        }
        if style := element.get("style"):
            style = re.sub(r"font-family:[^;]*;?", "", style)
            element.set(
                "style", re.sub(r"#\w{6}", lambda match: colors.get(match[0], match[0]), style)
            )
    root.attrib = {
        "viewBox": root.attrib["viewBox"],
        "role": "img",
        "aria-label": title,
        "style": f"width: 100%; max-width: {_WIDTH_INCHES * 110:.0f}px",
    }
    return Markup(ElementTree.tostring(root, encoding="unicode"))
