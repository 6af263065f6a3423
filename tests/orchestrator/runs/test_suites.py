"""Tests of every suite through the command line."""

import json
import os
import shlex
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

from orchestrator import cli
from scoring.results import read_results
from scoring.suites import list_suites
from tests.support.datasets import ARENA_COMMAND, write_short_dataset
from tests.support.dialogues import reply_with_max_scores
from tests.support.endpoints import create_transcription_response, serve_fake_endpoint
from tests.support.images.builder import build_image
from tests.support.paths import AGENTS_DIRECTORY, ROOT

AGENT_PATH = AGENTS_DIRECTORY / "turns_agent.py"
AGENT_COMMAND = shlex.join([sys.executable, str(AGENT_PATH)])
SUITES_WITH_EXAMPLES = [name for name, suite in list_suites().items() if suite.example]


def run_cli(*arguments):
    with pytest.raises(SystemExit) as exit_info:
        cli.run_cli([str(argument) for argument in arguments])
    return exit_info.value.code


@pytest.fixture(scope="module")
def model_server():
    def handle_request(request):
        if "audio/transcriptions" in request.path:
            return create_transcription_response([("Hello", 0.0, 0.4)])
        return reply_with_max_scores(request)

    with serve_fake_endpoint(handle_request) as server:
        yield server


def build_model_flags(model_server, suite):
    flags = ["--judge-url", model_server.url, "--judge-model", "generous"]
    needs_asr = suite in ("echomind", "mix")
    return flags + ["--asr-url", model_server.url, "--asr-model", "ears"] * needs_asr


@pytest.fixture(scope="module")
def image():
    dockerfile = 'ARG BASE\nFROM $BASE\nCOPY agent.py /\nCMD ["python", "/agent.py"]'
    return build_image(dockerfile, {"agent.py": AGENT_PATH.read_text()})


@pytest.mark.docker
@pytest.mark.parametrize("suite", SUITES_WITH_EXAMPLES)
def test_container_is_evaluated_exported_scored_and_compared(suite, image, model_server, tmp_path):
    run_directory, outputs, second_run_directory = (
        tmp_path / name for name in ("run", "outputs", "again")
    )
    dataset, flags = f"example:{suite}", build_model_flags(model_server, suite)
    assert not run_cli(
        "evaluate", dataset, "--out", run_directory, "--image", image, "--concurrency", 4, *flags
    )
    result, rows = read_results(run_directory)
    assert (result.suite, list(result.statuses)) == (suite, ["ok"])
    assert any(value is not None for value in result.metrics.values())

    agent_log = (run_directory / "logs" / "agent-1.log").read_text()
    assert agent_log.count("turn.end") == sum(len(row["turns"]) for row in rows)
    file_names = {
        Path(turn["audio"]).name for row in rows for turn in row["turns"] if turn["audio"]
    }
    assert not [name for name in file_names | {row["id"] for row in rows} if name in agent_log]

    assert not run_cli("export", run_directory, "--out", outputs)
    assert not run_cli(
        "score", dataset, "--outputs", outputs, "--out", second_run_directory, *flags
    )
    assert read_results(second_run_directory)[0].metrics == result.metrics
    assert not run_cli("compare", run_directory, second_run_directory)


def test_mix_runs_both_modes_against_one_agent(tmp_path):
    write_short_dataset(tmp_path / "data" / "duplex", 1)
    (tmp_path / "data" / "feeling").symlink_to(list_suites()["humdial-emotion"].example)
    parts = {
        "duplex.suite": "humdial-duplex",
        "duplex.metric": "rejection",
        "duplex.scale": "0,100",
        "feeling.suite": "humdial-emotion",
        "feeling.metric": "answered_rate",
        "feeling.scale": "0,100",
        "feeling.weight": 4,
    }
    settings = [
        word for name, value in parts.items() for word in ("--set", f"parts.{name}={value}")
    ]
    arguments = "--out", tmp_path / "run", "--command", AGENT_COMMAND, "--concurrency", 16
    assert not run_cli("evaluate", tmp_path / "data", "--suite", "mix", *arguments, *settings)
    result, _ = read_results(tmp_path / "run")
    # The agent is silent in duplex mode, and answers only in English.
    assert (result.provenance.mode, result.metrics["final"]) == ("both", (0 + 4 * 50) / 5)


