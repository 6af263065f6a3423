"""Classification of a reply's stance toward each option it mentions, from the adjacent words."""

import re
from dataclasses import dataclass
from enum import Enum, auto
from itertools import pairwise

from scoring.text.mentions import CONTEXT_CHARACTERS, Mention


def compile_alternatives(*patterns: str, suffix: str = "") -> re.Pattern[str]:
    """Compile a case-insensitive regex that matches any of `patterns`, followed by `suffix`."""
    return re.compile(f"(?:{'|'.join(patterns)}){suffix}", re.IGNORECASE)


GAP_BEFORE_MENTION = r"[\s:=>\"'(,—-]*(?:(?:the )?(?:option|choice|letter)|选项)?[\s:\"'(]*\Z"
"""The punctuation and filler words allowed between a preceding phrase and the mention."""
_OPTIONAL_ADVERB = r"(?:(?:most |very )?(?:\w{3,12}ly|also|still|therefore|thus) )?"
_CHINESE_COPULA = r"(?:应该|应当|应|就|可能|只能)?(?:是|为)"

# These patterns match the text before a mention.
_ANNOUNCEMENT_PREFIX = compile_alternatives(
    r"\b(?<!each )(?<!every )(?:answer|choice|option|selection|guess"
    r"|(?:best|right|correct) (?:match|fit|one|description|response))(?: here| to \w+ question)?"
    rf"(?:\"? ?[:=>\n]|'s| (?:is|(?:would|should|must|has to|would have to) be)\b)"
    rf" ?{_OPTIONAL_ADVERB}",
    rf"\bI(?:'d|'ll|'m| would| will| am)? (?:have to |rather )?{_OPTIONAL_ADVERB}"
    r"(?:choose|chose|pick|select|say|answer|go(?:ing)? (?:with|for)|lean(?:ing)? towards?)",
    r"\bthe most likely is",
    r"(?:答案|(?<=[^个各\W])选项|选择|回答|我的判断|最\w{1,8}的(?:一项)?)"
    rf"(?:{_CHINESE_COPULA}|:|\n)",
    r"答案|答:|选择?|倾向于",
    suffix=GAP_BEFORE_MENTION,
)
_CONCLUSION_PREFIX = compile_alternatives(
    r"\b(?:so|therefore|thus|hence|wait|correction|actually)(?:,? no\.?)?,?(?: it's| it is)?",
    r"\bI meant?|(?<!\w)不对,是",
    rf"(?:所以|因此|故|综上(?:所述)?|其实|实际上|哦不|说错了),?(?:{_CHINESE_COPULA})?|只能是",
    r"\b(?:conclusion|verdict)(?::| is)|结论[是为:]",
    suffix=GAP_BEFORE_MENTION,
)
_REJECTION_PREFIX = compile_alternatives(
    r"(?:\b(?:not|never|no|neither|nor|cannot|without|unlikely|(?<=I )doubt)|n't)"
    r"(?: (?:to|be|an?|any|at all|even|really|sounds?|seems?|like|choose|pick|say|go with|hear|"
    r"think|believe|that|it's|it is|the answer is|signs? of))*(?!,)",
    r"\b(?:rather than|instead of|as opposed to|unlike|except|is anything but)",
    r"\b(?:rul(?:e|es|ed|ing) out|(?:eliminat|exclud)\w+|least likely(?: \w+)? is)",
    r"\bif (?:the answer|it) (?:is|was|were)",
    r"(?:(?<!不得)不|没有?|无法|并非|而非)(?:应该?|能|会|可能|太|那么|认为|觉得)?"
    r"(?:(?:答案)?是|像是?|选择?)?(?!,)",
    r"排除|[别误错]选|(?:如果|假如|若)(?:选择?|答案是|是)",
    suffix=GAP_BEFORE_MENTION,
)
_FALSE_PREFIX = compile_alternatives(
    r"\b(?:wrong|incorrect|false) (?:answer|choice|option|one|statement)s?(?: is| are|:)",
    r"(?:错误|不正确|不对|有误)的?(?:选项|答案|说法|一项)?(?:是|为|有|:)",
    suffix=GAP_BEFORE_MENTION,
)
_TRUE_PREFIX = compile_alternatives(r"正确的(?:说法|一项)?(?:是|为|有)", suffix=GAP_BEFORE_MENTION)
_ASIDE_PREFIX = compile_alternatives(
    r"\b(?:although|(?:even )?though|while)\b[^,;:.!?\n]*(?![,:\n])",
    r"\b(?:you|one|some|many|people) (?:might|may|would|could) (?:think|say|pick|choose)"
    r"(?: it's| it is| the answer is)?",
    r"\b(?:tempting|second.best) (?:answer|choice|option) (?:is|would be)",
    r"\bI (?:first |initially )(?:thought|considered)|\b(?:at first|initially) I \w+",
    r"\b(?:between|than(?: to| with)?|over|less|compared (?:with|to))",
    r"(?:虽然|尽管|有人|很多人|一开始我|本来想)[^,;:.。!?\n但]*(?![,:\n])",
    r"比起?|与其说?是?|其次是",
    suffix=GAP_BEFORE_MENTION,
)

