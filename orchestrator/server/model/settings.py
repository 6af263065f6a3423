"""Operator settings for the server and for workers.

The CLI imports this module at startup, so it must not import anything that is slow to load.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from orchestrator.sandboxes.kubernetes.settings import ClusterSettings

GB = 10**9
"""The number of bytes in a gigabyte."""


@dataclass(frozen=True)
class ServerSettings:
    """The storage locations and request limits of a server."""

    data_directory: Path = Path("arena-data")
    database_url: str | None = None
    """The database URL. None selects SQLite in the data directory."""
    max_upload_bytes: int = 50 * GB
    requests_per_minute: int = 6000
    """The rate limit for each user or anonymous address. It allows uploads at 800 MB/s."""
    min_free_bytes: int = 10 * GB
    """The free disk space below which workers stop. Uploads are rejected slightly earlier."""
    storage: str | None = None
    """The storage URL, `s3://BUCKET/PREFIX`. With None, files are kept in the data directory."""
    cache_bytes: int = 50 * GB
    """The size limit for local copies of datasets that are stored in a bucket."""
    registry: str | None = None
    """The registry for a cluster's images, as `HOST/PREFIX`. A leading `http://` disables TLS."""


@dataclass(frozen=True)
class WorkerSettings:
    """The name, capacity and executor of a worker."""

    name: str
    gpus: tuple[str, ...] = ()
    """The ids of the worker's GPUs. Each GPU provides one slot."""
    slots: int = 1
    """The number of slots on a machine that has no GPUs."""
    lease_s: float = 30.0
    """The time for which a job's lease stays valid after each renewal."""
    min_free_bytes: int = ServerSettings.min_free_bytes
    """With less free disk space than this, old images are removed and none are loaded or run."""
    cluster: ClusterSettings | None = None
    """If this is set, images run on Kubernetes instead of the local Docker engine."""
