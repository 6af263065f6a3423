"""Tests of rating spreadsheets and inter-rater agreement statistics."""

import io
import zipfile
from contextlib import suppress

import numpy as np
import openpyxl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import rankdata

from duplex_sim.errors import InputError
from scoring.ratings import Rating
from scoring.ratings.agreement import (
    RaterScore,
    compute_krippendorff_alpha,
    compute_rank_correlation,
    compute_rater_statistics,
)
from scoring.ratings.spreadsheet import read_ratings
from scoring.tables import formats
from scoring.tables.formats import format_csv, format_xlsx, parse_table

DIMENSIONS = ("vocal_empathy", "audio_quality")
HEADER = "sample,rater,vocal_empathy,audio_quality\n"
RATINGS = [
    Rating(sample="en/1", rater="one", marks={"vocal_empathy": 3.5, "audio_quality": 4}),
    Rating(sample="zh/2", rater="评分员", marks={"vocal_empathy": 1, "audio_quality": 5}),
]


def create_workbook(*sheets):
    """Return the bytes of an xlsx file. Each of `sheets` is a list of rows."""
    workbook, content = openpyxl.Workbook(write_only=True), io.BytesIO()
    for rows in sheets:
        sheet = workbook.create_sheet()
        for row in rows:
            sheet.append(row)
    workbook.save(content)
    return content.getvalue()


COLUMN_TITLES = ["Sample", "Rater", "Vocal empathy", "Audio quality"]
CELLS = [COLUMN_TITLES, ["en/1", "one", 3.5, 4.0], ["zh/2", "评分员", 1, 5]]
SAVED_FILES = {
    "plain": HEADER + "en/1,one,3.5,4\nzh/2,评分员,1,5\n",
    "semicolons and decimal commas": "\ufeffsample;rater;vocal_empathy;audio_quality\r\n"
    "en/1;one;3,5;4,0\r\nzh/2;评分员;1;5\r\n",
    "quoted decimal commas": HEADER + 'en/1,one,"3,5",4\nzh/2,评分员,1,5\n',
    "a note of two lines": 'note;sample;rater;vocal_empathy;audio_quality\n"a\nb";en/1;one;3,5;4\n'
    ";zh/2;评分员;1;5\n",
    "full-width digits": HEADER + "en/1,one,３．５,４\nzh/2,评分员,１,５\n",
    "a title and empty rows": f"Day 1,,\n,,,\n{HEADER},,,\nen/1,one,3.5,4\n\nzh/2,评分员,1,5",
    "tabs, and other columns": "Note\tAudio quality\tRater\tVocal empathy\tSample\n"
    "x\t4\t one \t3.5\ten/1\n\t5\t评分员\t1\tzh/2\n",
    "rows not rated yet": HEADER + "en/1,one,3.5,4\nen/3,,,\nen/4,one,-,-\nzh/2,评分员,1,5\n",
    "a workbook": create_workbook(CELLS),
    "a workbook with a title, gaps, a note and text for numbers": create_workbook(
        [["Read me"]],
        [["Ratings"], [], COLUMN_TITLES, [], ["en/1", "one", "3,5", "4", None, "a note"], CELLS[2]],
    ),
}


def read_content(tmp_path, content):
    path = tmp_path / "ratings"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_ratings(path, DIMENSIONS)


@pytest.mark.parametrize("variant", SAVED_FILES)
def test_a_ratings_file_reads_the_same_however_a_spreadsheet_saves_it(tmp_path, variant):
    assert read_content(tmp_path, SAVED_FILES[variant]) == RATINGS


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (HEADER + "en/1,one,3,5,4\n", "line 2: the row has more cells"),
        (HEADER + "en/1,one,6,4\n", "line 2: vocal_empathy is 6, and must be 1 to 5"),
        (HEADER + "en/1,one,3,\n", "audio_quality is empty"),
        (HEADER + "en/1,one,good,4\n", "'good' is not a number"),
        (HEADER + "en/1,,3,4\n", "a rater's name"),
        (HEADER + "en/1,one,3,4\nen/1,ONE,2,2\n", "line 3: ONE has rated en/1 on an earlier"),
        (HEADER + 'en/1,"one,3,4\nen/2,one,3,4\n', "a quote on line 2 is not closed"),
        (HEADER + "en/1,one,3,4\nen/1,\u200bone,2,2\n", "on an earlier line"),
        (HEADER + 'en/1,"one\ntwo",3,4\n', "on one line"),
        (HEADER, "contains no ratings"),
        (f"entry,{HEADER}1,en/1,one,3,4\n2,en/1,one,3,4\n", "several submissions"),
        ("sample,rater,vocal_empathy\n", "no column for audio_quality"),
        (create_workbook(CELLS, CELLS), "several sheets"),
        (create_workbook(CELLS)[:900], "cannot be read as xlsx"),
    ],
    ids=range(14),
)
def test_an_ambiguous_or_invalid_file_is_rejected_with_the_cause(tmp_path, content, message):
    with pytest.raises(InputError, match=message):
        read_content(tmp_path, content)


CELL_TEXTS = st.text(max_size=3) | st.sampled_from(
    ["1", "4,5", "5.0", "1e400", "-", "void", '"', "9" * 400]
)


