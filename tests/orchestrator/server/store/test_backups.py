"""Backups verify every file, and restore into the set-up that they came from or another."""

import shutil
import sqlite3
from contextlib import closing
from datetime import timedelta

import pytest
from filelock import FileLock
from sqlalchemy import select

from duplex_sim.errors import InputError, PlatformError
from orchestrator.server.model.enums import JobKind
from orchestrator.server.model.settings import ServerSettings
from orchestrator.server.services import uploads
from orchestrator.server.services.retention import RetentionPolicy, prune_storage
from orchestrator.server.store import backups
from orchestrator.server.store.backups import BackupReport, back_up, restore
from orchestrator.server.store.files import LocalFileStorage
from orchestrator.server.store.tables import Submission
from tests.support.datasets import run_arena
from tests.support.paths import ROOT
from tests.support.server.harness import BUCKET_BACKEND, ServerHarness, parametrize_backends
from tests.support.server.processes import DATABASES
from tests.support.server.stored_files import (
    RECORDING,
    RELEASED_CHECK,
    RELEASED_FILES,
    RELEASED_RESULT,
    add_submission,
    create_released_backup,
    create_released_server,
    create_settings,
    create_store,
    flip_byte,
    open_round,
    open_store,
    read_tree,
    run_jobs,
)

SET_UPS = [*DATABASES, BUCKET_BACKEND]
DAMAGES = {"emptied": lambda content: b"", "same size": flip_byte, "missing": lambda content: None}


@pytest.fixture
def backup(tmp_path):
    return tmp_path / "backup"


@pytest.fixture
def result(harness):
    """The result directory of Red's scored submission."""
    open_round(harness)
    return add_submission(harness, "Red", 70)[2]


@pytest.fixture(params=DATABASES)
def upgraded(request, tmp_path):
    """A server whose files were stored by version 0.1.0, a day after its backup."""
    with create_settings(tmp_path / "data", request.param) as settings:
        create_released_server(settings)
        with open_store(settings) as store:
            ServerHarness(store).advance_clock(days=1)
            yield store


def damage_file(files, key, damage):
    content = DAMAGES[damage](files.read(key))
    files.delete(key) if content is None else files.write(key, content)


def list_one_key_of_each_kind(store, result):
    """Return the keys of a recording, a result, a report, a log and a checked dataset."""
    dataset = next(key for key, _ in store.files.walk_job_files() if key.endswith("dataset.jsonl"))
    names = (RECORDING, "result.json", "report.html", "logs/agent-1.log")
    return sorted([dataset, *(f"{result}/{name}" for name in names)])


def get_keys(problems):
    return [problem.key for problem in problems]


def read_job_files(store):
    return {key: store.files.read(key) for key, _ in store.files.walk_job_files()}


def read_copies(backup):
    return {key: content for key, content in read_tree(backup).items() if "/" in key}


@parametrize_backends
@pytest.mark.parametrize("target", SET_UPS)
def test_a_restored_server_has_the_leaderboard_files_and_logins_and_continues(
    harness, target, backup
):
    open_round(harness)
    submission_id, upload, result = add_submission(harness, "Red", 70)
    waiting, tokens = (
        harness.submit_reference("Blue"),
        {who: harness.get_token(who) for who in ("Red", "Blue")},
    )
    harness.put_chunk("Blue", harness.begin_upload("Blue", b"unfinished"), 0, b"unfinished")
    expected_files = read_job_files(harness.store)
    harness.store.files.write("runs/9/played-99/run.json", b"of a job that came after the snapshot")
    assert back_up(harness.store, backup) == BackupReport()

    with create_store(backup.with_name("new"), target) as store:
        assert restore(store, backup) == []
        assert read_job_files(store) == expected_files
        restored = ServerHarness(store)
        restored._tokens |= tokens
        report = restored.send_request(
            "Red", "GET", f"/api/submissions/{submission_id}/files/report.html"
        )
        assert report.content == expected_files[f"{result}/report.html"]
        assert (
            restored.read_uploaded_archive(upload)
            == (backup / "uploads" / upload["id"]).read_bytes()
        )
        assert restored.begin_upload("Blue", b"unfinished")["chunks"] == [None]
        restored.advance_clock(minutes=1)
        run_jobs(restored, 80)
        assert add_submission(restored, "Green", 60)[0] == waiting + 1
        assert restored.get_standings() == [("Blue", 80), ("Red", 70), ("Green", 60)]
        assert back_up(store, backup) == BackupReport()
    assert backup.stat().st_mode & 0o077 == 0


