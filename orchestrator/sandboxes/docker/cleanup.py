"""Listing and removal of sandbox resources. Other processes may be removing the same ones."""

import hashlib
import shutil
import tempfile
import time
from contextlib import suppress
from pathlib import Path

from docker import APIClient
from docker.errors import APIError, NotFound

from orchestrator.images.docker_client import (
    QUICK_CALL_TIMEOUT_S,
    open_engine,
    translate_engine_errors,
)
from orchestrator.sandboxes.docker.container_config import OWNER_LABEL, DockerObject

REMOVAL_TIMEOUT_S = 60
"""How long to wait for a removal by another process. Freeing tens of gigabytes takes seconds."""
RETRY_INTERVAL_S = 0.1


def list_owners(prefix: str) -> set[str]:
    """Return the owner labels that start with `prefix`, from all of the engine's
    containers and volumes.
    """
    filters: DockerObject = {"label": OWNER_LABEL}
    with open_engine(QUICK_CALL_TIMEOUT_S) as engine, translate_engine_errors():
        containers = engine.containers(all=True, filters=filters)
        volumes = engine.volumes(filters=filters)["Volumes"] or []
    all_owners = {resource["Labels"][OWNER_LABEL] for resource in (*containers, *volumes)}
    return {owner for owner in all_owners if owner.startswith(prefix)}


def remove_orphaned_resources(owner: str) -> None:
    """Remove the containers, volumes and sockets of every sandbox of `owner`.

    The call blocks until all of them are removed.
    """
    with open_engine() as engine, translate_engine_errors():
        remove_resources_by_prefix(engine, owner, compute_name_prefix(owner))


def compute_name_prefix(owner: str) -> str:
    """Return the prefix of the names of all containers, volumes and directories of `owner`."""
    return f"arena-{hashlib.sha256(owner.encode()).hexdigest()[:12]}-"


def remove_resources_by_prefix(engine: APIClient, owner: str, prefix: str) -> None:
    """Remove the resources of `owner` whose names start with `prefix`.

    The function returns only when all are gone, even if another process is removing them, because
    the caller may reassign their GPU next.
    """
    for directory in Path(tempfile.gettempdir()).glob(f"{prefix}*"):
        # The directory contains only a socket. Errors are ignored, because another process may
        # be removing the directory, or it may belong to another user's worker.
        shutil.rmtree(directory, ignore_errors=True)
    deadline = time.monotonic() + REMOVAL_TIMEOUT_S
    while True:
        try:
            _remove_matching_resources(engine, {"label": f"{OWNER_LABEL}={owner}", "name": prefix})
            return
        # The engine rejects the request, with varying status codes, while another removal is in
        # progress.
        except APIError:
            if time.monotonic() > deadline:
                raise
        time.sleep(RETRY_INTERVAL_S)


def _remove_matching_resources(engine: APIClient, filters: DockerObject) -> None:
    for container in engine.containers(all=True, filters=filters):
        with suppress(NotFound):
            engine.remove_container(container["Id"], force=True, v=True)
    for volume in engine.volumes(filters=filters)["Volumes"] or []:
        with suppress(NotFound):
            engine.remove_volume(volume["Name"])
