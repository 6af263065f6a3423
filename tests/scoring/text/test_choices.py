"""Tests of parsing and shuffling multiple-choice options and their gold answers."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from duplex_sim.errors import InputError
from scoring.text.choices import find_gold_index, shuffle_options, split_options

WORDS = list("abcdefghij")
SOUNDS = ["A cough", "A sigh", "Rain on a roof", "Rain"]


@given(st.permutations(WORDS), st.integers(0, 9))
def test_the_order_of_options_depends_on_the_seed_and_item_alone(options, seed):
    order = shuffle_options(options, seed, "x")
    assert order == shuffle_options(WORDS, seed, "x")
    assert sorted(order) == sorted(WORDS)
    assert (
        len({order, shuffle_options(options, seed + 1, "x"), shuffle_options(options, seed, "y")})
        == 3
    )


def test_shuffled_positions_are_uniformly_distributed():
    positions = [shuffle_options(SOUNDS, 0, str(item)).index("Rain") for item in range(2_000)]
    assert all(430 < positions.count(position) < 570 for position in range(4))


@pytest.mark.parametrize(
    "raw_options",
    [
        "A. Plan B. Later\r\n\r\nB. A sigh\n",
        "(a) Plan B. Later\n(b) A sigh",
        ["Plan B. Later", " A sigh"],
        ["A. Plan B. Later", "B. A sigh"],
        {"b": "A sigh", "a": "Plan B. Later", "c": None},
    ],
)
def test_all_option_formats_parse_to_the_same_texts(raw_options):
    assert split_options(raw_options) == ("Plan B. Later", "A sigh")


def test_options_may_share_a_line():
    assert split_options("A: yes, B: no") == ("yes", "no")
    assert split_options("A、是 B、否") == ("是", "否")


@pytest.mark.parametrize(
    "raw_options", ["yes or no", ["yes"], ["yes", ""], {"A": "x", "C": "y"}, None]
)
def test_invalid_options_are_rejected(raw_options):
    with pytest.raises(InputError, match="options"):
        split_options(raw_options)


@pytest.mark.parametrize("answer", ["B", " b ", "(B)", "B.", "a SIGH", "B. A sigh", "Ｂ"])
def test_the_gold_answer_is_a_letter_or_a_text(answer):
    assert find_gold_index(answer, SOUNDS) == 1


@pytest.mark.parametrize("answer", ["E", "", "B. A cough", 1, None])
def test_an_ambiguous_or_unknown_gold_answer_is_rejected(answer):
    with pytest.raises(InputError, match="the answer"):
        find_gold_index(answer, SOUNDS)
