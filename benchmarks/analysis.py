"""Measures the seconds of a session that are analyzed per CPU second, against `silero_vad`.

The platform decodes the run's FLAC files, resamples them and analyzes each session's turns. The
baseline reads both tracks from 16 kHz WAV files on one thread, as HumDial's scripts do. This
benchmark needs the `benchmarks` extra.
"""

import shutil
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import silero_vad
import soundfile
import torch

from duplex_sim.audio import SAMPLE_RATE_HZ, resample_track, to_pcm, write_audio
from duplex_sim.recording import Recording
from orchestrator.runs.evaluation import validate_dataset
from orchestrator.runs.run_directory import read_samples
from scoring.common.progress import ignore_progress
from scoring.duplex.features import extract_features
from scoring.settings import Scoring

REPEAT_COUNT = 3
NOISE_STANDARD_DEVIATION = 30
"""Noise at this level (about -60 dBFS) leaves no digital silence that the analysis could skip."""


def measure_speed_factors(
    dataset: Path, run_directory: Path, scratch_directory: Path
) -> dict[str, float]:
    """Return the speed of each analysis method as a multiple of real time."""
    samples, session_s = read_samples(run_directory), 0.0
    noisy_directory = shutil.copytree(run_directory, scratch_directory / "noisy")
    for index, sample in enumerate(samples):
        log, (user, agent, rate) = (
            sample.get_stored_recording(run_directory).read_log(),
            sample.get_stored_recording(run_directory).read_tracks(),
        )
        session_s += log.duration_s
        user, resampled_agent = (
            to_pcm(resample_track(pcm, rate, SAMPLE_RATE_HZ)) for pcm in (user, agent)
        )
        write_audio(scratch_directory / f"{index}-user.wav", user, SAMPLE_RATE_HZ)
        write_audio(scratch_directory / f"{index}-agent.wav", resampled_agent, SAMPLE_RATE_HZ)
        noise = np.random.default_rng(index).normal(0, NOISE_STANDARD_DEVIATION, len(agent))
        agent = (agent + noise).clip(-32_768, 32_767).astype("<i2")
        sample.get_stored_recording(noisy_directory).save(Recording(log, user, agent, rate))

    def run_baseline(model: object) -> None:
        for path in scratch_directory.glob("*.wav"):
            audio = torch.from_numpy(soundfile.read(path, dtype="float32")[0])
            silero_vad.get_speech_timestamps(audio, model)

    torch.set_num_threads(1)
    # The default model of `silero_vad` needs TorchScript, which PyTorch no longer has.
    onnx_model = silero_vad.load_silero_vad(onnx=True)
    analysis_s = measure_cpu_s(
        lambda: extract_features(samples, run_directory, Scoring(), None, ignore_progress)
    )
    validation_s = measure_cpu_s(lambda: validate_dataset(dataset, None, False, ignore_progress))
    costs_s = {
        "arena": analysis_s,
        "arena, with dataset analysis": analysis_s + validation_s,
        "arena, with noise in every gap": measure_cpu_s(
            lambda: extract_features(samples, noisy_directory, Scoring(), None, ignore_progress)
        ),
        "silero_vad on ONNX": measure_cpu_s(lambda: run_baseline(onnx_model)),
    }
    return {name: session_s / cost_s for name, cost_s in costs_s.items()}


def measure_cpu_s(function: Callable[[], object]) -> float:
    """Return the median CPU time of `function`, so that warm-up does not affect the result."""
    cpu_times_s = []
    for _ in range(REPEAT_COUNT):
        start_cpu_s = time.process_time()
        function()
        cpu_times_s.append(time.process_time() - start_cpu_s)
    return float(np.median(cpu_times_s))
