"""Tests of scoring output files, rescoring, exporting and comparing runs."""

import csv
import json
import shutil

import numpy as np
import pyarrow.parquet
import pytest
import soundfile

from duplex_sim.agents.manners import MANNERS
from duplex_sim.audio import SAMPLE_RATE_HZ, resample
from duplex_sim.errors import InputError
from orchestrator.runs.offline import export_run, rescore_run
from scoring.common.enums import Timing
from scoring.common.progress import ignore_progress
from scoring.pipeline.comparison import compare_runs
from scoring.results import read_results
from scoring.settings import PlaybackSettings, Scoring
from scoring.tables.formats import write_parquet
from scoring.transcription import TranscriberSettings
from tests.support.datasets import (
    build_agent_track,
    load_demo_dataset,
    load_utterance,
    load_validated_dataset,
    run_arena,
    write_audio,
    write_json,
    write_sample,
)
from tests.support.offline_scoring import HUMDIAL_2026_SCORING, score_output_files
from tests.support.simulation import create_reference_agent_factory, simulate_run

WHOLE_FILE_PLAYBACK = PlaybackSettings(timing=Timing.RECORDED, end_early=False)
LATENCY_FIELDS = ("first_response_latency_s", "stop_latency_s", "response_latency_s")


def build_correct_output():
    """Return agent audio that passes a sample with a request at 0–1.2 s and an event at 4–5.2 s."""
    return build_agent_track(10, (2, 4.5), (6, 9))


@pytest.fixture
def dataset_path(tmp_path):
    for language in ("en", "zh"):
        write_sample(tmp_path / f"data/dev-{language}/Topic Switching/1")
    return tmp_path / "data"


def test_scoring_in_batches_gives_same_result(dataset_path, tmp_path, monkeypatch):
    write_audio(tmp_path / "outputs/dev-en/Topic Switching/1_output.wav", build_correct_output())
    single_batch_result = score_output_files(dataset_path, tmp_path / "outputs", tmp_path / "run")
    assert [row["status"] for row in single_batch_result[1]] == ["ok", "missing_output"]
    monkeypatch.setattr("scoring.duplex.suite.SCORING_BATCH_SIZE", 1)
    assert (
        score_output_files(dataset_path, tmp_path / "outputs", tmp_path / "run")
        == single_batch_result
    )


@pytest.mark.parametrize(
    ("extension", "rate", "options"),
    [
        (".wav", SAMPLE_RATE_HZ, {}),
        (".wav", SAMPLE_RATE_HZ, {"subtype": "FLOAT"}),
        (".WAV", 48_000, {"subtype": "PCM_24"}),
        (".flac", 24_000, {}),
    ],
)
def test_output_scores_same_in_every_encoding(dataset_path, tmp_path, extension, rate, options):
    audio = resample(build_correct_output(), SAMPLE_RATE_HZ, rate)
    stereo = np.stack([audio, audio], axis=1)
    write_audio(
        tmp_path / f"out/dev-en/topic_switching/1_output{extension}", stereo, rate, **options
    )
    _, (row, _) = score_output_files(dataset_path, tmp_path / "out", tmp_path / "run")
    assert row["success"]
    assert [row[key] for key in LATENCY_FIELDS] == pytest.approx([0.8, 0.5, 0.8], abs=0.005)


@pytest.mark.parametrize("outputs", ["out", "out/team", "out/team/dev-zh", "out.zip"])
def test_missing_output_fails_and_is_not_matched_to_file_of_same_name(
    dataset_path, tmp_path, outputs
):
    write_audio(tmp_path / "out/team/dev-zh/Topic Switching/1_output.wav", build_correct_output())
    shutil.make_archive(tmp_path / "out", "zip", tmp_path / "out")
    result, rows = score_output_files(dataset_path, tmp_path / outputs, tmp_path / "run")
    assert [(row["status"], row["success"]) for row in rows] == [
        ("missing_output", False),
        ("ok", True),
    ]
    assert result.metrics["interruption"] == 50
    assert (
        score_output_files(
            dataset_path, tmp_path / outputs, tmp_path / "old", HUMDIAL_2026_SCORING
        )[0].metrics["interruption"]
        == 100
    )


