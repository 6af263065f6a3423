"""Tests of ranking teams from a table of HumDial Track II results."""

import csv
import json

import openpyxl
import pytest

from duplex_sim.errors import InputError
from scoring.common.delay_anchors import DelayAnchors
from scoring.common.enums import Rules
from scoring.report.formatting import format_metric
from scoring.suites.humdial_duplex.ranking import rank_track_2
from tests.support.datasets import run_arena

# These rows are from HumDial's published Track II results, where their final scores are 76.6, 56.4
# and 55.0.
TABLE = """team,interruption,rejection,total_delay_s
HelloWorld,51.3,36.3,0.624
Cookie asr,79.3,72.2,1.260
Baseline,75.9,35.2,2.531
"""


def rank_table(tmp_path, text, rules=Rules.ARENA):
    (tmp_path / "t.csv").write_bytes(text.encode() if isinstance(text, str) else text)
    return rank_track_2(tmp_path / "t.csv", rules, DelayAnchors())


@pytest.mark.parametrize("rules", Rules)
def test_the_published_table_is_reproduced(external_data_directory, rules):
    path = external_data_directory / "published/humdial-track2.csv"
    ranking = json.loads(run_arena("rank", path, "--track", 2, "--json", "--rules", rules).stdout)
    published = list(csv.DictReader(path.read_text().splitlines()))
    for expected_rank, (ranked_row, row) in enumerate(zip(ranking, published, strict=True), 1):
        assert (ranked_row["team"], ranked_row["rank"]) == (row["team"], expected_rank)
        assert ranked_row["final"] == pytest.approx(float(row["published_final"]), abs=0.1)
        assert ranked_row["delay_score"] == pytest.approx(
            float(row["published_delay_score"]), abs=0.1
        )


@pytest.mark.parametrize(
    "text",
    [
        TABLE,
        TABLE.replace(",", ";").replace(".", ","),
        TABLE.replace(",", "\t"),
        "\ufeff" + TABLE.replace("\n", "\r\n"),
        "Track II, final results\n\n" + TABLE.replace("\n", "\n,,,\n"),
        TABLE.replace("total_delay_s", " Total Delay (s)").replace("team", "TEAM"),
        TABLE.replace("79.3", '"79,3%"').replace(",72", ", 72"),
    ],
)
def test_a_table_reads_the_same_however_it_was_saved(tmp_path, text):
    finals = [
        (row["team"], format_metric("final", row["final"])) for row in rank_table(tmp_path, text)
    ]
    assert finals == [("Cookie asr", "76.6"), ("Baseline", "56.4"), ("HelloWorld", "55.0")]


def test_ties_share_a_rank_and_unknown_comes_after_zero(tmp_path):
    rows = rank_table(tmp_path, TABLE + "Late,90,90,\nZero,0,0,99\nTwin,79.3,72.2,1.26\n")
    assert [row["rank"] for row in rows] == [1, 1, 3, 4, 5, 6]
    assert [(row["team"], row["final"]) for row in rows[-2:]] == [("Zero", 0), ("Late", None)]


def test_the_humdial_2026_rules_derive_delay_anchors_from_the_table(tmp_path):
    rows = rank_table(
        tmp_path, TABLE.replace("0.624", "1.260").replace("2.531", "9"), Rules.HUMDIAL_2026
    )
    assert sorted(row["delay_score"] for row in rows) == [60, 100, 100]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (TABLE.replace("rejection", "rej"), "no column for rejection"),
        (TABLE.replace("79.3", "high"), "line 3, interruption: 'high' is not a number"),
        (TABLE.replace("1.260", "1260"), "1260 is not between 0 and 100"),
        (TABLE.replace("79.3", "79,3"), "line 3: the row has more cells"),
        (TABLE.replace("Baseline", "HelloWorld"), "listed twice"),
        (TABLE.splitlines()[0] + "\nA,0.8,0.5,1", "fractions"),
        (TABLE.splitlines()[0], "no rows"),
        (TABLE.encode("utf-16"), "Save it as CSV in UTF-8"),
    ],
)
def test_an_ambiguous_or_invalid_table_is_rejected(tmp_path, text, cause):
    with pytest.raises(InputError, match=cause):
        rank_table(tmp_path, text)


def test_a_sparse_workbook_over_the_cell_limit_is_rejected(tmp_path):
    workbook = openpyxl.Workbook()
    for row in range(1, 1300):
        workbook.active[f"XFD{row}"] = 1
    workbook.save(tmp_path / "t.xlsx")
    with pytest.raises(InputError, match="spans more than 20,000,000 cells"):
        rank_track_2(tmp_path / "t.xlsx", Rules.ARENA, DelayAnchors())


def test_halves_round_up():
    assert [format_metric("final", value) for value in (0.25, 37.85, -0.01)] == [
        "0.3",
        "37.9",
        "0.0",
    ]
