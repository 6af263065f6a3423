"""BLEU, ROUGE-L and METEOR between an English reference and a reply, each from 0 to 1.

NLTK takes a second to import, so each function imports it on first use.
"""

from functools import cache
from typing import Any

from duplex_sim.errors import InputError

WORDNET_VERSION = "3.0"


def compute_bleu(reference: str, reply: str) -> float:
    """Return sentence BLEU-4 on lower-cased NLTK tokens, with smoothing method 1."""
    from nltk.translate.bleu_score import SmoothingFunction, sentence_bleu

    smoothing = SmoothingFunction().method1
    return float(
        sentence_bleu(
            [_tokenize_text(reference)], _tokenize_text(reply), smoothing_function=smoothing
        )
    )


def compute_rouge_l(reference: str, reply: str) -> float:
    """Return the ROUGE-L F-measure, without stemming."""
    from rouge_score.rouge_scorer import RougeScorer

    return float(RougeScorer(["rougeL"]).score(reference, reply)["rougeL"].fmeasure)


def compute_meteor(reference: str, reply: str) -> float:
    """Return METEOR on lower-cased words split at whitespace. WordNet is always required."""
    from nltk.translate.meteor_score import single_meteor_score

    return float(single_meteor_score(reference.split(), reply.split(), wordnet=load_wordnet()))


@cache
def load_wordnet() -> Any:
    """Return NLTK's WordNet corpus, or raise `InputError` if `WORDNET_VERSION` is not installed."""
    from nltk.corpus import wordnet

    try:
        version = wordnet.get_version()
    except LookupError:
        version = None
    if version != WORDNET_VERSION:
        raise InputError(
            f"METEOR needs WordNet {WORDNET_VERSION}. Run `python -m nltk.downloader wordnet`, or "
            "set NLTK_DATA to a directory that contains it."
        )
    return wordnet


def _tokenize_text(text: str) -> list[str]:
    """Tokenize `text` like NLTK's `word_tokenize`, without its downloadable abbreviation list."""
    sentence_tokenizer, word_tokenizer = _create_tokenizers()
    sentences = sentence_tokenizer.tokenize(" ".join(text.lower().split()))
    return [token for sentence in sentences for token in word_tokenizer.tokenize(sentence)]


@cache
def _create_tokenizers() -> tuple[Any, Any]:
    from nltk.tokenize import NLTKWordTokenizer, PunktSentenceTokenizer

    return PunktSentenceTokenizer(), NLTKWordTokenizer()
