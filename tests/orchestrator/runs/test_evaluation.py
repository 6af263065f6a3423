"""Tests of complete runs against real agent processes, on short samples."""

import json
import os
import shlex
import signal
import subprocess
import sys
import time

import pytest

from duplex_sim.errors import PlatformError
from duplex_sim.limits import SessionLimits
from duplex_sim.recording import TimingStats
from orchestrator.runs.agent_factory import create_command_agent
from orchestrator.runs.evaluation import Evaluation, run_evaluations
from orchestrator.runs.supervisor import SupervisorConfig
from orchestrator.sandboxes.interface import Resources
from scoring.common.progress import ignore_progress
from scoring.results import read_results
from scoring.settings import PlaybackSettings, Scoring
from tests.support.datasets import (
    ARENA_COMMAND,
    load_validated_dataset,
    run_arena,
    write_short_dataset,
)
from tests.support.endpoints import create_json_response, reserve_closed_url, serve_fake_endpoint
from tests.support.images.faulty_agent import FAULTY_AGENT
from tests.support.paths import ROOT
from tests.support.waiting import wait_until


@pytest.fixture
def run_directory(tmp_path):
    return tmp_path / "run"


@pytest.fixture
def dataset_path(tmp_path):
    return write_short_dataset(tmp_path / "data", 3)


def build_agent_command(*arguments):
    return shlex.join(map(str, [sys.executable, FAULTY_AGENT, *arguments]))


def test_crashed_agent_is_restarted_and_only_one_sample_fails(
    dataset_path, run_directory, tmp_path
):
    process = run_arena(
        "evaluate",
        dataset_path,
        "--out",
        run_directory,
        "--command",
        build_agent_command("crash", tmp_path / "n", 1),
    )
    result, rows = read_results(run_directory)
    assert result.statuses == {"ok": 2, "crashed": 1}
    assert [row["success"] for row in rows if row["status"] == "crashed"] == [False]
    assert result.scenarios["pause"].coverage["success"] == 3
    assert "crashed or quit, with exit code 3" in process.stdout
    assert "final log line" in (run_directory / "logs/agent-1.log").read_text()
    assert "final log line" not in (run_directory / "logs/agent-2.log").read_text()


def test_restarts_are_limited_and_remaining_samples_count_as_failed(dataset_path, run_directory):
    run_arena(
        "evaluate",
        dataset_path,
        "--out",
        run_directory,
        "--command",
        build_agent_command("crash"),
        "--restarts",
        1,
    )
    result, rows = read_results(run_directory)
    assert result.statuses == {"crashed": 3}
    assert result.metrics["rejection"] == 0
    assert sum("all 1 restarts spent" in row["reason"] for row in rows) == 1
    assert len(list(run_directory.glob("logs/*"))) == 2


def test_disconnect_fails_sample_without_restart(dataset_path, run_directory, tmp_path):
    command = build_agent_command("hang_up", tmp_path / "n", 2)
    run_arena(
        "evaluate", dataset_path, "--out", run_directory, "--command", command, "--concurrency", 3
    )
    assert read_results(run_directory)[0].statuses == {"ok": 2, "disconnected": 1}
    assert len(list(run_directory.glob("logs/*"))) == 1


@pytest.mark.parametrize(
    ("mode", "message"),
    [
        ("no_port", "did not accept a websocket on the port"),
        ("import_error", "No module named torch"),
    ],
)
def test_agent_that_never_listens_gives_no_result_and_directory_is_reusable(
    dataset_path, run_directory, mode, message
):
    options = ("evaluate", dataset_path, "--out", run_directory, "--concurrency", 3, "--command")
    assert (
        message
        in run_arena(*options, build_agent_command(mode), "--start-timeout", 1.5, status=1).stderr
    )
    assert "pid" in (run_directory / "logs/agent-1.log").read_text()
    assert not (run_directory / "result.json").exists()
    run_arena(*options, build_agent_command("behave"))


def test_remaining_samples_fail_at_time_limit(tmp_path, run_directory):
    dataset_path = write_short_dataset(tmp_path / "data", 2, length_s=30)
    process = run_arena(
        "evaluate",
        dataset_path,
        "--out",
        run_directory,
        "--command",
        build_agent_command("behave"),
        "--time-limit",
        3,
    )
    assert read_results(run_directory)[0].statuses == {"time_limit": 2}
    assert "time limit of 3 s" in process.stdout


def test_time_limit_is_rejected_for_url_agent(dataset_path, run_directory):
    with reserve_closed_url() as address:
        options = "--url", address.replace("http", "ws"), "--time-limit", 60
        assert (
            "applies only to --image"
            in run_arena(
                "evaluate", dataset_path, "--out", run_directory, *options, status=2
            ).stderr
        )


