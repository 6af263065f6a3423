"""Tolerant parsing of CSV and xlsx tables, and writing of CSV, xlsx and Parquet."""

import csv
import io
import json
import math
import re
import warnings
import zipfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

from duplex_sim.atomic_write import write_atomically
from duplex_sim.errors import InputError
from scoring.common.text_normalization import normalize_nfkc
from scoring.dataset import normalize_name
from scoring.records import to_text

MAX_TABLE_BYTES = 16 * 2**20
MAX_UNCOMPRESSED_BYTES = 64 * 2**20
"""The limit for a decompressed workbook, which fits over 100,000 rows of 12 cells."""
MAX_SHEET_ROWS, MAX_SHEET_COLUMNS = 2**20, 256
MAX_SHEET_CELLS = 20_000_000
"""The maximum number of cells in a sheet, which bounds the time to read a sparse sheet.

One cell in the last column takes a few bytes, but is read as a row of 16,384 cells.
"""
SEPARATORS = ",;\t|"
MAX_HEADER_SEARCH_LINES = 50
"""The header is searched for in this many lines, so that it can follow a title."""
MISSING_VALUES = {"", "-", "–", "—", "na", "n/a", "#n/a", "nan", "null", "none"}

_FORMULA_START = re.compile(r"(^\s*+|[;\t] *+)(?=[=+@-])")
"""Matches each position where a spreadsheet program could start a formula, for any separator."""
_FORMULA_ESCAPE = re.compile(r"(^|[;\t] *+)'(?=[=+@-])")
"""Matches the apostrophe that `format_csv` inserts to escape a formula."""

type Rows = dict[int, dict[str, str]]
"""The rows of a table by line number. Each row maps column names to cell text."""
type _NumberedLines = Iterator[tuple[int, list[str]]]


class _NoHeaderError(Exception):
    """No line is a complete header. `missing` has the columns that the closest line lacks."""

    def __init__(self, missing: list[str]) -> None:
        self.missing = missing


def read_table(path: Path, columns: Sequence[str], optional: Sequence[str] = ()) -> Rows:
    """Return the named columns of each non-empty row of the CSV or xlsx file at `path`.

    An `optional` column that is not in the header is empty in every row.
    """
    return parse_table(read_table_bytes(path), str(path), columns, optional)


def read_table_bytes(path: Path) -> bytes:
    """Return the content of `path`, or raise `InputError` if it is unreadable or too large."""
    try:
        with path.open("rb") as file:
            content = file.read(MAX_TABLE_BYTES + 1)
    except OSError as error:
        raise InputError(f"{path} cannot be read ({error.strerror}).") from error
    if len(content) > MAX_TABLE_BYTES:
        raise InputError(f"{path} is larger than {MAX_TABLE_BYTES // 2**20} MiB.")
    return content


def parse_table(
    content: bytes, name: str, columns: Sequence[str], optional: Sequence[str] = ()
) -> Rows:
    """Parse CSV or xlsx `content` like `read_table`. `name` identifies it in error messages."""
    is_workbook = content.startswith(b"PK\x03\x04")
    tables, missing = [], list(columns)
    try:
        for lines in (
            _parse_sheets(content, name) if is_workbook else _parse_csv_candidates(content)
        ):
            try:
                tables.append(_extract_rows(name, lines, columns, optional))
            except _NoHeaderError as error:
                missing = min(missing, error.missing, key=len)
            if tables and not is_workbook:
                break
    except UnicodeDecodeError as error:
        raise InputError(f"{name} is not UTF-8 text. Save it as CSV in UTF-8, or xlsx.") from error
    except csv.Error as error:
        raise InputError(f"{name} is not a CSV table ({error}).") from error
    if not tables:
        names = ", ".join(missing)
        raise InputError(f"{name} has no column for {names}. It needs: {', '.join(columns)}.")
    if sum(map(bool, tables)) > 1:
        raise InputError(
            f"{name} has a matching table on several sheets. Put all the rows on one sheet."
        )
    return max(tables, key=len)


def _parse_csv_candidates(content: bytes) -> Iterator[_NumberedLines]:
    """Return one lazy parse of the CSV `content` for each of `SEPARATORS`."""

    def parse_lines(separator: str) -> _NumberedLines:
        lines = io.StringIO(content.decode("utf-8-sig"), newline="").readlines()
        create_reader = partial(csv.reader, delimiter=separator, skipinitialspace=True)
        reader, start = create_reader(lines), 0
        for cells in reader:
            if reader.line_num > start + 1:
                # An unclosed quote would otherwise merge all following rows into one cell.
                try:
                    next(create_reader(lines[start : reader.line_num], strict=True))
                except csv.Error as error:
                    raise csv.Error(f"a quote on line {start + 1} is not closed") from error
            yield (start := reader.line_num), cells

    return map(parse_lines, SEPARATORS)


