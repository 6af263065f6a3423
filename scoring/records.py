"""Reading a dataset's records from JSON, JSONL or Parquet files, and looking up their fields."""

import codecs
import io
import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

from duplex_sim.errors import InputError
from scoring.dataset import (
    MAX_JSON_BYTES,
    Dataset,
    Findings,
    RecurringError,
    normalize_name,
    parse_json,
)
from scoring.dataset.parquet import read_rows

RECORD_EXTENSIONS = (".jsonl", ".json", ".parquet")
HF_METADATA_FILES = ("dataset_info.json", "dataset_infos.json", "dataset_dict.json", "state.json")
"""The files that Hugging Face's `datasets` library writes beside the data."""
MAX_RECORDS = 1_000_000
MAX_INVALID_LINES = 20
MAX_FIELDS_SHOWN = 60
MAX_DETECTION_FILES = 20
"""The number of files that layout detection reads.

A duplex dataset has one JSON file for each of thousands of samples.
"""


def list_record_files(dataset: Dataset) -> list[str]:
    """List the dataset's JSON, JSONL and Parquet files, except Hugging Face metadata files."""
    file_names = (
        file_name for file_name in dataset.names if file_name.lower().endswith(RECORD_EXTENSIONS)
    )
    return [
        file_name
        for file_name in file_names
        if file_name.rpartition("/")[2] not in HF_METADATA_FILES
    ]


def read_records(
    dataset: Dataset, name: str, findings: Findings
) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield the location, such as `a.jsonl, line 3`, and the content of each record in a file.

    `name` is the file's name in `dataset`. Read errors are added to `findings`. Audio that is
    embedded in a Parquet file is given as a path, as it is in JSON. Pass `locate(name, path)` to
    `Dataset.read` to get its bytes.
    """
    record_count, initial_problem_count = 0, len(findings.problems)
    with findings.about(name):
        for record_count, (location, value) in enumerate(_iter_values(dataset, name, findings), 1):
            if record_count > MAX_RECORDS:
                raise InputError(f"the file has more than the limit of {MAX_RECORDS:,} records")
            if isinstance(value, dict):
                yield location, value
            else:
                with findings.about(location):
                    raise RecurringError(name, "it is not an object with named fields")
        if not record_count and len(findings.problems) == initial_problem_count:
            raise InputError("it contains no records. Fetch it again, or remove it")


def read_first_record(dataset: Dataset, file_name: str) -> dict[str, Any]:
    """Return the first readable record of a file, or an empty dictionary if it has none."""
    return next((record for _, record in read_records(dataset, file_name, Findings())), {})


def iter_first_records(dataset: Dataset) -> Iterator[dict[str, Any]]:
    """Yield the first record of the dataset's first few record files, for layout detection."""
    return (
        read_first_record(dataset, file_name)
        for file_name in list_record_files(dataset)[:MAX_DETECTION_FILES]
    )


def list_files_with_keys(dataset: Dataset, keys: Collection[str]) -> list[str]:
    """List the record files whose first record has one of `keys`, and all unreadable ones.

    Unreadable files are included so that the caller reports their errors. If a truncated file were
    skipped, its samples would fail with no explanation.
    """
    file_records = (
        (file_name, read_first_record(dataset, file_name))
        for file_name in list_record_files(dataset)
    )
    return [file_name for file_name, record in file_records if not record or record.keys() & keys]


def to_text(value: str | float | None) -> str:
    """Convert a scalar field value to text. None and NaN become the empty string."""
    if isinstance(value, float):
        # pandas writes null as NaN, and then writes the integers of that column as floats (4.0).
        return "" if math.isnan(value) else str(value).removesuffix(".0")
    return "" if value is None else str(value)


def _iter_values(dataset: Dataset, file_name: str, findings: Findings) -> Iterator[tuple[str, Any]]:
    """Yield the location and parsed value of each top-level item in a record file."""
    if file_name.lower().endswith(".parquet"):
        for number, row in enumerate(read_rows(dataset.open, file_name), 1):
            yield f"{file_name}, row {number}", row
    elif not _is_json_lines(dataset, file_name):
        content = parse_json(dataset.read(file_name))
        for number, value in enumerate(content if isinstance(content, list) else [content], 1):
            yield f"{file_name}, record {number}", value
    else:
        invalid_line_count = 0
        for location, line in _iter_lines(dataset, file_name):
            try:
                yield location, parse_json(line)
            except InputError as error:
                findings.problems.append(f"{location}: {error}")
                if (invalid_line_count := invalid_line_count + 1) == MAX_INVALID_LINES:
                    raise InputError(
                        f"reading stopped after {MAX_INVALID_LINES} invalid lines. Write one JSON "
                        "object per line"
                    ) from error


