"""Prints the baseline image's scores as a table for docs/how-to/teams/run-the-baseline.md.

The benchmark runs one session at a time in real time, and needs an otherwise idle machine.
"""

import argparse
import os
import subprocess
import sys
from pathlib import Path

from orchestrator.paths import DEMO_SET
from scoring.results import read_results
from tests.support.datasets import ARENA_COMMAND
from tests.support.images.baseline import build_baseline_image

METRIC_TITLES = {
    "final": "Final",
    "interruption": "Interruption",
    "rejection": "Rejection",
    "delay_score": "Delay score",
    "early_interrupt_rate": "Early interrupts, %",
    "landed_rate": "Events landed, %",
    "first_response_latency_s": "First-response latency, s",
    "stop_latency_s": "Stop latency, s",
    "response_latency_s": "Response latency, s",
}

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument(
    "datasets", type=Path, nargs="*", help="Datasets to evaluate after the demo set."
)
parser.add_argument("--out", type=Path, required=True, help="The directory for runs and downloads.")
parser.add_argument("--image", help="The image. By default, one is built with the smallest models.")
parser.add_argument("--gpus", default="0")
options = parser.parse_args()
image = options.image or build_baseline_image(options.out.resolve() / "downloads")

results = {}
for dataset in (DEMO_SET, *options.datasets):
    run_directory = options.out / dataset.name
    command = [
        "evaluate",
        dataset,
        "--image",
        image,
        "--gpus",
        options.gpus,
        "--out",
        run_directory,
    ]
    subprocess.run([*ARENA_COMMAND, *command], stdout=sys.stderr, check=True)
    result = results[dataset.name] = read_results(run_directory)[0]
    print(f"{dataset.name}: {result.statuses}, {result.sessions.replays} replays,", end=" ")
    print(f"load {os.getloadavg()[1]:.1f}, on {result.provenance.hardware}")


def format_cell(result, metric):
    value, interval = result.metrics[metric], result.intervals[metric]
    if value is None:
        return "unknown"
    digits = 2 if metric.endswith("_s") else 1
    interval_text = " ({:.{d}f} to {:.{d}f})".format(*interval, d=digits) if interval else ""
    return f"{value:.{digits}f}{interval_text}"


print(f"\n| | {' | '.join(results)} |\n|---|{'---|' * len(results)}")
for metric, title in METRIC_TITLES.items():
    print(f"| {title} | {' | '.join(format_cell(result, metric) for result in results.values())} |")
