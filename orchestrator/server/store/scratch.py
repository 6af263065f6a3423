"""Temporary local directories that are cleaned up even if the process that uses them is killed."""

import fcntl
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

NAME_PREFIX = "arena-"
"""The name prefix of the temporary directories.

Only directories with this prefix are removed, because --data may already contain a `scratch`
directory with the user's own files.
"""


@contextmanager
def create_scratch_directory(data_directory: Path) -> Iterator[Path]:
    """Yield an empty temporary directory, after removing any that killed processes left behind."""
    parent = data_directory / "scratch"
    parent.mkdir(parents=True, exist_ok=True)
    with lock_directory(parent, fcntl.LOCK_EX):
        for existing_directory in parent.glob(f"{NAME_PREFIX}*/"):
            remove_if_unused(existing_directory)
        directory = Path(tempfile.mkdtemp(prefix=NAME_PREFIX, dir=parent))
        lock_descriptor = os.open(directory, os.O_RDONLY)
        fcntl.flock(lock_descriptor, fcntl.LOCK_SH)
    try:
        yield directory
    finally:
        shutil.rmtree(directory, ignore_errors=True)
        os.close(lock_descriptor)


@contextmanager
def lock_directory(directory: Path, lock_operation: int) -> Iterator[None]:
    """Hold the `flock` lock `lock_operation` on `directory`.

    A shared lock marks the directory as in use. The kernel releases it when the process exits.
    """
    descriptor = os.open(directory, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, lock_operation)
        yield
    finally:
        os.close(descriptor)


def remove_if_unused(directory: Path) -> bool:
    """Remove `directory` unless a process has locked it, and return whether it is now absent."""
    with (
        suppress(BlockingIOError, FileNotFoundError),
        lock_directory(directory, fcntl.LOCK_EX | fcntl.LOCK_NB),
    ):
        shutil.rmtree(directory)
    return not directory.exists()
