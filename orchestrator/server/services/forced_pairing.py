"""This module pairs a database with a storage location for `arena admin pair`."""

from sqlalchemy import delete

from duplex_sim.errors import InputError
from orchestrator.server.model.settings import ServerSettings
from orchestrator.server.store import Store
from orchestrator.server.store.inventory import Inventory
from orchestrator.server.store.pairing import inspect_pairing
from orchestrator.server.store.tables import Upload


def compare_contents(settings: ServerSettings) -> Inventory:
    """Compare the storage with the database. Raise InputError if the database has no tables."""
    with inspect_pairing(settings) as pairing:
        if not pairing.read_state().has_schema:
            raise InputError(
                f"Cannot pair {pairing.storage} with {pairing.database}, which is missing or has "
                "no tables. Specify the server's --database."
            )
        return pairing.compare_contents()


def force_pairing(settings: ServerSettings) -> None:
    """Pair the database with the storage, keeping files that the database does not reference."""
    store = Store(settings, force_pairing=True)
    with store.begin_write() as tx:
        # An upload that is unsealed in this database may have been submitted after the database
        # was backed up. Its row is deleted without a deletion record, so that its archive is never
        # overwritten or expired.
        tx.db.execute(delete(Upload).filter_by(sealed=False))
        tx.record_audit_event("server.pair", "server", storage=str(store.storage))
    store.record_checkpoint()
    store.engine.dispose()
