import csv
import json
import re

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest

from duplex_sim.audio import read_audio, to_pcm
from duplex_sim.errors import InputError
from scoring.settings import Scoring
from scoring.statistics import RESAMPLE_COUNT, Stratum, Tally, get_point_estimate
from scoring.suites.listen import SUITE
from scoring.suites.listen.experiments import EXPERIMENTS
from scoring.text.choices import LETTERS
from tests.support.datasets import load_validated_dataset, run_arena
from tests.support.dialogues import simulate_dialogue_run

CLIP = (SUITE.example / "audio/hum.opus").read_bytes()
CHOICES = ["anger", "happiness", "neutral", "sadness"]
EMODB_LABELS = {"W": "anger", "L": "boredom", "E": "disgust", "A": "fear"}
EMODB_LABELS |= {"F": "happiness", "T": "sadness", "N": "neutral"}


def build_row(name, experiment_type, answer, **overrides):
    return {
        "id": name,
        "experiment_type": experiment_type,
        "question": "How does the voice sound?",
        "choices": CHOICES,
        "answer": answer,
        "explicit_emotion": "happiness",
        "transcription": "Lovely, more rain.",
        "audio": {"bytes": CLIP, "path": f"{name}.wav"},
    } | overrides


def write_dataset(directory, rows, name="train-00000-of-00001.parquet"):
    (directory / "set/data").mkdir(parents=True, exist_ok=True)
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), directory / "set/data" / name)
    return directory / "set"


def find_option_letter(turn, label):
    """Return the letter of the option `label`, using only the prompt that an agent receives."""
    return re.search(rf"^(\w)\. {label}$", turn.text, re.MULTILINE)[1]


def run_dataset(directory, rows, reply, **options):
    return simulate_dialogue_run(
        write_dataset(directory, rows), reply, directory / "run", Scoring(options=options)
    )


def test_each_experiment_has_its_own_input_and_correct_answer(tmp_path):
    rows = [
        build_row("x", experiment_type, "anger")
        for experiment_type in ("1", "2A", "2B", "3A", "3B", "4")
    ]
    inputs_by_experiment = {
        sample.scenario: (
            turn.track is not None,
            "Lovely, more rain." in turn.text,
            sample.gold["options"][sample.gold["answer"]],
        )
        for sample in load_validated_dataset(write_dataset(tmp_path, rows)).samples
        for turn in sample.turns
    }
    assert inputs_by_experiment == {
        "1_text": (False, True, "neutral"),
        "1_audio": (True, False, "anger"),
        "1_audio_and_text": (True, True, "anger"),
        "2A": (False, True, "anger"),
        "2B": (True, False, "anger"),
        "2C": (True, True, "anger"),
        "3A": (False, True, "happiness"),
        "3B": (True, False, "anger"),
        "3C": (True, True, "anger"),
        "4": (True, False, "anger"),
    }


def test_mismatched_experiments_have_ten_options_whose_order_depends_only_on_the_seed(tmp_path):
    def get_option_prompts(directory, choices, **options):
        _, rows = run_dataset(
            directory, [build_row("x", "3B", "ridicule", choices=choices)], reply_with_j, **options
        )
        assert rows["3B/x"]["chosen"] is not None
        return [rows[name]["turns"][0]["text"].split("?")[1] for name in ("3B/x", "3C/x")]

    def reply_with_j(*_):
        return "The answer is J"

    audio_prompt, audio_and_text_prompt = get_option_prompts(
        tmp_path / "1", ["angry", "disgust", "ridicule"]
    )
    assert audio_prompt == audio_and_text_prompt
    assert re.findall(r"^(\w)\. ", audio_prompt, re.MULTILINE) == list(LETTERS[:10])
    assert "from A to J" in audio_prompt
    assert get_option_prompts(tmp_path / "2", ["ridicule", "disgust", "angry"])[0] == audio_prompt
    assert (
        get_option_prompts(tmp_path / "3", ["angry", "disgust", "ridicule"], seed=1)[0]
        != audio_prompt
    )


