"""The commands that run the challenge server and its workers."""

import socket
from dataclasses import replace
from pathlib import Path
from typing import Annotated

from typer import Option

from duplex_sim.errors import InputError
from orchestrator.server.model.settings import GB, ServerSettings, WorkerSettings

_WORKER_PANEL = "Worker"

DataDirectoryOption = Annotated[
    Path,
    Option(metavar="DIR", envvar="ARENA_DATA", help="The directory for uploads, runs and SQLite."),
]
DatabaseUrlOption = Annotated[
    str | None,
    Option(
        metavar="URL",
        envvar="ARENA_DATABASE_URL",
        help="A postgresql:// URL to use instead of SQLite.",
    ),
]
StorageUrlOption = Annotated[
    str | None,
    Option(
        metavar="URL",
        envvar="ARENA_STORAGE",
        help="Store files at s3://BUCKET/PREFIX instead of in the data directory.",
    ),
]
ImageRegistryOption = Annotated[
    str | None,
    Option(
        metavar="HOST/PREFIX",
        envvar="ARENA_REGISTRY",
        help="The registry that stores images for a cluster.",
    ),
]
CacheSizeOption = Annotated[
    float,
    Option(
        min=0,
        max=1e6,
        metavar="GB",
        envvar="ARENA_CACHE_GB",
        help="The size of the cache for datasets from S3.",
    ),
]
ClusterSettingsOption = Annotated[
    Path | None,
    Option(
        metavar="FILE",
        envvar="ARENA_CLUSTER",
        help="Run images on Kubernetes, with these settings.",
        rich_help_panel=_WORKER_PANEL,
    ),
]
WorkerNameOption = Annotated[
    str | None,
    Option(help="The worker's name. The default is the host name.", rich_help_panel=_WORKER_PANEL),
]
WorkerGpusOption = Annotated[
    str | None,
    Option(
        metavar="IDS",
        help="Comma-separated GPU indices or UUIDs, or none. The default is all GPUs.",
        rich_help_panel=_WORKER_PANEL,
    ),
]
SlotCountOption = Annotated[
    int,
    Option(
        min=1,
        max=64,
        metavar="N",
        help="The number of concurrent containers if there are no GPUs.",
        rich_help_panel=_WORKER_PANEL,
    ),
]
LeaseDurationOption = Annotated[
    float,
    Option(
        min=3,
        max=3600,
        metavar="SECONDS",
        help="The time without a heartbeat after which a worker loses its jobs.",
        rich_help_panel=_WORKER_PANEL,
    ),
]
MinFreeSpaceOption = Annotated[
    float,
    Option(
        min=0,
        max=1e6,
        metavar="GB",
        help="Accept no images when less disk space is free.",
        rich_help_panel=_WORKER_PANEL,
    ),
]


def start_server(
    data: DataDirectoryOption = ServerSettings.data_directory,
    port: Annotated[
        int,
        Option(min=0, max=65535, metavar="N", help="The port to listen on. 0 selects a free port."),
    ] = 8080,
    host: Annotated[str, Option(help="The address to listen on.")] = "127.0.0.1",
    database: DatabaseUrlOption = None,
    storage: StorageUrlOption = None,
    registry: ImageRegistryOption = None,
    cache_gb: CacheSizeOption = ServerSettings.cache_bytes / GB,
    max_upload_gb: Annotated[
        float,
        Option(min=0, max=1000, metavar="GB", help="The maximum size of an uploaded archive."),
    ] = ServerSettings.max_upload_bytes / GB,
    requests_per_minute: Annotated[
        int, Option(min=1, metavar="N", help="The rate limit per user or anonymous address.")
    ] = ServerSettings.requests_per_minute,
    new_organiser: Annotated[
        bool | None,
        Option(help="Create an organiser and print its token. By default, only if none exists."),
    ] = None,
    worker: Annotated[
        bool, Option(help="Run a worker in this process.", rich_help_panel=_WORKER_PANEL)
    ] = True,
    name: WorkerNameOption = None,
    gpus: WorkerGpusOption = None,
    slots: SlotCountOption = WorkerSettings.slots,
    lease: LeaseDurationOption = WorkerSettings.lease_s,
    min_free_gb: MinFreeSpaceOption = WorkerSettings.min_free_bytes / GB,
) -> None:
    """Run the challenge server, with a worker."""
    from orchestrator.cli import server_main
    from orchestrator.server.store import Store
    from orchestrator.server.store.state_change_log import start_server_logging

    start_server_logging()
    store = Store(
        replace(
            _build_server_settings(data, database, storage, registry, cache_gb),
            max_upload_bytes=round(max_upload_gb * GB),
            requests_per_minute=requests_per_minute,
            min_free_bytes=round(min_free_gb * GB),
        )
    )
    settings = _build_worker_settings(name, gpus, slots, lease, min_free_gb) if worker else None
    server_main.run_server(store, host, port, settings, print_server_address, new_organiser)


