"""A server starts, and deletes files, only with a database and a storage that belong together."""

import errno
import shutil
import sqlite3
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from unittest import mock

import pytest
from hypothesis import given
from hypothesis import strategies as st
from sqlalchemy import Engine, delete, event, insert, select, text, update
from sqlalchemy.exc import OperationalError

from duplex_sim.errors import InputError
from orchestrator.cli import server_main
from orchestrator.doctor.server_checks import check_database
from orchestrator.server.model.settings import ServerSettings
from orchestrator.server.services import uploads
from orchestrator.server.services.forced_pairing import force_pairing
from orchestrator.server.store import Store, identity
from orchestrator.server.store.backups import back_up, restore
from orchestrator.server.store.files import LocalFileStorage
from orchestrator.server.store.pairing import Pairing, PairingLostError, Storage, inspect_pairing
from orchestrator.server.store.scratch import create_scratch_directory
from orchestrator.server.store.tables import StorageIdentity, Table, Team
from orchestrator.worker import garbage_collection
from tests.support.buckets import create_temporary_storage
from tests.support.datasets import run_arena
from tests.support.images.archives import SyntheticImage, create_docker_archive
from tests.support.server.harness import BUCKET_BACKEND, ServerHarness
from tests.support.server.processes import DATABASES, create_temporary_database
from tests.support.server.stored_files import (
    RELEASED_FILES,
    add_submission,
    create_released_server,
    create_settings,
    create_store,
    load_released_database,
    open_round,
    open_store,
    read_tree,
)

POSTGRES = pytest.param("postgres", marks=pytest.mark.postgres)

parametrize_local_backends = pytest.mark.parametrize("backend", DATABASES)
parametrize_all_backends = pytest.mark.parametrize("backend", [*DATABASES, BUCKET_BACKEND])


@pytest.fixture
def settings(backend, tmp_path):
    with create_settings(tmp_path / "data", backend) as settings:
        yield settings


@contextmanager
def run_server(settings):
    """Yield a harness with one scored submission."""
    with open_store(settings) as store:
        harness = ServerHarness(store)
        open_round(harness)
        add_submission(harness, "Red", 70)
        yield harness


@pytest.fixture
def server(settings):
    with run_server(settings) as harness:
        yield harness


@pytest.fixture
def stopped_settings(settings):
    with run_server(settings):
        return settings


def assert_start_rejected(settings, message):
    """Assert that the start fails with `message`, and leaves the data directory unchanged."""

    def read_directory():
        return sorted(settings.data_directory.rglob("*")), read_tree(settings.data_directory)

    before = read_directory()
    with pytest.raises(InputError, match=message) as raised:
        Store(settings)
    assert read_directory() == before
    assert str(settings.storage or settings.data_directory) in str(raised.value)
    return str(raised.value)


def dump_rows(store):
    with store.engine.connect() as connection:
        return {
            table: [dict(row) for row in connection.execute(select(table)).mappings()]
            for table in Table.metadata.sorted_tables
        }


def load_rows(store, rows_by_table):
    with store.engine.begin() as connection:
        for table in reversed(rows_by_table):
            connection.execute(delete(table))
        for table, rows in rows_by_table.items():
            if rows:
                connection.execute(insert(table), rows)


def test_a_data_directory_without_its_sqlite_file_is_rejected_by_the_command(tmp_path):
    with run_server(ServerSettings(tmp_path, min_free_bytes=0)):
        pass
    (tmp_path / "arena.db").unlink()
    before = read_tree(tmp_path)
    assert "arena.db is missing" in run_arena("serve", "--data", tmp_path, status=2).stderr
    assert read_tree(tmp_path) == before


@pytest.mark.parametrize("backend", [POSTGRES])
def test_a_forgotten_database_option_is_rejected_and_names_the_database(stopped_settings):
    forgotten = replace(stopped_settings, database_url=None)
    message = assert_start_rejected(forgotten, "give its --database")
    assert stopped_settings.database_url.rpartition("/")[2].partition("?")[0] in message
    assert "@" not in message
    assert check_database(forgotten).status == "failed"


@pytest.mark.parametrize("backend", [POSTGRES])
def test_an_empty_sqlite_file_from_an_earlier_mistake_is_rejected_and_then_ignored(settings):
    create_released_server(settings)
    emptying = [f"DELETE FROM {table};" for table in ("rounds", "teams", "jobs", "uploads")]
    forgotten = replace(settings, database_url=None)
    load_released_database(forgotten, "PRAGMA journal_mode = WAL;", *emptying)

    assert_start_rejected(forgotten, r"has no rounds.*give its --database")
    Store(settings).engine.dispose()
    assert_start_rejected(forgotten, "paired with the PostgreSQL database")


