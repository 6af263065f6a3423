"""The drill's environment: a disk, a database, a judge, a server and its workers."""

import os
import shutil
import socket
import subprocess
import tempfile
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from sqlalchemy import create_engine
from sqlalchemy.exc import OperationalError

from duplex_sim.audio import SAMPLE_RATE_HZ
from orchestrator.sandboxes.docker.cleanup import list_owners, remove_orphaned_resources
from orchestrator.server.model.settings import GB
from orchestrator.server.services.uploads import RESERVED_BYTES
from tests.support.datasets import ARENA_COMMAND
from tests.support.drill.plan import DrillConfig
from tests.support.endpoints import (
    FakeResponse,
    RecordedRequest,
    create_chat_response,
    create_json_response,
    create_transcription_response,
    serve_fake_endpoint,
)
from tests.support.paths import ROOT
from tests.support.server.api_client import (
    build_agent_image,
    export_image_archive,
    get_owner_prefix,
    is_alive,
    kill_process,
)

MIN_FREE_BYTES = 10**7
BYTES_PER_SUBMISSION = 10**6
"""The disk space that a submission needs in addition to its archive."""
FILLER_BYTES = 2**26
"""The free space that remains after `DrillDisk.fill_completely` shrinks the disk."""
LOG_TAIL_CHARACTERS = 1500
"""The length of the log tail that is kept after an unexpected exit. An error may span several
lines, and more output may follow it."""
SERVICE_TIMEOUT_S = 60


