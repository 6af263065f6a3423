"""This module creates and updates challenges and their rounds, and builds their API views."""

import hashlib
from collections.abc import Container, Mapping
from datetime import datetime
from typing import Any, Literal

from pydantic import BaseModel
from sqlalchemy import select

from duplex_sim.errors import InputError
from orchestrator.server.listening.score_source import (
    get_fallback_judge,
    get_rated_dimensions,
    get_round_suite,
)
from orchestrator.server.model.errors import ConflictError
from orchestrator.server.model.specs import ChallengeSpec, Quota, RoundResources, RoundSpec
from orchestrator.server.queue import pipeline
from orchestrator.server.services import rounds
from orchestrator.server.services.admission import (
    RemainingQuota,
    RoundPhase,
    get_remaining_quota,
    get_round_phase,
)
from orchestrator.server.services.submissions import enqueue_submission
from orchestrator.server.store import Transaction
from orchestrator.server.store.tables import Challenge, Disqualification, Round, Submission, Team
from scoring.common.enums import Modes, Rules


class DisqualifiedTeam(BaseModel):
    """A team that is disqualified from a round."""

    team_id: int
    team: str
    reason: str


class OrganiserRoundDetails(BaseModel):
    """The details of a round that only organisers can see."""

    spec: RoundSpec
    dataset: dict[str, Any] | None
    """The result of the dataset check, or null until that check has passed."""
    problem: str | None
    """The error message of a failed dataset check."""
    disqualified_teams: list[DisqualifiedTeam]


class RoundView(BaseModel):
    """A round as the API returns it to the caller."""

    id: str
    challenge_id: str
    title: str
    phase: RoundPhase
    dataset_state: Literal["checking", "ready", "refused"]
    suite: str | None
    mode: Modes | None
    """The mode of the suite, or null until the dataset has passed validation."""
    rules: Rules | None
    """The rules are null if the round has no duplex sessions."""
    judge: str
    has_listeners: bool
    """Whether the round's suite has dimensions that listeners rate."""
    stand_in: bool
    """If true, the judge's grades replace the listener ratings until those are complete."""
    stress: str | None
    opens: datetime | None
    deadline: datetime | None
    visibility: Literal["public", "hidden"]
    counts: Literal["best", "latest"]
    quota: Quota
    resources: RoundResources
    sessions_per_container: int
    registries: list[str]
    entries_from: str | None
    frozen_at: datetime | None
    published_at: datetime | None
    allowance: RemainingQuota | None
    """The remaining quota of the caller's team, or null if the caller has no team."""
    organiser: OrganiserRoundDetails | None


class ChallengeView(BaseModel):
    """A challenge and its rounds as the API returns them to the caller."""

    id: str
    title: str
    description: str
    rounds: list[RoundView]
    revisions: list[str] | None
    """The content hashes of the challenge and its rounds, or null unless the caller is an
    organiser.

    An update that includes them cannot overwrite a concurrent update.
    """


def apply_challenge(
    tx: Transaction,
    spec: ChallengeSpec,
    fingerprints: Mapping[str, str],
    revisions: Container[str] | None = None,
) -> ChallengeView:
    """Create or update the challenge and the rounds in `spec`, leaving other rounds unchanged.

    `fingerprints` maps round ids to current dataset fingerprints, which reveal edited datasets. If
    `revisions` is set, raise ConflictError instead of overwriting a revision that is not in it.
    """
    if revisions is not None:
        _require_current_revisions(tx, spec, revisions)
    challenge = tx.db.merge(Challenge(id=spec.id, title=spec.title, description=spec.description))
    tx.db.flush()
    tx.record_audit_event("challenge.apply", f"challenge {spec.id}", title=spec.title)
    for round_spec in spec.rounds:
        _apply_round(tx, challenge, round_spec, fingerprints.get(round_spec.id))
    for round_spec in spec.rounds:
        if round_spec.entries_from and not tx.db.get(Round, round_spec.entries_from):
            raise InputError(
                f"Round {round_spec.id}: entries_from names no round: {round_spec.entries_from}."
            )
    return _build_challenge_view(tx, challenge)


