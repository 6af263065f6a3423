"""Generation of the `report.html` page of a judge audit."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from scoring.audit.diagnosis import CHANCE_PERCENT
from scoring.audit.results import AuditHeadline, AuditResult, Estimate, FamilyScores
from scoring.audit.scores import STATE_NAMES
from scoring.figures import Chart, Figure, Series, Table
from scoring.report.plots import ReportSection, write_figure_page

PERCENT_RANGE = (0, 100)


def write_report(output_directory: Path, audit: AuditResult) -> None:
    """Write `report.html` to `output_directory`, with one section per pair family."""
    summary = audit.summary
    sections = [
        ReportSection(
            f"{headline.family.capitalize()} pairs ({headline.pairs:,})",
            f"{headline.diagnosis} These results use the cue “{headline.cue}”.",
            list(_create_figures(audit.families[headline.family])),
            cards=_create_cards(headline),
        )
        for headline in summary.headlines
    ]
    introduction = (
        f"This audit ran on {audit.dataset} ({summary.dataset_hash[:12]}) on {summary.date}. A "
        "pair has two recordings of the same words with different emotions, and a reply that "
        "suits each recording. Ranges are 95% confidence intervals."
    )
    write_figure_page(output_directory, f"Audit of {summary.judge_model}", introduction, sections)


def _create_cards(headline: AuditHeadline) -> dict[str, tuple[str, str]]:
    """Return the formatted value and confidence interval of each headline rate, by title."""
    rates = {
        "Pointwise accuracy, %": headline.pointwise,
        "Pairwise accuracy, %": headline.pairwise,
        "Potemkin rate, %": headline.potemkin_rate,
    }
    return {name: (rate.value_text, rate.interval_text) for name, rate in rates.items()}


def _create_figures(scores: FamilyScores) -> Iterator[Figure]:
    """Yield the charts and tables of one pair family."""
    cues, scores_by_cue = [cue.value for cue in scores.cues], list(scores.cues.values())

    def create_series(name: str, estimates: Sequence[Estimate]) -> Series:
        values, intervals = (
            [estimate.value for estimate in estimates],
            [estimate.interval for estimate in estimates],
        )
        return Series(name=name, values=values, intervals=intervals)

    def create_cue_series(name: str, field: str) -> Series:
        return create_series(name, [getattr(cue_scores, field) for cue_scores in scores_by_cue])

    def create_rate_chart(title: str, note: str, quantity: str, *chart_series: Series) -> Chart:
        return Chart(
            kind="bars",
            title=title,
            note=note,
            x_label="Cue",
            y_label=f"{quantity} (%)",
            categories=cues,
            series=list(chart_series),
            baseline=CHANCE_PERCENT,
            span=PERCENT_RANGE,
        )

    yield create_rate_chart(
        "Does the judge pick the reply that suits the voice?",
        "The pointwise probe gives the judge one recording, as in an evaluation. The pairwise "
        "probe gives it both. The dashed line is chance level.",
        "Accuracy",
        create_cue_series("Pointwise", "pointwise"),
        create_cue_series("Pairwise", "pairwise"),
    )
    yield Chart(
        kind="bars",
        title="Which step fails?",
        note="The dashed line is chance level. Only the oracle probe can exceed it without audio.",
        y_label="Accuracy (%)",
        categories=[
            "Perception: name the emotion",
            "Oracle: pick the reply for the true emotion",
            "Staged: pick the reply for the perceived emotion",
        ],
        series=[create_series("Accuracy", [scores.perception, scores.oracle, scores.staged])],
        baseline=CHANCE_PERCENT,
        span=PERCENT_RANGE,
    )
    yield create_rate_chart(
        "Does the voice change the judge's choice?",
        "This is the percentage of pairs whose two recordings got the same reply. A judge that "
        "ignores the voice is at 100, and one that guesses is at the dashed line.",
        "Same reply",
        create_cue_series("Same reply", "same_reply_rate"),
    )
    yield create_rate_chart(
        "Potemkin rate",
        "This is the error rate on recordings whose perception and oracle answers were both "
        "correct. Lower is better, and a judge that guesses is at the dashed line.",
        "Wrong",
        create_cue_series("Potemkin rate", "potemkin_rate"),
    )
    yield create_rate_chart(
        "Position bias",
        "Only valid answers are counted. A judge without position bias is at the dashed line.",
        "Answers",
        create_cue_series("Pointwise: picks the first reply", "first_reply_rate"),
        create_cue_series("Pairwise: matches in the order given", "in_order_rate"),
    )
    differences = {
        "Pairwise minus pointwise": "gap",
        "Pointwise gain over no cue": "pointwise_cue_gain",
        "Pairwise gain over no cue": "pairwise_cue_gain",
    }
    yield Table(
        title="Gaps and gains",
        note="Values are in percentage points.",
        columns=["Cue", *differences],
        rows=[
            [cue, *(str(getattr(cue_scores, field) or "–") for field in differences.values())]
            for cue, cue_scores in zip(cues, scores_by_cue, strict=True)
        ],
    )
    yield Chart(
        kind="bars",
        title="The eight states",
        note="The three digits show whether the perception, oracle and pointwise answers for a "
        "recording were correct (1) or wrong (0).",
        y_label="Recordings (%)",
        span=PERCENT_RANGE,
        categories=[f"{name} {bits}" for bits, name in STATE_NAMES.items()],
        series=[
            create_series(f"Cue: {cue}", [cue_scores.states[bits] for bits in STATE_NAMES])
            for cue, cue_scores in scores.cues.items()
        ],
    )
    yield Table(
        title="Coverage",
        note="An invalid answer counts as wrong.",
        columns=["Probe", "Valid answers (%)"],
        rows=[
            *(
                [f"Pointwise, cue {cue}", cue_scores.pointwise_coverage]
                for cue, cue_scores in scores.cues.items()
            ),
            *(
                [f"Pairwise, cue {cue}", cue_scores.pairwise_coverage]
                for cue, cue_scores in scores.cues.items()
            ),
            ["Perception", scores.perception_coverage],
            ["Oracle", scores.oracle_coverage],
            ["Staged", scores.staged_coverage],
        ],
    )
