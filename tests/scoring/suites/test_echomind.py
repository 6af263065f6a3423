import json
import shutil

import pytest
from hypothesis import given
from hypothesis import strategies as st

from orchestrator.runs.offline import rescore_run
from scoring.common.progress import ignore_progress
from scoring.neural import metrics
from scoring.pipeline.comparison import compare_runs
from scoring.results import read_results
from scoring.settings import Scoring
from scoring.suites.echomind import SUITE
from scoring.suites.echomind.figures import compute_rank_correlation
from scoring.suites.echomind.speech_grading import compute_emotion_alignment
from scoring.suites.echomind.text_grading import (
    CONTEXT_FIT,
    CUE_USE,
    JUDGED_DIMENSIONS,
    strip_preamble,
)
from scoring.summary import bootstrap_runs
from scoring.transcription import TranscriberSettings
from tests.support.dialogues import create_judge_handler, simulate_dialogue_run
from tests.support.endpoints import create_transcription_response, serve_fake_endpoint
from tests.support.grading_helpers import (
    compute_suite_totals,
    create_judge_scoring,
    find_figure,
    load_checked_dataset,
    parse_text_messages,
    read_published_table,
)
from tests.support.simulation import create_speech_pcm

SCRIPT_FILE = "data_synthesis/script_info_synthesis.json"
REFERENCE_DIRECTORY = str(SUITE.example / "audio_response")
TRANSCRIPTS = {
    "id_1": 'Sure! Here is the transcription: "i need SOMETHING to wear, to a wedding"',
    "id_2": "The audio text is I am about to walk to the nation.",
    "id_3": "and so on " * 20,
    "id_4": "I have 1 more report to write.",
}
"""The agent's transcripts. They have 0 of 8, 1 of 8, 9 of 9 and 0 of 7 words wrong."""


def reply_to_some_cues(dialogue, turn, turn_index):
    """Reply correctly to rain and alarm cues and to half of the pace cues, but to no others."""
    gold = dialogue.gold
    if gold["task"] == "transcription":
        return TRANSCRIPTS[gold["script"]]
    perceives_cue = gold["script"] in ("id_2", "id_3")
    if gold["task"] == "conversation":
        return gold["reference"] if perceives_cue else "Okay", create_speech_pcm(0.6)
    if gold["script"] == "id_1":
        return "I cannot tell."
    is_correct = perceives_cue or gold["variant"] == "alternative"
    return f"The answer is {'ABCD'[gold['answer']] if is_correct else 'B'}"


def answer_judge_request(request):
    cue_use = 1 if (request.data or {}).get("reply") == "Okay" else 5
    grades = dict(zip(JUDGED_DIMENSIONS, (4, 3, 2, cue_use), strict=True)) | {"ves": 3}
    return create_judge_handler(grades, response_naturalness_resaon="Fine.")(request)


@pytest.fixture(scope="module")
def judge_handler():
    return answer_judge_request


@pytest.fixture(scope="module")
def run_directory(tmp_path_factory, judge, wire_messages):
    run_directory = tmp_path_factory.mktemp("echomind")
    simulate_dialogue_run(
        SUITE.example,
        reply_to_some_cues,
        run_directory,
        create_judge_scoring(judge, audio_judge=True),
        sent_messages=wire_messages,
    )
    return run_directory


def compute_totals_from_rows(rows, **options):
    scoring = Scoring(options=options)
    rows = [{"id": str(index), "language": "en"} | row for index, row in enumerate(rows)]
    totals = SUITE.totals(bootstrap_runs(SUITE, scoring, rows)[0], scoring)
    return {name: total.values[0] for name, total in totals.items()}


def test_leaderboard_averages_match_all_14_published_systems(external_data_directory):
    systems = read_published_table(external_data_directory, "echomind-leaderboard.csv")
    assert len(systems) == 14
    for system in systems:
        scenario_summaries = {
            "synthesis-understanding": (4576, {"success": system["understanding_acc"]}),
            "synthesis-reasoning": (4747, {"success": system["reasoning_acc"]}),
            "synthesis-conversation-no": (3356, {CONTEXT_FIT: system["c1"], CUE_USE: system["c4"]}),
        }
        totals = compute_suite_totals(SUITE, scenario_summaries)
        assert [totals["accuracy"], totals["conversation"]] == pytest.approx(
            [float(system["recomputed_acc_avg"]), float(system["recomputed_c1_c4_avg"])]
        )


