"""Prompts for multiple-choice questions, and grading of the replies."""

from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any

from pydantic import JsonValue

from scoring.measures import Measure
from scoring.results import Record
from scoring.text.choice_parser import parse_choice
from scoring.text.choices import LETTERS, format_lettered_options
from scoring.turns.answers import Answer
from scoring.turns.grade_table import PERCENT_BOUNDS

CHOICE_MEASURES = {"success": Measure.rate("success"), "unparsed": Measure.rate("unparsed")}
CHANCE_MEASURE = Measure(
    lambda row: 100 / row["option_count"] if "option_count" in row else None, bounds=PERCENT_BOUNDS
)
"""The accuracy of uniform random guessing, in percent."""


def format_choice_prompt(template: Path, options: Sequence[str], **texts: str) -> str:
    """Fill the placeholders of the file `template`: `{options}`, `{last_letter}` and `texts`."""
    last_letter = LETTERS[len(options) - 1]
    return read_prompt(template).format(
        options=format_lettered_options(options), last_letter=last_letter, **texts
    )


def create_choice_gold(options: Sequence[str], answer: int) -> dict[str, JsonValue]:
    """Return the `Dialogue.gold` that `grade_choice` needs.

    `options` are in the order shown to the agent, and `answer` is the index of the correct one.
    """
    return {"options": list(options), "answer": answer}


def grade_choice(
    answer: Answer, question: str = "", aliases: Mapping[str, str] | None = None
) -> Record:
    """Return the row fields for the option that the last reply of `answer` chooses.

    A failed session or a reply that cannot be parsed is incorrect, and its `chosen` is None.
    """
    gold: Mapping[str, Any] = answer.dialogue.gold
    options, correct_index = gold["options"], gold["answer"]
    index = parse_choice(answer.text(), options, question, aliases)

    def format_option(index: int) -> str:
        return f"{LETTERS[index]} ({options[index]})" if options[index] else LETTERS[index]

    reason = "It chose no one option" if index is None else f"It chose {format_option(index)}"
    return {
        "success": index == correct_index,
        "reason": reason
        + (
            "."
            if index == correct_index
            else f", and the answer is {format_option(correct_index)}."
        ),
        "unparsed": index is None and answer.log.fault is None,
        "expected": options[correct_index] or LETTERS[correct_index],
        "chosen": None if index is None else options[index] or LETTERS[index],
        "option_count": len(options),
    }


@cache
def read_prompt(template: Path) -> str:
    return template.read_text("utf-8").strip()