@parametrize_local_backends
def test_a_backup_is_rejected_as_a_data_directory(server, settings, tmp_path):
    back_up(server.store, backup := tmp_path / "backup")
    assert_start_rejected(
        replace(settings, data_directory=backup), "is a backup.*arena admin restore"
    )


@parametrize_all_backends
def test_the_database_of_another_server_is_rejected(stopped_settings, backend, tmp_path):
    with create_settings(tmp_path / "other", backend) as other:
        with run_server(other):
            pass
        if backend == "sqlite":
            shutil.copyfile(
                other.data_directory / "arena.db", stopped_settings.data_directory / "arena.db"
            )
        assert_start_rejected(
            replace(stopped_settings, database_url=other.database_url), "another database"
        )


@pytest.mark.parametrize("backend", [POSTGRES, BUCKET_BACKEND])
def test_a_new_database_is_rejected_and_not_migrated(stopped_settings):
    with create_temporary_database("postgres") as url:
        assert_start_rejected(wrong := replace(stopped_settings, database_url=url), "has no rounds")
        with inspect_pairing(wrong) as pairing:
            assert not pairing.read_state().has_schema


@parametrize_all_backends
def test_a_database_with_rows_is_rejected_with_an_empty_storage(
    stopped_settings, backend, tmp_path
):
    empty = replace(stopped_settings, data_directory=tmp_path / "unmounted")
    if backend == "bucket":
        empty = replace(empty, storage=f"{stopped_settings.storage}/elsewhere")
    elif backend == "sqlite":
        empty.data_directory.mkdir()
        shutil.copyfile(
            stopped_settings.data_directory / "arena.db", empty.data_directory / "arena.db"
        )
    message = assert_start_rejected(empty, "does not hold this database's files")
    assert str(stopped_settings.storage or stopped_settings.data_directory) in message


@pytest.mark.parametrize("backend", [BUCKET_BACKEND])
def test_pods_share_a_bucket_with_any_scratch_directory_but_must_name_it(
    stopped_settings, tmp_path
):
    with open_store(replace(stopped_settings, data_directory=tmp_path / "pod")) as store:
        assert ServerHarness(store).get_standings() == [("Red", 70)]
    assert_start_rejected(replace(stopped_settings, storage=None), "Give its --storage")
    with pytest.raises(InputError, match="needs PostgreSQL"):
        Store(replace(stopped_settings, database_url=None))


@pytest.mark.s3
@pytest.mark.parametrize("backend", [POSTGRES])
def test_a_server_with_a_data_directory_is_rejected_with_a_bucket(stopped_settings):
    with create_temporary_storage() as storage:
        assert_start_rejected(replace(stopped_settings, storage=storage), "arena admin backup")


@parametrize_local_backends
def test_a_data_directory_can_be_moved(stopped_settings, tmp_path):
    moved = replace(
        stopped_settings, data_directory=stopped_settings.data_directory.rename(tmp_path / "moved")
    )
    with open_store(moved) as store:
        assert ServerHarness(store).get_standings() == [("Red", 70)]


@parametrize_local_backends
def test_a_released_server_is_adopted_and_keeps_its_files(settings):
    create_released_server(settings)
    with open_store(settings) as store:
        uploads.delete_expired_uploads(store)
    assert read_tree(RELEASED_FILES).items() <= read_tree(settings.data_directory).items()
    with open_store(settings) as store:
        assert identity.read_marker(store.files).storage_id == store.storage_id


@parametrize_local_backends
@pytest.mark.parametrize(
    ("statements", "message"),
    [
        (
            [
                "UPDATE jobs SET folder = folder || '0';",
                "DELETE FROM chunks;",
                "UPDATE submissions SET upload_id = NULL;",
                "DELETE FROM uploads;",
            ],
            "refers to none of its files",
        ),
        (["DELETE FROM jobs WHERE submission_id = 2;"], "does not know runs/2/played"),
    ],
    ids=["another server", "older copy"],
)
def test_a_released_database_without_evidence_is_not_adopted(settings, statements, message):
    create_released_server(settings, "PRAGMA journal_mode = WAL;", *statements)
    assert_start_rejected(settings, message)


