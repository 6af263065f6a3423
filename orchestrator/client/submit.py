"""Creates exactly one submission from an image archive or a registry reference."""

import hashlib
import json
import os
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from pathlib import Path

from duplex_sim.atomic_write import write_text_atomically
from duplex_sim.errors import InputError, PlatformError
from orchestrator.client.connection import (
    ArenaClient,
    JsonObject,
    RequestRejectedError,
    ServerUnavailableError,
    ThrottledError,
)
from orchestrator.client.credentials import get_config_path
from orchestrator.client.rounds import select_submission_round
from orchestrator.client.upload import ArchiveSnapshot, upload_archive
from orchestrator.images.archive import check_archive, is_compressed

type TransferProgress = Callable[[str, int], AbstractContextManager[Callable[[int], None]]]
"""A progress reporter that takes a file's name and size.

Its context manager yields a callback that takes the byte count of each completed chunk.
"""

MAX_NAME_LENGTH = 100
"""The server's limit on a submission's name. The server would enforce it only after the upload."""


def create_submission(
    client: ArenaClient,
    image: str,
    round_id: str | None,
    name: str | None,
    transfer_progress: TransferProgress,
) -> JsonObject:
    """Submit `image`, an archive path or a registry reference, and return the submission."""
    if name is not None and not (0 < len(name.strip()) <= MAX_NAME_LENGTH and name.isprintable()):
        raise InputError(f"--name must be one line of 1 to {MAX_NAME_LENGTH} characters.")
    path = Path(image)
    # Unlike Path.is_file, this call accepts a reference that is too long to be a file name.
    if os.path.isfile(path):  # noqa: PTH113
        if not os.access(path, os.R_OK):
            raise InputError(f"{path} is not readable. Change its permissions.")
        return _submit_archive(
            client, ArchiveSnapshot.from_path(path), round_id, name, transfer_progress
        )

    # The import is deferred because it loads the Docker SDK.
    from orchestrator.images.docker_store import FILE_PATH_PATTERN

    if image == "-" or FILE_PATH_PATTERN.search(image):
        raise InputError(f"There is no file {image}. Create one with `docker save IMAGE -o FILE`.")
    return _submit_reference(client, image, select_submission_round(client, round_id), name)


def _submit_archive(
    client: ArenaClient,
    archive: ArchiveSnapshot,
    round_id: str | None,
    name: str | None,
    transfer_progress: TransferProgress,
) -> JsonObject:
    """Upload `archive`, and return its submission.

    The upload's ID is kept in a pending state file until the server responds, so that repeating the
    command does not create a second submission.
    """
    # This request comes first, so that an unavailable server or an invalid token is reported
    # immediately.
    user_id = client.get("/me")["id"]
    command_identity = repr((client.login.server, user_id, archive, round_id))
    pending_state_path = get_config_path().with_name(
        f"submitting-{hashlib.sha256(command_identity.encode()).hexdigest()[:16]}"
    )
    if pending_state_path.is_file():
        # An earlier run of this command uploaded the archive, but received no response to its
        # submission request. If the server rejects that request now, no submission was created.
        with suppress(RequestRejectedError):
            return _submit_upload(
                client, pending_state_path, name, **json.loads(pending_state_path.read_bytes())
            )
    round_id = select_submission_round(client, round_id)
    if is_compressed(archive.path):
        client.notify(f"Checking {archive.path.name}, which requires decompressing the whole file.")
    check_archive(archive.path, archive.path.name)
    with transfer_progress(archive.path.name, archive.size) as advance:
        upload_id = upload_archive(client, round_id, archive, advance)
    # A read-only home directory, as in CI, must not cause the completed upload to be discarded.
    with suppress(OSError):
        write_text_atomically(
            pending_state_path, json.dumps({"round_id": round_id, "upload_id": upload_id})
        )
    return _submit_upload(client, pending_state_path, name, round_id, upload_id)


def _submit_upload(
    client: ArenaClient, pending_state_path: Path, name: str | None, round_id: str, upload_id: str
) -> JsonObject:
    """Create the submission for a completed upload, and delete the pending state file.

    The request is idempotent, because the server creates one submission for each upload.
    """
    path = f"/rounds/{round_id}/submissions"
    try:
        submission: JsonObject = client.call_with_retries(
            lambda: client.post(path, upload_id=upload_id, name=name)
        )
    except RequestRejectedError:
        _delete_pending_state(pending_state_path)
        raise
    _delete_pending_state(pending_state_path)
    return submission


def _delete_pending_state(pending_state_path: Path) -> None:
    if pending_state_path.is_file():
        pending_state_path.unlink()


def _submit_reference(
    client: ArenaClient, reference: str, round_id: str, name: str | None
) -> JsonObject:
    """Submit a registry reference.

    The request is not retried, because each request creates a submission. If the response is lost,
    the recent submissions are searched for the new one.
    """
    previous_ids = [
        previous["id"] for previous in client.get("/submissions", round_id=round_id, limit=1)
    ]
    try:
        submission: JsonObject = client.post(
            f"/rounds/{round_id}/submissions", reference=reference, name=name
        )
    except ThrottledError:
        raise
    except ServerUnavailableError as error:
        recent_submissions: list[JsonObject] = client.call_with_retries(
            lambda: client.get("/submissions", round_id=round_id)
        )
        for submission in recent_submissions:
            if (
                submission["id"] > max(previous_ids, default=0)
                and submission["source"] == reference.strip()
            ):
                return submission
        raise PlatformError(
            f"{error} No new submission is listed. Check arena status before you submit again."
        ) from error
    return submission
