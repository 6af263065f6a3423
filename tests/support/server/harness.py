"""An in-process server with a clock that tests advance and jobs that tests complete."""

import atexit
import copy
import functools
import hashlib
import shutil
import sqlite3
from contextlib import contextmanager, nullcontext
from datetime import UTC, datetime, timedelta
from pathlib import Path
from tempfile import mkdtemp

import numpy as np
import pytest
from fastapi.testclient import TestClient

from orchestrator.server.api.authorization import RequestThrottle
from orchestrator.server.app import create_app
from orchestrator.server.model.enums import JobKind, UserRole
from orchestrator.server.model.settings import ServerSettings, WorkerSettings
from orchestrator.server.model.specs import RoundSpec
from orchestrator.server.queue import leases
from orchestrator.server.queue.job_results import (
    CheckResult,
    LoadResult,
    ScoreResult,
    ShardResult,
    SmokeResult,
)
from orchestrator.server.queue.leases import JobOutcome
from orchestrator.server.services import accounts, uploads
from orchestrator.server.store import Store
from orchestrator.server.store.dataset_fingerprint import compute_dataset_fingerprint
from orchestrator.server.store.identity import MARKER_KEY
from orchestrator.server.store.pairing import Storage
from orchestrator.server.store.tables import Submission, Worker
from tests.support.buckets import create_temporary_storage
from tests.support.images.archives import SyntheticImage, create_docker_archive
from tests.support.server.processes import DATABASES, create_temporary_database

parametrize_databases = pytest.mark.parametrize("harness", DATABASES, indirect=True)
BUCKET_BACKEND = pytest.param("bucket", marks=[pytest.mark.postgres, pytest.mark.s3])
parametrize_backends = pytest.mark.parametrize(
    "harness", [*DATABASES, BUCKET_BACKEND], indirect=True
)

START_TIME = datetime(2030, 3, 1, tzinfo=UTC)
WORKER_SETTINGS = WorkerSettings("worker")
IMAGE_REFERENCE = f"registry.invalid/teams/agent@sha256:{'0' * 64}"
"""An image reference that includes its digest, so that no registry is contacted."""
DATASET_CHECK_RESULT = {
    "suite": "s",
    "samples": 4,
    "seconds": 400.0,
    "metrics": ["final", "delay_s"],
}
AGENT_TEXT = "what the agent heard"
"""A fault message that represents text which the agent controls."""
ROUND_SPEC = {
    "dataset": "demo",
    "visibility": "public",
    "samples_per_shard": 2,
    "resources": {"gpus": 0},
    "registries": ["registry.invalid/teams"],
}


def create_score_result(score, delay_s=1.0, spread=0.0):
    """Return the result of a score job, with resamples spaced evenly within `spread` of `score`."""
    values = np.append(0, np.linspace(-spread, spread, 200)) + (np.nan if score is None else score)
    return ScoreResult(
        score=score,
        resamples=values.astype("<f4").tobytes(),
        scores={
            "metrics": {"final": score, "delay_s": delay_s},
            "intervals": {"final": None if score is None else [score - spread, score + spread]},
            "scenarios": {"pause": score},
            "statuses": {"ok": 3, "failed": 1},
            "fault_messages": {"crashed": AGENT_TEXT},
        },
    )


def create_check_result(**overrides):
    """Return the result of a check job, with `overrides` replacing the default fields."""
    defaults = {"mode": "duplex", "outline": None, "hash": "", "notes": []}
    return CheckResult(**defaults | DATASET_CHECK_RESULT | overrides)


def create_job_result(job, score=50.0, **score_options):
    """Return a successful result for `job`. `score_options` go to `create_score_result`."""
    if job.kind is JobKind.CHECK:
        return create_check_result(
            outline=compute_dataset_fingerprint(RoundSpec(id="dev", dataset="demo"))
        )
    if job.kind is JobKind.SCORE:
        return create_score_result(score, **score_options)
    if job.kind is JobKind.LOAD:
        return LoadResult("sha256:1")
    return SmokeResult() if job.kind is JobKind.SMOKE else ShardResult()


@functools.cache
def _get_shared_app():
    """Return the application that all tests share, because building its routes is slow."""
    return create_app(None)


