"""The commands that create an agent project, and check an agent before it is submitted."""

import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from typer import Argument, Exit, Option

from orchestrator.cli import options
from orchestrator.cli.remote import create_client, print_response
from scoring.common.enums import Modes

if TYPE_CHECKING:
    from orchestrator.agent_check.results import AgentCheckReport

START_TIMEOUT_S, URL_START_TIMEOUT_S = 25.0, 3.0
"""The default startup timeouts. They are short, so that a check finishes within a minute."""

OUTCOME_STYLES = {"ok": "green", "warning": "yellow", "failed": "bold red", "skipped": "dim"}


def init_project(
    project_directory: Annotated[
        Path, Argument(metavar="DIR", help="The directory for the new project.")
    ],
    language: Annotated[
        Literal["python", "javascript"], Option(help="The agent's programming language.")
    ] = "python",
) -> None:
    """Create a minimal agent project with a Dockerfile."""
    from orchestrator.cli.output.terminal import print_message
    from orchestrator.scaffold import write_project

    file_names = write_project(project_directory, language)
    print_message(
        f"Wrote {', '.join(file_names)} to {project_directory}. Next:\n"
        f"  docker build --platform linux/amd64 -t agent:v1 {shlex.quote(str(project_directory))}\n"
        "  arena check --image agent:v1"
    )


def check_agent(
    url: options.AgentUrl = None,
    image: options.AgentImage = None,
    command: options.AgentCommand = None,
    protocol: options.AgentProtocol = None,
    port: options.AgentPort = None,
    mode: Annotated[
        Modes | None,
        Option(
            help="The mode that must pass. The default is the round's mode. Without a round, "
            "duplex must pass and turns is also tested."
        ),
    ] = None,
    round_id: options.OptionalRound = None,
    gpus: options.Gpus = 0,
    cpus: Annotated[
        float | None,
        Option(
            min=0.1,
            metavar="N",
            help="The number of CPU cores. The default is the round's limit, or else 8.",
        ),
    ] = None,
    memory_gb: Annotated[
        float | None,
        Option(
            min=0.01,
            metavar="GIB",
            help="The memory limit. The default is the round's limit, or else 32.",
        ),
    ] = None,
    start_timeout: Annotated[
        float | None,
        Option(
            min=0.1,
            metavar="SECONDS",
            help="The time limit for the agent to accept connections. The default is the round's "
            "limit, or else 25, or 3 with --url.",
        ),
    ] = None,
    out: Annotated[
        Path | None,
        Option(metavar="DIR", help="Save the recordings and the agent's log in this directory."),
    ] = None,
    as_json: options.AsJson = False,
) -> None:
    """Test an agent as a round would, in under a minute, and suggest a fix for each problem."""
    options.check_agent_options(url, image, command, gpus)

    from orchestrator.agent_check import runner
    from orchestrator.cli.output.terminal import print_message
    from orchestrator.runs import agent_factory
    from orchestrator.runs.supervisor import SupervisorConfig
    from orchestrator.sandboxes.interface import GIB, Resources
    from orchestrator.sandboxes.remote import redact_url

    limits = {"cpus": Resources.cpus, "memory_gb": Resources.memory_bytes / GIB}
    limits["start_timeout_s"], session_count = URL_START_TIMEOUT_S if url else START_TIMEOUT_S, 1
    if round_id:
        with create_client() as client:
            round_ = client.get(f"/rounds/{round_id}")
        limits, session_count = round_["resources"], round_["sessions_per_container"]
        mode = mode or round_["mode"]
    memory_bytes = round((memory_gb or limits["memory_gb"]) * GIB)
    supervisor_config = SupervisorConfig(
        Resources(gpus=gpus, cpus=cpus or limits["cpus"], memory_bytes=memory_bytes),
        start_timeout or limits["start_timeout_s"],
    )
    name = redact_url(url) if url else image or command or ""
    print_message(f"Checking {name}", stderr=True)
    report = runner.check_agent(
        name,
        lambda: agent_factory.resolve_agent(url, image, command, out or Path(), protocol, port),
        supervisor_config,
        mode,
        out,
        session_count,
    )
    print_response(report.model_dump(mode="json"), as_json, lambda _: _print_report(report))
    raise Exit(0 if report.passed else 1)


def _print_report(report: AgentCheckReport) -> None:
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    from orchestrator.cli.output.terminal import print_message, sanitize_text

    grid = Table.grid(padding=(0, 2))
    for overflow in ("ignore", "ignore", "fold"):
        grid.add_column(overflow=overflow, no_wrap=overflow == "ignore")
    for finding in report.findings:
        description = f"{finding.detail}\nFix: {finding.cure}" if finding.cure else finding.detail
        outcome = Text(finding.outcome, OUTCOME_STYLES[finding.outcome])
        grid.add_row(outcome, finding.check.replace("_", " "), Text(sanitize_text(description)))
    Console().print(grid)
    if report.log_tail and not report.passed:
        print_message("\n  ".join(["\nThe last lines of the agent's log:", *report.log_tail]))
    warning_count = sum(finding.outcome == "warning" for finding in report.findings)
    verdict = (
        "The agent is ready to submit" if report.passed else "The agent is not ready to submit"
    )
    print_message(
        f"\n{verdict}{f', with warnings: {warning_count}' * (report.passed and warning_count > 0)}."
    )