def test_unreachable_url_gives_no_score_and_its_key_is_not_stored(dataset_path, run_directory):
    with reserve_closed_url() as address:
        url = address.replace("http", "ws") + "?key=hunter2"
        process = run_arena(
            "evaluate",
            dataset_path,
            "--out",
            run_directory,
            "--url",
            url,
            "--start-timeout",
            0.2,
            status=1,
        )
    assert "No agent answers at ws://127.0.0.1" in process.stderr
    assert "hunter2" not in process.stderr + (run_directory / "run.json").read_text()


@pytest.mark.parametrize("stop_signal", [signal.SIGINT, signal.SIGTERM])
def test_interrupted_run_stops_agent_and_can_be_resumed(dataset_path, run_directory, stop_signal):
    options = [
        "evaluate",
        dataset_path,
        "--out",
        run_directory,
        "--command",
        build_agent_command("behave"),
    ]
    with subprocess.Popen(
        [*ARENA_COMMAND, *options], stderr=subprocess.PIPE, text=True, cwd=ROOT
    ) as process:
        wait_until(lambda: any(run_directory.glob("recordings/*.json")))
        process.send_signal(stop_signal)
        assert "same command again to resume" in process.communicate(timeout=60)[1]
    assert process.returncode == 1
    with pytest.raises(ProcessLookupError):
        os.kill(int((run_directory / "logs/agent-1.log").read_text().split()[1]), 0)
    saved_recordings = {path: path.read_bytes() for path in run_directory.glob("recordings/*.json")}
    assert len(saved_recordings) < 3

    run_arena(*options, "--concurrency", 3)
    assert read_results(run_directory)[0].statuses == {"ok": 3}
    assert all(path.read_bytes() == content for path, content in saved_recordings.items())


def test_directory_of_different_run_is_rejected_and_unchanged(
    dataset_path, run_directory, tmp_path
):
    options = ("--out", run_directory, "--concurrency", 3, "--command")
    original_paths = sorted(dataset_path.rglob("*"))
    run_arena("evaluate", dataset_path, *options, build_agent_command("behave"))
    result = (run_directory / "result.json").read_bytes()
    for other_arguments, name in [
        ((dataset_path, *options, build_agent_command("crash")), "agent"),
        (
            (write_short_dataset(tmp_path / "more", 4), *options, build_agent_command("behave")),
            "dataset",
        ),
        ((dataset_path, *options, build_agent_command("behave"), "--seed", 1), "seed"),
    ]:
        assert f"not the same {name}" in run_arena("evaluate", *other_arguments, status=2).stderr
    run_arena("evaluate", dataset_path, *options, build_agent_command("behave"))
    assert (run_directory / "result.json").read_bytes() == result
    assert len(list(run_directory.glob("logs/*"))) == 1
    assert sorted(dataset_path.rglob("*")) == original_paths


def test_agent_is_not_started_if_dataset_or_judge_is_invalid(dataset_path, run_directory, tmp_path):
    options = (
        "evaluate",
        dataset_path,
        "--out",
        run_directory,
        "--command",
        f"touch {tmp_path / 'started'}",
    )
    with serve_fake_endpoint(lambda _: create_json_response({"error": "bad key"}, 401)) as judge:
        process = run_arena(*options, "--judge-url", judge.url, "--judge-model", "m", status=1)
    assert "The judge m cannot be used" in process.stderr
    (dataset_path / "en/pause/0001.wav").write_text("")
    assert "0001.wav" in run_arena(*options, status=2).stderr
    assert not (tmp_path / "started").exists()


def evaluate_in_process(
    dataset_path,
    run_directory,
    command,
    concurrency=1,
    progress=ignore_progress,
    **supervisor_options,
):
    settings = (PlaybackSettings(), Scoring(), SupervisorConfig(**supervisor_options), concurrency)
    return run_evaluations(
        [
            Evaluation(
                load_validated_dataset(dataset_path),
                create_command_agent(command),
                run_directory,
                *settings,
            )
        ],
        progress,
    )[0]


def test_session_is_replayed_when_simulator_runs_late(tmp_path, run_directory):
    """The event loop is blocked when the short sample ends, while the long one is streaming."""
    dataset_path = write_short_dataset(tmp_path / "data", 2, length_s=2.5)
    write_short_dataset(dataset_path, 1)
    delays_s = [0.3]

    def start_progress(stage, steps):
        return lambda: time.sleep(delays_s.pop() if delays_s and "Playing" in stage else 0)

    result = evaluate_in_process(
        dataset_path, run_directory, build_agent_command("behave"), 2, start_progress
    )
    assert result.statuses == {"ok": 2}
    assert result.sessions.replays >= 1
    assert result.sessions.late_max_s <= 0.05


