"""Read-only access to a user's files in a directory, in a zip or on the Hugging Face Hub."""

import json
import lzma
import os
import posixpath
import re
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cached_property, lru_cache
from itertools import islice
from pathlib import Path
from typing import IO, Any

from pydantic import TypeAdapter, ValidationError

from duplex_sim.errors import InputError
from scoring.common.text_normalization import normalize_nfkc
from scoring.dataset import hub
from scoring.dataset.parquet import ClipStore, parse_clip_name

AUDIO_EXTENSIONS = (".wav", ".flac", ".ogg", ".opus", ".mp3")
MAX_FILE_BYTES = 256 * 2**20
MAX_JSON_BYTES = 4 * 2**20
MAX_FILES = 1_000_000
MAX_ERRORS_SHOWN = 10

_READ_ERRORS = (
    *(OSError, ValueError, RuntimeError, EOFError, OverflowError),
    *(zipfile.BadZipFile, zlib.error, lzma.LZMAError),
)
"""The exceptions that `zipfile` and `pyarrow` raise for corrupt files."""
_NOT_UTF8_MESSAGE = "it is not UTF-8 text. Save it as UTF-8"
_SURROGATE = re.compile(r"[\ud800-\udfff]")


class Dataset:
    """A directory, a zip or a Hub repository, whose files are named by relative POSIX paths.

    If `path` is a file other than a zip, the dataset lists only that file. Names are then relative
    to the file's directory, so that a manifest can refer to its audio.
    """

    def __init__(self, path: Path) -> None:
        if hub.is_on_hub(path):
            path = hub.download_dataset(path)
        self.path = Path(os.path.normpath(path.absolute()))
        self.name = self.path.name if path.is_dir() else self.path.stem
        self._outer_directories = self.name, self.path.parent.name
        self._zip: zipfile.ZipFile | None = None
        self._members: dict[str, zipfile.ZipInfo] = {}
        self._clip_store = ClipStore(self.open)
        if not path.exists():
            raise InputError(f"{path} does not exist.")
        self._root = self.path if path.is_dir() else self.path.parent
        if path.is_file() and path.suffix.lower() == ".zip":
            try:
                self._zip = zipfile.ZipFile(path)
            except PermissionError as error:
                raise InputError(f"{path} cannot be read ({error.strerror}).") from error
            except _READ_ERRORS as error:
                raise InputError(
                    f"{path} is not a complete zip file. Download it again."
                ) from error
            self._members = {
                member.filename.replace("\\", "/").removeprefix("./"): member
                for member in self._zip.infolist()
                if not member.filename.endswith(("/", "\\"))
            }

    @cached_property
    def names(self) -> list[str]:
        """The sorted names of all files, except hidden files and macOS metadata."""
        names = []
        for name in self._members if self._zip else self._walk_files():
            if _SURROGATE.search(name):
                raise InputError(f"{self.path} holds {name!a}, whose name is not UTF-8. Rename it.")
            if not any(map(_is_ignored, name.split("/"))):
                names.append(name)
            if len(names) > MAX_FILES:
                raise InputError(f"{self.path} holds more than {MAX_FILES:,} files.")
        return sorted(names)

    @cached_property
    def _names_by_lower_case(self) -> dict[str, str]:
        return {name.lower(): name for name in self.names}

    def find_file(self, stem: str, *suffixes: str) -> str | None:
        """Return the first file name that is `stem` plus one of `suffixes`, ignoring case."""
        matches = (self._names_by_lower_case.get((stem + suffix).lower()) for suffix in suffixes)
        return next((name for name in matches if name), None)

    def list_parent_directories(self, name: str) -> tuple[str, ...]:
        """Return the names of the directories that contain the file `name`, innermost first.

        They include the dataset itself and its parent directory.
        """
        return (*name.split("/")[-2::-1], *self._outer_directories)

    @contextmanager
    def open(self, name: str) -> Iterator[IO[bytes]]:
        """Open the file `name`. A read or decode error inside the block becomes an `InputError`."""
        try:
            with (
                self._zip.open(self._members[name]) if self._zip else (self._root / name).open("rb")
            ) as file:
                yield file
        except (KeyError, FileNotFoundError) as error:
            raise InputError("there is no such file") from error
        except UnicodeDecodeError as error:
            raise InputError(_NOT_UTF8_MESSAGE) from error
        except _READ_ERRORS as error:
            raise InputError(f"it cannot be read ({error})") from error

    def read(self, name: str, max_bytes: int = MAX_FILE_BYTES) -> bytes:
        """Return the bytes of the file `name`, or of the Parquet clip with that name."""
        if clip := parse_clip_name(name):
            return self._clip_store.read(clip)
        with self.open(name) as file:
            size = self._members[name].file_size if self._zip else os.fstat(file.fileno()).st_size
            if size > max_bytes:
                raise InputError(f"it is larger than {max_bytes // 2**20} MiB")
            return file.read(size)

    def get_change_stamp(self, name: str) -> tuple[int, int] | None:
        """Return the size and the CRC or modification time of the file `name`, to detect changes.

        Return None if the file does not exist.
        """
        if clip := parse_clip_name(name):
            name = clip.file
        if self._zip:
            member = self._members.get(name)
            return (member.file_size, member.CRC) if member else None
        with suppress(OSError, ValueError):
            file_stat = (self._root / name).stat()
            return file_stat.st_size, file_stat.st_mtime_ns
        return None

    def read_json(self, name: str) -> Any:
        return parse_json(self.read(name, MAX_JSON_BYTES))

    def _walk_files(self) -> Iterator[str]:
        """Yield the relative name of each file. Symbolic links are followed, except in cycles."""
        if self.path.is_file():
            yield self.path.name
            return
        visited = set()
        for directory, subdirectories, files in os.walk(
            self._root, onerror=_raise_listing_error, followlinks=True
        ):
            directory_stat = os.stat(directory)  # noqa: PTH116
            if (identity := (directory_stat.st_dev, directory_stat.st_ino)) in visited:
                subdirectories.clear()
                continue
            visited.add(identity)
            subdirectories[:] = sorted(name for name in subdirectories if not _is_ignored(name))
            prefix = f"{directory}/".removeprefix(str(self._root)).lstrip("/")
            yield from (prefix + file for file in files)


