"""The entry point that runs a judge audit and writes its output directory."""

from collections.abc import Collection, Iterable
from datetime import UTC, datetime
from importlib.metadata import version
from pathlib import Path

from duplex_sim.atomic_write import write_atomically, write_text_atomically
from duplex_sim.errors import InputError
from scoring.audit.diagnosis import create_headline
from scoring.audit.enums import PairFamily, PromptCue
from scoring.audit.pairs import PairDataset
from scoring.audit.probe_runner import ProbeAnswer, ProbeRunner
from scoring.audit.questions import assign_presentation_orders
from scoring.audit.report import write_report
from scoring.audit.results import RESULT_FILE, AuditResult, AuditSummary, parse_summary
from scoring.audit.scores import PairClusters, score_family
from scoring.common.progress import Progress
from scoring.judge import Judge, JudgeSettings

ANSWERS_FILE = "answers.jsonl"


def audit_judge(
    pairs: PairDataset,
    settings: JudgeSettings,
    output_directory: Path,
    cues: Collection[PromptCue],
    seed: int,
    progress: Progress,
) -> AuditResult:
    """Audit the judge in `settings` on `pairs`, and write the results to `output_directory`.

    Judgements that are already cached there are reused. An outage raises `JudgeError`, and no
    scores are written.
    """
    _check_output_directory(output_directory, settings.model, pairs.hash)
    families = {
        family: members
        for family in PairFamily
        if (
            members := [
                validated for validated in pairs.validated_pairs if validated.pair.family is family
            ]
        )
    }
    cues_by_family = {
        family: [cue for cue in PromptCue if cue in cues and cue.is_applicable_to(family)]
        for family in families
    }
    if not all(cues_by_family.values()):
        raise InputError("The transition cue is only for positional pairs. Add another --cue.")
    judge = Judge(settings, output_directory / "judgements")
    scores, all_answers = {}, list[ProbeAnswer]()
    for family, members in families.items():
        probe_runner = ProbeRunner(
            judge, pairs.files, family, assign_presentation_orders(members, seed), progress
        )
        answers = probe_runner.run_probes(cues_by_family[family])
        scores[family] = score_family(
            answers, PairClusters.from_recordings([member.audio_hashes for member in members])
        )
        all_answers += (answer for probe_answers in answers.values() for answer in probe_answers)
    audit = AuditResult(
        summary=AuditSummary(
            judge_model=settings.model,
            date=datetime.now(UTC).date(),
            dataset_hash=pairs.hash,
            headlines=[create_headline(family, scores[family]) for family in scores],
        ),
        version=version("duplex-arena"),
        dataset=pairs.files.name,
        seed=seed,
        families=scores,
    )
    _write_outputs(output_directory, audit, all_answers)
    return audit


def _check_output_directory(output_directory: Path, judge_model: str, dataset_hash: str) -> None:
    """Raise `InputError` if the audit would overwrite a different audit or unrelated files."""
    if output_directory.exists() and not output_directory.is_dir():
        raise InputError(f"{output_directory} is a file, but --out must name a directory.")
    if (output_directory / RESULT_FILE).exists():
        try:
            existing = parse_summary((output_directory / RESULT_FILE).read_bytes())
        except InputError as error:
            raise InputError(
                f"{output_directory / RESULT_FILE}: {error} Use another --out."
            ) from error
        if (existing.judge_model, existing.dataset_hash) != (judge_model, dataset_hash):
            difference = (
                "other pairs" if existing.judge_model == judge_model else existing.judge_model
            )
            raise InputError(
                f"{output_directory} contains an audit of {difference}. Use another --out."
            )
    elif not (output_directory / "judgements").exists() or (output_directory / "run.json").exists():
        for name in (ANSWERS_FILE, "report.html", "run.json"):
            if (output_directory / name).exists():
                raise InputError(
                    f"{output_directory} contains {name}, which is not from an audit. Use another "
                    "--out."
                )


def _write_outputs(
    output_directory: Path, audit: AuditResult, answers: Iterable[ProbeAnswer]
) -> None:
    """Write the answers, the report and `audit.json`.

    `audit.json` is written last, so that its presence means that the audit is complete.
    """
    with (
        write_atomically(output_directory / ANSWERS_FILE) as temporary_path,
        temporary_path.open("w", encoding="utf-8") as file,
    ):
        file.writelines(answer.model_dump_json() + "\n" for answer in answers)
    write_report(output_directory, audit)
    write_text_atomically(output_directory / RESULT_FILE, audit.model_dump_json(indent=2) + "\n")
