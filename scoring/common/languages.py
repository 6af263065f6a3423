"""Detection of the benchmarks' two languages, English and Chinese, from names and from text."""

import re
from typing import Literal

from scoring.common.text_normalization import normalize_nfkc

type Language = Literal["en", "zh"]

_LANGUAGE_BY_NAME: dict[str, Language] = {
    "en": "en",
    "english": "en",
    "zh": "zh",
    "cn": "zh",
    "chinese": "zh",
    "mandarin": "zh",
}
_HAN = re.compile(r"[\u3400-\u9fff\uf900-\ufaff]")
_LATIN_WORD = re.compile(r"[A-Za-z]+(?:['’][A-Za-z]+)*")
_OTHER_LETTER = re.compile(r"[^\W\d_\u0000-\u024f\u3400-\u9fff\uf900-\ufaff]")


def detect_language_in_names(*names: str) -> Language | None:
    """Return the language of the first of `names` that contains exactly one language, or None.

    Examples of such names are `cn_test_nondev` and `en-US`.
    """
    for name in names:
        languages = {
            _LANGUAGE_BY_NAME.get(word)
            for word in re.findall("[a-z]+", normalize_nfkc(name).lower())
        } - {None}
        if len(languages) == 1:
            return languages.pop()
    return None


def detect_text_language(text: str) -> Language | None:
    """Return the language of the dominant writing system in `text`.

    A Chinese character counts as much as a word, and all Latin script counts as English. Return
    None for text in another script or with no words.
    """
    han_count, latin_count, other_count = (
        len(pattern.findall(text)) for pattern in (_HAN, _LATIN_WORD, _OTHER_LETTER)
    )
    if other_count >= max(han_count, latin_count):
        return None
    return "zh" if han_count >= latin_count else "en"