def test_a_repeated_backup_writes_only_what_is_new(harness, result, backup):
    back_up(harness.store, backup)
    before = {key: (backup / key).stat().st_mtime_ns for key in read_copies(backup)}
    add_submission(harness, "Blue", 80)
    back_up(harness.store, backup)

    assert f"{result}/{RECORDING}" in before
    assert {key: (backup / key).stat().st_mtime_ns for key in before} == before
    with create_store(backup.with_name("new")) as store:
        restore(store, backup)
        assert ServerHarness(store).get_standings() == [("Blue", 80), ("Red", 70)]


@parametrize_backends
@pytest.mark.parametrize("damage", DAMAGES)
def test_damage_on_the_server_is_listed_and_never_reaches_a_backup(harness, result, backup, damage):
    back_up(harness.store, backup)
    intact = read_copies(backup)
    archive = f"uploads/{min(harness.store.files.list_sizes('uploads'))}"
    keys = list_one_key_of_each_kind(harness.store, result)
    for key in (*keys, archive):
        damage_file(harness.store.files, key, damage)
    keys.append(max(intact))

    repeat = back_up(harness.store, backup).problems
    assert get_keys(repeat) == keys
    assert all("has an intact copy" in problem.description for problem in repeat)
    assert read_copies(backup) == intact

    first = back_up(harness.store, other := backup.with_name("other")).problems
    assert get_keys(first) == keys
    assert all("has no intact copy" in problem.description for problem in first)
    assert read_copies(other) == {key: intact[key] for key in intact.keys() - keys}


@parametrize_backends
def test_a_missing_submission_directory_fails_both_backup_and_restore(harness, result, backup):
    directories = [
        f"runs/1/{name}" for name in sorted(harness.store.files.list_directories("runs/1"))
    ]
    harness.store.files.delete_directory("runs/1")

    assert get_keys(back_up(harness.store, backup).problems) == directories
    with create_store(backup.with_name("new")) as store:
        assert get_keys(restore(store, backup)) == directories


@parametrize_backends
@pytest.mark.parametrize("damage", DAMAGES)
def test_damage_in_a_backup_is_not_restored_and_a_repeat_repairs_it(
    harness, result, backup, damage
):
    back_up(harness.store, backup)
    intact, copies = read_copies(backup), LocalFileStorage(backup)
    keys = [*list_one_key_of_each_kind(harness.store, result), max(intact)]
    for key in keys:
        damage_file(copies, key, damage)

    backend = "postgres" if harness.store.engine.name == "postgresql" else "sqlite"
    with create_store(backup.with_name("new"), backend) as store:
        assert get_keys(restore(store, backup)) == keys
        assert read_job_files(store) == {key: intact[key] for key in intact.keys() - keys}
        assert not store.archives.list_upload_ids()
        assert ServerHarness(store).get_standings() == [("Red", 70)]

    repaired_keys = [] if damage == "missing" else keys
    assert back_up(harness.store, backup) == BackupReport(repaired_keys=repaired_keys)
    assert read_copies(backup) == intact


@parametrize_backends
def test_a_damaged_manifest_is_listed_and_the_copy_in_the_backup_is_used(harness, result, backup):
    back_up(harness.store, backup)
    intact = read_copies(backup)
    keys = [f"{result}/checksums/{min(harness.store.files.list_sizes(f'{result}/checksums'))}"]
    keys.append(f"{result}/report.html")
    for key in keys:
        damage_file(harness.store.files, key, "same size")
    assert get_keys(back_up(harness.store, backup).problems) == keys
    assert read_copies(backup) == intact


def test_bytes_appended_to_an_archive_are_detected_on_either_side(harness, result, backup):
    back_up(harness.store, backup)
    key = max(intact := read_copies(backup))
    for root in (backup, harness.store.data_directory):
        (root / key).write_bytes(intact[key] + b"extra")
    report = back_up(harness.store, backup)
    assert (get_keys(report.problems), report.repaired_keys) == ([key], [key])
    assert read_copies(backup) == intact


@pytest.mark.parametrize("damage", ["emptied", "same size"])
def test_a_damaged_backup_database_is_rejected_and_then_repaired(harness, result, backup, damage):
    back_up(harness.store, backup)
    damage_file(LocalFileStorage(backup), "backup.db", damage)
    with create_store(backup.with_name("new")) as store:
        with pytest.raises(PlatformError, match="does not match its checksum"):
            restore(store, backup)
        assert back_up(harness.store, backup) == BackupReport(repaired_keys=["backup.db"])
        assert restore(store, backup) == []


