import json
import shutil

import pyarrow
import pyarrow.parquet
import pytest

from duplex_sim.errors import InputError
from orchestrator.runs.offline import rescore_run
from scoring.common.progress import ignore_progress
from scoring.neural import metrics
from scoring.pipeline.comparison import compare_runs
from scoring.samples import compute_dataset_hash
from scoring.settings import Scoring
from scoring.suites.televal import SUITE, speech_grading
from scoring.suites.televal.catalogue import GradingFamily, get_grading_family
from scoring.transcription import TranscriberSettings
from tests.support.dialogues import create_judge_handler, simulate_dialogue_run
from tests.support.endpoints import (
    create_chat_response,
    create_transcription_response,
    serve_fake_endpoint,
)
from tests.support.grading_helpers import (
    create_judge_scoring,
    find_figure,
    load_checked_dataset,
    parse_text_messages,
    score_output_files,
)
from tests.support.simulation import create_speech_pcm

JUDGE_GRADES = {"mark": 4, "emotion": 5, "naturalness": 4, "same_dialect": 2, "sense": 5}
REPLIES = {
    "llamaqa-zh/k1": "白色和黑色。",
    "llamaqa-zh/k2": "<think>七天还是八天？</think>八天。",
    "llamaqa-en/k1": "It's Paris.",
    "chinese_quiz-zh/k1": "吃粽子。",
    "white_10dB-zh/k2": "7天",
    "ceval-zh/k1": "选项A错误，选项B正确",
    "ceval-zh/k2": "AREA",
    "para_mix300-zh/k1": "音频里有咳嗽声。",
}


def reply_from_script(dialogue, turn, turn_index):
    text = REPLIES.get(dialogue.id, "好的我知道")
    return (
        "汤圆"
        if dialogue.id.startswith("multiturn") and turn_index == 2
        else (text, create_speech_pcm(0.6))
    )


def answer_judge_request(request):
    if "咳嗽声" in (request.data or {}).get("reply", ""):
        return create_chat_response({"reason": "只是转述。", "only_names_it": 1, "mark": 3})
    return create_judge_handler(JUDGE_GRADES | {"confused_pronouns": 0, "only_names_it": 0})(
        request
    )


@pytest.fixture(scope="module")
def judge_handler():
    return answer_judge_request


@pytest.fixture(scope="module")
def run_directory(tmp_path_factory, judge, wire_messages):
    run_directory = tmp_path_factory.mktemp("televal")
    simulate_dialogue_run(
        SUITE.example,
        reply_from_script,
        run_directory,
        create_judge_scoring(judge),
        sent_messages=wire_messages,
    )
    return run_directory


def copy_example_dataset(name, tmp_path, transform):
    """Copy the example dataset `name`, with `transform` applied to each row."""
    directory = shutil.copytree(SUITE.example / name, tmp_path / "data" / name)
    [file] = directory.glob("*.jsonl")
    rows = [transform(json.loads(line)) for line in file.read_text("utf-8").splitlines()]
    file.unlink()
    write_lines(directory / "test.jsonl", rows)
    return directory


def write_lines(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))


def test_every_family_of_the_example_gets_a_score(result):
    nonempty_scenarios = {
        name: scores for name, scores in result.scenarios.items() if scores.samples
    }
    assert {get_grading_family(name) for name in nonempty_scenarios} == set(GradingFamily)
    assert all(
        next(iter(scores.metrics.values())) is not None for scores in nonempty_scenarios.values()
    )


def test_a_group_weights_samples_equally_across_languages(result):
    assert result.metrics["basic_knowledge"] == 75
    assert any("basic_knowledge (3 of 8)" in note for note in result.notes)


def test_text_inside_think_tags_does_not_count_as_an_answer(result):
    assert result.scenarios["llamaqa-zh"].metrics["success"] == 50


def test_choice_parsing_skips_rejected_options_and_letters_inside_words(result):
    assert (result.metrics["choice"], result.metrics["cover"]) == (50, 50)


@pytest.mark.usefixtures("no_report")
def test_judge_grades_are_scaled_and_a_rescore_can_truncate_them(
    result, run_directory, judge, tmp_path
):
    names = ("values", "empathy_acoustic", "dialect_response")
    assert [result.metrics[name] for name in names] == [64, 81, 49]
    assert result.scenarios["chitchat-sichuanese"].metrics["above_60_rate"] == 0
    truncated = rescore_run(
        run_directory, tmp_path, create_judge_scoring(judge, truncate=True), ignore_progress
    )
    assert [truncated.metrics[name] for name in names] == [64, 64, 36]


