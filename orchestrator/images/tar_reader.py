"""Streaming reader for untrusted tar files, with constant memory use and limits on their size."""

import bz2
import gzip
import io
import lzma
import re
import tarfile
import zlib
from collections.abc import Iterator
from compression import zstd
from contextlib import contextmanager
from typing import IO, Literal, Protocol, cast

CHUNK_BYTES = 2**20
"""The size of one read, and the maximum size of one JSON document.

The JSON documents of real images are a few kilobytes.
"""
MAX_UNPACKED_BYTES = 200 * 10**9
"""The maximum unpacked size of an image, which is four times that of the largest images in use.

Without a limit, a few megabytes of compressed zeros could fill any disk.
"""
MAX_MEMBER_COUNT = 4096
"""The maximum number of tar members. An image has at most about 128 layers of four members each."""
MAX_HEADER_BYTES = 4096
"""The maximum size of one extended header, which holds a long name or a list of attributes."""
LONG_NUMBER_PATTERN = re.compile(rb"(?<!\d)\d{100}")
"""Matches a run of digits that is longer than any valid header holds (a digest has 64).

Some releases of `tarfile` (before Python 3.11.10) take quadratic time to parse such a run.
"""
MAX_TOTAL_HEADER_BYTES = 8 * 2**20
"""The maximum size of all headers together: 2 KiB per member, where a POSIX tar uses 1.5 KiB."""
MAX_WINDOW_LOG2 = 27
MAX_WINDOW_BYTES = 2**MAX_WINDOW_LOG2
"""The memory limit of a decompressor.

It is the default of `zstd -d`, and twice what `xz -9` needs.
"""
COMPRESSION_SIGNATURES = {
    "gzip": rb"\x1f\x8b",
    "bzip2": rb"BZh",
    "xz": rb"\xfd7zXZ",
    # Files that pzstd writes start with a skippable frame.
    "zstd": rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18",
}
SIGNATURE_BYTES = 5
NON_TAR_SIGNATURES = {
    rb"PK\x03\x04": "it is a zip file, so unpack it first",
    rb"7z\xbc\xaf": "it is a 7-Zip file, so unpack it first",
    rb"Rar!\x1a": "it is a RAR file, so unpack it first",
    rb"\xff\xfe|\xef\xbb\xbf|\x1f\xef\xbf\xbd": "it was saved as text, as PowerShell's > does",
    rb"version https://git-lfs": "it is a Git LFS pointer",
}
"""Maps the leading bytes of files that users submit instead of a tar to the cause to report."""
CORRUPT_STREAM_ERRORS = (
    OSError,
    EOFError,
    tarfile.TarError,
    zlib.error,
    lzma.LZMAError,
    zstd.ZstdError,
)
"""The exceptions that reading a corrupt or truncated stream can raise."""


class ImageArchiveFile(Protocol):
    """An image archive: a `Path`, or any other object with a compatible `open` method."""

    def open(self, mode: Literal["rb"], /) -> io.BufferedReader: ...


class ImageTooLargeError(Exception):
    """An image exceeds a size limit.

    The message has no subject ("unpacks to more than 200 GB"). Callers prepend the image's name.
    """


class _XzReader(io.BufferedIOBase):
    """An xz reader that has a memory limit and can seek only forward.

    `lzma.open` accepts no memory limit, and an xz file can request a 4 GiB dictionary.
    """

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self._decompressor = lzma.LZMADecompressor(memlimit=MAX_WINDOW_BYTES)
        self._position = 0

    def read(self, size: int | None = CHUNK_BYTES) -> bytes:
        assert size is not None
        output = bytearray()
        while len(output) < size:
            data = b""
            if self._decompressor.eof:
                if not (data := self._read_next_stream_start()):
                    break
                self._decompressor = lzma.LZMADecompressor(memlimit=MAX_WINDOW_BYTES)
            elif self._decompressor.needs_input and not (data := self._file.read(CHUNK_BYTES)):
                raise EOFError("its compressed data is truncated")
            output += self._decompressor.decompress(data, size - len(output))
        self._position += len(output)
        return bytes(output)

    def tell(self) -> int:
        return self._position

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        while self._position < offset and self.read(min(CHUNK_BYTES, offset - self._position)):
            pass
        return self._position

    def _read_next_stream_start(self) -> bytes:
        """Return the first bytes of the next concatenated xz stream, skipping any zero padding."""
        data = self._decompressor.unused_data.lstrip(b"\0")
        while not data and (chunk := self._file.read(CHUNK_BYTES)):
            data = chunk.lstrip(b"\0")
        return data


