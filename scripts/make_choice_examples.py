"""Synthesizes the audio of the LISTEN and EIBench example datasets.

Usage: python -m scripts.make_choice_examples

The TTS voices cannot express emotion, so each emotion is imitated by speed, pitch and level.
"""

from duplex_sim.audio import SAMPLE_RATE_HZ
from scoring.dataset import Dataset, Findings, locate
from scoring.records import list_record_files, read_records
from scoring.suites import eibench, listen
from scripts.voices import CORI, MANDARIN, synthesize_speech, write_opus

SPEED_AND_PEAK_BY_EMOTION = {
    "anger": (1.05, 0.9),
    "happiness": (1.2, 0.6),
    "neutral": (1.0, 0.4),
    "sadness": (0.85, 0.15),
}

for example_directory in (listen.SUITE.example, eibench.SUITE.example):
    dataset, utterances = Dataset(example_directory), {}
    for name in list_record_files(dataset):
        for _, record in read_records(dataset, name, Findings()):
            for turn in record.get("turns", [record]):
                if turn["audio"]:
                    text = turn.get("text") or turn["transcription"]
                    utterances[locate(name, turn["audio"])] = (
                        text,
                        turn.get("emotion") or turn["answer"],
                    )
    for audio_path, (text, emotion) in utterances.items():
        speed, peak = SPEED_AND_PEAK_BY_EMOTION[emotion]
        voice = CORI if text.isascii() else MANDARIN
        write_opus(
            example_directory / audio_path,
            synthesize_speech(voice, text, round(SAMPLE_RATE_HZ / speed), peak),
        )
