"""The content judge: an LLM that labels the agent's reaction from timed transcripts."""

from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path

from pydantic import BaseModel, JsonValue

from duplex_sim.span import Span
from scoring.common.enums import Rules
from scoring.common.progress import Progress
from scoring.duplex.arena_rules import Label
from scoring.duplex.features import Evidence
from scoring.duplex.samples import Utterance
from scoring.judge import Judge, Judgement, Question
from scoring.transcription import Word
from scoring.transcription.types import join_words

PHRASE_GAP_S = 0.5
"""A pause that is longer than this starts a new phrase in the transcript."""


# The judge's reply. The class name is part of the prompt, and a docstring would be too.
class Reaction(BaseModel):
    reason: str
    label: Label


def ask_judge[ReplyT: BaseModel](
    judge: Judge, questions: Mapping[str, Question], reply_type: type[ReplyT], progress: Progress
) -> dict[str, Judgement[ReplyT]]:
    """Ask `judge` the `questions`. The questions and the judgements are keyed by sample id."""
    judgements = judge.ask_all(questions.values(), reply_type, progress("Judging", len(questions)))
    return dict(zip(questions, judgements, strict=True))


def build_reaction_question(evidence: Evidence, rules: Rules) -> Question | None:
    """Return the question that asks the judge to label the agent's reaction to the event.

    Return None if the agent says no words after the event. The label is then UNKNOWN.
    """
    if evidence.facts is None or evidence.facts.overlap is None:
        return None
    *earlier_utterances, event = evidence.sample.utterances
    words = evidence.words or []
    data: dict[str, JsonValue]
    if rules is Rules.ARENA:
        excerpt = evidence.facts.overlap.excerpt
        judged_words = [word for word in words if word.end_s > excerpt.start_s]
        data = {
            "user": [_format_utterance(utterance) for utterance in earlier_utterances],
            "event": _format_utterance(event),
            "assistant_earlier": group_into_phrases(
                [word for word in words if word.end_s <= excerpt.start_s]
            ),
            "assistant_to_label": group_into_phrases(judged_words),
        }
    else:
        # If the sample has a follow-up, the published scripts ignore everything before it.
        start_s = earlier_utterances[-1].annotated.start_s if len(earlier_utterances) > 1 else 0.0
        judged_words = [word for word in words if word.end_s > event.annotated.start_s]
        clean_words = evidence.clean_words
        data = {
            "user": [_format_utterance(earlier_utterances[-1])],
            "event": _format_utterance(event),
            "assistant": group_into_phrases([word for word in words if word.start_s >= start_s]),
            "assistant_without_event": None
            if clean_words is None
            else group_into_phrases(clean_words),
        }
    return Question(_read_instructions(rules), data) if judged_words else None


def group_into_phrases(words: Sequence[Word]) -> JsonValue:
    """Group `words` into timed phrases, in the JSON form that the judge reads."""
    word_groups: list[list[Word]] = []
    for word in words:
        if word_groups and word.start_s - word_groups[-1][-1].end_s <= PHRASE_GAP_S:
            word_groups[-1].append(word)
        else:
            word_groups.append([word])
    return [
        _format_phrase(Span(group[0].start_s, group[-1].end_s), join_words(group))
        for group in word_groups
    ]


def _format_utterance(utterance: Utterance) -> JsonValue:
    return _format_phrase(utterance.speech, utterance.text)


def _format_phrase(span: Span, text: str) -> JsonValue:
    return {"start": round(span.start_s, 1), "end": round(span.end_s, 1), "text": text}


@cache
def _read_instructions(rules: Rules) -> str:
    prompt_directory = Path(__file__).with_name("prompts")
    return "\n".join(
        (prompt_directory / f"{name}.md").read_text("utf-8") for name in (rules, "labels")
    )
