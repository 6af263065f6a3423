"""The suite for HumDial Track II, which evaluates full-duplex interaction."""

from collections.abc import Sequence

from scoring.common.enums import Rules
from scoring.common.progress import Progress
from scoring.dataset import Dataset, Findings
from scoring.duplex.features import Evidence
from scoring.duplex.rows import Row, grade_samples
from scoring.duplex.samples import DuplexSample
from scoring.duplex.suite import DuplexSuite
from scoring.judge import Judge
from scoring.settings import Scoring
from scoring.statistics import Tally, Total
from scoring.suite import Options
from scoring.suites.humdial_duplex import loader, manifest
from scoring.suites.humdial_duplex.metrics import compute_metrics
from scoring.suites.humdial_duplex.scenarios import EXPECTED_BY_SCENARIO


class HumDialDuplex(DuplexSuite):
    """The `humdial-duplex` suite, which reads HumDial's layouts and manifests."""

    name = "humdial-duplex"
    layout = (
        "X.wav and X_sentence.json or X.json in scenario directories, test/test-000001.wav, "
        "or a manifest.jsonl"
    )
    scenarios = tuple(EXPECTED_BY_SCENARIO)
    needs_every_scenario = True

    def recognises(self, dataset: Dataset) -> bool:
        return manifest.has_manifest(dataset) or loader.matches_layout(dataset)

    def find_samples(
        self, dataset: Dataset, findings: Findings, options: Options
    ) -> Sequence[DuplexSample]:
        if names := manifest.find_manifests(dataset):
            return [
                sample
                for name in names
                for sample in manifest.read_manifest(dataset, name, findings)
            ]
        return loader.find_samples(dataset, findings)

    def verdicts(
        self, evidence: Sequence[Evidence], rules: Rules, judge: Judge | None, progress: Progress
    ) -> Sequence[Row]:
        return grade_samples(evidence, rules, judge, progress)

    def totals(self, tally: Tally, scoring: Scoring) -> dict[str, Total]:
        return compute_metrics(tally, scoring.rules, scoring.anchors)


SUITE = HumDialDuplex()
