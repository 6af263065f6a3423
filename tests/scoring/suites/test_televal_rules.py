"""Tests for TELEVAL's matching, scaling and averages that run no sessions."""

import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from duplex_sim.errors import InputError
from scoring.settings import Scoring
from scoring.suites.televal import SUITE
from scoring.suites.televal.catalogue import (
    GROUP_BY_DATASET,
    GROUPS,
    GradingFamily,
    get_grading_family,
)
from scoring.suites.televal.matching import matches_reference, read_reference, tokenize
from scoring.suites.televal.speech_grading import compute_emotion_match
from scoring.suites.televal.text_grading import RUBRICS, compute_overall_grade, scale_grade
from scoring.summary import bootstrap_runs
from tests.support.grading_helpers import compute_suite_totals, read_published_table

NOISE_COLUMNS = {
    "clean": "llamaqa-zh",
    "reverb_3000ms": "reverb_rt60_3000ms-zh",
    "white_m5db": "white_-5dB-zh",
    "babble_m5db": "babble_-5dB-zh",
    "single_bg_m5db": "single_background_speaker_-5dB-zh",
    "multi_bg_m5db": "multi_background_speakers_-5dB-zh",
    "complex_m5db": "complex_env_-5dB-zh",
    "complex_reverb_m5db": "complex_env_reverb_-5dB-zh",
    "distortion_0_6": "distortion_rate_0.6-zh",
    "packet_loss_50": "packet_loss_rate_50-zh",
    "distance_5m": "rt60_400ms_distance_5m-zh",
    "lowpass_100hz": "lowpass_filter_100Hz-zh",
}


def compute_dataset_totals(dataset_summaries):
    """Return the suite's metrics from the sample count and the mean score of each dataset."""
    means = {
        name: (size, {get_grading_family(name).measure: mean})
        for name, (size, mean) in dataset_summaries.items()
    }
    return compute_suite_totals(SUITE, means)


def test_group_averages_match_all_48_published_values(external_data_directory):
    rows = read_published_table(external_data_directory, "televal-group-averages.csv")
    assert len(rows) == 48
    for row in rows:
        counts = map(int, row["sample_counts"].split(";"))
        scores = map(float, row["scores"].split(";"))
        dataset_summaries = zip(
            GROUPS[row["group"]].datasets, zip(counts, scores, strict=True), strict=True
        )
        average = compute_dataset_totals(dict(dataset_summaries))[row["group"]]
        assert average == pytest.approx(float(row["published_average"]), abs=0.007), row


def test_robustness_averages_match_all_12_published_values(external_data_directory):
    rows = read_published_table(external_data_directory, "televal-robustness.csv")
    assert len(rows) == 12
    for row in rows:
        dataset_summaries = {
            name: (300, float(row[column])) for column, name in NOISE_COLUMNS.items()
        }
        assert (
            f"{compute_dataset_totals(dataset_summaries)['robustness']:.2f}"
            == row["published_average"]
        ), row


def test_robustness_is_a_plain_mean_and_is_unknown_without_one_of_its_ten_conditions():
    dataset_summaries = dict.fromkeys(NOISE_COLUMNS.values(), (300, 50.0)) | {
        "white_-5dB-zh": (3, 0.0)
    }
    assert compute_dataset_totals(dataset_summaries)["robustness"] == 45
    del dataset_summaries["babble_-5dB-zh"]
    assert np.isnan(compute_dataset_totals(dataset_summaries)["robustness"])


def test_metric_names_can_be_derived_from_ungraded_rows():
    rows = [{"id": "a", "language": "zh", "scenario": "age-zh"}]
    names = list(SUITE.totals(bootstrap_runs(SUITE, Scoring(), rows)[0], Scoring()))
    assert names[0] == "age"
    assert set(names) == set(compute_dataset_totals(dict.fromkeys(GROUP_BY_DATASET, (1, 1.0))))
    assert "final" not in names


def require_all(*items):
    """Return a reference answer that requires all of `items`."""
    return {"__tuple__": True, "items": list(items)}


