"""Connections to SQLite and PostgreSQL, transaction isolation, and schema migration."""

import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from alembic import command
from alembic.config import Config
from alembic.util import CommandError
from sqlalchemy import URL, Connection, Engine, create_engine, event, make_url
from sqlalchemy.exc import (
    ArgumentError,
    DatabaseError,
    InterfaceError,
    InternalError,
    OperationalError,
)
from sqlalchemy.exc import TimeoutError as PoolTimeoutError

from duplex_sim.errors import InputError, PlatformError

WRITE_LOCK_ID = 0x6172656E61
"""The id of the PostgreSQL advisory lock for writers. It is "arena" in ASCII."""

MIN_SQLITE_VERSION = (3, 35)
"""The first SQLite version that supports RETURNING."""

LOCK_TIMEOUT_S = 30
IDLE_WRITER_TIMEOUT_S = 20
"""The time after which PostgreSQL ends an idle write transaction.

Without this timeout, a host that fails while it holds the write lock would keep it for hours.
"""
CONNECTION_POOL_SIZE = 10

POSTGRES_NETWORK_OPTIONS = {
    "connect_timeout": 10,
    "keepalives_idle": 10,
    "keepalives_interval": 5,
    "keepalives_count": 4,
    "tcp_user_timeout": 30_000,
}
"""The default connection timeouts and TCP keepalive settings for PostgreSQL.

With the Linux defaults, a query to an unreachable host would block for up to two hours.
"""

TRANSIENT_DATABASE_ERRORS = (OperationalError, InternalError, InterfaceError, PoolTimeoutError)
"""The errors after which a retry may succeed. psycopg raises InternalError when an idle transaction
times out, and when the primary has become read-only.
"""


def create_database_engine(url: str | Path) -> Engine:
    """Return an engine for `url`, which is a database URL or the path of a SQLite file."""
    try:
        parsed_url = (
            URL.create("sqlite", database=str(url))
            if isinstance(url, Path)
            else make_url(url.replace("postgres://", "postgresql://", 1))
        )
    except (ArgumentError, ValueError) as error:
        raise InputError("The database URL must look like postgresql://user@host/name.") from error
    options: dict[str, Any]
    if parsed_url.get_backend_name() == "sqlite":
        if sqlite3.sqlite_version_info < MIN_SQLITE_VERSION:
            raise InputError(
                f"This Python has SQLite {sqlite3.sqlite_version}, and the server needs at least "
                f"{'.'.join(map(str, MIN_SQLITE_VERSION))}. Use another Python, or pass --database."
            )
        options = {"timeout": LOCK_TIMEOUT_S, "isolation_level": None}
    elif parsed_url.get_backend_name() == "postgresql":
        parsed_url = parsed_url.set(drivername="postgresql+psycopg")
        options = {
            name: value
            for name, value in POSTGRES_NETWORK_OPTIONS.items()
            if name not in parsed_url.query
        }
    else:
        raise InputError(
            f"The database must be PostgreSQL, not {parsed_url.get_backend_name()}. "
            "Omit --database to use SQLite."
        )
    try:
        engine = create_engine(
            parsed_url,
            connect_args=options,
            pool_pre_ping=True,
            pool_size=CONNECTION_POOL_SIZE,
            hide_parameters=True,
        )
    except ImportError as error:
        raise InputError('PostgreSQL needs its driver: pip install ".[postgres]"') from error
    if engine.dialect.name == "sqlite":
        event.listen(engine, "connect", _configure_sqlite)
    event.listen(engine, "begin", _begin_transaction)
    return engine


def _configure_sqlite(connection: Any, _: object) -> None:
    for pragma in ("journal_mode = WAL", "synchronous = FULL", "foreign_keys = ON"):
        connection.execute(f"PRAGMA {pragma}")


def _begin_transaction(connection: Connection) -> None:
    """Begin a transaction. Writers are serialized, so a check and its update cannot race."""
    is_writer = connection.get_execution_options().get("writes")
    if connection.dialect.name == "sqlite":
        connection.exec_driver_sql("BEGIN IMMEDIATE" if is_writer else "BEGIN")
    elif not is_writer:
        # A reader uses one snapshot, as in SQLite. Otherwise a leaderboard that is read during a
        # freeze could include later results.
        connection.exec_driver_sql("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ")
    else:
        # A writer must see the commits made while it waited for the lock, even if the database's
        # default isolation level is stricter.
        connection.exec_driver_sql("SET TRANSACTION ISOLATION LEVEL READ COMMITTED")
        connection.exec_driver_sql(
            f"SET LOCAL lock_timeout = '{LOCK_TIMEOUT_S}s'; "
            f"SET LOCAL idle_in_transaction_session_timeout = '{IDLE_WRITER_TIMEOUT_S}s'"
        )
        connection.exec_driver_sql(f"SELECT pg_advisory_xact_lock({WRITE_LOCK_ID})")


def create_migration_config(connection: Connection) -> Config:
    config = Config(attributes={"connection": connection})
    config.set_main_option(
        "script_location", str(Path(__file__).with_name("migrations")).replace("%", "%%")
    )
    return config


@contextmanager
def convert_database_errors() -> Iterator[None]:
    """Convert a database error to PlatformError, for work that is not retried, such as startup."""
    try:
        yield
    except DatabaseError as error:
        cause = " ".join(str(error.orig).split())
        raise PlatformError(f"The database cannot be used: {cause}") from error


def upgrade_schema(engine: Engine) -> None:
    """Upgrade the schema to the latest revision while holding the write lock."""
    try:
        with convert_database_errors(), engine.execution_options(writes=True).begin() as connection:
            command.upgrade(create_migration_config(connection), "head")
    except CommandError as error:
        raise InputError(f"The database comes from a newer Duplex Arena ({error}).") from error
