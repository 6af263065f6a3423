"""A HumDial Track I round without files, whose score jobs are computed by a simple formula."""

import json
from dataclasses import replace
from statistics import fmean

from orchestrator.server.listening import assignment
from orchestrator.server.listening.clip_sync import get_job_ratings
from orchestrator.server.model.enums import CredentialKind, JobKind
from orchestrator.server.queue import leases
from orchestrator.server.queue.leases import JobOutcome
from orchestrator.server.services import accounts
from scoring.suites.humdial_emotion.formula import LISTENER_DIMENSIONS
from tests.support.server.harness import (
    WORKER_SETTINGS,
    create_check_result,
    create_job_result,
    create_score_result,
)

SUITE_NAME = "humdial-emotion"
JUDGE_SETTINGS = {"url": "http://judge.invalid/v1", "model": "marker"}
LISTENING_ROUND_SPEC = {
    "dataset": f"example:{SUITE_NAME}",
    "suite": SUITE_NAME,
    "judge": JUDGE_SETTINGS,
}
DATASET_CHECK_PAYLOAD = {"suite": SUITE_NAME, "mode": "turns", "samples": 1, "seconds": 1.0}
"""The result of the round's dataset validation job."""
METRICS = ["final", "provisional", *LISTENER_DIMENSIONS]
LISTENING_TEST_PATH = "/rounds/dev/listening"
FALLBACK_JUDGE_GRADE = 1
"""The grade that the fallback judge gives on every rated dimension."""
CLIP_DURATION_S = 2


def create_rating(score):
    """Return a rating that has `score` on every rated dimension."""
    return dict.fromkeys(LISTENER_DIMENSIONS, score)


