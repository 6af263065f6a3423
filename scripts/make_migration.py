"""Generates a draft Alembic migration from the changes to the table definitions.

Usage: python scripts/make_migration.py REVISION_ID "Description of the change"
"""

import sys
from tempfile import TemporaryDirectory

from alembic import command

from orchestrator.server.store.database import create_database_engine, create_migration_config

with (
    TemporaryDirectory() as directory,
    create_database_engine(f"sqlite:///{directory}/db").begin() as connection,
):
    config = create_migration_config(connection)
    command.upgrade(config, "head")
    command.revision(config, sys.argv[2], autogenerate=True, rev_id=sys.argv[1])
