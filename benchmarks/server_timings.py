"""Times each route, page and command against a real server with a populated challenge."""

import hashlib
import io
import json
import re
import resource
import time
from collections.abc import Callable
from contextlib import redirect_stdout
from functools import partial
from typing import Any, NamedTuple

import httpx
import numpy as np
from fastapi.routing import iter_route_contexts

from benchmarks.server_data import PopulatedChallenge, populate_challenge
from orchestrator.server.store.archives import CHUNK_BYTES
from tests.support.datasets import run_arena
from tests.support.server.fake_round import create_rating
from tests.support.server.harness import IMAGE_REFERENCE
from tests.support.server.processes import ServerProcess, run_server_process

MAX_ATTEMPTS, TIME_BUDGET_S, SLOW_ATTEMPT_S = 20, 0.25, 1
"""An operation is repeated up to `MAX_ATTEMPTS` times within `TIME_BUDGET_S`.

The first attempt has cold caches, so a second attempt follows unless the first took
`SLOW_ATTEMPT_S` or longer.
"""
LEADERBOARD_ATTEMPTS = 40
"""The number of leaderboard requests. It is higher because their p95 latency has a speed goal."""
NO_RATE_LIMIT_FLAGS = ("--requests-per-minute", 10**6)
LEADERBOARD_PATHS = ("/api/rounds/main/leaderboard", "/rounds/main")
LISTENING_PATH = "/api/rounds/dev/listening"


class OperationTiming(NamedTuple):
    median_ms: float
    p95_ms: float
    cpu_ms: float
    """The mean CPU time of the server and the command, which barely depends on other load."""
    size_kb: float


def measure_timings(team_count: int, name_pattern: str = "") -> dict[str, OperationTiming]:
    """Return the timings of the operations whose names match `name_pattern`.

    Write operations run even if they do not match, because later operations depend on them.
    """
    with (
        populate_challenge(team_count) as challenge,
        redirect_stdout(io.StringIO()),
        run_server_process(
            challenge.store.data_directory, "--no-worker", *NO_RATE_LIMIT_FLAGS
        ) as server,
        server.create_client() as client,
    ):
        timer = _OperationTimer(challenge, server, client, re.compile(name_pattern))
        for step in (
            _time_rating_import,
            _time_reads,
            _time_leaderboards,
            _time_commands,
            _time_writes,
        ):
            step(timer, challenge)
    return timer.results


