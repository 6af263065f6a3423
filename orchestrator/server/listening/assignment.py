"""Blind assignment of clips to raters, and recording of their ratings.

A rater is assigned one dialogue at a time, and gets every submission's reply to it that still needs
a rating, in random order. Each rater therefore hears all submissions equally often, regardless of
when they start or stop, and the bias of a strict or lenient rater affects all submissions equally.
Nothing in this module tells a rater which submission a clip belongs to.
"""

import math
import secrets
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import NamedTuple

from sqlalchemy import ColumnElement, and_, case, delete, func, select

from duplex_sim.errors import InputError
from orchestrator.server.listening.score_source import get_rated_dimensions, is_not_disqualified
from orchestrator.server.model.errors import ConflictError, NotFoundError
from orchestrator.server.store import Transaction
from orchestrator.server.store.listening_tables import ListeningTest, Rater, RatingItem, ReplyClip
from orchestrator.server.store.tables import Round, Submission

ASSIGNMENT_TIMEOUT = timedelta(minutes=30)
"""After a rater is inactive for this long, their unrated items can be reassigned."""
CLIPS_PER_ATTENTION_CHECK = 10
"""A rater gets one attention check for this many clips."""
MAX_CLOCK_SKEW = timedelta(seconds=0.2)
"""The tolerated clock skew, since different replicas can serve the audio and record the rating."""


class ClipCoverage(NamedTuple):
    """The number of ratings that one clip has, and the number that raters are working on."""

    clip_id: str
    submission_id: int
    language: str
    sample: str
    """The id of the dialogue."""
    rating_count: int
    """The number of ratings, not counting attention checks and excluded raters."""
    reserved_count: int
    """The number of unrated items for this clip that are assigned to active raters."""


@dataclass(frozen=True)
class RaterProgress:
    """A rater's current item and progress."""

    item: RatingItem | None
    """The item to rate now, or None if there is nothing to rate."""
    rated_count: int
    max_remaining_count: int
    """An upper bound on the remaining items, since other raters may take some of them."""


def list_clip_coverage(
    tx: Transaction, round_id: str, *conditions: ColumnElement[bool]
) -> list[ClipCoverage]:
    """Return the coverage of each clip that the round's test needs and that meets `conditions`."""
    is_counted = and_(~RatingItem.is_check, Rater.excluded.is_(None))
    is_reserved = and_(
        is_counted, RatingItem.rated_at.is_(None), Rater.seen_at > tx.now - ASSIGNMENT_TIMEOUT
    )
    query = (
        select(
            ReplyClip.id,
            ReplyClip.submission_id,
            ReplyClip.language,
            ReplyClip.sample,
            func.count(case((and_(is_counted, RatingItem.rated_at.is_not(None)), 1))),
            func.count(case((is_reserved, 1))),
        )
        .join(Submission)
        .outerjoin(RatingItem)
        .outerjoin(Rater, Rater.id == RatingItem.rater_id)
        .where(
            ReplyClip.round_id == round_id, ReplyClip.is_live, is_not_disqualified(), *conditions
        )
        .group_by(ReplyClip.id)
    )
    return [ClipCoverage(*row) for row in tx.db.execute(query)]


def assign_next_item(tx: Transaction) -> RaterProgress:
    """Return the caller's current item and progress, and assign more items if they have none.

    Repeated calls return the same item until it is rated.
    """
    pending_item, rated_count, max_remaining_count = None, 0, 0
    for rater, listening_test in _list_enrolments(tx):
        assigned_items = tx.db.execute(
            select(RatingItem.clip_id, RatingItem.is_check, RatingItem.rated_at).filter_by(
                rater_id=rater.id
            )
        ).all()
        assigned_clip_ids = {item.clip_id for item in assigned_items if not item.is_check}
        underrated_clips = [
            clip
            for clip in list_clip_coverage(
                tx, listening_test.round_id, ReplyClip.language == rater.language
            )
            if clip.clip_id not in assigned_clip_ids
            and clip.rating_count + clip.reserved_count < listening_test.ratings_per_clip
        ]
        answered_count = sum(item.rated_at is not None for item in assigned_items)
        check_count = len(assigned_items) - len(assigned_clip_ids)
        remaining_check_count = (
            max(
                0,
                _compute_check_count(len(assigned_clip_ids) + len(underrated_clips)) - check_count,
            )
            if underrated_clips
            else 0
        )
        rated_count += answered_count
        max_remaining_count += (
            len(assigned_items) - answered_count + len(underrated_clips) + remaining_check_count
        )
        if pending_item is None:
            if underrated_clips and answered_count == len(assigned_items):
                _assign_dialogue(
                    tx, listening_test, rater, underrated_clips, len(assigned_clip_ids), check_count
                )
            rater.seen_at, pending_item = tx.now, _get_first_unrated_item(tx, rater)
    return RaterProgress(pending_item, rated_count, max_remaining_count)


