"""EchoMind's metrics, including the two averages that its leaderboards rank by.

EchoMind defines no overall score.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from itertools import product

from scoring.measures import Measure
from scoring.statistics import Tally, Total
from scoring.suites.echomind.options import QUESTION_TASKS, TASKS, VERSIONS, get_scenario_name
from scoring.suites.echomind.text_grading import (
    CONTEXT_FIT,
    CUE_USE,
    JUDGED_DIMENSIONS,
    REFERENCE_METRICS,
)
from scoring.turns.grade_table import MOS_BOUNDS, PERCENT_BOUNDS
from scoring.turns.multiple_choice import CHANCE_MEASURE, CHOICE_MEASURES

MEASURES = {
    **CHOICE_MEASURES,
    "chance": CHANCE_MEASURE,
    **{
        name: Measure.amount(name, MOS_BOUNDS)
        for name in (*JUDGED_DIMENSIONS, "ves", "dnsmos", "nisqa")
    },
    **{
        name: Measure.amount(name, PERCENT_BOUNDS)
        for name in ("emoalign", *REFERENCE_METRICS, "utterance_wer", "semsim")
    },
    "answered_rate": Measure.rate("answered"),
    "edits": Measure.amount("edits").as_hidden(),
    "length": Measure.amount("length").as_hidden(),
}
_CONVERSATION_METRICS = (
    "ves",
    *JUDGED_DIMENSIONS,
    *REFERENCE_METRICS,
    "emoalign",
    "dnsmos",
    "nisqa",
)

METRICS_BY_TASK: Mapping[str, Sequence[str]] = {
    "understanding": ("accuracy", "understanding"),
    "reasoning": ("accuracy", "reasoning"),
    "conversation": ("conversation", *_CONVERSATION_METRICS),
    "transcription": ("wer", "utterance_wer", "semsim"),
}
"""The metrics that depend on each task."""

_LEADERBOARD_METRICS = ("accuracy", "conversation", "ves")
_ADDITIONAL_PROMPT_METRICS = ("conversation", "ves")
_ADDITIONAL_VERSION_METRICS = (*_LEADERBOARD_METRICS, "understanding", "reasoning", "wer")
"""The metrics that are also reported, with a prefix, for each additional dataset version."""


def compute_totals(tally: Tally, prompts: Sequence[str], tasks: Sequence[str]) -> dict[str, Total]:
    """Return the metrics of the first dataset version and the first of `prompts`.

    Other versions and prompts are never pooled with the first. Their metric names get a prefix.
    """
    primary_totals = _compute_version_totals(tally, _list_versions(tally.scenarios)[0], prompts[0])
    skipped_metrics = {
        name for task in TASKS if task not in tasks for name in METRICS_BY_TASK[task]
    }
    all_totals = {
        name: primary_totals[name]
        for name in sorted(primary_totals, key=lambda name: name in skipped_metrics)
    }
    for version, prompt, names in _iter_prefixed_metrics(tally.scenarios, prompts):
        additional_totals = _compute_version_totals(tally, version, prompt)
        all_totals |= {
            prefixed_name: additional_totals[name]
            for prefixed_name, name in names.items()
            if name not in skipped_metrics
        }
    return all_totals | {"answered_rate": tally.total("answered_rate")}


def get_prefixed_reasons(
    reasons: Mapping[str, str], scenarios: Collection[str], prompts: Sequence[str]
) -> dict[str, str]:
    """Return the entries of `reasons` under the prefixed metric names.

    The reason why a metric is not computed applies to every version and prompt.
    """
    return {
        prefixed_name: reasons[name]
        for *_, names in _iter_prefixed_metrics(scenarios, prompts)
        for prefixed_name, name in names.items()
        if name in reasons
    }


def _list_versions(scenarios: Collection[str]) -> Sequence[str]:
    available_versions = {scenario.partition("-")[0] for scenario in scenarios}
    return [version for version in VERSIONS if version in available_versions] or VERSIONS[:1]


def _iter_prefixed_metrics(
    scenarios: Collection[str], prompts: Sequence[str]
) -> Iterator[tuple[str, str, dict[str, str]]]:
    """Yield each version and prompt except the first combination, with its metric names.

    The third element maps each prefixed metric name to the name without the prefix.
    """
    versions = _list_versions(scenarios)
    for version, prompt in product(versions, dict.fromkeys(prompts)):
        if prefix_parts := [
            name for name in (version, prompt) if name not in (versions[0], prompts[0])
        ]:
            names = (
                _ADDITIONAL_PROMPT_METRICS
                if prompt in prefix_parts
                else _ADDITIONAL_VERSION_METRICS
            )
            yield version, prompt, {f"{'-'.join(prefix_parts)}.{name}": name for name in names}


def _compute_version_totals(tally: Tally, version: str, prompt: str) -> dict[str, Total]:
    tally_by_task = {
        task: tally.select_strata(scenario=get_scenario_name(version, task, prompt))
        for task in TASKS
    }
    question_totals = {task: tally_by_task[task].total("success") for task in QUESTION_TASKS}
    conversation_totals = {
        name: tally_by_task["conversation"].total(name) for name in _CONVERSATION_METRICS
    }
    transcription_tally = tally_by_task["transcription"]
    return {
        "accuracy": _average_totals(
            question_totals["understanding"], question_totals["reasoning"], PERCENT_BOUNDS
        ),
        "conversation": _average_totals(
            conversation_totals[CONTEXT_FIT], conversation_totals[CUE_USE], MOS_BOUNDS
        ),
        **question_totals,
        **conversation_totals,
        "wer": compute_word_error_rate(transcription_tally),
        "utterance_wer": transcription_tally.total("utterance_wer"),
        "semsim": transcription_tally.total("semsim"),
    }


def _average_totals(first: Total, second: Total, bounds: tuple[float, float]) -> Total:
    """Return the mean of two totals, which is unknown if either total is unknown."""
    return Total((first.values + second.values) / 2, bounds=bounds)


def compute_word_error_rate(tally: Tally) -> Total:
    """Return the pooled WER, which is the total edit count divided by the total word count."""
    return Total(
        100 * tally.compute_mean("edits") / tally.compute_mean("length"), bounds=PERCENT_BOUNDS
    )
