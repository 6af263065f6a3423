"""Detects a reply that lists guesses, by testing it against the answers of other questions.

A real answer rarely contains the answers of unrelated questions. A fixed list of guesses can score
well only if it contains many of them.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from scoring.suites.televal.matching import ReferenceAnswer, tokenize

MAX_OTHER_ANSWER_COUNT = 2
MAX_OTHER_ANSWER_FRACTION = 0.05
"""A reply lists guesses if it contains more answers of other questions than both limits allow.

The fraction is relative to the number of distinct answers. The limits are above zero because a long
reply contains a few answers by chance.
"""

type Tokens = tuple[str, ...]


class Item(NamedTuple):
    """A question that is graded by string matching."""

    dataset: str
    reference: ReferenceAnswer


class AnswerIndex:
    """The distinct reference answers of a run, indexed by their texts."""

    def __init__(self, items: Iterable[Item]) -> None:
        self._answers_by_text: defaultdict[Tokens, set[frozenset[Tokens]]] = defaultdict(set)
        self._datasets_by_answer: defaultdict[frozenset[Tokens], set[str]] = defaultdict(set)
        self._lengths_by_first_token: defaultdict[str, set[int]] = defaultdict(set)
        for item in items:
            answer = frozenset(_iter_texts(item.reference))
            self._datasets_by_answer[answer].add(item.dataset)
            for text in answer:
                self._answers_by_text[text].add(answer)
                self._lengths_by_first_token[text[0]].add(len(text))
        self._answer_counts = Counter(
            dataset for datasets in self._datasets_by_answer.values() for dataset in datasets
        )

    def count_guesses(self, item: Item, question: str, reply: str) -> int:
        """Return how many other answers `reply` lists, or 0 if chance could explain their number.

        Texts that occur in `question` or in the item's own reference are not guesses. The limits
        apply to the item's dataset, and to all datasets together.
        """
        own_texts = self._find_texts(tuple(tokenize(question))).union(
            *map(self._find_texts, _iter_texts(item.reference))
        )
        other_texts = self._find_texts(tuple(tokenize(reply))) - own_texts
        answers = {answer for text in other_texts for answer in self._answers_by_text[text]}
        same_dataset_count = sum(
            item.dataset in self._datasets_by_answer[answer] for answer in answers
        )
        lists_guesses = len(other_texts) > MAX_OTHER_ANSWER_COUNT and any(
            count > max(MAX_OTHER_ANSWER_COUNT, MAX_OTHER_ANSWER_FRACTION * total)
            for count, total in (
                (same_dataset_count, self._answer_counts[item.dataset]),
                (len(answers), len(self._datasets_by_answer)),
            )
        )
        return len(answers) if lists_guesses else 0

    def _find_texts(self, tokens: Tokens) -> set[Tokens]:
        """Return the reference texts that occur in `tokens`."""
        return {
            text
            for start, token in enumerate(tokens)
            for length in self._lengths_by_first_token.get(token, ())
            if (text := tokens[start : start + length]) in self._answers_by_text
        }


def _iter_texts(reference: ReferenceAnswer) -> Iterator[Tokens]:
    """Yield the tokens of every text in `reference`, at any depth."""
    if isinstance(reference, str):
        yield tuple(tokenize(reference))
        return
    for member in reference["all"] if isinstance(reference, dict) else reference:
        yield from _iter_texts(member)