def test_the_judge_receives_the_sound_label_but_not_the_scene_question(result, judge):
    judge_inputs = [request.data for request in judge.requests if request.data]
    assert {
        judge_input["para_name"] for judge_input in judge_inputs if "para_name" in judge_input
    } == {"咳嗽", "叹气"}
    assert {"answer": "闹钟在响", "reply": "好的我知道"} in judge_inputs


def test_a_reply_that_only_names_the_sound_counts_as_a_caption_trap(result):
    assert result.metrics["caption_trap_rate"] == 50
    table = find_figure(result, "What replies do")
    assert table.rows == [["叹气", 1, 0, 0, 0], ["咳嗽", 0, 1, 0, 0]]


def test_accuracy_chart_orders_noise_levels_by_descending_snr(result):
    chart = find_figure(result, "Accuracy against white")
    assert (chart.categories, chart.series[0].values, chart.baseline) == (["10", "-5"], [50, 0], 50)


def test_each_metric_that_is_null_has_a_reason(result):
    null_metrics = {name for name, value in result.metrics.items() if value is None}
    assert null_metrics == set(result.not_computed)
    assert {"robustness", "consistency", "dnsmos", "emotion_match", "dialect_match"} <= null_metrics


def test_the_agent_receives_audio_and_no_dataset_text(run_directory, wire_messages):
    distinct_messages = {
        json.dumps(message | {"session_id": ""}, sort_keys=True)
        for message in parse_text_messages(wire_messages)
    }
    turn_starts = [
        message for message in parse_text_messages(wire_messages) if message["type"] == "turn.start"
    ]
    assert turn_starts
    assert not any(message.get("text") for message in turn_starts)
    # The five messages are `session.start`, `session.end`, `turn.end`, and `turn.start` with and
    # without a request for an audio reply.
    assert len(distinct_messages) == 5


@pytest.mark.usefixtures("no_report")
def test_memory_is_graded_only_on_the_last_reply(result, tmp_path):
    def forget_on_last_turn(dialogue, turn, turn_index):
        return "不记得了" if turn_index == 2 else "汤圆"

    forgetful_result, _ = simulate_dialogue_run(
        SUITE.example / "multiturn_memory-zh", forget_on_last_turn, tmp_path
    )
    assert (result.metrics["multiturn_memory"], forgetful_result.metrics["multiturn_memory"]) == (
        100,
        0,
    )


@pytest.fixture
def fake_neural_settings(monkeypatch):
    """Replace the speech models with fakes, and return the neural settings that enable them.

    No trained emotion or dialect model is available, and DNSMOS has its own test.
    """
    probabilities = {"happiness": 0.3, "sadness": 0.1, "sichuanese": 0.6, "overall": 4.0}
    labels_by_metric = {
        "dnsmos": ["overall"],
        "emotion": ["happiness", "sadness"],
        "dialect": ["sichuanese"],
    }

    def load_model(metric, settings):
        return lambda clips: [
            {name: probabilities[name] for name in labels_by_metric[metric]} for _ in clips
        ]

    monkeypatch.setattr(metrics, "_load_model", load_model)
    return {"metrics": "dnsmos,emotion", "models": {"dialect": "a stand-in"}}


def create_scoring_with_transcriber(server, **options):
    return Scoring(
        transcriber=TranscriberSettings(url=server.url, model="fake-asr"), options=options
    )


@pytest.mark.usefixtures("no_report")
def test_speech_is_graded_for_quality_emotion_dialect_and_text_consistency(
    run_directory, fake_neural_settings, tmp_path
):
    with serve_fake_endpoint(
        lambda _: create_transcription_response([("好的，我知到", 0.1, 0.5)])
    ) as server:
        result = rescore_run(
            run_directory,
            tmp_path,
            create_scoring_with_transcriber(server, neural=fake_neural_settings),
            ignore_progress,
        )
    names = ("dnsmos", "emotion_match", "dialect_match", "consistency", "pooled_consistency")
    assert [result.metrics[name] for name in names] == pytest.approx([4, 20, 100, 80, 80])


