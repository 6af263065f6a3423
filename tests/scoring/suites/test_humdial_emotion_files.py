"""Tests for reading Track I test sets, submissions and result tables."""

import csv
import json
import shutil

import numpy as np
import pytest
import soundfile

from duplex_sim.errors import InputError
from orchestrator.runs.offline import rescore_run
from scoring.common.progress import ignore_progress
from scoring.samples import compute_dataset_hash
from scoring.suites.humdial_emotion import SUITE
from scoring.suites.humdial_emotion.formula import ScoreWeights
from scoring.suites.humdial_emotion.ranking import COLUMNS, rank_track_1
from tests.support.dialogues import simulate_dialogue_run
from tests.support.emotion_suite import (
    REPLY_TEXTS,
    answer_judge_request,
    create_ratings,
    reply_in_dialogue_language,
)
from tests.support.endpoints import serve_fake_endpoint
from tests.support.grading_helpers import (
    create_judge_scoring,
    load_checked_dataset,
    score_output_files,
)
from tests.support.simulation import create_speech_pcm


@pytest.fixture(scope="module")
def judge_handler():
    return answer_judge_request


def write_modified_dataset(directory, transform):
    """Copy the example dataset, with `transform` applied to each turn.

    The copy also has reversed turns, a byte order mark, CRLF line endings and blank lines.
    """
    shutil.copytree(SUITE.example, directory)
    for path in directory.glob("*/*.jsonl"):
        lines = [json.loads(line) for line in path.read_text().splitlines()]
        for line in lines:
            line["turns"] = [transform(turn, path, line) for turn in reversed(line["turns"])]
        path.write_text("\ufeff" + "\r\n\r\n".join(map(json.dumps, lines)))
    return directory


def test_field_aliases_turn_order_and_windows_paths_do_not_change_the_dataset(tmp_path):
    def use_aliases(turn, *_):
        aliases = {"input_text": turn["text"], "input_emotion": turn["emotion"], "text": "stale"}
        path = "C:\\data\\" + turn["split_audio_file"].replace(".opus", ".wav")
        return aliases | {"turn_id": str(turn["turn_id"]), "split_audio_file": path}

    original, modified = (
        load_checked_dataset(SUITE.example),
        load_checked_dataset(write_modified_dataset(tmp_path / "data", use_aliases)),
    )
    assert compute_dataset_hash(modified.samples) == compute_dataset_hash(original.samples)


def test_data_with_no_labels_can_be_played_but_not_judged(judge, tmp_path):
    unlabelled_dataset = write_modified_dataset(
        tmp_path / "data", lambda turn, *_: {"turn_id": turn["turn_id"]}
    )
    assert (
        simulate_dialogue_run(unlabelled_dataset, reply_in_dialogue_language, tmp_path / "run")[
            0
        ].samples
        == 12
    )
    with pytest.raises(InputError, match="organisers' copy"):
        rescore_run(
            tmp_path / "run", tmp_path / "judged", create_judge_scoring(judge), ignore_progress
        )


def write_submission(directory):
    """Write a submission whose labels and transcripts are forged, and return its directory."""

    def add_reply(turn, path, line):
        name = f"{line['dialogue_id']}_{turn['turn_id']}_response.wav"
        soundfile.write(
            path.with_suffix("") / name, np.frombuffer(create_speech_pcm(0.3), "<i2"), 16_000
        )
        forged = {"emotion": "forged", "text": "forged", "response_audio": f"/home/team/{name}"}
        return turn | forged | {"response_text": REPLY_TEXTS[path.parent.name]}

    return write_modified_dataset(directory, add_reply)


def test_a_submission_is_scored_with_dataset_labels_and_omitted_samples_fail(tmp_path):
    outputs = write_submission(tmp_path / "team")
    (outputs / "zh" / "HD-Track1-T2.jsonl").unlink()
    with serve_fake_endpoint(answer_judge_request) as server:
        result, _ = score_output_files(SUITE.example, outputs, tmp_path / "run", server)
    assert result.statuses == {"ok": 10, "missing_output": 2}
    assert [result.languages[language].metrics["reasoning"] for language in ("en", "zh")] == [5, 1]
    assert not any(b"forged" in request.body for request in server.requests)
    assert len(create_ratings(tmp_path / "run", 1, 1)) == 4


