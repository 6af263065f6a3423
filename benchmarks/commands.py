"""Measures the wall time, CPU time and peak memory of an `arena` command in a subprocess."""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple


class ResourceUsage(NamedTuple):
    wall_s: float
    cpu_s: float
    peak_mb: float


def measure_command(*arguments: object) -> ResourceUsage:
    """Run `arena` with `arguments`, and return the resources that it used."""
    # A child process inherits its parent's resident memory as its initial peak, so the command is
    # started by a small intermediate process that runs this file.
    with tempfile.NamedTemporaryFile("r") as report:
        command = [sys.executable, __file__, report.name, *map(str, arguments)]
        completed = subprocess.run(command, capture_output=True, text=True)
        if completed.returncode:
            raise RuntimeError(f"arena {arguments[0]} failed: {completed.stderr[-1000:]}")
        return ResourceUsage(*map(float, report.read().split()))


if __name__ == "__main__":
    started_at = time.perf_counter()
    child = subprocess.Popen([Path(sys.executable).with_name("arena"), *sys.argv[2:]])
    _, status, usage = os.wait4(child.pid, 0)
    measurements = (
        time.perf_counter() - started_at,
        usage.ru_utime + usage.ru_stime,
        usage.ru_maxrss / 1024,
    )
    Path(sys.argv[1]).write_text(" ".join(map(str, measurements)))
    sys.exit(bool(status))
