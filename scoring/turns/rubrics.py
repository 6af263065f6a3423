"""Rubrics, which define the prompt and the scales on which a judge grades an answer."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import pairwise
from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, Field, JsonValue, WithJsonSchema, create_model

from duplex_sim.audio import Audio
from scoring.judge import Question
from scoring.judge.prompt import encode_escaped_json
from scoring.results import Record
from scoring.turns.answers import truncate_middle

MAX_JUDGED_CHARACTERS = 3_000
"""The limit on each text in the judge's input."""

MAX_JUDGED_BYTES = 24_000
"""The size limit of the judge's whole input, as escaped JSON.

A token is at least one byte, so no agent can overflow a judge's context of 32,768 tokens.
"""


@dataclass(frozen=True)
class Case:
    """The judge's input for one answer. It is escaped and kept separate from the instructions."""

    data: Mapping[str, JsonValue]
    audio: Sequence[Audio] = ()


@dataclass(frozen=True)
class Grade:
    """A judge's scores for one answer."""

    marks: Mapping[str, float]
    """The score on each scale of the rubric."""
    reason: str
    judgement: str
    """The path of the file that holds the judge's prompt and reply."""

    def to_row_fields(self) -> Record:
        """Return the scores, the reason and the path of the judgement as fields of a row."""
        return {**self.marks, "judge_reason": self.reason, "judgement": self.judgement}


@dataclass(frozen=True)
class Rubric:
    """A judge's instructions, in the file `prompt`, and the scales on which it grades."""

    prompt: Path
    scales: Mapping[str, Sequence[int]]
    """The allowed scores of each dimension, in ascending order."""

    def build_question(self, case: Case) -> Question:
        """Return the question for `case`, with its texts truncated to fit the size limits."""
        for max_characters in range(MAX_JUDGED_CHARACTERS, 0, -MAX_JUDGED_CHARACTERS // 30):
            data = {
                name: _truncate_strings(value, max_characters) for name, value in case.data.items()
            }
            if len(encode_escaped_json(data).encode()) <= MAX_JUDGED_BYTES:
                break
        return Question(self._instructions, data, case.audio)

    @cached_property
    def reply_type(self) -> type[BaseModel]:
        """The model of the judge's reply. A missing or out-of-range score causes a retry."""
        score_fields: dict[str, Any] = {
            name: Annotated[
                float,
                Field(ge=scale[0], le=scale[-1]),
                AfterValidator(partial(_snap_to_scale, scale)),
                WithJsonSchema({"type": "integer", "enum": list(scale)}),
            ]
            for name, scale in self.scales.items()
        }
        return create_model("Marks", reason=str, **score_fields)

    @cached_property
    def _instructions(self) -> str:
        return self.prompt.read_text("utf-8")


def _snap_to_scale(scale: Sequence[int], score: float) -> float:
    """Round `score` down if it lies in a gap of `scale`, such as 4 on the scale 1, 3, 5.

    A value between consecutive integers, such as 4.5 on the scale 1 to 5, is kept.
    """
    lower_bounds = (low for low, high in pairwise(scale) if high - low > 1 and low < score < high)
    return float(next(lower_bounds, score))


def _truncate_strings(value: JsonValue, max_characters: int) -> JsonValue:
    if isinstance(value, dict):
        return {name: _truncate_strings(item, max_characters) for name, item in value.items()}
    if isinstance(value, list):
        return [_truncate_strings(item, max_characters) for item in value]
    return truncate_middle(value, max_characters) if isinstance(value, str) else value