class ServerHarness:
    """Drives an in-process server through its HTTP API, and acts as its worker.

    The `caller` of a request is "organiser", "ops", "rater", a team name, or None for an anonymous
    request.
    """

    def __init__(self, store):
        self.now, self.store, store.clock = START_TIME, store, lambda: self.now
        self.app = _get_shared_app()
        self.app.state.store, self.app.state.throttle = self.store, RequestThrottle()
        self.client = TestClient(self.app, follow_redirects=False)
        with self.store.begin_write() as tx:
            self._tokens = {"organiser": accounts.create_organiser(tx)}

    def get_token(self, caller):
        """Return the API token of `caller`, creating the account on first use."""
        if caller not in self._tokens:
            role, team = (
                (UserRole(caller), None) if caller in ("ops", "rater") else (UserRole.TEAM, caller)
            )
            with self.store.begin_write() as tx:
                secret = accounts.invite_user(tx, role, None, team).secret
                self._tokens[caller] = accounts.accept_invitation(tx, secret).token
        return self._tokens[caller]

    def send_request(self, caller, method, path, json=None, headers=None, **options):
        """Send a request to `path` as `caller`, and return the response without checking it."""
        bearer = {"Authorization": f"Bearer {self.get_token(caller)}"} if caller else {}
        headers = bearer | (headers or {})
        return self.client.request(method, path, json=json, headers=headers, **options)

    def call_api(self, caller, method, path, json=None, status=None, **options):
        """Send an API request and return its JSON body.

        Assert that the response has the HTTP `status`, or a success status if `status` is None.
        """
        response = self.send_request(caller, method, f"/api{path}", json, **options)
        assert response.status_code == status if status else response.is_success, response.text
        return response.json() if response.content else None

    def advance_clock(self, **duration):
        self.now += timedelta(**duration)

    def apply_round(self, id="dev", status=None, **spec):
        """Apply a challenge with one round, whose settings are `ROUND_SPEC` updated by `spec`."""
        challenge = {"id": "cup", "title": "Cup", "rounds": [ROUND_SPEC | {"id": id} | spec]}
        return self.call_api("organiser", "POST", "/challenges", challenge, status)

    def open_round(self, id="dev", **spec):
        """Apply a round and complete its dataset check, so that it accepts submissions."""
        self.apply_round(id, **spec)
        self.finish_job(self.claim_job(JobKind.CHECK))

    def post_round_action(self, action, round_id="dev", status=None):
        return self.call_api(
            "organiser", "POST", f"/rounds/{round_id}/actions/{action}", None, status
        )

    def submit_reference(self, caller, round_id="dev", name=None):
        """Submit an image reference as `caller`, and return the submission id."""
        body = {"reference": IMAGE_REFERENCE, "name": name}
        return self.call_api(caller, "POST", f"/rounds/{round_id}/submissions", body)["id"]

    def get_submission_rejection(self, caller):
        """Assert that a submission by `caller` gets HTTP 409, and return the error message."""
        body = {"reference": IMAGE_REFERENCE}
        return self.call_api(caller, "POST", "/rounds/dev/submissions", body, 409)["detail"]

    def create_scored_submission(self, caller, score, round_id="dev", name=None, **score_options):
        """Create a submission, complete its jobs with `score`, and return its id."""
        self.advance_clock(seconds=1)
        submission_id = self.submit_reference(caller, round_id, name)
        self.complete_jobs(score, **score_options)
        return submission_id

    def create_scored_archive_submission(self, team, score):
        """Create a scored submission with a report. Return its id, upload and archive content."""
        content = create_docker_archive(SyntheticImage())
        upload = self.begin_upload(team, content)
        self.put_chunk(team, upload, 0, content)
        submission_id = self.submit_upload(team, upload)["id"]
        self.complete_jobs(score)
        with self.store.begin_read() as tx:
            result_directory = tx.get_row(Submission, submission_id).result_folder
        self.store.files.write(f"{result_directory}/report.html", f"{team}'s report".encode())
        return submission_id, upload, content

    def get_submission(self, submission_id, caller="organiser"):
        return self.call_api(caller, "GET", f"/submissions/{submission_id}")

    def post_submission_action(self, submission_id, action, caller="organiser", status=None):
        path = action if action in ("cancel", "choose") else f"actions/{action}"
        return self.call_api(caller, "POST", f"/submissions/{submission_id}/{path}", None, status)

    def get_allowance(self, caller):
        return self.call_api(caller, "GET", "/rounds/dev")["allowance"]

    def get_leaderboard(self, caller=None, round_id="dev", **params):
        return self.call_api(caller, "GET", f"/rounds/{round_id}/leaderboard", params=params)

    def get_standings(self, caller=None, fields=("team", "score"), **params):
        """Return a tuple of `fields` for each row of the leaderboard that `caller` sees."""
        standings = self.get_leaderboard(caller, **params)["standings"]
        return [tuple(standing[name] for name in fields) for standing in standings]

    def begin_upload(self, caller, content, status=None):
        archive = {"filename": "agent.tar", "size": len(content)}
        return self.call_api(caller, "POST", "/rounds/dev/uploads", archive, status)

    def put_chunk(self, caller, upload, number, chunk, status=None, sha256=None):
        path = f"/uploads/{upload['id']}/chunks/{number}"
        headers = {"X-SHA256": sha256 or hashlib.sha256(chunk).hexdigest()}
        return self.call_api(caller, "PUT", path, None, status, content=chunk, headers=headers)

    def read_uploaded_archive(self, upload):
        with (
            self.store.begin_read() as tx,
            uploads.get_upload_archive(tx, upload["id"]).open("rb") as file,
        ):
            return file.read()

    def submit_upload(self, caller, upload, status=None):
        body = {"upload_id": upload["id"]}
        return self.call_api(caller, "POST", "/rounds/dev/submissions", body, status)

    def register_worker(self, slots=1, problem=None):
        with self.store.begin_write() as tx:
            alive_until = self.now + timedelta(days=1)
            tx.db.merge(
                Worker(name="w", gpus=[], slots=slots, problem=problem, alive_until=alive_until)
            )

    def claim_job(self, *kinds):
        with self.store.begin_write() as tx:
            return leases.claim_job(tx, WORKER_SETTINGS, kinds or list(JobKind))

    def renew_lease(self, job, done=0, observed=None):
        """Renew the lease of `job`, and return whether the lease was still valid.

        `done` is the number of recorded samples, and `observed` holds the job's metric totals.
        """
        with self.store.begin_write() as tx:
            if leased_job := leases.get_leased_jobs(tx, [job.lease]).get(job.lease):
                leases.renew_lease(tx, leased_job, WORKER_SETTINGS.lease_s, done, observed)
            return leased_job is not None

    def finish_job(self, job, outcome=None):
        with self.store.begin_write() as tx:
            leases.finish_job(
                tx, job.lease, outcome or JobOutcome("done", result=create_job_result(job))
            )

    def complete_jobs(self, score=50.0, excluded_kind=None, **score_options):
        """Complete every claimable job, except jobs of the kind `excluded_kind`."""
        kinds = [kind for kind in JobKind if kind is not excluded_kind]
        with self.store.begin_write() as tx:
            while job := leases.claim_job(tx, WORKER_SETTINGS, kinds):
                leases.finish_job(
                    tx,
                    job.lease,
                    JobOutcome("done", result=create_job_result(job, score, **score_options)),
                )

    def fail_all_attempts(self, kind, error="The disk broke."):
        """Fail every attempt of every job of `kind`, until no such job can be claimed."""
        while job := self.claim_job(kind):
            self.finish_job(job, JobOutcome("error", error))
            self.advance_clock(minutes=10)

    def enforce_time_limits(self):
        with self.store.begin_write() as tx:
            leases.enforce_time_limits(tx)


