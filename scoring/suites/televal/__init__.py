"""The TELEVAL suite: spoken questions and conversation in Chinese and its dialects, without text
instructions.
"""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from scoring.dataset import Dataset, Findings
from scoring.figures import Figure
from scoring.measures import Measure
from scoring.neural import check_models
from scoring.results import Record, Result
from scoring.settings import Scoring
from scoring.statistics import Tally, Total
from scoring.suites.televal import figures, loader, metrics, predictions
from scoring.suites.televal.catalogue import GROUP_BY_DATASET, get_grading_family
from scoring.suites.televal.options import TelevalOptions
from scoring.suites.televal.speech_grading import METRICS_BY_MODEL, grade_speech
from scoring.suites.televal.text_grading import grade_text
from scoring.transcription import TranscriberSettings
from scoring.turns.answers import Answer
from scoring.turns.dialogues import Dialogue
from scoring.turns.grade_table import merge_grade_tables
from scoring.turns.marking import Marking
from scoring.turns.suite import TurnSuite


class Televal(TurnSuite[TelevalOptions]):
    """Grades TELEVAL's datasets, with one scenario for each dataset."""

    name = "televal"
    layout = "a directory for each dataset, such as llamaqa-zh/, with Parquet or JSONL in it"
    options_type = TelevalOptions
    scenarios = tuple(GROUP_BY_DATASET)
    example = Path(__file__).with_name("example")
    output_form = predictions.OUTPUT_FORMAT

    def recognises(self, dataset: Dataset) -> bool:
        return loader.is_televal_dataset(dataset)

    def find_samples(
        self, dataset: Dataset, findings: Findings, options: TelevalOptions
    ) -> Sequence[Dialogue]:
        return loader.find_dialogues(dataset, findings, options)

    def transcriber(self, scoring: Scoring) -> TranscriberSettings | None:
        return None if self.options(scoring.options).speech == "none" else scoring.transcriber

    def check_models(self, options: TelevalOptions) -> None:
        check_models(options.neural, METRICS_BY_MODEL)

    def mark(self, answers: Sequence[Answer], marking: Marking[TelevalOptions]) -> Iterable[Record]:
        grade_tables = [*grade_text(answers, marking), *grade_speech(answers, marking)]
        datasets = {answer.dialogue.scenario for answer in answers}
        marking.not_computed |= metrics.get_not_computed_reasons(datasets)
        marking.notes += metrics.describe_partial_groups(datasets)
        return merge_grade_tables(answers, grade_tables)

    def measures(self, rows: Sequence[Record], options: TelevalOptions) -> Mapping[str, Measure]:
        return metrics.MEASURES

    def headline(self, scenario: str, options: TelevalOptions) -> str:
        return get_grading_family(scenario).measure

    def totals(self, tally: Tally, scoring: Scoring) -> dict[str, Total]:
        return metrics.compute_totals(tally)

    def figures(
        self, result: Result, rows: Sequence[Record], options: TelevalOptions
    ) -> list[Figure]:
        return list(figures.build_figures(result, rows))


SUITE = Televal()
