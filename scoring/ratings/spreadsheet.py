"""Parsing of rating spreadsheets, with one row per rater and reply and one column per dimension."""

import math
import unicodedata
from collections.abc import Mapping, Sequence
from enum import StrEnum
from pathlib import Path

from duplex_sim.errors import InputError
from scoring.dataset import Findings
from scoring.ratings import Rating
from scoring.tables.formats import Rows, parse_number, read_table

MIN_RATING, MAX_RATING = 1, 5
MAX_RATER_NAME_LENGTH = 100


class RatingStatus(StrEnum):
    """The status column of ratings exported by a server. Only counted rows are imported again."""

    COUNTED = "counted"
    EXCLUDED = "excluded"
    VOID = "void"


def read_ratings(path: Path, dimensions: Sequence[str]) -> list[Rating]:
    """Return the ratings of one run from the spreadsheet at `path`."""
    if not dimensions:
        raise InputError("The run's suite takes no ratings, because it has no rating dimensions.")
    rows = read_table(path, ["sample", "rater", *dimensions], ["turn", "entry", "status"])
    findings, ratings = Findings(), {}
    scores_by_line = parse_rating_rows(rows, dimensions, findings)
    if len({rows[line]["entry"] for line in scores_by_line}) > 1:
        raise InputError(
            f"{path} has ratings of several submissions in its entry column. Keep only the rows of "
            "this run."
        )
    for line, scores in scores_by_line.items():
        with findings.about(f"line {line}"):
            row = rows[line]
            if not row["sample"]:
                raise InputError("the sample column is empty")
            if (key := (row["sample"], normalize_rater_name(row["rater"]))) in ratings:
                raise InputError(f"{row['rater']} has rated {row['sample']} on an earlier line")
            turn = parse_positive_integer(row["turn"], "turn") if row["turn"] else None
            ratings[key] = Rating(sample=row["sample"], rater=row["rater"], marks=scores, turn=turn)
    findings.raise_problems(path)
    return list(ratings.values())


def parse_rating_rows(
    rows: Rows, dimensions: Sequence[str], findings: Findings
) -> dict[int, dict[str, float]]:
    """Return the scores of each row by line number, and add any errors to `findings`.

    A row without any score has not been rated yet, and is skipped.
    """
    scores_by_line = {}
    for line, row in rows.items():
        with findings.about(f"line {line}"):
            if scores := _parse_row_scores(row, dimensions):
                scores_by_line[line] = scores
    if not scores_by_line and not findings.problems:
        findings.problems.append("the table contains no ratings")
    return scores_by_line


def parse_positive_integer(cell: str, column: str) -> int:
    """Parse `cell` as a positive integer. `column` names the cell in the error message."""
    number = parse_number(cell)
    if not (number.is_integer() and 1 <= number < 2**31):
        raise InputError(f"{column} is {cell!r}, and must be a whole number from 1")
    return int(number)


def normalize_rater_name(name: str) -> str:
    """Return `name` normalized for case, whitespace, character width and invisible characters.

    A name that was pasted, or that starts a file, often contains a zero-width character.
    """
    normalized = unicodedata.normalize("NFKC", name).casefold()
    return " ".join(
        "".join(
            character for character in normalized if unicodedata.category(character) != "Cf"
        ).split()
    )


def _parse_row_scores(row: Mapping[str, str], dimensions: Sequence[str]) -> dict[str, float]:
    """Return the validated scores of `row`, or an empty dict if it is unrated or not counted."""
    status = row["status"].lower() or RatingStatus.COUNTED
    if status not in list(RatingStatus):
        raise InputError(
            f"status is {row['status']!r}, and must be one of: {', '.join(RatingStatus)}"
        )
    scores = {name: parse_number(row[name]) for name in dimensions}
    if status != RatingStatus.COUNTED or all(map(math.isnan, scores.values())):
        return {}
    for name, score in scores.items():
        if not MIN_RATING <= score <= MAX_RATING:
            cell_text = row[name] or "empty"
            raise InputError(f"{name} is {cell_text}, and must be {MIN_RATING} to {MAX_RATING}")
    rater = row["rater"]
    if (
        len(rater) > MAX_RATER_NAME_LENGTH
        or not normalize_rater_name(rater)
        or "Cc" in map(unicodedata.category, rater)
    ):
        raise InputError(
            "the rater column must contain a rater's name, on one line of at most "
            f"{MAX_RATER_NAME_LENGTH} characters"
        )
    return scores