class FakeListeningRound:
    """A round with a listening test, and the organiser's and raters' actions on it.

    A submission's `final` metric is the mean of two values: its provisional score, and the mean of
    all ratings that its score job receives.
    """

    def __init__(self, harness, dialogues=4, languages=("en",), **spec):
        self.harness = harness
        self.provisional_scores = {}
        self.silent_samples = {}
        self.raters = {}
        """Maps each rater's name to the rater id and the authenticated caller."""
        self.samples = [
            f"{language}/{index}" for language in languages for index in range(dialogues)
        ]
        self.apply_spec(**spec)
        harness.finish_job(
            harness.claim_job(),
            JobOutcome(
                "done", result=create_check_result(**DATASET_CHECK_PAYLOAD, metrics=METRICS)
            ),
        )

    def apply_spec(self, **spec):
        """Create or update the round, with `spec` overriding the default spec."""
        self.harness.apply_round(**LISTENING_ROUND_SPEC | spec)

    def add_submission(self, team, provisional_score, silent_samples=()):
        """Submit for `team`, run all jobs, and return the submission id.

        The submission gets `provisional_score`, and has no audible reply in `silent_samples`.
        """
        self.harness.advance_clock(seconds=1)
        submission_id = self.harness.submit_reference(team, name=team)
        self.provisional_scores[submission_id] = provisional_score
        self.silent_samples[submission_id] = silent_samples
        self.run_jobs()
        return submission_id

    def run_jobs(self, max_jobs=1000):
        """Claim and complete waiting jobs, up to `max_jobs` of them."""
        with self.harness.store.begin_write() as tx:
            while max_jobs and (job := leases.claim_job(tx, WORKER_SETTINGS, list(JobKind))):
                payload = (
                    self._compute_score_payload(tx, job)
                    if job.kind is JobKind.SCORE
                    else create_job_result(job)
                )
                leases.finish_job(tx, job.lease, JobOutcome("done", result=payload))
                max_jobs -= 1

    def _compute_score_payload(self, tx, job):
        submission_id = job.submission_id
        options = job.round.spec.options
        ratings = get_job_ratings(tx, job)
        provisional_score = self.provisional_scores[submission_id]
        turn = 3 if options.get("judged_turn") else 2
        mean_rating = FALLBACK_JUDGE_GRADE if options.get("stand_in") else None
        if ratings is not None:
            mean_rating = fmean(
                [score for rating in ratings for score in rating.marks.values()] or [1]
            )
        final_score = mean_rating and (provisional_score + mean_rating) / 2
        payload = create_score_result(final_score, spread=0.01)
        payload.scores["metrics"] = {
            "final": final_score,
            "provisional": provisional_score,
        } | create_rating(mean_rating)
        replies = [
            {
                "sample": sample,
                "language": sample[:2],
                "turn": turn,
                "span_s": None
                if sample in self.silent_samples[submission_id]
                else [0, CLIP_DURATION_S],
                "judge_marks": {"score": provisional_score},
            }
            for sample in self.samples
        ]
        resamples = create_score_result(provisional_score, spread=0.01).resamples
        listening_data = {
            "replies": replies,
            "resamples": resamples,
            "has_ratings": ratings is not None,
        }
        return replace(payload, listening_data=listening_data)

    def call_api(self, method, path="", json=None, status=None, **options):
        """Send a request as the organiser. `path` is relative to `LISTENING_TEST_PATH`."""
        return self.harness.call_api(
            "organiser", method, LISTENING_TEST_PATH + path, json, status, **options
        )

    def plan_test(self, status=None, **plan):
        return self.call_api("PUT", "", {"ratings_per_clip": 1} | plan, status)

    def run_action(self, action, status=None):
        return self.call_api("POST", f"/actions/{action}", None, status)

    def exclude_rater(self, name, status=None):
        self.call_api("PUT", f"/raters/{self.raters[name][0]}/exclusion", {"reason": "Why"}, status)

    def invite_rater(self, name, language="en"):
        """Enrol the rater `name`, accept the invitation, and return the rater's token."""
        enrolment = self.call_api("POST", "/raters", {"name": name, "language": language})
        with self.harness.store.begin_write() as tx:
            token = accounts.accept_invitation(tx, enrolment["invitation"]["secret"]).token
            caller = accounts.authenticate_caller(tx, token, CredentialKind.TOKEN)
        self.raters[name] = enrolment["rater_id"], caller
        return token

    def rate_clips(self, name, get_score=lambda item: 3, max_items=1000):
        """Rate up to `max_items` items as the rater `name`, with scores from `get_score(item)`.

        Return (submission id, sample) for each rated clip, and None for each attention check.
        """
        if name not in self.raters:
            self.invite_rater(name)
        rated_clips = []
        with self.harness.store.begin_write(self.raters[name][1]) as tx:
            while (item := assignment.assign_next_item(tx).item) and len(rated_clips) < max_items:
                assignment.record_playback_start(tx, item.id, 0)
                assignment.record_rating(tx, item.id, create_rating(get_score(item)))
                rated_clips.append(
                    None if item.is_check else (item.clip.submission_id, item.clip.sample)
                )
        return rated_clips

    def complete_test(self, scores_by_submission):
        """Submit a new rater's score for each submission, close the test, and run all jobs."""
        self.rate_clips(
            f"rater {len(self.raters)}", lambda item: scores_by_submission[item.clip.submission_id]
        )
        self.run_action("close")
        self.run_jobs()

    def get_leaderboard_rows(self, viewer=None):
        """Return (rank, team, score, kind) for each leaderboard row that `viewer` sees."""
        return self.harness.get_standings(viewer, ("rank", "team", "score", "kind"))


def create_audit_request(model, diagnosis="It reads only the words."):
    """Return the request body that attaches an audit of the judge `model` to a round."""
    rate = {"value": 50, "interval": [45, 55]}
    headline = {"family": "single-turn", "cue": "none", "pairs": 9, "coverage": 100}
    headline |= {"finding": "perception", "diagnosis": diagnosis}
    headline |= dict.fromkeys(["pointwise", "pairwise", "potemkin_rate"], rate)
    summary = {"judge_model": model, "date": "2030-01-01", "dataset_hash": ""}
    return {"text": json.dumps({"summary": summary | {"headlines": [headline]}})}
