"""The status of a listening test: its progress, its raters and their agreement."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Literal

from pydantic import BaseModel
from sqlalchemy import select

from orchestrator.server.listening import score_source
from orchestrator.server.listening.assignment import list_clip_coverage
from orchestrator.server.listening.clip_sync import (
    get_clips_by_id,
    get_raters_by_id,
    list_rated_items,
)
from orchestrator.server.services import leaderboard, listening_admin
from orchestrator.server.services.accounts import build_user_view
from orchestrator.server.store import Transaction
from orchestrator.server.store.listening_tables import (
    ListeningState,
    ListeningTest,
    Rater,
    ReplyClip,
)
from scoring.audit.results import AuditSummary
from scoring.ratings.agreement import (
    RaterScore,
    RaterStatistics,
    compute_krippendorff_alpha,
    compute_rank_correlation,
    compute_rater_statistics,
)

MAX_PASSING_CHECK_SCORE = 2
"""The highest rating of an attention check's noise with which a rater passes the check."""
ATTENTION_CHECK_DIMENSION = "audio_quality_naturalness"
"""The dimension on which attention checks are graded.

Tone of voice is not used, because a careful rater may rate noise as neutral on that scale.
"""


class RatingProgress(BaseModel):
    """The rating progress of the clips of one language or one submission."""

    clips: int
    ratings: int
    """The number of ratings that count, capped for each clip at the number that it needs."""
    needed: int
    """The total number of ratings that the clips need."""


class ShortlistCandidate(BaseModel):
    """A submission on the leaderboard, and its state in the listening test."""

    submission_id: int
    team: str
    baseline: bool
    rank: int | None
    metrics: dict[str, float | None]
    """The provisional metric, and the metrics that need ratings."""
    shortlisted: bool
    progress: RatingProgress


class RaterView(BaseModel):
    """A rater's state and quality statistics."""

    id: int
    user_id: int | None
    name: str
    language: str
    state: Literal["invited", "active", "revoked", "imported"]
    excluded: str | None
    """The reason why the rater is excluded, or null if their ratings count."""
    ratings: int
    checks: int
    """The number of attention checks that the rater has rated."""
    failed_checks: int
    offset: float | None
    """The mean difference from the other raters of the same clips."""
    correlation: float | None
    """The correlation with the other raters of the same clips."""
    oddities: list[str]
    """Descriptions of anomalies in the rater's ratings."""


class RaterAgreement(BaseModel):
    """The agreement among raters, and between raters and the judge, on one dimension."""

    language: str
    dimension: str
    clips: int
    """The number of clips that have at least two ratings."""
    alpha: float | None
    """Krippendorff's alpha for ordinal data."""
    judge_mark: Literal["same", "text"]
    """The judge's grade that is compared with the ratings.

    "same" is its grade for `dimension`. "text" is its grade for the reply's text, which is used if
    it does not grade that dimension.
    """
    judge_by_clip: float | None
    """Spearman's correlation of the judge's grade with the mean rating, over clips."""
    judge_by_entry: float | None
    """Spearman's correlation of the mean judge's grade with the mean rating, over submissions."""


class ListeningStatus(BaseModel):
    """The status of a round's listening test, as organisers see it."""

    round_id: str
    state: Literal["unplanned", "open", "scoring", "closed"]
    dialogues: int
    ratings_per_clip: int
    obstacles: list[str]
    """The problems that prevent closing the test or completing the final leaderboard."""
    languages: dict[str, RatingProgress]
    entries: list[ShortlistCandidate]
    raters: list[RaterView]
    agreement: list[RaterAgreement]
    stand_in: str | None
    """The model of the fallback judge, if the round has one."""
    audit: AuditSummary | None


