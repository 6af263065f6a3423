"""Prints messages, results and tables.

Results go to standard output, and progress goes to standard error.
"""

import re
import sys
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from rich import box, progress
from rich.cells import cell_len
from rich.console import Console
from rich.table import Table
from rich.text import Text

from scoring.common.progress import Progress
from scoring.report.formatting import (
    format_conditions,
    format_interval,
    format_metric,
    format_metric_title,
    format_not_computed_notes,
)

if TYPE_CHECKING:
    from scoring.pipeline.comparison import Comparison
    from scoring.results import Breakdown, Result

MAX_NOTES_SHOWN = 10
PROGRESS_LINE_COUNT = 10
"""The number of progress lines for each stage when the output is not a terminal."""

MAX_RICH_TABLE_ROWS = 100
"""The row limit for tables that Rich renders.

Rich takes more than 1 ms for each row, so longer tables are printed as aligned plain text.
"""

RANKING_COLUMNS = ("final", "interruption", "rejection", "total_delay_s", "delay_score")
SCENARIO_COLUMNS = {
    "success": "Success",
    "landed_rate": "Landed",
    "early_interrupt_rate": "Early",
    "stop_latency_s": "Stop",
    "response_latency_s": "Resp.",
    "first_response_latency_s": "First",
}
"""The column titles of the scenario table in duplex mode, by metric name."""

_CONTROL_CHARACTERS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def sanitize_text(text: str) -> str:
    """Replace the control characters in `text`.

    Names and logs are untrusted, and must not send escape sequences to the terminal.
    """
    return _CONTROL_CHARACTERS.sub("?", text)


def print_message(text: str, stderr: bool = False) -> None:
    """Print `text` with its control characters replaced."""
    print(sanitize_text(text), file=sys.stderr if stderr else sys.stdout, flush=True)


@contextmanager
def show_progress() -> Iterator[Progress]:
    """Yield a progress reporter that draws bars on a terminal, and prints log lines elsewhere."""
    console = Console(stderr=True)
    if not console.is_terminal:
        yield _create_progress_logger
        return
    columns = (
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TimeElapsedColumn(),
        progress.TimeRemainingColumn(),
    )
    # The refresh rate is low because drawing holds the GIL.
    with progress.Progress(*columns, console=console, transient=True, refresh_per_second=2) as bars:

        def start_stage(stage: str, step_count: int) -> Callable[[], None]:
            for task in bars.tasks:
                bars.update(task.id, visible=task.completed < (task.total or 0))
            return partial(bars.advance, bars.add_task(sanitize_text(stage)[:40], total=step_count))

        yield start_stage


