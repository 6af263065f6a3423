"""Synthesizes the demo dataset and the reference agents' answer.

Usage: python -m scripts.make_demo_audio
"""

import json
import tomllib
from pathlib import Path

import numpy as np
import soundfile

from duplex_sim.agents import SAMPLE_RATE
from duplex_sim.audio import SAMPLE_RATE_HZ, Audio
from scripts.voices import CORI, JOHN, LJSPEECH, synthesize_speech

ROOT = Path(__file__).parents[1]
# HumDial's recordings have the same gap between utterances and the same trailing silence.
GAP_S, TAIL_S = 5.0, 10.0
LEAD_S, HESITATION_S = 0.3, 0.9
"""The silence before the first utterance, and the pause at each `[break]` marker."""
PEAK_BY_SPEAKER = {"user": 0.5, "other": 0.2}


def create_silence(length_s: float) -> Audio:
    return np.zeros(round(length_s * SAMPLE_RATE_HZ), np.float32)


def synthesize_sample(
    lines: list[list[str]], voices: dict[str, str]
) -> tuple[Audio, list[dict[str, object]]]:
    """Synthesize the [speaker, text] pairs in `lines`, and return the audio and its segments."""
    parts: list[Audio] = []
    segments: list[dict[str, object]] = []
    for speaker, text in lines:
        parts.append(create_silence(GAP_S if parts else LEAD_S))
        start_s = sum(map(len, parts)) / SAMPLE_RATE_HZ
        for phrase_index, phrase in enumerate(text.split("[break]")):
            parts.append(create_silence(HESITATION_S if phrase_index else 0))
            parts.append(
                synthesize_speech(voices[speaker], phrase, SAMPLE_RATE_HZ, PEAK_BY_SPEAKER[speaker])
            )
        end_s = sum(map(len, parts)) / SAMPLE_RATE_HZ
        segments.append({"start": round(start_s, 3), "end": round(end_s, 3), "text": text})
    return np.concatenate([*parts, create_silence(TAIL_S)]), segments


def main() -> None:
    lines = tomllib.loads((ROOT / "scripts/demo_lines.toml").read_text(encoding="utf-8"))
    answer = synthesize_speech(LJSPEECH, lines["answer"], SAMPLE_RATE, PEAK_BY_SPEAKER["user"])
    soundfile.write(ROOT / "duplex_sim/agents/answer.flac", answer, SAMPLE_RATE)
    dataset_directory = ROOT / "orchestrator/demo_set"
    with (dataset_directory / "manifest.jsonl").open("w", encoding="utf-8") as manifest:
        for scenario, samples in lines["samples"].items():
            for sample_number, sample in enumerate(samples, 1):
                user_voice, other_voice = (JOHN, CORI) if sample_number % 2 else (CORI, JOHN)
                audio, segments = synthesize_sample(
                    sample, {"user": user_voice, "other": other_voice}
                )
                name = f"{scenario}-{sample_number}.flac"
                soundfile.write(
                    dataset_directory / name, audio, SAMPLE_RATE_HZ, compression_level=1.0
                )
                row = {"audio": name, "scenario": scenario, "language": "en", "segments": segments}
                print(json.dumps(row), file=manifest)


if __name__ == "__main__":
    main()
