"""API routes for listening tests: management by organisers, and rating by raters."""

from typing import Annotated, Literal

from fastapi import APIRouter, Depends, Path, Request, Response
from fastapi.concurrency import run_in_threadpool
from pydantic import BaseModel, Field

from duplex_sim.audio import Audio
from orchestrator.server.api.authorization import (
    AccessRule,
    OrganiserCaller,
    RecordId,
    RoundId,
    StoreDependency,
)
from orchestrator.server.api.rounds import ReasonRequest, create_table_download
from orchestrator.server.api.submissions import BINARY_REQUEST_BODY
from orchestrator.server.listening import assignment
from orchestrator.server.listening.stimuli import (
    CLIP_SAMPLE_RATE_HZ,
    RatingForm,
    Stimulus,
    encode_normalized_wav,
)
from orchestrator.server.model.enums import UserRole
from orchestrator.server.model.errors import NotFoundError
from orchestrator.server.model.specs import Name, StrictModel
from orchestrator.server.services import listening_admin, rating_import_export
from orchestrator.server.services.listening_status import ListeningStatus, get_listening_status
from orchestrator.server.store import Caller
from orchestrator.server.store.listening_tables import ReplyClip
from scoring.common.languages import Language
from scoring.ratings.spreadsheet import MAX_RATING, MIN_RATING
from scoring.turns.dialogues import MAX_TURNS

router = APIRouter(prefix="/api", tags=["Listening tests"])

LISTENING_TEST_PATH = "/rounds/{round_id}/listening"

RaterCaller = Annotated[Caller, Depends(AccessRule((UserRole.RATER,)))]
ItemId = Annotated[str, Path(pattern="^[0-9a-f]{32}$")]
ClipId = Annotated[str, Path(pattern="^clip-[0-9a-f]{16}$")]
TurnNumber = Annotated[int, Path(ge=1, le=MAX_TURNS)]
SpreadsheetFormat = Literal["csv", "xlsx"]


class RaterRequest(StrictModel, frozen=True):
    """A rater to enrol: either the name of a person to invite or the id of an existing user."""

    language: Language
    name: Name | None = None
    user_id: int | None = Field(default=None, ge=1, lt=2**31)


class JudgeAuditRequest(StrictModel, frozen=True):
    """A judge audit to attach to a round."""

    text: str = Field(min_length=1)
    """The content of the audit.json file that `arena audit-judge` wrote."""


class RatingRequest(StrictModel, frozen=True):
    """The ratings of one item. `marks` maps the name of each dimension to its rating."""

    marks: dict[Name, Annotated[int, Field(ge=MIN_RATING, le=MAX_RATING, strict=True)]]


class RatingAssignment(BaseModel):
    """The item that a rater should rate next, and the rater's progress."""

    item_id: str | None
    sheet: RatingForm | None
    """The dialogue and the rating scales, or null (like `item_id`) if there is nothing to rate."""
    done: int
    """The number of items that the rater has rated."""
    most_left: int
    """An upper bound on the number of items that remain for the rater."""


class BlindClip(BaseModel):
    """A clip with its dialogue and rating scales, and with nothing that identifies its team."""

    id: str
    sheet: RatingForm


@router.get(LISTENING_TEST_PATH, operation_id="get_test_api_rounds__round_id__listening_get")
def get_listening_test(
    store: StoreDependency, caller: OrganiserCaller, round_id: RoundId
) -> ListeningStatus:
    with store.begin_read(caller) as tx:
        return get_listening_status(tx, round_id)


@router.put(LISTENING_TEST_PATH, operation_id="plan_test_api_rounds__round_id__listening_put")
def plan_listening_test(
    store: StoreDependency,
    caller: OrganiserCaller,
    round_id: RoundId,
    plan: listening_admin.ListeningTestSettings,
) -> ListeningStatus:
    """Start the listening test, or change its shortlist or size."""
    with store.begin_write(caller) as tx:
        listening_admin.configure_test(tx, round_id, plan)
    return get_listening_test(store, caller, round_id)