@functools.cache
def _get_shared_sqlite_store():
    """Return the SQLite store that all tests share, and a snapshot of its empty database.

    Migrating and compiling statements for each test would take half of the test time.
    """
    # A TemporaryDirectory is deleted when any process drops its last reference. A forked
    # multiprocessing child does that, because it clears the atexit callbacks.
    directory = Path(mkdtemp())
    atexit.register(shutil.rmtree, directory)
    store, empty_database = Store(ServerSettings(directory)), sqlite3.connect(":memory:")
    with store.engine.connect() as connection:
        connection.connection.driver_connection.backup(empty_database)
    return store, empty_database


def _create_empty_sqlite_store(data_directory):
    shared_store, empty_database = _get_shared_sqlite_store()
    with shared_store.engine.connect() as connection:
        empty_database.backup(connection.connection.driver_connection)
    store = copy.copy(shared_store)
    store.storage = Storage(data_directory)
    store.settings = ServerSettings(data_directory, str(shared_store.engine.url), min_free_bytes=0)
    (data_directory / "uploads").mkdir(parents=True)
    store.files.write(MARKER_KEY, shared_store.files.read(MARKER_KEY))
    return store


@contextmanager
def create_harness(data_directory, backend):
    """Yield a harness on `backend`: "sqlite", "postgres", or "bucket" (S3 and PostgreSQL)."""
    with (
        create_temporary_database(backend) as url,
        create_temporary_storage() if backend == "bucket" else nullcontext() as storage,
    ):
        harness = ServerHarness(
            Store(ServerSettings(data_directory, url, min_free_bytes=0, storage=storage))
            if url
            else _create_empty_sqlite_store(data_directory)
        )
        try:
            with harness.client:
                yield harness
        finally:
            harness.store.engine.dispose()
