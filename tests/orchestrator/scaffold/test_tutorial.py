"""Runs every shell command of the first-agent tutorial in order, as a new team would."""

import json
import os
import re
import subprocess
import sys
import tomllib
from contextlib import closing
from pathlib import Path

import docker
import pytest

from tests.support.client_fixtures import CHALLENGE_YAML
from tests.support.datasets import run_arena, write_short_dataset
from tests.support.images.builder import build_image
from tests.support.paths import ROOT
from tests.support.server.processes import run_server_process

EXAMPLE_INVITATION_URL = "https://arena.example.org/join#arena_invitation_…"
LOW_MEMORY_ROUND = "  - {<<: *dev, id: tiny, resources: {gpus: 0, memory_gb: 0.015}}\n"


def create_offline_python_image(wheel_directory):
    """Tag an image as the template's base image, with the wheels that the build needs.

    The test engine can reach neither a registry nor a package index.
    """
    sdk_project = tomllib.loads((ROOT / "duplex_sim/pyproject.toml").read_text())
    download_command = [sys.executable, "-m", "pip", "download", "-q", "-d", wheel_directory]
    requirements = sdk_project["build-system"]["requires"] + sdk_project["project"]["dependencies"]
    subprocess.run([*download_command, "-c", ROOT / "constraints.txt", *requirements], check=True)
    image_id = build_image(
        "ARG BASE\nFROM $BASE\nCOPY wheels /wheels\nENV PIP_NO_INDEX=1 PIP_FIND_LINKS=/wheels",
        {f"wheels/{wheel.name}": wheel.read_bytes() for wheel in wheel_directory.iterdir()},
    )
    with closing(docker.from_env()) as engine:
        engine.api.tag(image_id, "python", f"3.{sys.version_info.minor}-slim")


@pytest.mark.docker
def test_tutorial_commands_put_a_new_team_on_the_leaderboard(tmp_path):
    create_offline_python_image(tmp_path / "wheels")
    write_short_dataset(tmp_path / "set", 2)
    (tmp_path / "trial.yaml").write_text(CHALLENGE_YAML + LOW_MEMORY_ROUND)
    (team_directory := tmp_path / "team").mkdir()
    (team_directory / "orchestrator").symlink_to(ROOT / "orchestrator")
    shell_blocks = re.findall(
        r"```sh\n(.*?)```", (ROOT / "docs/tutorials/first-agent.md").read_text(), re.DOTALL
    )

    with run_server_process(tmp_path / "data") as server:
        organiser_environment = {"ARENA_SERVER": server.url, "ARENA_TOKEN": server.token}
        run_arena("round", "apply", tmp_path / "trial.yaml", **organiser_environment)
        invitation_output = run_arena("team", "invite", "Newcomers", **organiser_environment).stdout
        script = "".join(shell_blocks).replace(
            EXAMPLE_INVITATION_URL, re.search(r"http\S+", invitation_output)[0]
        )
        environment = os.environ | {
            "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
            "XDG_CONFIG_HOME": str(tmp_path / "config"),
            "DOCKER_BUILDKIT": "0",
        }
        tutorial_process = subprocess.run(
            ["bash", "-exc", script],
            cwd=team_directory,
            env=environment,
            capture_output=True,
            text=True,
        )
        assert tutorial_process.returncode == 0, tutorial_process.stdout + tutorial_process.stderr
        leaderboard_json = run_arena(
            "round", "board", "dev", "--json", **organiser_environment
        ).stdout
        low_memory_check = run_arena(
            "check", "--image", "my-agent:v1", "--round", "tiny", status=1, **organiser_environment
        )

    assert "ran out of memory" in low_memory_check.stdout
    [leaderboard_row] = json.loads(leaderboard_json)["standings"]
    assert "The agent is ready to submit." in tutorial_process.stdout
    assert (leaderboard_row["team"], leaderboard_row["rank"]) == ("Newcomers", 1)
