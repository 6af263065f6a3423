"""Prints the server's users, rounds, logs, jobs and audit events as text."""

from collections.abc import Sequence
from datetime import UTC, datetime

from orchestrator.cli.output.terminal import print_message, print_table, show_dataset_notes
from orchestrator.client.connection import JsonObject

MAX_JOBS_SHOWN = 15
"""The table shows at most this many waiting jobs, and this many finished jobs.

`--json` lists more.
"""
MAX_DETAILS_CHARACTERS = 120
"""The maximum printed length of an audit event's details.

The limit is needed because the details of a new round contain its whole specification.
"""


def format_timestamp(text: str | None) -> str:
    """Format an ISO 8601 timestamp in UTC, or return a dash for None."""
    return f"{datetime.fromisoformat(text).astimezone(UTC):%Y-%m-%d %H:%M} UTC" if text else "–"


def print_identity(user: JsonObject) -> None:
    role = f"team {user['team']}" if user["team"] else user["role"]
    print_message(f"You are {user['name']} ({role}) at {user['server']}.")


def print_invitation(invitation: JsonObject) -> None:
    print_message(
        f"This invitation for {invitation['user']['name']} can be used once, until "
        f"{format_timestamp(invitation['expires_at'])}:",
        True,
    )
    print_message(invitation["link"])


def print_tokens(token_list: Sequence[JsonObject]) -> None:
    rows = [
        [token["id"], token["label"], format_timestamp(token["created_at"])] for token in token_list
    ]
    _print_text_table(["ID", "Label", "Created"], rows)


def print_users(user_list: Sequence[JsonObject]) -> None:
    rows = [[user[key] for key in ("id", "name", "role", "team", "state")] for user in user_list]
    _print_text_table(["ID", "Name", "Role", "Team", "State"], rows)


def print_teams(team_list: Sequence[JsonObject]) -> None:
    def format_member(user: JsonObject) -> str:
        return f"{user['name']} (user {user['id']}, {user['state']})"

    rows = [
        [team["id"], team["name"], ", ".join(map(format_member, team["members"]))]
        for team in team_list
    ]
    _print_text_table(["ID", "Team", "Members"], rows)


def print_rounds(round_list: Sequence[JsonObject]) -> None:
    _print_text_table(
        ["Round", "Title", "Phase", "Deadline", "Leaderboard", "Dataset"],
        [
            [
                round_["id"],
                round_["title"],
                _format_phase(round_),
                format_timestamp(round_["deadline"]),
                _format_visibility(round_),
                round_["dataset_state"],
            ]
            for round_ in round_list
        ],
    )


def print_round_details(round_: JsonObject) -> None:
    quota, resources = round_["quota"], round_["resources"]
    details = {
        "Phase": _format_phase(round_),
        "Opens": format_timestamp(round_["opens"]),
        "Deadline": format_timestamp(round_["deadline"]),
        "Leaderboard": f"{_format_visibility(round_)}; each team's {round_['counts']} submission "
        "counts",
        "Suite": round_["suite"] or "not known yet",
        "Rules": round_["rules"],
        "Stress": round_["stress"],
        "Judge": round_["judge"],
        "Dataset": round_["dataset_state"],
        "Container": f"{resources['gpus']} GPU, {resources['cpus']:g} CPUs, "
        f"{resources['memory_gb']:g} GiB, {resources['start_timeout_s']:g} s to start",
        "Concurrent sessions": round_["sessions_per_container"],
        "Registries": ", ".join(round_["registries"]) or "none: archives only",
        "Quota": _format_quota(quota["per_day"], quota["total"], quota["attempts_per_day"]),
    }
    if remaining_quota := round_["allowance"]:
        details["Remaining quota"] = remaining_quota["refusal"] or _format_quota(
            remaining_quota["today"], remaining_quota["total"], remaining_quota["attempts_today"]
        )
    if organiser_details := round_["organiser"]:
        details["Dataset"] += (
            f": {organiser_details['problem'] or organiser_details['spec']['dataset']}"
        )
        if dataset_summary := organiser_details["dataset"]:
            details["Samples"] = (
                f"{dataset_summary['samples']:,}, up to {dataset_summary['seconds'] / 60:,.0f} min"
            )
            show_dataset_notes(dataset_summary["notes"])
        details["Disqualified"] = "\n".join(
            f"{team['team']}: {team['reason']}" for team in organiser_details["disqualified_teams"]
        )
    _print_text_table(
        [round_["id"], round_["title"]], [[name, value] for name, value in details.items() if value]
    )


