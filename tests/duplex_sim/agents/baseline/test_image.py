"""Tests of the baseline's image with real models, in a sandbox without network access."""

import json
import os
import shutil
from pathlib import Path

import pytest

from orchestrator.paths import DEMO_SET
from scoring.results import read_results
from tests.support.datasets import run_arena, write_json
from tests.support.images.baseline import build_baseline_image
from tests.support.paths import ROOT

pytestmark = [pytest.mark.docker, pytest.mark.models]

DIALOGUE_DIRECTORY = ROOT / "scoring/suites/humdial_emotion/example"


@pytest.fixture(scope="module")
def image():
    return build_baseline_image(Path(os.environ["ARENA_TEST_MODELS"], "baseline"))


def evaluate_image(image, dataset_directory, *options):
    """Evaluate `image`, and return the rows by ID and the agent's log in lower case."""
    run_directory = dataset_directory.with_name("run")
    run_arena("evaluate", dataset_directory, "--image", image, "--out", run_directory, *options)
    result, rows = read_results(run_directory)
    log = (run_directory / "logs/agent-1.log").read_text()
    print(log, *rows, sep="\n")
    assert result.statuses == {"ok": len(rows)}
    assert result.provenance.image_digest == image
    return {row["id"]: row for row in rows}, log.lower()


def test_baseline_converses_on_the_demo_set_and_on_real_speech(
    image, external_data_directory, tmp_path
):
    dataset_directory = tmp_path / "data"
    dataset_directory.mkdir()
    lines = map(json.loads, (DEMO_SET / "manifest.jsonl").read_text().splitlines())
    samples = [line for line in lines if line["audio"] == "follow_up-1.flac"]
    shutil.copy(DEMO_SET / "follow_up-1.flac", dataset_directory)
    for language in ("en", "zh"):
        source_directory = (
            external_data_directory / f"real-speech/HD-Track2-dev-{language}/Pause Handling"
        )
        audio = Path(
            shutil.copy(source_directory / "0001_0001.wav", dataset_directory / f"{language}.wav")
        ).name
        segments = json.loads((source_directory / "0001_0001_sentence.json").read_bytes())[
            "speech_segments"
        ]
        samples.append(
            {"audio": audio, "scenario": "pause", "language": language, "segments": segments}
        )
    (dataset_directory / "manifest.jsonl").write_text("\n".join(map(json.dumps, samples)))

    rows, agent_log = evaluate_image(image, dataset_directory)
    assert len(rows) == 3
    assert "loaf of bread" in agent_log
    assert "know you were there" in agent_log
    assert all(row["agent_speech"] and not row["early_interrupt"] for row in rows.values())
    interrupted = rows["follow_up-1"]
    assert interrupted["success"]
    assert interrupted["cuts_s"]


def test_baseline_answers_a_dialogue_in_turns_mode(image, tmp_path):
    dataset_directory = tmp_path / "data"
    shutil.copytree(DIALOGUE_DIRECTORY / "en/HD-Track1-T3", dataset_directory / "en/HD-Track1-T3")
    dialogue = json.loads(
        (DIALOGUE_DIRECTORY / "en/HD-Track1-T3.jsonl").read_text().splitlines()[0]
    )
    write_json(
        dataset_directory / "en/HD-Track1-T3.jsonl", dialogue | {"turns": dialogue["turns"][:2]}
    )

    rows, agent_log = evaluate_image(image, dataset_directory)
    [row] = rows.values()
    assert agent_log.count("transcript:") == len(row["turns"])
    assert len({turn["reply"] for turn in row["turns"]}) == len(row["turns"]) > 1
    assert row["turns"][-1]["reply_s"]