def _is_json_lines(dataset: Dataset, file_name: str) -> bool:
    """Return whether the file has one JSON value per line.

    The extension is not reliable. For example, Hugging Face's `to_json` writes JSON Lines to a
    `.json` file.
    """
    with dataset.open(file_name) as file:
        first_line = file.readline(MAX_JSON_BYTES)
    if file_name.lower().endswith(".jsonl"):
        return not first_line.removeprefix(codecs.BOM_UTF8).lstrip().startswith(b"[")
    try:
        return isinstance(parse_json(first_line), dict)
    except InputError:
        return False


def _iter_lines(dataset: Dataset, file_name: str) -> Iterator[tuple[str, str]]:
    """Yield the location and text of each non-blank line."""
    with dataset.open(file_name) as file, io.TextIOWrapper(file, "utf-8-sig") as text:
        for number, line in enumerate(iter(lambda: text.readline(MAX_JSON_BYTES), ""), 1):
            if len(line) == MAX_JSON_BYTES:
                raise InputError(f"line {number} is longer than {MAX_JSON_BYTES // 2**20} MiB")
            if line.strip():
                yield f"{file_name}, line {number}", line


class Fields:
    """Looks up values in records whose field names vary between datasets.

    `aliases` maps each field that a suite reads to the other names that a record may use for it.
    `overrides` is the user's `fields` option, if the suite has one, and replaces those names. Name
    matching ignores case, spaces and punctuation. The name `outer.inner` selects a field of a
    nested object.
    """

    def __init__(
        self, aliases: Mapping[str, Sequence[str]], overrides: Mapping[str, str] | None = None
    ) -> None:
        self._is_configurable = overrides is not None
        overrides = overrides or {}
        if unknown_fields := sorted(overrides.keys() - aliases.keys()):
            raise InputError(
                f"This suite reads no field called {unknown_fields[0]}. "
                f"Choose from: {', '.join(aliases)}."
            )
        self._overrides = overrides
        self._candidate_names = {
            field: [overrides[field]] if field in overrides else [field, *names]
            for field, names in aliases.items()
        }

    def get_required(self, record: Mapping[str, Any], field: str) -> Any:
        """Return the value of `field`, which may be None.

        Raises `RecurringError` if `record` lacks the field, so that the problem is reported once
        for all records.
        """
        value = self._find_value(record, field)
        if value is _MISSING:
            names = " or ".join(self._candidate_names[field])
            raise RecurringError(
                f"field {field}",
                f"it has no field called {names}. {self.format_hint(record, field)}",
            )
        return value

    def format_hint(self, record: Mapping[str, Any], field: str) -> str:
        """Describe the fields that `record` has, and how to select the one for `field`."""
        paths = list(_iter_field_paths(record))
        listed_paths = ", ".join(paths[:MAX_FIELDS_SHOWN]) + ", …" * (len(paths) > MAX_FIELDS_SHOWN)
        advice = f". Name the right one with --set fields.{field}=NAME" * self._is_configurable
        return f"Its fields are: {listed_paths or 'none'}{advice}"

    def get(self, record: Mapping[str, Any], field: str) -> Any:
        """Return the value of an optional `field`, or None if `record` lacks it.

        A field that the user named in `overrides` is required.
        """
        value = (
            self.get_required(record, field)
            if field in self._overrides
            else self._find_value(record, field)
        )
        return None if value is _MISSING else value

    def text(self, record: Mapping[str, Any], field: str, needed: bool = False) -> str:
        """Return a required text or numeric `field` as stripped text.

        A null value becomes the empty string. If `needed` is true, empty text raises `InputError`.
        """
        value = self.get_required(record, field)
        if not isinstance(value, str | int | float | None):
            raise RecurringError(f"text {field}", f"its {field} is not text")
        text = to_text(value).strip()
        if needed and not text:
            raise InputError(f"its {field} is empty")
        return text

    def get_optional_text(self, record: Mapping[str, Any], field: str) -> str:
        """Return an optional `field` as stripped text, or the empty string if it is absent."""
        return "" if self.get(record, field) is None else self.text(record, field)

    def _find_value(self, record: Mapping[str, Any], field: str) -> Any:
        """Return the first non-null value among the candidate names, else None or `_MISSING`."""
        fallback = _MISSING
        for name in self._candidate_names[field]:
            # In Parquet, every row has every column, so a null must not hide a later candidate.
            if (value := _get_by_path(record, name)) is None:
                fallback = None
            elif value is not _MISSING:
                return value
        return fallback


_MISSING = object()


def _get_by_path(record: Any, path: str) -> Any:
    """Return the value at a dotted `path`, or `_MISSING`."""
    if not isinstance(record, Mapping):
        return _MISSING
    if path in record:
        return record[path]
    outer, dot, inner = path.partition(".")
    normalized_name = normalize_name(outer)
    value = next(
        (record[key] for key in record if normalize_name(key) == normalized_name), _MISSING
    )
    return _get_by_path(value, inner) if dot else value


def _iter_field_paths(record: Mapping[str, Any]) -> Iterator[str]:
    for key, value in record.items():
        if isinstance(value, dict) and value:
            yield from (f"{key}.{inner}" for inner in value)
        else:
            yield key
