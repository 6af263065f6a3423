"""Canonical names of emotions and dialects, which datasets and classifiers label differently."""

from functools import lru_cache

from scoring.common.text_normalization import normalize_nfkc
from scoring.dataset import normalize_name

EMOTIONS = {
    "anger": ("angry", "ang", "生气", "愤怒"),
    "disgust": ("disgusted", "厌恶"),
    "excitement": ("excited",),
    "fear": ("fearful", "恐惧", "害怕"),
    "frustration": ("frustrated",),
    "happiness": ("happy", "hap", "开心", "高兴"),
    "neutral": ("neu", "中立", "中性"),
    "sadness": ("sad", "难过", "悲伤"),
    "surprise": ("surprised", "pleasant_surprise", "吃惊", "惊讶"),
}
DIALECTS = {
    "cantonese": ("粤语", "yue"),
    "henan_dialect": ("河南话", "henan"),
    "mandarin": ("普通话", "cmn"),
    "northeastern_mandarin": ("东北话", "northeastern"),
    "shanghainese": ("上海话", "wuu"),
    "sichuanese": ("四川话", "sichuan"),
}

_CANONICAL_NAMES = {
    normalize_name(alias): name
    for name, aliases in (EMOTIONS | DIALECTS).items()
    for alias in (name, *aliases)
}


@lru_cache(maxsize=1024)
def normalize_label(label: str) -> str:
    """Return the canonical name of `label`, or `label` in lower case if it is unknown.

    Bilingual labels, such as emotion2vec's `生气/angry`, are accepted.
    """
    label = normalize_nfkc(label)
    matches = {_CANONICAL_NAMES.get(normalize_name(part)) for part in label.split("/")} - {None}
    return (matches.pop() if len(matches) == 1 else None) or label.strip(" .。").lower()
