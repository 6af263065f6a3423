"""Creates the data directory of a challenge at its deadline, by writing directly to the database.

`main` is a duplex round of 5,000 samples, with 25 scored submissions per team and one queued
submission for every second team. `final` takes its submissions from `main`. `dev` is a Track I
round with 3 submissions per team and a listening test of HumDial's size.
"""

import json
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from sqlalchemy import event, func, insert, literal, select, update

from benchmarks.large_datasets import write_manifest
from duplex_sim.audio import SAMPLE_RATE_HZ
from orchestrator.runs.run_directory import read_run, read_samples, write_run
from orchestrator.server.model.enums import (
    OPEN_JOB_STATES,
    UNFINISHED_SUBMISSION_STATES,
    JobKind,
    JobState,
    SubmissionState,
    UserRole,
)
from orchestrator.server.model.settings import ServerSettings
from orchestrator.server.model.specs import RoundSpec
from orchestrator.server.queue.leases import JobOutcome
from orchestrator.server.services.rating_import_export import list_required_clips
from orchestrator.server.store import Store, Transaction
from orchestrator.server.store.dataset_fingerprint import compute_dataset_fingerprint
from orchestrator.server.store.listening_tables import RatingItem
from orchestrator.server.store.tables import (
    AuditEvent,
    Job,
    Round,
    Submission,
    Team,
    User,
    UtcDateTime,
)
from scoring.statistics import RESAMPLE_COUNT
from scoring.suites.humdial_duplex.metrics import INTERRUPTION_CATEGORIES, REJECTION_CATEGORIES
from scoring.suites.humdial_emotion import SUITE
from scoring.tables.formats import format_csv
from tests.support.dialogues import simulate_dialogue_run
from tests.support.paths import ROOT
from tests.support.server.fake_round import CLIP_DURATION_S, FakeListeningRound, create_rating
from tests.support.server.harness import (
    IMAGE_REFERENCE,
    ROUND_SPEC,
    ServerHarness,
    create_check_result,
)
from tests.support.simulation import create_speech_pcm

SUBMISSIONS_PER_TEAM, SAMPLE_COUNT, SHARD_COUNT = 25, 5000, 20
SHORTLIST_SIZE, DIALOGUE_COUNT, RATER_COUNT = 8, 150, 10
LOG_BYTES = 2**20
METRICS = (
    *("final", "interruption", "rejection", "delay_score", "total_delay_s", "stop_latency_s"),
    *("response_latency_s", "first_response_latency_s", "early_interrupt_rate", "landed_rate"),
)


