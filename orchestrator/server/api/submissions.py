"""API routes for uploads and submissions."""

import asyncio
from collections.abc import Iterator
from contextlib import ExitStack
from datetime import datetime
from typing import Annotated, Literal

from fastapi import APIRouter, Depends, Header, HTTPException, Path, Request
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import FileResponse
from pydantic import Field

from duplex_sim.errors import InputError
from orchestrator.server.api.authorization import (
    MAX_RECORD_ID,
    OptionalRecordId,
    OptionalRoundId,
    OrganiserCaller,
    PageLimit,
    RecordId,
    RoundId,
    StoreDependency,
    SubmitterCaller,
)
from orchestrator.server.api.rounds import ReasonRequest
from orchestrator.server.model.specs import Name, SingleLineText, StrictModel
from orchestrator.server.services import submission_views, submissions, uploads
from orchestrator.server.services.submission_views import LogView, SubmissionView
from orchestrator.server.services.uploads import UploadView

router = APIRouter(prefix="/api", tags=["Submissions"])

UPLOAD_ID_PATTERN = "^[0-9a-f]{32}$"
UploadId = Annotated[str, Path(pattern=UPLOAD_ID_PATTERN)]

CHUNK_TIMEOUT_S = 600
"""The timeout for receiving the request body of one chunk.

Without it, a broken connection would hold one of its team's request slots forever.
"""

REPORT_CONTENT_SECURITY_POLICY = (
    "default-src 'none'; style-src 'unsafe-inline'; script-src 'unsafe-inline'; media-src 'self'; "
    "img-src data:; form-action 'none'; frame-ancestors 'none'"
)
MEDIA_TYPES = {".html": "text/html", ".json": "application/json", ".flac": "audio/flac"}
BINARY_REQUEST_BODY = {
    "content": {"application/octet-stream": {"schema": {"type": "string", "format": "binary"}}}
}


async def _get_current_time(store: StoreDependency) -> datetime:
    return store.clock()


ReceivedAt = Annotated[datetime, Depends(_get_current_time)]
"""The time at which the request arrived.

Declare it as a route's first parameter, so that it is read before any wait for a thread or for the
database.
"""


def _open_exit_stack() -> Iterator[ExitStack]:
    with ExitStack() as stack:
        yield stack


ResponseExitStack = Annotated[ExitStack, Depends(_open_exit_stack)]
"""An exit stack that is closed only after the response has been sent."""


class UploadRequest(StrictModel, frozen=True):
    """The file name and the size in bytes of an image archive to upload."""

    filename: SingleLineText
    size: int = Field(ge=1, lt=2**53)


class SubmissionRequest(StrictModel, frozen=True):
    """The image to submit: a complete upload, or a reference to an allowed registry."""

    upload_id: Annotated[str, Field(pattern=UPLOAD_ID_PATTERN)] | None = None
    reference: SingleLineText | None = None
    name: Name | None = None


@router.post("/rounds/{round_id}/uploads")
def begin_upload(
    store: StoreDependency, caller: SubmitterCaller, round_id: RoundId, archive: UploadRequest
) -> UploadView:
    """Start an upload, or resume the unfinished upload that has the same file name and size."""
    with store.begin_write(caller) as tx:
        return uploads.start_upload(tx, round_id, archive.filename, archive.size)


@router.put(
    "/uploads/{upload_id}/chunks/{number}",
    status_code=204,
    openapi_extra={"requestBody": BINARY_REQUEST_BODY},
)
async def put_chunk(
    store: StoreDependency,
    caller: SubmitterCaller,
    upload_id: UploadId,
    number: Annotated[int, Path(ge=0, le=MAX_RECORD_ID)],
    x_sha256: Annotated[str, Header(pattern="^[0-9a-f]{64}$")],
    request: Request,
) -> None:
    """Store chunk `number` of an upload. The header X-SHA256 holds the chunk's SHA-256 hash."""
    with request.app.state.throttle.limit_slow_requests(caller):
        # The body is not a parameter, because the caller must be authorized before it is buffered.
        try:
            content = await asyncio.wait_for(request.body(), CHUNK_TIMEOUT_S)
        except TimeoutError:
            raise HTTPException(
                408, f"Chunk {number} did not arrive within {CHUNK_TIMEOUT_S} s. Send it again."
            ) from None
        await run_in_threadpool(
            uploads.put_chunk, store, caller, upload_id, number, x_sha256, content
        )


