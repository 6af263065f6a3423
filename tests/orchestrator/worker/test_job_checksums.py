"""Real jobs record the checksum of every file, and reject damaged input."""

import os
import pickle
from unittest import mock

import pytest

from orchestrator.images.archive import stream_without_tags
from orchestrator.server.model.enums import JobKind, SubmissionState
from orchestrator.server.queue.leases import JobOutcome
from orchestrator.server.services.uploads import delete_expired_uploads
from orchestrator.server.store.archives import CorruptChunkError
from orchestrator.server.store.backups import back_up
from orchestrator.server.store.checksums import is_manifest
from orchestrator.server.store.files import parse_job_directory
from orchestrator.server.store.tables import Job, Submission
from orchestrator.worker.task_factory import create_task
from tests.support.datasets import write_short_dataset
from tests.support.images.archives import SyntheticImage, create_docker_archive
from tests.support.server.harness import create_job_result, parametrize_backends
from tests.support.server.stored_files import (
    RECORDING,
    RELEASED_FILES,
    RELEASED_RUN,
    flip_byte,
    open_round,
    read_tree,
)


def run_job(harness, kind):
    """Run the next job of `kind`. Stored recordings replace the jobs that need a container."""
    job, files = harness.claim_job(kind), harness.store.files
    with harness.store.begin_read() as tx:
        task = create_task(tx, tx.get_row(Job, job.id))
    result = create_job_result(job)
    if kind in (JobKind.CHECK, JobKind.SCORE):
        with mock.patch.dict(os.environ):
            result = task.run(lambda progress: None)
    elif kind is not JobKind.LOAD:
        files.add_log(job.folder, b"The agent is listening.\n")
    if kind is JobKind.SHARD:
        for name, content in read_tree(RELEASED_FILES / RELEASED_RUN).items():
            if not name.startswith("logs/"):
                files.write(f"{job.folder}/{name}", content)
    harness.finish_job(job, task.add_manifests(JobOutcome("done", result=result)))
    return job.folder


@pytest.fixture
def run_directory(harness, tmp_path):
    """Return the run directory of a submission whose shard has finished."""
    harness.apply_round(dataset=str(write_short_dataset(tmp_path / "set", 1)))
    run_job(harness, JobKind.CHECK)
    harness.submit_reference("Red")
    return [run_job(harness, kind) for kind in (JobKind.LOAD, JobKind.SMOKE, JobKind.SHARD)][-1]


@parametrize_backends
def test_the_first_backup_detects_a_change_to_any_file_of_a_job(harness, run_directory, tmp_path):
    result_directory, files = run_job(harness, JobKind.SCORE), harness.store.files
    keys = sorted(
        key
        for key, _ in files.walk_job_files()
        if not is_manifest(key.removeprefix(f"{parse_job_directory(key)}/"))
    )
    assert {f"{result_directory}/report.html", f"{run_directory}/logs/agent-2.log"} < set(keys)
    for key in keys:
        files.write(key, flip_byte(files.read(key)))

    problems = back_up(harness.store, tmp_path / "backup").problems
    assert [
        problem.key for problem in problems if "match its checksum" in problem.description
    ] == keys


@parametrize_backends
def test_a_recording_that_changed_after_its_shard_is_not_scored(harness, run_directory):
    key = f"{run_directory}/{RECORDING}"
    harness.store.files.write(key, flip_byte(harness.store.files.read(key)))
    with pytest.raises(CorruptChunkError, match=f"{key} does not match its checksum"):
        run_job(harness, JobKind.SCORE)


@parametrize_backends
@pytest.mark.parametrize("damage", ["emptied", "truncated", "altered", "missing"])
def test_a_damaged_archive_is_a_platform_error_and_its_backup_is_kept(harness, damage, tmp_path):
    open_round(harness)
    content, files = create_docker_archive(SyntheticImage()), harness.store.files
    upload = harness.begin_upload("Red", content)
    harness.put_chunk("Red", upload, 0, content)
    submission_id = harness.submit_upload("Red", upload)["id"]
    back_up(harness.store, backup := tmp_path / "backup")
    key = f"uploads/{min(files.list_sizes('uploads'))}"
    damaged = {"emptied": b"", "truncated": content[:700], "altered": flip_byte(content)}
    files.write(key, damaged[damage]) if damage in damaged else files.delete(key)

    while job := harness.claim_job(JobKind.LOAD):
        with harness.store.begin_read() as tx:
            task = pickle.loads(pickle.dumps(create_task(tx, tx.get_row(Job, job.id))))
        with pytest.raises(CorruptChunkError, match=f"uploads/{upload['id']}") as raised:
            list(stream_without_tags(task.image.archive, "linux/amd64", task.image.name))
        harness.finish_job(job, task.classify_error(raised.value))
        harness.advance_clock(hours=49)
    with harness.store.begin_read() as tx:
        assert tx.get_row(Submission, submission_id).state is SubmissionState.FAILED

    delete_expired_uploads(harness.store)
    [problem] = back_up(harness.store, backup).problems
    assert "the backup has an intact copy" in problem.description
    assert (backup / "uploads" / upload["id"]).read_bytes() == content