@given(st.lists(st.lists(CELL_TEXTS, min_size=3, max_size=7), max_size=3), st.sampled_from(",;\t"))
def test_any_table_is_rejected_or_yields_scores_from_1_to_5(tmp_path_factory, rows, separator):
    header = ["sample", "rater", *DIMENSIONS, "turn", "status"]
    text = "\n".join(separator.join(row) for row in [header, ["a", "b", "1", "2"], *rows])
    with suppress(InputError):
        ratings = read_content(tmp_path_factory.mktemp("sheet"), text)
        assert ratings[0].marks == {"vocal_empathy": 1, "audio_quality": 2}
        assert all(1 <= score <= 5 for rating in ratings for score in rating.marks.values())


def test_excluded_and_void_ratings_are_skipped(tmp_path):
    rows = "counted,2,en/1,one,3.5,4\nExcluded,2,en/1,two,1,1\nvoid,1,en/1,one,1,1\n"
    assert read_content(tmp_path, f"status,turn,{HEADER}{rows}") == [
        RATINGS[0].model_copy(update={"turn": 2})
    ]


def test_a_workbook_over_the_uncompressed_size_limit_is_rejected(tmp_path, monkeypatch):
    monkeypatch.setattr(formats, "MAX_UNCOMPRESSED_BYTES", 1000)
    with pytest.raises(InputError, match="decompresses to more"):
        read_content(tmp_path, create_workbook(CELLS))


@pytest.mark.parametrize(
    "text", ["=1+1", "+1", "-1+1", "@SUM(A1)", '=HYPERLINK("a;b", "c")', "=x; =1"]
)
def test_formula_like_text_is_escaped_and_round_trips(text):
    as_csv, as_xlsx = (
        format_table([{"rater": text}]) for format_table in (format_csv, format_xlsx)
    )
    assert as_csv.splitlines()[1].lstrip(b'"').startswith(b"'")
    assert b"; =" not in as_csv
    assert b"<f>" not in zipfile.ZipFile(io.BytesIO(as_xlsx)).read("xl/worksheets/sheet1.xml")
    for content in (as_csv, as_xlsx):
        assert parse_table(content, "file", ["rater"]) == {2: {"rater": text}}


@pytest.mark.parametrize(("level", "published"), [("ordinal", 0.815), ("interval", 0.849)])
def test_alpha_matches_the_published_example(level, published):
    """Use the example in "Computing Krippendorff's Alpha-Reliability" (2011).

    It has 4 observers, 12 units and missing data.
    """
    observers = ["123321412...", "1233224125.3", ".3332342251.", "12332441251."]
    units = [
        [int(score) for score in unit if score != "."] for unit in zip(*observers, strict=True)
    ]
    assert compute_krippendorff_alpha(units, level) == pytest.approx(published, abs=0.0005)


def test_alpha_is_none_without_paired_scores_or_without_variance():
    assert compute_krippendorff_alpha([]) is None
    assert compute_krippendorff_alpha([[1], [5]]) is None
    assert compute_krippendorff_alpha([[3, 3], [3, 3]]) is None
    assert compute_krippendorff_alpha([[1, 1], [5, 5]]) == 1


@given(st.lists(st.tuples(st.integers(1, 5), st.integers(1, 5)), max_size=20))
def test_rank_correlation_is_the_pearson_correlation_of_ranks_or_none(pairs):
    variables = list(zip(*pairs, strict=True))
    if len(pairs) < 3 or min(len(set(variable)) for variable in variables) == 1:
        assert compute_rank_correlation(pairs) is None
    else:
        expected = np.corrcoef(rankdata(variables, axis=1))[0, 1]
        assert compute_rank_correlation(pairs) == pytest.approx(expected, abs=1e-9)


@pytest.mark.parametrize(
    ("rate_reply", "expected"),
    [
        (lambda true_score, system: true_score, set()),
        (lambda true_score, system: 2, {"is_constant"}),
        (lambda true_score, system: true_score + 2, {"has_large_offset"}),
        (lambda true_score, system: 4 - true_score, {"is_uncorrelated"}),
        (lambda true_score, system: true_score + 2 * (system == 0), {"system_biases"}),
    ],
)
def test_each_outlier_pattern_sets_only_its_own_flag(rate_reply, expected):
    replies = [
        ((system, index), system, 1 + index % 3) for system in range(4) for index in range(6)
    ]
    panel = [
        RaterScore(rater, reply, system, [true_score])
        for rater in "ab"
        for reply, system, true_score in replies
    ]
    own_ratings = [
        RaterScore("c", reply, system, [rate_reply(true_score, system)])
        for reply, system, true_score in replies
    ]
    statistics = compute_rater_statistics(panel + own_ratings)["c"]
    flags = {
        "is_constant": statistics.is_constant,
        "has_large_offset": statistics.has_large_offset,
        "is_uncorrelated": statistics.is_uncorrelated,
        "system_biases": statistics.system_biases,
    }
    assert {name for name, is_set in flags.items() if is_set} == expected
    assert statistics.system_biases in ({}, {0: 2})
