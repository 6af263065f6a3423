import json
import re
import shutil

import pytest

from duplex_sim.errors import InputError
from orchestrator.runs.offline import rescore_run, score_outputs
from scoring.common.progress import ignore_progress
from scoring.dataset import Dataset
from scoring.ratings import Rating
from scoring.suites.eibench import SUITE
from scoring.suites.humdial_emotion.formula import LISTENER_DIMENSIONS, TEXT_EMPATHY_DIMENSION
from scoring.text.choices import LETTERS
from tests.support.dialogues import create_judge_handler, simulate_dialogue_run
from tests.support.grading_helpers import create_judge_scoring, load_checked_dataset
from tests.support.simulation import create_speech_pcm

ITEM = {
    "id": "q01",
    "task": 4,
    "language": "en",
    "audio": ["cross.opus"],
    "question": "How does the speaker feel?",
    "options": {"A": "afraid", "B": "glad", "C": "cross", "D": "sad"},
    "answer": "C",
    "condition": "conflict",
}
REPLY_TEMPLATES = {
    "en": "The answer is {}. A listener might pick D, but a closer look shows a change.",
    "zh": "答案是{}。选项A和选项D忽略了变化。",
}


def write_dataset(directory, items, name="items.jsonl"):
    path = directory / "HumDial-EIBench" / name
    path.parent.mkdir(parents=True, exist_ok=True)
    shutil.copy(SUITE.example / "en/audio/u1.opus", path.with_name("cross.opus"))
    path.write_text("\n".join(map(json.dumps, items)))
    return directory / "HumDial-EIBench"


def copy_item_without(*names):
    return {name: value for name, value in ITEM.items() if name not in names}


def reply_correctly(dialogue, turn, turn_index):
    if turn.text:
        return REPLY_TEMPLATES[dialogue.language].format(LETTERS[dialogue.gold["answer"]])
    return {"en": "That sounds hard.", "zh": "这确实不容易。"}[
        dialogue.language
    ], create_speech_pcm(0.3)


@pytest.fixture(scope="module")
def judge_handler():
    return create_judge_handler({TEXT_EMPATHY_DIMENSION: 4})


def test_all_four_tasks_are_scored_and_ratings_complete_the_empathy_metrics(tmp_path, judge):
    wire_messages = []
    result, rows = simulate_dialogue_run(
        SUITE.example,
        reply_correctly,
        tmp_path / "a",
        create_judge_scoring(judge),
        sent_messages=wire_messages,
    )
    assert {name: scores.samples for name, scores in result.scenarios.items()} == {
        "trajectory": 2,
        "reasoning": 2,
        "empathy": 2,
        "conflict": 4,
    }
    assert (result.metrics["choice_accuracy"], result.metrics["unparsed"]) == (100, 0)
    assert (result.metrics[TEXT_EMPATHY_DIMENSION], rows["en/empathy/d1"]["judged_turn"]) == (4, 2)
    assert [result.metrics[name] for name in LISTENER_DIMENSIONS] == [None, None]
    assert result.not_computed.keys() == set(LISTENER_DIMENSIONS)
    assert "final" not in result.metrics
    # The question is sent only with the last turn of the dialogue.
    assert [bool(turn["text"]) for turn in rows["zh/reasoning/d1"]["turns"]] == [False, False, True]
    sent_text = "".join(message for message in wire_messages if isinstance(message, str))
    assert not re.search(r"opus|\bd1\b|sadness|conflict|consistent|allow cats", sent_text)

    ratings = [
        Rating(
            sample=f"{language}/empathy/d1",
            rater="r",
            marks=dict.fromkeys(LISTENER_DIMENSIONS, grade),
        )
        for language, grade in (("en", 2), ("zh", 5))
    ]
    rated = rescore_run(
        tmp_path / "a", tmp_path / "b", create_judge_scoring(judge), ignore_progress, ratings
    )
    assert [rated.metrics[name] for name in LISTENER_DIMENSIONS] == [3.5, 3.5]
    partly_rated = rescore_run(
        tmp_path / "a", tmp_path / "c", create_judge_scoring(judge), ignore_progress, ratings[:1]
    )
    assert [partly_rated.metrics[name] for name in LISTENER_DIMENSIONS] == [None, None]


