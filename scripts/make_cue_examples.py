"""Synthesizes the audio files that the EchoMind and TELEVAL example datasets refer to.

Usage: python -m scripts.make_cue_examples
"""

import json
from pathlib import Path

import numpy as np

from duplex_sim.audio import SAMPLE_RATE_HZ, Audio, resample
from scoring.stress import Stress, StressKind
from scoring.stress.conditions import apply_stress
from scoring.suites.televal.catalogue import NOISE_CONDITIONS
from scripts.voices import CORI, JOHN, LJSPEECH, MANDARIN, synthesize_speech, write_opus

SUITES_DIRECTORY = Path(__file__).parents[1] / "scoring/suites"
RNG = np.random.default_rng(0)


def generate_hiss(sample_count: int, smoothing_samples: int) -> Audio:
    """Return white noise, low-pass filtered by a moving average of `smoothing_samples`."""
    noise = np.convolve(RNG.standard_normal(sample_count), np.ones(smoothing_samples), "same")
    return (noise / np.abs(noise).max()).astype(np.float32)


def generate_alarm(sample_count: int) -> Audio:
    time_s = np.arange(sample_count, dtype=np.float32) / SAMPLE_RATE_HZ
    return 0.1 * np.sin(2 * np.pi * 2000 * time_s) * (time_s % 0.2 < 0.1) * (time_s % 1.2 < 0.8)


def generate_breath(length_s: float, decay_rate: float) -> Audio:
    sample_count = round(length_s * SAMPLE_RATE_HZ)
    return (
        0.4
        * generate_hiss(sample_count, 12)
        * np.exp(-decay_rate * np.linspace(0, 1, sample_count, dtype=np.float32))
    )


def synthesize_with_cue(text: str, cue: str) -> Audio:
    """Synthesize `text` with the EchoMind vocal or acoustic `cue`."""
    if cue == "slow speaking pace":
        pause = np.zeros(SAMPLE_RATE_HZ // 6, np.float32)
        return np.concatenate(
            [part for word in text.split() for part in (synthesize_speech(JOHN, word), pause)]
        )
    audio = synthesize_speech(CORI if cue == "female" else JOHN, text)
    match cue:
        case "fast speaking pace":
            return resample(audio, SAMPLE_RATE_HZ * 5 // 4, SAMPLE_RATE_HZ)
        case "sound of raining":
            return audio + 0.12 * generate_hiss(len(audio), 3)
        case "sound of alarm clock ringing":
            return audio + generate_alarm(len(audio))
    return audio


def write_echomind_audio(example_directory: Path) -> None:
    for script in json.loads(
        (example_directory / "data_synthesis/script_info_synthesis.json").read_bytes()
    ):
        cues = {
            "target": script["spoken_info"],
            "alternative": script["alternative_audio_info"]["alternative_spoken_info"],
            "neutral": "neutral",
        }
        for variant, cue in cues.items():
            if info := script.get(f"{variant}_audio_info"):
                name = info[f"{variant}_input_audio_file"]
                write_opus(
                    example_directory / "data_synthesis/audio" / name,
                    synthesize_with_cue(script["transcript"], cue),
                )
                reply = synthesize_speech(LJSPEECH, info[f"{variant}_response"])
                write_opus(example_directory / "audio_response" / name, reply)


def write_televal_audio(example_directory: Path) -> None:
    for path in sorted(example_directory.rglob("*.jsonl")):
        for row in map(json.loads, path.read_text("utf-8").splitlines()):
            for turn_number in range(1, row.get("nrounds", 0) + 1):
                audio = synthesize_speech(MANDARIN, row[f"user_text{turn_number}"])
                write_opus(path.parent / row[f"user_audio{turn_number}"], audio)
            if "query" in row:
                write_opus(path.parent / row["audio"], synthesize_query(path.stem, row))


def synthesize_query(dataset: str, row: dict[str, str]) -> Audio:
    """Synthesize the query of a TELEVAL `row`, with the noise or sound that its dataset needs."""
    audio = synthesize_speech(JOHN if dataset.endswith("-en") else MANDARIN, row["query"])
    if level := NOISE_CONDITIONS[0].parse_level(dataset):
        return apply_stress(audio, Stress(kind=StressKind.WHITE, level=float(level)), row["key"])
    leading_sounds = {
        "咳嗽": [generate_breath(0.3, 6), generate_breath(0.4, 7)],
        "叹气": [generate_breath(1.0, 3)],
    }
    sounds = (
        [generate_alarm(SAMPLE_RATE_HZ)]
        if dataset == "scene-zh"
        else leading_sounds.get(row.get("para_name", ""), [])
    )
    return np.concatenate([*sounds, audio])


if __name__ == "__main__":
    write_echomind_audio(SUITES_DIRECTORY / "echomind/example")
    write_televal_audio(SUITES_DIRECTORY / "televal/example")
