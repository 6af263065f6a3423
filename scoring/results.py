"""The schemas of `result.json` and `samples.jsonl`, and functions to write and read them."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, JsonValue, ValidationError

from duplex_sim.atomic_write import write_atomically, write_text_atomically
from duplex_sim.errors import InputError
from scoring.common.delay_anchors import DelayAnchors
from scoring.common.enums import Modes, Rules
from scoring.figures import Figure
from scoring.statistics import Interval

type Record = dict[str, Any]
"""One row of `samples.jsonl`, or a set of fields for such a row."""


class Scores(BaseModel):
    """The metrics of a set of samples."""

    samples: int
    """The number of samples."""
    metrics: dict[str, float | None]
    """The value of each metric, with the primary metric first. None means unknown."""
    intervals: dict[str, Interval | None]
    """The 95% confidence interval of each metric."""
    coverage: dict[str, int]
    """The number of samples that have a value for each measure."""


class Breakdown(Scores):
    """The metrics of a set of samples, in total and for each scenario."""

    scenarios: dict[str, Scores]


class OtherRules(Breakdown):
    """The metrics under the second rule set, in a run that is scored with `--both-rules`."""

    rules: Rules
    changed_verdicts: int
    """The number of samples whose `success` differs between the two rule sets."""


class Provenance(BaseModel):
    """The agent, dataset, settings and hardware that produced a result."""

    version: str
    started: str
    agent: str
    image_digest: str | None
    protocol: str = "arena"
    mode: Modes = "duplex"
    dataset: str
    dataset_hash: str
    rules: Rules
    anchors: DelayAnchors
    judge: str
    transcriber: str | None
    timing: str
    seed: int
    stress: str | None = None
    options: dict[str, JsonValue] = {}
    resources: dict[str, JsonValue] | None
    hardware: dict[str, JsonValue]


class Sessions(BaseModel):
    """Duration and timing statistics of all sessions, including those of clean files."""

    count: int
    total_s: float
    replays: int
    """The number of sessions that were repeated because the simulator ran late."""
    late_p99_s: float | None
    """The highest 99th percentile of frame lateness in any session."""
    late_max_s: float | None
    """The maximum frame lateness in any session."""


class Result(Breakdown):
    """The content of `result.json`."""

    format: Literal[1] = 1
    suite: str
    statuses: dict[str, int]
    """The number of samples with each status."""
    fault_messages: dict[str, str]
    """One example message for each status other than `ok`."""
    languages: dict[str, Breakdown]
    other_rules: OtherRules | None
    notes: list[str]
    not_computed: dict[str, str] = {}
    """Maps the name of each metric that could not be computed to the reason."""
    figures: list[Figure] = []
    dataset_notes: list[str] = []
    sessions: Sessions
    provenance: Provenance


def write_results(run_directory: Path, result: Result, rows: Iterable[Record]) -> None:
    """Write `samples.jsonl` and then `result.json`, whose presence marks a finished run."""
    with (
        write_atomically(run_directory / "samples.jsonl") as temporary_path,
        temporary_path.open("w", encoding="utf-8") as file,
    ):
        for row in rows:
            file.write(json.dumps(row, ensure_ascii=False) + "\n")
    write_text_atomically(run_directory / "result.json", result.model_dump_json(indent=2) + "\n")


def read_results(run_directory: Path) -> tuple[Result, list[Record]]:
    """Return the result and the sample rows of the finished run in `run_directory`."""
    try:
        result = Result.model_validate_json((run_directory / "result.json").read_bytes())
        with (run_directory / "samples.jsonl").open("rb") as file:
            return result, [json.loads(line) for line in file]
    except (FileNotFoundError, NotADirectoryError) as error:
        raise InputError(
            f"{run_directory} contains no finished run: it has no {Path(error.filename).name}."
        ) from error
    except (ValidationError, ValueError) as error:
        raise InputError(
            f"The results in {run_directory} are damaged, or come from a newer Duplex Arena."
        ) from error
