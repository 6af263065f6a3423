"""A HumDial Track I round with real recordings, real dataset validation and real score jobs."""

import os
from unittest import mock

import numpy as np

from duplex_sim.audio import SAMPLE_RATE_HZ
from orchestrator.server.model.enums import JobKind
from orchestrator.server.queue import leases
from orchestrator.server.queue.leases import JobOutcome
from orchestrator.worker.task_factory import create_task
from scoring.suites.humdial_emotion import SUITE
from tests.support.dialogues import simulate_dialogue_run
from tests.support.emotion_suite import REPLY_TEXTS
from tests.support.server.fake_round import FakeListeningRound
from tests.support.server.harness import WORKER_SETTINGS, create_job_result
from tests.support.simulation import create_speech_pcm

REPLY_DURATION_S = 0.5
CLIP_PADDING_S = 0.2
"""The total duration of the silence that pads every clip."""


class RecordedListeningRound(FakeListeningRound):
    """A listening round whose submissions have recordings from a simulated agent."""

    def __init__(self, harness, judge, directory, suite=SUITE, **spec):
        self.harness, self.raters, self.directory, self.run_directories = harness, {}, directory, {}
        self.suite = suite
        dataset_spec = {"dataset": f"example:{suite.name}", "suite": suite.name}
        self.apply_spec(judge={"url": judge.url, "model": "marker"}, **dataset_spec, **spec)
        self.run_jobs()

    def add_submission(self, team, volume):
        """Submit a run whose agent appends `team` to each reply, and return the submission id.

        `volume` is the gain factor of the reply audio.
        """
        audio = (
            (np.frombuffer(create_speech_pcm(REPLY_DURATION_S, SAMPLE_RATE_HZ), "<i2") * volume)
            .astype("<i2")
            .tobytes()
        )

        def create_reply(dialogue, turn, turn_number):
            return f"{REPLY_TEXTS[dialogue.language]} {team}", audio

        submission_id = self.harness.submit_reference(team, name=f"{team}'s best")
        self.run_directories[submission_id] = self.directory / str(submission_id)
        simulate_dialogue_run(
            self.suite.example,
            create_reply,
            self.run_directories[submission_id],
            suite=self.suite.name,
        )
        self.run_jobs()
        return submission_id

    def run_jobs(self):
        """Run all waiting jobs. Check and score jobs really run, and the others are faked."""
        store = self.harness.store
        while True:
            with store.begin_write() as tx:
                if (job := leases.claim_job(tx, WORKER_SETTINGS, list(JobKind))) is None:
                    return
                task = create_task(tx, job)
            if job.kind in (JobKind.CHECK, JobKind.SCORE):
                with mock.patch.dict(os.environ):
                    payload = task.run(lambda done: None)
            else:
                payload = create_job_result(job)
            if job.kind is JobKind.SMOKE:
                run_directory = self.run_directories[job.submission_id]
                for path in (
                    run_directory / "run.json",
                    run_directory / "dataset.jsonl",
                    *run_directory.glob("recordings/*"),
                ):
                    store.files.write(f"{job.folder}/{path.relative_to(run_directory)}", path)
            self.harness.finish_job(job, JobOutcome("done", result=payload))