class _OperationTimer:
    """Sends requests and runs commands as a given user, and records their timings by name."""

    def __init__(
        self,
        challenge: PopulatedChallenge,
        server: ServerProcess,
        client: httpx.Client,
        name_pattern: re.Pattern[str],
    ) -> None:
        self.results: dict[str, OperationTiming] = {}
        self._server, self._client, self._name_pattern = server, client, name_pattern
        self._tokens = {user: challenge.harness.get_token(user) for user in ("organiser", "Red")}
        self._tokens["rater"] = challenge.rater_token

    def send(self, user: str | None, request: str, **options: Any) -> httpx.Response:
        headers = {"Authorization": f"Bearer {self._tokens[user]}"} if user else {}
        headers |= options.pop("headers", {})
        response = self._client.request(*request.split(), headers=headers, timeout=600, **options)
        assert response.is_success, f"{request}: {response.text}"
        return response

    def time_read(self, user: str | None, path: str, note: str = "", **timing_options: Any) -> None:
        name = _format_operation_name(user, f"GET {path}", note)
        if self._name_pattern.search(name):
            self._time_operation(
                name, lambda: self.send(user, f"GET {path}").content, **timing_options
            )

    def time_write(
        self, user: str, request: str, note: str = "", attempt_count: int = 1, **options: Any
    ) -> Any:
        attempt = partial(self.send, user, request, **options)
        content = self._time_operation(
            _format_operation_name(user, request, note), lambda: attempt().content, attempt_count
        )
        return json.loads(content) if content.startswith(b"{") else None

    def time_command(self, user: str, command_line: str, *paths: object) -> None:
        login = {"ARENA_SERVER": self._server.url, "ARENA_TOKEN": self._tokens[user]}
        if self._name_pattern.search(
            name := _format_operation_name(user, f"arena {command_line}", "")
        ):
            self._time_operation(
                name, lambda: run_arena(*command_line.split(), *paths, **login).stdout.encode(), 1
            )

    def _time_operation(
        self,
        name: str,
        attempt: Callable[[], bytes],
        attempt_count: int | None = None,
        before_attempt: Callable[[], object] = lambda: None,
    ) -> bytes:
        times_ms, cpu_s = list[float](), 0.0
        while len(times_ms) < (attempt_count or _get_attempt_limit(sum(times_ms) / 1000)):
            before_attempt()
            started_at, start_cpu_s = time.perf_counter(), self._read_cpu_s()
            content = attempt()
            times_ms.append(1000 * (time.perf_counter() - started_at))
            cpu_s += self._read_cpu_s() - start_cpu_s
        if self._name_pattern.search(name):
            median, p95 = np.percentile(times_ms, (50, 95))
            self.results[name] = OperationTiming(
                median, p95, 1000 * cpu_s / len(times_ms), len(content) / 1e3
            )
        return content

    def _read_cpu_s(self) -> float:
        child_usage = resource.getrusage(resource.RUSAGE_CHILDREN)
        # `~pid << 3 | 2` is Linux's ID of the CPU clock of process `pid`. The C function
        # clock_getcpuclockid computes the same value.
        server_cpu_s = time.clock_gettime(~self._server.process.pid << 3 | 2)
        return server_cpu_s + child_usage.ru_utime + child_usage.ru_stime


def _get_attempt_limit(elapsed_s: float) -> int:
    """Return the attempt limit after `elapsed_s`. Slow operations get fewer attempts."""
    return MAX_ATTEMPTS if elapsed_s < TIME_BUDGET_S else 2 if elapsed_s < SLOW_ATTEMPT_S else 1


def _format_operation_name(user: str | None, request: str, note: str) -> str:
    """Return an operation's display name, with IDs replaced because they differ between runs."""
    generic_request = re.sub(r"\b(clip-\w{16}|\w{32}|\d+)\b", "N", request)
    viewer = {None: "visitor", "Red": "team"}.get(user, "")
    return ", ".join(filter(None, [generic_request, viewer, note]))


def _time_rating_import(timer: _OperationTimer, challenge: PopulatedChallenge) -> None:
    timer.time_write("organiser", f"POST {LISTENING_PATH}/ratings", content=challenge.ratings)


def _time_reads(timer: _OperationTimer, challenge: PopulatedChallenge) -> None:
    """Time every GET route of the application, so that new routes are included automatically."""
    path_parameters = {
        "submission_id": challenge.submission_id,
        "challenge_id": "cup",
        "clip_id": challenge.clip,
    }
    path_parameters |= {
        "item_id": timer.send("rater", "POST /api/listening/next").json()["item_id"]
    }
    path_parameters |= {"number": 1, "version": "any", "name": "site.css"}
    for route in iter_route_contexts(challenge.harness.app.routes):
        if "GET" in route.methods:
            path = route.path.replace("{name:path}", "samples.jsonl")
            user = "rater" if path.startswith(("/listen", "/api/listening")) else "organiser"
            timer.time_read(
                user, path.format(**path_parameters, round_id="dev" if "listen" in path else "main")
            )
    timer.time_read("organiser", f"{LISTENING_PATH}/ratings?format=xlsx")
    timer.time_read(None, "/metrics")
    for path in ("/", "/entries", "/rounds/main", "/rounds/main/entries", "/api/submissions"):
        timer.time_read("Red", path)
    for path in ("/api/submissions", "/submissions"):
        timer.time_read("Red", f"{path}/{challenge.queued_submission_id}", "while it waits")


