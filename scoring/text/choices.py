"""Parsing, shuffling and formatting of the options of a multiple-choice question."""

import re
import string
from collections.abc import Iterable, Mapping, Sequence

from duplex_sim.errors import InputError
from scoring.common.cache import compute_cache_key
from scoring.common.text_normalization import normalize_nfkc

LETTERS = tuple(string.ascii_uppercase)
MAX_OPTION_LENGTH = 2_000

_LABEL_PATTERN = r"[(（]?{}(?:[)）][.:]?|[.．:：、])\s*"
"""The regex template for an option label such as "A." or "(A)". Format it with the letter."""


def shuffle_options(options: Iterable[str], seed: int, item_id: str) -> tuple[str, ...]:
    """Return `options` in a pseudorandom order that `seed` and `item_id` determine.

    The result does not depend on the input order or on the Python version.
    """
    return tuple(sorted(options, key=lambda option: compute_cache_key(seed, item_id, option)))


def format_lettered_options(options: Sequence[str]) -> str:
    """Return `options` one per line, with the labels "A.", "B." and so on."""
    return "\n".join(f"{letter}. {text}" for letter, text in zip(LETTERS, options, strict=False))


def split_options(raw_options: object) -> tuple[str, ...]:
    """Return the option texts, without labels, from lettered text, a list or a mapping."""
    if isinstance(raw_options, str):
        options = _split_text(raw_options)
    elif isinstance(raw_options, Mapping):
        options = _sort_by_letter(raw_options)
    elif isinstance(raw_options, list | tuple):
        options = _strip_labels([_get_option_text(option) for option in raw_options])
    else:
        raise InputError(
            f"the options must be text, a list or an object, not {type(raw_options).__name__}"
        )
    if not 2 <= len(options) <= len(LETTERS):
        raise InputError(
            f"the question needs 2 to {len(LETTERS)} options, such as 'A. yes' and 'B. no', but "
            f"has {len(options)}"
        )
    if not all(0 < len(option) <= MAX_OPTION_LENGTH for option in options):
        raise InputError(
            f"one of the options is empty or longer than {MAX_OPTION_LENGTH:,} characters"
        )
    return tuple(options)


def find_gold_index(answer: object, options: Sequence[str]) -> int:
    """Return the index of the option that a dataset's `answer` names by text, letter or both."""
    if not isinstance(answer, str | int | float):
        raise InputError(
            f"the answer must be a letter or an option's text, not {type(answer).__name__}"
        )
    normalized_answer = _normalize_for_comparison(str(answer))
    text_matches, letter_matches = set(), set()
    for index, (letter, option) in enumerate(zip(LETTERS, options, strict=False)):
        text, label = _normalize_for_comparison(option), letter.lower()
        if normalized_answer == text:
            text_matches.add(index)
        prefix = re.match(_LABEL_PATTERN.format(label), normalized_answer)
        if normalized_answer == label or (
            prefix and normalized_answer[prefix.end() :] in ("", text)
        ):
            letter_matches.add(index)
    if isinstance(answer, int) and not text_matches:
        raise InputError(
            f"the answer is the number {answer}, which could be 0-based or 1-based. Use a letter"
        )
    if len(matches := letter_matches | text_matches) != 1:
        quantifier = "more than one" if matches else "none"
        raise InputError(f"the answer {str(answer)[:80]!r} matches {quantifier} of the options")
    return matches.pop()


def _normalize_for_comparison(text: str) -> str:
    return " ".join(normalize_nfkc(text).casefold().split()).rstrip(".。")


def _get_option_text(option: object) -> str:
    if not isinstance(option, str | int | float):
        raise InputError(f"each of the options must be text, not {type(option).__name__}")
    return str(option).strip()


def _sort_by_letter(raw_options: Mapping[object, object]) -> list[str]:
    """Return the option texts of a mapping whose keys are the letters A, B, C and so on."""
    # Parquet gives every row the keys of the row with the most options, and fills them with nulls.
    texts = {
        str(key).strip().upper(): text for key, text in raw_options.items() if text is not None
    }
    letters = LETTERS[: len(texts)]
    if set(texts) != set(letters):
        raise InputError("the keys of the options must be consecutive letters that start at A")
    return [_get_option_text(texts[letter]) for letter in letters]


def _strip_labels(options: list[str]) -> list[str]:
    """Return `options` without their letter labels, or unchanged unless all of them have one."""
    labels = [
        re.match(_LABEL_PATTERN.format(letter), option, re.IGNORECASE)
        for letter, option in zip(LETTERS, options, strict=False)
    ]
    if len(options) > len(LETTERS) or not all(labels):
        return options
    return [label.string[label.end() :] for label in labels if label]


def _split_text(text: str) -> list[str]:
    """Split lettered `text` into options.

    One option per line is tried first, because the text of an option may itself contain "B.".
    """
    lines = [line.strip() for line in text.splitlines() if line.strip()]
    if len(lines) > 1 and (options := _strip_labels(lines)) != lines:
        return options
    options, start = [], None
    for letter in LETTERS:
        label = re.compile(rf"(?<![A-Za-z0-9]){_LABEL_PATTERN.format(letter)}").search(
            text, start or 0
        )
        if not label:
            break
        if start is not None:
            options.append(text[start : label.start()])
        start = label.end()
    return (
        []
        if start is None
        else [option.strip(" \t\r\n,;，；") for option in (*options, text[start:])]
    )