# These patterns match the text after a mention.
_GAP_AFTER_MENTION = r"[ \"'):.—-]*(?:选?项)?的?(?:说法|表述|描述)?"
"""The punctuation and filler words allowed between the mention and a following phrase."""
_ANNOUNCEMENT_SUFFIX = re.compile(
    rf"{_GAP_AFTER_MENTION}(?:(?:is|would be|seems) {_OPTIONAL_ADVERB}(?:the |my )?"
    r"(?:(?:correct|right|final) (?:answer|choice|option)|answer|best|most \w+|closest)\b"
    r"|(?:fits|matches) best|best (?:fits|matches|describes|captures)"
    r"|(?:才?是|为)?(?:正确的?答案|正确选项|答案(?![是为:])"
    r"|最(?:符合|合适|恰当|准确|贴切|佳)|符合题意))",
    re.IGNORECASE,
)
_FALSE_SUFFIX = re.compile(
    rf"{_GAP_AFTER_MENTION}(?:(?:(?:is|are|seems?) {_OPTIONAL_ADVERB})?"
    r"(?:wrong|incorrect|false|unlikely|ruled out|the (?:least likely|worst))\b"
    rf"|(?:is|are|does|do|would|can)(?: ?{_OPTIONAL_ADVERB}not|n't)\b|can't"
    r"|(?:[都均也]|肯定|显然)?是?"
    r"(?:错|有误|不是|不对|不正确|不符|不太?像\b|不合|不准确|不恰当|最?不太?可能|可以?排除))",
    re.IGNORECASE,
)
_TRUE_SUFFIX = re.compile(
    rf"{_GAP_AFTER_MENTION}(?:(?:is|are) {_OPTIONAL_ADVERB}(?:correct|right|true)\b"
    r"|[都均也才]?是?(?:正确|对的))",
    re.IGNORECASE,
)
_ASIDE_SUFFIX = re.compile(
    rf"{_GAP_AFTER_MENTION}(?:\?|(?:is|seems|fits) (?:less|worse|tempting)\b|之间|次之|不如)",
    re.IGNORECASE,
)
SENTENCE_END = re.compile(r"[ \"')]*(?:[.。!\n]|\Z)")

# These patterns match the text between two mentions.
_CONNECTIVES_ONLY = re.compile(
    r"\W*(?:(?:or|nor|and|but|(?:al)?though|maybe|perhaps|possibly|else|also|it|could|might|may|"
    r"be|option|或者?|还是|也许|也?可能|也可以|就?是|和|与|及|选项?)\W*)+"
    r"|[ \"'()]*[/、&|][ \"'()]*(?:选项)?",
    re.IGNORECASE,
)
_CONJUNCTION = compile_alternatives(
    r"\b(?:or|nor|and|maybe|perhaps|possibly|could|might|may)\b",
    "[或和与及/、&|]|还是|也许|可[能以]|^就是",
)
_PUNCTUATION_ONLY = re.compile(r"\W*")


class Stance(Enum):
    """The position that a reply takes on an option."""

    CHOSEN = auto()
    NAMED = auto()
    """The option is mentioned without any sign of acceptance or rejection."""
    ASIDE = auto()
    """The option is conceded, used in a comparison, questioned or attributed to someone else."""
    RULED_OUT = auto()
    """The option is rejected, as in "not A"."""


@dataclass(frozen=True)
class Phrase:
    """Consecutive mentions that share one stance, such as "A or B"."""

    mentions: list[Mention]
    stance: Stance