def _create_progress_logger(stage: str, step_count: int) -> Callable[[], None]:
    completed_steps, steps_per_line = 0, max(10, step_count // PROGRESS_LINE_COUNT)

    def log_step() -> None:
        nonlocal completed_steps
        completed_steps += 1
        if completed_steps == step_count or completed_steps % steps_per_line == 0:
            print_message(f"{stage}: {completed_steps:,}/{step_count:,}", stderr=True)

    return log_step


def show_dataset_notes(notes: Sequence[str]) -> None:
    for note in notes[:MAX_NOTES_SHOWN]:
        print_message(f"Note: {note}", stderr=True)
    if len(notes) > MAX_NOTES_SHOWN:
        print_message(
            f"The result will list {len(notes) - MAX_NOTES_SHOWN:,} more notes.", stderr=True
        )


def show_result(result: Result, run_directory: Path, as_json: bool) -> None:
    if as_json:
        print(result.model_dump_json(indent=2))
        return
    provenance = result.provenance
    print_message(
        f"{provenance.agent} on {provenance.dataset}: {result.samples:,} samples, "
        f"{format_conditions(result)}"
    )
    if result.languages:
        breakdowns: dict[str, Breakdown] = (
            dict(result.languages) if len(result.languages) > 1 else {}
        )
        if result.other_rules:
            breakdowns[result.other_rules.rules] = result.other_rules
        print_table(
            ["", "Score", "95% interval", *breakdowns],
            (
                [
                    format_metric_title(name),
                    format_metric(name, value),
                    format_interval(name, result.intervals[name]),
                    *(
                        format_metric(name, breakdown.metrics.get(name))
                        for breakdown in breakdowns.values()
                    ),
                ]
                for name, value in result.metrics.items()
            ),
        )
        _show_scenarios(result)
    for status, count in result.statuses.items():
        if status != "ok":
            print_message(f"{count:,} failed with status {status}. {result.fault_messages[status]}")
    if result.fault_messages and (run_directory / "logs").exists():
        print_message(f"The agent's logs: {run_directory / 'logs'}")
    for note in (*result.notes, *format_not_computed_notes(result.not_computed)):
        print_message(note)
    print_message(f"Report: {run_directory / 'report.html'}")


def _show_scenarios(result: Result) -> None:
    is_duplex, rows = result.provenance.mode == "duplex", []
    for name, scores in result.scenarios.items():
        primary_metric = next(iter(scores.metrics))
        metric_names = SCENARIO_COLUMNS if is_duplex else [primary_metric]
        cells = [format_metric(key, scores.metrics[key]) for key in metric_names]
        if not is_duplex:
            cells += [
                format_interval(primary_metric, scores.intervals[primary_metric]),
                format_metric_title(primary_metric),
            ]
        if scores.samples:
            rows.append([name, f"{scores.samples:,}", *cells])
    columns = SCENARIO_COLUMNS.values() if is_duplex else ["Score", "95% interval", "Measure"]
    print_table(["Scenario", "n", *columns], rows)


def show_ranking(
    ranked: Sequence[Mapping[str, Any]],
    name_column_title: str,
    columns: Sequence[str] = RANKING_COLUMNS,
) -> None:
    print_table(
        [name_column_title, *map(format_metric_title, columns)],
        (
            [
                f"{row['rank']:>2}  {row['team']}",
                *(format_metric(key, row[key]) for key in columns),
            ]
            for row in ranked
        ),
    )


def show_comparison(comparison: Comparison, first: Path, second: Path) -> None:
    print_message(f"A is {first} and B is {second}, paired on {comparison.samples:,} samples.")
    print_table(
        ["", "A", "B", "B - A", "95% interval", "p", ""],
        (
            [
                format_metric_title(metric_difference.metric)
                if metric_difference.scope == "total"
                else f"{metric_difference.scope} {metric_difference.metric}",
                *(
                    format_metric(metric_difference.metric, value)
                    for value in (
                        metric_difference.first,
                        metric_difference.second,
                        metric_difference.difference,
                    )
                ),
                format_interval(metric_difference.metric, metric_difference.interval),
                "–" if metric_difference.p_value is None else f"{metric_difference.p_value:.3f}",
                "*" if metric_difference.differs else "",
            ]
            for metric_difference in comparison.differences
        ),
    )
    print_message(
        {
            True: "The runs differ significantly.",
            False: "The overall difference is not statistically significant.",
            None: "A final score is unknown, so the runs cannot be compared overall.",
        }[comparison.differs]
        + " * marks each difference that is significant at the 5% level."
    )
    print_message(
        f"Only A succeeds on {len(comparison.only_first_succeeds):,} samples and only B on "
        f"{len(comparison.only_second_succeeds):,}. --json lists them."
    )
    for note in comparison.notes:
        print_message(note)


def print_table(
    header: Sequence[str], rows: Iterable[Sequence[str]], left_columns: Container[int] = (0,)
) -> None:
    """Print a table.

    The columns whose indices are in `left_columns` are left-aligned, and the others are
    right-aligned.
    """
    titles, *body_rows = ([sanitize_text(cell) for cell in row] for row in (header, *rows))
    if len(body_rows) > MAX_RICH_TABLE_ROWS:
        print_message("\n".join(_align_columns([titles, *body_rows], left_columns)))
        return
    rich_table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for column_index, title in enumerate(titles):
        justify: Literal["left", "right"] = "left" if column_index in left_columns else "right"
        rich_table.add_column(Text(title), justify=justify, overflow="fold")
    for body_row in body_rows:
        rich_table.add_row(*map(Text, body_row))
    Console().print(rich_table)


def _align_columns(lines: Sequence[Sequence[str]], left_columns: Container[int]) -> Iterator[str]:
    widths = [max(map(cell_len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        paddings = (
            " " * (width - cell_len(cell)) for width, cell in zip(widths, line, strict=True)
        )
        cells = enumerate(zip(line, paddings, strict=True))
        yield "  ".join(
            cell + padding if column_index in left_columns else padding + cell
            for column_index, (cell, padding) in cells
        ).rstrip()
