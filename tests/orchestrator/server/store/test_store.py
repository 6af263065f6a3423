"""Tests of opening, migrating and locking the database."""

import subprocess
import sys

import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from sqlalchemy import func, select, text

from duplex_sim.errors import InputError, PlatformError
from orchestrator.server.model.enums import UserRole
from orchestrator.server.model.settings import ServerSettings
from orchestrator.server.services import accounts, listening_admin
from orchestrator.server.store import Store
from orchestrator.server.store.database import TRANSIENT_DATABASE_ERRORS, create_database_engine
from orchestrator.server.store.tables import Table, Team
from tests.support.paths import ROOT
from tests.support.server.harness import parametrize_databases
from tests.support.server.processes import DATABASES, create_temporary_database
from tests.support.server.stored_files import create_released_server, create_settings, open_store

OPEN_STORE_AFTER_INPUT_SCRIPT = """
import pathlib, sys
from orchestrator.server.model.settings import ServerSettings
from orchestrator.server.store import Store
print(flush=True)
input()
Store(ServerSettings(pathlib.Path(sys.argv[1]), sys.argv[2] or None))
"""


@parametrize_databases
def test_migrated_schema_matches_the_orm_metadata(harness):
    with harness.store.engine.connect() as connection:
        context = MigrationContext.configure(connection, opts={"compare_server_default": True})
        assert compare_metadata(context, Table.metadata) == []


@pytest.mark.parametrize("database", DATABASES)
def test_two_processes_can_migrate_concurrently(tmp_path, database):
    with create_temporary_database(database) as url:
        # On PostgreSQL the processes share no directory, so only the database lock serializes them.
        data_directories = [tmp_path / name if url else tmp_path for name in "ab"]
        processes = [
            subprocess.Popen(
                [sys.executable, "-c", OPEN_STORE_AFTER_INPUT_SCRIPT, data_directory, url or ""],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                bufsize=0,
                cwd=ROOT,
            )
            for data_directory in data_directories
        ]
        for process in processes:
            process.stdout.readline()
        for process in processes:
            process.stdin.write(b"\n")
        for process in processes:
            process.communicate(timeout=120)
        assert [process.returncode for process in processes] == [0, 0]


@parametrize_databases
def test_database_from_a_newer_version_is_rejected(harness):
    with harness.store.begin_write() as tx:
        tx.db.execute(text("UPDATE alembic_version SET version_num = '9999'"))
    with pytest.raises(InputError, match="newer Duplex Arena"):
        Store(harness.store.settings)


def test_corrupt_database_raises_a_platform_error(tmp_path):
    (tmp_path / "arena.db").write_text("Something else entirely. " * 100)
    with pytest.raises(PlatformError, match="The database cannot be used"):
        Store(ServerSettings(tmp_path))


def test_data_directory_name_is_not_parsed_as_a_url(tmp_path):
    store = Store(ServerSettings(tmp_path / "100%25 ready?"))
    assert (store.data_directory / "arena.db").stat().st_size + (
        store.data_directory / "arena.db-wal"
    ).stat().st_size
    assert list(tmp_path.iterdir()) == [store.data_directory]


@pytest.mark.postgres
def test_postgres_network_timeouts_have_defaults_that_the_url_overrides():
    with create_temporary_database("postgres") as url:
        engine = create_database_engine(f"{url}{'&' if '?' in url else '?'}keepalives_idle=99")
        with engine.connect() as connection:
            parameters = connection.connection.driver_connection.info.get_parameters()
        engine.dispose()
    assert (parameters["keepalives_idle"], parameters["tcp_user_timeout"]) == ("99", "30000")


def test_storage_directories_are_private_in_a_world_readable_data_directory(tmp_path):
    tmp_path.chmod(0o755)
    Store(ServerSettings(tmp_path))
    for name in ("uploads", "rounds", "runs"):
        assert (tmp_path / name).stat().st_mode & 0o077 == 0


@parametrize_databases
def test_read_transaction_sees_a_single_snapshot(harness):
    team_count_query = select(func.count(Team.id))
    with harness.store.begin_read() as tx:
        assert tx.db.scalar(team_count_query) == 0
        harness.get_token("Red")
        assert tx.db.scalar(team_count_query) == 0
    with harness.store.begin_read() as tx:
        assert tx.db.scalar(team_count_query) == 1


@pytest.mark.postgres
def test_idle_writer_loses_the_write_lock_and_is_rolled_back(tmp_path, monkeypatch):
    monkeypatch.setattr("orchestrator.server.store.database.IDLE_WRITER_TIMEOUT_S", 1)
    with create_temporary_database("postgres") as url:
        store = Store(ServerSettings(tmp_path, url))

        def stay_idle_during_another_write():
            with store.begin_write() as idle_tx:
                idle_tx.add_row(Team(name="Silent", folded_name="silent"))
                monkeypatch.undo()
                with store.begin_write() as tx:
                    tx.add_row(Team(name="Next", folded_name="next"))

        with pytest.raises(TRANSIENT_DATABASE_ERRORS):
            stay_idle_during_another_write()
        with store.begin_read() as tx:
            assert tx.db.scalars(select(Team.name)).all() == ["Next"]
        store.engine.dispose()


@pytest.mark.parametrize("database", DATABASES)
def test_the_migration_removes_zero_width_characters_from_folded_names(tmp_path, database):
    statements = (
        "INSERT INTO teams VALUES (3, 'Old', '\ufeffold'), (4, 'Red', 'red\u200b');",
        "INSERT INTO raters (id, round_id, language, name, folded_name) "
        "VALUES (1, 'dev', 'en', 'A B', 'a \u200b b');",
    )
    with create_settings(tmp_path / "data", database) as settings:
        create_released_server(settings, *statements)
        with open_store(settings) as store, store.begin_write() as tx:
            invitations = [
                accounts.invite_user(tx, UserRole.TEAM, None, name) for name in ("Old", "Red")
            ]
            assert [invitation.user.team_id for invitation in invitations] == [3, 1]
            assert listening_admin.get_or_create_rater(tx, "dev", "en", "a b").id == 1
