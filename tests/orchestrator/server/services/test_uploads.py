"""Tests of chunked image uploads: resumption, validation, limits and expiry."""

import gzip
import hashlib
import shutil
from dataclasses import replace
from types import SimpleNamespace

import pytest

from orchestrator.images import archive
from orchestrator.server.model.enums import JobKind
from orchestrator.server.queue.leases import JobOutcome
from orchestrator.server.services import uploads
from orchestrator.server.store import archives
from tests.support.images.archives import (
    SyntheticImage,
    append_tar_members,
    create_docker_archive,
    create_oci_archive,
    encode_json,
)
from tests.support.server.harness import BUCKET_BACKEND, parametrize_backends

CHUNK_BYTES = 4096


@pytest.fixture(autouse=True)
def _round_with_small_chunks(harness, monkeypatch):
    for module in (uploads, archives):
        monkeypatch.setattr(module, "CHUNK_BYTES", CHUNK_BYTES)
    harness.open_round()


def split_into_chunks(content):
    return [
        content[offset : offset + CHUNK_BYTES] for offset in range(0, len(content), CHUNK_BYTES)
    ]


def upload_archive(harness, content):
    upload = harness.begin_upload("Red", content)
    for index, chunk in enumerate(split_into_chunks(content)):
        harness.put_chunk("Red", upload, index, chunk)
    return upload


def create_docker_25_archive(image):
    """Return an OCI archive of `image` that also has the legacy manifest.json, as in Docker 25."""
    return append_tar_members(
        create_oci_archive(image), {"manifest.json": encode_json([image.manifest_entry])}
    )


@parametrize_backends
def test_an_interrupted_upload_resumes_with_only_the_missing_chunks(harness):
    content = create_docker_archive(SyntheticImage(size=3 * CHUNK_BYTES))
    chunks, interrupted_upload = split_into_chunks(content), harness.begin_upload("Red", content)
    for index in (2, 0):
        harness.put_chunk("Red", interrupted_upload, index, chunks[index])
    assert (
        f"lacks {len(chunks) - 2} of"
        in harness.submit_upload("Red", interrupted_upload, 409)["detail"]
    )
    harness.advance_clock(hours=47)
    uploads.delete_expired_uploads(harness.store)
    resumed_upload = harness.begin_upload("Red", content)
    stored_checksums = {
        index: checksum for index, checksum in enumerate(resumed_upload["chunks"]) if checksum
    }
    assert stored_checksums == {
        index: hashlib.sha256(chunks[index]).hexdigest() for index in (0, 2)
    }
    for index in set(range(len(chunks))) - set(stored_checksums):
        harness.put_chunk("Red", resumed_upload, index, chunks[index])
    assert harness.submit_upload("Red", resumed_upload)["state"] == "checking"
    assert harness.read_uploaded_archive(interrupted_upload) == content


def test_a_chunk_with_an_invalid_checksum_length_or_index_is_not_stored(harness):
    upload = harness.begin_upload("Red", b"abc")
    assert "Send it again" in harness.put_chunk("Red", upload, 0, b"abc", 422, "0" * 64)["detail"]
    for index, chunk in [(0, b"ab"), (0, b"abcd"), (1, b"abc"), (1, b"")]:
        harness.put_chunk("Red", upload, index, chunk, 422)
    assert harness.begin_upload("Red", b"abc")["chunks"] == [None]


@parametrize_backends
def test_a_submitted_archive_is_immutable_and_submitting_it_is_idempotent(harness):
    upload = upload_archive(harness, create_docker_archive(SyntheticImage()))
    assert harness.submit_upload("Red", upload)["id"] == harness.submit_upload("Red", upload)["id"]
    harness.put_chunk("Red", upload, 0, bytes(CHUNK_BYTES), 409)
    assert harness.get_allowance("Red")["today"] == 2


@pytest.mark.parametrize(
    "create_archive",
    [
        create_docker_25_archive,
        create_oci_archive,
        lambda image: gzip.compress(create_docker_archive(image)),
    ],
)
def test_docker_25_oci_and_compressed_archives_are_accepted(harness, create_archive):
    harness.submit_upload("Red", upload_archive(harness, create_archive(SyntheticImage())), 201)


