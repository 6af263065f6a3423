"""The interface that every sandbox back end implements, with its resource limits and
status types.
"""

from dataclasses import dataclass
from enum import StrEnum
from typing import Protocol

from duplex_sim.errors import InputError
from duplex_sim.transport.connection import WebSocketConnection
from orchestrator.telemetry.gpu_ids import GPU_ID_PATTERN

GIB = 2**30


@dataclass(frozen=True)
class Resources:
    """The resource limits of an agent.

    A local process is subject only to the log and time limits.
    """

    gpus: int = 0
    cpus: float = 8.0
    memory_bytes: int = 32 * GIB
    processes: int = 8192
    """The maximum number of processes and threads. PyTorch starts thousands of threads."""
    scratch_bytes: int = 4 * GIB
    """The size of the agent's writable /tmp."""
    shared_memory_bytes: int = 2 * GIB
    log_bytes: int = 10 * 2**20
    time_limit_s: float | None = None
    """The maximum run time, measured from the sandbox's start.

    The sandbox kills the agent after this time, without a call of `stop`. None means no limit.
    """
    gpu_ids: tuple[str, ...] = ()
    """GPU indices or UUIDs.

    If not empty, the agent gets exactly these GPUs and `gpus` is ignored.
    """

    def __post_init__(self) -> None:
        # Docker interprets a limit of 0 as unlimited, and a GPU count of -1 as all GPUs.
        size_fields = ("memory_bytes", "scratch_bytes", "shared_memory_bytes", "log_bytes")
        for name in ("cpus", "processes", *size_fields):
            if not getattr(self, name) > 0:
                raise InputError(
                    f"The limit on {name} is {getattr(self, name)}. Specify a value above 0."
                )
        if self.gpus < 0:
            raise InputError(f"The number of gpus is {self.gpus}. Specify 0 or more.")
        for gpu_id in self.gpu_ids:
            if not GPU_ID_PATTERN.fullmatch(gpu_id):
                raise InputError(
                    f"{gpu_id!r} in gpu_ids is not a GPU id. Specify an index or a UUID, as "
                    "listed by `nvidia-smi -L`."
                )


class SandboxState(StrEnum):
    RUNNING = "running"
    EXITED = "exited"
    OUT_OF_MEMORY = "out_of_memory"
    TIMED_OUT = "timed_out"


@dataclass(frozen=True)
class SandboxStatus:
    """The state of a sandbox, and the agent's exit code once it has exited."""

    state: SandboxState
    exit_code: int | None = None


class Sandbox(Protocol):
    """One instance of an agent, from start to exit. A restart uses a new sandbox.

    Every method raises `PlatformError` if the back end itself fails, and no method blocks the event
    loop.
    """

    async def start(self) -> None:
        """Launch the agent without waiting for it to listen.

        Raise `InputError` if it is not runnable.
        """

    async def connect(self) -> WebSocketConnection:
        """Try once to open a websocket to the agent. Raise `OSError` if it does not accept."""

    async def get_status(self) -> SandboxStatus: ...

    async def read_logs(self) -> bytes:
        """Return the last `Resources.log_bytes` bytes of the agent's output."""

    async def stop(self) -> None:
        """Terminate the agent and remove what `start` created.

        The call is idempotent, and is also allowed before `start` or after `start` has failed.
        """
