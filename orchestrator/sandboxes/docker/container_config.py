"""Docker Engine API settings that restrict the agent's container and the relay's container."""

import re
from pathlib import Path, PurePosixPath
from posixpath import normpath
from typing import Any

from duplex_sim.errors import InputError
from duplex_sim.protocol import DEFAULT_PORT
from orchestrator.sandboxes.interface import GIB, Resources

type DockerObject = dict[str, Any]
"""A JSON object in a request to, or a response from, the Docker Engine API."""

OWNER_LABEL = "duplex-arena.owner"
AGENT_UID = 65532
"""The agent's user id and group id. Docker assigns group 0 if only the user is specified."""
RELAY_UID = 65533
SCRATCH_PATH = "/tmp"
SHARED_MEMORY_PATH = "/dev/shm"
SOCKET_NAME = "agent.sock"
MAX_VOLUME_COUNT = 16
"""The maximum number of VOLUME paths in an image.

Each volume is populated with a copy of the image's files, so nested volumes multiply disk usage.
"""
RELAY_CPU_SHARES = 65_536
"""The relay's relative CPU weight.

It is far above the default, so that the relay has priority over the agent under CPU contention.
"""
RELAY_MEMORY_BYTES = GIB
"""The relay's memory limit.

It includes socket buffers, which hold about 0.5 MB per connection when both directions are full.
"""
MAX_OPEN_FILES = 16_384
"""A container's file descriptor limit, which is set explicitly to be the same on every engine.

Docker 29 defaults to 1,024, which 400 sessions can exhaust.
"""
MAX_RELAY_PROCESSES = 32
"""The limit on processes and threads in the relay's container.

The relay has one thread, but the runtime that sets up its container has several.
"""
RELAY_LOG_BYTES = 2**20
EXECUTION_ERROR_PATTERN = re.compile(r'(exec: "|chdir to cwd |requirement error: unsatisfied ).*')
"""Matches the start errors that the image causes. All other start errors are platform errors.

The runtime reports an invalid ENTRYPOINT, CMD or WORKDIR, and NVIDIA's hook reports an image that
needs a newer driver.
"""

AGENT_ENVIRONMENT = {
    "ARENA_HOST": "127.0.0.1",
    # The user has no passwd entry, so Python can get the user name and home directory only from
    # these variables.
    "USER": "agent",
    "LOGNAME": "agent",
    "HOME": SCRATCH_PATH,
    "TMPDIR": SCRATCH_PATH,
    # Only caches of compiled code are redirected. Caches of model weights, such as HF_HOME, keep
    # the image's values.
    "CUDA_CACHE_PATH": f"{SCRATCH_PATH}/.cache/cuda",
    "NUMBA_CACHE_DIR": f"{SCRATCH_PATH}/.cache/numba",
    "TORCHINDUCTOR_CACHE_DIR": f"{SCRATCH_PATH}/.cache/torchinductor",
    "TRITON_CACHE_DIR": f"{SCRATCH_PATH}/.cache/triton",
    "PYTHONUNBUFFERED": "1",
    # CUDA images set this to "all", which NVIDIA's runtime honours if it is the engine's default
    # runtime. For a device request, the engine appends its own value after this one.
    "NVIDIA_VISIBLE_DEVICES": "void",
}


def create_agent_container_config(
    image: DockerObject,
    resources: Resources,
    engine_cpus: int,
    name: str,
    owner: str,
    port: int = DEFAULT_PORT,
) -> DockerObject:
    """Return the configuration of the agent's container.

    `image` is the engine's description of the image, and `name` is unique to this sandbox.
    """
    # The runtime copies the mode of the image's /tmp, so the agent must own the mount to write to
    # it.
    tmpfs_options = f"rw,nosuid,nodev,uid={AGENT_UID},gid={AGENT_UID}"
    host_config = _create_restricted_host_config(
        resources.memory_bytes, resources.processes, resources.log_bytes
    )
    host_config |= {
        "NetworkMode": "none",
        "NanoCpus": round(min(resources.cpus, engine_cpus) * 1e9),
        # If the host runs out of memory, the OOM killer selects the agent before the platform's
        # processes.
        "OomScoreAdj": 1000,
        "Tmpfs": {
            # The mount allows execution, because Triton and torch.compile load the libraries that
            # they build here.
            SCRATCH_PATH: f"{tmpfs_options},exec,size={resources.scratch_bytes}",
            SHARED_MEMORY_PATH: f"{tmpfs_options},noexec,size={resources.shared_memory_bytes}",
        },
        # Docker creates a writable host directory for each VOLUME unless something is mounted
        # there. An explicit volume is still populated from the image, and can be read-only.
        "Mounts": [
            {
                "Type": "volume",
                "Source": f"{name}-{index}",
                "Target": path,
                "ReadOnly": True,
                "VolumeOptions": {"Labels": {OWNER_LABEL: owner}},
            }
            for index, path in enumerate(_list_declared_volumes(image))
        ],
        "DeviceRequests": _create_gpu_requests(resources),
    }
    environment = AGENT_ENVIRONMENT | {"ARENA_PORT": str(port)}
    return {
        "Image": image["Id"],
        "User": f"{AGENT_UID}:{AGENT_UID}",
        # torch.distributed resolves the host name, and only localhost resolves without a network.
        "Hostname": "localhost",
        "Env": [f"{key}={value}" for key, value in environment.items()],
        "Healthcheck": {"Test": ["NONE"]},
        "Labels": {OWNER_LABEL: owner},
        "HostConfig": host_config,
    }


