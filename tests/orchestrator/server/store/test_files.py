"""Tests that the local and the S3 file storage behave identically, and of scratch directories."""

import multiprocessing
import os
import pickle
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from duplex_sim.atomic_write import write_text_atomically
from duplex_sim.errors import InputError, PlatformError
from orchestrator.server.store import bucket_files
from orchestrator.server.store.bucket import CREDENTIAL_VARIABLES, Bucket
from orchestrator.server.store.bucket_files import BucketFileStorage
from orchestrator.server.store.files import LocalFileStorage
from orchestrator.server.store.scratch import create_scratch_directory
from tests.support.buckets import create_temporary_storage
from tests.support.waiting import wait_until

RUN_DIRECTORY = "runs/1/played-1"
parametrize_bucket_only = pytest.mark.parametrize(
    "files", [pytest.param("bucket", marks=pytest.mark.s3)], indirect=True
)


@pytest.fixture(params=["directory", pytest.param("bucket", marks=pytest.mark.s3)])
def files(request, tmp_path):
    if request.param == "directory":
        yield LocalFileStorage(tmp_path)
    else:
        with create_temporary_storage() as address:
            yield pickle.loads(
                pickle.dumps(BucketFileStorage(tmp_path, Bucket.from_address(address)))
            )


@pytest.mark.parametrize("name", ["a.json", "deep/打断 #1 100%25+[x]~?.wav"])
def test_written_file_can_be_listed_read_and_deleted(files, name):
    key = f"{RUN_DIRECTORY}/{name}"
    files.write(key, b"old")
    files.write(key, b"0123456789")
    files.write(f"{RUN_DIRECTORY}0/other", b"in a sibling with a shared start")

    assert files.list_sizes(RUN_DIRECTORY) == {name: 10}
    assert (files.get_size(key), files.read(key), files.read(key, 7)) == (10, b"0123456789", b"789")
    assert files.compute_usage() == {"uploads": 0, "rounds": 0, "runs": 42}
    with files.open_local_file(key) as path:
        assert path.read_bytes() == b"0123456789"
    files.delete(key)
    assert (files.get_size(key), files.list_sizes(RUN_DIRECTORY)) == (None, {})
    with pytest.raises(FileNotFoundError):
        files.read(key)


@pytest.mark.parametrize("key", ["../outside", "/outside", "runs/../../outside", "", "a//b"])
def test_key_outside_the_storage_is_rejected(files, key):
    with pytest.raises(ValueError, match="inside the storage"):
        files.write(key, b"")


def test_concurrently_added_logs_get_distinct_keys(files):
    files.check_capabilities()
    logs = [str(number).encode() for number in range(6)]
    with ThreadPoolExecutor(6) as pool:
        keys = list(pool.map(lambda log: files.add_log(RUN_DIRECTORY, log), logs))

    assert [files.read(key) for key in keys] == logs
    assert set(files.list_sizes(f"{RUN_DIRECTORY}/logs")) == {
        f"agent-{number}.log" for number in range(1, 7)
    }


def test_files_of_a_failed_attempt_are_available_to_the_next_attempt(files):
    def fail_after_writing():
        with files.open_working_directory(RUN_DIRECTORY) as directory:
            write_text_atomically(directory / "judgements/paid-for.json", "yes")
            write_text_atomically(directory / ".lock", "")
            raise PlatformError("The judge is down.")

    with pytest.raises(PlatformError, match="judge"):
        fail_after_writing()

    assert files.list_sizes(RUN_DIRECTORY) == {"judgements/paid-for.json": 3}
    with files.open_working_directory(RUN_DIRECTORY) as directory:
        assert (directory / "judgements/paid-for.json").read_text() == "yes"


@parametrize_bucket_only
def test_files_are_uploaded_periodically_with_each_json_file_after_its_audio(files, monkeypatch):
    monkeypatch.setattr(bucket_files, "UPLOAD_INTERVAL_S", 0.01)
    uploaded_keys, write = [], Bucket.write
    monkeypatch.setattr(
        Bucket, "write", lambda *args: (write(*args), uploaded_keys.append(args[1]))
    )
    with files.open_working_directory(RUN_DIRECTORY) as directory:
        for number in range(20):
            write_text_atomically(directory / f"recordings/{number}.flac", "audio")
            write_text_atomically(directory / f"recordings/{number}.json", "{}")
        wait_until(lambda: len(files.list_sizes(RUN_DIRECTORY)) == 40)

    assert len(uploaded_keys) == 40
    assert all(
        uploaded_keys.index(key) >= uploaded_keys.index(key.replace(".json", ".flac"))
        for key in uploaded_keys
    )
    assert not any((files.data_directory / "scratch").iterdir())


@parametrize_bucket_only
def test_shards_download_only_matching_files_and_do_not_overwrite_logs(files):
    files.write(f"{RUN_DIRECTORY}/recordings/a.flac", b"audio")
    files.write(f"{RUN_DIRECTORY}/recordings/a.json", b"{}")
    with (
        files.open_working_directory(RUN_DIRECTORY, "*.json") as first_directory,
        files.open_working_directory(RUN_DIRECTORY, "*.json") as second_directory,
    ):
        assert [path.name for path in first_directory.glob("recordings/*")] == ["a.json"]
        write_text_atomically(first_directory / "logs/agent-1.log", "first")
        write_text_atomically(second_directory / "logs/agent-1.log", "second")

    assert {files.read(f"{RUN_DIRECTORY}/logs/agent-{number}.log") for number in (1, 2)} == {
        b"first",
        b"second",
    }


@parametrize_bucket_only
def test_bad_credentials_raise_a_platform_error_that_names_the_variables(files, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("AWS_SECRET_ACCESS_KEY", "not-the-secret")
        with pytest.raises(PlatformError, match="AWS_") as error_info:
            files.get_size("runs/a")
        assert "not-the-secret" not in str(error_info.value)
        # Without `_connect`, no request can be sent even if the credentials check is broken.
        patch.setattr("orchestrator.server.store.bucket._connect", None)
        for name in CREDENTIAL_VARIABLES:
            patch.delenv(name, raising=False)
        with pytest.raises(PlatformError, match="Set AWS_ACCESS_KEY_ID"):
            files.get_size("runs/a")


@pytest.mark.parametrize("address", ["bucket/a", "s3://", "s3://Bucket", "s3://bucket/a/../b"])
def test_invalid_s3_address_is_rejected(address):
    with pytest.raises(InputError, match="s3://BUCKET/PREFIX"):
        Bucket.from_address(address)


def _kill_self_in_scratch_directory(data_directory):
    with create_scratch_directory(data_directory) as directory:
        (directory / "large").touch()
        os.kill(os.getpid(), signal.SIGKILL)


def test_scratch_directory_is_removed_only_after_its_process_exits(tmp_path):
    with create_scratch_directory(tmp_path) as active_directory:
        killed_process = multiprocessing.get_context("fork").Process(
            target=_kill_self_in_scratch_directory, args=[tmp_path]
        )
        killed_process.start()
        killed_process.join()
        assert len(list(tmp_path.glob("scratch/*/large"))) == 1
        with create_scratch_directory(tmp_path) as new_directory:
            assert set(tmp_path.glob("scratch/*")) == {active_directory, new_directory}


def test_a_forked_process_does_not_delete_the_shared_test_database(harness):
    child = multiprocessing.get_context("fork").Process(target=int)
    child.start()
    child.join()
    assert Path(harness.store.engine.url.database).is_file()
