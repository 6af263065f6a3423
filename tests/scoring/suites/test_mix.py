"""Tests of the `mix` suite, which combines several suites by weight."""

import pytest

from duplex_sim.errors import InputError
from orchestrator.runs.evaluation import validate_dataset
from orchestrator.runs.offline import export_run, rescore_run, score_outputs
from scoring.common.progress import ignore_progress
from scoring.dataset import Dataset
from scoring.judge import JudgeSettings
from scoring.pipeline.comparison import compare_runs
from scoring.results import read_results
from scoring.settings import Scoring
from scoring.suites import get_suite
from scoring.transcription import TranscriberSettings
from tests.support.datasets import write_sample
from tests.support.dialogues import reply_with_max_scores, simulate_dialogue_run
from tests.support.endpoints import serve_fake_endpoint
from tests.support.simulation import create_reference_agent_factory, simulate_run

EMOTION_SUITE = get_suite("humdial-emotion")


@pytest.fixture(scope="module")
def judge():
    with serve_fake_endpoint(reply_with_max_scores) as server:
        yield JudgeSettings(url=server.url, model="generous")


@pytest.fixture(scope="module")
def dataset_path(tmp_path_factory):
    directory = tmp_path_factory.mktemp("mix")
    for name in ("a", "b"):
        (directory / name).symlink_to(EMOTION_SUITE.example)
    return directory


def create_mix_scoring(judge, a_options=None, b_options=None):
    part = {"suite": EMOTION_SUITE.name, "metric": "provisional", "scale": "1,5"}
    return Scoring(
        judge=judge,
        options={"parts": {"a": part | (a_options or {}), "b": part | (b_options or {})}},
    )


def reply_by_part(dialogue, turn, turn_index):
    """Reply in the correct language in all of part a, but only to English dialogues in part b."""
    return "我明白你的感受。" if (dialogue.part, dialogue.language) == ("a", "zh") else "I see."


@pytest.fixture(scope="module")
def run_directory(dataset_path, judge, tmp_path_factory):
    directory = tmp_path_factory.mktemp("run")
    simulate_dialogue_run(
        dataset_path, reply_by_part, directory, create_mix_scoring(judge, {"weight": 3}), "mix"
    )
    return directory


def test_each_part_is_scaled_and_weighted(run_directory):
    result, rows = read_results(run_directory)
    assert [result.metrics[f"{part}.provisional"] for part in "ab"] == [5, 3]
    assert result.metrics["final"] == (3 * 100 + 50) / 4
    assert len({row["id"] for row in rows}) == 24
    assert result.scenarios["b/reasoning"].metrics["b.score"] == 3


def test_part_scores_same_as_standalone_suite(run_directory, judge, tmp_path):
    standalone, _ = simulate_dialogue_run(
        EMOTION_SUITE.example, reply_by_part, tmp_path, Scoring(judge=judge)
    )
    mix_metrics = read_results(run_directory)[0].metrics
    assert {name: mix_metrics[f"b.{name}"] for name in standalone.metrics} == standalone.metrics


def test_rescore_can_change_weights_metrics_and_scales(run_directory, judge, tmp_path):
    scoring = create_mix_scoring(
        judge, {"weight": 0}, {"metric": "answered_rate", "scale": "250,0"}
    )
    assert rescore_run(run_directory, tmp_path, scoring, ignore_progress).metrics["final"] == 80
    assert compare_runs(run_directory, tmp_path).differences[0].difference == 80 - 87.5


def test_unknown_part_metric_makes_final_score_unknown(run_directory, judge, tmp_path):
    result = rescore_run(
        run_directory, tmp_path, create_mix_scoring(judge, {"metric": "final"}), ignore_progress
    )
    assert (result.metrics["final"], result.metrics["b.provisional"]) == (None, 3)
    assert "listeners" in result.not_computed["final"]


def test_rescore_cannot_remove_part(run_directory, judge, tmp_path):
    scoring = create_mix_scoring(judge)
    del scoring.options["parts"]["b"]
    with pytest.raises(InputError, match="affects playback"):
        rescore_run(run_directory, tmp_path, scoring, ignore_progress)


def test_exported_mix_scores_same_as_original_run(run_directory, dataset_path, judge, tmp_path):
    export_run(run_directory, tmp_path / "out", None, ignore_progress)
    scoring = create_mix_scoring(judge, {"weight": 3})
    dataset = validate_dataset(dataset_path, "mix", True, ignore_progress, scoring.options)
    result = score_outputs(
        dataset, Dataset(tmp_path / "out"), tmp_path / "run", scoring, ignore_progress
    )
    assert result.metrics == read_results(run_directory)[0].metrics


def test_mix_of_only_duplex_parts_gets_report(tmp_path):
    write_sample(tmp_path / "data/a/en/ask/1")
    write_sample(tmp_path / "data/a/en/pause/1", (0,))
    scoring = Scoring(options={"parts": {"a": {"suite": "humdial-duplex"}}})
    dataset = validate_dataset(tmp_path / "data", "mix", False, ignore_progress, scoring.options)
    result, _ = simulate_run(
        dataset, create_reference_agent_factory(), tmp_path / "run", scoring=scoring
    )
    assert result.metrics["final"] == result.metrics["a.final"] > 0
    assert "a/pause" in (tmp_path / "run/report.html").read_text()


def test_transcriber_of_one_part_applies_to_another_only_on_request(judge):
    scoring = Scoring(
        judge=judge, options={"parts": {"humdial-duplex": {}, "echomind": {"weight": 0}}}
    )
    with pytest.raises(InputError, match="echomind would then be graded"):
        get_suite("mix").settle(scoring)
    explicit_scoring = scoring.model_copy(update={"transcriber": TranscriberSettings()})
    assert get_suite("mix").settle(explicit_scoring).transcriber == explicit_scoring.transcriber


@pytest.mark.parametrize(
    ("parts", "message"),
    [
        ({}, "needs parts"),
        ({"a": {}}, "no suite called a"),
        ({"c": {"suite": EMOTION_SUITE.name}}, "subdirectory named c"),
        ({"a": {"suite": "mix"}}, "must not be a mix"),
        ({"a": {"suite": "full-duplex-bench"}}, "no annotated sample"),
        ({"a": {"suite": EMOTION_SUITE.name, "weight": 0}}, "above 0"),
        (
            {"a": {"suite": EMOTION_SUITE.name, "metric": "best"}},
            "must be one of: final, pro",
        ),
        (
            {"a": {"suite": EMOTION_SUITE.name, "metric": "provisional"}},
            "scale must give the worst and best",
        ),
        ({"a": {"suite": EMOTION_SUITE.name, "options": {"wieghts": 1}}}, "wieghts"),
        ({"../a": {"suite": EMOTION_SUITE.name}}, "pattern"),
    ],
)
def test_invalid_mix_is_rejected_before_any_session(dataset_path, parts, message, tmp_path):
    with pytest.raises(InputError, match=message):
        simulate_dialogue_run(
            dataset_path, reply_by_part, tmp_path, Scoring(options={"parts": parts}), "mix"
        )
    assert not (tmp_path / "recordings").exists()