def test_all_of_a_submissions_missing_audio_is_named_before_any_judging(tmp_path):
    outputs = write_submission(tmp_path / "team")
    for language in REPLY_TEXTS:
        (outputs / language / "HD-Track1-T3" / f"{language}_T3_1_2_response.wav").unlink()
    with pytest.raises(InputError, match=r"(?s)2 problems.*en_T3_1_2_response.*zh_T3_1_2_response"):
        score_output_files(SUITE.example, outputs, tmp_path / "run")


def test_a_submission_cannot_reference_audio_outside_its_directory(tmp_path):
    outputs = write_submission(tmp_path / "team")
    reply_path = outputs / "en/HD-Track1-T3/en_T3_1_2_response.wav"
    reply_path.symlink_to(reply_path.rename(tmp_path / "rival.wav"))
    records_path = outputs / "zh/HD-Track1-T3.jsonl"
    records_path.write_text(
        records_path.read_text().replace("/home/team/zh_T3_1_2_response", "../../rival")
    )
    with pytest.raises(InputError, match=r"(?s)2 problems.*outside the outputs.*outside"):
        score_output_files(SUITE.example, outputs, tmp_path / "run")


def test_a_team_directory_name_does_not_determine_the_language(tmp_path):
    submission_directory, outputs = write_submission(tmp_path / "team"), tmp_path / "cn-lab"
    outputs.mkdir()
    file_contents = [
        path.read_text("utf-8-sig") for path in submission_directory.glob("*/HD-Track1-T1.jsonl")
    ]
    (outputs / "HD-Track1-T1.jsonl").write_text("\n".join(file_contents))
    assert score_output_files(SUITE.example, outputs, tmp_path / "run")[0].statuses["ok"] == 4


def test_turn_ids_that_differ_from_the_dataset_are_rejected(tmp_path):
    outputs = write_modified_dataset(
        tmp_path / "team", lambda turn, *_: {"turn_id": turn["turn_id"] - 1}
    )
    with pytest.raises(InputError, match=r"each turn_id must be one of \[1, 2, 3\]"):
        score_output_files(SUITE.example, outputs, tmp_path / "run")


def test_the_published_tables_are_reproduced(external_data_directory):
    ranked = rank_track_1(
        external_data_directory / "published/humdial-track1-by-language.csv", ScoreWeights()
    )
    with (external_data_directory / "published/humdial-track1-final.csv").open() as file:
        published = list(csv.DictReader(file))
    assert [(team_row["team"], team_row["rank"]) for team_row in ranked] == [
        (row["team"], int(row["published_rank"])) for row in published
    ]
    for computed_row, published_row in zip(ranked, published, strict=True):
        for name in ("final", "zh", "en"):
            assert computed_row[name] == pytest.approx(
                float(published_row[f"published_{name}"]), abs=0.01
            )


def test_a_team_with_a_missing_language_or_rating_ranks_last(tmp_path):
    rows = ["Full;zh" + ";2,5" * 9, "Full;English" + ";3,5" * 9, "Half;zh" + ";5" * 9]
    rows += [f"Unrated;{language}" + ";5" * 7 + ";;" for language in REPLY_TEXTS]
    (tmp_path / "t.csv").write_text(
        "\n".join(["Results", ";".join(["team", "language", *COLUMNS]), *rows])
    )
    ranked = rank_track_1(tmp_path / "t.csv", ScoreWeights())
    assert [
        (team_row["team"], team_row["final"], team_row["provisional"]) for team_row in ranked
    ] == [
        ("Full", 3, 3),
        ("Half", None, None),
        ("Unrated", None, 5),
    ]
