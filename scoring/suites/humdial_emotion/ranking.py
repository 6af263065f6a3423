"""Ranks teams from a table of Track I dimensions that has one row for each team and language."""

from pathlib import Path
from typing import Any

import numpy as np

from duplex_sim.errors import InputError
from scoring.common.languages import detect_language_in_names
from scoring.dataset import Findings
from scoring.suites.humdial_emotion.formula import (
    DIMENSIONS,
    MAX_GRADE,
    MIN_GRADE,
    ScoreWeights,
    average_across_languages,
    compute_language_scores,
)
from scoring.tables.formats import parse_number, read_table
from scoring.tables.ranking import rank_teams

COLUMNS = (
    *(f"t{task}_d{number}" for task in (1, 2) for number in (1, 2, 3)),
    "t3_d1",
    "t3_d2_human",
    "t3_d3_human",
)
"""The table's grade columns, in the order of `DIMENSIONS`."""

DISPLAYED_COLUMNS = ("final", "zh", "en", "provisional", "trajectory", "reasoning")
_MISSING_GRADES = [np.nan] * len(DIMENSIONS)


def rank_track_1(path: Path, weights: ScoreWeights) -> list[dict[str, Any]]:
    """Return the ranked teams of the table at `path`.

    A team that has no row for one of the table's languages has no final score.
    """
    teams = _read_grades(path)
    languages = sorted({language for rows in teams.values() for language in rows})
    scores = {}
    for language in languages:
        table = np.array([rows.get(language, _MISSING_GRADES) for rows in teams.values()])
        scores[language] = compute_language_scores(
            dict(zip(DIMENSIONS, table.T, strict=True)), weights
        )
    overall = average_across_languages(list(scores.values()))
    final_scores = {
        language: language_scores["final"] for language, language_scores in scores.items()
    }
    return rank_teams(list(teams), {"final": overall["final"], **final_scores, **overall})


def _read_grades(path: Path) -> dict[str, dict[str, list[float]]]:
    """Return the grades in the table at `path`, keyed by team and then by language."""
    findings = Findings()
    teams: dict[str, dict[str, list[float]]] = {}
    for line_number, row in read_table(path, ["team", "language", *COLUMNS]).items():
        grades: list[float] = []
        with findings.about(f"line {line_number}"):
            if not row["team"]:
                raise InputError("the team column is empty")
            if (language := detect_language_in_names(row["language"])) is None:
                raise InputError(f"{row['language']!r} is neither en nor zh")
            if teams.setdefault(row["team"], {}).setdefault(language, grades) is not grades:
                raise InputError(f"{row['team']} is listed twice for {language}")
        for column in COLUMNS:
            with findings.about(f"line {line_number}, {column}"):
                if (grade := parse_number(row[column])) < MIN_GRADE or grade > MAX_GRADE:
                    raise InputError(f"{row[column]} is not between {MIN_GRADE} and {MAX_GRADE}")
                grades.append(grade)
    if not teams and not findings.problems:
        findings.problems.append("the table has no rows")
    findings.raise_problems(path)
    return teams
