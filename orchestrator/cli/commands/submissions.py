"""The commands with which teams and organisers manage submissions."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

from duplex_sim.errors import InputError
from orchestrator.cli.options import (
    AsJson,
    BeforeId,
    DisqualificationReason,
    ListLimit,
    OptionalRound,
    SubmissionId,
)
from orchestrator.cli.remote import create_client, print_response

if TYPE_CHECKING:
    from orchestrator.client.connection import ArenaClient, JsonObject

organiser_commands = typer.Typer(
    help="Rerun, rescore, disqualify and reinstate submissions.", no_args_is_help=True
)

Wait = Annotated[bool, Option(help="Wait until the submission has finished.")]


def submit_image(
    image: Annotated[
        str,
        Argument(
            metavar="ARCHIVE_OR_REFERENCE",
            help="An archive from `docker save`, or an image in a registry that the round allows.",
        ),
    ],
    round_id: OptionalRound = None,
    name: Annotated[
        str | None, Option(help="The submission's name. The default is the image's name.")
    ] = None,
    wait: Wait = True,
    as_json: AsJson = False,
) -> None:
    """Submit an image to a round, and wait for its score.

    Repeat the command to resume an upload.
    """
    from orchestrator.cli.output import progress
    from orchestrator.client.submit import create_submission

    with create_client() as client:
        submission = create_submission(client, image, round_id, name, progress.show_upload_progress)
        client.notify(f"Submitted to {submission['round_id']} as submission {submission['id']}.")
        _report_submission(client, submission, wait, as_json)


def show_status(
    submission_id: Annotated[
        int | None,
        Argument(
            metavar="[ID]", min=1, help="The submission's ID. Omit it to list recent submissions."
        ),
    ] = None,
    wait: Wait = False,
    round_id: OptionalRound = None,
    team: Annotated[
        str | None, Option(help="Filter by a team's name or ID. For organisers only.")
    ] = None,
    limit: ListLimit = 20,
    before: BeforeId = None,
    as_json: AsJson = False,
) -> None:
    """Show one submission, or list submissions."""
    from orchestrator.cli.output import leaderboard
    from orchestrator.client import accounts

    if wait and submission_id is None:
        raise InputError("--wait requires a submission ID. Run arena status to list the IDs.")
    with create_client() as client:
        if submission_id is not None:
            _report_submission(client, client.get(f"/submissions/{submission_id}"), wait, as_json)
            return
        team_id = accounts.find_team(client, team)["id"] if team else None
        submissions = client.get(
            "/submissions", round_id=round_id, team_id=team_id, limit=limit, before=before
        )
        print_response(submissions, as_json, leaderboard.print_submissions)


def show_logs(submission_id: SubmissionId, as_json: AsJson = False) -> None:
    """Print a submission's container logs. Teams cannot read the logs of a hidden round."""
    from orchestrator.cli.output import admin_tables

    with create_client() as client:
        print_response(
            client.get(f"/submissions/{submission_id}/logs"), as_json, admin_tables.print_logs
        )


def fetch_results(
    submission_id: SubmissionId,
    out: Annotated[Path, Option(metavar="DIR", help="A new or empty directory.")],
    as_json: AsJson = False,
) -> None:
    """Download a submission's report, recordings, result, samples and logs."""
    from orchestrator.cli.output import terminal
    from orchestrator.client import submission_status

    with create_client() as client, terminal.show_progress() as progress:
        files = submission_status.fetch_results(client, submission_id, out, progress)
    print_response({"folder": str(out), "files": files}, as_json, f"Report: {out / 'report.html'}")


def cancel_submission(submission_id: SubmissionId, as_json: AsJson = False) -> None:
    """Cancel a submission. If its sessions have started, it still counts against the quota."""
    with create_client() as client:
        _report_submission(
            client, client.post(f"/submissions/{submission_id}/cancel"), False, as_json
        )


def choose_submission(submission_id: SubmissionId, as_json: AsJson = False) -> None:
    """Choose this submission as your team's submission to the final round."""
    with create_client() as client:
        submission = client.post(f"/submissions/{submission_id}/choose")
    print_response(
        submission,
        as_json,
        f"Submission {submission_id} is its team's choice from {submission['round_id']}.",
    )


@organiser_commands.command("rerun")
def rerun_submission(
    submission_id: SubmissionId, wait: Wait = False, as_json: AsJson = False
) -> None:
    """Run a submission again. Its current result remains until the new result is ready."""
    with create_client() as client:
        _report_submission(
            client, client.post(f"/submissions/{submission_id}/actions/rerun"), wait, as_json
        )


@organiser_commands.command("rescore")
def rescore_submission(
    submission_id: SubmissionId, wait: Wait = False, as_json: AsJson = False
) -> None:
    """Score a submission's recordings again."""
    with create_client() as client:
        _report_submission(
            client, client.post(f"/submissions/{submission_id}/actions/rescore"), wait, as_json
        )


@organiser_commands.command("disqualify")
def disqualify_submission(
    submission_id: SubmissionId, reason: DisqualificationReason, as_json: AsJson = False
) -> None:
    """Remove a submission from the leaderboard. The team's other submissions still count."""
    with create_client() as client:
        path = f"/submissions/{submission_id}/disqualification"
        submission = client.request("PUT", path, json={"reason": reason})
    print_response(submission, as_json, f"Submission {submission_id} is disqualified.")


@organiser_commands.command("reinstate")
def reinstate_submission(submission_id: SubmissionId, as_json: AsJson = False) -> None:
    """Undo a submission's disqualification."""
    with create_client() as client:
        submission = client.request("DELETE", f"/submissions/{submission_id}/disqualification")
        _report_submission(client, submission, False, as_json)


def _report_submission(
    client: ArenaClient, submission: JsonObject, wait: bool, as_json: bool
) -> None:
    """Print `submission`. If `wait` is true, wait for it to finish, and raise if it failed."""
    from orchestrator.cli.output import leaderboard, progress
    from orchestrator.client import submission_status

    if wait:
        with progress.show_submission_progress() as on_update:
            submission = submission_status.wait_for_submission(client, submission, on_update)
    print_response(submission, as_json, leaderboard.print_submission)
    if wait:
        submission_status.require_success(submission)
