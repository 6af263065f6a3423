"""The report of `arena check`: an outcome, a cause and a remediation for each topic."""

import re
import tomllib
from enum import StrEnum
from functools import cache
from pathlib import Path
from typing import Literal

from pydantic import BaseModel

MAX_LOG_LINE_LENGTH = 200
"""The maximum number of characters that the report quotes from one line of the agent's log."""


class CheckTopic(StrEnum):
    """The subjects that are checked, in the order of the report."""

    IMAGE = "image"
    START = "start"
    NETWORK = "network"
    ROOT = "root"
    WRITABLE_PATHS = "writable_paths"
    HANDSHAKE = "handshake"
    GREETING = "greeting"
    SESSIONS = "sessions"
    ANSWER = "answer"
    SAMPLE_RATE = "sample_rate"
    YIELDING = "yielding"
    REAL_TIME = "real_time"
    TURNS = "turns"


class CheckOutcome(StrEnum):
    OK = "ok"
    WARNING = "warning"
    """The problem can lower the agent's score."""
    FAILED = "failed"
    """A round would reject the image or fail its samples."""
    SKIPPED = "skipped"


class AgentCheckResult(BaseModel, frozen=True):
    """The result for one topic. Field names are keys in the output of `arena check --json`."""

    check: CheckTopic
    outcome: CheckOutcome
    detail: str
    cause: str | None = None
    """The key of the problem in causes.toml, or None if there is no problem."""
    cure: str | None = None
    """The remediation that causes.toml gives for `cause`."""


class AgentCheckReport(BaseModel, frozen=True):
    """The complete output of `arena check --json`."""

    format: Literal[1] = 1
    agent: str
    passed: bool
    findings: list[AgentCheckResult]
    """One result for each `CheckTopic`, in order."""
    log_tail: list[str]


def create_ok_result(topic: CheckTopic, detail: str) -> AgentCheckResult:
    return AgentCheckResult(check=topic, outcome=CheckOutcome.OK, detail=detail)


def create_skipped_result(topic: CheckTopic, detail: str) -> AgentCheckResult:
    return AgentCheckResult(check=topic, outcome=CheckOutcome.SKIPPED, detail=detail)


def create_problem_result(
    topic: CheckTopic, cause: str, detail: str, *, fatal: bool
) -> AgentCheckResult:
    """Return a failure if `fatal` is set and a warning otherwise, with the remediation
    for `cause`.
    """
    outcome = CheckOutcome.FAILED if fatal else CheckOutcome.WARNING
    remediation = _load_causes()[cause]["remediation"]
    return AgentCheckResult(
        check=topic, outcome=outcome, detail=detail, cause=cause, cure=remediation
    )


def find_log_evidence(cause: str, log: str) -> str | None:
    """Return a sentence that quotes the last line of `log` that indicates `cause`, or None."""
    log_pattern = re.compile(_load_causes()[cause]["log_pattern"])
    line = next(filter(log_pattern.search, reversed(log.splitlines())), None)
    return line and f"The agent's log contains: {line.strip()[:MAX_LOG_LINE_LENGTH]}"


@cache
def _load_causes() -> dict[str, dict[str, str]]:
    return tomllib.loads(Path(__file__).with_name("causes.toml").read_text("utf-8"))