@pytest.mark.parametrize("backend", [POSTGRES])
def test_a_released_database_is_not_adopted_or_migrated_with_an_unmounted_volume(settings):
    load_released_database(settings)
    assert_start_rejected(settings, "Mount its volume")
    with inspect_pairing(settings) as pairing, pairing.engine.connect() as connection:
        assert connection.scalar(text("SELECT version_num FROM alembic_version")) == "0004"


def test_a_released_data_directory_without_its_database_is_rejected(tmp_path):
    data = shutil.copytree(RELEASED_FILES, tmp_path / "data")
    assert_start_rejected(ServerSettings(data), "contains uploads/.*arena.db is missing")


@pytest.mark.parametrize("backend", [BUCKET_BACKEND])
def test_a_released_bucket_is_adopted_only_with_the_marker_of_its_database(settings):
    load_released_database(settings, "INSERT INTO bucket_marks VALUES ('abc');")
    files = Storage.from_settings(settings).files
    assert_start_rejected(settings, "does not hold this database's files")
    files.write("database-mark", b"xyz")
    assert_start_rejected(settings, "does not hold this database's files")
    files.write("database-mark", b"abc")
    with open_store(settings) as store:
        assert identity.read_marker(store.files).database_id == "abc"


@parametrize_all_backends
def test_a_rolled_back_database_is_rejected_and_deletes_nothing_once_it_is_paired(server, settings):
    content = create_docker_archive(SyntheticImage())
    unfinished = server.begin_upload("Blue", content)
    server.put_chunk("Blue", unfinished, 0, content)
    older_rows = dump_rows(server.store)
    server.submit_upload("Blue", unfinished)
    add_submission(server, "Green", 60)
    stored = dict(server.store.files.walk_job_files()), server.store.files.list_sizes("uploads")
    load_rows(server.store, older_rows)

    with pytest.raises(PairingLostError, match="database is an older copy"):
        uploads.delete_expired_uploads(server.store)
    with pytest.raises(InputError, match=r"database is an older copy.*arena admin pair"):
        Store(settings)
    force_pairing(settings)
    with open_store(settings) as store:
        harness = ServerHarness(store)
        harness.advance_clock(days=30)
        uploads.delete_expired_uploads(store)
        assert (dict(store.files.walk_job_files()), store.files.list_sizes("uploads")) == stored
        add_submission(harness, "Yellow", 80)
        assert stored[0].items() < dict(store.files.walk_job_files()).items()


@parametrize_local_backends
def test_an_older_copy_of_the_data_directory_is_rejected(server, settings, tmp_path):
    older = shutil.copytree(settings.data_directory, tmp_path / "older")
    add_submission(server, "Blue", 60)
    if not settings.database_url:
        with (
            server.store.engine.connect() as connection,
            closing(sqlite3.connect(older / "arena.db")) as copy,
        ):
            connection.connection.driver_connection.backup(copy)
    assert_start_rejected(replace(settings, data_directory=older), "storage is an older copy")


@parametrize_all_backends
def test_a_restored_copy_shares_no_identity_with_its_original(server, settings, backend, tmp_path):
    back_up(server.store, tmp_path / "backup")
    with create_store(tmp_path / "copy", backend) as copy:
        restore(copy, tmp_path / "backup")
        database_url = copy.settings.database_url or f"sqlite:///{copy.data_directory}/arena.db"
        with pytest.raises(InputError, match="another database"):
            Store(replace(settings, database_url=database_url))
        # All pods have the same data path.
        copy.storage = replace(copy.storage, data_directory=server.store.data_directory)
        original_owner = garbage_collection.get_owner_label(server.store, "lease")
        assert garbage_collection.find_orphaned_owners(copy, [original_owner]) == set()
        assert garbage_collection.find_orphaned_owners(server.store, [original_owner]) == {
            original_owner
        }


@parametrize_local_backends
def test_a_running_server_stops_writing_when_its_data_directory_is_replaced(
    server, settings, backend, tmp_path, monkeypatch
):
    upload = server.begin_upload("Red", b"abc")
    owner = garbage_collection.get_owner_label(server.store, "lease")
    with create_settings(tmp_path / "other", backend) as other, run_server(other):
        pass
    settings.data_directory.rename(tmp_path / "original")
    other.data_directory.rename(settings.data_directory)
    before = read_tree(settings.data_directory)

    server.put_chunk("Red", upload, 0, b"abc", status=503)
    with pytest.raises(PairingLostError):
        uploads.delete_expired_uploads(server.store)
    with pytest.raises(PairingLostError):
        garbage_collection.find_orphaned_owners(server.store, [owner])
    monkeypatch.setattr(server_main, "CHECKPOINT_INTERVAL_S", 0.01)
    stop = threading.Event()
    with pytest.raises(PairingLostError), server_main._monitor_pairing(server.store, stop.set):
        assert stop.wait(60)
    assert read_tree(settings.data_directory) == before