def test_unparsed_and_failed_replies_are_wrong_in_every_metric(tmp_path):
    golds = ["angry", "angry", "angry", "sad", "sad", "neutral"]
    choices = ["angry", "happy", "neutral", "sad"]

    def choose_option(dialogue, turn, _):
        return [
            f"The answer is {find_option_letter(turn, 'angry')}",
            "Anger",
            "A or B",
            find_option_letter(turn, "sad"),
            find_option_letter(turn, "happy"),
            None,
        ][int(dialogue.id[-1])]

    rows = [build_row(str(index), "4", gold, choices=choices) for index, gold in enumerate(golds)]
    result, _ = run_dataset(tmp_path, rows, choose_option)
    scores = result.scenarios["4"]
    # Answers: 3 anger, 2 sadness, 1 neutral. Choices: 2 anger, 1 sadness, 1 happiness, 2 none.
    assert scores.metrics == pytest.approx(
        {
            "success": 100 * 3 / 6,
            "unparsed": 100 * 1 / 6,
            "parsed_accuracy": 100 * 3 / 4,
            "uar": 100 * (2 / 3 + 1 / 2 + 0) / 3,
            "macro_f1": 100 * (4 / 5 + 2 / 3 + 0 + 0) / 4,
            "uniform_baseline": 100 / 4,
            "majority_baseline": 100 * 3 / 6,
            "marginal_baseline": 100 * (3 * 2 + 2 * 1) / 36,
            "marginal_macro_f1": 100 * (2 * 3 * 2 / 5 + 2 * 2 * 1 / 3) / 6 / 4,
        }
    )
    assert scores.intervals["uar"][0] < scores.metrics["uar"] < scores.intervals["uar"][1]
    [matrix] = result.figures
    assert matrix.columns == ["Answer", "anger", "happiness", "neutral", "sadness", "(none)"]
    assert matrix.rows == [
        ["anger", 2, 0, 0, 0, 1],
        ["neutral", 0, 0, 0, 0, 1],
        ["sadness", 0, 1, 0, 1, 0],
    ]
    assert result.metrics["final"] is None
    assert "lacks 1_audio, 1_audio_and_text, 2B" in result.not_computed["final"]


def test_the_conflict_chart_shows_an_agent_that_follows_the_transcript_when_present(tmp_path):
    def choose_option(dialogue, turn, _):
        text_emotion = "neutral" if dialogue.scenario[0] == "1" else "happiness"
        return find_option_letter(turn, text_emotion if "Transcript" in turn.text else "anger")

    rows = [
        build_row("x", "1", "anger"),
        build_row("x", "3B", "anger"),
        build_row("agrees", "3B", "happiness"),
    ]
    result, _ = run_dataset(tmp_path, rows, choose_option)
    voice, words = result.figures[0].series
    assert (voice.values, words.values) == ([100, 0, 100, 0], [0, 100, 0, 100])
    assert result.metrics["follows_voice"] == result.metrics["follows_words"] == 50


def test_overall_averages_match_the_published_values(external_data_directory):
    with (external_data_directory / "published/listen-leaderboard.csv").open() as file:
        systems = list(csv.DictReader(file))
    columns = [name for name in systems[0] if re.fullmatch(r"exp\d_[a-z]+", name)]
    published = {system["model"]: system["published_overall"] for system in systems}
    published |= {"Majority Guess": "28.2", "Uniform Guess": "10.1"}
    for system in systems:
        accuracies = {
            Stratum("en", experiment): np.full((1 + RESAMPLE_COUNT, 1), float(system[column]))
            for experiment, column in zip(EXPERIMENTS, columns, strict=True)
            if system[column]
        }
        measures = SUITE.measures([], SUITE.options({}))
        sums = {
            experiment: values.repeat(len(measures), 1) for experiment, values in accuracies.items()
        }
        counts = {experiment: np.ones_like(values) for experiment, values in sums.items()}
        tally = Tally(measures, dict.fromkeys(sums, 1), sums, counts)
        final = get_point_estimate(SUITE.totals(tally, Scoring())["final"].values)
        assert ("" if final is None else f"{final:.1f}") == published[system["model"]]


