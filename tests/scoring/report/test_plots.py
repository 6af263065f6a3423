import re
import subprocess
import sys
from html.parser import HTMLParser

import pydantic
import pytest

from scoring.figures import Chart, Figure, Series, Table
from scoring.report.plots import ReportSection, render_figure, write_figure_page

SPECIAL_LABELS = ["</svg><script>x</script>", r"$\frac$ #000001", "生气\x00的声音"]


class ParsedHtml(HTMLParser):
    """Collects the tag names and text nodes of HTML markup."""

    def __init__(self, markup):
        super().__init__()
        self.tags, self.texts = [], []
        self.feed(markup)

    def handle_starttag(self, tag, attrs):
        self.tags.append(tag)

    def handle_data(self, data):
        self.texts.append(data.strip())


def build_chart(kind, values, categories=("a", "b", "c")):
    return Chart(
        kind=kind, title="t", categories=categories, series=[Series(name="s", values=values)]
    )


@pytest.mark.filterwarnings("error")
def test_labels_are_escaped_in_any_writing_system():
    series = [Series(name=name, values=[1, 2, 3]) for name in SPECIAL_LABELS]
    bars = Chart(kind="bars", title=SPECIAL_LABELS[0], categories=SPECIAL_LABELS, series=series)
    table = Table(
        title=SPECIAL_LABELS[0],
        note=SPECIAL_LABELS[0],
        columns=SPECIAL_LABELS,
        rows=[SPECIAL_LABELS],
        shaded=True,
    )
    for figure in (bars, table):
        assert not {"script", "style"} & set(ParsedHtml(render_figure(figure)).tags)
    plot = ParsedHtml(re.search("<svg.*</svg>", render_figure(bars), re.DOTALL)[0])
    assert {SPECIAL_LABELS[0], SPECIAL_LABELS[1], "生气 的声音"} <= set(plot.texts)


def test_a_null_value_is_not_drawn_and_all_colours_are_css_variables():
    line = render_figure(build_chart("lines", [5, None, 7]))
    bars = render_figure(build_chart("bars", [5, None, 7]))
    assert len(re.findall(r"<use [^>]*fill: var\(--request\)", line)) == 2
    assert len(re.findall(r"<path [^>]*fill: var\(--request\)", bars)) == 2
    assert not re.search(r"(fill|stroke): #", line + bars)


def test_line_charts_of_one_measure_share_a_range_and_values_keep_their_decimals(tmp_path):
    slight, steep = build_chart("lines", [80, 79.9, 79.8]), build_chart("lines", [80, 40, 0.5])
    write_figure_page(
        tmp_path, "n", "", [ReportSection("h", "", [slight]), ReportSection("h", "", [steep])]
    )
    page = (tmp_path / "report.html").read_text()
    first, second = (
        ParsedHtml(plot).texts for plot in re.findall("<svg.*?</svg>", page, re.DOTALL)
    )
    assert first == second
    assert "0.5" in ParsedHtml(page).texts


def test_confusion_matrix_cells_are_shaded_by_their_fraction_of_the_row():
    table = Table(
        title="t", columns=["", "a", "b"], rows=[["a", 4, 0], ["b", 0, None]], shaded=True
    )
    assert re.findall(r"(\d+)%, transparent", render_figure(table)) == ["55", "0", "0", "0"]


def test_figures_round_trip_through_json():
    figures = [
        build_chart("lines", [1, None, 2.5]),
        Table(title="t", columns=["a"] * 4, rows=[["1", 1, 1.0, None]]),
    ]
    adapter = pydantic.TypeAdapter(list[Figure])
    restored = adapter.validate_json(adapter.dump_json(figures))
    assert restored == figures
    assert [type(cell) for cell in restored[1].rows[0]] == [str, int, float, type(None)]


def test_a_series_must_cover_the_categories():
    with pytest.raises(pydantic.ValidationError, match="one entry for each category"):
        build_chart("bars", [1])


def test_matplotlib_is_loaded_only_to_draw():
    code = "import sys, scoring.report.plots; sys.exit('matplotlib' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
