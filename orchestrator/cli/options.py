"""Typer options and arguments that several commands share."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, BadParameter, Option

from duplex_sim.adapters.connection_config import WireProtocol
from duplex_sim.errors import InputError
from scoring.common.enums import Rules

_AGENT_PANEL, _SANDBOX_PANEL, _SCORING_PANEL = "Agent (give one)", "Sandbox", "Scoring"


def check_agent_options(url: str | None, image: str | None, command: str | None, gpus: int) -> None:
    """Raise `InputError` unless exactly one agent is specified and `gpus` is valid for it."""
    if sum(value is not None for value in (url, image, command)) != 1:
        raise InputError("Specify the agent with exactly one of --url, --image and --command.")
    if gpus and image is None:
        raise InputError("--gpus applies only to --image. Other agents select their own GPUs.")


def _validate_round_id(value: str | None) -> str | None:
    """Reject a round ID that is unsafe in a URL path.

    A slash or a question mark in it would address another route.
    """
    if value is not None and not re.fullmatch(r"[a-z0-9-]+", value):
        raise BadParameter(
            f"The round ID {value!r} may contain only a-z, 0-9 and hyphens. See arena round list."
        )
    return value


RoundId = Annotated[
    str, Argument(metavar="ROUND", callback=_validate_round_id, help="The round's ID.")
]
RequiredRound = Annotated[
    str, Option("--round", metavar="ID", callback=_validate_round_id, help="The round's ID.")
]
OptionalRound = Annotated[
    str | None, Option("--round", metavar="ID", callback=_validate_round_id, help="The round's ID.")
]
SubmissionId = Annotated[int, Argument(metavar="ID", min=1, help="The submission's ID.")]
DisqualificationReason = Annotated[
    str, Option(metavar="TEXT", help="The reason, which the team can see.")
]
ListLimit = Annotated[
    int, Option(min=1, max=1000, metavar="N", help="The maximum number of items to list.")
]
BeforeId = Annotated[
    int | None, Option(min=1, metavar="ID", help="List only items older than this ID.")
]

DatasetPath = Annotated[
    str,
    Argument(
        metavar="DATASET", help="A directory, zip or file, hf://OWNER/NAME, or example:SUITE."
    ),
]
RunPath = Annotated[Path, Argument(metavar="RUN_DIR", help="A run directory.")]
OutputDirectory = Annotated[
    Path,
    Option(metavar="DIR", help="The run directory. Repeat the same command to resume the run."),
]
SuiteName = Annotated[
    str | None,
    Option(metavar="NAME", help="The suite. By default, it is detected from the dataset's layout."),
]
AsJson = Annotated[bool, Option("--json", help="Print JSON instead of tables.")]

AgentUrl = Annotated[
    str | None,
    Option(
        metavar="WS",
        help="The WebSocket URL of a running agent. Its API key is read from $ARENA_AGENT_API_KEY.",
        rich_help_panel=_AGENT_PANEL,
    ),
]
AgentImage = Annotated[
    str | None,
    Option(
        metavar="REF_OR_ARCHIVE",
        help="A Docker image to run in a sandbox.",
        rich_help_panel=_AGENT_PANEL,
    ),
]
AgentCommand = Annotated[
    str | None,
    Option(
        metavar="CMD",
        help="A local program to run, without a sandbox.",
        rich_help_panel=_AGENT_PANEL,
    ),
]
AgentProtocol = Annotated[
    WireProtocol | None,
    Option(
        help="The agent's protocol. The default is the image's label, or else arena.",
        rich_help_panel=_AGENT_PANEL,
    ),
]
AgentPort = Annotated[
    int | None,
    Option(
        min=1,
        max=65535,
        metavar="N",
        help="The port on which the image or command listens. The default depends on the protocol.",
        rich_help_panel=_AGENT_PANEL,
    ),
]
Gpus = Annotated[
    int,
    Option(
        min=0,
        metavar="N",
        help="The number of GPUs for the container.",
        rich_help_panel=_SANDBOX_PANEL,
    ),
]
Cpus = Annotated[
    float,
    Option(
        min=0.1,
        metavar="N",
        help="The number of CPU cores for the container.",
        rich_help_panel=_SANDBOX_PANEL,
    ),
]
MemoryGb = Annotated[
    float,
    Option(
        min=0.01,
        metavar="GIB",
        help="The memory limit of the container.",
        rich_help_panel=_SANDBOX_PANEL,
    ),
]
StartTimeout = Annotated[
    float | None,
    Option(
        min=0.1,
        metavar="SECONDS",
        help="The time limit for the agent to accept connections. The default is 120, or 10 with "
        "--url.",
        rich_help_panel=_SANDBOX_PANEL,
    ),
]

Assignments = Annotated[
    list[str] | None,
    Option(
        "--set",
        metavar="NAME=VALUE",
        help="Set a suite option. Repeat the flag to set several.",
        rich_help_panel=_SCORING_PANEL,
    ),
]
RuleSet = Annotated[
    Rules | None, Option(help="The rule set. The default is arena.", rich_help_panel=_SCORING_PANEL)
]
BothRules = Annotated[
    bool | None,
    Option(
        help="Also score with the other rule set, and show the differences.",
        rich_help_panel=_SCORING_PANEL,
    ),
]
Anchors = Annotated[
    tuple[float, float] | None,
    Option(
        "--delay-anchors",
        metavar="FASTEST BASELINE",
        help="The total delays, in seconds, that score 100 and 60. The default is 0.624 2.531.",
        rich_help_panel=_SCORING_PANEL,
    ),
]
JudgeUrl = Annotated[
    str | None,
    Option(
        metavar="URL",
        help="The base URL of an OpenAI-compatible judge, ending in /v1. Its API key is read from "
        "$ARENA_JUDGE_API_KEY.",
        rich_help_panel=_SCORING_PANEL,
    ),
]
JudgeModel = Annotated[
    str | None, Option(metavar="NAME", help="The judge's model.", rich_help_panel=_SCORING_PANEL)
]
JudgeConcurrency = Annotated[
    int | None,
    Option(
        metavar="N",
        help="The number of concurrent judge requests. The default is 8.",
        rich_help_panel=_SCORING_PANEL,
    ),
]
AsrModel = Annotated[
    str | None,
    Option(
        metavar="NAME",
        help="A faster-whisper model name or directory, or the model name at --asr-url.",
        rich_help_panel=_SCORING_PANEL,
    ),
]
AsrUrl = Annotated[
    str | None,
    Option(
        metavar="URL",
        help="The base URL of an OpenAI-compatible ASR endpoint. Its API key is read from "
        "$ARENA_ASR_API_KEY.",
        rich_help_panel=_SCORING_PANEL,
    ),
]
AsrDevice = Annotated[
    Literal["auto", "cpu", "cuda"] | None,
    Option(help="The device on which Whisper runs.", rich_help_panel=_SCORING_PANEL),
]


@dataclass(frozen=True)
class ScoringFlags:
    """The scoring options that `evaluate`, `score` and `rescore` share."""

    assignments: Assignments = None
    rules: RuleSet = None
    both_rules: BothRules = None
    anchors: Anchors = None
    judge_url: JudgeUrl = None
    judge_model: JudgeModel = None
    judge_concurrency: JudgeConcurrency = None
    asr_model: AsrModel = None
    asr_url: AsrUrl = None
    asr_device: AsrDevice = None
