"""The invariants that must hold after the drill. Each check yields a message per violation."""

import json
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

from duplex_sim.errors import InputError
from duplex_sim.recording import StoredRecording
from orchestrator.client.connection import ArenaClient, JsonObject
from orchestrator.client.credentials import ServerLogin
from tests.support.drill.environment import DrillEnvironment
from tests.support.drill.faults import UNFINISHED_UPLOADS_QUERY, FaultInjector
from tests.support.drill.plan import FAULTY_AGENTS, REJECTED_AGENTS, DrillPlan
from tests.support.server.api_client import list_container_ids

type Verdicts = list[tuple[object, ...]]

VERDICT_FIELDS = ("id", "status", "success", "label", "landed", "early_interrupt")
"""The sample fields that must equal those of the reference run. Latencies are excluded, because
they vary when agents share two cores."""
SAMPLE_COUNT = 2
CLEANUP_TIMEOUT_S = 30
"""The time allowed for cleanup. Workers look for orphaned containers every 5 s."""


@dataclass(frozen=True)
class AcceptedSubmission:
    """A submission that the server accepted, with the team's login and the agent's mode."""

    login: ServerLogin
    agent: str
    submission_id: int


def download_verdicts(organiser: ArenaClient, submission_id: int) -> Verdicts:
    with TemporaryDirectory() as directory:
        path = Path(directory, "samples.jsonl")
        organiser.download(f"/submissions/{submission_id}/files/samples.jsonl", path)
        rows = map(json.loads, path.read_bytes().splitlines())
    return sorted(tuple(row[name] for name in VERDICT_FIELDS) for row in rows)


def read_counters(environment: DrillEnvironment) -> Counter[str]:
    rows = environment.database.query_rows("SELECT series, value FROM counters")
    return Counter({series: round(value) for series, value in rows})


def check_faults_injected(faults: FaultInjector) -> Iterator[str]:
    """Check that every planned fault affected work in progress."""
    for name, (planned_faults, _) in faults.get_schedules().items():
        if (injected_count := faults.injected_counts[name]) < len(planned_faults):
            yield f"{name}: only {injected_count} of {len(planned_faults)} affected any work."


def check_submission_results(
    organiser: ArenaClient,
    accepted_submissions: list[AcceptedSubmission],
    submissions: list[JsonObject],
    reference_verdicts: dict[str, Verdicts],
) -> Iterator[str]:
    """Check the final state of each submission, and each team's score on the leaderboard."""
    if len(set(map(tuple, reference_verdicts.values()))) < len(reference_verdicts):
        yield f"Different agents have equal reference verdicts: {reference_verdicts}"
    submissions_by_id = {submission["id"]: submission for submission in submissions}
    if sorted(submissions_by_id) != sorted(
        accepted.submission_id for accepted in accepted_submissions
    ):
        yield (
            f"Teams made {len(accepted_submissions)} submissions, "
            f"but the server has {len(submissions)}."
        )
    for accepted in accepted_submissions:
        submission = submissions_by_id[accepted.submission_id]
        if accepted.agent in REJECTED_AGENTS:
            logs = organiser.get(f"/submissions/{accepted.submission_id}/logs")
            diagnostics = f"{submission['message']} {logs}"
            actual = submission["state"], REJECTED_AGENTS[accepted.agent] in diagnostics
            expected: object = "rejected", True
        elif accepted.agent in FAULTY_AGENTS or submission["state"] != "done":
            actual = submission["state"], submission["statuses"]
            expected = (
                "done",
                Counter(["ok"] * (SAMPLE_COUNT - 1) + [FAULTY_AGENTS.get(accepted.agent, "ok")]),
            )
        else:
            actual, expected = (
                download_verdicts(organiser, accepted.submission_id),
                reference_verdicts[accepted.agent],
            )
        if actual != expected:
            diagnostics = submission["message"] or ""
            yield (
                f"Submission {accepted.submission_id} ({accepted.agent}) is {actual}, "
                f"not {expected}. {diagnostics}"
            )
    scores = defaultdict(list)
    for submission in submissions:
        if submission["score"] is not None:
            scores[submission["team"]].append(submission["score"])
    standings = organiser.get("/rounds/deadline/leaderboard")["standings"]
    if {row["team"]: row["score"] for row in standings} != {
        team: max(team_scores) for team, team_scores in scores.items()
    }:
        yield "The leaderboard does not hold each team's best score."


