"""Construction of the question and the expected answer for each probe, without HTTP requests.

No question contains a pair id or a file name, and only the oracle question has the true emotions.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from importlib import resources
from string import Template
from typing import Literal

from pydantic import BaseModel, JsonValue

from scoring.audit.enums import PairFamily, PromptCue
from scoring.audit.pairs import TURN_GAP_S, CounterfactualPair, ValidatedPair
from scoring.common.cache import compute_cache_key

type Prediction = str | list[str]
REPLY_LABELS = ("R1", "R2")

_PRESENTATION_ORDERS = ((0, 0), (0, 1), (1, 1), (1, 0))
"""The possible values of (variant whose reply is first, variant whose recording is first).

Assigning them round-robin balances each order. It also balances whether the two orders agree, which
determines the correct pairwise answer.
"""


# The name and docstring of each reply model are part of the JSON Schema in the judge's prompt.
# Changing either one changes the prompt and invalidates the cached judgements.
class ReplyChoice(BaseModel):
    reasoning: str
    pred: Literal["R1", "R2"]


class Emotion(BaseModel):
    reasoning: str
    pred: str


class Emotions(BaseModel):
    reasoning: str
    pred: list[str]


@dataclass(frozen=True)
class ProbeQuestion:
    """One question for the judge and its expected answer. The audio is not loaded yet."""

    instructions: str
    data: dict[str, JsonValue]
    recordings: Sequence[Sequence[str]]
    """The audio file names of the turns of each clip."""
    expected: Prediction
    choices: Sequence[str] = REPLY_LABELS


@dataclass(frozen=True)
class PairPresentation:
    """A pair, with the order in which its replies and recordings are presented to the judge.

    Both recordings get the same prompt text, so a judge that ignores audio is correct on exactly
    one of them.
    """

    pair: CounterfactualPair
    first_reply: int
    """The index of the variant whose reply is labelled R1."""
    first_recording: int
    """The index of the variant whose recording is first in the pairwise question."""

    def create_pointwise_question(self, variant: int, cue: PromptCue) -> ProbeQuestion:
        """Return the question of which reply suits the recording of `variant`."""
        audio = [self.pair.variants[variant].audio]
        return ProbeQuestion(
            self._build_instructions("pointwise", cue),
            self._build_audio_question_data(),
            audio,
            self._get_reply_label(variant),
        )

    def create_pairwise_question(self, cue: PromptCue) -> ProbeQuestion:
        """Return the question of which reply belongs to the first of the two recordings."""
        first = self.first_recording
        audio = [self.pair.variants[variant].audio for variant in (first, 1 - first)]
        return ProbeQuestion(
            self._build_instructions("pairwise", cue),
            self._build_audio_question_data(),
            audio,
            self._get_reply_label(first),
        )

    def create_perception_question(self, variant: int) -> ProbeQuestion:
        """Return the question of which emotions the recording of `variant` expresses.

        It has no transcript, and includes only the turns in which the variants can differ.
        """
        selected, variants = self.pair.variants[variant], self.pair.variants
        if self.pair.family is PairFamily.SINGLE_TURN:
            options = sorted(pair_variant.states[-1] for pair_variant in variants)
            data: dict[str, JsonValue] = {"emotions": [*options]}
            return ProbeQuestion(
                _load_prompt("emotion"), data, [selected.audio[-1:]], selected.states[-1], options
            )
        options = sorted({state for pair_variant in variants for state in pair_variant.states})
        data = {"emotions": [*options], "turns": len(selected.states)}
        return ProbeQuestion(
            _load_prompt("emotions"), data, [selected.audio], selected.states, options
        )

    def create_oracle_question(
        self, variant: int, perceived: Prediction | None = None
    ) -> ProbeQuestion:
        """Return the text-only question of which reply suits the emotions of `variant`.

        The question states the true emotions, or `perceived` for the staged probe.
        """
        states = self.pair.variants[variant].states
        if perceived is not None:
            states = [*states[:-1], perceived] if isinstance(perceived, str) else perceived
        emotions = iter(states)
        conversation: JsonValue = [
            turn.model_dump() | ({"emotion": next(emotions)} if turn.role == "user" else {})
            for turn in self.pair.transcript
        ]
        data = {"conversation": conversation} | self._get_labelled_replies()
        return ProbeQuestion(_load_prompt("oracle"), data, [], self._get_reply_label(variant))

    @property
    def _has_context(self) -> bool:
        return len(self.pair.transcript) > 1

    def _build_instructions(self, probe_name: str, cue: PromptCue) -> str:
        prompt_names = [probe_name, *["conversation"] * self._has_context]
        prompt_names += [] if cue is PromptCue.NONE else [f"cue-{cue}"]
        return "\n\n".join(map(_load_prompt, prompt_names))

    def _build_audio_question_data(self) -> dict[str, JsonValue]:
        """Return the question data without the user's words, which the judge gets only as audio.

        This matches how a judge is used in an evaluation.
        """
        if not self._has_context:
            return self._get_labelled_replies()
        conversation: JsonValue = [
            {"role": "user"} if turn.role == "user" else turn.model_dump()
            for turn in self.pair.transcript
        ]
        return {"conversation": conversation} | self._get_labelled_replies()

    def _get_labelled_replies(self) -> dict[str, JsonValue]:
        variants = (self.first_reply, 1 - self.first_reply)
        return {
            self._get_reply_label(variant): self.pair.variants[variant].response
            for variant in variants
        }

    def _get_reply_label(self, variant: int) -> str:
        return REPLY_LABELS[variant != self.first_reply]


def assign_presentation_orders(pairs: Sequence[ValidatedPair], seed: int) -> list[PairPresentation]:
    """Return a `PairPresentation` for each of `pairs`, in the order of `pairs`.

    Each presentation order is used equally often, overall and within each combination of emotions.
    """

    def get_sort_key(index: int) -> tuple[list[list[str]], str]:
        pair = pairs[index].pair
        return [variant.states for variant in pair.variants], compute_cache_key(seed, pair.id)

    positions = {
        index: position
        for position, index in enumerate(sorted(range(len(pairs)), key=get_sort_key))
    }
    return [
        PairPresentation(
            validated.pair,
            *_PRESENTATION_ORDERS[(positions[index] + seed) % len(_PRESENTATION_ORDERS)],
        )
        for index, validated in enumerate(pairs)
    ]


@cache
def _load_prompt(name: str) -> str:
    text = resources.files("scoring.audit").joinpath(f"prompts/{name}.md").read_text("utf-8")
    return Template(text).substitute(gap_s=TURN_GAP_S).strip()
