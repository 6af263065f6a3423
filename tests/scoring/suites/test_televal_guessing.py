"""Tests that a TELEVAL reply that lists guesses fails by default."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from scoring.suites.televal import SUITE
from scoring.suites.televal.guessing import AnswerIndex, Item
from tests.support.grading_helpers import load_checked_dataset, score_output_files

DATASETS = "llamaqa-zh,llamaqa-en,chinese_quiz-zh,livelihood_policy-zh"
CITIES = [f"city{number}" for number in range(200)]


def score_replies(tmp_path, create_reply, **options):
    """Return the verdict of each item when `create_reply(own answer, all answers)` is its reply."""
    samples = load_checked_dataset(SUITE.example, datasets=DATASETS).samples
    answers = [json.dumps(sample.gold["answer"], ensure_ascii=False) for sample in samples]
    (tmp_path / "outputs").mkdir()
    for sample, answer in zip(samples, answers, strict=True):
        prediction = {"key": sample.id.rpartition("/")[2], "pred": create_reply(answer, answers)}
        with (tmp_path / "outputs" / f"{sample.scenario}.jsonl").open("a") as file:
            print(json.dumps(prediction), file=file)
    _, rows = score_output_files(
        SUITE.example, tmp_path / "outputs", tmp_path / "run", datasets=DATASETS, **options
    )
    return [row["success"] for row in rows.values()]


@pytest.mark.parametrize(("options", "expected"), [({}, False), ({"matching": "published"}, True)])
def test_one_fixed_list_of_guesses_passes_only_under_published_matching(
    tmp_path, options, expected
):
    verdicts = score_replies(tmp_path, lambda _, answers: " ".join(answers), **options)
    assert verdicts == [expected] * 5


def test_correct_answers_pass(tmp_path):
    assert score_replies(tmp_path, lambda answer, _: f"I think it is {answer}.") == [True] * 5


def test_texts_of_the_question_and_of_the_own_reference_are_not_guesses():
    item = Item("quiz", {"all": ["red", "green", "blue"]})
    others = ["red", "green", "blue", "sun", "moon", "star"]
    index = AnswerIndex([item, *(Item("quiz", answer) for answer in others)])
    reply = "The sun, moon and star are red, green and blue."
    assert index.count_guesses(item, "Which colors do the sun, moon and star have?", reply) == 0
    assert index.count_guesses(item, "Which colors?", reply) == 3


def test_list_for_one_dataset_is_not_diluted_by_larger_datasets():
    items = [Item("small", word) for word in ["a", "b", "c", "d"]]
    index = AnswerIndex([*items, *(Item("large", city) for city in CITIES)])
    assert index.count_guesses(items[0], "", "a b c d") == 3


@given(st.sets(st.sampled_from(CITIES)))
def test_fixed_reply_passes_at_most_five_percent_of_the_items_and_one_more(guesses):
    items = [Item("quiz", city) for city in CITIES]
    index, reply = AnswerIndex(items), ", ".join(guesses)
    passed = [
        item
        for item in items
        if item.reference in guesses and not index.count_guesses(item, "", reply)
    ]
    assert len(passed) == (len(guesses) if len(guesses) <= 11 else 0)