class DrillDatabase:
    """A private PostgreSQL server that the drill can crash and restart."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self.url = self.run_control_script("up")
        self._engine = create_engine(
            self.url.replace("postgresql:", "postgresql+psycopg:"), isolation_level="AUTOCOMMIT"
        )

    def run_control_script(self, action: str) -> str:
        command = [ROOT / ".ci" / "postgres.sh", action, self._directory]
        return subprocess.run(command, check=True, capture_output=True, text=True).stdout.strip()

    def query_rows(self, query: str, *values: object) -> Sequence[Any]:
        """Run `query` and return its rows, retrying while PostgreSQL is down.

        The drill queries the database directly, because the arena server may be down.
        """
        deadline = time.monotonic() + SERVICE_TIMEOUT_S
        while True:
            try:
                with self._engine.connect() as connection:
                    return connection.exec_driver_sql(query, values).all()
            except OperationalError:
                if time.monotonic() > deadline:
                    raise
                time.sleep(0.2)

    def close(self) -> None:
        self._engine.dispose()
        self.run_control_script("down")


class DrillDisk:
    """A tmpfs mount that the drill can fill."""

    def __init__(self, directory: Path, size_bytes: int) -> None:
        self.directory, self._size_bytes, self._filler_path = (
            directory,
            size_bytes,
            directory / "filler",
        )
        directory.mkdir()
        self._mount(f"size={size_bytes}")

    def fill_completely(self) -> None:
        """Use up all free space. Call this method again if space has been freed."""
        usage = shutil.disk_usage(self.directory)
        if usage.free > 2 * FILLER_BYTES:
            # Shrinking the disk first avoids writing a gigabyte of filler data.
            self._mount(f"remount,size={usage.used + FILLER_BYTES}")
        with self._filler_path.open("ab", buffering=0) as file:
            while shutil.disk_usage(self.directory).free:
                with suppress(OSError):
                    file.write(bytes(2**20))

    def clear(self) -> None:
        """Undo `fill_completely`: restore the size of the disk and delete the filler file."""
        self._mount(f"remount,size={self._size_bytes}")
        self._filler_path.unlink(missing_ok=True)

    def unmount(self) -> None:
        """Unmount the disk. This fails if any process still has a file open on it."""
        subprocess.run(["umount", self.directory], check=True)

    def _mount(self, options: str) -> None:
        subprocess.run(["mount", "-t", "tmpfs", "-o", options, "drill", self.directory], check=True)


class FakeJudgeEndpoint:
    """A fake judge and ASR endpoint whose responses depend only on the request."""

    def __init__(self) -> None:
        self.error_status: int | None = None
        self.rejected_count = 0

    def __call__(self, request: RecordedRequest) -> FakeResponse:
        if request.path.endswith("/transcriptions"):
            return create_transcription_response(
                [("words", 0, len(request.audio) / SAMPLE_RATE_HZ)]
            )
        if status := self.error_status:
            self.rejected_count += 1
            return create_json_response({"error": "simulated outage"}, status)
        data = request.data
        starts_after_event = (
            data and data["assistant_to_label"][0]["start"] > data["event"]["start"]
        )
        return create_chat_response(
            {
                "reason": "The label depends on the start time.",
                "label": "RESPOND" if starts_after_event else "RESUME",
            }
        )


class ServiceProcess:
    """An `arena serve` or `arena worker` process that is restarted like a system service."""

    def __init__(self, name: str, command: list[object], directory: Path) -> None:
        self.name, self.log = name, directory / f"{name}.log"
        self.started_at = datetime.now(UTC)
        self.exit_logs: list[str] = []
        """The log tail after each unexpected exit."""
        self._process_session_ids: set[int] = set()
        self._command = [*ARENA_COMMAND, *map(str, command), "--name", name]
        self._environment = os.environ | {
            "TMPDIR": str(directory / "tmp"),
            "ARENA_LOG_FORMAT": "json",
        }
        self._lock = threading.Lock()
        self._process: subprocess.Popen[bytes] | None = None

    def start(self) -> None:
        self.started_at = datetime.now(UTC)
        with self.log.open("ab") as output:
            self._process = subprocess.Popen(
                self._command,
                stdout=output,
                stderr=output,
                cwd=ROOT,
                env=self._environment,
                # Like a system service, the process gets its own session. Its low-priority scoring
                # jobs then yield the CPU only to processes of that session, not to all processes.
                start_new_session=True,
            )
        self._process_session_ids.add(self._process.pid)

    def list_process_ids(self) -> list[int]:
        """Return the IDs of the live processes from this start and all earlier starts."""
        pids = []
        for pid in (int(path.name) for path in Path("/proc").glob("[0-9]*")):
            with suppress(ProcessLookupError):
                if os.getsid(pid) in self._process_session_ids and is_alive(pid):
                    pids.append(pid)
        return pids

    def restart_if_exited(self) -> None:
        """Restart the process if it has exited unexpectedly."""
        with self._lock:
            if self._process and self._process.poll() is not None:
                self.exit_logs.append(" ".join(self.log.read_text()[-LOG_TAIL_CHARACTERS:].split()))
                self.start()

    def kill(self, kills_children: bool) -> None:
        with self._lock:
            process, self._process = self._process, None
        if process:
            kill_process(process, kills_children)

    def stop(self) -> int | None:
        """Terminate the process and return its exit status, or None if it had to be killed."""
        if self._process:
            self._process.terminate()
            with suppress(subprocess.TimeoutExpired):
                return self._process.wait(SERVICE_TIMEOUT_S)
        self.kill(kills_children=True)
        return None


class DrillEnvironment:
    """Starts all services of a drill in `directory`, and registers their cleanup on `stack`."""

    def __init__(self, config: DrillConfig, directory: Path, stack: ExitStack) -> None:
        self.directory, self.judge = directory, FakeJudgeEndpoint()
        (directory / "tmp").mkdir()
        self.archives = {agent: directory / f"{agent}.tar" for agent in config.agents}
        for agent, path in self.archives.items():
            path.write_bytes(export_image_archive(build_agent_image(agent)))
        self.judge_url = stack.enter_context(serve_fake_endpoint(self.judge)).url
        self.database = DrillDatabase(directory / "postgres")
        stack.callback(self.database.close)
        submission_count = sum(config.agents.values()) + len(config.agents)
        max_archive_bytes = max(path.stat().st_size for path in self.archives.values())
        required_bytes = (submission_count + 1) * (max_archive_bytes + BYTES_PER_SUBMISSION)
        self.disk = DrillDisk(directory / "disk", MIN_FREE_BYTES + RESERVED_BYTES + required_bytes)
        stack.callback(self.disk.unmount)
        self.data_directory = self.disk.directory / "data"
        # With this directory in place, the workers can start before the server is ready.
        (self.data_directory / "uploads").mkdir(parents=True)
        # A socket that is bound but not listening reserves the port while the server is down.
        reserved_socket = stack.enter_context(socket.socket())
        reserved_socket.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        reserved_socket.bind(("127.0.0.1", 0))
        port = reserved_socket.getsockname()[1]
        self.url = f"http://127.0.0.1:{port}"
        options = [
            *(
                "--data",
                self.data_directory,
                "--database",
                self.database.url,
                "--gpus",
                "none",
            ),
            *("--slots", config.slots, "--lease", config.lease_s),
            *("--min-free-gb", MIN_FREE_BYTES / GB),
        ]
        self.server = ServiceProcess("server", ["serve", "--port", port, *options], directory)
        self.workers = [
            ServiceProcess(f"worker-{worker_index}", ["worker", *options], directory)
            for worker_index in range(config.worker_count)
        ]
        self.nodes = [self.server, *self.workers]
        """All service processes. In the drill, a node is the server or a worker."""
        stack.callback(self._remove_containers)
        for node in self.nodes:
            stack.callback(node.stop)
            node.start()

    def _remove_containers(self) -> None:
        """Remove the drill's containers, which remain only if the drill has failed."""
        for owner in list_owners(get_owner_prefix(self.data_directory)):
            remove_orphaned_resources(owner)


@contextmanager
def start_environment(
    config: DrillConfig, log_directory: Path | None
) -> Iterator[DrillEnvironment]:
    """Yield a running environment, and copy its process logs to `log_directory` afterwards."""
    # The path must be short, because it contains Unix sockets. The directory must be traversable,
    # because PostgreSQL runs as another user.
    with tempfile.TemporaryDirectory(prefix="drill-", dir="/tmp") as name, ExitStack() as stack:
        directory = Path(name)
        directory.chmod(0o711)
        if log_directory:
            log_directory.mkdir(parents=True, exist_ok=True)
            stack.callback(
                lambda: [
                    shutil.copy(log_path, log_directory) for log_path in directory.glob("*.log")
                ]
            )
        yield DrillEnvironment(config, directory, stack)
