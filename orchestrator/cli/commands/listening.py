"""The commands for a round's listening test and its judge audit."""

from pathlib import Path
from typing import Annotated, Literal

import typer
from typer import Argument, Option

from duplex_sim.errors import InputError
from orchestrator.cli.options import AsJson, RoundId
from orchestrator.cli.remote import create_client, print_response

listening_commands = typer.Typer(
    help="Manage the listening test, in which people rate spoken replies.", no_args_is_help=True
)

RaterId = Annotated[
    int, Argument(metavar="RATER", min=1, help="The rater's ID, which the show command lists.")
]


def _request_and_print_test(
    round_id: str, as_json: bool, method: str, path: str, **body: object
) -> None:
    """Send a request for a round's listening test, and print the test's resulting state."""
    from orchestrator.cli.output import leaderboard

    with create_client() as client:
        test = client.request(method, f"/rounds/{round_id}/listening{path}", json=body or None)
    print_response(test, as_json, leaderboard.print_listening_test)


@listening_commands.command("show")
def show_test(round_id: RoundId, as_json: AsJson = False) -> None:
    """Show the progress, the rater agreement, outlier raters and the judge's correlation."""
    _request_and_print_test(round_id, as_json, "GET", "")


@listening_commands.command("plan")
def plan_test(
    round_id: RoundId,
    top: Annotated[
        int | None, Option(metavar="N", min=1, help="Shortlist the best N teams and the baselines.")
    ] = None,
    submission_ids: Annotated[
        list[int] | None,
        Option(
            "--entry",
            metavar="ID",
            min=1,
            help="Shortlist this submission. Repeat the flag for several.",
        ),
    ] = None,
    dialogues: Annotated[
        int | None,
        Option(
            metavar="N",
            min=1,
            help="The number of dialogues in each language. The initial value is 30.",
        ),
    ] = None,
    ratings_per_clip: Annotated[
        int | None,
        Option(
            metavar="N", min=1, help="The number of ratings for each clip. The initial value is 3."
        ),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Start or change the test. Without a shortlist, it includes every ranked submission."""
    size_settings = {"dialogues": dialogues, "ratings_per_clip": ratings_per_clip}
    _request_and_print_test(
        round_id, as_json, "PUT", "", top=top, entries=submission_ids or None, **size_settings
    )


@listening_commands.command("invite")
def invite_rater(
    round_id: RoundId,
    language: Annotated[Literal["en", "zh"], Argument()],
    name: Annotated[str | None, Argument(metavar="NAME", help="The name of a new rater.")] = None,
    user: Annotated[
        int | None, Option(metavar="ID", min=1, help="Add a rater who has an account.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Print a link that lets one person rate the replies in one language."""
    from orchestrator.cli.output import admin_tables
    from orchestrator.client import listening

    with create_client() as client:
        enrollment = listening.enroll_rater(client, round_id, language, name, user)
    print_response(
        enrollment,
        as_json,
        admin_tables.print_invitation if name else f"User {user} now rates {language}.",
    )


@listening_commands.command("exclude")
def exclude_rater(
    round_id: RoundId,
    rater_id: RaterId,
    reason: Annotated[str, Option(metavar="TEXT", help="The reason, for the audit log.")],
    as_json: AsJson = False,
) -> None:
    """Exclude a rater's ratings from the scores, and reassign their clips to other raters."""
    with create_client() as client:
        path = f"/rounds/{round_id}/listening/raters/{rater_id}/exclusion"
        client.request("PUT", path, json={"reason": reason})
    print_response({"id": rater_id, "excluded": reason}, as_json, f"Rater {rater_id} is excluded.")


@listening_commands.command("reinstate")
def reinstate_rater(round_id: RoundId, rater_id: RaterId, as_json: AsJson = False) -> None:
    """Undo a rater's exclusion."""
    with create_client() as client:
        client.request("DELETE", f"/rounds/{round_id}/listening/raters/{rater_id}/exclusion")
    print_response(
        {"id": rater_id, "excluded": None}, as_json, f"Rater {rater_id}'s ratings count again."
    )


@listening_commands.command("close")
def close_test(round_id: RoundId, as_json: AsJson = False) -> None:
    """Close the test, and assign final scores to the shortlisted submissions."""
    _request_and_print_test(round_id, as_json, "POST", "/actions/close")


@listening_commands.command("reopen")
def reopen_test(round_id: RoundId, as_json: AsJson = False) -> None:
    """Withdraw the final scores, so that the test can change."""
    _request_and_print_test(round_id, as_json, "POST", "/actions/reopen")


@listening_commands.command("export")
def export_ratings(
    round_id: RoundId,
    out: Annotated[Path, Option(metavar="FILE", help="A .csv or .xlsx file.")],
    as_json: AsJson = False,
) -> None:
    """Export every rating, with its team and rater."""
    if (extension := out.suffix.lower()) not in (".csv", ".xlsx"):
        raise InputError(f"--out must end in .csv or .xlsx, but it is {out}.")
    with create_client() as client:
        client.download(f"/rounds/{round_id}/listening/ratings?format={extension[1:]}", out)
    print_response({"file": str(out)}, as_json, f"Wrote {out}")


@listening_commands.command("clips")
def download_clips(
    round_id: RoundId,
    out: Annotated[Path, Option(metavar="DIR", help="The directory for the clips.")],
    as_json: AsJson = False,
) -> None:
    """Download the clips and a blank spreadsheet, without team names, for external rating."""
    from orchestrator.client import listening

    with create_client() as client:
        clip_count = listening.fetch_clips(client, round_id, out)
    print_response(
        {"clips": clip_count},
        as_json,
        f"Wrote {clip_count:,} clips and {out / listening.SPREADSHEET_NAME}",
    )


@listening_commands.command("import")
def import_ratings(
    round_id: RoundId,
    file: Annotated[Path, Argument(metavar="FILE", help="A .csv or .xlsx file.")],
    as_json: AsJson = False,
) -> None:
    """Import the ratings in a spreadsheet. If any row is invalid, nothing is imported."""
    from scoring.tables.formats import read_table_bytes

    with create_client() as client:
        path = f"/rounds/{round_id}/listening/ratings"
        import_summary = client.request("POST", path, content=read_table_bytes(file))
    summary_template = (
        "{added:,} added, {changed:,} changed, {unchanged:,} unchanged, {skipped:,} skipped."
    )
    new_raters_text = f" New raters: {', '.join(import_summary['new_raters'])}." * bool(
        import_summary["new_raters"]
    )
    print_response(
        import_summary, as_json, summary_template.format(**import_summary) + new_raters_text
    )


def set_judge_audit(
    round_id: RoundId,
    file: Annotated[
        Path | None, Argument(metavar="audit.json", help="The file that arena audit-judge wrote.")
    ] = None,
    remove: Annotated[bool, Option("--remove", help="Remove the round's audit.")] = False,
    as_json: AsJson = False,
) -> None:
    """Attach a judge audit. The leaderboard shows it while the judge substitutes for listeners."""
    from orchestrator.client import listening

    if remove == (file is not None):
        raise InputError("Pass either an audit file or --remove.")
    with create_client() as client:
        listening.attach_audit(client, round_id, file)
    print_response(
        {"attached": not remove}, as_json, f"The audit is {'removed' if remove else 'attached'}."
    )
