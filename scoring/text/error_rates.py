"""Word and character error rates (WER and CER), as counts that can be summed over a dataset."""

from collections.abc import Sequence
from dataclasses import dataclass

from scoring.common.text_normalization import normalize_chinese, tokenize_words


@dataclass(frozen=True)
class EditCounts:
    """The edit distance between a reference and a hypothesis, and the length of the reference."""

    edit_count: int = 0
    """The total number of substitutions, deletions and insertions."""
    reference_length: int = 0
    """The number of words or characters in the reference."""

    @property
    def rate(self) -> float | None:
        """The error rate, or None for an empty reference. Insertions can raise it above 1."""
        return self.edit_count / self.reference_length if self.reference_length else None


def count_word_edits(reference: str, hypothesis: str) -> EditCounts:
    """Return the word-level edit counts after normalizing both texts."""
    return _count_edits(tokenize_words(reference), tokenize_words(hypothesis))


def count_character_edits(reference: str, hypothesis: str) -> EditCounts:
    """Return the character-level edit counts after normalizing both texts."""
    return _count_edits(normalize_chinese(reference), normalize_chinese(hypothesis))


def _count_edits(reference: Sequence[str], hypothesis: Sequence[str]) -> EditCounts:
    import jiwer

    counts = jiwer.process_words(" ".join(reference), " ".join(hypothesis))
    return EditCounts(counts.substitutions + counts.deletions + counts.insertions, len(reference))
