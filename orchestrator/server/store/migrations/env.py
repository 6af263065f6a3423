"""The Alembic entry point. `upgrade_schema` passes it a connection that holds the write lock."""

from alembic import context

from orchestrator.server.store.tables import Table

context.configure(
    connection=context.config.attributes["connection"],
    target_metadata=Table.metadata,
    render_as_batch=True,
)
context.run_migrations()