def list_challenges(tx: Transaction) -> list[ChallengeView]:
    # The rows are sorted in Python because PostgreSQL's collation depends on its locale.
    challenges = sorted(tx.db.scalars(select(Challenge)), key=lambda challenge: challenge.id)
    return [_build_challenge_view(tx, challenge) for challenge in challenges]


def get_challenge(tx: Transaction, challenge_id: str) -> ChallengeView:
    return _build_challenge_view(tx, tx.get_row(Challenge, challenge_id))


def get_round(tx: Transaction, round_id: str) -> RoundView:
    round_, caller = tx.get_row(Round, round_id), tx.caller
    spec, is_turn_based = round_.spec, _is_turn_based(round_)
    public_fields = ("stress", "opens", "deadline", "visibility", "counts", "quota", "resources")
    return RoundView(
        **{
            name: getattr(spec, name)
            for name in (*public_fields, "sessions_per_container", "entries_from")
        },
        id=round_.id,
        challenge_id=round_.challenge_id,
        title=spec.title or spec.id,
        phase=get_round_phase(spec, tx.now),
        dataset_state="ready" if round_.dataset else "refused" if round_.problem else "checking",
        suite=(round_.dataset or {}).get("suite", spec.suite),
        mode=round_.dataset.get("mode", "duplex") if round_.dataset else None,
        rules=None if is_turn_based else spec.rules,
        judge=(spec.judge.model if spec.judge else "none")
        if is_turn_based
        else spec.get_scoring_settings().judge_name,
        has_listeners=bool(get_rated_dimensions(round_)),
        stand_in=get_fallback_judge(round_) is not None,
        registries=[
            registry.replace("{team}", str(caller.team_id or "{team}"))
            for registry in spec.registries
        ],
        frozen_at=round_.frozen_at,
        published_at=round_.published_at,
        allowance=get_remaining_quota(tx, round_, tx.now) if caller.team_id else None,
        organiser=_build_organiser_details(tx, round_) if caller.is_organiser else None,
    )


def _is_turn_based(round_: Round) -> bool:
    """Return whether `round_` is turn-based. A round whose suite is unknown counts as duplex."""
    if round_.dataset:
        return round_.dataset.get("mode") == "turns"
    suite = get_round_suite(round_)
    return suite is not None and suite.mode == "turns"


def _build_organiser_details(tx: Transaction, round_: Round) -> OrganiserRoundDetails:
    disqualifications = select(Team.id, Team.name, Disqualification.reason).join(Disqualification)
    return OrganiserRoundDetails(
        spec=round_.spec,
        dataset=round_.dataset,
        problem=round_.problem,
        disqualified_teams=[
            DisqualifiedTeam(team_id=team_id, team=name, reason=reason)
            for team_id, name, reason in tx.db.execute(
                disqualifications.where(Disqualification.round_id == round_.id).order_by(Team.id)
            )
        ],
    )


def _build_challenge_view(tx: Transaction, challenge: Challenge) -> ChallengeView:
    revisions = [
        _compute_revision(challenge),
        *(_compute_revision(round_.spec) for round_ in challenge.rounds),
    ]
    return ChallengeView(
        id=challenge.id,
        title=challenge.title,
        description=challenge.description,
        rounds=[get_round(tx, round_.id) for round_ in challenge.rounds],
        revisions=revisions if tx.caller.is_organiser else None,
    )


def _compute_revision(resource: Challenge | ChallengeSpec | RoundSpec) -> str:
    """Return a content hash of a challenge or a round.

    A challenge's hash excludes its rounds, so that different rounds can be edited concurrently.
    """
    if isinstance(resource, RoundSpec):
        content = resource.model_dump_json()
    else:
        content = ascii((resource.id, resource.title, resource.description))
    return hashlib.sha256(content.encode()).hexdigest()[:16]