def test_an_unparsed_reply_is_wrong_and_counted(result):
    names = ("understanding", "reasoning", "accuracy")
    assert [result.metrics[name] for name in names] == [62.5, 50, 56.25]
    understanding_metrics = result.scenarios["synthesis-understanding"].metrics
    assert understanding_metrics["unparsed"] == 25
    assert understanding_metrics["chance"] == pytest.approx((2 * 50 + 4 * 25 + 2 * 100 / 3) / 8)


def test_pooled_and_averaged_wer_ignore_case_punctuation_and_preambles(result):
    assert result.metrics["wer"] == pytest.approx(100 * (1 + 9) / (8 + 8 + 9 + 7))
    assert result.metrics["utterance_wer"] == pytest.approx((100 / 8 + 100) / 4)


def test_a_preamble_is_kept_if_the_reference_contains_it():
    utterance = "The speaker is broken again."
    assert strip_preamble(utterance, utterance) == utterance
    assert strip_preamble(f"The speaker says: {utterance}", utterance) == utterance


def test_conversation_grading_ignores_misspelled_reason_keys_and_has_no_final_score(result):
    c4 = (6 * 5 + 5 * 1) / 11
    assert [result.metrics[name] for name in (*JUDGED_DIMENSIONS, "ves")] == pytest.approx(
        [4, 3, 2, c4, 3]
    )
    assert result.metrics["conversation"] == pytest.approx((4 + c4) / 2)
    assert result.metrics["bleu"] == result.metrics["rouge_l"] == pytest.approx(600 / 11)
    assert "final" not in result.metrics


def test_the_judge_receives_the_variant_cue_and_audio_requests_omit_the_text(result, judge):
    judge_inputs = [request.data for request in judge.requests if request.data]
    cues = {
        judge_input["cue"]
        for judge_input in judge_inputs
        if "station" in judge_input.get("user_words", "")
    }
    assert cues == {"sound of raining", "sound of alarm clock ringing", "neutral"}
    message_contents = (request.json["messages"][-1]["content"] for request in judge.requests)
    audio_judge_inputs = [
        json.loads(content[0]["text"]) for content in message_contents if isinstance(content, list)
    ]
    assert audio_judge_inputs
    assert all(list(judge_input) == ["cue"] for judge_input in audio_judge_inputs)


def test_each_metric_that_is_null_has_a_reason(result):
    null_metrics = {name for name, value in result.metrics.items() if value is None}
    assert null_metrics == set(result.not_computed)
    assert {"dnsmos", "nisqa", "emoalign", "semsim", "meteor", "bertscore"} <= null_metrics


def test_results_are_grouped_by_the_cue_of_each_clip(result):
    table = find_figure(result, "By vocal cue")
    cues = {row[0]: dict(zip(table.columns, row, strict=True)) for row in table.rows}
    assert [cues[f"{pace} speaking pace"]["Understanding"] for pace in ("slow", "fast")] == [0, 100]
    assert (cues["sound of raining"]["C4"], cues["female"]["C4"]) == (5, 1)
    chart = find_figure(result, "Accuracy by kind")
    assert dict(zip(chart.categories, chart.series[0].values, strict=True)) == {
        "Environment": 100,
        "Neutral": 100,
        "Paralinguistic": 50,
        "Speaker": 0,
    }


