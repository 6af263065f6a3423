"""Runs the drill, a load test with fault injection, through the client that teams use.

A reference run without faults comes first. The deadline phase follows, with all submissions and
faults.
"""

import threading
import time
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path
from unittest.mock import patch

from duplex_sim.errors import ArenaError, PlatformError
from orchestrator.client.connection import ArenaClient, JsonObject
from orchestrator.client.credentials import ServerLogin
from orchestrator.client.submit import create_submission
from orchestrator.server.model.enums import UNFINISHED_SUBMISSION_STATES
from tests.support.datasets import write_sample, write_short_dataset
from tests.support.drill import checks
from tests.support.drill.environment import DrillEnvironment, start_environment
from tests.support.drill.faults import FaultInjector
from tests.support.drill.plan import WORKING_AGENTS, DrillPlan
from tests.support.server.api_client import create_round_spec
from tests.support.waiting import wait_until

RETRY_DELAY_S = 1
"""A team repeats a command this long after it failed with a platform error."""
MAX_IDLE_S = 2
"""If faults are pending and no work has run for this long, submissions are run again."""


@dataclass
class DrillReport:
    """The drill's statistics by name, and a message for each violated invariant."""

    statistics: dict[str, object]
    problems: list[str]


def run_drill(
    plan: DrillPlan, log_directory: Path | None = None, log_progress: Callable[[str], None] = print
) -> DrillReport:
    """Run `plan`, report progress through `log_progress`, and return the results."""
    started_at = time.monotonic()

    def log_with_elapsed_time(text: str) -> None:
        log_progress(f"{time.monotonic() - started_at:4.0f} s  {text}")

    with (
        start_environment(plan.config, log_directory) as environment,
        # The client stores each submission that got no response in its configuration directory.
        patch.dict(
            "os.environ", ARENA_CONFIG=str(environment.directory / "client" / "logins.json")
        ),
        _create_rounds(environment, plan) as organiser,
    ):
        report = _DrillRunner(environment, plan, organiser, log_with_elapsed_time).run()
    report.problems += checks.check_directory_removed(environment.directory)
    report.statistics["total duration"] = f"{time.monotonic() - started_at:.0f} s"
    return report


def _create_rounds(environment: DrillEnvironment, plan: DrillPlan) -> ArenaClient:
    """Create the reference round and the deadline round, and return the organiser's client."""
    dataset = write_short_dataset(environment.directory / "set", checks.SAMPLE_COUNT - 1)
    # The interruption starts late in the answer's first phrase, so the agent is speaking by then
    # even if machine load delays it.
    write_sample(dataset / "en" / "stop" / "0000", (0, 2.6), length_s=6)
    model = {"url": environment.judge_url, "model": "m"}
    submissions_per_team = len(plan.arrivals) // plan.config.team_count
    spec = {
        "timing": "recorded",
        "judge": model,
        "transcriber": model,
        "ranking": {"metric": "interruption"},
        "resources": {"gpus": 0, "memory_gb": 0.04, "start_timeout_s": 10},
        # The quota equals the planned number of submissions. If a platform error wrongly uses up
        # quota, the server therefore rejects the team's last submission.
        "quota": {
            "per_day": submissions_per_team,
            "total": submissions_per_team,
            "attempts_per_day": submissions_per_team,
        },
    }
    # At its first start, the server logs the organiser's token after "only this once:".
    token, *_ = wait_until(
        lambda: environment.server.log.read_text().partition("only this once:")[2].split()
    )
    organiser = ArenaClient(ServerLogin(environment.url, token))
    rounds = [create_round_spec(dataset, name, **spec) for name in ("reference", "deadline")]
    organiser.post("/challenges", id="drill", title="Drill", rounds=rounds)
    return organiser


