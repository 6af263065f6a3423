"""This module deletes replaced runs and superseded archives, keeping all scores and reports."""

from collections import defaultdict
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta
from functools import cache, partial

from sqlalchemy import Select, select
from sqlalchemy.exc import OperationalError

from orchestrator.server.model.enums import OPEN_JOB_STATES, JobKind, SubmissionState
from orchestrator.server.model.errors import ConflictError
from orchestrator.server.services import ranking
from orchestrator.server.services.submission_views import can_see_scores
from orchestrator.server.store import ANONYMOUS_CALLER, Store, Transaction, checksums, deletions
from orchestrator.server.store.archives import CorruptChunkError
from orchestrator.server.store.file_validation import find_format_error, list_required_files
from orchestrator.server.store.files import parse_job_directory
from orchestrator.server.store.tables import Job, Round, Submission, Upload


@dataclass(frozen=True)
class RetentionPolicy:
    """The settings that decide which job directories and archives are deleted."""

    round_ids: Collection[str]
    """Archives are deleted only in the rounds with these ids."""
    keep_count: int
    """The number of each team's best or latest submissions whose archives are kept.

    After a disqualification or a rescore, any of them can become the team's counted submission.
    """
    min_age: timedelta
    """A submission is pruned only this long after its last job, because a backup or a dispute may
    need the files that the job replaced.
    """


@dataclass(frozen=True)
class PruneResult:
    """The directories and archives that were deleted, or that a dry run would delete."""

    directories: set[str]
    archives: dict[str, int]
    """This maps each upload id to the size of its archive in bytes."""
    retained: dict[str, str]
    """This maps each replaced directory that is kept to the damage found in its replacement."""

    @property
    def archive_bytes(self) -> int:
        return sum(self.archives.values())


def prune_storage(store: Store, policy: RetentionPolicy, delete: bool) -> PruneResult:
    """Find the files that `policy` does not retain, and delete them if `delete` is true.

    It is safe to call while the server runs, and to repeat after an interruption.
    """
    store.verify_pairing()
    stored_directories = {parse_job_directory(key) for key, _ in store.files.walk_job_files()}
    with store.begin_read() as tx:
        replacements, archives = (
            _find_replaced_directories(tx, policy),
            _find_superseded_archives(tx, policy),
        )
    find_damage = cache(partial(_find_result_damage, store))
    retained = {
        directory: damage
        for directory, result_directory in replacements.items()
        if directory in stored_directories
        and result_directory
        and (damage := find_damage(result_directory))
    }
    deletable = replacements.keys() - retained
    directories = {directory for directory in deletable if directory in stored_directories}
    if not delete:
        return PruneResult(directories, archives, retained)
    store.verify_pairing()
    # The deletion records are written first, so that a concurrent backup does not report the files
    # as missing. That fails if the database's disk is full, so they are written again afterwards.
    with suppress(OperationalError):
        deletions.record_deleted_directories(store, deletable)
    for directory in directories:
        store.files.delete_directory(directory)
    deletions.record_deleted_directories(store, deletable)
    with store.begin_write() as tx:
        # The query is repeated because a team may have chosen a submission in the meantime.
        archives = _find_superseded_archives(tx, policy)
        for upload_id in archives:
            deletions.delete_uploads(tx, Upload.id == upload_id)
        tx.record_audit_event(
            "server.prune", "server", folders=len(directories), archives=len(archives)
        )
    store.record_checkpoint()
    deletions.remove_deleted_archives(store, archives)
    return PruneResult(directories, archives, retained)


def _find_result_damage(store: Store, directory: str) -> str | None:
    """Return a description of the first missing or damaged file of a result, if there is one."""
    files = store.files
    with store.begin_read() as tx:
        manifests = checksums.list_manifests(tx.db, directory)
    try:
        for name, expected in checksums.read_checksums(files, directory, manifests).items():
            if damage := checksums.find_stored_damage(files, f"{directory}/{name}", expected):
                return f"{directory}/{name} {damage}."
    except CorruptChunkError as error:
        return str(error)
    if manifests:
        return None
    names = list_required_files(files, directory, JobKind.SCORE, files.list_sizes(directory))
    with files.open_directory(directory) as local_directory:
        for name in sorted(names):
            if damage := find_format_error(local_directory / name, name):
                return f"{directory}/{name} {damage}."
    return None


