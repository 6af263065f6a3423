"""Synthesizes the example dataset of the `humdial-emotion` suite.

Usage: python -m scripts.make_emotion_example
"""

import json
import tomllib
from pathlib import Path

from scoring.suites.humdial_emotion import SUITE
from scripts.voices import CORI, JOHN, MANDARIN, synthesize_speech, write_opus

dialogues_by_language = tomllib.loads(
    Path(__file__).with_name("emotion_lines.toml").read_text(encoding="utf-8")
)
for language, tasks in dialogues_by_language.items():
    for task, dialogues in tasks.items():
        language_directory, name = SUITE.example / language, f"HD-Track1-{task}"
        language_directory.mkdir(parents=True, exist_ok=True)
        with (language_directory / f"{name}.jsonl").open("w", encoding="utf-8") as file:
            for dialogue_number, dialogue in enumerate(dialogues, 1):
                dialogue_id, turns = f"{language}_{task}_{dialogue_number}", []
                voice = MANDARIN if language == "zh" else (JOHN, CORI)[dialogue_number % 2]
                for turn_id, (emotion, text) in enumerate(dialogue, 1):
                    audio_path = f"{name}/{dialogue_id}_{turn_id}.opus"
                    write_opus(language_directory / audio_path, synthesize_speech(voice, text))
                    turn = {"turn_id": turn_id, "text": text, "emotion": emotion}
                    turns.append(turn | {"split_audio_file": audio_path})
                line = {"dialogue_id": dialogue_id, "turns": turns}
                print(json.dumps(line, ensure_ascii=False), file=file)
