"""Client operations that find rounds and apply a challenge file."""

import json
from functools import partial
from pathlib import Path

from duplex_sim.errors import InputError
from orchestrator.client.connection import ArenaClient, JsonObject

POLL_INTERVAL_S = 0.5


def list_rounds(client: ArenaClient) -> list[JsonObject]:
    return [round_ for challenge in client.get("/challenges") for round_ in challenge["rounds"]]


def select_submission_round(client: ArenaClient, round_id: str | None) -> str:
    """Return `round_id`, or the ID of the only open round if it is None.

    Raise `InputError` if that round would reject a submission from the caller now.
    """
    if round_id is not None:
        selected_round = client.get(f"/rounds/{round_id}")
    else:
        open_rounds = [
            round_
            for round_ in list_rounds(client)
            if round_["phase"] == "open" and not round_["entries_from"]
        ]
        if not open_rounds:
            raise InputError(
                "No round is open for submissions. Run arena round list to see their dates."
            )
        if len(open_rounds) > 1:
            names = ", ".join(round_["id"] for round_ in open_rounds)
            raise InputError(f"Several rounds are open. Pass --round with one of: {names}.")
        [selected_round] = open_rounds
    if rejection_reason := (selected_round["allowance"] or {}).get("refusal"):
        raise InputError(rejection_reason)
    return str(selected_round["id"])


def read_challenge(path: Path) -> JsonObject:
    """Parse a challenge file into the API's JSON form.

    The client parses it, so that a relative dataset path is resolved against the file's directory.
    """
    # The import is deferred because it loads numpy and pydantic.
    from orchestrator.server.model.challenge_file import parse_challenge

    text = read_text(path)
    try:
        return parse_challenge(text, path.parent).model_dump(mode="json")
    except InputError as error:
        raise InputError(f"{path}: {error}") from error


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise InputError(f"{path} cannot be read ({error.strerror}).") from error
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8.") from error


def apply_challenge_file(client: ArenaClient, path: Path, wait: bool) -> list[JsonObject]:
    """Apply the challenge file at `path`, and return its rounds as the server stores them.

    If `wait` is true, return only after the server has validated their datasets.
    """
    spec = read_challenge(path)
    listed_ids = {round_["id"] for round_ in spec["rounds"]}
    previous_settings = {round_["id"]: round_["organiser"] for round_ in list_rounds(client)}
    applied_rounds = [
        round_
        for round_ in client.post("/challenges", **spec)["rounds"]
        if round_["id"] in listed_ids
    ]
    # Each change is reported, because the file may overwrite a later edit from the web console.
    for round_ in applied_rounds:
        old_spec, new_spec = (
            previous_settings.get(round_["id"], round_["organiser"])["spec"],
            round_["organiser"]["spec"],
        )
        for key in (key for key in new_spec if new_spec[key] != old_spec[key]):
            old_value, new_value = (
                json.dumps(version[key], ensure_ascii=False) for version in (old_spec, new_spec)
            )
            client.notify(f"Round {round_['id']}: {key} was {old_value}, and is now {new_value}.")
    return (
        [_wait_for_dataset_check(client, round_) for round_ in applied_rounds]
        if wait
        else applied_rounds
    )


def require_valid_datasets(rounds: list[JsonObject]) -> None:
    """Raise `InputError` if the server rejected the dataset of any of `rounds`."""
    problems = [
        f"Round {round_['id']}: {round_['organiser']['problem']}"
        for round_ in rounds
        if round_["dataset_state"] == "refused"
    ]
    if problems:
        raise InputError(
            "\n".join([*problems, "Correct these problems, and apply the file again."])
        )


def _wait_for_dataset_check(client: ArenaClient, round_: JsonObject) -> JsonObject:
    if round_["dataset_state"] == "checking":
        has_live_worker = any(worker["alive"] for worker in client.get("/jobs")["workers"])
        client.notify(
            f"Checking the dataset of {round_['id']}."
            + (
                ""
                if has_live_worker
                else " No worker is running yet, so this command waits for one."
            )
        )
    while round_["dataset_state"] == "checking":
        client.pause(POLL_INTERVAL_S)
        round_ = client.call_with_retries(partial(client.get, f"/rounds/{round_['id']}"))
    return round_