def get_current_item(tx: Transaction, item_id: str) -> RatingItem:
    """Return the item `item_id` if it is the caller's current item, or raise NotFoundError.

    A rater can access neither upcoming items nor items that they have already rated.
    """
    for rater, _ in _list_enrolments(tx):
        if (item := _get_first_unrated_item(tx, rater)) and item.id == item_id:
            return item
    raise NotFoundError("That clip is no longer assigned to you. Continue with the next clip.")


def record_playback_start(tx: Transaction, item_id: str, duration_s: float) -> None:
    """Record the earliest time at which the item's audio, which lasts `duration_s`, can end."""
    item = get_current_item(tx, item_id)
    item.heard_at = item.heard_at or tx.now + timedelta(seconds=duration_s)
    item.rater.seen_at = tx.now


def record_rating(tx: Transaction, item_id: str, scores: Mapping[str, int]) -> None:
    """Record the caller's rating of their current item, as one score for each dimension.

    The call is idempotent, so a client can repeat it if the response was lost.
    """
    stored_item = tx.db.get(RatingItem, item_id)
    if (
        stored_item
        and stored_item.rater.user_id == tx.caller.user_id
        and stored_item.marks == scores
    ):
        return
    item = get_current_item(tx, item_id)
    dimensions = get_rated_dimensions(tx.get_row(Round, item.rater.round_id))
    if set(scores) != set(dimensions):
        raise InputError(f"marks must have exactly one score for each of: {', '.join(dimensions)}.")
    if item.heard_at is None or tx.now + MAX_CLOCK_SKEW < item.heard_at:
        raise ConflictError("Play the reply to its end before you rate it.")
    item.marks, item.rated_at, item.rater.seen_at = dict(scores), tx.now, tx.now


def generate_item_id() -> str:
    return secrets.token_hex(16)


def _list_enrolments(tx: Transaction) -> Sequence[tuple[Rater, ListeningTest]]:
    """Return the caller's enrolments in open tests, except those from which they are excluded."""
    query = (
        select(Rater, ListeningTest)
        .join(ListeningTest, ListeningTest.round_id == Rater.round_id)
        .where(
            Rater.user_id == tx.caller.user_id,
            Rater.excluded.is_(None),
            ListeningTest.closed_at.is_(None),
        )
    )
    return [
        (rater, listening_test) for rater, listening_test in tx.db.execute(query.order_by(Rater.id))
    ]


def _get_first_unrated_item(tx: Transaction, rater: Rater) -> RatingItem | None:
    unrated_items = select(RatingItem).filter_by(rater_id=rater.id, rated_at=None)
    return tx.db.scalar(unrated_items.order_by(RatingItem.id).limit(1))


def _compute_check_count(clip_count: int) -> int:
    """Return the number of attention checks for `clip_count` clips.

    The result is rounded up, so that a rater who stops early also gets a check.
    """
    return math.ceil(clip_count / CLIPS_PER_ATTENTION_CHECK)


def _assign_dialogue(
    tx: Transaction,
    listening_test: ListeningTest,
    rater: Rater,
    underrated_clips: Sequence[ClipCoverage],
    clip_count: int,
    check_count: int,
) -> None:
    """Assign `rater` the dialogue with the fewest ratings, and any attention checks that are due.

    `clip_count` and `check_count` are the numbers of clips and attention checks that are already
    assigned to the rater. A tie is broken by the test's order of dialogues, so that the completed
    dialogues stay in the test if an organiser later reduces their number.
    """
    clips_by_dialogue = defaultdict(list)
    for clip in underrated_clips:
        clips_by_dialogue[clip.sample].append(clip)
    selected_clips = min(
        clips_by_dialogue.values(),
        key=lambda dialogue_clips: (
            min(clip.rating_count + clip.reserved_count for clip in dialogue_clips),
            listening_test.compute_sort_key(dialogue_clips[0].sample),
        ),
    )
    clip_ids = [clip.clip_id for clip in selected_clips]
    inactive_rater_ids = select(Rater.id).where(
        Rater.excluded.is_not(None) | (Rater.seen_at <= tx.now - ASSIGNMENT_TIMEOUT)
    )
    tx.db.execute(
        delete(RatingItem).where(
            RatingItem.rated_at.is_(None),
            RatingItem.clip_id.in_(clip_ids),
            RatingItem.rater_id.in_(inactive_rater_ids),
        )
    )
    due_check_count = max(0, _compute_check_count(clip_count + len(selected_clips)) - check_count)
    for is_check, item_clip_ids in ((False, clip_ids), (True, clip_ids[:due_check_count])):
        tx.db.add_all(
            RatingItem(id=generate_item_id(), rater_id=rater.id, clip_id=clip_id, is_check=is_check)
            for clip_id in item_clip_ids
        )
    tx.db.flush()
