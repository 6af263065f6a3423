"""The EchoMind suite, which tests on the same scripts whether an agent perceives a vocal cue,
reasons with it and responds to it.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from duplex_sim.errors import InputError
from scoring.dataset import Dataset, Findings
from scoring.figures import Figure
from scoring.measures import Measure
from scoring.neural import NeuralMetric, check_models
from scoring.results import Record, Result
from scoring.settings import Scoring
from scoring.statistics import Tally, Total
from scoring.suites.echomind import (
    figures,
    loader,
    metrics,
    predictions,
    speech_grading,
    text_grading,
)
from scoring.suites.echomind.options import SCENARIOS, TASKS, EchoMindOptions
from scoring.transcription import TranscriberSettings
from scoring.turns.answers import Answer
from scoring.turns.dialogues import Dialogue
from scoring.turns.grade_table import build_grade_table, create_neural_scorer, merge_grade_tables
from scoring.turns.marking import Marking
from scoring.turns.suite import TurnSuite

METRICS_BY_MODEL = {
    NeuralMetric.METEOR: ("meteor",),
    NeuralMetric.BERTSCORE: ("bertscore", "bertscore_rescaled"),
    NeuralMetric.SIMILARITY: ("semsim",),
    NeuralMetric.DNSMOS: ("dnsmos",),
    NeuralMetric.EMOTION: ("emoalign",),
}
"""The metrics that depend on each neural model."""
_HEADLINE_BY_TASK = {"transcription": "utterance_wer", "conversation": text_grading.CUE_USE}


class EchoMind(TurnSuite[EchoMindOptions]):
    """Grades EchoMind's transcription, understanding, reasoning and conversation tasks."""

    name = "echomind"
    layout = "data_synthesis/script_info_synthesis.json, with MCQ/ and audio/ beside it"
    options_type = EchoMindOptions
    scenarios = tuple(SCENARIOS)
    example = Path(__file__).with_name("example")
    output_form = predictions.OUTPUT_FORMAT

    def recognises(self, dataset: Dataset) -> bool:
        return bool(loader.list_script_files(dataset))

    def find_samples(
        self, dataset: Dataset, findings: Findings, options: EchoMindOptions
    ) -> Sequence[Dialogue]:
        return loader.find_dialogues(dataset, findings, options)

    def transcriber(self, scoring: Scoring) -> TranscriberSettings | None:
        options = self.options(scoring.options)
        return scoring.transcriber if options.speech and "conversation" in options.tasks else None

    def check_scorable(self, samples: Sequence[Dialogue], scoring: Scoring) -> None:
        options = self.options(scoring.options)
        if options.audio_judge and not scoring.judge:
            raise InputError("The option audio_judge needs --judge-url and --judge-model.")
        if options.reference_speech:
            speech_grading.ReferenceSpeechIndex(options.reference_speech, samples)

    def check_models(self, options: EchoMindOptions) -> None:
        check_models(options.neural, METRICS_BY_MODEL)

    def mark(
        self, answers: Sequence[Answer], marking: Marking[EchoMindOptions]
    ) -> Iterable[Record]:
        neural = create_neural_scorer(marking, marking.options.neural, METRICS_BY_MODEL)
        marking.skip(["nisqa"], "NISQA is not offered")
        answers = speech_grading.replace_text_with_transcripts(answers, marking)
        answers_by_task = defaultdict(list)
        for answer in answers:
            answers_by_task[text_grading.get_gold(answer)["task"]].append(answer)
        grade_tables = [
            build_grade_table(answers, text_grading.get_grouping_fields),
            text_grading.grade_questions(
                answers_by_task["understanding"] + answers_by_task["reasoning"]
            ),
        ]
        if answers_by_task["transcription"]:
            grade_tables += text_grading.grade_transcriptions(
                answers_by_task["transcription"], neural
            )
        if conversations := answers_by_task["conversation"]:
            if marking.transcriber:
                grade_tables.append(
                    build_grade_table(
                        conversations, lambda answer: {"speech_transcript": answer.text()}
                    )
                )
            grade_tables.append(text_grading.grade_text_with_judge(conversations, marking))
            grade_tables += text_grading.grade_reference_similarity(conversations, marking, neural)
            grade_tables += speech_grading.grade_speech(conversations, marking, neural)
        scenarios = {answer.dialogue.scenario for answer in answers}
        marking.not_computed |= metrics.get_prefixed_reasons(
            marking.not_computed, scenarios, marking.options.prompts
        )
        for task in (name for name in TASKS if not answers_by_task[name]):
            marking.skip(metrics.METRICS_BY_TASK[task], f"the task {task} was not run")
        if len(scenarios) > sum(map(bool, answers_by_task.values())):
            marking.notes.append(
                "Metrics with no prefix cover only the first version and prompt. The counts of "
                "measured samples include the other versions and prompts."
            )
        return merge_grade_tables(answers, grade_tables)

    def measures(self, rows: Sequence[Record], options: EchoMindOptions) -> Mapping[str, Measure]:
        return metrics.MEASURES

    def headline(self, scenario: str, options: EchoMindOptions) -> str:
        return _HEADLINE_BY_TASK.get(SCENARIOS[scenario], "success")

    def totals(self, tally: Tally, scoring: Scoring) -> dict[str, Total]:
        options = self.options(scoring.options)
        return metrics.compute_totals(tally, options.prompts, options.tasks)

    def scenario_totals(self, tally: Tally, scoring: Scoring) -> dict[str, Total]:
        return {"wer": metrics.compute_word_error_rate(tally)} if tally.count_known("edits") else {}

    def figures(
        self, result: Result, rows: Sequence[Record], options: EchoMindOptions
    ) -> list[Figure]:
        return list(figures.build_figures(rows, options.prompts[0]))


SUITE = EchoMind()