@router.post(
    LISTENING_TEST_PATH + "/actions/{action}",
    operation_id="act_on_test_api_rounds__round_id__listening_actions__action__post",
)
def apply_listening_test_action(
    store: StoreDependency,
    caller: OrganiserCaller,
    round_id: RoundId,
    action: Literal["close", "reopen"],
) -> ListeningStatus:
    """Close or reopen the listening test."""
    with store.begin_write(caller) as tx:
        (listening_admin.close_test if action == "close" else listening_admin.reopen_test)(
            tx, round_id
        )
    return get_listening_test(store, caller, round_id)


@router.post(LISTENING_TEST_PATH + "/raters", status_code=201)
def enrol_rater(
    store: StoreDependency, caller: OrganiserCaller, round_id: RoundId, rater: RaterRequest
) -> listening_admin.RaterEnrolment:
    with store.begin_write(caller) as tx:
        return listening_admin.enrol_rater(tx, round_id, rater.language, rater.name, rater.user_id)


@router.put(LISTENING_TEST_PATH + "/raters/{rater_id}/exclusion", status_code=204)
def exclude_rater(
    store: StoreDependency,
    caller: OrganiserCaller,
    round_id: RoundId,
    rater_id: RecordId,
    body: ReasonRequest,
) -> None:
    with store.begin_write(caller) as tx:
        listening_admin.set_rater_exclusion(tx, round_id, rater_id, body.reason)


@router.delete(LISTENING_TEST_PATH + "/raters/{rater_id}/exclusion", status_code=204)
def reinstate_rater(
    store: StoreDependency, caller: OrganiserCaller, round_id: RoundId, rater_id: RecordId
) -> None:
    with store.begin_write(caller) as tx:
        listening_admin.set_rater_exclusion(tx, round_id, rater_id, None)


@router.get(LISTENING_TEST_PATH + "/ratings", response_class=Response)
def export_ratings(
    store: StoreDependency,
    caller: OrganiserCaller,
    round_id: RoundId,
    format: SpreadsheetFormat = "csv",
) -> Response:
    with store.begin_read(caller) as tx:
        rows = rating_import_export.export_rating_rows(tx, round_id)
    return create_table_download(rows, f"{round_id}-ratings.{format}")


@router.post(LISTENING_TEST_PATH + "/ratings", openapi_extra={"requestBody": BINARY_REQUEST_BODY})
async def import_ratings(
    store: StoreDependency, caller: OrganiserCaller, round_id: RoundId, request: Request
) -> rating_import_export.RatingImportSummary:
    """Import ratings from the CSV or xlsx file in the request body."""
    content = await request.body()
    return await run_in_threadpool(
        rating_import_export.import_ratings, store, caller, round_id, content
    )


@router.get(LISTENING_TEST_PATH + "/clips")
def list_clips(
    store: StoreDependency, caller: OrganiserCaller, round_id: RoundId
) -> list[BlindClip]:
    """List the clips to rate outside the platform. The response identifies no team."""
    with store.begin_read(caller) as tx:
        stimuli = [
            Stimulus.from_clip(store, clip)
            for clip in rating_import_export.list_required_clips(tx, round_id)
        ]
    return [
        BlindClip(id=stimulus.clip.id, sheet=stimulus.build_rating_form()) for stimulus in stimuli
    ]


@router.get(
    LISTENING_TEST_PATH + "/clips/{clip_id}",
    response_class=Response,
    operation_id="clip_audio_api_rounds__round_id__listening_clips__clip_id__get",
)
def get_clip_audio(
    store: StoreDependency, caller: OrganiserCaller, round_id: RoundId, clip_id: ClipId
) -> Response:
    with store.begin_read(caller) as tx:
        clip = tx.get_row(ReplyClip, clip_id)
        if clip.round_id != round_id or not clip.is_live:
            raise NotFoundError(f"The listening test of round {round_id} has no clip {clip_id}.")
        stimulus = Stimulus.from_clip(store, clip)
    return _create_wav_response(stimulus.read_reply_audio())


