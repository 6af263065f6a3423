"""Time intervals on the timeline of a sample or a session."""

from collections.abc import Iterable
from typing import NamedTuple


class Span(NamedTuple):
    """A time interval, in seconds."""

    start_s: float
    end_s: float

    @property
    def length_s(self) -> float:
        return self.end_s - self.start_s

    def shift_by(self, offset_s: float) -> "Span":
        """Return a copy of this span that is `offset_s` seconds later."""
        return Span(self.start_s + offset_s, self.end_s + offset_s)

    def compute_overlap_s(self, other: "Span") -> float:
        """Return the duration of the intersection of this span and `other`."""
        return max(0.0, min(self.end_s, other.end_s) - max(self.start_s, other.start_s))


def merge_spans(spans: Iterable[Span], max_gap_s: float) -> list[Span]:
    """Sort `spans` and merge those that are at most `max_gap_s` seconds apart."""
    merged: list[Span] = []
    for span in sorted(spans):
        if merged and span.start_s - merged[-1].end_s <= max_gap_s:
            merged[-1] = Span(merged[-1].start_s, max(merged[-1].end_s, span.end_s))
        else:
            merged.append(span)
    return merged
