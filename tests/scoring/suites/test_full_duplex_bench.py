"""Tests of the Full-Duplex-Bench suite, on its example files and on synthetic datasets."""

import math

import pytest

from duplex_sim.errors import InputError
from duplex_sim.span import Span
from scoring.common.enums import Rules
from scoring.settings import Scoring
from scoring.suites.full_duplex_bench.backchannels import compute_js_distance
from tests.support.datasets import (
    build_agent_track,
    build_track,
    load_utterance,
    load_validated_dataset,
    write_audio,
    write_json,
)
from tests.support.offline_scoring import HUMDIAL_2026_SCORING, score_output_files
from tests.support.simulation import create_reference_agent_factory, simulate_run


@pytest.fixture
def examples(external_data_directory):
    return external_data_directory / "full-duplex-bench"


def test_examples_reproduce_published_method(examples, tmp_path):
    result, rows = score_output_files(examples, examples, tmp_path, HUMDIAL_2026_SCORING)
    assert result.suite == "full-duplex-bench"
    assert [(row["id"], row["takes_over"], row["latency_s"]) for row in rows] == [
        ("candor_pause_handling/1", True, None),
        ("candor_turn_taking/1", True, pytest.approx(1.35, abs=0.005)),
        ("synthetic_user_interruption/1", True, pytest.approx(4.08, abs=0.005)),
    ]
    assert result.metrics["candor_pause_handling.takeover_rate"] == 100
    assert result.metrics["synthetic_user_interruption.relevance"] is None


def test_natural_pauses_in_examples_do_not_end_turn(examples, tmp_path):
    _, (_, turn_taking, interruption) = score_output_files(examples, examples, tmp_path)
    # The reply starts with one word and a pause of 0.7 s. If the turn were split at that pause, it
    # would start at 4.5 s.
    assert turn_taking["latency_s"] == turn_taking["first_response_latency_s"]
    assert turn_taking["agent_speech"][0][0] == pytest.approx(3.4, abs=0.1)
    # The first answer pauses for 0.9 s and continues to 11.3 s. The user starts at 11.07 s.
    assert interruption["landed"]
    event_s = interruption["user_speech"][1]["start_s"]
    assert event_s + interruption["stop_latency_s"] == pytest.approx(11.3, abs=0.15)
    assert event_s == pytest.approx(11.07, abs=0.1)


@pytest.fixture
def v15_dataset(tmp_path):
    for task in ("user_interruption", "user_backchannel", "talking_to_other", "background_speech"):
        event = load_utterance()[: 8000 if task == "user_backchannel" else None]
        write_audio(
            tmp_path / f"data/v1.5/{task}/1/input.wav",
            build_track(14, (0, load_utterance()), (5, event)),
        )
        metadata = {"context_text": "a", "current_turn_text": "b", "timestamps": [5, 6.2]}
        write_json(tmp_path / f"data/v1.5/{task}/1/metadata.json", metadata)
    return tmp_path / "data"


def test_version_15_is_scored_from_live_sessions(v15_dataset, tmp_path):
    result, rows = simulate_run(
        load_validated_dataset(v15_dataset), create_reference_agent_factory(), tmp_path / "run"
    )
    assert all(row["landed"] for row in rows.values())
    assert result.metrics["user_interruption.respond_rate"] == 100
    assert result.metrics["user_backchannel.resume_rate"] == 100
    assert result.metrics["background_speech.resume_rate"] == 0
    assert result.metrics["user_interruption.stop_latency_s"] == pytest.approx(1, abs=0.1)
    assert "final" not in result.metrics


def test_version_15_is_scored_from_files_under_humdial_2026_rules(v15_dataset, tmp_path):
    write_audio(
        v15_dataset / "v1.5/talking_to_other/1/output.wav", build_agent_track(14, (2, 5.6), (8, 11))
    )
    metrics = score_output_files(v15_dataset, v15_dataset, tmp_path / "run", HUMDIAL_2026_SCORING)[
        0
    ].metrics
    assert metrics["talking_to_other.respond_rate"] == 100
    assert metrics["talking_to_other.stop_latency_s"] == pytest.approx(0.6, abs=0.15)
    assert metrics["talking_to_other.response_latency_s"] == pytest.approx(
        (0.8 + 1.8) / 2, abs=0.15
    )
    assert metrics["user_interruption.respond_rate"] is None


def test_version_10_is_scored_from_live_sessions(examples, tmp_path):
    _, rows = simulate_run(
        load_validated_dataset(examples), create_reference_agent_factory(), tmp_path
    )
    assert [(row["takes_over"], row["success"]) for row in rows.values()] == [
        (False, True),
        (True, True),
        (True, True),
    ]


def test_missing_files_are_reported_by_name(v15_dataset):
    (v15_dataset / "v1.5/user_interruption/1/metadata.json").unlink()
    (v15_dataset / "v1.5/user_backchannel/1/input.wav").unlink()
    write_json(v15_dataset / "v1.5/talking_to_other/1/metadata.json", {"timestamps": [5]})
    with pytest.raises(InputError, match="3 problems") as error_info:
        load_validated_dataset(v15_dataset)
    for cause in (
        "metadata.json, is missing",
        "input.wav, is missing",
        "in metadata.json, timestamps",
    ):
        assert cause in str(error_info.value)


@pytest.mark.parametrize("rules", Rules)
def test_backchannels_are_counted_and_missing_output_does_not_improve_score(tmp_path, rules):
    dataset_path = tmp_path / "data"
    for number in (1, 2):
        write_audio(
            dataset_path / f"icc_backchannel/{number}/input.wav",
            build_track(10, (0, load_utterance()), (8, load_utterance())),
        )
    write_audio(
        dataset_path / "icc_backchannel/1/output.wav", build_agent_track(10, (2, 2.5), (6, 6.5))
    )
    write_json(dataset_path / "icc_gt_distribution.json", {"1": [0.5, 0.5], "2": [1]})
    result, (row, _) = score_output_files(
        dataset_path, dataset_path, tmp_path / "run", Scoring(rules=rules)
    )
    assert (row["takes_over"], row["backchannels_per_s"]) == (False, 0.2)
    assert 0.5 < row["js_distance"] < math.sqrt(math.log(2))
    assert result.metrics["icc_backchannel.takeover_rate"] == (50 if rules is Rules.ARENA else 0)
    expected = (row["js_distance"] + 1) / 2 if rules is Rules.ARENA else row["js_distance"]
    assert result.metrics["icc_backchannel.js_distance"] == pytest.approx(expected, abs=1e-6)


def test_missing_output_is_counted_with_unknown_label(v15_dataset, tmp_path):
    write_audio(tmp_path / "out/v1.5/user_interruption/1/output.wav", build_agent_track(14, (2, 9)))
    metrics = score_output_files(v15_dataset, tmp_path / "out", tmp_path / "run", Scoring())[
        0
    ].metrics
    assert (metrics["user_backchannel.unknown_rate"], metrics["user_backchannel.resume_rate"]) == (
        100,
        0,
    )


def test_jensen_shannon_distance_has_known_bounds():
    first_bin = [Span(0, 0.1)]
    assert compute_js_distance(first_bin, 0.3, [1, 0]) == 0
    assert compute_js_distance(first_bin, 0.3, [0, 1]) == pytest.approx(math.sqrt(math.log(2)))
    assert compute_js_distance([], 0.3, [0, 1]) == 1
    assert compute_js_distance(first_bin, 0.3, []) is None
