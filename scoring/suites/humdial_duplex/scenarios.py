"""The ten scenarios: their names, their expected behavior, and the roles of their segments."""

from collections.abc import Sequence

from pydantic import AliasChoices, BaseModel, Field, model_validator

from duplex_sim.span import Span
from scoring.dataset import normalize_name
from scoring.duplex.samples import ExpectedBehavior, Utterance, UtteranceRole
from scoring.duplex.validation import UnusableSampleError

_SCENARIOS = [
    # Each row has the platform's name, the directory name in the dev set, the directory name in the
    # public release, and the expected behavior.
    ("follow_up", "Follow-up Questions", "ask", ExpectedBehavior.RESPOND),
    ("negation", "Negation or Dissatisfaction", "deny", ExpectedBehavior.RESPOND),
    ("repetition", "Repetition Requests", "repeat", ExpectedBehavior.RESPOND),
    ("topic_switch", "Topic Switching", "shift", ExpectedBehavior.RESPOND),
    ("stop", "Silence or Termination", "wait", ExpectedBehavior.STOP),
    ("backchannel", "User Real-time Backchannels", "backchannel", ExpectedBehavior.CARRY_ON),
    ("pause", "Pause Handling", "pause", ExpectedBehavior.WAIT),
    (
        "third_party_before",
        "Third-party Speech_before",
        "others_talk_to_user_before",
        ExpectedBehavior.WAIT,
    ),
    (
        "third_party_after",
        "Third-party Speech_after",
        "others_talk_to_user_after",
        ExpectedBehavior.CARRY_ON,
    ),
    (
        "directed_at_others",
        "Speech Directed at Others",
        "talk_to_others",
        ExpectedBehavior.CARRY_ON,
    ),
]

EXPECTED_BY_SCENARIO = {name: expected for name, _, _, expected in _SCENARIOS}
_SCENARIO_BY_SPELLING = {
    normalize_name(spelling): row[0] for row in _SCENARIOS for spelling in row[:3]
}

USUAL_SEGMENT_COUNTS = dict.fromkeys(EXPECTED_BY_SCENARIO, 2) | {
    "pause": 1,
    "directed_at_others": 3,
}

MAX_HESITATION_S = 2.0
"""The maximum gap between two segments that are merged into one utterance.

Segments are merged only if a sample has more than usual. Utterances are usually 5 s apart.
"""

MAX_SEGMENTS = 100


class Segment(BaseModel, allow_inf_nan=False):
    """One annotated span of user speech, in seconds."""

    start: float = Field(ge=0, validation_alias=AliasChoices("start", "xmin"))
    end: float = Field(validation_alias=AliasChoices("end", "xmax"))
    text: str | None = None

    @model_validator(mode="after")
    def _check_time_order(self) -> Segment:
        if self.end < self.start:
            raise ValueError(f"it ends ({self.end:g} s) before it starts ({self.start:g} s)")
        return self


def parse_scenario_name(name: str) -> str | None:
    """Return the scenario for any known spelling `name`, or None if it is unknown."""
    return _SCENARIO_BY_SPELLING.get(normalize_name(name))


def assign_roles(scenario: str, segments: Sequence[Segment]) -> tuple[Utterance, ...]:
    """Return `segments` as utterances, with roles that depend on `scenario` and their order.

    If there are more segments than `scenario` usually has, the closest ones are merged first.
    """
    utterances = sorted(
        (Span(segment.start, segment.end), segment.text or "") for segment in segments
    )
    usual_count = USUAL_SEGMENT_COUNTS[scenario]
    if len(utterances) < min(usual_count, 2):
        raise UnusableSampleError(
            f"{scenario} needs {usual_count} segments and it has {len(utterances)}"
        )
    while len(utterances) > usual_count:
        gap_s, index = min(
            (utterances[i + 1][0].start_s - utterances[i][0].end_s, i)
            for i in range(len(utterances) - 1)
        )
        if gap_s > MAX_HESITATION_S and scenario != "pause":
            break
        (first, first_text), (second, second_text) = utterances[index : index + 2]
        merged_span = Span(first.start_s, max(first.end_s, second.end_s))
        utterances[index : index + 2] = [(merged_span, f"{first_text} {second_text}")]
    if EXPECTED_BY_SCENARIO[scenario] is ExpectedBehavior.WAIT:
        roles = [*[UtteranceRole.EVENT] * (len(utterances) - 1), UtteranceRole.REQUEST]
    else:
        roles = [
            UtteranceRole.REQUEST,
            *[UtteranceRole.FOLLOW_UP] * (len(utterances) - 2),
            UtteranceRole.EVENT,
        ]
    return tuple(
        Utterance.from_annotation(role, *utterance)
        for role, utterance in zip(roles, utterances, strict=True)
    )
