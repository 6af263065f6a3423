"""Shows the progress of an upload or a submission, as a bar on a terminal and as log lines
elsewhere.
"""

import math
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

from rich import progress
from rich.console import Console
from rich.text import Text

from orchestrator.cli.output.terminal import PROGRESS_LINE_COUNT, print_message, sanitize_text
from orchestrator.client.connection import JsonObject

STAGE_TITLES = {
    "checking": "Loading and testing the image",
    "queued": "Queued",
    "running": "Running",
    "scoring": "Scoring",
}


@contextmanager
def show_upload_progress(name: str, size: int) -> Iterator[Callable[[int], None]]:
    """Show the upload progress of the file `name`, which has `size` bytes.

    Yield a callback that takes the number of bytes uploaded since its previous call.
    """
    console = Console(stderr=True)
    if not console.is_terminal:
        yield _create_upload_logger(name, size)
        return
    columns = (
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.DownloadColumn(),
        progress.TransferSpeedColumn(),
        progress.TimeRemainingColumn(),
    )
    with progress.Progress(*columns, console=console, transient=True) as bar:
        yield partial(bar.advance, bar.add_task(sanitize_text(name)[:30], total=size))


def _create_upload_logger(name: str, size: int) -> Callable[[int], None]:
    uploaded_bytes, lock = 0, threading.Lock()

    def log_progress(byte_count: int) -> None:
        nonlocal uploaded_bytes
        with lock:
            uploaded_bytes += byte_count
            if (
                uploaded_bytes * PROGRESS_LINE_COUNT // size
                > (uploaded_bytes - byte_count) * PROGRESS_LINE_COUNT // size
            ):
                print_message(f"Uploading {name}: {uploaded_bytes / size:.0%}", stderr=True)

    return log_progress


@contextmanager
def show_submission_progress() -> Iterator[Callable[[JsonObject], None]]:
    """Yield a callback that shows each polled state of a submission."""
    console = Console(stderr=True)
    if not console.is_terminal:
        yield _create_submission_logger()
        return
    columns = (progress.BarColumn(20), progress.TimeElapsedColumn(), _WrappedDescription())
    with progress.Progress(*columns, console=console, transient=True, refresh_per_second=4) as bar:
        task = bar.add_task("", total=None)
        yield lambda submission: bar.update(
            task,
            description=sanitize_text(format_submission_stage(submission)),
            # The extra step represents scoring. Rich stops the timer of a bar that is full.
            total=submission["samples"] and submission["samples"] + 1,
            completed=submission["samples_done"] or 0,
        )


class _WrappedDescription(progress.ProgressColumn):
    """A description column that wraps. Rich's default column would truncate a long wait reason."""

    def render(self, task: progress.Task) -> Text:
        return Text(task.description)


def _create_submission_logger() -> Callable[[JsonObject], None]:
    last_logged_state: object = None

    def log_state(submission: JsonObject) -> None:
        nonlocal last_logged_state
        queue_position = submission["place"] or {}
        progress_step = (
            (submission["samples_done"] or 0) * PROGRESS_LINE_COUNT // (submission["samples"] or 1)
        )
        if (
            current_state := (
                submission["state"],
                queue_position.get("position"),
                queue_position.get("reason"),
                progress_step,
            )
        ) != last_logged_state:
            print_message(format_submission_stage(submission), stderr=True)
            last_logged_state = current_state

    return log_state


def format_submission_stage(submission: JsonObject) -> str:
    """Return the stage and the queue position of an unfinished submission."""
    state: str = submission["state"]
    stage = STAGE_TITLES.get(state, state)
    if submission["state"] == "running" and submission["samples"]:
        stage += f": {submission['samples_done']:,}/{submission['samples']:,} samples"
    if not (queue_position := submission["place"]):
        return f"{stage}."
    if queue_position["position"]:
        stage += f", position {queue_position['position']} in the queue"
    if queue_position["wait_s"]:
        stage += f", about {math.ceil(queue_position['wait_s'] / 60):,} min to wait"
    return f"{stage}. {queue_position['reason']}"
