"""Reading of Parquet files with embedded audio, in the format that Hugging Face writes.

An embedded clip is named `FILE.parquet#COLUMN.ROW`, with `.N` appended for an item of a list.
pyarrow is slow to import, so it is imported only when a file is opened.
"""

import os
import posixpath
import re
import tempfile
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import cached_property
from itertools import accumulate
from typing import IO, Any, NamedTuple

from duplex_sim.errors import InputError, PlatformError

type FileOpener = Callable[[str], AbstractContextManager[IO[bytes]]]

BATCH_ROW_COUNT = 32
"""The number of rows to decode at a time. It is small, as a row may hold minutes of audio."""
BUFFER_BYTES = 2**20
UNPACK_DIRECTORY_VARIABLE = "ARENA_UNPACK_DIR"
"""The environment variable that selects the directory for unpacked clips.

It is needed when the temporary directory is in memory, which is common on servers.
"""

_CLIP_NAME = re.compile(r"(.+\.parquet)#([^.]+)\.(\d{1,12})((?:\.\d{1,12})*)", re.IGNORECASE)


class EmbeddedClip(NamedTuple):
    """The location of an audio clip in a Parquet file."""

    file: str
    column: str
    row: int
    member: str
    """The indices of a nested clip, such as `.0.1`. It is empty if the cell is the clip."""


def parse_clip_name(name: str) -> EmbeddedClip | None:
    """Return the location that `name` encodes, or None if it is not the name of a clip."""
    match = _CLIP_NAME.fullmatch(name) if "#" in name else None
    return EmbeddedClip(match[1], match[2], int(match[3]), match[4]) if match else None


def read_rows(opener: FileOpener, name: str) -> Iterator[dict[str, Any]]:
    """Yield each row of the file `name`, with each clip replaced by its relative name."""

    def create_namer(column: str, row: int) -> Callable[[str, bytes], str]:
        return lambda member, _: f"{posixpath.basename(name)}#{column}.{row}{member}"

    # The footer's statistics would avoid decoding the clips, but pyarrow aborts the process when it
    # reads corrupt statistics.
    with _open_parquet(opener, name) as file:
        for group, row_indices in enumerate(_list_row_ranges(file)):
            for row, values in zip(row_indices, _iter_group_rows(file, group, None), strict=True):
                yield {
                    column: _replace_clips(value, create_namer(column, row))
                    for column, value in values.items()
                }


class ClipStore:
    """Provides thread-safe random access to the clips in Parquet files.

    Parquet is decoded one row group at a time, but a run plays its samples in shuffled order. The
    first read from a row group therefore copies all of its clips to an anonymous temporary file,
    which is deleted when the process exits.
    """

    def __init__(self, opener: FileOpener) -> None:
        self._opener = opener
        self._lock = threading.Lock()
        self._extents: dict[EmbeddedClip, tuple[int, int]] = {}
        """The size and offset of each clip in the temporary file."""
        self._end_offset = 0

    @cached_property
    def _temporary_file(self) -> IO[bytes]:
        file = tempfile.TemporaryFile(dir=os.environ.get(UNPACK_DIRECTORY_VARIABLE) or None)  # noqa: SIM115
        weakref.finalize(self, file.close)
        return file

    def read(self, clip: EmbeddedClip) -> bytes:
        if clip not in self._extents:
            with self._lock:
                if clip not in self._extents:
                    self._unpack_row_group(clip)
        if clip not in self._extents:
            raise InputError("there is no such clip")
        size, offset = self._extents[clip]
        return os.pread(self._temporary_file.fileno(), size, offset)

    def _unpack_row_group(self, clip: EmbeddedClip) -> None:
        def create_writer(row: int) -> Callable[[str, bytes], None]:
            return lambda member, content: self._store_clip(
                clip._replace(row=row, member=member), content
            )

        with _open_parquet(self._opener, clip.file) as file:
            for group, row_indices in enumerate(_list_row_ranges(file)):
                if clip.row in row_indices:
                    for row, values in zip(
                        row_indices, _iter_group_rows(file, group, [clip.column]), strict=True
                    ):
                        _replace_clips(values.get(clip.column), create_writer(row))

    def _store_clip(self, clip: EmbeddedClip, content: bytes) -> None:
        if clip in self._extents:
            return
        try:
            self._temporary_file.seek(self._end_offset)
            self._temporary_file.write(content)
            self._temporary_file.flush()
        except OSError as error:
            raise PlatformError(
                f"The audio in {clip.file} cannot be unpacked ({error.strerror}). "
                f"Set {UNPACK_DIRECTORY_VARIABLE} to a directory with enough free space "
                "for all of it."
            ) from error
        self._extents[clip] = len(content), self._end_offset
        self._end_offset += len(content)


@contextmanager
def _open_parquet(opener: FileOpener, name: str) -> Iterator[Any]:
    import pyarrow.parquet

    with opener(name) as file:
        # Without a buffer, pyarrow reads a whole column of a row group at once.
        yield pyarrow.parquet.ParquetFile(file, buffer_size=BUFFER_BYTES, pre_buffer=False)


def _list_row_ranges(file: Any) -> list[range]:
    """Return the range of row indices of each row group."""
    sizes = [file.metadata.row_group(group).num_rows for group in range(file.num_row_groups)]
    return [range(end - size, end) for size, end in zip(sizes, accumulate(sizes), strict=True)]


def _iter_group_rows(
    file: Any, group: int, columns: Sequence[str] | None
) -> Iterator[dict[str, Any]]:
    for batch in file.iter_batches(BATCH_ROW_COUNT, [group], columns, use_threads=False):
        yield from batch.to_pylist()


def _replace_clips(value: Any, replace: Callable[[str, bytes], Any], member: str = "") -> Any:
    """Return `value` with each embedded clip replaced by `replace(member, content)`."""
    if isinstance(value, bytes):
        return replace(member, value)
    if isinstance(value, list):
        return [
            _replace_clips(item, replace, f"{member}.{index}") for index, item in enumerate(value)
        ]
    if not isinstance(value, dict):
        return value
    if "bytes" in value and isinstance(value["bytes"], bytes | None):
        # Audio that is not embedded has only a path.
        return value.get("path") if value["bytes"] is None else replace(member, value["bytes"])
    return dict(zip(value, _replace_clips(list(value.values()), replace, member), strict=True))
