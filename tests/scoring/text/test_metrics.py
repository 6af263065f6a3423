"""Tests of WER, CER, BLEU and ROUGE-L."""

import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from scoring.text.error_rates import EditCounts, count_character_edits, count_word_edits
from scoring.text.ngram_metrics import compute_bleu, compute_rouge_l


@pytest.mark.parametrize(
    ("reference", "hypothesis"),
    [
        ("Don’t go, well-meaning Ann!", "dont go well meaning ann"),
        ("twenty-five percent of one thousand", "25% of 1,000"),
        ("three point five", "３.５"),
    ],
)
def test_equivalent_spellings_have_no_word_errors(reference, hypothesis):
    assert count_word_edits(reference, hypothesis).rate == 0


@pytest.mark.parametrize(
    ("reference", "hypothesis"),
    [
        ("今天天气很好。", "今天 天氣…很好！"),
        ("2024年有12个月", "二〇二四年有十二个月"),
        ("涨了50%，OK", "涨了百分之五十ok"),
    ],
)
def test_equivalent_spellings_have_no_character_errors(reference, hypothesis):
    assert count_character_edits(reference, hypothesis).rate == 0


def test_edits_are_counted_against_the_references_length():
    counts = [
        count_word_edits("the cat sat down", "the hat sat"),
        count_word_edits("yes", "oh yes"),
    ]
    assert counts == [EditCounts(2, 4), EditCounts(1, 1)]
    assert counts[0].rate == 2 / 4
    assert count_character_edits("北京", "南京市") == EditCounts(2, 2)


def test_an_empty_hypothesis_deletes_every_word_and_an_empty_reference_has_no_rate():
    assert count_word_edits("good morning", "") == EditCounts(2, 2)
    assert count_word_edits("…", "hello") == EditCounts(1, 0)
    assert count_word_edits("", "").rate is None


@given(st.text(st.characters(), max_size=30), st.text("0123456789.%/年-:", max_size=40))
def test_any_text_equals_itself(text, number):
    assert count_word_edits(text + number, text + number).edit_count == 0
    assert count_character_edits(text + number, text + number).edit_count == 0


def test_bleu_is_the_geometric_mean_of_smoothed_precisions():
    # The matches are 3 of 4 unigrams, 1 of 3 bigrams, 0 of 2 trigrams and 0 of 1 four-gram.
    # Smoothing counts zero matches as 0.1.
    precisions = 3 / 4 * 1 / 3 * 0.1 / 2 * 0.1 / 1
    brevity = math.exp(1 - 5 / 4)
    assert compute_bleu("Take a short rest.", "take a nap.") == pytest.approx(
        brevity * precisions**0.25
    )


def test_rouge_l_is_the_f_measure_of_the_longest_common_subsequence():
    # This is the example in section 3.1 of Lin (2004).
    assert compute_rouge_l("police killed the gunman", "police kill the gunman") == 0.75
    assert compute_rouge_l("police killed the gunman", "the gunman kill police") == 0.5


def test_an_empty_reply_scores_zero():
    assert compute_bleu("Take a rest.", "") == compute_rouge_l("Take a rest.", "") == 0
