"""This module creates the example challenge that `arena demo --serve` opens."""

import shutil
from collections.abc import Mapping
from datetime import datetime, timedelta
from multiprocessing.connection import wait
from pathlib import Path

from sqlalchemy import select

from duplex_sim.errors import PlatformError
from orchestrator.demo import DEMO_CAVEAT
from orchestrator.server.model.enums import JobKind, UserRole
from orchestrator.server.model.settings import WorkerSettings
from orchestrator.server.model.specs import ChallengeSpec, Quota, RoundResources, RoundSpec
from orchestrator.server.queue import leases
from orchestrator.server.queue.job_results import JobResult, LoadResult, ShardResult, SmokeResult
from orchestrator.server.services import accounts, challenges, submissions
from orchestrator.server.store import Store, Transaction
from orchestrator.server.store.tables import Challenge, Round, Submission
from orchestrator.worker.loop import POLL_INTERVAL_S
from orchestrator.worker.task_factory import create_task
from orchestrator.worker.task_process import TaskProcess

EXAMPLE_CHALLENGE_ID = "example"
OPEN_ROUND_ID = "development"
FINAL_ROUND_ID = "final"

_WORKER_SETTINGS = WorkerSettings(name="example", lease_s=3600)
"""This worker sends no heartbeats, so its lease must be longer than any job."""


def populate_example_challenge(store: Store, runs: Mapping[str, Path]) -> dict[str, str]:
    """Submit each finished demo run in `runs` as a team, and return new tokens by role.

    Call it before a worker starts. It is idempotent: a second call completes an interrupted call.
    """
    with store.begin_write() as tx:
        leases.release_jobs(tx, _WORKER_SETTINGS.name, None)
        if tx.db.get(Challenge, EXAMPLE_CHALLENGE_ID) is None:
            challenges.apply_challenge(tx, _build_challenge_spec(tx.now), {})
    _run_pending_jobs(store, JobKind.CHECK)
    with store.begin_write() as tx:
        if tx.db.scalar(select(Submission.id).filter_by(round_id=OPEN_ROUND_ID).limit(1)) is None:
            for name, run_directory in runs.items():
                _submit_recorded_run(tx, name, run_directory)
    _run_pending_jobs(store, JobKind.SCORE)
    with store.begin_write() as tx:
        return {
            "organiser": accounts.create_organiser(tx),
            "team": _create_team_member(tx, next(iter(runs)))[1],
        }


def _build_challenge_spec(now: datetime) -> ChallengeSpec:
    today = now.replace(hour=0, minute=0, second=0, microsecond=0)
    resources = RoundResources(gpus=0, cpus=1, memory_gb=2)
    return ChallengeSpec(
        id=EXAMPLE_CHALLENGE_ID,
        title="Example challenge",
        description=f"The teams are the reference agents, with their real results. {DEMO_CAVEAT}",
        rounds=(
            RoundSpec(
                id=OPEN_ROUND_ID,
                title="Development round",
                dataset="demo",
                visibility="public",
                opens=today,
                deadline=today + timedelta(days=30),
                quota=Quota(per_day=10),
                resources=resources,
            ),
            RoundSpec(
                id=FINAL_ROUND_ID,
                title="Final round",
                dataset="demo",
                opens=today + timedelta(days=31),
                deadline=today + timedelta(days=38),
                resources=resources,
                entries_from=OPEN_ROUND_ID,
            ),
        ),
    )


def _create_team_member(tx: Transaction, team: str) -> tuple[int | None, str]:
    """Add a member to `team`, and return the team's id and the member's token."""
    invitation = accounts.invite_user(tx, UserRole.TEAM, None, team)
    return invitation.user.team_id, accounts.accept_invitation(tx, invitation.secret).token


def _submit_recorded_run(tx: Transaction, name: str, run: Path) -> None:
    """Submit the finished `run` for the team `name`.

    The run already has recordings, so its load, smoke and shard jobs are marked as done without
    running Docker.
    """
    submission = Submission(
        team_id=_create_team_member(tx, name)[0], source=f"the reference agent {name}"
    )
    submissions.enqueue_submission(tx, tx.get_row(Round, OPEN_ROUND_ID), submission, name, tx.now)
    shutil.copytree(
        run, tx.store.data_directory / (submission.recordings_folder or ""), dirs_exist_ok=True
    )
    results: dict[JobKind, JobResult] = {
        JobKind.LOAD: LoadResult(image_id=None),
        JobKind.SMOKE: SmokeResult(),
        JobKind.SHARD: ShardResult(),
    }
    while job := leases.claim_job(tx, _WORKER_SETTINGS, tuple(results)):
        leases.finish_job(tx, job.lease or "", leases.JobOutcome("done", result=results[job.kind]))


def _run_pending_jobs(store: Store, kind: JobKind) -> None:
    """Run all jobs of `kind` in child processes, because a job lowers its process's priority."""
    while True:
        with store.begin_write() as tx:
            job = leases.claim_job(tx, _WORKER_SETTINGS, (kind,))
            if job is None:
                return
            lease, task = job.lease or "", create_task(tx, job)
        process = TaskProcess(task)
        while (outcome := process.poll()) is None:
            wait([process.sentinel], POLL_INTERVAL_S)
        with store.begin_write() as tx:
            leases.finish_job(tx, lease, outcome)
        if outcome.kind != "done":
            raise PlatformError(f"The example's {kind} job failed: {outcome.message}")