def _require_current_revisions(
    tx: Transaction, spec: ChallengeSpec, revisions: Container[str]
) -> None:
    """Raise ConflictError if `spec` would overwrite a revision that is not in `revisions`."""
    pairs: dict[str, tuple[Challenge | RoundSpec, ChallengeSpec | RoundSpec]] = {}
    if challenge := tx.db.get(Challenge, spec.id):
        pairs[f"the challenge {spec.id}"] = challenge, spec
    for round_spec in spec.rounds:
        if round_ := tx.db.get(Round, round_spec.id):
            pairs[f"the round {round_spec.id}"] = round_.spec, round_spec
    for description, (stored, submitted) in pairs.items():
        # Identical content is accepted because a client may retry after a lost response.
        if _compute_revision(stored) not in revisions and _compute_revision(
            stored
        ) != _compute_revision(submitted):
            raise ConflictError(
                f"Someone has saved {description} since you opened it, so nothing was changed. "
                "Reload it, and repeat your edit."
            )


def _apply_round(
    tx: Transaction, challenge: Challenge, spec: RoundSpec, fingerprint: str | None
) -> None:
    """Create or update a round, and submit its new or changed baselines."""
    round_, serialized_spec = tx.db.get(Round, spec.id), spec.model_dump(mode="json")
    if round_ is None:
        round_ = Round(id=spec.id, position=len(challenge.rounds), stored_spec=serialized_spec)
        challenge.rounds.append(round_)
        tx.db.flush()
        pipeline.enqueue_dataset_check(tx, round_)
        tx.record_audit_event("round.create", f"round {spec.id}", **serialized_spec)
    elif round_.challenge_id != challenge.id:
        raise ConflictError(
            f"The challenge {round_.challenge_id} already has a round {spec.id}. Choose another id."
        )
    else:
        _update_round(tx, round_, spec, fingerprint)
    baselines = select(Submission.name, Submission.reference).filter_by(
        round_id=spec.id, team_id=None
    )
    baseline_images = dict(tx.db.execute(baselines.order_by(Submission.id)).all())
    for baseline in spec.baselines:
        if baseline_images.get(baseline.name) != baseline.image:
            enqueue_submission(
                tx,
                round_,
                Submission(source=baseline.image, reference=baseline.image),
                baseline.name,
                tx.now,
            )


def _update_round(tx: Transaction, round_: Round, spec: RoundSpec, fingerprint: str | None) -> None:
    """Store `spec`, then revalidate the dataset or rescore if the changes require it."""
    old_spec, serialized_spec = round_.spec, spec.model_dump(mode="json")
    changed_conditions = [
        name
        for name, value in spec.get_agent_conditions().items()
        if value != old_spec.get_agent_conditions()[name]
    ]
    if changed_conditions and rounds.has_started_shards(tx, round_):
        raise ConflictError(
            f"Submissions have already run in the round {spec.id}, so its "
            f"{', '.join(changed_conditions)} cannot change. Create a new round."
        )
    changed_fields = {
        name: value
        for name, value in serialized_spec.items()
        if round_.stored_spec.get(name) != value
    }
    needs_rescore = spec.get_score_affecting_settings() != old_spec.get_score_affecting_settings()
    if (
        round_.dataset
        and not changed_conditions
        and spec.ranking.metric not in round_.dataset["metrics"]
    ):
        raise InputError(f"ranking.metric must be one of: {', '.join(round_.dataset['metrics'])}.")
    round_.stored_spec = serialized_spec
    round_.board_version += 1
    if changed_fields:
        tx.record_audit_event("round.update", f"round {spec.id}", **changed_fields)
    if (old_spec.visibility, spec.visibility) == ("public", "hidden"):
        round_.published_at = None
    is_dataset_modified = (
        round_.dataset is not None and round_.dataset.get("outline") != fingerprint
    )
    if (
        changed_conditions
        or round_.problem
        or ((needs_rescore or is_dataset_modified) and not rounds.has_started_shards(tx, round_))
    ):
        pipeline.enqueue_dataset_check(tx, round_)
        rounds.restart_unfinished_submissions(tx, round_)
    elif needs_rescore:
        rounds.clear_scores_and_rescore(tx, round_)
    elif spec.get_scoring_settings() != old_spec.get_scoring_settings():
        rounds.retry_scoring(tx, round_)
