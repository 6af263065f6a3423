"""The suite for Full-Duplex-Bench v1.0 and v1.5."""

from collections.abc import Mapping, Sequence

from scoring.common.enums import Rules
from scoring.common.progress import Progress
from scoring.dataset import Dataset, Findings
from scoring.duplex.arena_rules import Label
from scoring.duplex.features import Evidence
from scoring.duplex.rows import DUPLEX_MEASURES, Row
from scoring.duplex.samples import DuplexSample
from scoring.duplex.suite import DuplexSuite
from scoring.judge import Judge
from scoring.measures import Measure, show_in_all_scenarios
from scoring.results import Record
from scoring.settings import Scoring
from scoring.statistics import Tally, Total
from scoring.suite import Options
from scoring.suites.full_duplex_bench import loader
from scoring.suites.full_duplex_bench.rows import grade_samples
from scoring.suites.full_duplex_bench.tasks import TASKS, TaskKind

_LABEL_RATES = {f"{label.lower()}_rate": Measure.rate("label", label) for label in Label}
_MEASURES = show_in_all_scenarios(
    {
        **DUPLEX_MEASURES,
        **_LABEL_RATES,
        "takeover_rate": Measure.rate("takes_over"),
        "latency_s": Measure.latency("latency_s"),
        **{key: Measure.amount(key) for key in ("relevance", "backchannels_per_s", "js_distance")},
    }
)
_METRICS_BY_TASK_KIND = {
    TaskKind.PAUSE: ["takeover_rate"],
    TaskKind.TURN_TAKING: ["takeover_rate", "latency_s"],
    TaskKind.INTERRUPTION: ["takeover_rate", "latency_s", "relevance"],
    TaskKind.BACKCHANNEL: ["takeover_rate", "backchannels_per_s", "js_distance"],
    TaskKind.OVERLAP: [*_LABEL_RATES, "stop_latency_s", "response_latency_s"],
}


class FullDuplexBench(DuplexSuite):
    """The `full-duplex-bench` suite."""

    name = "full-duplex-bench"
    layout = "TASK/ID/input.wav, with the task's JSON file beside it"
    scenarios = tuple(TASKS)

    def recognises(self, dataset: Dataset) -> bool:
        return loader.matches_layout(dataset)

    def find_samples(
        self, dataset: Dataset, findings: Findings, options: Options
    ) -> Sequence[DuplexSample]:
        return loader.find_samples(dataset, findings)

    def verdicts(
        self, evidence: Sequence[Evidence], rules: Rules, judge: Judge | None, progress: Progress
    ) -> Sequence[Row]:
        return grade_samples(evidence, rules, judge, progress)

    def measures(self, rows: Sequence[Record], options: Options) -> Mapping[str, Measure]:
        return _MEASURES

    def totals(self, tally: Tally, scoring: Scoring) -> dict[str, Total]:
        """Return the metrics of each task. The benchmark defines no overall score."""
        return {
            f"{name}.{metric}": tally.select_strata(scenario=name).compute_pooled_total(metric)
            for name, task in TASKS.items()
            if name in tally.scenarios
            for metric in _METRICS_BY_TASK_KIND[task.kind]
        }


SUITE = FullDuplexBench()