def test_reasoning_and_conversation_are_correlated_with_understanding_per_script(result):
    reasoning, conversation = (
        find_figure(result, "Reasoning, by"),
        find_figure(result, "Conversation, by"),
    )
    assert reasoning.categories == ["None correct (1)", "Some correct (1)", "All correct (2)"]
    assert (reasoning.series[0].values, conversation.series[0].values) == ([0, 0, 100], [1, 1, 5])
    rho = {row[0]: row[2] for row in find_figure(result, "How the levels").rows}
    assert rho["Reasoning and C4"] == pytest.approx(1)
    # The ranks are 1, 3.5, 3.5, 2 and 1.5, 3.5, 3.5, 1.5.
    assert rho["Understanding and Reasoning"] == pytest.approx(4 / (4.5 * 4) ** 0.5)
    assert rho["C4 and VES"] is None
    assert compute_rank_correlation([(0, 1), (1, 2)]) is None


def test_no_file_name_cue_topic_or_script_reaches_the_agent(run_directory, wire_messages):
    messages = parse_text_messages(wire_messages)
    sent_text = json.dumps([message | {"session_id": ""} for message in messages])
    for script in json.loads((SUITE.example / SCRIPT_FILE).read_text()):
        private_values = [
            script[name] for name in ("case_id", "topic", "spoken_info", "transcript")
        ]
        assert not [value for value in [*private_values, ".opus", "target"] if value in sent_text]
    speech_requests = [message for message in messages if "audio" in message.get("want", ())]
    assert len(speech_requests) == 11
    assert not any(message.get("text") for message in speech_requests)


def test_primary_metrics_use_the_first_prompt_and_version_not_the_highest_scoring():
    grades = {
        "synthesis-conversation-basic": 2,
        "synthesis-conversation-enhance": 5,
        "human-conversation-basic": 4,
        "human-conversation-enhance": 3,
    }
    rows = [
        {"scenario": name, CONTEXT_FIT: grade, CUE_USE: grade} for name, grade in grades.items()
    ]
    totals = compute_totals_from_rows(rows, prompts="basic,enhance", tasks="conversation")
    prefixes = ("", "enhance.", "human.", "human-enhance.")
    assert [totals[f"{prefix}conversation"] for prefix in prefixes] == [2, 5, 4, 3]
    assert next(iter(totals)) == "conversation"
    assert compute_totals_from_rows(rows[2:], prompts="basic")["conversation"] == 4


def test_metric_names_can_be_derived_from_ungraded_rows(run_directory):
    result, rows = read_results(run_directory)
    assert list(compute_totals_from_rows({"scenario": row["scenario"]} for row in rows)) == list(
        result.metrics
    )


@pytest.fixture
def fake_model_options(monkeypatch):
    """Replace the neural models with fakes, and return the suite options that enable them.

    Each fake returns a distinct high score for a matching reply, and a low score otherwise. The
    real models have their own tests.
    """
    references = {
        sample.gold.get("reference") or sample.turns[0].transcript
        for sample in load_checked_dataset(SUITE.example).samples
    }

    def compute_scores(metric, item):
        if metric == "emotion":
            is_reply = len(item) < 16_000
            return {"happiness": 0.5, "sadness": 0.5} if is_reply else {"happiness": 1.0}
        if metric == "dnsmos":
            return {"overall": 4.0}
        reference, reply = item
        assert reference in references
        if reply == reference or reply.startswith("I am about to"):
            return {"cosine": 0.8, "f1": 0.99, "rescaled": 0.88, "meteor": 0.77}
        return {"cosine": -0.5, "f1": 0.22, "rescaled": -0.2, "meteor": 0.0}

    def load_model(metric, settings):
        return lambda batch: [compute_scores(metric, item) for item in batch]

    monkeypatch.setattr(metrics, "_load_model", load_model)
    return {"neural": {"metrics": "all"}, "reference_speech": REFERENCE_DIRECTORY}


@pytest.mark.usefixtures("no_report")
def test_neural_scores_are_never_negative_and_emotion_is_compared_with_the_reference(
    run_directory, fake_model_options, tmp_path
):
    result = rescore_run(
        run_directory, tmp_path, Scoring(options=fake_model_options), ignore_progress
    )
    # One of the 4 transcripts is similar to its reference, and 6 of the 11 replies equal theirs.
    names = ("semsim", "bertscore", "bertscore_rescaled", "meteor", "dnsmos", "emoalign")
    assert [result.metrics[name] for name in names] == pytest.approx(
        [80 / 4, (6 * 99 + 5 * 22) / 11, 6 * 88 / 11, 6 * 77 / 11, 4, 50 * 2**0.5], abs=1e-3
    )