def get_listening_status(tx: Transaction, round_id: str) -> ListeningStatus:
    """Return the status of the listening test of the round `round_id`, even if none is planned."""
    round_ = listening_admin.get_rated_round(tx, round_id)
    listening_test = tx.db.get(ListeningTest, round_id)
    current_leaderboard, clips = (
        leaderboard.get_leaderboard(tx, round_id),
        list_clip_coverage(tx, round_id),
    )
    dimensions = score_source.get_rated_dimensions(round_)
    ratings_per_clip = (
        listening_test.ratings_per_clip
        if listening_test
        else listening_admin.DEFAULT_RATINGS_PER_CLIP
    )

    rating_counts: dict[int | str, list[int]] = defaultdict(list)
    for clip in clips:
        for group in (clip.language, clip.submission_id):
            rating_counts[group].append(min(clip.rating_count, ratings_per_clip))

    def compute_progress(language_or_submission_id: int | str) -> RatingProgress:
        counts = rating_counts[language_or_submission_id]
        return RatingProgress(
            clips=len(counts), ratings=sum(counts), needed=len(counts) * ratings_per_clip
        )

    shortlist_query = select(ListeningState.submission_id).where(
        ListeningState.round_id == round_id, ListeningState.shortlisted.is_(True)
    )
    shortlisted_ids, raters = set(tx.db.scalars(shortlist_query)), get_raters_by_id(tx, round_id)
    items, clips_by_id = list_rated_items(tx, round_id), get_clips_by_id(tx, round_id)
    required_clips = {clip.clip_id: clips_by_id[clip.clip_id] for clip in clips}
    required_items = [
        item for item in items if item.clip_id in required_clips and not item.is_check
    ]
    excluded_rater_ids = {rater_id for rater_id, rater in raters.items() if rater.excluded}
    ratings_by_clip = defaultdict(list)
    for item in required_items:
        if item.rater_id not in excluded_rater_ids:
            ratings_by_clip[required_clips[item.clip_id]].append(item.marks)
    rater_scores = [
        RaterScore(
            item.rater_id,
            item.clip_id,
            required_clips[item.clip_id].submission_id,
            [item.marks[name] for name in dimensions],
        )
        for item in required_items
    ]
    statistics_by_rater = compute_rater_statistics(rater_scores, excluded_rater_ids)
    check_results = defaultdict(list)
    for item in items:
        if item.is_check:
            check_results[item.rater_id].append(_passes_attention_check(item.marks))
    team_names = {row.submission_id: row.team for row in current_leaderboard.standings}
    closed_state: Literal["closed", "scoring"] = (
        "closed" if current_leaderboard.ratings == "in" else "scoring"
    )
    judge, current_source = round_.spec.judge, score_source.get_score_source(tx, round_)
    return ListeningStatus(
        round_id=round_id,
        state="unplanned"
        if listening_test is None
        else closed_state
        if listening_test.closed_at
        else "open",
        dialogues=listening_test.dialogues
        if listening_test
        else listening_admin.DEFAULT_DIALOGUE_COUNT,
        ratings_per_clip=ratings_per_clip,
        obstacles=listening_admin.list_blockers(tx, listening_test) if listening_test else [],
        languages={
            name: compute_progress(name) for name in sorted({clip.language for clip in clips})
        },
        entries=[
            ShortlistCandidate(
                **row.model_dump(include={"submission_id", "team", "baseline", "rank"}),
                metrics={
                    name: row.metrics[name]
                    for name in (current_source.provisional_metric, *current_source.from_ratings)
                },
                shortlisted=row.submission_id in shortlisted_ids,
                progress=compute_progress(row.submission_id),
            )
            for row in current_leaderboard.standings
        ],
        raters=[
            _build_rater_view(
                rater,
                statistics_by_rater.get(rater.id, RaterStatistics()),
                check_results[rater.id],
                team_names,
            )
            for rater in raters.values()
        ],
        agreement=[
            _compute_agreement(language, dimension, ratings_by_clip)
            for language in sorted({clip.language for clip in ratings_by_clip})
            for dimension in dimensions
        ],
        stand_in=score_source.get_fallback_judge(round_),
        audit=score_source.get_judge_audit(tx, round_id, judge.model if judge else None),
    )


def _build_rater_view(
    rater: Rater,
    statistics: RaterStatistics,
    check_results: Sequence[bool],
    team_names: Mapping[int, str],
) -> RaterView:
    """Return the view of `rater`. `team_names` maps submission ids to team names."""
    failed_count = check_results.count(False)
    offset = statistics.offset or 0
    anomalies = {
        f"Failed {failed_count} of {len(check_results)} attention checks": failed_count > 0,
        "Gives every clip the same scores": statistics.is_constant,
        f"Rates {offset:+.1f} relative to the other raters": statistics.has_large_offset,
        "Ratings are uncorrelated with those of the other raters": statistics.is_uncorrelated,
    } | {
        f"Rates {team_names[submission_id]} {statistics.system_biases[submission_id]:+.1f} "
        "relative to other submissions": True
        for submission_id in team_names
        if submission_id in statistics.system_biases
    }
    return RaterView(
        **{name: getattr(rater, name) for name in ("id", "user_id", "name", "language")},
        state=build_user_view(rater.user).state if rater.user else "imported",
        excluded=rater.excluded,
        ratings=statistics.rating_count,
        checks=len(check_results),
        failed_checks=failed_count,
        offset=statistics.offset,
        correlation=statistics.correlation,
        oddities=[text for text, applies in anomalies.items() if applies],
    )


def _passes_attention_check(scores: Mapping[str, float]) -> bool:
    """Return whether `scores` rate the noise of an attention check low enough to pass."""
    return scores.get(ATTENTION_CHECK_DIMENSION, min(scores.values())) <= MAX_PASSING_CHECK_SCORE


def _compute_agreement(
    language: str,
    dimension: str,
    ratings_by_clip: Mapping[ReplyClip, Sequence[Mapping[str, float]]],
) -> RaterAgreement:
    """Compute the agreement on `dimension` over the clips in `language`."""
    scores_by_clip = {
        clip: [rating[dimension] for rating in clip_ratings]
        for clip, clip_ratings in ratings_by_clip.items()
        if clip.language == language
    }
    grade_name = (
        dimension if any(dimension in clip.judge_marks for clip in scores_by_clip) else "score"
    )
    pairs_by_submission = defaultdict(list)
    for clip, clip_ratings in scores_by_clip.items():
        if grade_name in clip.judge_marks:
            pairs_by_submission[clip.submission_id].append(
                (clip.judge_marks[grade_name], fmean(clip_ratings))
            )
    return RaterAgreement(
        language=language,
        dimension=dimension,
        clips=sum(len(clip_ratings) > 1 for clip_ratings in scores_by_clip.values()),
        alpha=compute_krippendorff_alpha(scores_by_clip.values()),
        judge_mark="same" if grade_name == dimension else "text",
        judge_by_clip=compute_rank_correlation(
            [pair for pairs in pairs_by_submission.values() for pair in pairs]
        ),
        judge_by_entry=compute_rank_correlation(
            [
                (
                    fmean(judge_grade for judge_grade, _ in pairs),
                    fmean(mean_rating for _, mean_rating in pairs),
                )
                for pairs in pairs_by_submission.values()
            ]
        ),
    )