@pytest.mark.parametrize(
    ("content", "remediation"),
    [
        (create_docker_archive(SyntheticImage("arm64")), "docker build --platform linux/amd64"),
        (create_docker_archive(SyntheticImage(), SyntheticImage()), "docker save"),
        (create_docker_archive(SyntheticImage(size=CHUNK_BYTES))[:CHUNK_BYTES], "docker save"),
    ],
    ids=["arm64", "two images", "truncated"],
)
def test_an_invalid_archive_is_rejected_immediately_with_a_remediation_and_uses_no_quota(
    harness, content, remediation
):
    initial_quota, upload = harness.get_allowance("Red"), upload_archive(harness, content)
    assert remediation in harness.submit_upload("Red", upload, 422)["detail"]
    assert harness.get_allowance("Red") == initial_quota
    assert not harness.store.archives.list_upload_ids()


def test_an_archive_over_the_size_limit_or_the_free_space_is_rejected_before_upload(
    harness, monkeypatch
):
    harness.store.settings = replace(harness.store.settings, max_upload_bytes=3)
    harness.begin_upload("Red", b"abc")
    harness.begin_upload("Red", b"abcd", 413)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=0))
    harness.begin_upload("Red", b"ab", 507)


def test_a_submission_cancelled_after_the_upload_expiry_period_can_still_be_rerun(harness):
    upload = upload_archive(harness, create_docker_archive(SyntheticImage()))
    submission_id = harness.submit_upload("Red", upload)["id"]
    harness.advance_clock(hours=49)
    harness.post_submission_action(submission_id, "cancel")
    harness.advance_clock(hours=47)
    uploads.delete_expired_uploads(harness.store)
    assert harness.post_submission_action(submission_id, "rerun")["state"] == "checking"


@parametrize_backends
def test_expiry_keeps_only_the_archives_that_submissions_need(harness):
    scored_upload, rejected_upload, _abandoned_upload = (
        upload_archive(harness, gzip.compress(create_docker_archive(SyntheticImage(size=size))))
        for size in (1, 500, 1000)
    )
    submission_id = harness.submit_upload("Red", scored_upload)["id"]
    harness.complete_jobs()
    harness.submit_upload("Red", rejected_upload)
    harness.post_submission_action(submission_id, "rerun")
    while job := harness.claim_job(JobKind.LOAD):
        harness.finish_job(job, JobOutcome("refused", "The image cannot be loaded."))
    harness.advance_clock(hours=49)
    uploads.delete_expired_uploads(harness.store)
    assert {name[:32] for name in harness.store.files.list_sizes("uploads")} == {
        scored_upload["id"]
    }
    assert harness.store.files.compute_usage()["uploads"] == scored_upload["size"]


@parametrize_backends
def test_a_resent_chunk_replaces_the_previous_one_and_uses_no_additional_storage(harness):
    upload = harness.begin_upload("Red", b"abc")
    for chunk in (b"abc", b"xyz", b"abc", b"end"):
        harness.put_chunk("Red", upload, 0, chunk)
    assert harness.read_uploaded_archive(upload) == b"end"
    assert harness.store.files.compute_usage()["uploads"] == 3


@pytest.mark.parametrize("harness", [BUCKET_BACKEND], indirect=True)
def test_an_archive_modified_by_another_replica_during_validation_is_rejected(harness, monkeypatch):
    upload = upload_archive(harness, create_docker_archive(SyntheticImage()))
    original_check_archive = archive.check_archive

    def check_archive_then_replace_chunk(*arguments):
        original_check_archive(*arguments)
        harness.put_chunk("Red", upload, 0, bytes(CHUNK_BYTES))

    monkeypatch.setattr(archive, "check_archive", check_archive_then_replace_chunk)
    assert "changed while" in harness.submit_upload("Red", upload, 409)["detail"]
    assert harness.call_api("Red", "GET", "/submissions") == []


@parametrize_backends
@pytest.mark.parametrize("corrupting_operation", ["delete", "write"])
def test_a_missing_or_corrupt_chunk_is_a_platform_error(harness, corrupting_operation):
    upload, files = (
        upload_archive(harness, create_docker_archive(SyntheticImage())),
        harness.store.files,
    )
    key = f"uploads/{min(files.list_sizes('uploads'))}"
    files.delete(key) if corrupting_operation == "delete" else files.write(key, bytes(CHUNK_BYTES))
    harness.submit_upload("Red", upload, 503)
    harness.submit_upload("Red", upload, 404)
    harness.submit_upload("Red", upload_archive(harness, create_docker_archive(SyntheticImage())))
