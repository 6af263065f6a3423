"""Measures a real server process on SQLite: every route, an upload, and the time to first audio.

The time to first audio needs the Docker engine at DOCKER_HOST, and leaves two small images in it.
"""

import argparse
import hashlib
import io
import os
import re
import tempfile
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, redirect_stdout
from datetime import datetime
from pathlib import Path

import httpx
import numpy as np

from benchmarks.server_data import SUBMISSIONS_PER_TEAM
from benchmarks.server_timings import NO_RATE_LIMIT_FLAGS, measure_timings
from orchestrator.client.upload import MAX_CONCURRENT_CHUNKS
from orchestrator.images.docker_client import diagnose_engine
from orchestrator.server.model.settings import GB
from tests.support.datasets import write_short_dataset
from tests.support.images.builder import build_image
from tests.support.server.processes import run_server_process
from tests.support.waiting import wait_until

TEAM_COUNTS = (200, 2000)
UPLOAD_BYTES = 5 * GB
START_COUNT = 10


@contextmanager
def serve_with_round(**spec: object) -> Iterator[tuple[httpx.Client, int]]:
    """Start a server with one round, and yield an organiser's client and the server's PID.

    `spec` overrides fields of the round's default specification.
    """
    with tempfile.TemporaryDirectory() as work_directory, redirect_stdout(io.StringIO()):
        data_directory = Path(work_directory, "data")
        with (
            run_server_process(data_directory, *NO_RATE_LIMIT_FLAGS) as server,
            server.create_client(server.token) as client,
        ):
            client.event_hooks = {"response": [httpx.Response.raise_for_status]}
            default_spec = {"id": "dev", "dataset": "demo", "visibility": "public"}
            client.post(
                "/api/challenges", json={"id": "c", "title": "C", "rounds": [default_spec | spec]}
            )
            yield client, server.process.pid


def read_memory_mb(pid: int, field: str) -> float:
    """Return the value of `field`, such as VmRSS, from /proc/`pid`/status, in MB."""
    field_match = re.search(rf"{field}:\s*(\d+) kB", Path(f"/proc/{pid}/status").read_text())
    assert field_match
    return int(field_match[1]) * 1024 / 1e6


def print_upload() -> None:
    """Upload `UPLOAD_BYTES` bytes, and print the throughput and the server's peak memory."""
    with serve_with_round() as (client, pid):
        archive = {"filename": "large.tar", "size": UPLOAD_BYTES}
        upload = client.post("/api/rounds/dev/uploads", json=archive).json()
        full_chunk = os.urandom(upload["chunk_bytes"])
        last_chunk = full_chunk[: (UPLOAD_BYTES - 1) % len(full_chunk) + 1]
        checksums = {
            len(content): hashlib.sha256(content).hexdigest()
            for content in (full_chunk, last_chunk)
        }

        def send_chunk(chunk_index: int) -> None:
            chunk = last_chunk if chunk_index == len(upload["chunks"]) - 1 else full_chunk
            path = f"/api/uploads/{upload['id']}/chunks/{chunk_index}"
            client.put(path, content=chunk, headers={"X-SHA256": checksums[len(chunk)]})

        before_mb, started_at = read_memory_mb(pid, "VmRSS"), time.perf_counter()
        with ThreadPoolExecutor(MAX_CONCURRENT_CHUNKS) as pool:
            list(pool.map(send_chunk, range(len(upload["chunks"]))))
        throughput_mb_per_s = UPLOAD_BYTES / 1e6 / (time.perf_counter() - started_at)
        assert all(client.post("/api/rounds/dev/uploads", json=archive).json()["chunks"])
        added_mb = read_memory_mb(pid, "VmHWM") - before_mb
    print(
        f"A {UPLOAD_BYTES / GB:g} GB upload, {MAX_CONCURRENT_CHUNKS} chunks at once: "
        f"{throughput_mb_per_s:.0f} MB/s, and a peak of {added_mb:.0f} MB on top of {before_mb:.0f}"
    )


def measure_first_audio(work_directory: Path) -> tuple[list[float], float]:
    """Return each wait from a free slot to the first audio, and the agent's median startup time."""
    source = Path(__file__).with_name("server_agent.py").read_text()
    dockerfile = 'ARG BASE\nFROM $BASE\nCOPY agent.py /\nCMD ["python", "/agent.py"]'
    image = build_image(dockerfile, {"agent.py": source})
    spec = {
        "dataset": str(write_short_dataset(work_directory / "short", START_COUNT)),
        "samples_per_shard": 1,
    }
    with serve_with_round(**spec, resources={"gpus": 0}) as (client, _):
        client.post("/api/rounds/dev/submissions", json={"reference": image})
        wait_until(lambda: client.get("/api/submissions/1").json()["finished"], 300, interval_s=1)
        jobs = client.get("/api/jobs").json()["finished"]
        logs = client.get("/api/submissions/1/logs").json()
    # With one slot, each shard waits for the previous job. The first log belongs to the smoke test.
    slot_free_times = [datetime.fromisoformat(job["finished_at"]).timestamp() for job in jobs]
    startup_records = [[float(value) for value in log["text"].split()[:2]] for log in logs[1:]]
    waits_s = [
        first_audio_at - max(freed_at for freed_at in slot_free_times if freed_at < first_audio_at)
        for _, first_audio_at in startup_records
    ]
    return waits_s, float(np.median([agent_startup_s for agent_startup_s, _ in startup_records]))


def print_first_audio() -> None:
    if problem := diagnose_engine():
        print(f"First audio is not measured. {problem}")
        return
    with tempfile.TemporaryDirectory() as work_directory:
        waits_s, agent_startup_s = measure_first_audio(Path(work_directory))
    print(
        f"From a free slot to the first audio, {len(waits_s)} times: median "
        f"{np.median(waits_s):.2f} s, worst {max(waits_s):.2f} s. The agent's startup, which is "
        f"included: median {agent_startup_s:.2f} s"
    )


def print_timings(team_counts: Sequence[int], name_pattern: str) -> None:
    """Print the timings of the operations that match `name_pattern`, for each of `team_counts`.

    Rows are sorted by their p95 for the last team count, in descending order.
    """
    timings_by_size = [measure_timings(team_count, name_pattern) for team_count in team_counts]
    titles = (
        f"{team_count:,} teams, {team_count * SUBMISSIONS_PER_TEAM:,} submissions"
        for team_count in team_counts
    )
    print(" |".join(f"{title:>28}" for title in titles), "| Times are in ms")
    print(
        *[" median    p95    CPU     kB |"] * len(team_counts),
        " Operation (by an organiser, unless stated)",
        sep="",
    )
    for name in sorted(timings_by_size[-1], key=lambda name: -timings_by_size[-1][name].p95_ms):
        print(
            *(
                "".join(f"{value:7.0f}" for value in size_timings[name]) + " |"
                for size_timings in timings_by_size
            ),
            f" {name}",
            sep="",
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=("timings", "upload", "first-audio"))
    parser.add_argument("--teams", type=int, nargs="+", default=TEAM_COUNTS)
    parser.add_argument(
        "--matching",
        default="",
        help="Time only the operations whose names match this regular expression.",
    )
    arguments = parser.parse_args()
    benchmarks = {
        "timings": lambda: print_timings(arguments.teams, arguments.matching),
        "upload": print_upload,
        "first-audio": print_first_audio,
    }
    print(f"{os.cpu_count()} cores, load average {os.getloadavg()[0]:.1f}")
    for name in [arguments.only] if arguments.only else benchmarks:
        benchmarks[name]()


if __name__ == "__main__":
    main()