def test_overloaded_host_stops_run_with_platform_error(tmp_path, run_directory, monkeypatch):
    monkeypatch.setattr(TimingStats, "is_disturbed", True)
    monkeypatch.setattr("orchestrator.runs.shard.MAX_SESSION_ATTEMPTS", 2)
    with pytest.raises(PlatformError, match="Nothing is held against the agent"):
        evaluate_in_process(
            write_short_dataset(tmp_path / "data", 1), run_directory, build_agent_command("behave")
        )
    assert not any(run_directory.glob("recordings/*"))


def test_agent_is_restarted_after_consecutive_hangs(tmp_path, run_directory):
    command, limits = (
        build_agent_command("never_ready", tmp_path / "n", 1, 2, 3),
        SessionLimits(ready_timeout_s=0.5),
    )
    result = evaluate_in_process(
        write_short_dataset(tmp_path / "data", 4), run_directory, command, session_limits=limits
    )
    assert result.statuses == {"not_ready": 3, "ok": 1}
    assert len(list(run_directory.glob("logs/*"))) == 2


def test_result_records_provenance(dataset_path, run_directory):
    options = (
        "--command",
        build_agent_command("behave"),
        "--concurrency",
        3,
        "--seed",
        7,
        "--json",
    )
    result = json.loads(
        run_arena("evaluate", dataset_path, "--out", run_directory, *options).stdout
    )
    assert result == json.loads((run_directory / "result.json").read_text())
    provenance = result["provenance"]
    assert (result["format"], provenance["rules"], provenance["judge"], provenance["seed"]) == (
        1,
        "arena",
        "timing",
        7,
    )
    assert provenance["hardware"]["cores"] == os.cpu_count()
    assert len(provenance["dataset_hash"]) == 64


def test_crash_in_late_session_does_not_count_as_restart(
    dataset_path, run_directory, tmp_path, monkeypatch
):
    monkeypatch.setattr(TimingStats, "is_disturbed", property(lambda health: health.deadlines < 20))
    result = evaluate_in_process(
        dataset_path, run_directory, build_agent_command("crash", tmp_path / "n", 1), max_restarts=0
    )
    assert (result.statuses, result.sessions.replays) == ({"ok": 3}, 1)


def test_hangs_in_late_sessions_do_not_count_as_restart(tmp_path, run_directory, monkeypatch):
    stalls_s, compute_stats = [0.08] * 3, TimingStats.from_lateness
    monkeypatch.setattr(
        TimingStats, "from_lateness", lambda _: compute_stats([stalls_s.pop() if stalls_s else 0])
    )
    command, limits = (
        build_agent_command("never_ready", tmp_path / "n", 1, 2, 3),
        SessionLimits(ready_timeout_s=0.5),
    )
    dataset_path = write_short_dataset(tmp_path / "data", 1)
    result = evaluate_in_process(
        dataset_path, run_directory, command, session_limits=limits, max_restarts=0
    )
    assert (result.statuses, result.sessions.replays) == ({"ok": 1}, 3)


def test_served_late_session_resets_consecutive_hang_count(tmp_path, run_directory, monkeypatch):
    stalls_s, compute_stats = [0, 0, 0.08], TimingStats.from_lateness
    monkeypatch.setattr(
        TimingStats, "from_lateness", lambda _: compute_stats([stalls_s.pop(0) if stalls_s else 0])
    )
    command, limits = (
        build_agent_command("never_ready", tmp_path / "n", 1, 2, 4),
        SessionLimits(ready_timeout_s=0.5),
    )
    dataset_path = write_short_dataset(tmp_path / "data", 4)
    result = evaluate_in_process(
        dataset_path, run_directory, command, session_limits=limits, max_restarts=0
    )
    assert result.statuses == {"not_ready": 3, "ok": 1}


def evaluate_until_time_limit(tmp_path, run_directory, monkeypatch, stall_s):
    """Run until the time limit, with a simulated stall of `stall_s` in every session."""
    timing_stats = TimingStats.from_lateness([stall_s])
    monkeypatch.setattr(TimingStats, "from_lateness", lambda _: timing_stats)
    dataset_path = write_short_dataset(tmp_path / "data", 2, length_s=30)
    return evaluate_in_process(
        dataset_path,
        run_directory,
        build_agent_command("behave"),
        resources=Resources(time_limit_s=4),
    )


def test_brief_stall_does_not_excuse_time_limit(tmp_path, run_directory, monkeypatch):
    result = evaluate_until_time_limit(tmp_path, run_directory, monkeypatch, 0.08)
    assert (result.statuses, result.sessions.replays) == ({"time_limit": 2}, 0)


def test_time_limit_after_long_stall_is_platform_error(tmp_path, run_directory, monkeypatch):
    with pytest.raises(PlatformError, match="used up a part of the time limit"):
        evaluate_until_time_limit(tmp_path, run_directory, monkeypatch, 2.0)
    assert not any(run_directory.glob("recordings/*"))
