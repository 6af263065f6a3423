"""API routes for challenges, rounds, leaderboards, the job queue and the audit log."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Query, Response

from orchestrator.server.api.authorization import (
    AnyCaller,
    OperatorCaller,
    OptionalRecordId,
    OrganiserCaller,
    PageLimit,
    RecordId,
    RoundId,
    StoreDependency,
)
from orchestrator.server.model.challenge_file import parse_challenge
from orchestrator.server.model.specs import ChallengeSpec, SingleLineText, StrictModel
from orchestrator.server.services import audit_log, challenges, leaderboard, rounds
from orchestrator.server.services.challenges import ChallengeView, RoundView
from orchestrator.server.services.queue_status import QueueOverview, get_queue_overview
from orchestrator.server.store import Caller, Store
from orchestrator.server.store.dataset_fingerprint import compute_dataset_fingerprint
from scoring.tables.formats import format_csv, format_xlsx

router = APIRouter(prefix="/api", tags=["Rounds"])

XLSX_MEDIA_TYPE = "application/vnd.openxmlformats-officedocument.spreadsheetml.sheet"
ROUND_ACTIONS = {
    "freeze": rounds.freeze_leaderboard,
    "unfreeze": rounds.unfreeze_leaderboard,
    "publish": rounds.publish_round,
    "unpublish": rounds.unpublish_round,
    "rescore": rounds.rescore_round,
    "carry-over": rounds.carry_over_submissions,
}
RoundAction = Literal["freeze", "unfreeze", "publish", "unpublish", "rescore", "carry-over"]


class RevisionedEdit(StrictModel, frozen=True):
    """The base class of challenge edits, which use optimistic concurrency control."""

    revisions: list[str] | None = None
    """The revisions of the challenge at the time when the client read it.

    If they are present, the edit is rejected when another user has saved a change since then.
    """


class ChallengeEdit(RevisionedEdit, ChallengeSpec, frozen=True):
    """A challenge to create or update, as JSON."""


class ChallengeYamlEdit(RevisionedEdit, frozen=True):
    """A challenge to create or update, as the text of a challenge file."""

    yaml: str


class ReasonRequest(StrictModel, frozen=True):
    """The reason for a disqualification or for the exclusion of a rater."""

    reason: SingleLineText


@router.get("/challenges")
def list_challenges(store: StoreDependency, caller: AnyCaller) -> list[ChallengeView]:
    with store.begin_read(caller) as tx:
        return challenges.list_challenges(tx)


@router.post("/challenges")
def apply_challenge(
    store: StoreDependency, caller: OrganiserCaller, edit: ChallengeEdit
) -> ChallengeView:
    """Create or update a challenge and the rounds that it lists."""
    return _apply_challenge_spec(store, caller, edit, edit.revisions)


@router.post("/challenges/yaml", operation_id="apply_yaml_api_challenges_yaml_post")
def apply_challenge_yaml(
    store: StoreDependency, caller: OrganiserCaller, document: ChallengeYamlEdit
) -> ChallengeView:
    """Create or update a challenge and its rounds from the text of a challenge file."""
    return _apply_challenge_spec(store, caller, parse_challenge(document.yaml), document.revisions)


def _apply_challenge_spec(
    store: Store, caller: Caller, spec: ChallengeSpec, revisions: list[str] | None
) -> ChallengeView:
    fingerprints = {
        round_spec.id: compute_dataset_fingerprint(round_spec) for round_spec in spec.rounds
    }
    with store.begin_write(caller) as tx:
        return challenges.apply_challenge(tx, spec, fingerprints, revisions)


@router.get("/rounds/{round_id}")
def get_round(store: StoreDependency, caller: AnyCaller, round_id: RoundId) -> RoundView:
    with store.begin_read(caller) as tx:
        return challenges.get_round(tx, round_id)


@router.post(
    "/rounds/{round_id}/actions/{action}",
    operation_id="act_on_round_api_rounds__round_id__actions__action__post",
)
def apply_round_action(
    store: StoreDependency, caller: OrganiserCaller, round_id: RoundId, action: RoundAction
) -> RoundView:
    with store.begin_write(caller) as tx:
        ROUND_ACTIONS[action](tx, round_id)
        return challenges.get_round(tx, round_id)


@router.put("/rounds/{round_id}/disqualified-teams/{team_id}", status_code=204)
def disqualify_team(
    store: StoreDependency,
    caller: OrganiserCaller,
    round_id: RoundId,
    team_id: RecordId,
    body: ReasonRequest,
) -> None:
    with store.begin_write(caller) as tx:
        rounds.disqualify_team(tx, round_id, team_id, body.reason)


@router.delete("/rounds/{round_id}/disqualified-teams/{team_id}", status_code=204)
def reinstate_team(
    store: StoreDependency, caller: OrganiserCaller, round_id: RoundId, team_id: RecordId
) -> None:
    with store.begin_write(caller) as tx:
        rounds.disqualify_team(tx, round_id, team_id, None)


@router.get(
    "/rounds/{round_id}/leaderboard",
    operation_id="leaderboard_api_rounds__round_id__leaderboard_get",
)
def get_leaderboard(
    store: StoreDependency,
    caller: AnyCaller,
    round_id: RoundId,
    sort: Annotated[str | None, Query(max_length=100)] = None,
    ascending: bool = False,
) -> leaderboard.Leaderboard:
    with store.begin_read(caller) as tx:
        return leaderboard.get_leaderboard(tx, round_id, sort, ascending)


@router.get(
    "/rounds/{round_id}/leaderboard.csv",
    response_class=Response,
    operation_id="leaderboard_csv_api_rounds__round_id__leaderboard_csv_get",
)
def download_leaderboard_csv(
    store: StoreDependency, caller: AnyCaller, round_id: RoundId
) -> Response:
    with store.begin_read(caller) as tx:
        rows = leaderboard.flatten_leaderboard(leaderboard.get_leaderboard(tx, round_id))
    return create_table_download(rows, f"{round_id}.csv")


def create_table_download(rows: Sequence[Mapping[str, Any]], filename: str) -> Response:
    """Return `rows` as an attachment: a workbook if `filename` ends in .xlsx, and otherwise CSV."""
    headers = {"Content-Disposition": f'attachment; filename="{filename}"'}
    if filename.endswith(".xlsx"):
        return Response(format_xlsx(rows), media_type=XLSX_MEDIA_TYPE, headers=headers)
    return Response(format_csv(rows), media_type="text/csv", headers=headers)


@router.get("/jobs", tags=["Operations"], operation_id="jobs_api_jobs_get")
def get_queue_status(store: StoreDependency, caller: OperatorCaller) -> QueueOverview:
    with store.begin_read(caller) as tx:
        return get_queue_overview(tx)


@router.get("/audit", tags=["Operations"], operation_id="audit_log_api_audit_get")
def list_audit_events(
    store: StoreDependency,
    caller: OrganiserCaller,
    before: OptionalRecordId = None,
    limit: PageLimit = 100,
) -> list[audit_log.AuditEventView]:
    with store.begin_read(caller) as tx:
        return audit_log.list_events(tx, before, limit)
