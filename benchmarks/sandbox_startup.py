"""Measures a sandbox's startup and round-trip times: `python -m benchmarks.sandbox_startup`."""

import sys
import time

import numpy as np
import uvloop

from orchestrator.sandboxes.docker.sandbox import DockerSandbox
from orchestrator.sandboxes.interface import Resources
from orchestrator.sandboxes.process import ProcessSandbox
from tests.support.agent_client import PROBE_AGENT, connect_when_ready, run_sandbox
from tests.support.images.builder import build_image
from tests.support.sandbox_fixtures import DOCKERFILE

START_COUNT = 10
ROUND_TRIP_COUNT = 500
FRAME = bytes(640)


async def measure_sandbox(name, create_sandbox):
    times_s = {"start()": [], "first connect()": [], "round trip": [], "status()": []}
    for _ in range(START_COUNT):
        started_at = time.monotonic()
        async with run_sandbox(create_sandbox()) as sandbox:
            times_s["start()"].append(time.monotonic() - started_at)
            client = await connect_when_ready(sandbox)
            times_s["first connect()"].append(time.monotonic() - started_at)
            for _ in range(ROUND_TRIP_COUNT):
                started_at = time.monotonic()
                await client.send_and_receive(FRAME)
                times_s["round trip"].append(time.monotonic() - started_at)
            started_at = time.monotonic()
            await sandbox.get_status()
            times_s["status()"].append(time.monotonic() - started_at)
    for operation, seconds in times_s.items():
        median, p99, worst = np.percentile(seconds, [50, 99, 100]) * 1000
        print(f"{name:8}{operation:16} median {median:8.2f}  p99 {p99:8.2f}  worst {worst:8.2f} ms")


if __name__ == "__main__":
    image = build_image(DOCKERFILE, {"agent.py": PROBE_AGENT.read_bytes()})
    uvloop.run(
        measure_sandbox(
            "process", lambda: ProcessSandbox([sys.executable, str(PROBE_AGENT)], Resources())
        )
    )
    uvloop.run(measure_sandbox("docker", lambda: DockerSandbox(image, Resources(), "measure")))
