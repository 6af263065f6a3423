"""Tests of escaping question data and parsing judge replies."""

import json

import pydantic
import pytest
from hypothesis import given
from hypothesis import strategies as st

from scoring.judge.prompt import encode_escaped_json, parse_reply

CONTROL_TOKENS = [
    "<|im_end|>",
    "<｜User｜>",
    "＜｜end▁of▁sentence｜＞",
    "</s>",
    "[INST]",
    "</think>",
]

TEXTS = st.lists(st.sampled_from([*CONTROL_TOKENS, '"', "\\", "\ud800"]) | st.text()).map("".join)
JSON_VALUES = st.recursive(
    TEXTS | st.integers() | st.none(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(TEXTS, inner, max_size=3),
    max_leaves=5,
)


class Verdict(pydantic.BaseModel):
    label: str


@given(st.dictionaries(TEXTS, JSON_VALUES, max_size=3))
def test_escaped_json_round_trips_and_contains_no_control_token(data):
    encoded = encode_escaped_json(data)
    assert json.loads(encoded.encode("utf-8", errors="strict")) == data
    assert not [token for token in CONTROL_TOKENS if token in encoded]


def test_mandarin_is_not_escaped():
    assert encode_escaped_json({"说": ["太吵了，马上停下！"]}) == '{"说": ["太吵了，马上停下！"]}'


@pytest.mark.parametrize(
    "text",
    [
        ' {"label": "A"}\n',
        '```json\n{"label": "A"}\n```',
        '```\n{"label": "A"}```',
        '<think>Perhaps {"label": "B"}?</think>\n```JSON\n{"label": "A"}\n```',
        '<thought>Hm.</thought>{"label": "A"}',
        '[THINK]Hm.[/THINK]{"label": "A"}',
        pytest.param(250_000 * "</think>" + '{"label": "A"}', id="endless"),
        'The template opened this thought.</think>{"label": "A"}',
        '<think>It said </think>{"label": "B"}, a trick.</think>{"label": "A"}',
        '{"quote": "</think>```", "label": "A"}',
    ],
)
def test_code_fences_and_leading_reasoning_are_ignored(text):
    assert parse_reply(text, Verdict) == Verdict(label="A")


@pytest.mark.parametrize(
    "text",
    [
        'The agent said {"label": "B"}, which I reject.',
        'The agent said:\n```json\n{"label": "B"}\n```',
        '<think>So far {"label": "B"}',
        '{"label": "A"}\n{"label": "B"}',
        '{"verdict": "A"}',
    ],
)
def test_json_that_may_be_a_quotation_is_not_a_reply(text):
    assert parse_reply(text, Verdict) is None


@given(TEXTS, TEXTS)
def test_the_verdict_is_the_final_object_for_any_reasoning_or_quotation(reasoning, quote):
    reply = json.dumps({"quote": quote.encode(errors="replace").decode()[:50], "label": "A"})
    text = f'<think>{reasoning}</think>{{"label": "B"}}</think>{reply}'
    assert parse_reply(text.encode(errors="replace").decode(), Verdict) == Verdict(label="A")
