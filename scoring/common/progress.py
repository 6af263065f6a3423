"""Callbacks that report the progress of long operations."""

from collections.abc import Callable

type Progress = Callable[[str, int], Callable[[], None]]
"""Takes the name of a stage and its step count, and returns a function to call after each step."""


def ignore_progress(stage: str, step_count: int) -> Callable[[], None]:
    """Discard progress reports. This is the `Progress` for callers that show none."""
    return lambda: None


def prefix_progress(progress: Progress, label: str) -> Progress:
    """Return a `Progress` that puts `label` before the name of each stage."""
    return lambda stage, step_count: progress(f"{label}: {stage}", step_count)