class StanceClassifier:
    """Groups the mentions in one reply into phrases and assigns a stance to each.

    If `asks_for_false_statement` is set, calling an option false chooses it.
    """

    def __init__(self, text: str, mentions: list[Mention], asks_for_false_statement: bool) -> None:
        self._mentions = mentions
        boundaries = [
            0,
            *(offset for mention in mentions for offset in (mention.start, mention.end)),
            len(text),
        ]
        self._gaps = [
            text[start:end] for start, end in zip(boundaries[::2], boundaries[1::2], strict=True)
        ]
        stances = Stance.CHOSEN, Stance.RULED_OUT
        self._stance_if_true, self._stance_if_false = (
            stances[::-1] if asks_for_false_statement else stances
        )

    def classify_phrases(self) -> list[Phrase]:
        """Return the phrases of the reply in order, each with its stance."""
        starts = [
            index
            for index in range(len(self._mentions))
            if not (index and self._continues_phrase(index))
        ]
        phrases = []
        for start, end in pairwise([*starts, len(self._mentions)]):
            prefix_stance, suffix_stance = (
                self._classify_prefix(start),
                self._classify_suffix(end - 1),
            )
            if prefix_stance is Stance.ASIDE:
                prefix_stance = (
                    suffix_stance if suffix_stance is Stance.RULED_OUT else prefix_stance
                )
            elif (
                prefix_stance
                and suffix_stance not in (None, prefix_stance, Stance.ASIDE)
                and end - start > 1
            ):
                # The first mention has its own stance, as in "The answer is B, A and C are wrong."
                phrases.append(Phrase([self._mentions[start]], prefix_stance))
                start, prefix_stance = start + 1, None
            phrases.append(
                Phrase(self._mentions[start:end], prefix_stance or suffix_stance or Stance.NAMED)
            )
        return phrases

    def _classify_prefix(self, index: int) -> Stance | None:
        """Return the stance that the text before mention `index` expresses, if any."""
        before = self._gaps[index][-CONTEXT_CHARACTERS:]
        if _FALSE_PREFIX.search(before):
            return self._stance_if_false
        if _REJECTION_PREFIX.search(before):
            return Stance.RULED_OUT
        if _ASIDE_PREFIX.search(before):
            return Stance.ASIDE
        if _TRUE_PREFIX.search(before):
            return self._stance_if_true
        is_conclusion = _CONCLUSION_PREFIX.search(before) and SENTENCE_END.match(
            self._gaps[index + 1]
        )
        return Stance.CHOSEN if is_conclusion or _ANNOUNCEMENT_PREFIX.search(before) else None

    def _classify_suffix(self, index: int) -> Stance | None:
        """Return the stance that the text after mention `index` expresses, if any."""
        after = self._gaps[index + 1][:CONTEXT_CHARACTERS]
        if _ANNOUNCEMENT_SUFFIX.match(after):
            return Stance.CHOSEN
        if _FALSE_SUFFIX.match(after):
            return self._stance_if_false
        if _TRUE_SUFFIX.match(after):
            return self._stance_if_true
        return Stance.ASIDE if _ASIDE_SUFFIX.match(after) else None

    def _continues_phrase(self, index: int) -> bool:
        """Return whether mention `index` is in the same phrase as the previous mention."""
        gap, after = self._gaps[index], self._gaps[index + 1][:CONTEXT_CHARACTERS]
        if len(gap) > CONTEXT_CHARACTERS:
            return False
        if _CONNECTIVES_ONLY.fullmatch(gap) and _CONJUNCTION.search(gap):
            return True
        if not _PUNCTUATION_ONLY.fullmatch(gap):
            return False
        if (
            self._mentions[index - 1].by_letter
            and not self._mentions[index].by_letter
            and "\n" not in gap
        ):
            # A letter followed by the text of a different option, as in "B. anger" where B is not
            # anger, is one ambiguous phrase.
            return bool(SENTENCE_END.match(after))
        if re.search("[.。\n]", gap):
            return bool(_PUNCTUATION_ONLY.fullmatch(after)) and not self._classify_prefix(index - 1)
        return bool(_PUNCTUATION_ONLY.fullmatch(after) or _CONNECTIVES_ONLY.fullmatch(after))