def test_the_commands_exit_with_status_1_and_the_list(tmp_path, backup):
    create_released_server(ServerSettings(data := tmp_path / "data"))
    (data / (key := f"{RELEASED_RESULT}/{RECORDING}")).write_bytes(b"")
    error = run_arena("admin", "backup", backup, "--data", data, status=1).stderr
    assert f"\n  {key} is empty on the server" in error
    error = run_arena("admin", "restore", backup, "--data", tmp_path / "new", status=1).stderr
    assert f"\n  {key} is missing in the backup" in error


@parametrize_backends
def test_files_of_a_running_job_may_change_but_are_verified(harness, result, backup):
    harness.submit_reference("Blue")
    harness.finish_job(harness.claim_job(JobKind.LOAD))
    files, directory = harness.store.files, harness.claim_job(JobKind.SMOKE).folder
    log, recording = f"{directory}/logs/agent-1.log", f"{directory}/{RECORDING}"
    files.write(recording, audio := files.read(f"{result}/{RECORDING}"))
    for content in (b"one\n", b"one\ntwo\n"):
        files.write(log, content)
        assert back_up(harness.store, backup) == BackupReport()
        assert (backup / log).read_bytes() == content

    for key in (log, recording):
        files.write(key, b"")
    assert get_keys(back_up(harness.store, backup).problems) == [log, recording]
    assert ((backup / log).read_bytes(), (backup / recording).read_bytes()) == (content, audio)
    (backup / log).write_bytes(flip_byte(content))
    with create_store(backup.with_name("new")) as store:
        assert get_keys(restore(store, backup)) == [log]


@parametrize_backends
def test_pruning_during_a_backup_is_not_damage(harness, result, backup, monkeypatch):
    add_submission(harness, "Red", 80)
    back_up_directories = backups._back_up_directories

    def prune_first(*arguments):
        pruned = prune_storage(harness.store, RetentionPolicy(["dev"], 1, timedelta()), delete=True)
        assert (len(pruned.directories), len(pruned.archives)) == (2, 1)
        back_up_directories(*arguments)

    monkeypatch.setattr(backups, "_back_up_directories", prune_first)
    assert back_up(harness.store, backup) == BackupReport()
    with create_store(backup.with_name("new")) as store:
        assert restore(store, backup) == []


@parametrize_backends
def test_only_archives_with_a_deletion_record_are_removed(harness, result, backup):
    [outdone] = harness.store.archives.list_upload_ids()
    best = add_submission(harness, "Red", 80)[1]["id"]
    back_up(harness.store, backup)
    (backup / "uploads/unknown").write_bytes(b"archive")
    harness.store.archives.write_chunk("unknown", 0, b"archive")
    prune_storage(harness.store, RetentionPolicy(["dev"], 1, timedelta()), delete=True)
    uploads.delete_expired_uploads(harness.store)
    assert (backup / "uploads" / outdone).exists()

    assert back_up(harness.store, backup) == BackupReport()
    assert {path.name for path in (backup / "uploads").iterdir()} == {best, "unknown"}
    stored_ids = {
        name.partition("/")[0].removesuffix(".lock")
        for name in harness.store.files.list_sizes("uploads")
    }
    assert stored_ids == {best, "unknown"}


@pytest.mark.parametrize("target", SET_UPS)
def test_a_released_backup_restores_completely_and_gets_checksums(target, backup):
    before = read_tree(create_released_backup(backup))
    with create_store(backup.with_name("new"), target) as store:
        assert restore(store, backup) == []
        assert read_tree(backup) == before
        harness, restored = ServerHarness(store), read_job_files(store)
        harness.advance_clock(days=1)
        for key, content in read_tree(RELEASED_FILES).items():
            is_archive = key.startswith("uploads/")
            assert (
                harness.read_uploaded_archive({"id": key[8:]}) if is_archive else restored[key]
            ) == content
        assert back_up(store, backup) == BackupReport()

        damage_file(store.files, key := f"{RELEASED_RESULT}/report.html", "same size")
        assert get_keys(back_up(store, backup.with_name("other")).problems) == [key]


@pytest.mark.parametrize("damage", DAMAGES)
def test_a_damaged_recording_in_a_released_backup_is_listed_and_repaired(upgraded, backup, damage):
    create_released_backup(backup)
    damage_file(LocalFileStorage(backup), key := f"{RELEASED_RESULT}/{RECORDING}", damage)
    with create_store(backup.with_name("new")) as store:
        assert get_keys(restore(store, backup)) == [key]
    assert back_up(upgraded, backup).problems == []
    assert read_tree(RELEASED_FILES).items() <= read_tree(backup).items()


