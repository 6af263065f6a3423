"""The commands that access a server's database and storage directly, without a login."""

from collections.abc import Sequence
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

from duplex_sim.errors import PlatformError
from orchestrator.cli.commands.server import (
    DatabaseUrlOption,
    DataDirectoryOption,
    StorageUrlOption,
    require_server,
)
from orchestrator.server.model.settings import GB, ServerSettings

if TYPE_CHECKING:
    from orchestrator.server.store import Store
    from orchestrator.server.store.verified_copy import Problem

commands = typer.Typer(help="Back up, restore, prune and set up a server.", no_args_is_help=True)

BackupDirectoryArgument = Annotated[Path, Argument(metavar="DIR", help="The backup's directory.")]


@commands.command("backup")
def back_up_server(
    directory: BackupDirectoryArgument,
    data: DataDirectoryOption = ServerSettings.data_directory,
    database: DatabaseUrlOption = None,
    storage: StorageUrlOption = None,
) -> None:
    """Copy the database and the files, and verify their checksums, while the server runs."""
    from orchestrator.server.store.backups import back_up

    require_server(data, database, storage)
    report = back_up(_open_store(data, database, storage), directory)
    for key in report.repaired_keys:
        print(f"Repaired the backup's copy of {key}.")
    _print_result(
        f"The backup is in {directory}",
        report.problems,
        "Copy intact files from a backup to the same path on the server, and back up again.",
    )


@commands.command("restore")
def restore_server(
    directory: BackupDirectoryArgument,
    data: DataDirectoryOption = ServerSettings.data_directory,
    database: DatabaseUrlOption = None,
    storage: StorageUrlOption = None,
) -> None:
    """Restore a backup into an empty server, with any type of database and storage."""
    from orchestrator.server.store import backups

    _print_result(
        f"{directory} is restored",
        backups.restore(_open_store(data, database, storage), directory),
        "They were not restored. Copy them from another backup to the same path on the server.",
    )


@commands.command("pair")
def pair_storage(
    force: Annotated[bool, Option("--force", help="Pair them. The default is a dry run.")] = False,
    data: DataDirectoryOption = ServerSettings.data_directory,
    database: DatabaseUrlOption = None,
    storage: StorageUrlOption = None,
) -> None:
    """Pair a database with a storage that the server refuses, for example after a rollback."""
    from orchestrator.server.services.forced_pairing import compare_contents, force_pairing

    settings = ServerSettings(data, database, storage=storage)
    contents = compare_contents(settings)
    print(f"Job directories and archives in both: {len(contents.matching):,}")
    for location, keys in (("database", contents.missing), ("storage", contents.unknown)):
        example = f", such as {min(keys)}" if keys else ""
        print(f"Only in the {location}: {len(keys):,}{example}")
    if force:
        force_pairing(settings)
        print("The database and the storage are paired. No stored file was deleted.")
    else:
        print("To pair them, stop the server's processes and repeat this command with --force.")


@commands.command("prune")
def prune_server(
    archives: Annotated[
        list[str] | None,
        Option(metavar="ROUND", help="Also delete this round's superseded archives."),
    ] = None,
    keep: Annotated[
        int, Option(min=0, metavar="N", help="Keep the archives of each team's N best submissions.")
    ] = 3,
    days: Annotated[
        int,
        Option(
            min=0, max=10_000, metavar="N", help="Skip submissions with a job in the last N days."
        ),
    ] = 2,
    delete: Annotated[
        bool, Option("--delete", help="Delete the files. The default is a dry run.")
    ] = False,
    data: DataDirectoryOption = ServerSettings.data_directory,
    database: DatabaseUrlOption = None,
    storage: StorageUrlOption = None,
) -> None:
    """Delete the runs that newer runs have replaced. The server can keep running."""
    from orchestrator.server.services import retention

    require_server(data, database, storage)
    policy = retention.RetentionPolicy(archives or (), keep, timedelta(days))
    result = retention.prune_storage(_open_store(data, database, storage), policy, delete)
    action = "Deleted" if delete else "With --delete, this would delete"
    print(
        f"{action}: {len(result.directories):,} replaced directories, and "
        f"{len(result.archives):,} archives of {result.archive_bytes / GB:.3g} GB."
    )
    if result.retained:
        lines = "".join(f"\n  {key}: {damage}" for key, damage in sorted(result.retained.items()))
        raise PlatformError(
            f"These directories are kept, because their replacements are damaged:{lines}"
            "\nCopy the damaged files from a backup, and prune again."
        )


@commands.command("migrate")
def migrate_database(
    data: DataDirectoryOption = ServerSettings.data_directory,
    database: DatabaseUrlOption = None,
    storage: StorageUrlOption = None,
) -> None:
    """Migrate the database, as every start does, and verify its pairing with the storage."""
    _open_store(data, database, storage)
    print("The database is up to date.")


@commands.command("new-organiser")
def add_organiser(
    data: DataDirectoryOption = ServerSettings.data_directory,
    database: DatabaseUrlOption = None,
    storage: StorageUrlOption = None,
) -> None:
    """Create an organiser, and print its token."""
    from orchestrator.server.services.accounts import create_organiser

    require_server(data, database, storage)
    with _open_store(data, database, storage).begin_write() as tx:
        token = create_organiser(tx)
    print(token)


@commands.command("put-dataset")
def upload_dataset(
    dataset: Annotated[Path, Argument(help="The dataset's directory or zip file.")],
    address: Annotated[str, Argument(metavar="s3://BUCKET/PREFIX")],
) -> None:
    """Copy a dataset to S3 for a round's `dataset` key, using the AWS_* environment variables."""
    from orchestrator.server.store.datasets import put_dataset

    print(f"{put_dataset(dataset, address):,} files are at {address}")


def _open_store(data: Path, database: str | None, storage: str | None) -> Store:
    from orchestrator.server.store import Store

    return Store(ServerSettings(data, database, storage=storage))


def _print_result(summary: str, problems: Sequence[Problem], remediation: str) -> None:
    """Print `summary`, or raise PlatformError with the list of `problems` if there are any."""
    if problems:
        lines = "".join(f"\n  {problem}" for problem in problems)
        raise PlatformError(
            f"{summary}, but these files are missing or damaged:{lines}\n{remediation}"
        )
    print(f"{summary}.")
