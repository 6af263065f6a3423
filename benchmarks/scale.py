"""Measures the time and memory of the commands that need no agent, on small and large runs."""

import argparse
import json
import os
import shutil
import tempfile
import time
from pathlib import Path

import numpy as np
from playwright.sync_api import sync_playwright

from benchmarks.commands import measure_command
from duplex_sim.agents import SAMPLE_RATE, answer
from duplex_sim.audio import SAMPLE_RATE_HZ, Pcm, resample, to_pcm, write_audio

SCENARIOS = ("follow_up", "negation", "repetition", "topic_switch", "stop", "backchannel")
LENGTH_S = 6
USER_SPANS_S, AGENT_SPANS_S = [(0.2, 1.2), (2.6, 3.6)], [(1.6, 3.0), (4.4, 6.0)]


def create_track(spans_s: list[tuple[float, float]], rate: int) -> Pcm:
    voice, audio = resample(answer(), SAMPLE_RATE, rate), np.zeros(LENGTH_S * rate, np.float32)
    for start_s, end_s in spans_s:
        segment = audio[round(start_s * rate) : round(end_s * rate)]
        segment[:] = voice[: len(segment)]
    return to_pcm(audio)


def write_files(dataset_directory: Path, output_directory: Path, sample_count: int) -> None:
    """Write `sample_count` samples and their outputs, as hard links to a few audio files."""
    for scenario in SCENARIOS:
        write_audio(
            dataset_directory.parent / f"{scenario}.wav",
            create_track(USER_SPANS_S, SAMPLE_RATE_HZ),
            SAMPLE_RATE_HZ,
        )
        write_audio(
            dataset_directory.parent / f"{scenario}-out.wav",
            create_track(AGENT_SPANS_S, SAMPLE_RATE),
            SAMPLE_RATE,
        )
    dataset_directory.mkdir()
    output_directory.mkdir()
    segments = [{"start": start_s, "end": end_s} for start_s, end_s in USER_SPANS_S]
    with (dataset_directory / "manifest.jsonl").open("w") as manifest:
        for index in range(sample_count):
            scenario, language = SCENARIOS[index // 2 % len(SCENARIOS)], ("en", "zh")[index % 2]
            os.link(
                dataset_directory.parent / f"{scenario}.wav", dataset_directory / f"{index}.wav"
            )
            os.link(
                dataset_directory.parent / f"{scenario}-out.wav",
                output_directory / f"{index}_output.wav",
            )
            line = {"audio": f"{index}.wav", "scenario": scenario, "language": language}
            print(json.dumps(line | {"segments": segments}), file=manifest)


def print_command_usage(*arguments: object) -> None:
    wall_s, cpu_s, peak_mb = measure_command(*arguments)
    name = f"{arguments[0]} {Path(str(arguments[-1])).suffix}"
    print(f"  {name:16}{wall_s:8.1f} s{cpu_s:8.1f} s of CPU{peak_mb:8.0f} MB", flush=True)


def print_report_load_time(path: Path, sample_count: int) -> None:
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        started_at = time.perf_counter()
        page.goto(path.as_uri(), wait_until="commit")
        page.wait_for_selector("article")
        opened_at = time.perf_counter()
        page.get_by_text(f"1 to 20 of {sample_count}", exact=True).first.wait_for()
        print(
            f"  report.html, {path.stat().st_size / 1e6:.1f} MB: the first samples appear in "
            f"{opened_at - started_at:.1f} s, and all load in "
            f"{time.perf_counter() - started_at:.1f} s"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("samples", type=int, nargs="*", default=[20, 5000, 50_000])
    for sample_count in parser.parse_args().samples:
        print(f"{sample_count:,} samples of {LENGTH_S} s")
        with tempfile.TemporaryDirectory() as work_directory:
            dataset_directory, output_directory, run_directory, rescored_directory = (
                Path(work_directory, subdirectory) for subdirectory in ("in", "out", "a", "b")
            )
            write_files(dataset_directory, output_directory, sample_count)
            print_command_usage(
                "score", dataset_directory, "--outputs", output_directory, "--out", run_directory
            )
            print_command_usage("rescore", run_directory, "--out", rescored_directory)
            print_command_usage("compare", run_directory, rescored_directory)
            for table in ("a.csv", "a.parquet"):
                print_command_usage("export", run_directory, "--out", Path(work_directory, table))
            print_report_load_time(run_directory / "report.html", sample_count)


if __name__ == "__main__":
    main()