@pytest.mark.parametrize(
    ("answer", "reply", "expected"),
    [
        # These cases were checked against the official matcher.
        ("北京", "北，京", True),
        ("3", "3.14", True),
        ("3", "13个", False),
        ("12", "十二", False),
        ("paris", "Not Paris.", True),
        # The official matcher treats these punctuation marks as Chinese characters.
        ("北京", "北…京", True),
        ("“红楼梦”", "是《红楼梦》", True),
        ("rock’n’roll", "rock 'n' roll", True),
        ("café", "CAFE\u0301", True),
        ("cafe", "café", False),
        ("c++", "用C语言", False),
        ("c++", "用C++写", True),
        (["红黄", require_all("红", "黄")], "黄色和红色", True),
        (["红黄", require_all("红", "黄")], "红色", False),
        (require_all(["一", "1"], require_all("甲", ["乙", "丙"])), "丙、甲和1", True),
        (require_all(["一", "1"], require_all("甲", ["乙", "丙"])), "丙和1", False),
        (["。", "北京"], "上海", False),
        (1949, "1949年", True),
        ("1949", "1949年", True),
        ("3.10", "3.10版", True),
        ("[3.10]", "3.1版", False),
        ("[1949", "1949年", True),
    ],
)
@pytest.mark.parametrize("encode", [False, True], ids=["jsonl", "parquet"])
def test_a_reply_matches_by_its_tokens(answer, reply, expected, encode):
    value = json.dumps(answer) if encode and answer != "[3.10]" else answer
    assert matches_reference(read_reference(value), reply) is expected


@pytest.mark.parametrize(
    "answer", ["。", "", None, float("nan"), [], require_all(), [require_all("…")]]
)
def test_a_reference_without_tokens_is_discarded(answer):
    assert read_reference(answer) is None


@pytest.mark.parametrize("answer", [{"text": "a"}, "[" * 30 + "1" + "]" * 30])
def test_a_reference_with_an_unsupported_structure_is_rejected(answer):
    with pytest.raises(InputError, match="its answer"):
        read_reference(answer)


def test_an_integer_reference_stored_as_a_float_matches():
    assert matches_reference(read_reference(1949.0), "1949年")


TEXTS = st.lists(st.sampled_from("aB1é\u0301北京+，…\0 ")).map("".join)


@given(TEXTS, TEXTS.filter(tokenize), TEXTS)
def test_an_answer_is_found_between_any_sentences_and_never_in_silence(before, answer, after):
    assert matches_reference(answer, f"{before}。{answer}。{after}")
    assert not matches_reference(answer, "")


def test_grades_are_scaled_quadratically_and_truncated_only_on_request():
    assert [scale_grade(grade, False) for grade in range(6)] == [0, 4, 16, 36, 64, 100]
    assert (scale_grade(4.5, False), scale_grade(4.5, True)) == (81, 64)


@pytest.mark.parametrize(
    ("emotion", "naturalness", "confused", "expected"),
    [(5, 4, 0, 4.5), (3, 5, 0, 3), (4, 3, 0, 3.5), (2, 2, 0, 2), (5, 5, 1, 2), (1, 1, 1, 1)],
)
def test_empathy_is_the_mean_of_its_parts_within_two_caps(emotion, naturalness, confused, expected):
    grades = {"emotion": emotion, "naturalness": naturalness, "confused_pronouns": confused}
    assert compute_overall_grade(GradingFamily.EMPATHY, grades) == expected


def test_a_quoted_grade_is_parsed_and_an_out_of_range_grade_is_rejected():
    parse_reply = RUBRICS[GradingFamily.AGE].reply_type.model_validate_json
    assert parse_reply('{"reason": "", "mark": "4.5"}').mark == 4.5
    for grade in (6, -1):
        with pytest.raises(ValueError, match="mark"):
            parse_reply(json.dumps({"reason": "", "mark": grade}))


@pytest.mark.parametrize("rubric", RUBRICS.values(), ids=RUBRICS)
def test_each_judged_family_has_a_prompt_that_mentions_each_scale(rubric):
    prompt = rubric.prompt.read_text("utf-8")
    assert all(f"`{name}`" in prompt for name in rubric.scales)


@pytest.mark.parametrize(
    ("acceptable_labels", "expected"),
    [
        (["sadness", "neutral"], 20),
        (["sadness", "neutral", "neutral"], 70),
        (["sadness", "anger", "neutral"], 20),
        (["fear"], 0),
    ],
)
def test_a_neutral_voice_counts_only_if_most_labels_are_neutral(acceptable_labels, expected):
    probabilities = {"neutral": 0.7, "sadness": 0.2, "anger": 0.1}
    assert compute_emotion_match(probabilities, acceptable_labels) == pytest.approx(expected)
