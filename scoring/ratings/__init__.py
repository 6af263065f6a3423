"""Human ratings of a run's replies, stored in the run directory as `ratings.json`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ValidationError

from duplex_sim.atomic_write import write_text_atomically
from duplex_sim.errors import InputError


class Rating(BaseModel, frozen=True):
    """One rater's scores for one sample."""

    sample: str
    rater: str
    marks: dict[str, float]
    """The score for each dimension, from 1 to 5."""
    turn: int | None = None
    """The 1-based turn of the rated reply. None means the reply that the judge grades."""


class _RatingsFile(BaseModel):
    """The schema of `ratings.json`."""

    format: Literal[1] = 1
    ratings: Sequence[Rating]


def write_run_ratings(run_directory: Path, ratings: Sequence[Rating] | None) -> None:
    """Write `ratings.json`, or delete it if `ratings` is None.

    None means that the ratings are still pending. An empty sequence means that they are complete
    and the run has nothing to rate.
    """
    if ratings is not None:
        write_text_atomically(
            run_directory / "ratings.json", _RatingsFile(ratings=ratings).model_dump_json() + "\n"
        )
    else:
        (run_directory / "ratings.json").unlink(missing_ok=True)


def read_run_ratings(run_directory: Path) -> Sequence[Rating] | None:
    """Return the ratings in `run_directory`, or None if they are still pending."""
    try:
        return _RatingsFile.model_validate_json(
            (run_directory / "ratings.json").read_bytes()
        ).ratings
    except FileNotFoundError:
        return None
    except ValidationError as error:
        raise InputError(
            f"The file ratings.json in {run_directory} is damaged, or comes from a newer Duplex "
            "Arena version."
        ) from error
