"""Builders of small test datasets from the demo's synthetic speech, and a CLI runner."""

import functools
import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import soundfile

from duplex_sim.audio import SAMPLE_RATE_HZ, read_audio, to_audio
from orchestrator.paths import DEMO_SET
from orchestrator.runs.evaluation import validate_dataset
from scoring.common.progress import ignore_progress
from tests.support.paths import ROOT
from tests.support.simulation import create_speech_pcm

ARENA_COMMAND = [sys.executable, "-m", "orchestrator.cli"]


def load_validated_dataset(path, clean_files=False):
    return validate_dataset(path, None, clean_files, ignore_progress)


@functools.cache
def load_demo_dataset():
    return load_validated_dataset(DEMO_SET)


@functools.cache
def load_utterance():
    """Return 1.2 s of speech without leading or trailing silence."""
    return read_audio(DEMO_SET / "stop-1.flac")[
        round(0.4 * SAMPLE_RATE_HZ) : round(1.6 * SAMPLE_RATE_HZ)
    ]


def build_track(length_s, *clips):
    """Return `length_s` of silence with each `(start_s, audio)` of `clips` mixed in."""
    audio = np.zeros(round(length_s * SAMPLE_RATE_HZ), np.float32)
    for start_s, clip in clips:
        segment = audio[round(start_s * SAMPLE_RATE_HZ) :][: len(clip)]
        segment += clip[: len(segment)]
    return audio


def build_agent_track(length_s, *spans):
    """Return a track with the start of the reference answer in each `(start_s, end_s)` span."""
    clips = (
        (start_s, to_audio(np.frombuffer(create_speech_pcm(end_s - start_s), "<i2")))
        for start_s, end_s in spans
    )
    return build_track(length_s, *clips)


def write_audio(path, audio, rate=SAMPLE_RATE_HZ, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    soundfile.write(path, audio, rate, **options)
    return path


def write_json(path, value):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(value, ensure_ascii=False), encoding="utf-8")


def write_sample(stem, starts_s=(0, 4), length_s=10, annotation="_sentence.json", text="Hello"):
    """Write a sample in HumDial's layout, with an utterance of 1.2 s at each of `starts_s`.

    `stem` is the sample's path without a suffix, and `annotation` is the annotation file's suffix.
    """
    write_audio(
        Path(f"{stem}.wav"),
        build_track(length_s, *((start_s, load_utterance()) for start_s in starts_s)),
    )
    segments = [{"xmin": start_s, "xmax": start_s + 1.2, "text": text} for start_s in starts_s]
    write_json(
        Path(f"{stem}{annotation}"), {"final_duration": length_s, "speech_segments": segments}
    )


def write_short_dataset(directory, sample_count, length_s=1.4):
    """Write `sample_count` short samples of the `pause` scenario, and return `directory`."""
    for index in range(sample_count):
        write_sample(directory / "en" / "pause" / f"{index:04}", [0], length_s)
    return directory


def run_arena(*arguments, status=0, **environment):
    """Run the `arena` command in a subprocess, and assert that it exits with `status`."""
    process = subprocess.run(
        [*ARENA_COMMAND, *map(str, arguments)],
        capture_output=True,
        text=True,
        cwd=ROOT,
        env=os.environ | environment,
        timeout=300,
    )
    assert process.returncode == status, process.stdout + process.stderr
    assert "Traceback (most" not in process.stderr or status, process.stderr
    return process
