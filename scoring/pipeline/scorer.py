"""Scoring of the recordings in a run directory, without the agent or the dataset."""

from collections.abc import Sequence
from pathlib import Path

from scoring.common.progress import Progress
from scoring.results import OtherRules, Provenance, Record, Result, Sessions
from scoring.samples import BaseSample
from scoring.settings import Scoring
from scoring.suite import AnySuite
from scoring.summary import bootstrap_runs, compute_result_fields, summarize_tally

OTHER_RULES_FIELDS = (
    "success",
    "reason",
    "stop_latency_s",
    "response_latency_s",
    "first_response_latency_s",
)
"""The row fields that are repeated under `other_rules` when both rule sets are used."""


def score_run(
    suite: AnySuite,
    samples: Sequence[BaseSample],
    run_directory: Path,
    scoring: Scoring,
    provenance: Provenance,
    progress: Progress,
) -> tuple[Result, list[Record]]:
    """Grade the recordings of `samples`, and return the result and the sample rows."""
    assessment = suite.assess(samples, run_directory, scoring, progress)
    rows = assessment.rows
    result = Result(
        **compute_result_fields(suite, rows, scoring),
        other_rules=None,
        notes=assessment.notes,
        not_computed=assessment.not_computed,
        sessions=_summarize_sessions(samples, run_directory),
        provenance=provenance,
    )
    result.figures = suite.figures(result, rows, suite.options(scoring.options))
    if provenance.stress:
        result.notes.insert(0, f"The user's audio was under acoustic stress: {provenance.stress}.")
    if scoring.both_rules:
        other_scoring = scoring.with_other_rules()
        other_assessment = suite.assess(samples, run_directory, other_scoring, progress)
        other_rows = other_assessment.rows
        result.notes += [
            f"{other_scoring.rules}: {note}"
            for note in other_assessment.notes
            if note not in assessment.notes
        ]
        for row, other_row in zip(rows, other_rows, strict=True):
            row["other_rules"] = {key: other_row[key] for key in OTHER_RULES_FIELDS}
        result.other_rules = OtherRules(
            **dict(
                summarize_tally(
                    suite, bootstrap_runs(suite, other_scoring, other_rows)[0], other_scoring
                )
            ),
            rules=other_scoring.rules,
            changed_verdicts=sum(row["success"] != row["other_rules"]["success"] for row in rows),
        )
    return result, rows


def _summarize_sessions(samples: Sequence[BaseSample], run_directory: Path) -> Sessions:
    recordings = (
        sample.get_stored_recording(run_directory, is_clean)
        for sample in samples
        for is_clean in (False, True)
    )
    total_s, session_count, replay_count, lateness_s = 0.0, 0, 0, []
    for log in (recording.read_log() for recording in recordings if recording.exists()):
        total_s, session_count, replay_count = (
            total_s + log.duration_s,
            session_count + 1,
            replay_count + log.replays,
        )
        if log.health:
            lateness_s.append((log.health.late_p99_s, log.health.late_max_s))
    return Sessions(
        count=session_count,
        total_s=round(total_s, 3),
        replays=replay_count,
        late_p99_s=max((round(p99_s, 6) for p99_s, _ in lateness_s), default=None),
        late_max_s=max((round(max_s, 6) for _, max_s in lateness_s), default=None),
    )
