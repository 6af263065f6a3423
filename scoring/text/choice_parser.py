"""Extraction of the chosen option from an English or Chinese reply to a multiple-choice question.

The order of precedence is an announced choice ("I pick B"), an option at the start of the reply,
the only letter mentioned, and the only option quoted. Options that the reply rejects are ignored.
Options with `Stance.ASIDE` ("you might think A") count only if there are no others. A reply that
is undecided between options ("A or B") chooses none.
"""

import re
from collections.abc import Mapping, Sequence
from itertools import pairwise

from scoring.text.choices import LETTERS
from scoring.text.mentions import CONTEXT_CHARACTERS, Mention, find_mentions, normalize_reply
from scoring.text.stances import (
    GAP_BEFORE_MENTION,
    SENTENCE_END,
    Phrase,
    Stance,
    StanceClassifier,
    compile_alternatives,
)

_ENDS_OPENING_CHOICE = re.compile(
    r" ?(?:[^\w ]|\Z|because|since|as\b|因为|理由|原因)", re.IGNORECASE
)
_EMPTY_PREFIX = re.compile(r"\W{0,9}(?:option|选项)?\W{0,9}", re.IGNORECASE)
_COPULA_PREFIX = compile_alternatives(
    r"[^.。\n]{0,200}(?:\bis|'s|是|为)", suffix=r"\W{0,9}(?:option|选项)?\W{0,9}"
)
_CORRECTION = compile_alternatives(
    r"\b(?:final (?:answer|choice)|wait[,.!]|correction|on second thought|I meant?\b)|\bactually,",
    r"最终(?:答案|选)|更正|说错了|哦不|(?<!\w)(?:等等|不对)",
)
_CORRECTION_OR_CONCLUSION = compile_alternatives(
    _CORRECTION.pattern,
    r"\b(?:final|actually|wait|so|therefore|thus|hence)\b|最终|等等|不对|所以|因此|综上|故",
)
_EXPLICIT_ANSWER_PREFIX = compile_alternatives(
    r"\banswer(?: is|\"?:)", "答案[是为:]", suffix=GAP_BEFORE_MENTION
)
_ASKS_FOR_FALSE_STATEMENT = compile_alternatives(
    r"\b(?:is|are) (?:incorrect|false|wrong|not (?:true|correct))\b",
    r"(?:错误|有误|不正确|不对|不恰当|不准确|不符合\w{0,12})的(?:是|一项|选项|说法|为|有)",
    r"哪\w{1,12}(?:错误|不正确)",
)


def parse_choice(
    reply: str, options: Sequence[str], question: str = "", aliases: Mapping[str, str] | None = None
) -> int | None:
    """Return the index of the option that `reply` chooses, or None unless it chooses exactly one.

    `question` is used only to detect that it asks for the false statement. `aliases` maps synonyms
    of an option to the option's text.
    """
    if reply in LETTERS[: len(options)]:
        return LETTERS.index(reply)
    text = normalize_reply(strip_reasoning(reply))
    mentions = find_mentions(text, options, aliases or {})
    classifier = StanceClassifier(text, mentions, bool(_ASKS_FOR_FALSE_STATEMENT.search(question)))
    candidates = [
        phrase for phrase in classifier.classify_phrases() if phrase.stance is not Stance.RULED_OUT
    ]
    phrases = [phrase for phrase in candidates if phrase.stance is not Stance.ASIDE] or candidates
    deciding_phrases = (
        _select_final_announcements(
            text, [phrase for phrase in phrases if phrase.stance is Stance.CHOSEN]
        )
        or _select_opening_phrase(text, phrases)
        or [phrase for phrase in phrases if any(mention.by_letter for mention in phrase.mentions)]
        or phrases
    )
    selected_indices = {
        mention.option_index for phrase in deciding_phrases for mention in phrase.mentions
    }
    return selected_indices.pop() if len(selected_indices) == 1 else None


def strip_reasoning(reply: str) -> str:
    """Return `reply` without the model's <think> blocks, including an unterminated one."""
    return re.split("<think(?:ing)?>", re.split("</think(?:ing)?>", reply)[-1])[0]


def _select_final_announcements(text: str, announced: list[Phrase]) -> list[Phrase]:
    """Return the phrases in `announced` that the reply does not supersede.

    An announcement supersedes earlier ones only after a conclusion or a self-correction.
    """
    if announced and _is_explicit_answer(text, announced[0]):
        # The explanation after an explicit answer discusses the other options, in words that can
        # look like a choice.
        correction = _CORRECTION.search(text, announced[0].mentions[-1].end)
        announced = [
            phrase
            for phrase in announced
            if _is_explicit_answer(text, phrase)
            or (correction and correction.start() < phrase.mentions[0].start)
        ]
    final_phrases = announced[:1]
    for earlier, later in pairwise(announced):
        if _CORRECTION_OR_CONCLUSION.search(
            text, earlier.mentions[-1].end, later.mentions[0].start
        ):
            final_phrases = []
        final_phrases.append(later)
    return final_phrases


def _is_explicit_answer(text: str, phrase: Phrase) -> bool:
    """Return whether `phrase` directly follows words such as "the answer is"."""
    start = phrase.mentions[0].start
    return bool(_EXPLICIT_ANSWER_PREFIX.search(text, max(0, start - CONTEXT_CHARACTERS), start))


def _select_opening_phrase(text: str, phrases: list[Phrase]) -> list[Phrase]:
    """Return the first phrase, in a list, if the reply starts with it as its answer.

    Return an empty list otherwise, such as when the reply enumerates all options.
    """
    if not phrases:
        return []
    first, last = phrases[0].mentions[0], phrases[0].mentions[-1]
    opens_reply = _EMPTY_PREFIX.fullmatch(text, 0, first.start) or (
        first.by_letter
        and _COPULA_PREFIX.fullmatch(text, 0, first.start)
        and SENTENCE_END.match(text, last.end)
    )
    enumerates_options = first.option_index == 0 and any(
        mention.by_letter and mention.option_index == 1 and _is_list_item(text, mention)
        for phrase in phrases[1:]
        for mention in phrase.mentions
    )
    is_answer = (
        opens_reply and _ENDS_OPENING_CHOICE.match(text, last.end) and not enumerates_options
    )
    return phrases[:1] if is_answer else []


def _is_list_item(text: str, mention: Mention) -> bool:
    """Return whether `mention` is formatted as a list item: before a colon or starting a line."""
    if text.startswith(":", mention.end):
        return True
    before = text[max(0, mention.start - CONTEXT_CHARACTERS) : mention.start]
    return bool(re.search(r"\n[ (-]*(?:option |选项)?\Z", before, re.IGNORECASE))
