"""The commands for rounds, leaderboards, the job queue and the audit log."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from duplex_sim.errors import InputError
from orchestrator.cli.commands import listening
from orchestrator.cli.options import AsJson, BeforeId, ListLimit, RoundId
from orchestrator.cli.remote import create_client, print_response

round_commands = typer.Typer(
    help="Show rounds and leaderboards. Organisers can also manage them.", no_args_is_help=True
)

_ORGANISER_PANEL = "Organisers"
ACTION_HELP = {
    "freeze": "Freeze the leaderboard for everyone except organisers. Submissions still run.",
    "unfreeze": "Show the live leaderboard again.",
    "publish": "Show everyone the live scores. A hidden round's logs and audio stay hidden.",
    "unpublish": "Hide a hidden round's scores again.",
    "rescore": "Score every submission's recordings again.",
    "carry-over": "Copy each team's chosen submission into this final round.",
}


@round_commands.command("list")
def list_rounds(as_json: AsJson = False) -> None:
    """List the rounds."""
    from orchestrator.cli.output import admin_tables
    from orchestrator.client import rounds

    with create_client() as client:
        print_response(rounds.list_rounds(client), as_json, admin_tables.print_rounds)


@round_commands.command("show")
def show_round(round_id: RoundId, as_json: AsJson = False) -> None:
    """Show a round's dates, rules and limits, and your remaining quota."""

    from orchestrator.cli.output import admin_tables

    with create_client() as client:
        print_response(client.get(f"/rounds/{round_id}"), as_json, admin_tables.print_round_details)


@round_commands.command("board")
def show_leaderboard(
    round_id: RoundId,
    sort: Annotated[
        str | None,
        Option(metavar="NAME", help="Sort by this metric or scenario. The ranks do not change."),
    ] = None,
    ascending: Annotated[
        bool, Option("--ascending", help="With --sort, list the lowest value first.")
    ] = False,
    column: Annotated[
        list[str] | None,
        Option(
            metavar="NAME",
            help="Add a column for a metric or scenario. Repeat the flag for several.",
        ),
    ] = None,
    csv: Annotated[
        Path | None, Option(metavar="FILE", help="Write all columns to this file, in rank order.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Show a round's leaderboard, with intervals and ties."""
    from orchestrator.cli.output import leaderboard

    if csv and (sort or column):
        raise InputError("--csv writes all columns in rank order. Remove --sort and --column.")
    if ascending and not sort:
        raise InputError("--ascending requires --sort.")
    with create_client() as client:
        leaderboard_json = client.get(
            f"/rounds/{round_id}/leaderboard", sort=sort, ascending=ascending
        )
        if csv and not leaderboard_json["hidden"]:
            client.download(f"/rounds/{round_id}/leaderboard.csv", csv)
            print_response(leaderboard_json, as_json, f"Wrote {csv}")
        elif csv:
            raise InputError(leaderboard.HIDDEN_SCORES_MESSAGE)
        else:
            extra_columns = [*([sort] if sort else []), *(column or [])]
            print_response(
                leaderboard_json,
                as_json,
                lambda response: leaderboard.print_leaderboard(response, extra_columns),
            )


@round_commands.command("apply", rich_help_panel=_ORGANISER_PANEL)
def apply_challenge(
    file: Annotated[
        Path,
        Argument(metavar="FILE.yaml", help="The file that defines a challenge and its rounds."),
    ],
    wait: Annotated[bool, Option(help="Wait until the server has validated the datasets.")] = True,
    as_json: AsJson = False,
) -> None:
    """Create or update a challenge and the rounds that its file lists."""
    from orchestrator.cli.output import admin_tables
    from orchestrator.client import rounds

    with create_client() as client:
        applied_rounds = rounds.apply_challenge_file(client, file, wait)
    print_response(applied_rounds, as_json, admin_tables.print_rounds)
    rounds.require_valid_datasets(applied_rounds)


def _add_action_command(action: str, help_text: str) -> None:
    @round_commands.command(action, help=help_text, rich_help_panel=_ORGANISER_PANEL)
    def run_action(round_id: RoundId, as_json: AsJson = False) -> None:
        from orchestrator.cli.output import admin_tables

        with create_client() as client:
            updated_round = client.post(f"/rounds/{round_id}/actions/{action}")
        print_response(updated_round, as_json, lambda round_: admin_tables.print_rounds([round_]))


for _action in ACTION_HELP.items():
    _add_action_command(*_action)
round_commands.add_typer(
    listening.listening_commands, name="listening", rich_help_panel=_ORGANISER_PANEL
)
round_commands.command("judge-audit", rich_help_panel=_ORGANISER_PANEL)(listening.set_judge_audit)


def show_jobs(as_json: AsJson = False) -> None:
    """Show the workers and the queue."""

    from orchestrator.cli.output import admin_tables

    with create_client() as client:
        print_response(client.get("/jobs"), as_json, admin_tables.print_jobs)


def show_audit_log(limit: ListLimit = 50, before: BeforeId = None, as_json: AsJson = False) -> None:
    """Show the audit log, with the newest event first."""

    from orchestrator.cli.output import admin_tables

    with create_client() as client:
        print_response(
            client.get("/audit", limit=limit, before=before),
            as_json,
            admin_tables.print_audit_events,
        )
