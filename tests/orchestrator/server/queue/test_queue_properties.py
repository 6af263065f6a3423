"""Property-based tests of fair scheduling and of the job queue's invariants."""

from collections import Counter
from contextlib import ExitStack, suppress
from itertools import count

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule, run_state_machine_as_test
from sqlalchemy import select

from orchestrator.server.model.enums import (
    OPEN_JOB_STATES,
    UNFINISHED_SUBMISSION_STATES,
    JobKind,
    JobState,
    SubmissionState,
)
from orchestrator.server.model.errors import ConflictError
from orchestrator.server.queue import leases
from orchestrator.server.queue.leases import JobOutcome
from orchestrator.server.queue.scheduler import OpenJob, sort_jobs_fairly
from orchestrator.server.services import rounds, submissions
from orchestrator.server.store.tables import Job, Round, Submission
from tests.support.server.harness import START_TIME, create_harness, create_job_result
from tests.support.server.processes import DATABASES

TEAM_IDS = st.sampled_from([None, 1, 2, 3])
LAST_SERVED_TIMES = st.dictionaries(TEAM_IDS, st.floats(1, 9))
INDICES = st.integers(0, 11)


def create_job_list_strategy(*kinds):
    """Return a strategy for lists of waiting and running jobs of the specified `kinds`."""

    def create_jobs(rows):
        return [
            OpenJob(
                index, kind, state, team_id, index, False, START_TIME, 1.0, 0, 1, None, "dev", True
            )
            for index, (kind, state, team_id) in enumerate(rows)
        ]

    row_strategy = st.tuples(st.sampled_from(kinds), st.sampled_from(OPEN_JOB_STATES), TEAM_IDS)
    return st.lists(row_strategy, max_size=20).map(create_jobs)


@given(create_job_list_strategy(JobKind.SHARD), LAST_SERVED_TIMES)
def test_the_next_slot_goes_to_the_oldest_job_of_the_team_with_the_fewest_running_jobs(
    jobs, last_served_times
):
    running_counts = Counter(job.team_id for job in jobs if job.state is JobState.RUNNING)
    waiting_jobs = [job for job in jobs if job.state is JobState.WAITING]
    for job in sort_jobs_fairly(jobs, last_served_times):
        priorities = [
            (running_counts[candidate.team_id], last_served_times.get(candidate.team_id, 0))
            for candidate in waiting_jobs
        ]
        assert (running_counts[job.team_id], last_served_times.get(job.team_id, 0)) == min(
            priorities
        )
        assert job == next(
            candidate for candidate in waiting_jobs if candidate.team_id == job.team_id
        )
        waiting_jobs.remove(job)
        running_counts[job.team_id] += 1
    assert waiting_jobs == []


@given(create_job_list_strategy(JobKind.SHARD, JobKind.SMOKE), LAST_SERVED_TIMES)
def test_smoke_tests_are_scheduled_first_regardless_of_input_order(jobs, last_served_times):
    ordered_jobs = sort_jobs_fairly(jobs, last_served_times)
    assert ordered_jobs == sorted(ordered_jobs, key=lambda job: job.kind is not JobKind.SMOKE)
    assert ordered_jobs == sort_jobs_fairly(jobs[::-1], last_served_times)


class QueueStateMachine(RuleBasedStateMachine):
    """A model that interleaves worker faults with organiser actions.

    Workers fail, let their leases expire and report duplicate outcomes. The organiser cancels,
    reruns and rescores submissions.
    """

    def __init__(self, directory, database):
        super().__init__()
        self.exit_stack = ExitStack()
        self.harness = self.exit_stack.enter_context(create_harness(directory, database))
        self.harness.open_round()
        self.submission_ids = [
            self.harness.create_scored_submission("Red", 50),
            self.harness.submit_reference("Blue"),
        ]
        self.claimed_jobs, self.final_statuses = [], {}

    @rule(kind=st.sampled_from([None, "done", "done", "error", "refused"]))
    def claim_and_finish_job(self, kind):
        if job := self.harness.claim_job():
            self.claimed_jobs.append(job)
            if kind:
                self.report_outcome(0, kind)

    @rule(index=INDICES, kind=st.sampled_from(["done", "error", "refused"]))
    def report_outcome(self, index, kind):
        if self.claimed_jobs:
            job = self.claimed_jobs[-1 - index % len(self.claimed_jobs)]
            self.harness.finish_job(job, JobOutcome(kind, "Test message.", create_job_result(job)))

    @rule(kind=st.sampled_from([JobKind.SMOKE, JobKind.SHARD, JobKind.SCORE]))
    def run_jobs_until(self, kind):
        self.harness.complete_jobs(excluded_kind=kind)

    @rule(seconds=st.sampled_from([10, 31, 15 * 86_400]))
    def advance_clock(self, seconds):
        self.harness.advance_clock(seconds=seconds)
        self.harness.enforce_time_limits()

    @rule(
        index=INDICES,
        action=st.sampled_from(
            [
                submissions.cancel_submission,
                submissions.rerun_submission,
                submissions.rescore_submission,
            ]
        ),
    )
    def apply_organiser_action(self, index, action):
        with suppress(ConflictError), self.harness.store.begin_write() as tx:
            action(tx, self.submission_ids[index % len(self.submission_ids)])

    @rule()
    def change_scoring_settings(self):
        with self.harness.store.begin_write() as tx:
            rounds.clear_scores_and_rescore(tx, tx.get_row(Round, "dev"))

    @invariant()
    def check_job_and_quota_invariants(self):
        with self.harness.store.begin_read() as tx:
            jobs, submission_rows = (
                tx.db.scalars(select(table)).all() for table in (Job, Submission)
            )
        for job in jobs:
            assert (job.lease is not None) == (job.state is JobState.RUNNING)
            if job.id in self.final_statuses or job.state not in OPEN_JOB_STATES:
                final_status = job.state, job.finished_at, job.error
                assert self.final_statuses.setdefault(job.id, final_status) == final_status
        for submission in submission_rows:
            open_job_kinds = {
                job.kind
                for job in jobs
                if job.submission_id == submission.id and job.state in OPEN_JOB_STATES
            }
            assert len(open_job_kinds) == (submission.state in UNFINISHED_SUBMISSION_STATES)
            if submission.state not in UNFINISHED_SUBMISSION_STATES:
                # Teams never cancel in this model, so only a scored submission may use quota.
                is_done = submission.state is SubmissionState.DONE
                was_scored_before = submission.state is SubmissionState.FAILED and bool(
                    submission.result_folder
                )
                assert submission.uses_quota == (is_done or was_scored_before)
                assert is_done == (submission.scores is not None)
            if submission.state is SubmissionState.FAILED and not submission.result_folder:
                assert not submission.is_attempt

    def teardown(self):
        with self.exit_stack:
            self.advance_clock(600)
            self.advance_clock(600)
            self.harness.complete_jobs()
            assert all(
                self.harness.get_submission(submission_id)["finished"]
                for submission_id in self.submission_ids
            )


@pytest.mark.parametrize("database", DATABASES)
def test_the_queue_finishes_every_submission_once_and_charges_quota_only_for_scores(
    tmp_path, database, monkeypatch
):
    monkeypatch.setattr(leases, "MAX_FAILURES", 2)
    directories = (tmp_path / str(index) for index in count())
    run_state_machine_as_test(
        lambda: QueueStateMachine(next(directories), database),
        settings=settings(max_examples=8, stateful_step_count=30),
    )