def _parse_sheets(content: bytes, name: str) -> list[_NumberedLines]:
    """Return the numbered rows of each sheet in the xlsx `content`."""
    import openpyxl  # openpyxl is slow to import.

    def number_rows(rows: Iterable[Sequence[Any]]) -> _NumberedLines:
        non_empty_rows, cell_count = [], 0
        for line, row in enumerate(islice(rows, MAX_SHEET_ROWS), 1):
            if (cell_count := cell_count + len(row)) > MAX_SHEET_CELLS:
                raise ValueError(f"a sheet spans more than {MAX_SHEET_CELLS:,} cells")
            if row:
                non_empty_rows.append((line, list(map(to_text, row[:MAX_SHEET_COLUMNS]))))
        # The rows are padded to equal width, so that cells beside the table are accepted. Unlike in
        # CSV, such a cell cannot be part of a split value.
        width = max((len(cells) for _, cells in non_empty_rows), default=0)
        return ((line, cells + [""] * (width - len(cells))) for line, cells in non_empty_rows)

    try:
        with zipfile.ZipFile(io.BytesIO(content)) as archive, warnings.catch_warnings():
            warnings.simplefilter("ignore")  # The warnings concern styles, which are not read.
            if sum(member.file_size for member in archive.infolist()) > MAX_UNCOMPRESSED_BYTES:
                raise ValueError(
                    f"the workbook decompresses to more than {MAX_UNCOMPRESSED_BYTES // 2**20} MiB"
                )
            sheets: Any = openpyxl.load_workbook(io.BytesIO(content), True, data_only=True)
            for sheet in sheets:
                sheet.reset_dimensions()  # Some programs write incorrect dimensions.
            return [number_rows(sheet.iter_rows(values_only=True)) for sheet in sheets]
    except Exception as error:  # A damaged workbook can raise almost any exception type.
        raise InputError(f"{name} cannot be read as xlsx ({error}). Save it as CSV.") from error


def _extract_rows(
    name: str, lines: _NumberedLines, columns: Sequence[str], optional: Sequence[str]
) -> Rows:
    """Find the header in `lines` and return the rows after it, skipping repeated headers."""
    missing, header = list(columns), []
    # With the wrong separator, valid quotes cause parse errors.
    with suppress(csv.Error):
        for _, cells in islice(lines, MAX_HEADER_SEARCH_LINES):
            header = [normalize_name(cell) for cell in cells]
            absent = [column for column in columns if normalize_name(column) not in header]
            if not (missing := min(missing, absent, key=len)):
                break
    if missing:
        raise _NoHeaderError(missing)
    normalized_names = {column: normalize_name(column) for column in (*columns, *optional)}
    if duplicates := [
        column for column, normalized in normalized_names.items() if header.count(normalized) > 1
    ]:
        raise InputError(f"{name} has two columns called {duplicates[0]}.")
    rows = {}
    for line, cells in lines:
        if any(cell.strip() for cell in cells[len(header) :]):
            raise InputError(
                f"{name}, line {line}: the row has more cells than the header. Put quotes around "
                "values that contain the separator."
            )
        cells_by_name = dict(zip(header, cells, strict=False))
        row = {
            column: _unescape_formula(cells_by_name.get(normalized, ""))
            for column, normalized in normalized_names.items()
        }
        if any(row.values()) and any(
            normalize_name(row[column]) != normalized_names[column] for column in columns
        ):
            rows[line] = row
    return rows


def _unescape_formula(cell: str) -> str:
    """Strip `cell` and remove the apostrophe with which `format_csv` escapes a formula."""
    return _FORMULA_ESCAPE.sub(r"\1", cell.strip())


def parse_number(cell: str) -> float:
    """Parse `cell` as a number, or return NaN if it is one of `MISSING_VALUES`.

    Values are assumed to be below 1,000, so a comma is always a decimal separator.
    """
    if cell.lower() in MISSING_VALUES:
        return math.nan
    try:
        number = float(normalize_nfkc(cell).removesuffix("%").replace(",", "."))
    except ValueError:
        number = math.nan
    if not math.isfinite(number):
        raise InputError(f"{cell[:80]!r} is not a number")
    return number


def format_csv(rows: Sequence[Mapping[str, Any]]) -> bytes:
    """Return `rows` as UTF-8 CSV with formulas escaped.

    It has a byte order mark, without which Excel decodes Mandarin incorrectly.
    """
    text = io.StringIO(newline="")
    writer = csv.DictWriter(text, _collect_columns(rows))
    writer.writeheader()
    writer.writerows({key: _format_csv_cell(value) for key, value in row.items()} for row in rows)
    return text.getvalue().encode("utf-8-sig")


def format_xlsx(rows: Sequence[Mapping[str, Any]]) -> bytes:
    """Return `rows` as an xlsx workbook in which no text is interpreted as a formula."""
    import openpyxl  # openpyxl is slow to import.
    from openpyxl.cell.cell import ILLEGAL_CHARACTERS_RE, WriteOnlyCell

    workbook, content = openpyxl.Workbook(write_only=True), io.BytesIO()
    sheet, columns = workbook.create_sheet(), _collect_columns(rows)

    def create_literal_cell(value: object) -> object:
        if not isinstance(value, str):
            return value
        cell = WriteOnlyCell(sheet, ILLEGAL_CHARACTERS_RE.sub("", value))
        cell.data_type = "s"  # Otherwise, text that starts with = becomes a formula.
        return cell

    sheet.append([create_literal_cell(column) for column in columns])
    for row in rows:
        sheet.append([create_literal_cell(row.get(column)) for column in columns])
    workbook.save(content)
    return content.getvalue()


def _collect_columns(rows: Sequence[Mapping[str, Any]]) -> list[str]:
    return list(dict.fromkeys(key for row in rows for key in row))


def write_csv(path: Path, rows: Sequence[Mapping[str, Any]]) -> None:
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(format_csv(rows))


def _format_csv_cell(value: object) -> object:
    """Return `value` for a CSV cell, with lists and dicts as JSON and with formulas escaped."""
    text = json.dumps(value, ensure_ascii=False) if isinstance(value, list | dict) else value
    return _FORMULA_START.sub(r"\1'", text) if isinstance(text, str) else text


def write_parquet(path: Path, rows: Sequence[Mapping[str, Any]]) -> None:
    import pyarrow.parquet  # PyArrow is slow to import.

    columns = {column: [row.get(column) for row in rows] for column in _collect_columns(rows)}
    with write_atomically(path) as temporary_path:
        pyarrow.parquet.write_table(pyarrow.table(columns), temporary_path)
