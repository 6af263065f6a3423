"""Measures the time and memory of `arena evaluate` on multiple-choice items.

The agent answers immediately. The items have LISTEN's format, with a distinct clip for each item
inside a Parquet file. The benchmark needs 8 GB of disk space.
"""

import argparse
import io
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pyarrow.parquet
import soundfile

from duplex_sim.agents import answer
from duplex_sim.audio import SAMPLE_RATE_HZ
from scoring.text.labels import EMOTIONS

CLIP_S = 3
ROW_GROUP_SIZE = 100
"""Hugging Face writes audio datasets with this row group size."""
RUN_BY_EXPERIMENT_TYPE = {"1": "1_audio", "2B": "2B", "3B": "3B", "4": "4"}
"""Maps each `experiment_type` in LISTEN's data to its name in the suite's `runs` option."""


def create_row(item_index: int, speech: np.ndarray) -> dict[str, object]:
    clip, labels = io.BytesIO(), list(EMOTIONS)
    soundfile.write(clip, np.roll(speech, item_index), SAMPLE_RATE_HZ, format="WAV")
    return {
        "id": f"item{item_index}",
        "experiment_type": list(RUN_BY_EXPERIMENT_TYPE)[item_index % len(RUN_BY_EXPERIMENT_TYPE)],
        "question": "Which emotion does the speaker express?",
        "choices": labels,
        "answer": labels[item_index % len(labels)],
        "explicit_emotion": "happiness",
        "audio": {"bytes": clip.getvalue(), "path": f"{item_index}.wav"},
    }


def write_dataset(path: Path, item_count: int) -> None:
    speech = answer()[: CLIP_S * SAMPLE_RATE_HZ]
    schema = pyarrow.Table.from_pylist([create_row(0, speech)]).schema
    with pyarrow.parquet.ParquetWriter(path, schema) as writer:
        for group_start in range(0, item_count, ROW_GROUP_SIZE):
            rows = [
                create_row(index, speech)
                for index in range(group_start, min(item_count, group_start + ROW_GROUP_SIZE))
            ]
            writer.write_table(pyarrow.Table.from_pylist(rows, schema))


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("items", type=int, nargs="*", default=[4_000, 40_000])
for item_count in parser.parse_args().items:
    with tempfile.TemporaryDirectory() as directory:
        dataset, run_directory = Path(directory, "train.parquet"), Path(directory, "run")
        write_dataset(dataset, item_count)
        command = [
            sys.executable,
            "-m",
            "orchestrator.cli",
            "evaluate",
            dataset,
            "--out",
            run_directory,
        ]
        command += ["--command", f"{sys.executable} -m duplex_sim.agents polite"]
        command += ["--set", f"runs={','.join(RUN_BY_EXPERIMENT_TYPE.values())}"]
        started_at = time.perf_counter()
        process = subprocess.Popen(command, stdout=subprocess.DEVNULL)
        _, status, usage = os.wait4(process.pid, 0)
        elapsed_s = time.perf_counter() - started_at
        assert status == 0, command
        assert json.loads((run_directory / "result.json").read_text())["statuses"] == {
            "ok": item_count
        }
        print(
            f"{item_count:,} items in {dataset.stat().st_size / 1e9:.1f} GB: {elapsed_s:.0f} s, "
            f"{usage.ru_utime + usage.ru_stime:.0f} CPU s including the agent, "
            f"{usage.ru_maxrss / 1024:.0f} MB peak"
        )