def create_relay_container_config(
    image: str, agent_container: str, socket_directory: Path, owner: str, port: int
) -> DockerObject:
    """Return the configuration of a relay that shares the network namespace of
    `agent_container`.
    """
    host_config = _create_restricted_host_config(
        RELAY_MEMORY_BYTES, MAX_RELAY_PROCESSES, RELAY_LOG_BYTES
    )
    host_config |= {
        "NetworkMode": f"container:{agent_container}",
        "CpuShares": RELAY_CPU_SHARES,
        "Mounts": [{"Type": "bind", "Source": str(socket_directory), "Target": "/sockets"}],
    }
    return {
        "Image": image,
        "Cmd": [f"/sockets/{SOCKET_NAME}", str(port)],
        "User": f"{RELAY_UID}:{RELAY_UID}",
        "Labels": {OWNER_LABEL: owner},
        "HostConfig": host_config,
    }


def _create_restricted_host_config(
    memory_bytes: int, max_processes: int, log_bytes: int
) -> DockerObject:
    return {
        "CapDrop": ["ALL"],
        "SecurityOpt": ["no-new-privileges"],
        "ReadonlyRootfs": True,
        "IpcMode": "private",
        "Memory": memory_bytes,
        "MemorySwap": memory_bytes,
        "PidsLimit": max_processes,
        "Ulimits": [
            # A core dump would write the audio that the agent has received to the host's disk.
            {"Name": "core", "Soft": 0, "Hard": 0},
            {"Name": "nofile", "Soft": MAX_OPEN_FILES, "Hard": MAX_OPEN_FILES},
        ],
        # With only one file, the log would be empty immediately after a rotation.
        "LogConfig": {"Type": "json-file", "Config": {"max-size": str(log_bytes), "max-file": "2"}},
    }


def _create_gpu_requests(resources: Resources) -> list[DockerObject]:
    # The engine rejects a request that has both a count and device ids.
    if resources.gpu_ids:
        return [{"DeviceIDs": list(resources.gpu_ids), "Capabilities": [["gpu"]]}]
    return [{"Count": resources.gpus, "Capabilities": [["gpu"]]}] if resources.gpus else []


def _list_declared_volumes(image: DockerObject) -> list[str]:
    """Return the image's VOLUME paths.

    Raise `InputError` if they cannot all be mounted read-only.
    """
    declared_volumes = (image.get("Config") or {}).get("Volumes") or {}
    # normpath preserves two leading slashes, whereas Docker collapses them into one.
    paths = {normpath(path).replace("//", "/") for path in declared_volumes} - {
        SCRATCH_PATH,
        SHARED_MEMORY_PATH,
    }
    if len(paths) > MAX_VOLUME_COUNT:
        raise InputError(
            f"The image declares {len(paths)} volumes, and the limit is {MAX_VOLUME_COUNT}. "
            "Remove the VOLUME lines from its Dockerfile."
        )
    for path in paths:
        parts = PurePosixPath(path).parts
        if not path.startswith("/") or len(parts) < 2 or parts[1] in ("dev", "proc", "sys"):
            raise InputError(
                f"The image declares VOLUME {path!r}, which cannot be made read-only. Remove that "
                "line from its Dockerfile, or use an absolute path outside /dev, /proc and /sys."
            )
    return sorted(paths)
