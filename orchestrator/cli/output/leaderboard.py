"""Prints submissions, leaderboards and listening tests as text."""

from collections import Counter
from collections.abc import Sequence

from duplex_sim.errors import InputError
from orchestrator.cli.output.admin_tables import format_timestamp
from orchestrator.cli.output.progress import format_submission_stage
from orchestrator.cli.output.terminal import print_message, print_table
from orchestrator.client.connection import JsonObject
from scoring.report.formatting import format_interval, format_metric, format_metric_title

HIDDEN_SCORES_MESSAGE = "This round's scores are hidden until the organisers publish them."


def print_submission(submission: JsonObject) -> None:
    submission_id, owner = submission["id"], submission["team"] or "a baseline"
    print_message(
        f"Submission {submission_id} in {submission['round_id']}, {submission['name']} ({owner}): "
        f"{_format_state(submission)}"
    )
    if not submission["finished"]:
        print_message(
            f"{format_submission_stage(submission)}\nFollow it with: arena status {submission_id} "
            "--wait"
        )
    if submission["message"]:
        print_message(submission["message"])
    if submission["disqualified"]:
        print_message(f"Disqualified: {submission['disqualified']}")
    if scores := submission["scores"]:
        print_table(
            ["", "Score", "95% interval"],
            (
                [
                    format_metric_title(name),
                    format_metric(name, value),
                    format_interval(name, scores["intervals"].get(name)),
                ]
                for name, value in scores["metrics"].items()
            ),
        )
        print_table(
            ["Scenario", "Primary measure"],
            ([name, format_metric(name, value)] for name, value in scores["scenarios"].items()),
        )
        if submission["score"] is None and scores["metrics"].get("provisional") is not None:
            print_message(
                "There is no final score, because the submission has no listener ratings."
            )
    elif submission["state"] == "done" and not submission["has_logs"]:
        print_message(HIDDEN_SCORES_MESSAGE)
    for fault, message in (submission["fault_messages"] or {}).items():
        print_message(f"{submission['statuses'][fault]:,} failed with status {fault}. {message}")
    if submission["has_report"]:
        print_message(
            f"Download the report with: arena fetch {submission_id} --out entry-{submission_id}"
        )
    elif submission["has_logs"] and submission["state"] == "rejected":
        print_message(f"Show the logs with: arena logs {submission_id}")


def print_submissions(submissions: Sequence[JsonObject]) -> None:
    if not submissions:
        print_message("There are no submissions.")
        return
    print_table(
        ["ID", "Round", "Team", "Name", "Received", "State", "Score"],
        (
            [
                str(submission["id"]),
                submission["round_id"],
                submission["team"] or "(baseline)",
                submission["name"],
                format_timestamp(submission["received_at"]),
                _format_state(submission),
                "–" if submission["score"] is None else f"{submission['score']:.4g}",
            ]
            for submission in submissions
        ),
        left_columns=range(1, 6),
    )


def _format_state(submission: JsonObject) -> str:
    return ", ".join(
        [submission["state"], *(flag for flag in ("chosen", "disqualified") if submission[flag])]
    )


def print_leaderboard(leaderboard: JsonObject, columns: Sequence[str]) -> None:
    """Print a leaderboard, with a column for each metric or scenario in `columns`."""
    metric, rows = leaderboard["metric"], leaderboard["standings"]
    if leaderboard["rescoring"]:
        print_message(
            f"Submissions awaiting a run or score: {leaderboard['rescoring']:,}. The ranking can "
            "still change."
        )
    if not rows:
        print_message(
            HIDDEN_SCORES_MESSAGE if leaderboard["hidden"] else "No submission has a score yet."
        )
        return
    available_columns = [*leaderboard["metrics"], *leaderboard["scenarios"]]
    if not set(columns) <= set(available_columns):
        raise InputError(f"--column must be one of: {', '.join(available_columns)}.")
    extra_columns = [name for name in dict.fromkeys(columns) if name != metric]
    tie_group_sizes = Counter(row["tie_group"] for row in rows if row["tie_group"])
    print_table(
        [
            "Rank",
            "Team",
            "Submission",
            format_metric_title(metric),
            "95% interval",
            "Tie",
            *map(format_metric_title, extra_columns),
        ],
        (
            [
                str(row["rank"] or "–"),
                row["team"]
                + " (baseline)" * row["baseline"]
                + " (not rated)" * (row["kind"] == "unrated"),
                str(row["submission_id"]),
                format_metric(metric, row["score"]),
                format_interval(metric, row["intervals"].get(metric)),
                str(row["tie_group"]) if tie_group_sizes[row["tie_group"]] > 1 else "",
                *(
                    format_metric(name, (row["scenarios"] | row["metrics"]).get(name))
                    for name in extra_columns
                ),
            ]
            for row in rows
        ),
        left_columns=(1,),
    )
    if max(tie_group_sizes.values(), default=0) > 1:
        print_message(
            "Submissions with the same number under Tie are not significantly behind the best of "
            "that group."
        )
    if leaderboard["is_provisional"]:
        print_message(
            "Provisional: listener ratings are incomplete, so there is no final score yet."
        )
    if leaderboard["stand_in"]:
        print_message(f"The judge {leaderboard['stand_in']} substitutes for listeners.")
        print_judge_audit(leaderboard["judge_audit"])
    if leaderboard["frozen_at"]:
        print_message(f"The leaderboard is frozen at {format_timestamp(leaderboard['frozen_at'])}.")


