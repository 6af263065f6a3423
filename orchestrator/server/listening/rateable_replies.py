"""The data about a run's spoken replies that a score job reports to the server.

This module does not access the database.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from pydantic import BaseModel

from scoring.results import Record
from scoring.statistics import Total
from scoring.suite import AnySuite
from scoring.turns.answers import MAX_REPLY_CLIP_S


class RateableReply(BaseModel, frozen=True):
    """The judged reply in one dialogue of a run. It is stored in the database as JSON."""

    sample: str
    """The id of the dialogue."""
    language: str
    turn: int
    """The number of the user turn that the reply answers, counted from 1."""
    span_s: tuple[float, float] | None
    """The reply's start and end in the recording, or None if there is nothing to rate."""
    judge_marks: dict[str, float]
    """The judge's grades by dimension, for comparison with listener ratings."""


def list_rated_metrics(metrics: Iterable[str], dimensions: Sequence[str]) -> list[str]:
    """Return the names in `metrics` that need listener ratings: `final` and the `dimensions`."""
    return [name for name in metrics if name == "final" or name in dimensions]


def select_provisional_metric(metrics: Sequence[str], dimensions: Sequence[str]) -> str:
    """Return the first of `metrics` that needs no listener ratings.

    If all of them need ratings, return the first one.
    """
    rated_metrics = list_rated_metrics(metrics, dimensions)
    return next((name for name in metrics if name not in rated_metrics), metrics[0])


def build_listening_data(
    suite: AnySuite, rows: Sequence[Record], totals: Mapping[str, Total]
) -> dict[str, Any] | None:
    """Return a run's listening data, or None if `suite` has no dimensions that listeners rate.

    The data holds the judged replies, the bootstrap resamples of the provisional metric, and
    whether the scores include listener ratings.
    """
    if not suite.rated_dimensions:
        return None
    provisional_total = totals[select_provisional_metric(list(totals), suite.rated_dimensions)]
    judged_rows = [row for row in rows if "judged_turn" in row]
    return {
        "replies": [
            _build_reply(row, suite.rated_dimensions).model_dump(mode="json") for row in judged_rows
        ],
        "resamples": provisional_total.values.astype("<f4").tobytes(),
        "has_ratings": any(row["heard_by"] == "listeners" for row in judged_rows),
    }


def _build_reply(row: Record, dimensions: Sequence[str]) -> RateableReply:
    span_s = None
    if row["rateable"]:
        start_s, end_s = row["turns"][row["judged_turn"] - 1]["reply_s"]
        span_s = start_s, min(end_s, start_s + MAX_REPLY_CLIP_S)
    grades = {name: row.get(f"judge_{name}") for name in dimensions} | {"score": row.get("score")}
    return RateableReply(
        sample=row["id"],
        language=row["language"],
        turn=row["judged_turn"],
        span_s=span_s,
        judge_marks={name: grade for name, grade in grades.items() if grade is not None},
    )