class _DrillRunner:
    """Runs both phases of a drill in a started environment, and then the checks."""

    def __init__(
        self,
        environment: DrillEnvironment,
        plan: DrillPlan,
        organiser: ArenaClient,
        log_progress: Callable[[str], None],
    ) -> None:
        self._environment, self._plan = environment, plan
        self._organiser, self._log_progress = organiser, log_progress
        self._finished = threading.Event()
        self._faults = FaultInjector(environment, plan, self._finished, log_progress)
        self._accepted_submissions: list[checks.AcceptedSubmission] = []
        self._repeat_counts: Counter[str] = Counter()
        self._last_accepted_s = 0.0

    def run(self) -> DrillReport:
        environment, organiser, faults = self._environment, self._organiser, self._faults
        working_agents = [agent for agent in WORKING_AGENTS if agent in self._plan.config.agents]
        submission_ids = {
            agent: self._submit(organiser, agent, "reference") for agent in working_agents
        }
        teams = [
            self._create_team_client(f"Team {team_index}")
            for team_index in range(self._plan.config.team_count)
        ]
        self._wait_for_completion()
        reference_verdicts = {
            agent: checks.download_verdicts(organiser, submission_id)
            for agent, submission_id in submission_ids.items()
        }
        counters_before = checks.read_counters(environment)

        self._log_progress("The reference run has finished, and the deadline phase starts.")
        deadline_phase_s = self._run_deadline_phase(teams)
        self._log_progress("The deadline phase has finished.")

        submissions = organiser.call_with_retries(
            lambda: organiser.get("/submissions", round_id="deadline", limit=1000)
        )
        statistics = self._collect_statistics(
            submissions, checks.read_counters(environment) - counters_before
        )
        problems = [
            *checks.check_faults_injected(faults),
            *checks.check_submission_results(
                organiser, self._accepted_submissions, submissions, reference_verdicts
            ),
            *checks.check_all_submissions_accepted(self._plan, self._accepted_submissions),
            *checks.check_remaining_quotas(self._accepted_submissions),
            *checks.check_recordings(environment, faults.recording_inodes),
            *checks.stop_and_check_cleanup(environment),
        ]
        return DrillReport(statistics | {"deadline phase": f"{deadline_phase_s:.0f} s"}, problems)

    def _create_team_client(self, team: str) -> ArenaClient:
        secret = self._organiser.post("/invitations", team=team)["secret"]
        token = self._organiser.post("/invitations/accept", secret=secret)["token"]
        return ArenaClient(ServerLogin(self._environment.url, token))

    def _run_deadline_phase(self, teams: list[ArenaClient]) -> float:
        """Run the submissions and the faults concurrently, and return the duration in seconds."""
        faults, started_at = self._faults, time.monotonic()
        with (
            ThreadPoolExecutor(len(teams) + len(faults.get_schedules())) as pool,
            ExitStack() as cleanup,
        ):
            cleanup.callback(self._finished.set)
            fault_futures = [
                pool.submit(faults.inject_faults, name, started_at)
                for name in faults.get_schedules()
            ]
            submission_futures = [
                pool.submit(
                    self._submit_planned, cleanup.enter_context(team), team_index, started_at
                )
                for team_index, team in enumerate(teams)
            ]
            self._wait_for_completion(submission_futures, fault_futures)
        return time.monotonic() - started_at

    def _submit_planned(self, team: ArenaClient, team_index: int, started_at: float) -> None:
        """Send each planned submission of one team at its time, retrying after platform errors."""
        for arrival in (planned for planned in self._plan.arrivals if planned.team == team_index):
            wait_s = max(0, started_at + arrival.at_s - time.monotonic())
            while not self._finished.wait(wait_s):
                try:
                    submission_id = self._submit(team, arrival.agent, "deadline")
                except PlatformError:
                    self._repeat_counts["team commands"] += 1
                    wait_s = RETRY_DELAY_S
                else:
                    self._accepted_submissions.append(
                        checks.AcceptedSubmission(team.login, arrival.agent, submission_id)
                    )
                    self._last_accepted_s = time.monotonic() - started_at
                    break

    def _submit(self, client: ArenaClient, agent: str, round_id: str) -> int:
        def pause_if_requested(size: int) -> None:
            self._faults.uploads_allowed.wait()

        archive = str(self._environment.archives[agent])
        submission = create_submission(
            client, archive, round_id, None, lambda *_: nullcontext(pause_if_requested)
        )
        return int(submission["id"])

    def _wait_for_completion(
        self,
        submission_futures: Sequence[Future[None]] = (),
        fault_futures: Sequence[Future[None]] = (),
    ) -> None:
        """Wait until all submissions and faults are done, or until the timeout expires.

        A timeout raises no exception, because the checks report any unfinished work.
        """
        last_busy_at = started_at = time.monotonic()
        while time.monotonic() < started_at + self._plan.config.timeout_s:
            for future in (*submission_futures, *fault_futures):
                if future.done():
                    future.result()
            for node in self._environment.nodes:
                node.restart_if_exited()
            all_submitted = all(future.done() for future in submission_futures)
            states = self._environment.database.query_rows("SELECT DISTINCT state FROM submissions")
            if not all_submitted or any(
                row.state in UNFINISHED_SUBMISSION_STATES for row in states
            ):
                last_busy_at = time.monotonic()
            elif all(future.done() for future in fault_futures):
                return
            elif time.monotonic() > last_busy_at + MAX_IDLE_S:
                self._rerun_submissions()
            time.sleep(0.25)

    def _rerun_submissions(self) -> None:
        """Rerun enough submissions to fill every slot, so that pending faults can affect work.

        The verdicts of the reruns are checked like those of any other submission.
        """
        submission_ids = [
            accepted.submission_id
            for accepted in self._accepted_submissions
            if accepted.agent in WORKING_AGENTS
        ]
        for submission_id in submission_ids[
            : self._plan.config.slots * len(self._environment.nodes)
        ]:
            with suppress(ArenaError):
                self._organiser.post(f"/submissions/{submission_id}/actions/rerun")
                self._repeat_counts["submissions rerun for a pending fault"] += 1

    def _collect_statistics(
        self, submissions: list[JsonObject], counter_increments: Counter[str]
    ) -> dict[str, object]:
        fault_series = "arena_faults_total,cause={},owner=platform"
        return {
            "submissions": f"{len(submissions)} from {self._plan.config.team_count} teams, "
            f"the last accepted after {self._last_accepted_s:.0f} s",
            "states": Counter(submission["state"] for submission in submissions),
            "samples": sum(
                (Counter(submission["statuses"]) for submission in submissions), Counter()
            ),
            "faults": self._faults.injected_counts,
            "faults repeated because they had no effect": self._faults.ineffective_counts,
            "jobs retried": f"{counter_increments[fault_series.format('lost_worker')]} "
            "for a lost worker or lease, "
            f"{counter_increments[fault_series.format('error')]} for an error",
            "sessions replayed": counter_increments["arena_sessions_total,outcome=replayed"],
            "repeated": self._repeat_counts,
            "starts that found no database": sum(
                len(node.exit_logs) for node in self._environment.nodes
            ),
        }
