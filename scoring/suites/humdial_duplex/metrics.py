"""Aggregation of per-scenario means into HumDial's metrics."""

from collections.abc import Sequence

import numpy as np

from scoring.common.delay_anchors import DelayAnchors
from scoring.common.enums import Rules
from scoring.statistics import FloatArray, Tally, Total, average_known
from scoring.suites.humdial_duplex.formula import compute_delay_score, compute_final_score

INTERRUPTION_CATEGORIES = [["follow_up"], ["negation"], ["repetition"], ["topic_switch"], ["stop"]]
REJECTION_CATEGORIES = [
    ["backchannel"],
    ["pause"],
    ["third_party_before", "third_party_after"],
    ["directed_at_others"],
]
"""Each inner list holds the scenarios of one category. The categories have equal weight."""


def compute_metrics(tally: Tally, rules: Rules, anchors: DelayAnchors) -> dict[str, Total]:
    """Return the final score and its components, with equal weight per category and language."""

    def average_categories(categories: Sequence[Sequence[str]], measure_name: str) -> FloatArray:
        return average_known(
            average_known(
                average_known(
                    tally.select_strata(language, scenario).compute_mean(measure_name)
                    for scenario in category
                )
                for category in categories
            )
            for language in tally.languages
        )

    def compute_success_rate(categories: Sequence[Sequence[str]]) -> Total:
        scenario_tallies = (
            tally.select_strata(scenario=name) for category in categories for name in category
        )
        percent = np.clip(average_categories(categories, "success"), 0, 100)
        return Total(
            percent,
            sum(
                scenario_tally.compute_effective_size("success")
                for scenario_tally in scenario_tallies
            ),
        )

    interruption, rejection = (
        compute_success_rate(INTERRUPTION_CATEGORIES),
        compute_success_rate(REJECTION_CATEGORIES),
    )
    latencies_s = {
        "stop_latency_s": average_categories(INTERRUPTION_CATEGORIES, "stop_latency_s"),
        "response_latency_s": average_categories(INTERRUPTION_CATEGORIES, "response_latency_s"),
        "first_response_latency_s": average_categories(
            INTERRUPTION_CATEGORIES + REJECTION_CATEGORIES, "first_response_latency_s"
        ),
    }
    total_delay_s = average_known(latencies_s.values())
    delay_score = compute_delay_score(total_delay_s, anchors, rules)
    bounds = (0, 100) if rules is Rules.ARENA else None
    return {
        "final": Total(
            compute_final_score(interruption.values, rejection.values, delay_score), bounds=bounds
        ),
        "interruption": interruption,
        "rejection": rejection,
        "delay_score": Total(delay_score, bounds=bounds),
        "total_delay_s": Total(total_delay_s),
        **{name: Total(values) for name, values in latencies_s.items()},
        **{
            name: Total(tally.compute_mean(name), tally.count_known(name))
            for name in ("early_interrupt_rate", "landed_rate")
        },
    }
