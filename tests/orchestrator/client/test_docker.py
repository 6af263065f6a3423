"""Tests that run the client commands against servers that start real containers."""

import re
from contextlib import closing

import docker
import pytest

from scoring.results import read_results
from tests.support.client_fixtures import CHALLENGE_YAML
from tests.support.datasets import write_short_dataset
from tests.support.images.archives import SyntheticImage, create_docker_archive
from tests.support.images.faulty_agent import build_faulty_agent_image
from tests.support.server.processes import run_arena_process, run_server_process
from tests.support.waiting import wait_until


def save_image(mode, path):
    with closing(docker.from_env()) as engine, path.open("wb") as file:
        file.writelines(engine.images.get(build_faulty_agent_image(mode)).save())
    return path


@pytest.mark.docker
def test_an_archive_is_scored_fetched_and_carried_over_to_a_published_final_round(arena, tmp_path):
    write_short_dataset(tmp_path / "set", 2)
    (tmp_path / "trial.yaml").write_text(CHALLENGE_YAML)
    with run_server_process(tmp_path / "data") as server:
        arena.log_in_as_organiser(server)
        applied_rounds = arena.run_json("round", "apply", tmp_path / "trial.yaml")
        assert [round_["dataset_state"] for round_ in applied_rounds] == ["ready", "ready"]
        arena.join_team("=Quiet")

        (tmp_path / "empty.tar").write_bytes(create_docker_archive(SyntheticImage()))
        assert "no command" in arena.run("submit", tmp_path / "empty.tar", status=2).out
        submission = arena.run_json("submit", save_image("behave", tmp_path / "agent.tar"))
        assert submission["statuses"] == {"ok": 2}
        assert "95% interval" in arena.run("status", submission["id"]).out
        assert "==> agent-" in arena.run("logs", submission["id"]).out

        for _ in range(2):
            arena.run("fetch", submission["id"], "--out", tmp_path / "fetched")
        result, rows = read_results(tmp_path / "fetched")
        assert result.metrics["rejection"] == submission["score"]
        assert all((tmp_path / "fetched" / row["recording"]).stat().st_size for row in rows)
        assert "not from this submission" in arena.run_expecting_input_error(
            "fetch", submission["id"], "--out", tmp_path / "set"
        )
        arena.run("round", "board", "dev", "--csv", tmp_path / "leaderboard.csv")
        assert "'=Quiet" in (tmp_path / "leaderboard.csv").read_text()

        arena.switch_user("organiser")
        arena.run("round", "carry-over", "final")
        arena.switch_user("team")
        [final_submission] = arena.run_json("status", "--round", "final")
        assert "hidden until" in arena.run("status", final_submission["id"], "--wait").out
        assert "hidden round" in arena.run_expecting_input_error("logs", final_submission["id"])
        assert "=Quiet" not in arena.run("round", "board", "final").out
        arena.switch_user("organiser")
        arena.run("round", "publish", "final")
        arena.switch_user("team")
        assert "=Quiet" in arena.run("round", "board", "final").out


@pytest.mark.docker
@pytest.mark.alone
def test_the_demo_server_has_a_leaderboard_and_runs_real_submissions(arena, tmp_path):
    log = tmp_path / "demo.log"
    with run_arena_process(
        ["demo", "--serve", "--port", 0, "--out", tmp_path / "demo"], log
    ) as process:
        wait_until(lambda: process.poll() is not None or "Ctrl-C" in log.read_text(), 300)
        address, token = re.search(r"is at (\S+).*team +(\w+)", log.read_text(), re.S).groups()
        arena.run("login", address, stdin_text=token)
        leaderboard_rows = arena.run_json("round", "board", "development")["standings"]
        assert [row["team"] for row in leaderboard_rows] == ["polite", "jumpy", "stubborn"]
        (tmp_path / "empty.tar").write_bytes(create_docker_archive(SyntheticImage()))
        assert "no command" in arena.run("submit", tmp_path / "empty.tar", status=2).out