def start_worker(
    data: DataDirectoryOption = ServerSettings.data_directory,
    database: DatabaseUrlOption = None,
    storage: StorageUrlOption = None,
    registry: ImageRegistryOption = None,
    cache_gb: CacheSizeOption = ServerSettings.cache_bytes / GB,
    name: WorkerNameOption = None,
    gpus: WorkerGpusOption = None,
    slots: SlotCountOption = WorkerSettings.slots,
    lease: LeaseDurationOption = WorkerSettings.lease_s,
    min_free_gb: MinFreeSpaceOption = WorkerSettings.min_free_bytes / GB,
    cluster: ClusterSettingsOption = None,
) -> None:
    """Run a server's jobs. This requires its database, and its data directory or storage."""
    from orchestrator.cli import server_main

    require_server(data, database, storage)
    if cluster and not registry:
        raise InputError("--cluster needs --registry, from which its nodes pull teams' images.")

    from orchestrator.sandboxes.kubernetes.settings import read_cluster_settings
    from orchestrator.server.store import Store
    from orchestrator.server.store.state_change_log import start_server_logging

    start_server_logging()
    settings = replace(
        _build_worker_settings(name, "none" if cluster else gpus, slots, lease, min_free_gb),
        cluster=read_cluster_settings(cluster) if cluster else None,
    )
    server_main.run_worker(
        Store(_build_server_settings(data, database, storage, registry, cache_gb)), settings
    )


def require_server(data: Path, database: str | None, storage: str | None) -> None:
    """Raise InputError unless a server exists, so that a mistyped path does not create one."""
    from orchestrator.server.store.backup_metadata import reject_backup

    reject_backup(data)
    if not storage and not (data / "uploads").is_dir():
        raise InputError(f"{data} is not a server's data directory. Start arena serve there first.")
    if not database and not (data / "arena.db").exists():
        raise InputError(f"{data} contains no SQLite database. Specify the server's --database.")


def print_server_address(address: str, token: str | None) -> None:
    """Print the server's `address`, and the new organiser's `token` if there is one."""
    print(f"Duplex Arena is at {address}", flush=True)
    if token:
        print(
            f"An organiser's token, shown only this once:\n\n    {token}\n\n"
            f"Log in with it at {address}/login, or with: arena login {address}",
            flush=True,
        )


def _build_server_settings(
    data: Path, database: str | None, storage: str | None, registry: str | None, cache_gb: float
) -> ServerSettings:
    from orchestrator.images.registry_mirror import RegistryMirror

    if registry:
        RegistryMirror.from_address(registry)
    return ServerSettings(
        data, database, storage=storage, registry=registry, cache_bytes=round(cache_gb * GB)
    )


def _build_worker_settings(
    name: str | None, gpus: str | None, slots: int, lease_s: float, min_free_gb: float
) -> WorkerSettings:
    from orchestrator.telemetry.gpu_ids import GPU_ID_PATTERN
    from orchestrator.worker.slots import find_gpus

    requested_ids = dict.fromkeys(gpu_id.strip() for gpu_id in (gpus or "").split(","))
    gpu_ids = tuple(gpu_id for gpu_id in requested_ids if gpu_id.lower() not in ("", "none"))
    for gpu_id in gpu_ids:
        # If an invalid id were detected only when a job starts, the team's image would be blamed.
        if not GPU_ID_PATTERN.fullmatch(gpu_id):
            raise InputError(
                f"{gpu_id!r} in --gpus is not a GPU. Specify indices or UUIDs, as `nvidia-smi -L` "
                "lists them, or omit --gpus to use all GPUs."
            )
    return WorkerSettings(
        name or socket.gethostname(),
        find_gpus() if gpus is None else gpu_ids,
        slots,
        lease_s,
        round(min_free_gb * GB),
    )