@router.post(
    "/rounds/{round_id}/submissions",
    status_code=201,
    operation_id="submit_api_rounds__round_id__submissions_post",
)
def create_submission(
    received_at: ReceivedAt,
    store: StoreDependency,
    caller: SubmitterCaller,
    round_id: RoundId,
    body: SubmissionRequest,
    request: Request,
) -> SubmissionView:
    """Submit an image to a round.

    The deadline applies to the time at which this request arrives. An organiser's submission is a
    baseline.
    """
    image = body.upload_id or body.reference
    if image is None or (body.upload_id and body.reference):
        raise InputError("Set exactly one of the fields upload_id and reference.")
    submit_image = submissions.submit_upload if body.upload_id else submissions.submit_reference
    with request.app.state.throttle.limit_slow_requests(caller):
        submission_id = submit_image(store, caller, round_id, image, body.name, received_at)
    return get_submission(store, caller, submission_id)


@router.get("/submissions")
def list_submissions(
    store: StoreDependency,
    caller: SubmitterCaller,
    round_id: OptionalRoundId = None,
    team_id: OptionalRecordId = None,
    before: OptionalRecordId = None,
    limit: PageLimit = 100,
) -> list[SubmissionView]:
    """List submissions, newest first. To get the next page, pass the last id as `before`."""
    with store.begin_read(caller) as tx:
        return submission_views.list_submissions(tx, round_id, team_id, before, limit)


@router.get("/submissions/{submission_id}")
def get_submission(
    store: StoreDependency, caller: SubmitterCaller, submission_id: RecordId
) -> SubmissionView:
    with store.begin_read(caller) as tx:
        return submission_views.get_submission(tx, submission_id)


@router.get("/submissions/{submission_id}/logs")
def read_logs(
    store: StoreDependency, caller: SubmitterCaller, submission_id: RecordId
) -> list[LogView]:
    with store.begin_read(caller) as tx:
        return submission_views.read_logs(tx, submission_id)


@router.get(
    "/submissions/{submission_id}/files/{name:path}",
    response_class=FileResponse,
    operation_id="result_file_api_submissions__submission_id__files__name__get",
)
def get_result_file(
    store: StoreDependency,
    caller: SubmitterCaller,
    submission_id: RecordId,
    name: str,
    exit_stack: ResponseExitStack,
) -> FileResponse:
    """Return report.html, one of its recordings, result.json, samples.jsonl or a complete log."""
    with store.begin_read(caller) as tx:
        storage_key = submission_views.get_result_file_key(tx, submission_id, name)
    path = exit_stack.enter_context(store.files.open_local_file(storage_key))
    media_type = MEDIA_TYPES.get(path.suffix, "text/plain")
    return FileResponse(
        path,
        media_type=media_type,
        headers={"Content-Security-Policy": REPORT_CONTENT_SECURITY_POLICY},
    )


@router.post(
    "/submissions/{submission_id}/cancel",
    operation_id="cancel_api_submissions__submission_id__cancel_post",
)
def cancel_submission(
    store: StoreDependency, caller: SubmitterCaller, submission_id: RecordId
) -> SubmissionView:
    with store.begin_write(caller) as tx:
        submissions.cancel_submission(tx, submission_id)
    return get_submission(store, caller, submission_id)


@router.post(
    "/submissions/{submission_id}/choose",
    operation_id="choose_api_submissions__submission_id__choose_post",
)
def choose_submission(
    store: StoreDependency, caller: SubmitterCaller, submission_id: RecordId
) -> SubmissionView:
    """Choose this submission to represent its team in a final round."""
    with store.begin_write(caller) as tx:
        submissions.choose_submission(tx, submission_id)
    return get_submission(store, caller, submission_id)


@router.post(
    "/submissions/{submission_id}/actions/{action}",
    operation_id="act_on_submission_api_submissions__submission_id__actions__action__post",
)
def apply_submission_action(
    store: StoreDependency,
    caller: OrganiserCaller,
    submission_id: RecordId,
    action: Literal["rerun", "rescore"],
) -> SubmissionView:
    """Rerun or rescore a submission."""
    with store.begin_write(caller) as tx:
        (submissions.rerun_submission if action == "rerun" else submissions.rescore_submission)(
            tx, submission_id
        )
    return get_submission(store, caller, submission_id)


@router.put(
    "/submissions/{submission_id}/disqualification",
    operation_id="disqualify_api_submissions__submission_id__disqualification_put",
)
def disqualify_submission(
    store: StoreDependency, caller: OrganiserCaller, submission_id: RecordId, body: ReasonRequest
) -> SubmissionView:
    with store.begin_write(caller) as tx:
        submissions.disqualify_submission(tx, submission_id, body.reason)
    return get_submission(store, caller, submission_id)


@router.delete(
    "/submissions/{submission_id}/disqualification",
    operation_id="reinstate_api_submissions__submission_id__disqualification_delete",
)
def reinstate_submission(
    store: StoreDependency, caller: OrganiserCaller, submission_id: RecordId
) -> SubmissionView:
    with store.begin_write(caller) as tx:
        submissions.disqualify_submission(tx, submission_id, None)
    return get_submission(store, caller, submission_id)
