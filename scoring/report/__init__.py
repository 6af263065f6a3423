"""Writes `report.html`, a single page that works offline.

The page plays the recordings in its own directory. Jinja, numpy and pydantic are imported only when
a page is written, because the client commands import this package for its `formatting` module and
must start quickly.
"""

import base64
import json
import zlib
from collections.abc import Iterable, Iterator, Sequence
from itertools import batched
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from scoring.results import Record, Result

BATCH_SIZE = 500
"""The number of rows in a batch.

The first batch is plain JSON that the page shows immediately, and the page decompresses the other
batches afterwards.
"""
COMPRESSION_LEVEL = 3
"""The zlib level. The default level takes twice as long, and its output is only a tenth smaller."""


def write_report(output_directory: Path, result: Result, rows: Iterable[Record]) -> None:
    """Write `report.html` to `output_directory`. `rows` is iterated once, in batches."""
    from scoring.report.pages import write_html
    from scoring.report.plots import render_figure

    batches = _iter_batches(rows)
    samples, compressed_batches = next(batches, []), map(_compress_batch, batches)
    write_html(
        "report.html",
        output_directory,
        result=result,
        samples=samples,
        compressed_batches=compressed_batches,
        render_figure=render_figure,
    )


def write_overview(
    output_directory: Path, ranked: Sequence[tuple[int, str, Result]], note: str
) -> None:
    """Write a page that ranks several runs.

    Each item of `ranked` has a rank, an agent name and a result. The run of each agent is in the
    subdirectory with the agent's name.
    """
    from scoring.report.pages import write_html

    write_html("overview.html", output_directory, ranked=ranked, note=note)


def _iter_batches(rows: Iterable[Record]) -> Iterator[list[Record]]:
    # Null values are omitted, because the page treats a missing value as unknown.
    compact_rows = ({key: value for key, value in row.items() if value is not None} for row in rows)
    return map(list, batched(compact_rows, BATCH_SIZE, strict=False))


def _compress_batch(batch: list[Record]) -> str:
    text = json.dumps(batch, ensure_ascii=False, separators=(",", ":"))
    return base64.b64encode(zlib.compress(text.encode(), COMPRESSION_LEVEL)).decode()