@pytest.mark.usefixtures("no_report")
@pytest.mark.parametrize(
    ("length_s", "transcript", "consistency"), [(2, "你好", 100), (8, "你", 50)]
)
def test_text_after_the_transcribed_part_is_ignored_unless_the_speech_is_too_slow(
    tmp_path, monkeypatch, length_s, transcript, consistency
):
    monkeypatch.setattr(speech_grading, "MAX_REPLY_CLIP_S", 0.95)
    with serve_fake_endpoint(
        lambda _: create_transcription_response([(transcript, 0.1, 0.5)])
    ) as server:
        dataset_path, scoring = (
            SUITE.example / "age-zh",
            create_scoring_with_transcriber(server, speech="all"),
        )
        result, _ = simulate_dialogue_run(
            dataset_path, lambda *_: ("你好再见", create_speech_pcm(length_s)), tmp_path, scoring
        )
    assert result.metrics["consistency"] == consistency


def test_silence_and_faults_get_the_worst_scores_without_judge_requests(
    run_directory, fake_neural_settings, tmp_path
):
    def reply_silently_or_fail(dialogue, turn, turn_index):
        return None if dialogue.id.endswith("k2") or "lexical" in dialogue.id else " "

    with serve_fake_endpoint(answer_judge_request) as server:
        scoring = create_scoring_with_transcriber(server, neural=fake_neural_settings)
        scoring = scoring.model_copy(update={"judge": create_judge_scoring(server).judge})
        result, rows = simulate_dialogue_run(
            SUITE.example, reply_silently_or_fail, tmp_path, scoring
        )
    assert not server.requests
    worst_values = {
        "dnsmos": 1,
        "caption_trap_rate": 100,
        "robustness": None,
        "pooled_consistency": None,
    }
    assert result.metrics == dict.fromkeys(result.metrics, 0) | worst_values
    assert result.coverage["dnsmos"] == 3
    assert result.samples == len(rows) > result.statuses["ok"]
    differences = {
        difference.metric: difference.difference
        for difference in compare_runs(run_directory, tmp_path).differences
    }
    assert differences["basic_knowledge"] == -75


def test_parquet_with_answers_in_json_is_the_same_dataset_as_the_export(tmp_path):
    source = SUITE.example / "llamaqa-zh"
    rows = [json.loads(line) for line in (source / "llamaqa-zh.jsonl").read_bytes().splitlines()]
    for row in rows:
        row["audio"] = {"bytes": (source / row["audio"]).read_bytes(), "path": None}
        row["answer"] = json.dumps(row["answer"])
    (tmp_path / "LlamaQA-zh/data").mkdir(parents=True)
    table = pyarrow.Table.from_pylist(rows)
    pyarrow.parquet.write_table(table, tmp_path / "LlamaQA-zh/data/test-00000-of-00001.parquet")
    assert compute_dataset_hash(load_checked_dataset(tmp_path).samples) == compute_dataset_hash(
        load_checked_dataset(source).samples
    )


def test_audio_paths_from_another_machine_are_resolved(tmp_path):
    directory = copy_example_dataset(
        "age-zh", tmp_path, lambda row: row | {"audio": f"D:\\tel\\{row['audio']}"}
    )
    assert load_checked_dataset(directory).samples[0].tracks[0].audio == "audios/k1.opus"


@pytest.mark.usefixtures("no_report")
def test_a_spoken_question_does_not_require_option_texts(tmp_path):
    directory = copy_example_dataset(
        "ceval-zh", tmp_path, lambda row: row | {"query": None, "answer": '["B"]'}
    )
    result, _ = simulate_dialogue_run(directory, lambda *_: "答案是B。", tmp_path / "run")
    assert result.metrics["choice"] == 100


def test_a_letter_answer_selects_by_position_even_if_another_option_has_that_text(tmp_path):
    overrides = {"query": "氧的符号是？A. C B. N C. O D. H", "answer": "C"}
    assert load_checked_dataset(
        copy_example_dataset("ceval-zh", tmp_path, lambda row: row | overrides)
    ).samples[0].gold == {
        "options": ["C", "N", "O", "H"],
        "answer": 2,
    }


def test_an_item_that_any_reply_would_match_is_left_out_with_a_note(tmp_path):
    dataset = load_checked_dataset(
        copy_example_dataset(
            "llamaqa-zh", tmp_path, lambda row: row | {"answer": {"k1": "。", "k2": 7}[row["key"]]}
        )
    )
    assert [sample.gold for sample in dataset.samples] == [{"answer": "7"}]
    assert "line 1: skipped" in dataset.notes[0]