def test_languages_have_equal_weight_and_the_gap_is_the_difference_between_conditions(tmp_path):
    replies = {
        ("en", "consistent"): ["C", "cross"],
        ("en", "conflict"): ["C", "B", "C or B", None],
        ("zh", "一致"): ["选C"],
        ("zh", "冲突"): ["A"],
    }
    items = [
        ITEM
        | {
            "id": f"{condition}{index}",
            "language": language,
            "condition": condition,
            "reply": reply,
        }
        for (language, condition), condition_replies in replies.items()
        for index, reply in enumerate(condition_replies)
    ]
    reply_by_id = {f"{item['language']}/conflict/{item['id']}": item["reply"] for item in items}
    result, _ = simulate_dialogue_run(
        write_dataset(tmp_path, items),
        lambda dialogue, *_: reply_by_id[dialogue.id],
        tmp_path / "run",
    )
    assert {name: value for name, value in result.metrics.items() if value is not None} == (
        pytest.approx(
            {
                "conflict_accuracy": (100 * 3 / 6 + 100 * 1 / 2) / 2,
                "agreeing_accuracy": 100,
                "conflicting_accuracy": (100 * 1 / 4 + 0) / 2,
                "conflict_gap": 87.5,
                "unparsed": (100 * 1 / 6 + 0) / 2,
            }
        )
    )
    assert {name for name, value in result.metrics.items() if value is None} == (
        result.not_computed.keys()
    )


def test_the_official_submission_format_is_read_and_every_dialogue_counts(tmp_path, judge):
    # The official scorer would skip a dialogue with one turn, and would trust the team's label.
    turn = {"audio": "cross.opus", "input_emotion": "sad", "input_text": "No cats allowed."}
    dialogues = [{"dialogue_id": name, "turns": [turn]} for name in ("d01", "d02")]
    dataset = load_checked_dataset(write_dataset(tmp_path, dialogues, "en/task3.jsonl"))
    reply = {"input_emotion": "ecstatic", "response_text": "That is a hard trade."}
    (tmp_path / "out.jsonl").write_text(json.dumps({"dialogue_id": "d01", "turns": [reply]}))
    outputs = Dataset(tmp_path / "out.jsonl")
    result = score_outputs(
        dataset, outputs, tmp_path / "run", create_judge_scoring(judge), ignore_progress
    )
    assert result.metrics[TEXT_EMPATHY_DIMENSION] == (4 + 1) / 2
    assert judge.requests[-1].data["judged_turn"]["emotion"] == "sad"


def test_task_and_language_come_from_the_path_and_field_names_from_options(tmp_path):
    item = copy_item_without("task", "language", "answer", "audio") | {
        "gt": "cross",
        "wav": "cross.opus",
    }
    directory = write_dataset(tmp_path, [item, item | {"id": "q02"}], "zh/Task_2/test.json")
    for name in ("zh/state.json", "zh/eval/sample.jsonl"):
        write_dataset(tmp_path, [{}], name)
    with pytest.raises(InputError, match=r"(?s)1 problem.*Its fields are: id, .*gt, wav"):
        load_checked_dataset(directory)
    options = {"fields": {"answer": "gt", "audio": "wav"}}
    first, _ = load_checked_dataset(directory, **options).samples
    assert (first.id, first.gold["answer"]) == ("zh/reasoning/q01", 2)


def test_options_keep_their_order_unless_a_seed_is_set(tmp_path):
    directory = write_dataset(tmp_path, [ITEM | {"id": index} for index in range(8)])
    for options, is_shuffled in (({}, False), ({"seed": 1}, True)):
        golds = [sample.gold for sample in load_checked_dataset(directory, **options).samples]
        assert {gold["options"][gold["answer"]] for gold in golds} == {"cross"}
        assert (len({gold["answer"] for gold in golds}) > 1) is is_shuffled


@pytest.mark.parametrize(
    ("item", "message"),
    [
        (copy_item_without("task"), "its task must be 1 to 4.*Its fields are"),
        (ITEM | {"task": 12}, "its task must be 1 to 4"),
        (ITEM | {"language": "de"}, "its language must be en or zh"),
        (ITEM | {"answer": "E"}, "matches none of the options"),
        (ITEM | {"condition": True}, "neither consistent nor conflict"),
        (ITEM | {"audio": ["gone.wav"]}, "gone.wav: there is no such file"),
        (ITEM | {"audio": []}, "must be a path or a list"),
        (ITEM | {"turns": [{"audio": "cross.opus", "turn_id": 1}] * 2}, "occurs more than once"),
    ],
)
def test_an_invalid_item_is_reported_before_any_session_starts(tmp_path, item, message):
    with pytest.raises(InputError, match=message):
        load_checked_dataset(write_dataset(tmp_path, [item]))
