"""The context that a turn-based suite uses to grade a run."""

from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from scoring.common.progress import Progress
from scoring.settings import Scoring
from scoring.suite import Options
from scoring.transcription import Clip
from scoring.transcription.types import join_words
from scoring.turns.answers import Answer
from scoring.turns.rubrics import Case, Grade, Rubric
from scoring.vad.detection import detect_speech

NO_JUDGE_REASON = "it needs a judge: give --judge-url and --judge-model, here or to arena rescore"


class Marking[OptionsT: Options]:
    """The grading context of `TurnSuite.mark`: options, judge, transcriber and collected notes."""

    def __init__(
        self, options: OptionsT, run_directory: Path, scoring: Scoring, progress: Progress
    ) -> None:
        self.options = options
        self.run_directory = run_directory
        """The run directory. A rescore keeps the files directly inside its `metrics` directory."""
        self.progress = progress
        self.judge = scoring.create_judge(run_directory)
        self.transcriber = scoring.create_transcriber(run_directory)
        self.notes: list[str] = []
        self.not_computed: dict[str, str] = {}
        """Maps the name of each metric that could not be computed to the reason."""

    def skip(self, metrics: Iterable[str], reason: str) -> None:
        """Record the `reason` why `metrics` are null.

        The suite must omit their fields from every row, including the rows of failed samples.
        """
        self.not_computed |= dict.fromkeys(metrics, reason)

    def grade(
        self, rubric: Rubric, answers: Sequence[Answer], case: Callable[[Answer], Case]
    ) -> dict[str, Grade]:
        """Ask the judge to grade `answers` on `rubric`, and return the grades by dialogue id.

        `self.judge` must be set. `case` builds the judge's input for an answer. It is called
        lazily, so the audio of all answers is never in memory at once.
        """
        assert self.judge
        judgements = self.judge.ask_all(
            (rubric.build_question(case(answer)) for answer in answers),
            rubric.reply_type,
            self.progress("Judging", len(answers)),
        )
        grades = {}
        for answer, judgement in zip(answers, judgements, strict=True):
            scores = judgement.reply.model_dump()
            reason = scores.pop("reason")
            grades[answer.dialogue.id] = Grade(scores, reason, f"judgements/{judgement.key}.json")
        return grades

    def transcribe(self, answers: Sequence[Answer], turn: int = -1) -> dict[str, str]:
        """Return the transcript of each reply to the turn at index `turn`, by dialogue id.

        `self.transcriber` must be set.
        """
        assert self.transcriber
        advance = self.progress("Transcribing", len(answers))
        replies = ((answer.audio(turn), answer.dialogue.language) for answer in answers)
        clips = (Clip(audio, language, detect_speech(audio)) for audio, language in replies)
        texts = {}
        for answer, words in zip(answers, self.transcriber.transcribe(clips), strict=True):
            texts[answer.dialogue.id] = join_words(words)
            advance()
        return texts