@router.put(
    "/rounds/{round_id}/judge-audit",
    status_code=204,
    operation_id="attach_audit_api_rounds__round_id__judge_audit_put",
)
def attach_judge_audit(
    store: StoreDependency, caller: OrganiserCaller, round_id: RoundId, audit: JudgeAuditRequest
) -> None:
    """Attach a judge audit to the round.

    The leaderboard shows the audit's summary while that judge's grades replace human ratings.
    """
    with store.begin_write(caller) as tx:
        listening_admin.attach_audit(tx, round_id, audit.text)


@router.delete(
    "/rounds/{round_id}/judge-audit",
    status_code=204,
    operation_id="remove_audit_api_rounds__round_id__judge_audit_delete",
)
def remove_judge_audit(store: StoreDependency, caller: OrganiserCaller, round_id: RoundId) -> None:
    with store.begin_write(caller) as tx:
        listening_admin.attach_audit(tx, round_id, None)


@router.post("/listening/next", operation_id="next_item_api_listening_next_post")
def assign_next_item(store: StoreDependency, caller: RaterCaller) -> RatingAssignment:
    """Return the rater's next item. The same item is returned until the rater has rated it."""
    with store.begin_write(caller) as tx:
        next_assignment = assignment.assign_next_item(tx)
        stimulus = (
            Stimulus.from_clip(store, next_assignment.item.clip) if next_assignment.item else None
        )
    return RatingAssignment(
        item_id=next_assignment.item.id if next_assignment.item else None,
        sheet=stimulus.build_rating_form() if stimulus else None,
        done=next_assignment.rated_count,
        most_left=next_assignment.max_remaining_count,
    )


@router.get(
    "/listening/items/{item_id}/turns/{number}",
    response_class=Response,
    operation_id="user_turn_api_listening_items__item_id__turns__number__get",
)
def get_user_turn_audio(
    store: StoreDependency, caller: RaterCaller, item_id: ItemId, number: TurnNumber
) -> Response:
    """Return the audio of the user's turn `number`, counted from 1, in the item's dialogue."""
    with store.begin_read(caller) as tx:
        stimulus = Stimulus.from_clip(store, assignment.get_current_item(tx, item_id).clip)
    return _create_wav_response(stimulus.read_user_turn_audio(number))


@router.post(
    "/listening/items/{item_id}/play",
    response_class=Response,
    operation_id="play_api_listening_items__item_id__play_post",
)
def play_reply_audio(store: StoreDependency, caller: RaterCaller, item_id: ItemId) -> Response:
    """Return the audio of the reply. It can be rated after its duration has passed."""
    with store.begin_read(caller) as tx:
        item = assignment.get_current_item(tx, item_id)
        stimulus = Stimulus.from_clip(store, item.clip)
    audio = (
        stimulus.generate_attention_check(int(item.id, 16))
        if item.is_check
        else stimulus.read_reply_audio()
    )
    with store.begin_write(caller) as tx:
        assignment.record_playback_start(tx, item_id, len(audio) / CLIP_SAMPLE_RATE_HZ)
    return _create_wav_response(audio)


@router.put(
    "/listening/items/{item_id}",
    status_code=204,
    operation_id="rate_api_listening_items__item_id__put",
)
def rate_item(
    store: StoreDependency, caller: RaterCaller, item_id: ItemId, rating: RatingRequest
) -> None:
    with store.begin_write(caller) as tx:
        assignment.record_rating(tx, item_id, rating.marks)


def _create_wav_response(audio: Audio) -> Response:
    return Response(encode_normalized_wav(audio), media_type="audio/wav")
