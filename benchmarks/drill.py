"""Runs the deadline drill on the Docker engine at DOCKER_HOST. It needs root and PostgreSQL."""

import argparse
import os
import signal
import sys
from collections import Counter
from functools import partial
from pathlib import Path

from orchestrator.images.docker_client import diagnose_engine
from tests.support.drill.plan import FULL_DRILL, SHORT_DRILL
from tests.support.drill.scenario import run_drill


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.drill", description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument(
        "--short", action="store_true", help="Run the short configuration that the tests use."
    )
    parser.add_argument(
        "--logs", type=Path, metavar="DIR", help="Copy the process logs to this directory."
    )
    arguments = parser.parse_args()
    if os.geteuid():
        sys.exit("The drill mounts a tmpfs to simulate a full disk. Run it as root.")
    if problem := diagnose_engine():
        sys.exit(problem)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    log_progress = partial(print, flush=True)
    log_progress(
        f"Seed {arguments.seed}, {os.cpu_count()} cores, load average {os.getloadavg()[0]:.1f}"
    )
    report = run_drill(
        (SHORT_DRILL if arguments.short else FULL_DRILL).create_plan(arguments.seed),
        arguments.logs,
        log_progress,
    )
    for name, value in report.statistics.items():
        if isinstance(value, Counter):
            value = ", ".join(f"{key} {count}" for key, count in value.most_common()) or "none"
        log_progress(f"{name.capitalize()}: {value}")
    log_progress(
        *report.problems, "The drill FAILED." if report.problems else "The drill passed.", sep="\n"
    )
    sys.exit(bool(report.problems))


if __name__ == "__main__":
    main()
