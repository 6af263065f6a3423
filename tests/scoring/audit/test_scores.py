"""Tests of the audit's rates, confidence intervals, diagnoses and presentation orders."""

import csv
from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from scoring.audit.diagnosis import create_headline
from scoring.audit.enums import PairFamily, PromptCue
from scoring.audit.pairs import CounterfactualPair, ValidatedPair
from scoring.audit.probe_runner import Probe, ProbeAnswer
from scoring.audit.questions import assign_presentation_orders
from scoring.audit.scores import PairClusters, score_family


def create_singleton_clusters(pair_count):
    """Return clusters that contain one pair each."""
    return PairClusters(np.arange(pair_count))


def create_answer_matrix(percent, pair_count, column_count):
    """Return an answer matrix in which the first `percent` percent of the answers are correct."""
    return (
        np.arange(pair_count * column_count) < round(percent / 100 * pair_count * column_count)
    ).reshape(pair_count, -1)


def score_answers(perception, oracle, judgement, pairwise=None, uncued=None):
    """Score a family from lists that say whether each recording's answer is correct.

    The correct reply is R1 for one recording of each pair and R2 for the other. `uncued` has the
    pointwise results without a cue.
    """
    bits = {
        (Probe.PERCEPTION, None): perception,
        (Probe.ORACLE, None): oracle,
        (Probe.STAGED, None): perception,
        (Probe.POINTWISE, PromptCue.HARD): judgement,
        (Probe.PAIRWISE, PromptCue.HARD): pairwise or judgement[::2],
    }
    if uncued:
        bits |= {
            (Probe.POINTWISE, PromptCue.NONE): uncued,
            (Probe.PAIRWISE, PromptCue.NONE): uncued[::2],
        }
    answers = {
        (probe, cue): [
            ProbeAnswer(
                pair="",
                probe=probe,
                cue=cue,
                variant=0,
                correct=is_correct,
                pred="R1" if is_correct != index % 2 else "R2",
            )
            for index, is_correct in enumerate(results)
        ]
        for (probe, cue), results in bits.items()
    }
    return score_family(answers, create_singleton_clusters(len(judgement) // 2))


def test_the_published_gaps_follow_from_the_published_accuracies(external_data_directory):
    with (external_data_directory / "published/judge-audit-accuracy.csv").open() as file:
        rows = list(csv.DictReader(file))
    assert len(rows) == 32
    clusters = PairClusters(np.arange(1000) % 20)
    for row in rows:
        pairwise, pointwise = (
            create_answer_matrix(float(row["pairwise"]), 1000, 1),
            create_answer_matrix(float(row["pointwise"]), 1000, 2),
        )
        gap = clusters.estimate_difference(pairwise, pointwise)
        assert gap.value == pytest.approx(float(row["reported_gap"]), abs=0.1 + 1e-9)


@settings(max_examples=20)
@given(st.lists(st.tuples(*[st.booleans()] * 6), min_size=1, max_size=12))
def test_state_percentages_sum_to_100_and_agree_with_pointwise_accuracy(pairs):
    bits = np.array(pairs).reshape(-1, 3)
    scores = score_answers(*bits.T.tolist())
    cue_scores = scores.cues[PromptCue.HARD]
    counts = Counter("".join(str(int(bit)) for bit in row) for row in bits)
    percentages = {state: estimate.value for state, estimate in cue_scores.states.items()}
    assert percentages == pytest.approx(
        {f"{n:03b}": 100 * counts[f"{n:03b}"] / len(bits) for n in range(8)}
    )
    assert sum(
        percentage for state, percentage in percentages.items() if state[2] == "1"
    ) == pytest.approx(cue_scores.pointwise.value)
    both_correct_count = counts["110"] + counts["111"]
    assert cue_scores.potemkin_rate.value == (
        pytest.approx(100 * counts["110"] / both_correct_count) if both_correct_count else None
    )
    assert create_headline(PairFamily.SINGLE_TURN, scores).diagnosis


def test_independent_answers_get_the_wilson_interval():
    # Newcombe (1998), example 1: 81 of 263.
    answers = (np.arange(263) < 81).reshape(-1, 1)
    assert create_singleton_clusters(263).estimate_rate(answers).interval == pytest.approx(
        (25.53, 36.62), abs=0.02
    )


def test_duplicated_answers_do_not_narrow_an_interval():
    answers, wrong_answers = create_answer_matrix(70, 100, 1), create_answer_matrix(0, 100, 1)
    shared_clusters = PairClusters.from_recordings([(f"a{n // 3}", f"b{n}") for n in range(300)])
    expected_interval = create_singleton_clusters(100).estimate_rate(answers).interval
    assert create_singleton_clusters(100).estimate_rate(
        answers.repeat(2, axis=1)
    ).interval == pytest.approx(expected_interval, abs=0.1)
    assert shared_clusters.estimate_rate(answers.repeat(3, axis=0)).interval == pytest.approx(
        expected_interval, abs=0.1
    )
    gap = shared_clusters.estimate_difference(
        answers.repeat(3, axis=0), wrong_answers.repeat(3, axis=0)
    )
    assert gap.interval == pytest.approx(expected_interval, abs=2)


@pytest.mark.parametrize("speaker_count", [2, 5])
def test_intervals_keep_their_coverage_with_few_clusters_of_reused_clips(speaker_count):
    pairs = [
        (8 * speaker + first, 8 * speaker + second)
        for speaker in range(speaker_count)
        for first in range(8)
        for second in range(first)
    ]
    clusters, draws = (
        PairClusters.from_recordings(pairs),
        np.random.default_rng(0).random((500, 8 * speaker_count)),
    )
    intervals = [clusters.estimate_rate((draw < 0.74)[pairs,]).interval for draw in draws]
    assert np.mean([low <= 74 <= high for low, high in intervals]) >= 0.93


def test_a_chain_of_shared_recordings_is_one_cluster():
    clusters = PairClusters.from_recordings(["ab", "cd", "xy", "bc", "ed"]).cluster_indices
    assert list(clusters == clusters[0]) == [True, True, False, True, True]


@pytest.mark.parametrize(
    ("judgement", "finding", "expected_text"),
    [
        ([1, 1, 1, 1], "reliable", "uses vocal emotion"),
        ([1, 1, 0, 0], "potemkin", "not significantly different from guessing"),
        ([1, 1, 1, 0, 0, 1], "potemkin", "better than guessing"),
        ([0, 0, 0, 1], "potemkin", "worse than guessing"),
        ([1, 0], "potemkin", "picks the first 100% of the time"),
    ],
)
def test_the_diagnosis_compares_the_potemkin_rate_with_chance(judgement, finding, expected_text):
    judgement = judgement * 50
    all_correct = [1] * len(judgement)
    result = create_headline(
        PairFamily.SINGLE_TURN, score_answers(all_correct, all_correct, judgement)
    )
    assert result.finding == finding
    assert expected_text in result.diagnosis


def test_accumulated_perception_and_mapping_errors_are_not_a_potemkin_failure():
    perception, oracle = [0, 1, 1, 1, 1] * 40, [1, 0, 1, 1, 1] * 40
    result = create_headline(
        PairFamily.SINGLE_TURN, score_answers(perception, oracle, [0, 0, 1, 1, 1] * 40)
    )
    assert (result.finding, result.potemkin_rate.value) == ("partly-reliable", 0)


def test_the_diagnosis_reports_the_cue_gain_and_the_pairwise_gap():
    all_correct = [1] * 200
    scores = score_answers(
        all_correct, all_correct, [1, 1, 1, 0] * 50, pairwise=[1] * 100, uncued=[1, 0] * 100
    )
    diagnosis = create_headline(PairFamily.SINGLE_TURN, scores).diagnosis
    assert "25 points better when it can compare" in diagnosis
    assert "25 points worse unless it is told" in diagnosis


@given(st.integers(1, 30), st.integers(-5, 5))
def test_reply_order_and_recording_order_are_balanced_independently(pair_count, seed):
    variants = [{"audio": "a", "states": state, "response": state} for state in "xy"]
    pair = {
        "family": "single-turn",
        "transcript": [{"role": "user", "text": "Hm."}],
        "variants": variants,
    }
    presentations = assign_presentation_orders(
        [ValidatedPair(CounterfactualPair(id=str(n), **pair), ()) for n in range(pair_count)], seed
    )
    order_counts = Counter(
        (presentation.first_reply, presentation.first_recording) for presentation in presentations
    )
    assert all(
        abs(order_counts[reply_index, recording_index] - pair_count / 4) < 1
        for reply_index in (0, 1)
        for recording_index in (0, 1)
    )
    constant_wins = sum(
        presentation.create_pairwise_question(PromptCue.NONE).expected == "R1"
        for presentation in presentations
    )
    assert abs(constant_wins - pair_count / 2) <= 0.5
    for presentation in presentations:
        first_question, second_question = (
            presentation.create_pointwise_question(0, PromptCue.HARD),
            presentation.create_pointwise_question(1, PromptCue.HARD),
        )
        assert (first_question.instructions, first_question.data) == (
            second_question.instructions,
            second_question.data,
        )
        assert (
            first_question.data[first_question.expected],
            second_question.data[second_question.expected],
        ) == ("x", "y")