def test_track_1_demo_runs_without_judge_and_reports_missing_metrics(tmp_path, capsys):
    assert not run_cli("demo", "--suite", "humdial-emotion", "--out", tmp_path)
    assert "because it needs a judge" in capsys.readouterr().out
    assert read_results(tmp_path / "humdial-emotion")[0].statuses == {"ok": 12}


def test_spreadsheet_ratings_complete_track_1_score(model_server, tmp_path):
    run_directory, ratings_path, flags = (
        tmp_path / "run",
        tmp_path / "ratings.csv",
        build_model_flags(model_server, ""),
    )
    assert not run_cli(
        "evaluate",
        "example:humdial-emotion",
        "--out",
        run_directory,
        "--command",
        AGENT_COMMAND,
        *flags,
    )
    lines = [f"en/empathy/en_T3_{number};listener;3;4" for number in (1, 2)]
    ratings_path.write_text(
        "\n".join(["sample;rater;vocal_empathy_congruence;audio_quality_naturalness", *lines])
    )
    assert not run_cli(
        "rescore", run_directory, "--out", tmp_path / "rated", "--ratings", ratings_path
    )
    english = 0.5 * 5 + 0.25 * 3 + 0.25 * 4
    assert read_results(tmp_path / "rated")[0].metrics["final"] == (english + 1) / 2


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--set", "judged_turn"], "NAME=VALUE"),
        (["--set", "judged_turn=third"], "'second' or 'last'"),
        (["--set", "turn=last"], "The options of humdial-emotion are"),
        (["--set", "stand_in=true"], "requires a judge"),
        (["--rules", "humdial-2026"], "for duplex suites"),
        (["--asr-model", "base"], "does not transcribe speech"),
        (["--protocol", "moshi"], "has no turns"),
    ],
)
def test_settings_that_do_not_apply_to_suite_are_rejected(flags, message, tmp_path, capsys):
    arguments = "example:humdial-emotion", "--out", tmp_path, "--command", "false"
    assert run_cli("evaluate", *arguments, *flags) == 2
    assert message in capsys.readouterr().err


def test_plugin_package_adds_suite_through_entry_point(tmp_path):
    package, dataset_path = (
        shutil.copytree(ROOT / "examples/suite", tmp_path / "site"),
        tmp_path / "data",
    )
    [(group, entry_points)] = tomllib.loads((package / "pyproject.toml").read_text())["project"][
        "entry-points"
    ].items()
    (dist_info := package / "word_spotting-1.0.dist-info").mkdir()
    (dist_info / "METADATA").write_text("Name: word-spotting\nVersion: 1.0\n")
    lines = [f"[{group}]", *(f"{name} = {target}" for name, target in entry_points.items())]
    (dist_info / "entry_points.txt").write_text("\n".join(lines))
    dataset_path.mkdir()
    with (dataset_path / "words.jsonl").open("w") as file:
        for word in ("answer", "paris"):
            shutil.copy(ROOT / "orchestrator/demo_set/stop-1.flac", dataset_path / f"{word}.flac")
            print(json.dumps({"audio": f"{word}.flac", "word": word}), file=file)
    stdout = subprocess.check_output(
        [
            *ARENA_COMMAND,
            "evaluate",
            dataset_path,
            "--out",
            tmp_path / "run",
            "--command",
            AGENT_COMMAND,
            "--json",
        ],
        env=os.environ | {"PYTHONPATH": str(package)},
    )
    result = json.loads(stdout)
    assert (result["suite"], result["metrics"]) == ("word-spotting", {"final": 50})