def test_real_audio_reaches_the_agent_unmodified_and_without_identifiers(
    external_data_directory, tmp_path
):
    files = sorted((external_data_directory / "emodb").glob("*.wav"))
    emotion_by_pcm = {
        to_pcm(read_audio(file)).tobytes(): EMODB_LABELS[file.stem[5]] for file in files
    }
    rows = [
        build_row(
            f"{file.stem}_{EMODB_LABELS[file.stem[5]]}", experiment_type, EMODB_LABELS[file.stem[5]]
        )
        | {
            "choices": list(EMODB_LABELS.values()),
            "audio": {"bytes": file.read_bytes(), "path": file.name},
        }
        for file in files
        for experiment_type in ("1", "2B", "3B", "4")
    ]

    def choose_option(dialogue, turn, _):
        return find_option_letter(turn, emotion_by_pcm.get(turn.pcm.tobytes(), "neutral"))

    wire_messages = []
    result, _ = simulate_dialogue_run(
        write_dataset(tmp_path, rows), choose_option, tmp_path / "run", sent_messages=wire_messages
    )
    assert (result.samples, result.metrics["final"], result.metrics["follows_words"]) == (
        56,
        100,
        0,
    )
    assert result.scenarios["1_text"].metrics["majority_baseline"] == 100
    text_messages = [message for message in wire_messages if isinstance(message, str)]
    assert not re.search(r"03[ab]\d\d[A-Z]|\.wav|parquet|1_audio", "".join(text_messages))
    sent_prompts = [
        json.loads(message)["text"] for message in text_messages if "turn.start" in message
    ]
    # Apart from the option order, all items of an experiment have the same prompt.
    assert (
        len(
            {tuple(sorted(re.sub(r"\n\w\. ", "\n", prompt).split("\n"))) for prompt in sent_prompts}
        )
        == 5
    )


def test_unusable_rows_and_other_splits_are_skipped_with_a_note(tmp_path):
    rows = [build_row("x", "4", "anger"), build_row("y", "4", "boredom"), build_row("z", "4", None)]
    write_dataset(tmp_path, rows, "test-00000-of-00001.parquet")
    dataset = load_validated_dataset(
        write_dataset(tmp_path, [*rows, build_row("x", "2B", "anger", transcription=None)])
    )
    assert [sample.id for sample in dataset.samples] == ["2B/x", "4/x"]
    assert [note.partition("because ")[2] for note in dataset.notes] == [
        "LISTEN is scored on the train split",
        "its answer, 'boredom', is not one of its options",
        "its answer, '', is not one of its options",
        "it has no transcription",
    ]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"experiment_type": "5"}, "row 1: its experiment_type, '5', is not one of 1, 2A"),
        ({"audio": None}, "row 1: its audio is empty"),
        (
            {"audio": {"bytes": b"RIFF", "path": ""}},
            r"parquet#audio\.0: it cannot be read as audio",
        ),
        ({"choices": ["anger"]}, "the question needs 2 to 26 options"),
    ],
)
def test_an_invalid_row_is_reported_with_its_location(tmp_path, overrides, message):
    with pytest.raises(InputError, match=message):
        load_validated_dataset(write_dataset(tmp_path, [build_row("x", "4", "anger") | overrides]))


def test_a_field_name_can_be_set_with_an_option(tmp_path):
    rows = [build_row(name, "4", "anger") for name in "xy"]
    for record in rows:
        record["label"] = record.pop("answer")
    outputs = tmp_path / "replies.jsonl"
    outputs.write_text('{"id": "4/x", "text": "anger"}')
    command = [
        "score",
        write_dataset(tmp_path, rows),
        "--outputs",
        outputs,
        "--out",
        tmp_path / "run",
    ]
    with pytest.raises(InputError, match=r"(?s)1 problem.*Its fields are: .*label"):
        load_validated_dataset(tmp_path / "set")
    run_arena(*command, "--set", "fields.answer=label", "--set", "runs=4")
    result = json.loads((tmp_path / "run/result.json").read_text())
    assert result["statuses"] == {"ok": 1, "missing_output": 1}
    assert result["scenarios"]["4"]["metrics"]["success"] == 50