def print_judge_audit(summary: JsonObject | None) -> None:
    if summary is None:
        print_message(
            "The judge has no audit, so it is unknown whether its grades depend on the voice."
        )
        return
    for headline in summary["headlines"]:
        print_message(
            f"The audit of {summary['judge_model']} on {headline['pairs']:,} {headline['family']} "
            f"pairs ({summary['date']}): {headline['finding']}. {headline['diagnosis']}"
        )


def print_listening_test(test: JsonObject) -> None:
    """Print a listening test's progress, submissions, raters and agreement."""
    print_message(
        f"The listening test of {test['round_id']} is {test['state']}. Dialogues in each language: "
        f"{test['dialogues']:,}. Ratings of each clip: {test['ratings_per_clip']}."
    )
    for language, progress in test["languages"].items():
        print_message(f"Ratings in {language}: {_format_progress(progress)}")
    metrics = [
        format_metric_title(name)
        for submission in test["entries"][:1]
        for name in submission["metrics"]
    ]
    submission_rows = [
        [
            str(submission["submission_id"]),
            submission["team"] + " (baseline)" * submission["baseline"],
            *(format_metric(name, value) for name, value in submission["metrics"].items()),
            _format_progress(submission["progress"])
            if submission["shortlisted"]
            else "not shortlisted",
        ]
        for submission in test["entries"]
    ]
    rater_rows = [
        [
            str(rater["id"]),
            f"{rater['name']} ({rater['language']})",
            "excluded" if rater["excluded"] else rater["state"],
            f"{rater['ratings']:,}",
            f"{rater['checks'] - rater['failed_checks']} of {rater['checks']}",
            *(_format_statistic(rater[name]) for name in ("offset", "correlation")),
        ]
        for rater in test["raters"]
    ]
    agreement_rows = [
        [
            statistics["language"],
            format_metric_title(statistics["dimension"]),
            _format_statistic(statistics["alpha"]),
            statistics["judge_mark"],
            *(_format_statistic(statistics[name]) for name in ("judge_by_clip", "judge_by_entry")),
        ]
        for statistics in test["agreement"]
    ]
    for header, rows in (
        (["Submission", "Team", *metrics, "Ratings"], submission_rows),
        (
            ["Rater", "Name", "State", "Ratings", "Checks passed", "Offset", "Correlation"],
            rater_rows,
        ),
        (
            ["Language", "Dimension", "Alpha", "Judge's grade", "By clip", "By submission"],
            agreement_rows,
        ),
    ):
        if rows:
            print_table(header, rows, left_columns=(0, 1))
    for rater in test["raters"]:
        if rater["oddities"] and not rater["excluded"]:
            print_message(f"Rater {rater['id']}, {rater['name']}: {'. '.join(rater['oddities'])}.")
    for blocking_reason in test["obstacles"]:
        print_message(blocking_reason)
    if test["audit"] or test["stand_in"]:
        print_judge_audit(test["audit"])


def _format_progress(progress: JsonObject) -> str:
    return f"{progress['ratings']:,} of {progress['needed']:,}"


def _format_statistic(value: float | None) -> str:
    return "–" if value is None else f"{value:z.2f}"
