"""Connection to the Docker engine, checks of its capabilities, and translation of its errors."""

import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import docker
from docker import APIClient
from docker.errors import APIError, DockerException, StreamParseError
from urllib3.exceptions import HTTPError

from duplex_sim.errors import PlatformError

PROBE_TIMEOUT_S = 5
"""The timeout for queries that a user is waiting on. Even a busy engine responds well within it."""
QUICK_CALL_TIMEOUT_S = 60
"""The timeout for calls that transfer no image data. An engine that exceeds it has hung."""
SLOW_CALL_TIMEOUT_S = 3600
"""The timeout for loading an image or populating a volume from it.

The engine sends nothing while it copies tens of gigabytes.
"""
UNIX_SOCKET_URL = "http+docker://localhost"
"""The `base_url` that the Docker SDK reports for every unix socket."""
REQUIRED_LIMIT_FEATURES = ("MemoryLimit", "PidsLimit", "CpuCfsQuota")
"""The `docker info` flags that must be set.

An engine that lacks one only logs a warning, and runs the container without that limit.
"""
CONTAINERD_STORE = "io.containerd.snapshotter.v1"
CONTAINERD_DIRECTORY = Path("/var/lib/containerd")
"""The default directory of the containerd image store.

The engine does not report the directory that is actually configured.
"""
MAX_CAUSE_LENGTH = 400
"""The maximum length of a quoted error, which can embed a registry's error page or an
image's text.
"""
ABSOLUTE_PATH_PATTERN = re.compile(r"""(?<![\w/:.])/[^\s:'"]+""")


@contextmanager
def translate_engine_errors() -> Iterator[None]:
    """Convert errors from the Docker SDK and its transport into `PlatformError`."""
    try:
        yield
    except APIError as error:
        raise PlatformError(
            f"The Docker engine failed: {sanitize_error_text(error.explanation)}. "
            "Check its log and its free disk space."
        ) from error
    # The SDK reads the progress of a load or a pull directly from urllib3, whose errors it does not
    # wrap.
    except (DockerException, OSError, HTTPError, StreamParseError) as error:
        raise PlatformError(
            f"Cannot reach the Docker engine ({sanitize_error_text(error)}). Start Docker, and "
            "check that `docker info` works for this user. DOCKER_HOST selects another engine."
        ) from error


def sanitize_error_text(cause: object) -> str:
    """Return `cause` as one truncated, printable line without absolute paths.

    Paths are removed because the engine's errors contain host directories, and a team may see these
    messages.
    """
    line = " ".join(ABSOLUTE_PATH_PATTERN.sub("…", str(cause)).split())[:MAX_CAUSE_LENGTH]
    return "".join(filter(str.isprintable, line))


def open_engine(timeout_s: int = SLOW_CALL_TIMEOUT_S) -> APIClient:
    """Return a client for the engine that the environment selects. The caller must close it."""
    with translate_engine_errors():
        return docker.from_env(timeout=timeout_s).api


def get_engine_platform(engine: APIClient) -> str:
    """Return the engine's platform as `os/architecture`."""
    version = engine.version()
    return f"{version['Os']}/{version['Arch']}"


def diagnose_engine() -> str | None:
    """Return why images cannot run on this machine, as "cause: remediation", or None if
    they can.
    """
    try:
        return get_unsupported_engine_reason(*_fetch_engine_info())
    except PlatformError:
        return (
            "No Docker engine is answering: start Docker, and check that `docker info` works "
            "for the user who runs `arena`."
        )


def get_unsupported_engine_reason(base_url: str, info: dict[str, Any]) -> str | None:
    """Return why the engine is unsupported, or None if it is supported.

    The engine must be able to share a unix socket with this process and to enforce resource limits.
    `info` is the response to `docker info`.
    """
    if not _is_local_engine(base_url, info):
        return (
            "The Docker engine is remote or inside Docker Desktop: run `arena` on a Linux "
            "machine that has an engine of its own."
        )
    if missing_limits := [limit for limit in REQUIRED_LIMIT_FEATURES if not info.get(limit)]:
        return (
            f"The Docker engine cannot enforce {', '.join(missing_limits)}: enable the memory, "
            "pids and cpu cgroup controllers for it, or if it is rootless, delegate them to its "
            "user."
        )
    return None


def get_engine_free_bytes() -> int | None:
    """Return the free space on the engine's image storage, or None if this process
    cannot measure it.
    """
    try:
        base_url, info = _fetch_engine_info()
        if not _is_local_engine(base_url, info):
            return None
        directories = [Path(info["DockerRootDir"])]
        if CONTAINERD_STORE in str(info.get("DriverStatus")) and CONTAINERD_DIRECTORY.exists():
            directories.append(CONTAINERD_DIRECTORY)
        return min(shutil.disk_usage(directory).free for directory in directories)
    except PlatformError, OSError:
        return None


def _fetch_engine_info() -> tuple[str, dict[str, Any]]:
    with open_engine(PROBE_TIMEOUT_S) as engine, translate_engine_errors():
        return engine.base_url, engine.info()


def _is_local_engine(base_url: str, info: dict[str, Any]) -> bool:
    return base_url == UNIX_SOCKET_URL and "Docker Desktop" not in info["OperatingSystem"]
