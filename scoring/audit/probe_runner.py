"""Execution of the audit probes: each question is sent in its own request and then graded."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from enum import StrEnum

from pydantic import BaseModel

from scoring.audit.enums import PairFamily, PromptCue
from scoring.audit.pairs import load_recording
from scoring.audit.questions import (
    Emotion,
    Emotions,
    PairPresentation,
    Prediction,
    ProbeQuestion,
    ReplyChoice,
)
from scoring.common.progress import Progress
from scoring.dataset import Dataset
from scoring.judge import Judge, Question


class Probe(StrEnum):
    """A type of question that the audit asks the judge."""

    POINTWISE = "pointwise"
    """The judge gets one recording and picks the reply that suits it."""
    PAIRWISE = "pairwise"
    """The judge gets both recordings and matches the replies to them."""
    PERCEPTION = "perception"
    """The judge gets one recording and names its emotion."""
    ORACLE = "oracle"
    """The judge gets the transcript with the true emotions, without audio, and picks a reply."""
    STAGED = "staged"
    """The judge gets the oracle question with the emotions from its own perception answer."""


class ProbeAnswer(BaseModel, frozen=True):
    """The judge's graded answer to one question, stored as a line of `answers.jsonl`."""

    pair: str
    probe: Probe
    cue: PromptCue | None
    variant: int | None
    """The index of the variant, or None for a pairwise answer, which covers both variants."""
    pred: Prediction | None = None
    """The judge's prediction, or None if its answer was invalid."""
    correct: bool = False
    reasoning: str | None = None
    judgement: str | None = None
    """The key of the record in `judgements/` that contains the prompt and the raw replies."""


type ProbeAnswers = Mapping[tuple[Probe, PromptCue | None], Sequence[ProbeAnswer]]
"""The answers for each probe and cue, ordered by pair and then by variant."""

type _JudgeReply = ReplyChoice | Emotion | Emotions


@dataclass(frozen=True)
class ProbeRunner:
    """Runs every probe on the pairs of one family."""

    judge: Judge
    files: Dataset
    family: PairFamily
    presentations: Sequence[PairPresentation]
    progress: Progress

    def run_probes(self, cues: Sequence[PromptCue]) -> ProbeAnswers:
        """Return the graded answers to all probes. Pointwise and pairwise run once per cue."""
        pair_variants = [
            (presentation, variant) for presentation in self.presentations for variant in (0, 1)
        ]
        answers: dict[tuple[Probe, PromptCue | None], list[ProbeAnswer]] = {}

        def run_probe(
            probe: Probe, cue: PromptCue | None, questions: Sequence[ProbeQuestion | None]
        ) -> None:
            """Record an answer for each question. A question of None gets an invalid answer."""
            targets = (
                [(presentation, None) for presentation in self.presentations]
                if probe is Probe.PAIRWISE
                else pair_variants
            )
            grades = self._ask_and_grade(
                probe, cue, [question for question in questions if question]
            )
            answers[probe, cue] = [
                ProbeAnswer.model_validate(
                    {"pair": presentation.pair.id, "probe": probe, "cue": cue, "variant": variant}
                    | (next(grades) if question else {})
                )
                for (presentation, variant), question in zip(targets, questions, strict=True)
            ]

        # The pairwise probe runs first, so that a server that accepts only one clip per request
        # fails immediately.
        for cue in cues:
            run_probe(
                Probe.PAIRWISE,
                cue,
                [presentation.create_pairwise_question(cue) for presentation in self.presentations],
            )
            run_probe(
                Probe.POINTWISE,
                cue,
                [
                    presentation.create_pointwise_question(variant, cue)
                    for presentation, variant in pair_variants
                ],
            )
        run_probe(
            Probe.PERCEPTION,
            None,
            [
                presentation.create_perception_question(variant)
                for presentation, variant in pair_variants
            ],
        )
        run_probe(
            Probe.ORACLE,
            None,
            [
                presentation.create_oracle_question(variant)
                for presentation, variant in pair_variants
            ],
        )
        staged_questions = [
            None
            if perceived.pred is None
            else presentation.create_oracle_question(variant, perceived.pred)
            for (presentation, variant), perceived in zip(
                pair_variants, answers[Probe.PERCEPTION, None], strict=True
            )
        ]
        run_probe(Probe.STAGED, None, staged_questions)
        return answers

    def _ask_and_grade(
        self, probe: Probe, cue: PromptCue | None, probe_questions: Sequence[ProbeQuestion]
    ) -> Iterator[dict[str, object]]:
        """Ask the judge, and yield the graded fields of a `ProbeAnswer` for each question."""
        reply_type: type[_JudgeReply] = ReplyChoice
        if probe is Probe.PERCEPTION:
            reply_type = Emotion if self.family is PairFamily.SINGLE_TURN else Emotions
        questions = (
            Question(
                probe_question.instructions,
                probe_question.data,
                [
                    load_recording(self.files, turn_files)
                    for turn_files in probe_question.recordings
                ],
            )
            for probe_question in probe_questions
        )
        description = f"{self.family} {probe}" + (f", cue {cue}" if cue else "")
        replies = self.judge.ask_all_allowing_invalid(
            questions, reply_type, self.progress(description, len(probe_questions))
        )
        for probe_question, (key, reply) in zip(probe_questions, replies, strict=True):
            prediction = _match_choices(reply.pred, probe_question) if reply else None
            yield {
                "pred": prediction,
                "correct": prediction == probe_question.expected,
                "reasoning": reply and reply.reasoning,
                "judgement": key,
            }


def _match_choices(prediction: Prediction, question: ProbeQuestion) -> Prediction | None:
    """Return `prediction` with the spelling of `question.choices`, or None if it is invalid.

    It is invalid if it names an unknown choice, or if it is a list without one item per turn.
    """
    choices = {choice.lower(): choice for choice in question.choices}
    if isinstance(prediction, str):
        return choices.get(prediction.strip().lower())
    valid_labels = [
        choices[normalized]
        for label in prediction
        if (normalized := label.strip().lower()) in choices
    ]
    return valid_labels if len(valid_labels) == len(prediction) == len(question.expected) else None
