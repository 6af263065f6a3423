"""Formats metric names and values, identically for the terminal and for reports."""

from collections.abc import Mapping
from decimal import ROUND_HALF_UP, Decimal
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from scoring.results import Result

_DECIMAL_PLACES = {"js_distance": 3, "backchannels_per_s": 3, "relevance": 2}
_PROPER_NAMES = "BERTScore BLEU DNSMOS EmoAlign F1 METEOR SemSim UAR VES WER"
_SPELLINGS = {name.lower(): name for name in _PROPER_NAMES.split()}


def format_metric_title(metric: str) -> str:
    """Return the display title of `metric`, such as "Stop latency" for `stop_latency_s`."""
    task, _, name = metric.rpartition(".")
    words = name.replace("_per_s", "_per_second").removesuffix("_s").replace("_", " ")
    words = " ".join(_SPELLINGS.get(word, word) for word in words.split())
    words = words.replace("rouge l", "ROUGE-L")
    return f"{task} {words}" if task else words[:1].upper() + words[1:]


def format_conditions(result: Result) -> str:
    """Return a short description of the rules, timing and judge that produced `result`."""
    provenance = result.provenance
    judge = "no judge" if provenance.judge == "none" else f"{provenance.judge} judge"
    if provenance.mode == "duplex":
        return f"{provenance.rules} rules, {provenance.timing} timing, {judge}"
    return f"{result.suite}, {judge}"


def format_not_computed_notes(reasons: Mapping[str, str]) -> list[str]:
    """Return one sentence for each distinct reason, with the metrics that it applies to."""
    return [
        f"Not computed: {', '.join(name for name in reasons if reasons[name] == reason)}, "
        f"because {reason}."
        for reason in dict.fromkeys(reasons.values())
    ]


def format_metric(metric: str, value: float | None) -> str:
    """Return `value` rounded for `metric`, with its unit, or a dash if it is unknown."""
    if value is None:
        return "–"
    is_duration = metric.endswith("_s") and not metric.endswith("_per_s")
    return _format_numbers(metric, value)[0] + " s" * is_duration


def format_interval(metric: str, interval: tuple[float, float] | None) -> str:
    return " to ".join(_format_numbers(metric, *interval)) if interval else "–"


def _format_numbers(metric: str, *values: float) -> list[str]:
    """Round `values` to the precision of `metric`.

    As in the published tables, halves round up, and grades from 1 to 5 have two decimals.
    """
    default_decimal_places = (
        3 if metric.endswith("_s") else 2 if all(1 <= value <= 5 for value in values) else 1
    )
    step = Decimal(10) ** -_DECIMAL_PLACES.get(metric.rpartition(".")[2], default_decimal_places)
    return [str(Decimal(repr(value)).quantize(step, ROUND_HALF_UP) + 0) for value in values]
