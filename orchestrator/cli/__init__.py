"""The `arena` command.

Each command imports its implementation when it runs, so that `--help` starts quickly.
"""

import io
import signal
import sys
from collections.abc import Callable, Sequence

import typer

from duplex_sim.errors import ArenaError, InputError
from orchestrator.cli.commands import (
    accounts,
    admin,
    agent,
    doctor,
    evaluate,
    judge_audit,
    results,
    rounds,
    server,
    submissions,
)
from orchestrator.cli.option_groups import expand_option_groups

app = typer.Typer(
    help="Evaluate spoken-dialogue agents in real time.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
_TEAM_PANEL, _ORGANISER_PANEL = "Take part in a challenge", "Run a challenge"
_COMMANDS_BY_PANEL: dict[str, dict[str, Callable[..., None]]] = {
    "Evaluate on this machine": {
        "demo": evaluate.run_demo_command,
        "evaluate": evaluate.evaluate_agent,
        "score": results.score_outputs,
        "rescore": results.rescore_run,
        "compare": results.compare_runs,
        "export": results.export_run,
        "rank": results.rank_teams,
    },
    "Test an audio judge": {
        "audit-judge": judge_audit.audit_judge,
        "make-pairs": judge_audit.make_pairs,
    },
    _TEAM_PANEL: {
        "init": agent.init_project,
        "check": agent.check_agent,
        "login": accounts.log_in,
        "logout": accounts.log_out,
        "whoami": accounts.show_current_user,
        "submit": submissions.submit_image,
        "status": submissions.show_status,
        "logs": submissions.show_logs,
        "fetch": submissions.fetch_results,
        "cancel": submissions.cancel_submission,
        "choose": submissions.choose_submission,
    },
    _ORGANISER_PANEL: {
        "serve": server.start_server,
        "worker": server.start_worker,
        "doctor": doctor.run_doctor,
        "jobs": rounds.show_jobs,
        "audit": rounds.show_audit_log,
    },
}
for panel, commands in _COMMANDS_BY_PANEL.items():
    for name, command in commands.items():
        app.command(name, rich_help_panel=panel)(expand_option_groups(command))
app.add_typer(rounds.round_commands, name="round", rich_help_panel=_TEAM_PANEL)
app.add_typer(accounts.token_commands, name="token", rich_help_panel=_TEAM_PANEL)
app.add_typer(accounts.team_commands, name="team", rich_help_panel=_ORGANISER_PANEL)
app.add_typer(accounts.user_commands, name="user", rich_help_panel=_ORGANISER_PANEL)
app.add_typer(submissions.organiser_commands, name="entry", rich_help_panel=_ORGANISER_PANEL)
app.add_typer(admin.commands, name="admin", rich_help_panel=_ORGANISER_PANEL)

INTERRUPTED_EXIT_STATUS = 130
"""The exit status with which Typer reports Ctrl-C."""


def main() -> None:
    """Run the `arena` command with the process's arguments."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")
    # SIGTERM and SIGHUP are converted to SIGINT, so that they trigger the same cleanup as Ctrl-C.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    for signal_number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(signal_number) is not signal.SIG_IGN:
            signal.signal(signal_number, lambda *_: signal.raise_signal(signal.SIGINT))
    run_cli(sys.argv[1:])


def run_cli(arguments: Sequence[str]) -> None:
    """Run the command in `arguments`, and raise `SystemExit` with its exit status."""
    try:
        app(arguments, prog_name="arena")
    except (ArenaError, OSError) as error:
        _exit_with_error(f"Error: {error}", 2 if isinstance(error, InputError) else 1)
    except SystemExit as system_exit:
        if system_exit.code == INTERRUPTED_EXIT_STATUS:
            _exit_with_error("Stopped. Run the same command again to resume.", 1)
        raise


def _exit_with_error(message: str, status: int) -> None:
    from orchestrator.cli.output.terminal import sanitize_text

    print(sanitize_text(message), file=sys.stderr)
    sys.exit(status)