def _is_ignored(name: str) -> bool:
    return name.startswith(".") or name == "__MACOSX"


def _raise_listing_error(error: OSError) -> None:
    raise InputError(f"{error.filename} cannot be listed ({error.strerror}).")


def is_audio(name: str) -> bool:
    return name.lower().endswith(AUDIO_EXTENSIONS)


def locate(beside: str, path: str) -> str:
    """Resolve `path` relative to the directory of the file `beside`, and return its dataset name.

    `beside` is the name of the file that refers to `path`, such as a manifest.
    """
    return posixpath.normpath(posixpath.join(posixpath.dirname(beside), path.replace("\\", "/")))


def strip_extension(name: str) -> str:
    return posixpath.splitext(name)[0]


def get_stem(name: str) -> str:
    """Return the last component of `name` without its extension."""
    return strip_extension(name.rpartition("/")[2])


@lru_cache(maxsize=1024)
def normalize_name(name: str) -> str:
    """Return `name` in lower case and without spaces or punctuation, for tolerant matching."""
    return re.sub(r"[\W_]+", "", normalize_nfkc(name).lower())


def parse_json(content: bytes | str, **hooks: Any) -> Any:
    """Parse `content` with `json.loads`, which receives `hooks`, or raise `InputError`.

    A lone surrogate, as in text that was truncated inside an emoji, cannot be stored as UTF-8. It
    becomes a question mark.
    """
    try:
        value = json.loads(content, **hooks)
        serialized = json.dumps(value, ensure_ascii=False)
        if _SURROGATE.search(serialized):
            return json.loads(serialized.encode(errors="replace"))
        return value
    except UnicodeDecodeError as error:
        raise InputError(_NOT_UTF8_MESSAGE) from error
    except (ValueError, RecursionError) as error:
        raise InputError(f"it is not valid JSON ({error})") from error


def validate_value[T](adapter: TypeAdapter[T], value: object) -> T:
    """Validate a user's `value` with `adapter`, or raise an `InputError` that names the fields."""
    try:
        return adapter.validate_python(value)
    except ValidationError as error:
        raise InputError(describe_errors(error.errors())) from error


def describe_errors(errors: Iterable[Mapping[str, Any]]) -> str:
    """Format pydantic's `errors` as `field: cause`, without the values, which may be secret."""
    causes = (
        f"{'.'.join(map(str, error['loc']))}: {error['msg'].removeprefix('Value error, ')}"
        for error in islice(errors, MAX_ERRORS_SHOWN)
    )
    return "; ".join(cause.removeprefix(": ") for cause in causes)


class RecurringError(InputError):
    """An error that probably applies to every record. `Findings` reports each `topic` once."""

    def __init__(self, topic: str, message: str) -> None:
        super().__init__(message)
        self.topic = topic


class Findings:
    """Collects the problems and warnings of a validation, so that all are reported together."""

    def __init__(self) -> None:
        self.problems: list[str] = []
        """The errors that prevent a run."""
        self.notes: list[str] = []
        """Warnings about irregular data that has one reasonable interpretation."""
        self._reported_topics: set[str] = set()

    @contextmanager
    def about(self, name: str) -> Iterator[None]:
        """Record an `InputError` inside the block as a problem of the file or location `name`."""
        try:
            yield
        except RecurringError as error:
            if error.topic not in self._reported_topics:
                self._reported_topics.add(error.topic)
                self.problems.append(f"{name}: {error}")
        except InputError as error:
            self.problems.append(f"{name}: {error}")

    def note_skipped(self, name: str, cause: object) -> None:
        """Record a warning that the file `name` is excluded because of `cause`."""
        self.notes.append(f"{name}: skipped, because {cause}")

    def raise_problems(self, path: Path) -> None:
        """Raise one `InputError` that lists all problems of `path`, if there are any."""
        if not self.problems:
            return
        count = len(self.problems)
        lines = [f"{path} has {count:,} problem{'s' * (count > 1)}:"]
        lines += [f"  {problem}" for problem in sorted(self.problems)]
        if self.notes:
            lines += ["These would not stop a run:", *(f"  {note}" for note in sorted(self.notes))]
        raise InputError("\n".join(lines))