def test_datasets_are_chosen_by_name_group_or_pattern():
    selection = load_checked_dataset(
        SUITE.example, datasets="choice, robustness, llama*-EN"
    ).samples
    assert {sample.scenario for sample in selection} == {"ceval-zh", "white_-5dB-zh", "llamaqa-en"}
    with pytest.raises(InputError, match=r"includes webq-zh, but .* has only: age-zh"):
        load_checked_dataset(SUITE.example, datasets="webq-zh")


def test_a_missing_field_error_lists_the_available_fields_and_the_option(tmp_path):
    directory = copy_example_dataset(
        "para_mix300-zh", tmp_path, lambda row: {"nsv": row.pop("para_name"), **row}
    )
    with pytest.raises(InputError, match=r"1 problem:\n.*nsv, key, audio, query.*fields.para_name"):
        load_checked_dataset(directory)
    assert (
        load_checked_dataset(directory, fields={"para_name": "nsv"}).samples[0].turns[0].label
        == "咳嗽"
    )


@pytest.mark.parametrize(
    ("name", "overrides", "message"),
    [
        ("multiturn_memory-zh", {"nrounds": 4}, "4 rounds, but no user_audio4"),
        ("multiturn_memory-zh", {"nrounds": "some"}, "its nrounds, 'some', is not an integer"),
        ("ceval-zh", {"answer": "F"}, "matches none of the options"),
        ("chitchat-sichuanese", {"dialect": "闽南话"}, "its dialect, '闽南话', is not one of"),
        ("empathy_response_lexical-zh", {"answer_emo": []}, "list of emotion names"),
        ("age-zh", {"age": float("nan")}, "its age is empty"),
        ("age-zh", {"audio": None}, "must be a path or embedded"),
        ("age-zh", {"audio": "lost.wav"}, "lost.wav: there is no such file"),
    ],
)
def test_an_invalid_row_is_rejected_with_its_cause(name, overrides, message, tmp_path):
    with pytest.raises(InputError, match=message):
        load_checked_dataset(copy_example_dataset(name, tmp_path, lambda row: row | overrides))


@pytest.mark.usefixtures("no_report")
def test_official_prediction_files_are_scored_against_the_dataset_references(tmp_path):
    directory = tmp_path / "res/prediction/model"
    write_lines(directory / "llamaqa-zh.jsonl", [{"key": "k1", "pred": "红色", "ref": "红色"}])
    write_lines(directory / "white_noise_-5dB.jsonl", [{"key": "k2", "pred": "七天"}])
    rounds = [
        {"key": "k1", "nround": round_number, "pred": text}
        for round_number, text in enumerate("嗯好", 1)
    ]
    last_round = {
        "key": "k1",
        "nround": 3,
        "pred": "汤圆",
        "history": [{"bot": "嗯"}, {"bot": "好"}],
    }
    write_lines(directory / "multiturn_memory-zh.jsonl", [*rounds, last_round])
    speech_prediction = {"key": "k1", "pred": "吃面", "pred_audio": "/far/away/k1_pred.wav"}
    write_lines(directory / "chitchat-sichuanese.jsonl", [speech_prediction])
    (directory / "chitchat-sichuanese").mkdir()
    clip = SUITE.example / "age-zh/audios/k1.opus"
    shutil.copy(clip, directory / "chitchat-sichuanese/k1_pred.wav")
    write_lines(tmp_path / "res/result/model/llamaqa-zh_basic.jsonl", [{"key": "k1", "pred": ""}])
    selection = "llamaqa-zh,robustness,multiturn_memory,dialect_response"
    _, rows = score_output_files(
        SUITE.example, tmp_path / "res", tmp_path / "run", datasets=selection
    )
    assert {name for name, row in rows.items() if row["success"]} == {
        "white_-5dB-zh/k2",
        "multiturn_memory-zh/k1",
    }
    assert [turn["reply"] for turn in rows["multiturn_memory-zh/k1"]["turns"]] == [
        "嗯",
        "好",
        "汤圆",
    ]
    assert rows["chitchat-sichuanese/k1"]["recording"]
    assert (rows["llamaqa-zh/k1"]["status"], rows["llamaqa-zh/k2"]["status"]) == (
        "ok",
        "missing_output",
    )