class PopulatedChallenge:
    """A challenge with `team_count` teams, and with their submissions, jobs and results.

    `submission_id` identifies a scored submission of team Red in the round `main`. Its result files
    exist on disk.
    """

    def __init__(self, directory: Path, team_count: int) -> None:
        self.directory, self._random = directory, np.random.default_rng(0)
        self.harness = ServerHarness(Store(ServerSettings(directory / "data", min_free_bytes=0)))
        self.harness.now, self.store = datetime.now(UTC) - timedelta(hours=1), self.harness.store
        event.listen(self.store.engine, "checkout", _disable_durability)
        with self.store.begin_write() as tx:
            names = [f"Team {team_index}" for team_index in range(team_count - SHORTLIST_SIZE)]
            tx.db.execute(
                insert(Team), [{"name": name, "folded_name": name.lower()} for name in names]
            )
            members = select(
                Team.name, literal(UserRole.TEAM.value), Team.id, literal(tx.now, UtcDateTime)
            )
            for _ in range(2):
                tx.db.execute(
                    insert(User).from_select(["name", "role", "team_id", "joined_at"], members)
                )
        self._create_listening_round()
        self._create_duplex_round()

    def add_scores(self, team_ids: list[int]) -> None:
        """Insert one scored submission into the round `main` for each of `team_ids`."""
        with self.store.begin_write() as tx:
            tx.db.execute(
                insert(Submission), [self._create_scored_row(tx, team_id) for team_id in team_ids]
            )
            tx.get_row(Round, "main").board_version += 1

    def mark_item_played(self, item_id: str) -> None:
        """Mark the listening item `item_id` as if its audio had been played to the end."""
        with self.store.begin_write() as tx:
            tx.get_row(RatingItem, item_id).heard_at = tx.now

    def cancel_queued_work(self) -> None:
        with self.store.begin_write() as tx:
            update_unfinished = update(Submission).where(
                Submission.state.in_(UNFINISHED_SUBMISSION_STATES)
            )
            tx.db.execute(
                update_unfinished.filter_by(round_id="main").values(state=SubmissionState.CANCELLED)
            )
            tx.db.execute(
                update(Job).where(Job.state.in_(OPEN_JOB_STATES)).values(state=JobState.CANCELLED)
            )

    def _create_scored_row(self, tx: Transaction, team_id: int) -> dict[str, Any]:
        """Return a submission row of realistic size, with all metrics, scenarios and resamples."""
        score = round(self._random.uniform(20, 90), 6)
        return self._create_submission_row(tx, team_id, SubmissionState.DONE) | {
            "result_folder": "runs/main",
            "score": score,
            "scores": {
                "metrics": dict.fromkeys(METRICS, score),
                "intervals": dict.fromkeys(METRICS, (score - 2, score + 2)),
                "scenarios": {
                    name: score
                    for group in INTERRUPTION_CATEGORIES + REJECTION_CATEGORIES
                    for name in group
                },
                "statuses": {"ok": SAMPLE_COUNT},
                "fault_messages": {},
            },
            "resamples": self._random.normal(score, 1, 1 + RESAMPLE_COUNT).astype("<f4").tobytes(),
        }

    def _create_submission_row(
        self, tx: Transaction, team_id: int, state: SubmissionState
    ) -> dict[str, Any]:
        return {
            "round_id": "main",
            "team_id": team_id,
            "name": "agent",
            "source": IMAGE_REFERENCE,
            "reference": IMAGE_REFERENCE,
            "received_at": tx.now,
            "state": state,
            "recordings_folder": "runs/main",
        }

    def _create_duplex_round(self) -> None:
        write_manifest(self.directory / "set", SAMPLE_COUNT)
        dataset_spec = {
            "dataset": str(self.directory / "set"),
            "samples_per_shard": SAMPLE_COUNT // SHARD_COUNT,
        }
        self.spec = (
            ROUND_SPEC
            | dataset_spec
            | {"id": "main", "quota": {"per_day": 999, "attempts_per_day": 999}}
        )
        validation_result = {
            "suite": "humdial-duplex",
            "samples": SAMPLE_COUNT,
            "seconds": 15.0 * SAMPLE_COUNT,
        }
        validation_result |= {
            "metrics": METRICS,
            "notes": [],
            "outline": compute_dataset_fingerprint(RoundSpec(**self.spec)),
        }
        for spec in (self.spec, {"id": "final", "entries_from": "main"}):
            self.harness.apply_round(**spec)
            self.harness.finish_job(
                self.harness.claim_job(),
                JobOutcome("done", result=create_check_result(**validation_result)),
            )
        self.harness.register_worker(slots=64)
        with self.store.begin_read() as tx:
            self.team_ids = list(tx.db.scalars(select(Team.id)))
        for _ in range(SUBMISSIONS_PER_TEAM):
            self.add_scores(self.team_ids)
        self.submission_id = self.harness.call_api("Red", "GET", "/submissions")[0]["id"]
        with self.store.begin_write() as tx:
            queued = [
                self._create_submission_row(tx, team_id, SubmissionState.QUEUED)
                for team_id in self.team_ids[::2]
            ]
            tx.db.execute(insert(Submission), queued)
            _write_history(tx)
        self.queued_submission_id = self.harness.submit_reference("Red", "main")
        _write_result(self.store.data_directory / "runs/main")

    def _create_listening_round(self) -> None:
        fake_round = FakeListeningRound(self.harness, DIALOGUE_COUNT, ("en", "zh"))
        for team_index in range(SHORTLIST_SIZE):
            last_submission_id = fake_round.add_submission(
                f"Finalist {team_index}" if team_index else "Red", 4 + team_index / 10
            )
        _write_replies(self.store.data_directory / "runs/dev", fake_round.samples)
        with self.store.begin_write() as tx:
            round_, scores = (
                tx.get_row(Round, "dev"),
                tx.get_row(Submission, last_submission_id).scores,
            )
            round_.dataset = round_.dataset | {"folder": "runs/dev"}
            other_submissions = [
                self._create_scored_row(tx, team_id)
                | {"round_id": "dev", "score": None}
                | {
                    "scores": scores
                    | {"metrics": scores["metrics"] | {"provisional": provisional_score}}
                }
                for team_id in tx.db.scalars(select(Team.id))
                for provisional_score in self._random.uniform(1, 4, 3)
            ]
            tx.db.execute(insert(Submission), other_submissions)
            tx.db.execute(
                update(Submission).values(result_folder="runs/dev", recordings_folder="runs/dev")
            )
            round_.board_version += 1
        fake_round.plan_test(
            top=SHORTLIST_SIZE, dialogues=DIALOGUE_COUNT, ratings_per_clip=RATER_COUNT + 1
        )
        self.rater_token = fake_round.invite_rater("Late")
        with self.store.begin_read() as tx:
            clips = [clip.id for clip in list_required_clips(tx, "dev")]
        self.clip = clips[0]
        self.ratings = format_csv(
            [
                {"clip": clip, "rater": f"Rater {rater}"}
                | create_rating(int(self._random.integers(1, 6)))
                for clip in clips
                for rater in range(RATER_COUNT)
            ]
        )


