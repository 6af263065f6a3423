"""Fixtures that run the `arena` client commands in the test process, against a real server."""

import io
import json
import secrets
import sys
from dataclasses import dataclass
from pathlib import Path

import httpx
import pytest

from orchestrator import cli
from orchestrator.client import connection, upload
from tests.support.datasets import write_short_dataset
from tests.support.server.processes import run_server_process

CHALLENGE_YAML = """
id: trial
title: Trial
rounds:
  - &dev
    id: dev
    dataset: set
    visibility: public
    quota: {per_day: 2}
    ranking: {metric: rejection}
    resources: {gpus: 0}
    sessions_per_container: 2
    registries: [registry.invalid/teams]
  - {<<: *dev, id: final, visibility: hidden, entries_from: dev}
"""

IMAGE_REFERENCE = f"registry.invalid/teams/agent@sha256:{'0' * 64}"


@dataclass
class CliRunner:
    """Runs `arena` commands in this process. Each user has a separate login file."""

    directory: Path
    capsys: pytest.CaptureFixture
    monkeypatch: pytest.MonkeyPatch

    def switch_user(self, user_name):
        self.monkeypatch.setenv("ARENA_CONFIG", str(self.directory / user_name / "logins.json"))

    def run(self, *arguments, status=0, stdin_text=""):
        """Run a command with `stdin_text`, assert its exit `status`, and return its output."""
        self.monkeypatch.setattr(sys, "stdin", io.StringIO(stdin_text))
        self.capsys.readouterr()
        with pytest.raises(SystemExit) as system_exit:
            cli.run_cli([str(argument) for argument in arguments])
        output = self.capsys.readouterr()
        assert system_exit.value.code == status, output
        return output

    def run_json(self, *arguments, status=0):
        """Run a command with `--json`, and return its parsed output."""
        return json.loads(self.run(*arguments, "--json", status=status).out)

    def run_expecting_input_error(self, *arguments, **options):
        """Run a command that must exit with status 2, and return its standard error."""
        return self.run(*arguments, status=2, **options).err

    def log_in_as_organiser(self, server):
        self.switch_user("organiser")
        self.run("login", server.url, stdin_text=server.token + "\n")

    def join_team(self, team):
        """Invite a member of `team` as the current organiser, and log in as that member."""
        link = self.run("team", "invite", team).out.strip()
        self.switch_user("team")
        self.run("login", link)


@pytest.fixture
def arena(tmp_path, capsys, monkeypatch):
    """A `CliRunner` whose current user is not logged in."""
    for name in ("ARENA_SERVER", "ARENA_TOKEN", "ARENA_ALLOW_HTTP", "FORCE_COLOR"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("COLUMNS", "200")
    runner = CliRunner(tmp_path, capsys, monkeypatch)
    runner.switch_user("nobody")
    return runner


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    directory = tmp_path_factory.mktemp("client")
    with pytest.MonkeyPatch.context() as patch:
        # Submissions must stay in the queue, even if a Docker engine is available to the tests.
        patch.setenv("DOCKER_HOST", "unix:///dev/null")
        with run_server_process(directory / "data") as running_server:
            patch.undo()
            challenge_yaml = CHALLENGE_YAML.replace(
                "dataset: set", f"dataset: {write_short_dataset(directory / 'set', 1)}"
            )
            with running_server.create_client(running_server.token) as organiser:
                organiser.post(
                    "/api/challenges/yaml", json={"yaml": challenge_yaml}
                ).raise_for_status()
            yield running_server


@pytest.fixture
def team(arena, server):
    """The name of a new team, whose member is logged in."""
    arena.log_in_as_organiser(server)
    arena.join_team(name := f"Team {secrets.token_hex(4)}")
    return name


class FaultyNetwork:
    """Injects faults between the client and the server, and records uploads and retry delays.

    `fault(request, deliver)` handles each request, and `deliver()` forwards it to the server.
    """

    def __init__(self):
        self.uploaded_chunks, self.pause_durations_s = [], []
        self.clear_fault()

    def clear_fault(self):
        self.fault = lambda request, deliver: deliver()


@pytest.fixture
def network(monkeypatch):
    """A `FaultyNetwork` that intercepts all HTTP requests. Retry delays are skipped."""
    network, send_request = FaultyNetwork(), httpx.HTTPTransport.handle_request

    def handle_request(transport, request):
        def deliver():
            response = send_request(transport, request)
            response.read()
            if request.method == "PUT" and response.is_success:
                network.uploaded_chunks.append(int(request.url.path.rpartition("/")[2]))
            return response

        return network.fault(request, deliver)

    monkeypatch.setattr(httpx.HTTPTransport, "handle_request", handle_request)
    monkeypatch.setattr(
        connection.ArenaClient, "pause", lambda _, wait_s: network.pause_durations_s.append(wait_s)
    )
    monkeypatch.setattr(upload, "MAX_CONCURRENT_CHUNKS", 1)
    return network
