"""Synchronization of a listening test's clips with the results of its submissions.

This module also supplies the ratings that score jobs use.
"""

import secrets
from collections.abc import Iterator, Sequence
from datetime import datetime
from itertools import islice
from typing import Any, NamedTuple

from sqlalchemy import ColumnElement, and_, delete, select, update
from sqlalchemy.orm import undefer

from orchestrator.server.listening.rateable_replies import RateableReply
from orchestrator.server.listening.score_source import get_score_source
from orchestrator.server.model.enums import JobKind
from orchestrator.server.store import Transaction
from orchestrator.server.store.listening_tables import (
    ListeningState,
    ListeningTest,
    Rater,
    RatingItem,
    ReplyClip,
)
from orchestrator.server.store.tables import Job, Round, Submission
from scoring.ratings import Rating


class RatedItemRow(NamedTuple):
    """The columns of a rated item. A test has too many items to load them as ORM objects."""

    clip_id: str
    rater_id: int
    is_check: bool
    marks: dict[str, float]
    heard_at: datetime | None
    rated_at: datetime


def list_rated_items(
    tx: Transaction, round_id: str, *conditions: ColumnElement[bool]
) -> list[RatedItemRow]:
    """Return the round's rated items that meet `conditions`, whether or not their ratings count."""
    query = (
        select(*(getattr(RatingItem, name) for name in RatedItemRow._fields))
        .join(RatingItem.clip)
        .where(ReplyClip.round_id == round_id, RatingItem.rated_at.is_not(None), *conditions)
        .order_by(
            ReplyClip.submission_id, ReplyClip.sample, RatingItem.rater_id, RatingItem.rated_at
        )
    )
    return list(map(RatedItemRow._make, tx.db.connection().execute(query).all()))


def get_clips_by_id(
    tx: Transaction, round_id: str, *conditions: ColumnElement[bool]
) -> dict[str, ReplyClip]:
    """Return the round's clips that meet `conditions`, by clip id."""
    clips = tx.db.scalars(select(ReplyClip).where(ReplyClip.round_id == round_id, *conditions))
    return {clip.id: clip for clip in clips}


def get_raters_by_id(tx: Transaction, round_id: str) -> dict[int, Rater]:
    """Return the round's raters, including excluded ones, by rater id."""
    raters = tx.db.scalars(select(Rater).filter_by(round_id=round_id).order_by(Rater.id))
    return {rater.id: rater for rater in raters}


def get_job_ratings(tx: Transaction, job: Job) -> list[Rating] | None:
    """Return the ratings that `job` scores with, or None if it scores without ratings.

    A job gets ratings only if the listening test is closed and the job rescores the existing run of
    a shortlisted submission.
    """
    db, submission = tx.db, job.submission
    if job.kind is not JobKind.SCORE or submission is None or has_new_run(submission):
        return None
    listening_test = db.get(ListeningTest, job.round_id)
    listening_state = db.get(ListeningState, submission.id)
    if not (
        listening_test
        and listening_test.closed_at
        and listening_state
        and listening_state.shortlisted
    ):
        return None
    is_live_submission_clip = and_(ReplyClip.submission_id == submission.id, ReplyClip.is_live)
    clips, raters = (
        get_clips_by_id(tx, job.round_id, is_live_submission_clip),
        get_raters_by_id(tx, job.round_id),
    )
    # Raters are identified by id and not by name, since a team may download its run's files.
    return [
        Rating(
            sample=clips[item.clip_id].sample,
            rater=f"rater {item.rater_id}",
            marks=item.marks,
            turn=clips[item.clip_id].turn,
        )
        for item in list_rated_items(
            tx, job.round_id, is_live_submission_clip, ~RatingItem.is_check
        )
        if not raters[item.rater_id].excluded
    ]


def has_new_run(submission: Submission) -> bool:
    """Return whether `submission` has recordings that its current result was not computed from."""
    return submission.recordings_folder != submission.result_folder


def store_listening_data(
    tx: Transaction, submission: Submission, listening_data: dict[str, Any], is_new_run: bool
) -> list[int]:
    """Store the listening data of a new result of `submission`, and update the test's clips.

    `listening_data` comes from `build_listening_data`. `is_new_run` is whether the result was
    computed from new recordings. If the result reopens a closed test, return the ids of the
    submissions that must be rescored. Otherwise return an empty list.
    """
    listening_test = tx.db.get(ListeningTest, submission.round_id)
    listening_state = tx.db.get(ListeningState, submission.id) or ListeningState(
        submission_id=submission.id, round_id=submission.round_id, run=0
    )
    has_new_replies = is_new_run or listening_state.replies != listening_data["replies"]
    # The first float32 of the bootstrap resamples is the point estimate of the score.
    has_score_changed = (
        listening_state.shortlisted is not None
        and listening_state.resamples[:4] != listening_data["resamples"][:4]
    )
    listening_state.run += is_new_run
    listening_state.replies = listening_data["replies"]
    listening_state.resamples = listening_data["resamples"]
    listening_state.edition = (
        listening_test.edition if listening_test and listening_data["has_ratings"] else None
    )
    tx.add_row(listening_state)
    stale_submission_ids = []
    if (
        listening_test
        and listening_state.shortlisted
        and has_new_replies
        and (sync_clips(tx, listening_test) or is_new_run)
    ):
        tx.record_audit_event(
            "listening.new_replies", f"submission {submission.id}", round=submission.round_id
        )
        stale_submission_ids = (
            reopen_listening_test(tx, listening_test) if listening_test.closed_at else []
        )
    if has_score_changed:
        update_unshortlisted = update(ListeningState).filter_by(
            round_id=submission.round_id, shortlisted=False
        )
        tx.db.execute(update_unshortlisted.values(shortlisted=None))
    return stale_submission_ids