@contextmanager
def populate_challenge(team_count: int) -> Iterator[PopulatedChallenge]:
    with TemporaryDirectory() as directory:
        challenge = PopulatedChallenge(Path(directory), team_count)
        yield challenge
        challenge.store.engine.dispose()


def _disable_durability(connection: Any, *_: object) -> None:
    """Turn off SQLite's disk synchronization on `connection`, to populate the database faster.

    The server uses its own connections, so it is not affected.
    """
    for pragma in ("synchronous = OFF", "cache_size = -1000000"):
        connection.execute(f"PRAGMA {pragma}")


def _write_history(tx: Transaction) -> None:
    """Insert the shard jobs and the audit log event of each submission."""
    in_main = Submission.round_id == "main"
    for state, ended_at, job_state in (
        (SubmissionState.DONE, tx.now, JobState.DONE),
        (SubmissionState.QUEUED, None, JobState.WAITING),
    ):
        for shard in range(SHARD_COUNT):
            common_values = {
                "kind": JobKind.SHARD,
                "state": job_state,
                "shard": shard,
                "shards": SHARD_COUNT,
            }
            common_values |= {
                "total": SAMPLE_COUNT // SHARD_COUNT,
                "estimate_s": 3600,
                "not_before": tx.now,
            }
            common_values |= {"started_at": ended_at, "finished_at": ended_at, "round_id": "main"}
            values = [
                literal(value, getattr(Job, name).type) for name, value in common_values.items()
            ]
            job_rows = select(
                Submission.id, Submission.team_id, Submission.recordings_folder, *values
            )
            names = ["submission_id", "team_id", "folder", *common_values]
            tx.db.execute(
                insert(Job).from_select(names, job_rows.where(in_main, Submission.state == state))
            )
    audit_event = {"at": tx.now, "actor": "system", "action": "submission.scored", "details": {}}
    submission_count = tx.db.scalar(select(func.count(Submission.id)))
    tx.db.execute(
        insert(AuditEvent),
        [audit_event | {"subject": f"submission {index}"} for index in range(submission_count)],
    )


def _write_result(directory: Path) -> None:
    """Write a result that repeats the first sample of a stored run `SAMPLE_COUNT` times."""
    stored_run_directory = ROOT / "tests/stored/run-1"
    row = json.loads((stored_run_directory / "samples.jsonl").read_text().splitlines()[0])
    rows = [row | {"recording": f"recordings/s{index}.flac"} for index in range(SAMPLE_COUNT)]
    for name in ("recordings", "logs"):
        (directory / name).mkdir(parents=True)
    audio = shutil.copy(stored_run_directory / row["recording"], directory / "recordings")
    for sample_row in rows:
        (directory / sample_row["recording"]).hardlink_to(audio)
    shutil.copy(stored_run_directory / "result.json", directory)
    # The server sends a report as a static file, and these rows make up most of a real report.
    for name in ("samples.jsonl", "report.html"):
        (directory / name).write_text("".join(json.dumps(sample_row) + "\n" for sample_row in rows))
    for shard in range(1, SHARD_COUNT + 1):
        line = "INFO received one frame of audio and ran one inference step.\n"
        (directory / f"logs/agent-{shard}.log").write_text(line * (LOG_BYTES // len(line)))


def _write_replies(directory: Path, sample_ids: list[str]) -> None:
    """Write a run of the Track I example that repeats one dialogue under each of `sample_ids`."""
    simulate_dialogue_run(
        SUITE.example,
        lambda *_: ("Oh.", create_speech_pcm(CLIP_DURATION_S, SAMPLE_RATE_HZ)),
        directory,
        suite=SUITE.name,
    )
    dialogue = next(sample for sample in read_samples(directory) if len(sample.turns) > 1)
    copies = [dialogue.model_copy(update={"id": sample_id}) for sample_id in sample_ids]
    for copy in copies:
        copy.get_stored_recording(directory).audio_path.hardlink_to(
            dialogue.get_stored_recording(directory).audio_path
        )
    write_run(directory, read_run(directory), copies)
