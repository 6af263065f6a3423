"""Polls a submission until it finishes, and downloads its results."""

import json
import re
from collections.abc import Callable
from functools import partial
from pathlib import Path

from duplex_sim.atomic_write import write_text_atomically
from duplex_sim.errors import InputError, PlatformError
from orchestrator.client.connection import ArenaClient, JsonObject, ServerUnavailableError
from scoring.common.progress import Progress
from scoring.common.thread_pool import map_in_threads

POLL_INTERVAL_S = 1.0
MARKER_FILE_NAME = "entry.json"
"""The file that records which submission a directory holds.

It distinguishes a directory that a fetch may overwrite from one that contains other files.
"""

_SAFE_NAME_PATTERN = re.compile(r"recordings/[\w-]+\.flac|logs/[\w-]+\.log", re.ASCII)


def wait_for_submission(
    client: ArenaClient, submission: JsonObject, on_update: Callable[[JsonObject], None]
) -> JsonObject:
    """Poll `submission` until it finishes, and return its final state.

    `on_update` is called with each unfinished state.
    """
    submission_id = submission["id"]
    # The default advice is to run the same command again, which here would create a second
    # submission.
    advice = (
        f"Submission {submission_id} continues on the server. Follow it with: arena status "
        f"{submission_id} --wait"
    )
    try:
        while not submission["finished"]:
            on_update(submission)
            client.pause(POLL_INTERVAL_S)
            submission = client.call_with_retries(
                lambda: client.get(f"/submissions/{submission_id}")
            )
    except KeyboardInterrupt:
        raise PlatformError(f"Stopped waiting. {advice}") from None
    except ServerUnavailableError as error:
        raise PlatformError(f"{error} {advice}") from error
    return submission


def require_success(submission: JsonObject) -> None:
    """Raise an error if `submission` finished in any state other than `done`."""
    if submission["finished"] and submission["state"] != "done":
        error_type = InputError if submission["state"] == "rejected" else PlatformError
        raise error_type(f"Submission {submission['id']} ended in the state {submission['state']}.")


def fetch_results(
    client: ArenaClient, submission_id: int, output_directory: Path, progress: Progress
) -> list[str]:
    """Download the report, recordings, result, samples and logs, and return their file names."""
    submission, logs = (
        client.get(f"/submissions/{submission_id}"),
        client.get(f"/submissions/{submission_id}/logs"),
    )
    if not submission["has_report"]:
        raise InputError(
            f"Submission {submission_id} has no result, because its state is {submission['state']}."
        )
    _claim_directory(
        output_directory, json.dumps({"server": client.login.server, "id": submission_id})
    )

    def download_file(name: str) -> str:
        path = f"/submissions/{submission_id}/files/{name}"
        client.call_with_retries(partial(client.download, path, output_directory / name))
        return name

    fetched_names = [
        download_file(name) for name in ("result.json", "samples.jsonl", "report.html")
    ]
    with (output_directory / "samples.jsonl").open("rb") as rows:
        names = sorted({name for row in rows if (name := json.loads(row).get("recording"))})
    names += [f"logs/{log['name']}" for log in logs]
    if not all(map(_SAFE_NAME_PATTERN.fullmatch, names)):
        raise PlatformError(
            "The server listed a file name that is not valid for a recording or a log. Report "
            "this to the organisers."
        )
    return [*fetched_names, *map_in_threads(download_file, names, progress("Fetching", len(names)))]


def _claim_directory(output_directory: Path, identity: str) -> None:
    """Write `identity`, the JSON of the server address and submission ID, to the marker file.

    Raise `InputError` if `output_directory` holds files from another source.
    """
    marker_path = output_directory / MARKER_FILE_NAME
    is_same_submission = marker_path.is_file() and marker_path.read_bytes() == identity.encode()
    if (
        not is_same_submission
        and output_directory.exists()
        and (not output_directory.is_dir() or any(output_directory.iterdir()))
    ):
        raise InputError(
            f"{output_directory} contains files that are not from this submission. Pass a new or "
            "empty directory to --out."
        )
    write_text_atomically(marker_path, identity)