def _format_phase(round_: JsonObject) -> str:
    return f"from {round_['entries_from']}" if round_["entries_from"] else str(round_["phase"])


def _format_visibility(round_: JsonObject) -> str:
    flags = (flag for flag in ("published", "frozen") if round_[f"{flag}_at"])
    return ", ".join([round_["visibility"], *flags])


def _format_quota(per_day: int, total: int | None, attempts_per_day: int) -> str:
    total_text = "" if total is None else f", {total:,} in total"
    return (
        f"{per_day:,} submissions in 24 hours{total_text}; {attempts_per_day:,} attempts in 24 "
        "hours"
    )


def print_logs(log_list: Sequence[JsonObject]) -> None:
    if not log_list:
        print_message(
            "There are no logs yet. A container's log is stored when the container stops.",
            stderr=True,
        )
    for log in log_list:
        print_message(
            f"==> {log['name']}{' (truncated to its end)' * log['truncated']} <==\n{log['text']}"
        )


def print_jobs(queue_status: JsonObject) -> None:
    _print_text_table(
        ["Worker", "Slots", "GPUs", "State"],
        [
            [
                worker["name"],
                worker["slots"],
                len(worker["gpus"]),
                (worker["problem"] or "ready") if worker["alive"] else "offline",
            ]
            for worker in queue_status["workers"]
        ],
    )
    if gpus := [gpu for worker in queue_status["workers"] for gpu in worker["gpu_use"]]:
        _print_text_table(
            ["Host", "GPU", "Job", "Use", "Memory"], [_build_gpu_row(gpu) for gpu in gpus]
        )
    print_message(
        ", ".join(f"{count:,} {state}" for state, count in queue_status["counts"].items())
    )
    listed_jobs = [
        *queue_status["running"],
        *queue_status["waiting"][:MAX_JOBS_SHOWN],
        *queue_status["finished"][:MAX_JOBS_SHOWN],
    ]
    _print_text_table(
        ["Job", "Kind", "State", "Round", "Submission", "Team", "Done", "Worker"],
        [
            [
                job["id"],
                job["kind"] + f" {job['shard'] + 1}/{job['shards']}" * (job["kind"] == "shard"),
                *(job[key] for key in ("state", "round_id", "submission_id", "team")),
                f"{job['done']}/{job['total']}" if job["total"] else None,
                job["worker"],
            ]
            for job in listed_jobs
        ],
    )
    for job in listed_jobs:
        if job["error"]:
            print_message(f"Job {job['id']}: {job['error']}")


def _build_gpu_row(gpu: JsonObject) -> list[object]:
    utilization, used_bytes, total_bytes = (
        gpu["utilisation"],
        gpu["memory_used_bytes"],
        gpu["memory_total_bytes"],
    )
    return [
        gpu["host"],
        gpu["id"],
        gpu["job_id"],
        None if utilization is None else f"{utilization:.0%}",
        f"{used_bytes / 2**30:.1f} of {total_bytes / 2**30:.0f} GiB" if total_bytes else None,
    ]


def print_audit_events(events: Sequence[JsonObject]) -> None:
    for event in events:
        details = ", ".join(
            f"{name}={value}" for name, value in event["details"].items() if value is not None
        )
        details = details[:MAX_DETAILS_CHARACTERS] + "…" * (len(details) > MAX_DETAILS_CHARACTERS)
        fields = [
            event["id"],
            format_timestamp(event["at"]),
            event["actor"],
            event["action"],
            event["subject"],
        ]
        # Line breaks are removed, because a user's text could otherwise imitate another event.
        print_message("  ".join(map(str, [*fields, details])).replace("\n", " ").rstrip())


def _print_text_table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    """Print a left-aligned table, with a dash for each cell that is None."""
    cells = (["–" if cell is None else str(cell) for cell in row] for row in rows)
    print_table(header, cells, left_columns=range(len(header)))