def reopen_listening_test(tx: Transaction, listening_test: ListeningTest) -> list[int]:
    """Reopen `listening_test`, and withdraw the scores that depend on its ratings.

    Return the ids of the submissions to rescore: those that were rescored when the test was closed.
    """
    listening_test.closed_at = None
    tx.record_audit_event("listening.reopen", f"round {listening_test.round_id}")
    round_, stale_submission_ids = tx.get_row(Round, listening_test.round_id), []
    cleared_metrics = dict.fromkeys(get_score_source(tx, round_).from_ratings)
    considered_states = select(ListeningState).where(
        ListeningState.round_id == round_.id, ListeningState.shortlisted.is_not(None)
    )
    for listening_state in tx.db.scalars(
        considered_states.order_by(ListeningState.submission_id)
    ).all():
        submission = listening_state.submission
        if listening_state.edition is not None and submission.scores:
            cleared_scores = {
                key: submission.scores[key] | cleared_metrics for key in ("metrics", "intervals")
            }
            submission.scores = submission.scores | cleared_scores
            submission.score = cleared_scores["metrics"][round_.spec.ranking.metric]
        if not has_new_run(submission):
            stale_submission_ids.append(submission.id)
    return stale_submission_ids


def list_shortlisted_states(
    tx: Transaction, listening_test: ListeningTest
) -> Sequence[ListeningState]:
    """Return the listening state of each shortlisted submission, with deferred columns loaded."""
    query = select(ListeningState).where(
        ListeningState.round_id == listening_test.round_id, ListeningState.shortlisted.is_(True)
    )
    return tx.db.scalars(query.order_by(ListeningState.submission_id).options(undefer("*"))).all()


def sync_clips(tx: Transaction, listening_test: ListeningTest) -> bool:
    """Mark exactly the clips that `listening_test` now needs as live, and create missing ones.

    Unrated items of all other clips are deleted. Return whether the set of live clips changed.
    """
    replies_by_run = {
        (listening_state.submission_id, listening_state.run): [
            RateableReply.model_validate(reply) for reply in listening_state.replies
        ]
        for listening_state in list_shortlisted_states(tx, listening_test)
    }
    selected_dialogue_ids = set(_select_dialogues(listening_test, list(replies_by_run.values())))
    clips = {
        (clip.submission_id, clip.run, clip.sample, clip.turn): clip
        for clip in get_clips_by_id(tx, listening_test.round_id).values()
    }
    previous_live_ids, live_ids = {clip.id for clip in clips.values() if clip.is_live}, set()
    for (submission_id, run), run_replies in replies_by_run.items():
        for reply in run_replies:
            if reply.span_s and reply.sample in selected_dialogue_ids:
                clip = clips.get((submission_id, run, reply.sample, reply.turn)) or ReplyClip(
                    # The prefix prevents a spreadsheet from parsing the id as a number.
                    id=f"clip-{secrets.token_hex(8)}",
                    round_id=listening_test.round_id,
                    submission_id=submission_id,
                    run=run,
                    **reply.model_dump(include={"sample", "turn", "language"}),
                )
                clip.start_s, clip.end_s = reply.span_s
                clip.judge_marks, clip.is_live = reply.judge_marks, True
                tx.db.add(clip)
                live_ids.add(clip.id)
    for clip in clips.values():
        clip.is_live = clip.id in live_ids
    tx.db.flush()
    obsolete_clip_ids = select(ReplyClip.id).where(
        ReplyClip.round_id == listening_test.round_id, ~ReplyClip.is_live
    )
    tx.db.execute(
        delete(RatingItem).where(
            RatingItem.rated_at.is_(None), RatingItem.clip_id.in_(obsolete_clip_ids)
        )
    )
    return live_ids != previous_live_ids


def _select_dialogues(
    listening_test: ListeningTest, runs: Sequence[Sequence[RateableReply]]
) -> Iterator[str]:
    """Yield the ids of the dialogues on which all submissions are rated.

    The content of a submission's replies cannot change the random order of the dialogues.
    """
    for language in {reply.language for run in runs for reply in run}:
        language_runs = [[reply for reply in run if reply.language == language] for run in runs]
        ordered_samples = sorted(
            {reply.sample for run in language_runs for reply in run},
            key=listening_test.compute_sort_key,
        )
        yield from ordered_samples[: listening_test.dialogues]
        # A submission that is silent in all of those dialogues would have no rating for its other
        # replies, so each submission's first rateable dialogue is included too.
        for run in language_runs:
            rateable_samples = {reply.sample for reply in run if reply.span_s}
            yield from islice(
                (sample for sample in ordered_samples if sample in rateable_samples), 1
            )
