"""Tests for scoring the output files of EchoMind's official runners."""

import json
import shutil

import pytest

from duplex_sim.errors import InputError
from scoring.suites.echomind import SUITE
from tests.support.grading_helpers import score_output_files


def write_outputs(output_directory, version="synthesis"):
    def write_records(path, records):
        path = output_directory / f"output_{version}" / path
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(records))
        return path

    transcript = "I need something to wear to a wedding."
    write_records(
        "asr_output/m/m_asr.json",
        [{"case_id": "id_1", "predicted_answer": transcript}, {"case_id": "id_2"}],
    )
    for task, text, audio_answer in [
        ("understanding", "The answer is: B", ""),
        ("reasoning", "", "A"),
    ]:
        answer = {
            "predicted_text_answer": text,
            "predicted_audio_answer": audio_answer,
            "answer": "A",
        }
        write_records(
            f"mcq_output/m/audio_output_false/m_mcq_{task}.json", [{"question_id": "q1"} | answer]
        )
    content = {
        "target": {"response_audio_transcript": "Take an umbrella.", "file": "id_2_target.wav"},
        "neutral": {"response_text": "Enjoy.", "response_audio_transcript": "", "file": "no.wav"},
        "alternative": {},
    }
    record = {"case_id": "id_2", "ouput_prompt": "basic", "output_content": content}
    file = write_records("response_output/m/basic/m_basic_output_responses.json", [record])
    (file.parent / "rain").mkdir()
    shutil.copy(
        next((SUITE.example / "audio_response").rglob("*.opus")),
        file.parent / "rain/id_2_target.wav",
    )
    return output_directory


def test_the_official_output_files_are_scored_for_their_own_version(tmp_path):
    dataset_directory = shutil.copytree(SUITE.example, tmp_path / "data")
    human_directory = shutil.copytree(
        dataset_directory / "data_synthesis", dataset_directory / "data_human"
    )
    (human_directory / "script_info_synthesis.json").rename(
        human_directory / "script_info_human.json"
    )
    outputs = write_outputs(tmp_path / "output", "human")
    result, rows = score_output_files(dataset_directory, outputs, tmp_path / "run", prompts="basic")
    assert {name: row["success"] for name, row in rows.items() if row["status"] == "ok"} == {
        "human-transcription/id_1": None,
        "human-understanding/q1": True,
        "human-reasoning/q1": False,
        "human-conversation-basic/id_2/target": None,
        "human-conversation-basic/id_2/neutral": None,
    }
    assert [name for name, row in rows.items() if row["recording"]] == [
        "human-conversation-basic/id_2/target"
    ]
    assert (result.metrics["understanding"], result.metrics["human.understanding"]) == (0, 12.5)
    assert result.statuses["missing_output"] == 2 * 27 - 5
    null_metrics = {name for name, value in result.metrics.items() if value is None}
    assert {"human.conversation", "human.ves"} < null_metrics == set(result.not_computed)
    assert any("first version and prompt" in note for note in result.notes)
    model_directory = outputs / "output_human/mcq_output/m"
    with pytest.raises(InputError, match="no record id matches a sample id"):
        score_output_files(
            dataset_directory, model_directory, tmp_path / "other", versions="synthesis"
        )


@pytest.mark.parametrize(
    ("options", "message"),
    [({}, "Pass --set prompts=basic"), ({"prompts": "basic", "seed": 1}, "Remove the option seed")],
)
def test_outputs_for_other_prompts_or_another_option_order_are_rejected(options, message, tmp_path):
    with pytest.raises(InputError, match=message):
        score_output_files(
            SUITE.example, write_outputs(tmp_path / "output"), tmp_path / "run", **options
        )


def test_a_truncated_output_file_is_reported_and_not_scored_as_missing(tmp_path):
    outputs = write_outputs(tmp_path / "output")
    [file] = outputs.rglob("m_mcq_reasoning.json")
    file.write_text(file.read_text()[:-9])
    with pytest.raises(InputError, match=r"m_mcq_reasoning\.json: it is not valid JSON"):
        score_output_files(SUITE.example, outputs, tmp_path / "run", prompts="basic")
