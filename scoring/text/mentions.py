"""Detection of the spans in which a reply mentions an option, by its letter or by its text."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache

from scoring.common.text_normalization import normalize_nfkc, to_simplified_chinese
from scoring.text.choices import LETTERS

CONTEXT_CHARACTERS = 80
"""The number of characters examined around a mention. The limit keeps parsing time linear."""

# This matches a standalone letter, but not one in a word or in "I'd", "e.g.", "B-flat" or "<b>".
_LETTER = re.compile(
    r"(?<![A-Za-z0-9])(?<![A-Za-z]['.])[A-Za-z](?![A-Za-z0-9>]|['-][a-z]|\.[A-Za-z]\.)"
)
_ORDINAL_WORDS = "first second third fourth fifth sixth seventh eighth ninth tenth"
_ORDINAL_NUMERALS = "1st 2nd 3rd 4th 5th 6th 7th 8th 9th 10th"
_CARDINAL_WORDS = "one two three four five six seven eight nine ten"
_CARDINAL_NUMERALS = "1 2 3 4 5 6 7 8 9 10"
_CHINESE_NUMERALS = "一 二 三 四 五 六 七 八 九 十"
_INDEX_BY_NUMBER = {
    number: index
    for numbers in (
        _ORDINAL_WORDS,
        _ORDINAL_NUMERALS,
        _CARDINAL_WORDS,
        _CARDINAL_NUMERALS,
        _CHINESE_NUMERALS,
    )
    for index, number in enumerate(numbers.split())
}
_ANY_ORDINAL = f"{_ORDINAL_WORDS} {_ORDINAL_NUMERALS}".replace(" ", "|")
_ANY_CARDINAL = f"{_CARDINAL_WORDS} {_CARDINAL_NUMERALS}".replace(" ", "|")
_ANY_CHINESE_NUMBER = f"{_CHINESE_NUMERALS} {_CARDINAL_NUMERALS}".replace(" ", "|")
# "第二个" followed by a noun, as in "第二个人" (the second person), does not refer to an option.
_OPTION_NUMBER = re.compile(
    rf"(?:\bthe |^)({_ANY_ORDINAL}) (?:option|choice|answer|one)\b"
    rf"|\b(?:option|choice) (?:number )?({_ANY_CARDINAL})\b(?!\.\d)"
    rf"|第 ?({_ANY_CHINESE_NUMBER}) ?(?:个?选?项|个答案|个(?=\W|\Z|[吧啊呀是更最对]|正确|不对|错))"
    rf"|选项 ?({_ANY_CHINESE_NUMBER})(?![\d般定样共直些]|\.\d)"
)
_WORD_START = re.compile(r"(?<![a-z0-9])(?<!\d\.)")
_WORD_END = re.compile(r"(?![a-z0-9]|\.\d)")
# The option "No" needs a stricter boundary, because "I have no idea" does not choose it.
_WORD_NO_END = re.compile(_WORD_END.pattern + r"(?! (?!because|since)[a-z])")
_NOUN_BEFORE_LETTER = re.compile(r"(\b(speaker|person|plan|vitamin) |说话人|维生素|小)\Z", re.I)
_SYMBOL_REPLACEMENTS = str.maketrans(
    dict(zip("‘’“”「」【】[]_", '\'\'""""()() ', strict=True))
    | dict.fromkeys("✓✔✅", " is correct ")
    | dict.fromkeys("✗✘❌", " is wrong ")
)
_NEXT_WORD = re.compile(r" [\"'(]?[A-Za-z0-9]")
_WORD_THAT_CANNOT_FOLLOW_ARTICLE = re.compile(
    r" (is|isn't|because|since|as|and|or|but|seems|fits|matches|describes|does|doesn't"
    r"|the|this|it|(reason|explanation)(?=:))\b",
    re.I,
)
_ARTICLE = re.compile("^(an?|the) ")
_SENTENCE_START = re.compile(r"(^|[.!?:\n])[ \"'(-]*\Z")
_OPTION_WORD = re.compile(r"(option|choice|letter) \Z", re.I)
_BETWEEN_LETTER_AND_TEXT = re.compile(r"\W{0,6}")


@dataclass(frozen=True)
class Mention:
    """A span of the normalized reply that refers to one option."""

    option_index: int
    start: int
    end: int
    by_letter: bool
    """Whether the span has the option's letter or number, rather than only its text."""


