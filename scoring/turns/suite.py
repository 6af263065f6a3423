"""The base class of turn-based suites. A subclass finds dialogues and grades the answers."""

from abc import abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from duplex_sim.errors import InputError
from scoring.common.progress import Progress
from scoring.dataset import Dataset, Findings
from scoring.results import Record
from scoring.settings import PlaybackSettings, Scoring
from scoring.suite import Assessment, Options, Outputs, Suite
from scoring.transcription import Transcriber, TranscriberSettings
from scoring.turns.answers import Answer
from scoring.turns.dialogues import Dialogue, check_dialogues
from scoring.turns.marking import Marking
from scoring.turns.outputs import OutputForm, Reply, check_replies, read_replies, write_replies


class TurnSuite[OptionsT: Options](Suite[Dialogue, OptionsT]):
    """A benchmark whose sessions send whole turns and wait for each complete reply."""

    mode = "turns"
    output_form: OutputForm | None = None
    """The benchmark's own output format, which `arena score` reads as well as the platform's."""

    @abstractmethod
    def mark(self, answers: Sequence[Answer], marking: Marking[OptionsT]) -> Iterable[Record]:
        """Grade `answers`, and return the fields to add to the row of each, in the same order.

        The fields are `success` where it applies, a human-readable `reason`, and the fields that
        the suite's `measures` read.
        """

    def transcriber(self, scoring: Scoring) -> TranscriberSettings | None:
        """Return the ASR settings for `Marking.transcriber`, or None if the suite needs no ASR.

        `scoring.transcriber` holds the user's choice.
        """
        return None

    def read_outputs(
        self, outputs: Dataset, dialogues: Sequence[Dialogue], findings: Findings
    ) -> Iterator[tuple[str, Sequence[Reply]]]:
        """Yield the `local_id` of each dialogue in `outputs`, with one reply for each turn."""
        if self.output_form and self.output_form.matches_outputs(outputs):
            return self.output_form.read(outputs, dialogues, findings)
        return read_replies(outputs, findings)

    def check_samples(
        self,
        dataset: Dataset,
        samples: Sequence[Dialogue],
        findings: Findings,
        options: OptionsT,
        clean_files: bool,
        progress: Progress,
    ) -> Sequence[Dialogue]:
        return check_dialogues(dataset, samples, findings, progress)

    def settle(self, scoring: Scoring) -> Scoring:
        if scoring.uses_humdial_2026_rules:
            raise InputError(f"The humdial-2026 rules are for duplex suites, not {self.name}.")
        return super().settle(scoring).model_copy(update={"transcriber": self.transcriber(scoring)})

    def assess(
        self, samples: Sequence[Dialogue], run_directory: Path, scoring: Scoring, progress: Progress
    ) -> Assessment:
        answers = [Answer.read(dialogue, run_directory) for dialogue in samples]
        marking = Marking(self.options(scoring.options), run_directory, scoring, progress)
        grades = self.mark(answers, marking)
        rows = [
            answer.to_row(grade_fields)
            for answer, grade_fields in zip(answers, grades, strict=True)
        ]
        return Assessment(rows, marking.notes, marking.not_computed)

    def check_outputs(
        self,
        dataset: Dataset,
        outputs: Dataset,
        samples: Sequence[Dialogue],
        options: OptionsT,
        progress: Progress,
    ) -> Outputs:
        findings = Findings()
        parsed_replies = self.read_outputs(outputs, samples, findings)
        return check_replies(dataset, outputs, samples, parsed_replies, findings, progress)

    def export(
        self,
        samples: Sequence[Dialogue],
        run_directory: Path,
        output_directory: Path,
        playback: PlaybackSettings,
        options: OptionsT,
        transcriber: Transcriber | None,
        progress: Progress,
    ) -> tuple[int, int]:
        return write_replies(samples, run_directory, output_directory, progress), len(samples)