def check_all_submissions_accepted(
    plan: DrillPlan, accepted_submissions: list[AcceptedSubmission]
) -> Iterator[str]:
    if len(accepted_submissions) < len(plan.arrivals):
        yield f"Only {len(accepted_submissions)} of {len(plan.arrivals)} submissions were accepted."


def check_remaining_quotas(accepted_submissions: list[AcceptedSubmission]) -> Iterator[str]:
    """Check that each team used its whole quota, except for one refund per rejected image."""
    for login in {accepted.login for accepted in accepted_submissions}:
        with ArenaClient(login) as team:
            allowance = team.get("/rounds/deadline")["allowance"]
        expected_count = sum(
            accepted.login == login and accepted.agent in REJECTED_AGENTS
            for accepted in accepted_submissions
        )
        if (allowance["today"], allowance["total"], allowance["attempts_today"]) != (
            expected_count,
            expected_count,
            0,
        ):
            yield f"A team should have {expected_count} submissions left, but has {allowance}."


def check_recordings(
    environment: DrillEnvironment, recording_inodes: dict[Path, int]
) -> Iterator[str]:
    """Check that no recorded sample was played again and that no recording is truncated."""
    if replayed_paths := [
        path for path, inode in recording_inodes.items() if path.stat().st_ino != inode
    ]:
        yield f"{len(replayed_paths)} samples were played again, though they had been recorded."
    for path in environment.data_directory.glob("runs/*/scored-*/recordings/*.flac"):
        recording = StoredRecording(path.with_suffix(""))
        try:
            user_track, _, sample_rate_hz = recording.read_tracks()
            if (
                abs(len(user_track) / sample_rate_hz - recording.read_log().duration_s) > 0.1
                and not recording.read_log().fault
            ):
                yield f"{path} is not as long as its session."
        except InputError as error:
            yield str(error)


def stop_and_check_cleanup(environment: DrillEnvironment) -> Iterator[str]:
    """Stop the server and the workers, and check that they leave no resources behind.

    Containers are checked first, because the running workers must remove them.
    """
    if remaining := _wait_until_empty(lambda: list_container_ids(environment.data_directory)):
        yield f"{len(remaining)} containers are left."
    if remaining := environment.database.query_rows(UNFINISHED_UPLOADS_QUERY):
        yield f"{len(remaining)} uploads never became submissions."
    for node in environment.nodes:
        if (status := node.stop()) != 0:
            yield f"{node.name} did not shut down cleanly. Its exit status is {status}."
        yield from (
            f"{node.name} exited unexpectedly: {line}"
            for line in node.exit_logs
            if "database cannot be used" not in line
        )
        if "Traceback" in node.log.read_text():
            yield f"The log of {node.name} holds a traceback."
    temporary_paths = [
        *(environment.directory / "tmp").iterdir(),
        *environment.data_directory.glob("scratch/*"),
        *environment.data_directory.rglob("*.partial"),
    ]
    if temporary_paths:
        yield f"Sockets or scratch files are left: {', '.join(map(str, temporary_paths))}"
    if remaining := _wait_until_empty(
        lambda: [pid for node in environment.nodes for pid in node.list_process_ids()]
    ):
        yield f"Processes of the server or its workers are left: {remaining}"


def check_directory_removed(directory: Path) -> Iterator[str]:
    """Check that the drill's own `directory` and its mount are gone."""
    if directory.exists() or str(directory) in Path("/proc/mounts").read_text():
        yield f"{directory} or its disk still exists."


def _wait_until_empty(list_resources: Callable[[], Collection[object]]) -> Collection[object]:
    """Poll `list_resources` until its result is empty, and return the last result.

    Polling stops after `CLEANUP_TIMEOUT_S`.
    """
    deadline = time.monotonic() + CLEANUP_TIMEOUT_S
    while (resources := list_resources()) and time.monotonic() < deadline:
        time.sleep(0.25)
    return resources
