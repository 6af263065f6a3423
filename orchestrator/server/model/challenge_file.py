"""A parser for challenge files, which organisers write in YAML."""

import re
import unicodedata
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter
from ruamel.yaml import YAML
from ruamel.yaml.error import MarkedYAMLError, YAMLError

from duplex_sim.errors import InputError
from orchestrator.server.model.specs import ChallengeSpec, is_dataset_identifier
from scoring.dataset import validate_value

MAX_YAML_CHARACTERS = 100_000
MAX_YAML_VALUES = 100_000
"""The maximum number of values in a file after its aliases are expanded."""

_OTHER_PARSER_ERRORS = (RecursionError, TypeError, ValueError, OverflowError, AssertionError)
"""Errors that the parser raises for deep nesting, invalid keys or escapes, and unknown versions."""

_BLANK_VALUES = ("", "~", "null")
_LOOK_ALIKE_PATTERN = re.compile(r"^ *(?:- +)?(?:[a-z_]+:?)?([\t\xa0\u3000\uff1a])", re.MULTILINE)
"""Matches a character next to a key that looks like an ASCII space or colon, but is not one."""


def parse_challenge(text: str, base_directory: Path | None = None) -> ChallengeSpec:
    """Parse and validate the YAML `text` of a challenge file.

    If `base_directory` is given, relative dataset paths are resolved against it.
    """
    if len(text) > MAX_YAML_CHARACTERS:
        raise InputError(
            f"The challenge file has {len(text):,} characters. "
            f"The limit is {MAX_YAML_CHARACTERS:,}."
        )
    try:
        # The base loader returns all scalars as strings, and pydantic converts each to its field's
        # type. Therefore `title: no` gives "no" and not False.
        content = _normalize_value(YAML(typ="base", pure=True).load(text), [MAX_YAML_VALUES])
    except (YAMLError, *_OTHER_PARSER_ERRORS) as error:
        raise InputError(
            f"The challenge file is not valid YAML: {_describe_parser_error(error, text)}."
        ) from error
    if not isinstance(content, dict):
        raise InputError(
            "The challenge file must be a YAML mapping with the keys id, title and rounds."
        )
    rounds = content.get("rounds")
    for raw_round in rounds if base_directory and isinstance(rounds, list) else ():
        if (
            isinstance(raw_round, dict)
            and isinstance(path := raw_round.get("dataset"), str)
            and not is_dataset_identifier(path)
        ):
            try:
                raw_round["dataset"] = str(
                    (Path(base_directory or "") / Path(path).expanduser()).absolute()
                )
            except RuntimeError as error:
                raise InputError(
                    f"dataset: {path} refers to an unknown home directory. Use an absolute path."
                ) from error
    return validate_value(TypeAdapter(ChallengeSpec), content)


def _describe_parser_error(error: Exception, text: str) -> str:
    """Return a description of the parser's `error` in `text`, with its line number if known."""
    if isinstance(error, RecursionError):
        return "it is nested too deeply"
    if not (isinstance(error, MarkedYAMLError) and error.problem_mark):
        return str(error)
    cause = f"line {error.problem_mark.line + 1}: {error.problem}"
    # After a character that only looks like an ASCII space or colon, the parser often reports a
    # later line, and its message does not name the character.
    if look_alike := _LOOK_ALIKE_PATTERN.search(text):
        line_number = text.count("\n", 0, look_alike.end()) + 1
        character_name = unicodedata.name(look_alike[1], "tab").lower()
        return (
            f"{cause}. Line {line_number} has a {character_name}, "
            "where YAML needs an ASCII space or colon"
        )
    return cause


def _normalize_value(value: Any, budget: list[int]) -> Any:
    """Return `value` with YAML merge keys (`<<`) applied, and without keys whose value is blank.

    The removed keys get their defaults. `budget` is a list with one element: the number of values
    that may still be expanded.
    """
    budget[0] -= 1
    if budget[0] < 0:
        raise InputError(
            f"The YAML aliases in the challenge file expand to more than {MAX_YAML_VALUES:,} "
            "values. Use fewer nested aliases."
        )
    if isinstance(value, list):
        return [_normalize_value(element, budget) for element in value]
    if isinstance(value, dict):
        fields = {key: child for key, child in value.items() if child not in _BLANK_VALUES}
        if isinstance(parts := fields.get("parts"), dict):
            # A part of a `mix` suite needs only its name, so a blank part is kept.
            fields["parts"] = {
                name: {} if part in _BLANK_VALUES else part for name, part in parts.items()
            }
        # The base loader does not apply merge keys.
        bases = _normalize_value(fields.pop("<<", []), budget)
        merged: dict[str, Any] = {}
        for base in bases if isinstance(bases, list) else [bases]:
            merged = base | merged
        return merged | {key: _normalize_value(child, budget) for key, child in fields.items()}
    return value