class _HeaderLimitingReader:
    """A file wrapper that validates and limits the header reads of `tarfile`.

    `tarfile` reads an extended header into memory at whatever size the header declares.
    """

    def __init__(self, source: IO[bytes]) -> None:
        self._source = source
        self._header_bytes = 0
        self.is_reading_header = True
        self.seek, self.tell, self.seekable = source.seek, source.tell, source.seekable

    def read(self, size: int) -> bytes:
        if not self.is_reading_header:
            return self._source.read(size)
        is_first_read, self._header_bytes = not self._header_bytes, self._header_bytes + size
        if not 0 <= size <= MAX_HEADER_BYTES or self._header_bytes > MAX_TOTAL_HEADER_BYTES:
            raise ValueError(
                f"a tar header is too large: the limits are {MAX_HEADER_BYTES} bytes per header "
                f"and {MAX_TOTAL_HEADER_BYTES} bytes in total"
            )
        header = self._source.read(size)
        for signature, cause in NON_TAR_SIGNATURES.items() if is_first_read else ():
            if re.match(signature, header):
                raise ValueError(cause)
        if LONG_NUMBER_PATTERN.search(header):
            raise ValueError("a number in a tar header is too long")
        return header


def detect_compression(leading_bytes: bytes) -> str | None:
    """Return the compression format of a file that begins with `leading_bytes`, or None."""
    return next(
        (name for name, magic in COMPRESSION_SIGNATURES.items() if re.match(magic, leading_bytes)),
        None,
    )


@contextmanager
def open_decompressed(file: IO[bytes], format_name: str | None) -> Iterator[IO[bytes]]:
    """Yield a reader that decompresses `file`, or `file` itself if `format_name` is None.

    Unlike the stream modes of `tarfile`, these readers bound the output of each read.
    """
    match format_name:
        case "gzip":
            source = cast(IO[bytes], gzip.GzipFile(fileobj=file, mode="rb"))
        case "bzip2":
            source = bz2.BZ2File(file)
        case "xz":
            source = cast(IO[bytes], _XzReader(file))
        case "zstd":
            window_limit = zstd.DecompressionParameter.window_log_max
            source = cast(IO[bytes], zstd.ZstdFile(file, options={window_limit: MAX_WINDOW_LOG2}))
        case _:
            source = file
    with source:
        yield source


def iter_tar_members(path: ImageArchiveFile) -> Iterator[tuple[tarfile.TarInfo, IO[bytes] | None]]:
    """Yield each tar member with its content, which is None unless the member is a regular file.

    Content that the caller does not read is skipped with a seek.
    """
    with (
        path.open("rb") as file,
        open_decompressed(file, detect_compression(file.peek(SIGNATURE_BYTES))) as source,
    ):
        limited_reader = _HeaderLimitingReader(source)
        with tarfile.open(fileobj=cast(IO[bytes], limited_reader), mode="r:") as archive:
            for member_count, member in enumerate(archive, start=1):
                if member_count > MAX_MEMBER_COUNT:
                    raise ValueError(f"it has more than {MAX_MEMBER_COUNT} files")
                if member.size < 0 or archive.offset < member.offset_data:
                    raise ValueError("a file in it has a negative size")
                # The declared size is checked, so an oversized member is rejected without
                # decompressing it.
                check_unpacked_size(archive.offset)
                # The global PAX headers are discarded, because `tarfile` would copy them into every
                # later member. Docker also ignores them.
                archive.pax_headers = {}
                is_regular_file = member.isfile() and not member.issparse()
                limited_reader.is_reading_header = False
                yield member, archive.extractfile(member) if is_regular_file else None
                limited_reader.is_reading_header = True
        # The checksum of a compressed stream follows the tar's end-of-archive blocks, so one more
        # read is needed to verify it.
        source.read(CHUNK_BYTES)


def check_unpacked_size(unpacked_bytes: int) -> None:
    """Raise `ImageTooLargeError` if `unpacked_bytes` exceeds `MAX_UNPACKED_BYTES`."""
    if unpacked_bytes > MAX_UNPACKED_BYTES:
        raise ImageTooLargeError(f"unpacks to more than {MAX_UNPACKED_BYTES / 10**9:g} GB")
