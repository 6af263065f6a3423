"""The schema of `audit.json`.

Rates are percentages, differences are in percentage points, and intervals are 95% confidence
intervals.
"""

import datetime
from typing import Literal

from pydantic import BaseModel, Field, FiniteFloat, ValidationError

from duplex_sim.errors import InputError
from scoring.audit.enums import AuditFinding, PairFamily, PromptCue

RESULT_FILE = "audit.json"


class Estimate(BaseModel, frozen=True):
    """A point estimate and its 95% confidence interval. Each is null if it is unknown."""

    value: FiniteFloat | None
    interval: tuple[FiniteFloat, FiniteFloat] | None

    @property
    def value_text(self) -> str:
        return "–" if self.value is None else f"{self.value:z.1f}"

    @property
    def interval_text(self) -> str:
        return "{:z.1f} to {:z.1f}".format(*self.interval) if self.interval else ""

    def __str__(self) -> str:
        return f"{self.value_text} ({self.interval_text})" if self.interval else self.value_text


class AuditHeadline(BaseModel, frozen=True):
    """The main scores of one pair family, under the most explicit cue that was tested.

    Chance level is 50 for each rate.
    """

    family: PairFamily
    cue: PromptCue
    pairs: int
    pointwise: Estimate
    pairwise: Estimate
    potemkin_rate: Estimate
    """The pointwise error rate where the perception and oracle answers were both correct."""
    coverage: FiniteFloat
    """The lowest percentage of valid answers among the pointwise, perception and oracle probes."""
    finding: AuditFinding
    diagnosis: str = Field(max_length=2000)


class AuditSummary(BaseModel, frozen=True):
    """The part of a judge audit that a leaderboard may show, without any content of the pairs."""

    judge_model: str = Field(max_length=1000)
    date: datetime.date
    dataset_hash: str = Field(max_length=64)
    headlines: list[AuditHeadline] = Field(min_length=1, max_length=len(PairFamily))


class CueScores(BaseModel, frozen=True):
    """The scores of one pair family under one cue."""

    pointwise: Estimate
    pairwise: Estimate
    gap: Estimate
    """Pairwise accuracy minus pointwise accuracy."""
    pointwise_cue_gain: Estimate | None
    """Pointwise accuracy under this cue minus pointwise accuracy without a cue."""
    pairwise_cue_gain: Estimate | None
    """Pairwise accuracy under this cue minus pairwise accuracy without a cue."""
    states: dict[str, Estimate]
    """The percentage of recordings in each state.

    A key has three bits, which show whether the perception, oracle and pointwise answers were
    correct.
    """
    potemkin_rate: Estimate
    """The pointwise error rate where the perception and oracle answers were both correct."""
    first_reply_rate: Estimate
    """The percentage of valid pointwise answers that pick the first reply (position bias)."""
    in_order_rate: Estimate
    """The percentage of valid pairwise answers that keep the presented order (position bias)."""
    same_reply_rate: Estimate
    """The percentage of pairs for which the judge picked the same reply for both recordings."""
    pointwise_coverage: float
    pairwise_coverage: float


class FamilyScores(BaseModel, frozen=True):
    """All scores of one pair family. A `_coverage` field is the percentage of valid answers."""

    pairs: int
    perception: Estimate
    oracle: Estimate
    staged: Estimate
    perception_coverage: float
    oracle_coverage: float
    staged_coverage: float
    cues: dict[PromptCue, CueScores]


class _AuditHeader(BaseModel, frozen=True):
    """The fields of `audit.json` that are needed to read its summary."""

    format: Literal[1] = 1
    summary: AuditSummary


class AuditResult(_AuditHeader, frozen=True):
    """The complete content of `audit.json`."""

    version: str
    dataset: str
    seed: int
    families: dict[PairFamily, FamilyScores]


def parse_summary(content: bytes | str) -> AuditSummary:
    """Return the summary from `content`, the text of an `audit.json` file."""
    try:
        return _AuditHeader.model_validate_json(content).summary
    except ValidationError as error:
        raise InputError(
            f"The file is not an {RESULT_FILE} written by arena audit-judge, or it comes from a "
            "newer Duplex Arena version."
        ) from error