def _time_leaderboards(timer: _OperationTimer, challenge: PopulatedChallenge) -> None:
    teams = iter(challenge.team_ids)
    for path in LEADERBOARD_PATHS:
        timer.time_read(None, path, attempt_count=LEADERBOARD_ATTEMPTS)
        new_score_options = {
            "before_attempt": lambda: challenge.add_scores([next(teams)]),
            "attempt_count": LEADERBOARD_ATTEMPTS,
        }
        timer.time_read(None, path, "after a new score", **new_score_options)
    timer.time_read(None, "/rounds/main?sort=pause&columns=scenarios")
    change_round = partial(timer.send, "organiser", "POST /api/rounds/dev/actions/unfreeze")
    timer.time_read(None, "/rounds/dev", "provisional, after a change", before_attempt=change_round)


def _time_commands(timer: _OperationTimer, challenge: PopulatedChallenge) -> None:
    for command_line in (
        "status",
        f"status {challenge.queued_submission_id}",
        f"logs {challenge.submission_id}",
    ):
        timer.time_command("Red", command_line)
    for command_line in ("round list", "round show main", "round board main"):
        timer.time_command("Red", command_line)
    for command_line in ("status --team Red", "team list", "user list", "jobs", "audit"):
        timer.time_command("organiser", command_line)
    timer.time_command("organiser", "round listening show dev")
    timer.time_command("organiser", "round board main --csv", challenge.directory / "board.csv")
    timer.time_command(
        "organiser", "round listening export dev --out", challenge.directory / "marks.csv"
    )


def _time_writes(timer: _OperationTimer, challenge: PopulatedChallenge) -> None:
    """Time the write operations, ending with those that change the most state."""
    write_as_team, write_as_organiser = (
        partial(timer.time_write, "Red"),
        partial(timer.time_write, "organiser"),
    )
    archive = {"filename": "agent.tar", "size": CHUNK_BYTES}
    upload_id = write_as_team("POST /api/rounds/main/uploads", attempt_count=5, json=archive)["id"]
    chunk = bytes(CHUNK_BYTES)
    checksum = {"X-SHA256": hashlib.sha256(chunk).hexdigest()}
    write_as_team(f"PUT /api/uploads/{upload_id}/chunks/0", content=chunk, headers=checksum)
    write_as_team(
        "POST /api/rounds/main/submissions", attempt_count=5, json={"reference": IMAGE_REFERENCE}
    )
    write_as_team(f"POST /api/submissions/{challenge.queued_submission_id}/cancel")
    write_as_team(f"POST /api/submissions/{challenge.submission_id}/choose", attempt_count=5)
    write_as_organiser("POST /api/invitations", attempt_count=5, json={"team": "Green"})

    item_id = timer.time_write("rater", "POST /api/listening/next", attempt_count=5)["item_id"]
    timer.time_write("rater", f"POST /api/listening/items/{item_id}/play")
    challenge.mark_item_played(item_id)
    timer.time_write(
        "rater", f"PUT /api/listening/items/{item_id}", json={"marks": create_rating(3)}
    )
    write_as_organiser(f"PUT {LISTENING_PATH}", json={"ratings_per_clip": 1, "top": 8})
    write_as_organiser(f"POST {LISTENING_PATH}/actions/close")

    write_as_organiser("PUT /api/rounds/main/disqualified-teams/1", json={"reason": "Rule 2"})
    for action in ("freeze", "publish"):
        write_as_organiser(f"POST /api/rounds/main/actions/{action}")
    closed_round_spec = challenge.spec | {"deadline": "2020-01-01 00:00 UTC"}
    write_as_organiser(
        "POST /api/challenges", json={"id": "cup", "title": "Cup", "rounds": [closed_round_spec]}
    )
    challenge.cancel_queued_work()
    write_as_organiser("POST /api/rounds/final/actions/carry-over")
    write_as_organiser("POST /api/rounds/main/actions/rescore")