@pytest.mark.parametrize("damage", DAMAGES)
def test_damaged_released_files_never_replace_a_released_backup(upgraded, backup, damage):
    create_released_backup(backup)
    keys = list_one_key_of_each_kind(upgraded, RELEASED_RESULT)
    for key in keys:
        damage_file(upgraded.files, key, damage)
    for _ in range(2):
        assert get_keys(back_up(upgraded, backup).problems) == keys
    assert read_tree(RELEASED_FILES).items() <= read_tree(backup).items()
    with create_store(backup.with_name("new")) as store:
        assert restore(store, backup) == []


def test_released_files_that_the_database_or_the_run_refers_to_must_exist(upgraded, backup):
    shutil.rmtree(upgraded.data_directory / RELEASED_CHECK)
    shutil.rmtree(upgraded.data_directory / RELEASED_RESULT / "recordings")
    expected = [RELEASED_CHECK, f"{RELEASED_RESULT}/{RECORDING.replace('.flac', '.json')}"]
    for _ in range(2):
        assert get_keys(back_up(upgraded, backup).problems) == expected


@pytest.mark.parametrize("backend", DATABASES)
def test_an_unfinished_released_run_with_a_finished_shard_must_exist(backend, tmp_path, backup):
    directory = "runs/2/played-eb91d97940e0f1af"
    statements = [
        "UPDATE jobs SET kind = 'shard' WHERE id = 7;",
        "UPDATE jobs SET shard = id - 7, shards = 2 WHERE id IN (7, 8);",
    ]
    with create_settings(tmp_path / "data", backend) as settings:
        create_released_server(settings, *statements)
        shutil.rmtree(settings.data_directory / directory)
        with open_store(settings) as store:
            assert get_keys(back_up(store, backup).problems) == [directory]
    with create_store(tmp_path / "new", backend) as store:
        assert get_keys(restore(store, backup)) == [directory]


def test_a_released_copy_is_preserved_if_checksums_came_from_another_backup(upgraded, backup):
    damage_file(upgraded.files, key := f"{RELEASED_RESULT}/report.html", "same size")
    back_up(upgraded, backup.with_name("other"))
    assert back_up(upgraded, create_released_backup(backup)).repaired_keys == [key]
    assert (backup / "superseded" / key).read_bytes() == (RELEASED_FILES / key).read_bytes()


def test_an_interrupted_backup_or_restore_can_be_repeated(harness, result, backup, monkeypatch):
    def interrupt(action, store):
        with monkeypatch.context() as patch:
            patch.setattr(backups, "_iterate_uploads", lambda *_: 1 / 0)
            with pytest.raises(ZeroDivisionError):
                action(store, backup)

    interrupt(back_up, harness.store)
    with create_store(backup.with_name("new")) as store:
        with pytest.raises(InputError, match="no finished backup"):
            restore(store, backup)
        back_up(harness.store, backup)
        add_submission(harness, "Blue", 80)
        interrupt(back_up, harness.store)
        interrupt(restore, store)
        assert restore(store, backup) == []
        assert ServerHarness(store).get_standings() == [("Red", 70)]
        assert store.files.list_directories("runs") == ["1"]


def test_nothing_that_holds_data_is_overwritten(harness, result, backup):
    back_up(harness.store, backup)
    with pytest.raises(InputError, match="has rounds"):
        restore(harness.store, backup)
    with FileLock(backup / ".lock"), pytest.raises(InputError, match="Another backup"):
        back_up(harness.store, backup)
    with pytest.raises(InputError, match="neither empty nor a backup"):
        back_up(harness.store, harness.store.data_directory)
    with create_store(backup.with_name("new")) as store:
        for directory in (backup, create_released_backup(backup.with_name("released"))):
            with pytest.raises(InputError, match="another server"):
                back_up(store, directory)
        store.files.write("runs/1/played-1/run.json", b"")
        with pytest.raises(InputError, match="not from this backup"):
            restore(store, backup)
        ServerHarness(store).register_worker()
        with pytest.raises(InputError, match="worker w is running"):
            restore(store, backup)


def test_a_backup_with_an_older_schema_restores_and_is_left_unchanged(backup):
    backup.mkdir()
    with closing(sqlite3.connect(backup / "backup.db")) as database:
        database.executescript((ROOT / "tests/stored/database-0001.sql").read_text())
    before = (backup / "backup.db").read_bytes()
    with create_store(backup.with_name("new")) as store:
        restore(store, backup)
        with store.begin_read() as tx:
            assert len(tx.db.scalars(select(Submission)).all()) == 4
    assert (backup / "backup.db").read_bytes() == before


def test_a_mistyped_data_directory_is_not_backed_up_as_an_empty_server(tmp_path, backup):
    done = run_arena("admin", "backup", backup, "--data", tmp_path / "none", status=2)
    assert "not a server's data" in done.stderr
