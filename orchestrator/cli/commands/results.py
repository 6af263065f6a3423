"""The commands that score, compare, export and rank results without running an agent."""

import json
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from duplex_sim.errors import InputError
from orchestrator.cli import options
from scoring.common.enums import Rules


def score_outputs(
    dataset: options.DatasetPath,
    outputs: Annotated[
        Path, Option(metavar="DIR", help="A directory or zip in the benchmark's submission layout.")
    ],
    out: options.OutputDirectory,
    flags: options.ScoringFlags,
    suite: options.SuiteName = None,
    as_json: options.AsJson = False,
) -> None:
    """Score outputs that were recorded elsewhere."""
    from orchestrator.cli import settings
    from orchestrator.cli.output import terminal
    from orchestrator.runs import evaluation, offline
    from orchestrator.runs.run_directory import check_destination
    from scoring.dataset import Dataset
    from scoring.suites import choose_suite, resolve_dataset_path

    path = resolve_dataset_path(dataset)
    check_destination(out, path, outputs)
    dataset_files = Dataset(path)
    selected_suite = choose_suite(dataset_files, suite)
    scoring = settings.build_scoring_settings(selected_suite, flags)
    output_files = Dataset(outputs)
    with terminal.show_progress() as progress:
        checked_dataset = evaluation.validate_dataset_files(
            dataset_files, selected_suite, True, progress, scoring.options
        )
        terminal.show_dataset_notes(checked_dataset.notes)
        result = offline.score_outputs(checked_dataset, output_files, out, scoring, progress)
    terminal.show_result(result, out, as_json)


def rescore_run(
    run: options.RunPath,
    out: options.OutputDirectory,
    flags: options.ScoringFlags,
    ratings: Annotated[
        Path | None,
        Option(
            metavar="FILE",
            help="Listener ratings, as a .csv or .xlsx file.",
            rich_help_panel="Scoring",
        ),
    ] = None,
    timing_judge: Annotated[
        bool,
        Option(
            "--timing-judge",
            help="Use the timing judge instead of the run's content judge.",
            rich_help_panel="Scoring",
        ),
    ] = False,
    as_json: options.AsJson = False,
) -> None:
    """Score a run's recordings again. Settings that you do not pass keep their values."""
    from orchestrator.cli import settings
    from orchestrator.cli.output import terminal
    from orchestrator.runs import offline
    from orchestrator.runs.run_directory import check_destination, read_run
    from scoring.ratings.spreadsheet import read_ratings
    from scoring.suites import get_suite

    manifest = read_run(run)
    base_settings = manifest.scoring
    if timing_judge:
        if flags.judge_url or flags.judge_model:
            raise InputError("--timing-judge cannot be combined with --judge-url or --judge-model.")
        base_settings = base_settings.model_copy(update={"judge": None})
    suite = get_suite(manifest.suite)
    scoring = settings.build_scoring_settings(suite, flags, base_settings)
    if ratings and not suite.rated_dimensions:
        raise InputError(
            f"--ratings does not apply, because the suite {suite.name} uses no ratings."
        )
    imported_ratings = read_ratings(ratings, suite.rated_dimensions) if ratings else None
    check_destination(out)
    with terminal.show_progress() as progress:
        result = offline.rescore_run(run, out, scoring, progress, imported_ratings or "kept")
    terminal.show_result(result, out, as_json)


def compare_runs(
    first: options.RunPath, second: options.RunPath, as_json: options.AsJson = False
) -> None:
    """Test whether two runs on the same samples differ significantly, and in which metrics."""
    from orchestrator.cli.output import terminal
    from scoring.pipeline import comparison

    run_comparison = comparison.compare_runs(first, second)
    if as_json:
        print(run_comparison.model_dump_json(indent=2))
    else:
        terminal.show_comparison(run_comparison, first, second)


def export_run(
    run: options.RunPath,
    out: Annotated[
        Path,
        Option(
            metavar="PATH", help="A .csv or .parquet file, or a new directory for a submission."
        ),
    ],
    asr_model: options.AsrModel = None,
    asr_url: options.AsrUrl = None,
    asr_device: options.AsrDevice = None,
) -> None:
    """Write a run's samples as a table, or its audio in the benchmark's submission layout."""
    from orchestrator.cli import settings
    from orchestrator.cli.output import terminal
    from orchestrator.runs import offline

    transcriber = settings.build_transcriber_settings(asr_model, asr_url, asr_device)
    with terminal.show_progress() as progress:
        export_summary = offline.export_run(run, out, transcriber, progress)
    terminal.print_message(f"Wrote {export_summary} to {out}")


def rank_teams(
    table: Annotated[
        Path,
        Argument(
            metavar="TABLE.csv", help="A table of each team's results, with the track's columns."
        ),
    ],
    track: Annotated[int, Option(min=1, max=2, help="The HumDial track.")] = 2,
    assignments: options.Assignments = None,
    rules: options.RuleSet = None,
    anchors: options.Anchors = None,
    as_json: options.AsJson = False,
) -> None:
    """Rank teams from a table of their results."""
    from orchestrator.cli import settings
    from orchestrator.cli.output import terminal
    from scoring.common.delay_anchors import create_delay_anchors
    from scoring.suites.humdial_duplex.ranking import rank_track_2

    if track == 1:
        from scoring.suites.humdial_emotion import SUITE
        from scoring.suites.humdial_emotion.ranking import DISPLAYED_COLUMNS, rank_track_1

        if rules or anchors:
            raise InputError("--rules and --delay-anchors apply only to track 2.")
        weights = SUITE.options(settings.apply_assignments({}, assignments)).weights
        ranked = rank_track_1(table, weights)
        columns = [name for name in DISPLAYED_COLUMNS if name in ranked[0]]
    else:
        if assignments:
            raise InputError("--set applies only to track 1.")
        if anchors and rules is Rules.HUMDIAL_2026:
            raise InputError(
                "Under humdial-2026, the anchors are derived from the table. Remove "
                "--delay-anchors."
            )
        ranked = rank_track_2(table, rules or Rules.ARENA, create_delay_anchors(anchors))
        columns = list(terminal.RANKING_COLUMNS)
    if as_json:
        print(json.dumps(ranked, indent=2, ensure_ascii=False))
    else:
        terminal.show_ranking(ranked, "Team", columns)