def test_silence_and_faults_get_the_worst_scores_without_judge_requests(
    run_directory, fake_model_options, tmp_path
):
    def reply_silently_or_fail(dialogue, turn, turn_index):
        return None if dialogue.gold["script"] == "id_2" else ("", bytes(6400))

    with serve_fake_endpoint(answer_judge_request) as server:
        scoring = create_judge_scoring(server, audio_judge=True, **fake_model_options)
        result, _ = simulate_dialogue_run(SUITE.example, reply_silently_or_fail, tmp_path, scoring)
    assert not server.requests
    worst_values = dict.fromkeys(["conversation", *JUDGED_DIMENSIONS, "ves", "dnsmos"], 1)
    worst_values |= {"wer": 100, "utterance_wer": 100, "nisqa": None}
    assert result.metrics == dict.fromkeys(result.metrics, 0) | worst_values
    assert {result.coverage[name] for name in (CUE_USE, "ves", "dnsmos", "emoalign", "bleu")} == {
        11
    }
    differences = {
        difference.metric: difference.difference
        for difference in compare_runs(run_directory, tmp_path).differences
    }
    assert differences["accuracy"] == -56.25


@pytest.mark.usefixtures("no_report")
def test_conversation_is_graded_on_the_transcript_if_there_is_a_transcriber(
    run_directory, tmp_path
):
    utterance = "Fair enough. Have a good rest."
    with serve_fake_endpoint(
        lambda _: create_transcription_response([(utterance, 0.1, 0.5)])
    ) as server:
        scoring = Scoring(transcriber=TranscriberSettings(url=server.url, model="ears"))
        result = rescore_run(run_directory, tmp_path, scoring, ignore_progress)
    rows = {row["id"]: row for row in read_results(tmp_path)[1]}
    target, neutral = (
        rows[f"synthesis-conversation-no/id_3/{variant}"] for variant in ("target", "neutral")
    )
    assert (neutral["bleu"], target["speech_transcript"]) == (100, utterance)
    assert target["bleu"] < 10
    assert result.metrics["accuracy"] == 56.25


DISTRIBUTIONS = st.dictionaries(st.sampled_from("abc"), st.floats(0.01, 1), min_size=1)


@given(DISTRIBUTIONS, DISTRIBUTIONS)
def test_alignment_is_a_cosine(first, second):
    assert (
        compute_emotion_alignment(first, {}) == 0 <= compute_emotion_alignment(first, second) <= 100
    )
    assert compute_emotion_alignment(
        first, {name: 3 * probability for name, probability in first.items()}
    ) == pytest.approx(100)


@pytest.mark.usefixtures("no_report")
def test_an_unlabelled_alternative_clip_is_not_graded_with_the_target_cue(judge, tmp_path):
    dataset_directory = shutil.copytree(SUITE.example, tmp_path / "data")
    scripts = dataset_directory / SCRIPT_FILE
    scripts.write_text(scripts.read_text().replace("alternative_spoken_info", "other"))
    scoring = create_judge_scoring(judge, tasks="conversation", audio_judge=True)
    result, _ = simulate_dialogue_run(
        dataset_directory, reply_to_some_cues, tmp_path / "run", scoring
    )
    assert [result.coverage[name] for name in (CONTEXT_FIT, CUE_USE, "ves")] == [11, 7, 7]
    assert "fields.alternative_cue" in result.dataset_notes[0]
    scoring = create_judge_scoring(
        judge, tasks="conversation", variants="alternative", audio_judge=True
    )
    result, _ = simulate_dialogue_run(
        dataset_directory, reply_to_some_cues, tmp_path / "alone", scoring
    )
    assert all(
        "cue is known" in result.not_computed[name] for name in ("conversation", CUE_USE, "ves")
    )
    relabelled_samples = load_checked_dataset(
        dataset_directory, fields={"alternative_cue": "other"}
    ).samples
    assert all(sample.turns[0].label for sample in relabelled_samples)
