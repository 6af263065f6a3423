"""Text normalization, which makes different spellings of the same speech compare equal."""

import re
import unicodedata
import warnings
from functools import cache
from typing import Any, Literal

_HAN = "\u3007\u3400-\u4dbf\u4e00-\u9fff\U00020000-\U000323af"
_TOKEN = re.compile(rf"[{_HAN}]|[^\W_{_HAN}]+(?:\.\d+)?")
_LONG_NUMBER = re.compile(r"\d{17,}")
"""A number that is too long for Chinese numerals, and is therefore read digit by digit."""


def tokenize_words(text: str) -> list[str]:
    """Split `text` into lower-case words, without punctuation and with numbers as digits.

    Each Chinese character is one word.
    """
    from text_to_num import alpha2digit  # type: ignore[import-untyped]

    text = re.sub(r"['’]|(?<=\d),(?=\d{3})", "", _fold_case_and_script(text)).replace(
        "%", " percent "
    )
    return _TOKEN.findall(alpha2digit(text, "en", threshold=0))


def normalize_chinese(text: str) -> str:
    """Return `text` in simplified, lower-case characters, without punctuation or spaces.

    Numbers are spelled out in Chinese characters.
    """
    import cn2an  # type: ignore[import-untyped]

    digits = str.maketrans("0123456789", "零一二三四五六七八九")
    text = _LONG_NUMBER.sub(lambda number: number[0].translate(digits), _fold_case_and_script(text))
    # cn2an emits a warning for each number that it does not convert.
    with warnings.catch_warnings(action="ignore"):
        spelled = cn2an.transform(text, "an2cn")
    return re.sub(r"[\W_]+", "", spelled).replace("〇", "零")


def normalize_nfkc(text: str) -> str:
    return normalize_unicode("NFKC", text)


def normalize_unicode(form: Literal["NFKC", "NFD"], text: str) -> str:
    """Return `text` in the Unicode normal form `form`.

    The text is processed in chunks, since Python takes quadratic time on a long sequence of
    combining accents.
    """
    if text.isascii():
        return text
    chunks = (text[start : start + 1000] for start in range(0, len(text), 1000))
    return "".join(unicodedata.normalize(form, chunk) for chunk in chunks)


def to_simplified_chinese(text: str) -> str:
    """Convert traditional Chinese characters in `text` to simplified ones."""
    # The converter is native code that accepts neither lone surrogates nor NUL.
    text = re.sub("[\0\ud800-\udfff]", " ", text)
    return text if text.isascii() else str(_load_converter().convert(text))


def _fold_case_and_script(text: str) -> str:
    return to_simplified_chinese(normalize_nfkc(text).lower())


@cache
def _load_converter() -> Any:
    import opencc

    return opencc.OpenCC("t2s")