@pytest.mark.parametrize(
    ("name", "length_s", "cause"),
    [
        ("dev-en/Topic Switching/1_output.wav", 3, "seems to hold only the reply"),
        ("Topic Switching/1_output.wav", 10, "match the dataset in several ways"),
        ("dev-en/Topic Switching/1.wav", 10, "contains no output for this dataset"),
    ],
)
def test_ambiguous_or_misaligned_outputs_are_rejected(
    dataset_path, tmp_path, name, length_s, cause
):
    write_audio(tmp_path / "out" / name, build_agent_track(length_s, (0, 3)))
    with pytest.raises(InputError, match=cause):
        score_output_files(dataset_path, tmp_path / "out", tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_output_with_both_speakers_is_rejected(dataset_path, tmp_path):
    stereo = np.stack(
        [soundfile.read(dataset_path / "dev-en/Topic Switching/1.wav")[0], build_correct_output()],
        axis=1,
    )
    write_audio(tmp_path / "out/dev-en/Topic Switching/1_output.wav", stereo)
    with pytest.raises(InputError, match="channels hold different sound"):
        score_output_files(dataset_path, tmp_path / "out", tmp_path / "run")


@pytest.mark.parametrize("extension", ["flac", "json"])
def test_corrupt_recording_is_reported_by_name(dataset_path, tmp_path, extension):
    simulate_run(
        load_validated_dataset(dataset_path), create_reference_agent_factory(), tmp_path / "run"
    )
    path = next(tmp_path.glob(f"run/recordings/*.{extension}"))
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    with pytest.raises(InputError, match=f"{path.stem} is damaged"):
        rescore_run(tmp_path / "run", tmp_path / "again", Scoring(), ignore_progress)


def test_supplied_transcript_is_used_only_by_humdial_2026_rules(dataset_path, tmp_path):
    stem = dataset_path / "dev-en/Topic Switching/1_output"
    write_audio(stem.with_suffix(".wav"), build_correct_output())
    write_json(stem.with_suffix(".json"), {"chunks": [{"text": "Hi", "timestamp": [1.3, None]}]})
    run_arena(
        "score", dataset_path, "--outputs", dataset_path, "--out", tmp_path / "run", "--both-rules"
    )
    result, (row, missing) = read_results(tmp_path / "run")
    assert row["first_response_latency_s"] == pytest.approx(0.8, abs=0.005)
    assert row["other_rules"]["first_response_latency_s"] == pytest.approx(0.1)
    assert (missing["success"], missing["other_rules"]["success"]) == (False, None)
    assert (result.other_rules.rules, result.other_rules.changed_verdicts) == ("humdial-2026", 1)
    assert any(note.startswith("humdial-2026: These rules drop failed") for note in result.notes)


@pytest.fixture(scope="module")
def runs_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("runs")
    simulate_run(load_demo_dataset(), create_reference_agent_factory(), directory / "polite")
    simulate_run(
        load_demo_dataset(),
        create_reference_agent_factory(MANNERS["stubborn"]),
        directory / "stubborn",
    )
    return directory


def test_rescore_with_same_settings_gives_identical_files(runs_directory, tmp_path):
    run_arena("rescore", runs_directory / "polite", "--out", tmp_path)
    for name in ("result.json", "samples.jsonl", "report.html"):
        assert (tmp_path / name).read_bytes() == (runs_directory / "polite" / name).read_bytes()
    assert (
        "different run"
        in run_arena("rescore", runs_directory / "stubborn", "--out", tmp_path, status=2).stderr
    )


def test_anchored_run_is_rejected_where_recorded_timing_is_required(runs_directory, tmp_path):
    with pytest.raises(InputError, match="--timing recorded"):
        rescore_run(runs_directory / "polite", tmp_path, HUMDIAL_2026_SCORING, ignore_progress)
    with pytest.raises(InputError, match="--timing recorded"):
        export_run(runs_directory / "polite", tmp_path, None, ignore_progress)


def test_exported_run_scores_same_as_original_run(dataset_path, tmp_path):
    write_audio(
        dataset_path / "dev-en/Topic Switching/clean_1.wav",
        np.pad(load_utterance(), (0, 4 * SAMPLE_RATE_HZ)),
    )
    playback = WHOLE_FILE_PLAYBACK.model_copy(update={"clean_files": True})
    _, live_rows = simulate_run(
        load_validated_dataset(dataset_path, True),
        create_reference_agent_factory(),
        tmp_path / "run",
        playback,
    )
    run_arena("export", tmp_path / "run", "--out", tmp_path / "out")
    lengths_s = {
        path.relative_to(tmp_path / "out").as_posix(): soundfile.info(path).duration
        for path in (tmp_path / "out").rglob("*.*")
    }
    assert lengths_s == {
        "dev-en/Topic Switching/1_output.wav": 10,
        "dev-en/Topic Switching/clean_1_output.wav": 5.2,
        "dev-zh/Topic Switching/1_output.wav": 10,
    }
    for row in score_output_files(dataset_path, tmp_path / "out", tmp_path / "again")[1]:
        assert all(row[key] == live_rows[row["id"]][key] for key in ("success", *LATENCY_FIELDS))
    assert (
        "not an empty directory"
        in run_arena("export", tmp_path / "run", "--out", dataset_path, status=2).stderr
    )


def test_interrupted_export_leaves_no_outputs_and_can_be_repeated(dataset_path, tmp_path):
    def interrupt():
        raise KeyboardInterrupt

    simulate_run(
        load_validated_dataset(dataset_path),
        create_reference_agent_factory(),
        tmp_path / "run",
        WHOLE_FILE_PLAYBACK,
    )
    with pytest.raises(KeyboardInterrupt):
        export_run(tmp_path / "run", tmp_path / "out", None, lambda *_: interrupt)
    assert not any(tmp_path.glob("out/[!.]*"))
    assert export_run(tmp_path / "run", tmp_path / "out", None, ignore_progress) == "2 outputs"
    assert sorted(path.name for path in tmp_path.glob("out/*")) == ["dev-en", "dev-zh"]


def test_parquet_table_has_columns_of_every_row(tmp_path):
    write_parquet(tmp_path / "a.parquet", [{"id": "a"}, {"id": "b", "chosen": "C"}])
    assert pyarrow.parquet.read_table(tmp_path / "a.parquet").to_pydict() == {
        "id": ["a", "b"],
        "chosen": [None, "C"],
    }


def test_blind_test_is_played_in_full_and_exported_without_scores(tmp_path):
    for name in ("test/test-000001", "test/test-000002", "clean/clean-000001"):
        write_audio(
            tmp_path / f"blind/{name}.wav", np.pad(load_utterance(), (0, 4 * SAMPLE_RATE_HZ))
        )
    result, rows = simulate_run(
        load_validated_dataset(tmp_path / "blind"),
        create_reference_agent_factory(),
        tmp_path / "run",
    )
    assert set(result.metrics.values()) == {None}
    assert [row["session_s"] for row in rows.values()] == [5.2] * 3
    export_run(tmp_path / "run", tmp_path / "out", TranscriberSettings(), ignore_progress)
    assert sorted(
        path.relative_to(tmp_path / "out").as_posix() for path in tmp_path.glob("out/*/*")
    ) == [
        "clean/clean-000001_output.wav",
        "test/test-000001_output.wav",
        "test/test-000002_output.wav",
    ]


def test_sample_id_is_escaped_in_paths_and_spreadsheets(dataset_path, tmp_path):
    line = {"audio": "dev-en/Topic Switching/1.wav", "scenario": "pause", "language": "zh"}
    line["segments"] = [{"start": 0, "end": 1.2, "text": "你好"}]
    ids = ["../../escape", "=cmd|' /C calc'!A0"]
    (dataset_path / "manifest.jsonl").write_text(
        "\n".join(json.dumps(line | {"id": sample_id}) for sample_id in ids)
    )
    simulate_run(
        load_validated_dataset(dataset_path),
        create_reference_agent_factory(),
        tmp_path / "run",
        WHOLE_FILE_PLAYBACK,
    )
    for target in ("a/b/out", "table.csv", "table.parquet"):
        export_run(tmp_path / "run", tmp_path / target, None, ignore_progress)
    assert {path.parent for path in tmp_path.rglob("escape*")} == {
        tmp_path / "a/b/out",
        tmp_path / "run/recordings",
    }
    table = list(csv.DictReader((tmp_path / "table.csv").read_text("utf-8-sig").splitlines()))
    assert [row["id"] for row in table] == [ids[0], f"'{ids[1]}"]
    assert table[0]["stop_latency_s"] == ""
    assert "你好" in table[0]["user_speech"]
    assert (
        pyarrow.parquet.read_table(tmp_path / "table.parquet").to_pylist()
        == read_results(tmp_path / "run")[1]
    )


def test_compare_reports_significant_differences(runs_directory):
    comparison = json.loads(
        run_arena(
            "compare", runs_directory / "polite", runs_directory / "stubborn", "--json"
        ).stdout
    )
    by_name = {
        (difference["scope"], difference["metric"]): difference
        for difference in comparison["differences"]
    }
    assert comparison["differs"]
    assert by_name["total", "interruption"]["difference"] == -100
    assert by_name["total", "interruption"]["differs"]
    assert not by_name["total", "first_response_latency_s"]["differs"]
    # Two samples are too few for a significant difference in one scenario.
    assert not by_name["stop", "success"]["differs"]
    assert len(comparison["only_first_succeeds"]) == 10
    assert (
        "The runs differ significantly"
        in run_arena("compare", runs_directory / "polite", runs_directory / "stubborn").stdout
    )


def test_interval_of_rate_difference_is_within_100_points(runs_directory):
    differences = compare_runs(runs_directory / "polite", runs_directory / "stubborn").differences
    bounds = [
        bound
        for difference in differences
        if difference.metric == "success"
        for bound in difference.interval
    ]
    assert (min(bounds), max(bounds) <= 100) == (-100, True)


def test_run_does_not_differ_from_itself(runs_directory):
    comparison = compare_runs(runs_directory / "polite", runs_directory / "polite")
    assert {
        (difference.difference, difference.p_value, difference.differs)
        for difference in comparison.differences
    } == {(0, 1, False)}


def test_runs_with_different_samples_cannot_be_compared(runs_directory, dataset_path, tmp_path):
    simulate_run(
        load_validated_dataset(dataset_path), create_reference_agent_factory(), tmp_path / "run"
    )
    with pytest.raises(InputError, match="not run on the same samples"):
        compare_runs(runs_directory / "polite", tmp_path / "run")