def _select_recently_active_ids(tx: Transaction, policy: RetentionPolicy) -> Select[int | None]:
    """Return a query for the ids of submissions that have an open or recently finished job."""
    is_recent = Job.state.in_(OPEN_JOB_STATES) | (Job.finished_at > tx.now - policy.min_age)
    return select(Job.submission_id).where(Job.submission_id.is_not(None), is_recent)


def _find_replaced_directories(tx: Transaction, policy: RetentionPolicy) -> dict[str, str | None]:
    """Map each job directory that is no longer used to its submission's result directory."""
    replaced_directories = (
        select(Job.folder, Submission.result_folder)
        .join(Submission)
        .where(
            Submission.id.not_in(_select_recently_active_ids(tx, policy)),
            Job.folder.is_distinct_from(Submission.recordings_folder),
            Job.folder.is_distinct_from(Submission.result_folder),
        )
    )
    return {
        directory: result for directory, result in tx.db.execute(replaced_directories) if directory
    }


def _find_superseded_archives(tx: Transaction, policy: RetentionPolicy) -> dict[str, int]:
    """Return the size of each archive that only superseded submissions use, by upload id.

    A submission that was carried over to a final round shares the archive of its original.
    """
    superseded_ids = {
        submission_id
        for round_id in policy.round_ids
        for submission_id in _iter_superseded_ids(tx, tx.get_row(Round, round_id), policy)
    }
    superseded_ids.difference_update(tx.db.scalars(_select_recently_active_ids(tx, policy)))
    upload_references = tx.db.execute(
        select(Submission.id, Upload.id, Upload.size).join(Upload)
    ).all()
    required_upload_ids = {
        upload_id
        for submission_id, upload_id, _ in upload_references
        if submission_id not in superseded_ids
    }
    return {
        upload_id: size
        for _, upload_id, size in upload_references
        if upload_id not in required_upload_ids
    }


def _iter_superseded_ids(tx: Transaction, round_: Round, policy: RetentionPolicy) -> Iterator[int]:
    """Yield the ids of the submissions to `round_` whose archives need not be retained."""
    if not can_see_scores(ANONYMOUS_CALLER, round_):
        raise ConflictError(
            f"The scores of {round_.id} are hidden, and a team could infer them from which of its "
            "archives are deleted. Publish the round first."
        )
    ranked_submissions = select(Submission.team_id, Submission.id, Submission.score).where(
        Submission.round_id == round_.id,
        Submission.state == SubmissionState.DONE,
        Submission.team_id.is_not(None),
        Submission.score.is_not(None),
        Submission.disqualified.is_(None),
    )
    submissions_by_team = defaultdict(list)
    for submission in tx.db.execute(
        ranked_submissions.order_by(Submission.received_at, Submission.id)
    ):
        submissions_by_team[submission.team_id].append(submission)
    retained_ids = {
        *ranking.list_counted_submission_ids(tx, round_),
        *(row["submission_id"] for row in round_.frozen_board or ()),
        *tx.db.scalars(select(Submission.id).filter_by(round_id=round_.id, chosen=True)),
    }
    spec = round_.spec
    for team_submissions in submissions_by_team.values():
        best_first = sorted(
            team_submissions, key=lambda row: row.score, reverse=not spec.ranking.lower_is_better
        )
        by_priority = team_submissions[::-1] if spec.counts == "latest" else best_first
        retained_ids.update(
            row.id for row in (*by_priority[: policy.keep_count], team_submissions[-1])
        )
        yield from (row.id for row in team_submissions if row.id not in retained_ids)
