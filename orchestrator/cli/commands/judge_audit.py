"""The commands that test an audio judge."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from orchestrator.cli import options
from scoring.audit.enums import MAX_PAIRS, PromptCue


def audit_judge(
    dataset: Annotated[
        Path,
        Argument(
            metavar="DATASET", help="A file of pairs, or a directory or zip that contains one."
        ),
    ],
    out: Annotated[
        Path,
        Option(
            metavar="DIR", help="The audit directory. Repeat the same command to resume the audit."
        ),
    ],
    judge_url: Annotated[
        str,
        Option(
            metavar="URL",
            help="The base URL of an OpenAI-compatible judge, ending in /v1. Its API key is read "
            "from $ARENA_JUDGE_API_KEY.",
        ),
    ],
    judge_model: Annotated[str, Option(metavar="NAME", help="A model that accepts audio.")],
    judge_concurrency: Annotated[
        int, Option(metavar="N", help="The number of concurrent judge requests.")
    ] = 8,
    cue: Annotated[
        list[PromptCue] | None, Option(help="Test only this cue. Repeat the flag to test several.")
    ] = None,
    seed: Annotated[
        int, Option(metavar="N", help="The seed for the order of replies and recordings.")
    ] = 0,
    as_json: options.AsJson = False,
) -> None:
    """Test whether an audio judge's grades depend on the voice, or only on the words."""
    from orchestrator.cli import settings
    from orchestrator.cli.output import terminal
    from scoring.audit import runner
    from scoring.audit.pairs import read_pairs

    judge = settings.build_judge_settings(judge_url, judge_model, judge_concurrency)
    assert judge is not None
    with terminal.show_progress() as progress:
        pairs = read_pairs(dataset, progress)
        audit = runner.audit_judge(pairs, judge, out, cue or list(PromptCue), seed, progress)
    if as_json:
        print(audit.model_dump_json(indent=2))
        return
    for headline in audit.summary.headlines:
        terminal.print_message(f"{judge_model}, {headline.family} pairs: {headline.pairs:,}")
        terminal.print_table(
            ["Cue", "Pointwise", "Pairwise", "Potemkin rate"],
            (
                [name, str(scores.pointwise), str(scores.pairwise), str(scores.potemkin_rate)]
                for name, scores in audit.families[headline.family].cues.items()
            ),
        )
        terminal.print_message(f"{headline.diagnosis}\n")
    terminal.print_message(f"Report: {out / 'report.html'}")


def make_pairs(
    table: Annotated[
        Path,
        Argument(
            metavar="TABLE",
            help="A table with the columns audio, sentence, emotion and, optionally, speaker.",
        ),
    ],
    out: Annotated[Path, Option(metavar="FILE", help="The .jsonl file to write.")],
    replies: Annotated[
        Path | None,
        Option(
            metavar="TABLE", help="A table of custom replies, with the columns emotion and reply."
        ),
    ] = None,
    max_pair_count: Annotated[
        int,
        Option("--most", min=1, max=MAX_PAIRS, metavar="N", help="The maximum number of pairs."),
    ] = 200,
) -> None:
    """Build pairs for audit-judge from an emotional speech corpus with repeated sentences."""
    from orchestrator.cli.output import terminal
    from scoring.audit.pair_builder import build_pairs

    for line in build_pairs(table, out, replies, max_pair_count):
        terminal.print_message(line)
