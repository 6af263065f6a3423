"""Client operations for a listening test: raters, clip downloads and the judge audit."""

from functools import partial
from pathlib import Path

from duplex_sim.errors import InputError
from orchestrator.client.accounts import add_invitation_link
from orchestrator.client.connection import ArenaClient, JsonObject
from orchestrator.client.rounds import read_text

SPREADSHEET_NAME = "ratings.csv"


def enroll_rater(
    client: ArenaClient, round_id: str, language: str, name: str | None, user_id: int | None
) -> JsonObject:
    """Add a rater to a round, and return the rater's ID with an invitation if the user is new."""
    path = f"/rounds/{round_id}/listening/raters"
    enrollment = client.post(path, language=language, name=name, user_id=user_id)
    invitation = (
        add_invitation_link(client, enrollment["invitation"]) if enrollment["invitation"] else {}
    )
    return {"rater_id": enrollment["rater_id"]} | invitation


def fetch_clips(client: ArenaClient, round_id: str, output_directory: Path) -> int:
    """Download a round's clips, write a blank rating spreadsheet, and return the clip count.

    The spreadsheet is written last, so its presence means that the download is complete. If
    `output_directory` has no spreadsheet, only the missing clips are downloaded.
    """
    from scoring.tables.formats import write_csv  # This slow import loads numpy and pydantic.

    if (output_directory / SPREADSHEET_NAME).exists():
        raise InputError(
            f"{output_directory} already contains {SPREADSHEET_NAME}, which may hold ratings. "
            "Choose another directory."
        )
    path = f"/rounds/{round_id}/listening/clips"
    clips, rows = client.get(path), []
    if not clips:
        raise InputError(f"The round {round_id} has no clips. Plan its listening test first.")
    for clip in clips:
        rating_form, target = clip["sheet"], output_directory / f"{Path(clip['id']).name}.wav"
        if not target.exists():
            client.call_with_retries(partial(client.download, f"{path}/{clip['id']}", target))
        dialogue_lines = (
            f"[{line['emotion']}] {line['transcript']}" for line in rating_form["dialogue"]
        )
        rows.append(
            {
                "clip": clip["id"],
                "language": rating_form["language"],
                "dialogue": "\n".join(dialogue_lines),
            }
            | dict.fromkeys(["rater", *(scale["name"] for scale in rating_form["scales"])])
        )
    write_csv(output_directory / SPREADSHEET_NAME, rows)
    return len(rows)


def attach_audit(client: ArenaClient, round_id: str, file: Path | None) -> None:
    """Attach the judge audit in `file` to a round, or remove the audit if `file` is None."""
    path = f"/rounds/{round_id}/judge-audit"
    if file is None:
        client.request("DELETE", path)
    else:
        client.request("PUT", path, json={"text": read_text(file)})