@parametrize_all_backends
def test_a_running_server_does_not_write_to_a_replaced_database(server):
    with server.store.engine.begin() as connection:
        connection.execute(update(StorageIdentity).values(database_id="other", storage_id="other"))
    server.call_api("organiser", "POST", "/invitations", {"team": "Blue"}, 503)
    with server.store.begin_read() as tx:
        assert tx.db.scalars(select(Team.name)).all() == ["Red"]


@parametrize_all_backends
def test_concurrent_starts_agree_on_one_identity(settings, backend):
    if backend != "bucket":
        create_released_server(settings, "PRAGMA journal_mode = WAL;")
    barrier = threading.Barrier(4)

    def start_server(_):
        barrier.wait()
        with open_store(settings) as store:
            return store.storage_id

    with ThreadPoolExecutor(barrier.parties) as pool:
        assert len(set(pool.map(start_server, range(barrier.parties)))) == 1


@parametrize_all_backends
@pytest.mark.parametrize("failing_step", ["_create_database_id", "_create_marker", "_get_values"])
def test_a_start_that_crashes_between_its_writes_is_completed_by_the_next(
    settings, backend, failing_step, monkeypatch
):
    if backend != "bucket":
        create_released_server(settings)
    with monkeypatch.context() as patch:
        patch.setattr(Pairing, failing_step, lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            Store(settings)
    with open_store(settings) as store:
        store.verify_pairing()
        assert identity.read_marker(store.files).storage_id == store.storage_id


@parametrize_all_backends
@pytest.mark.parametrize("full_disk", ["storage", "database"])
def test_a_start_on_a_full_disk_defers_its_checkpoint_and_still_checks_the_pairing(
    server, settings, full_disk, caplog
):
    older_rows = dump_rows(server.store)
    add_submission(server, "Blue", 60)
    with server.store.begin_write() as tx:
        tx.record_audit_event("server.prune", "server")
    recorded = server.store.pairing.read_state().checkpoint

    def fail_update(connection, cursor, statement, *_):
        if statement.startswith("UPDATE storage_identity"):
            raise OperationalError(statement, None, Exception("database or disk is full"))

    with ExitStack() as stack:
        if full_disk == "storage":
            error = OSError(errno.ENOSPC, "No space left on device")
            stack.enter_context(mock.patch.object(identity, "write_checkpoint", side_effect=error))
        else:
            event.listen(Engine, "before_cursor_execute", fail_update)
            stack.callback(event.remove, Engine, "before_cursor_execute", fail_update)
        with open_store(settings) as store:
            store.verify_pairing()
            assert store.pairing.read_state().checkpoint == recorded
        assert "checkpoint will be recorded later" in caplog.text
        current_rows = dump_rows(server.store)
        load_rows(server.store, older_rows)
        with pytest.raises(InputError, match="database is an older copy"):
            Store(settings)
        load_rows(server.store, current_rows)
    with open_store(settings) as store:
        assert store.pairing.read_state().checkpoint > recorded


def test_the_pair_command_changes_nothing_without_force(tmp_path):
    with run_server(settings := ServerSettings(tmp_path, min_free_bytes=0)):
        (tmp_path / identity.MARKER_KEY).write_text("{")
    assert "in both: 4\n" in run_arena("admin", "pair", "--data", tmp_path).stdout
    assert_start_rejected(settings, "identity/marker.json is damaged")
    run_arena("admin", "pair", "--data", tmp_path, "--force")
    with open_store(settings) as store:
        assert ServerHarness(store).get_standings() == [("Red", 70)]


@given(content=st.binary(), name=st.text("0123456789TZ-x", min_size=1, max_size=40))
def test_a_malformed_marker_or_checkpoint_has_one_kind_of_error(tmp_path_factory, content, name):
    files = LocalFileStorage(tmp_path_factory.mktemp("data"))
    files.write(identity.MARKER_KEY, content)
    files.write(f"{identity.CHECKPOINT_DIRECTORY}/{name}", b"")
    for read in (identity.read_marker, identity.read_latest_checkpoint):
        with pytest.raises(identity.InvalidMarkerError):
            read(files)


def test_a_scratch_directory_of_the_user_is_not_removed(tmp_path):
    (notes := tmp_path / "scratch/notes").mkdir(parents=True)
    with create_scratch_directory(tmp_path):
        assert notes.is_dir()
