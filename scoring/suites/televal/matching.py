"""Tests whether a reply contains a reference answer.

A reference is a text, a list of which any member must match, or a tuple of which all members must
match.
"""

import unicodedata
from contextlib import suppress
from functools import lru_cache
from typing import Any

from duplex_sim.errors import InputError
from scoring.common.text_normalization import normalize_unicode
from scoring.dataset import parse_json
from scoring.records import to_text

type ReferenceAnswer = Any
"""A text, a list of alternative references, or `{"all": [...]}` for references that are all
required.
"""

MAX_NESTING_DEPTH = 20


def decode_json_text(value: object) -> object:
    """Parse `value` if it is a JSON string, which is how the Parquet files store lists.

    Numbers remain strings, so that 3.10 does not become 3.1.
    """
    if isinstance(value, str) and value.lstrip().startswith(("[", "{", '"')):
        with suppress(InputError):
            return parse_json(value, parse_int=str, parse_float=str)
    return value


def read_reference(value: object) -> ReferenceAnswer | None:
    """Return the reference in `value`, or None if it has no usable text.

    Texts without tokens are removed, because every reply would match them.
    """
    return _parse_reference(decode_json_text(value), MAX_NESTING_DEPTH)


def _parse_reference(value: object, remaining_depth: int) -> ReferenceAnswer | None:
    if not remaining_depth:
        raise InputError(f"its answer is nested more than {MAX_NESTING_DEPTH} levels deep")
    if isinstance(value, str | int | float | None):
        return text if tokenize(text := to_text(value)) else None
    is_tuple = isinstance(value, dict) and bool(value.get("__tuple__"))
    members = value.get("items") if is_tuple and isinstance(value, dict) else value
    if not isinstance(members, list):
        raise InputError('its answer is not a text, a list or {"__tuple__": true, "items": […]}')
    if not (
        usable_members := [
            usable_member
            for member in members
            if (usable_member := _parse_reference(member, remaining_depth - 1))
        ]
    ):
        return None
    return {"all": usable_members} if is_tuple else usable_members


def matches_reference(reference: ReferenceAnswer, reply: str) -> bool:
    """Return whether `reply` contains the token sequences that `reference` requires."""
    reply_tokens = _join_tokens(reply)

    def is_in_reply(part: ReferenceAnswer) -> bool:
        if isinstance(part, str):
            return _join_tokens(part) in reply_tokens
        return (
            all(map(is_in_reply, part["all"]))
            if isinstance(part, dict)
            else any(map(is_in_reply, part))
        )

    return is_in_reply(reference)


def format_reference(reference: ReferenceAnswer, is_nested: bool = False) -> str:
    """Return `reference` as text, with "and" and "or" between its members."""
    if isinstance(reference, str):
        return reference
    conjunction, members = (
        (" and ", reference["all"]) if isinstance(reference, dict) else (" or ", reference)
    )
    text = conjunction.join(format_reference(member, is_nested=True) for member in members)
    return f"({text})" if is_nested and len(members) > 1 else text


def tokenize(text: str) -> list[str]:
    """Split `text` into lowercase tokens.

    A token is a Chinese character, a symbol, or a sequence of other letters, digits and combining
    marks.
    """
    return "".join(map(_delimit_character, normalize_unicode("NFD", text).lower())).split()


def _join_tokens(text: str) -> str:
    """Return the tokens of `text` with a space around each, so that only whole tokens match."""
    return f" {' '.join(tokenize(text))} "


@lru_cache(maxsize=2**14)
def _delimit_character(character: str) -> str:
    """Surround a single-character token with spaces, and replace a separator with a space."""
    category = unicodedata.category(character)[0]
    if category == "S" or character == "〇" or unicodedata.name(character, "").startswith("CJK"):
        return f" {character} "
    return character if category in "LNM" else " "