def normalize_reply(text: str) -> str:
    """Return `text` in half-width and simplified characters, without Markdown or LaTeX.

    Repeated spaces and blank lines are collapsed.
    """
    text = to_simplified_chinese(normalize_nfkc(text)).replace("\\boxed", " answer: ")
    text = re.sub(r"\\(text|math)[a-z]{0,4}|[*`#${}\\]", "", text)
    text = text.translate(_SYMBOL_REPLACEMENTS)
    return "\n".join(" ".join(words) for line in text.splitlines() if (words := line.split()))


def find_mentions(text: str, options: Sequence[str], aliases: Mapping[str, str]) -> list[Mention]:
    """Return the mentions of `options` in `text`, which `normalize_reply` has processed, in order.

    A letter next to the text of the same option, as in "B. anger", is a single mention.
    """
    candidates = list(_find_candidates(text, options, aliases))
    mentions: list[Mention] = []
    for mention, following in zip(candidates, [*candidates[1:], None], strict=False):
        if mentions and _are_letter_and_text(text, mentions[-1], mention):
            mentions[-1] = replace(mentions[-1], end=mention.end, by_letter=True)
        elif not _is_ordinary_word(text, mention) or (
            following and _are_letter_and_text(text, mention, following)
        ):
            mentions.append(mention)
    return mentions


def _find_candidates(
    text: str, options: Sequence[str], aliases: Mapping[str, str]
) -> Iterator[Mention]:
    """Yield the non-overlapping matches of option texts, aliases, letters and numbers in order."""
    indices_by_name = defaultdict(set)
    for index, option in enumerate(options):
        for name in (option, *(alias for alias, target in aliases.items() if target == option)):
            indices_by_name[_normalize_option(name)].add(index)
    for name, indices in list(indices_by_name.items()):
        indices_by_name.setdefault(_ARTICLE.sub("", name), indices)
    # Substring search is used, because compiling a regex of the options would take longer than the
    # rest of the parsing.
    lowercase_text = _lowercase_text(text)
    candidates = [
        Mention(min(indices), start, start + len(name), by_letter=False)
        for name, indices in indices_by_name.items()
        if len(indices) == 1 and name.upper() not in ("", *LETTERS)
        for start in _find_offsets(name, lowercase_text)
    ]
    for match in _LETTER.finditer(text):
        candidates.append(Mention(LETTERS.index(match[0].upper()), *match.span(), by_letter=True))
    for match in _OPTION_NUMBER.finditer(lowercase_text):
        index = _INDEX_BY_NUMBER[next(filter(None, match.groups()))]
        candidates.append(Mention(index, *match.span(), by_letter=True))
    end = 0
    # The longest match at an offset wins, so that the "A" of the option "A sigh" is not read as a
    # letter.
    for mention in sorted(candidates, key=lambda candidate: (candidate.start, -candidate.end)):
        if mention.start >= end and mention.option_index < len(options):
            end = mention.end
            yield mention


def _find_offsets(name: str, text: str) -> Iterator[int]:
    """Yield each offset at which `name` occurs in `text` as whole words or a whole number."""
    end_pattern = _WORD_NO_END if name == "no" else _WORD_END
    start = -1
    while (start := text.find(name, start + 1)) >= 0:
        if (not name[0].isascii() or _WORD_START.match(text, start)) and (
            not name[-1].isascii() or end_pattern.match(text, start + len(name))
        ):
            yield start


@lru_cache(maxsize=1024)
def _normalize_option(option: str) -> str:
    """Return `option` in the form in which it is searched for in a reply."""
    return _lowercase_text(normalize_reply(option)).strip(" .。!?")


def _lowercase_text(text: str) -> str:
    """Return `text` in lower case with the same length.

    İ is replaced first, because it is the only character whose lower case has two characters.
    """
    return text.replace("İ", "i").lower()


def _are_letter_and_text(text: str, first: Mention, second: Mention) -> bool:
    """Return whether two mentions are the adjacent letter and text of the same option."""
    return (
        first.option_index == second.option_index
        and first.by_letter != second.by_letter
        and bool(_BETWEEN_LETTER_AND_TEXT.fullmatch(text, first.end, second.start))
    )


def _is_ordinary_word(text: str, mention: Mention) -> bool:
    """Return whether a letter is the article "a", the pronoun "I" or a name like "speaker B"."""
    letter = text[mention.start : mention.end]
    before = text[max(0, mention.start - CONTEXT_CHARACTERS) : mention.start]
    if mention.by_letter and _NOUN_BEFORE_LETTER.search(before):
        return True
    if letter not in ("A", "a", "I", "i") or not _NEXT_WORD.match(text, mention.end):
        return False
    if _WORD_THAT_CANNOT_FOLLOW_ARTICLE.match(text, mention.end) or _OPTION_WORD.search(before):
        return False
    return letter != "A" or bool(_SENTENCE_START.search(before))
