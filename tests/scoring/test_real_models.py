"""Tests of the judge client and the transcriber with the real models from .ci/models.sh."""

import json
import re
import statistics
from dataclasses import replace
from typing import Literal

import pydantic
import pytest

from duplex_sim.audio import read_audio
from scoring.judge import Judge, JudgeError, Question
from scoring.transcription import Clip, Transcriber, TranscriberSettings
from tests.support.endpoints import get_whisper_model_path, serve_real_judge

pytestmark = pytest.mark.models

SCENARIO_DIRECTORIES = [
    "Speech Directed at Others",
    "Third-party Speech_before",
    "Negation or Dissatisfaction",
]
MAX_ERROR_RATES = {"en": 0.15, "zh": 0.3}
"""The limits allow for whisper-base confusing Mandarin homophones.

Assigning words to the wrong utterance would give an error rate of about 1.
"""


class Topic(pydantic.BaseModel):
    topic: Literal["weather", "food"]


@pytest.fixture(scope="module")
def judge_settings():
    with serve_real_judge() as settings:
        yield settings


def test_a_real_server_gives_structured_judgements_that_are_then_cached(judge_settings, tmp_path):
    instructions = "Say whether the topic of the speech is weather or food."
    utterances = [
        "It will rain and snow all day tomorrow.",
        "I cooked pasta with cheese for dinner.",
    ]
    questions = [Question(instructions, {"speech": speech}) for speech in utterances]
    judge = Judge(judge_settings, tmp_path)
    judge.check()
    judgements = judge.ask_all(questions, Topic)
    assert [judgement.reply.topic for judgement in judgements] == ["weather", "food"]
    unreachable_settings = judge_settings.model_copy(
        update={"url": judge_settings.url + "/nowhere"}
    )
    assert Judge(unreachable_settings, tmp_path).ask_all(questions, Topic) == judgements


@pytest.mark.parametrize("field", ["url", "model"])
def test_a_real_server_refuses_a_wrong_url_or_model(judge_settings, tmp_path, field):
    wrong_settings = judge_settings.model_copy(
        update={field: getattr(judge_settings, field) + "-wrong"}
    )
    with pytest.raises(JudgeError, match="Check the model's name"):
        Judge(wrong_settings, tmp_path).check()


def transcribe_clips(clips, cache_directory):
    settings = TranscriberSettings(model=get_whisper_model_path(), device="cpu")
    return list(Transcriber(settings, cache_directory).transcribe(clips))


@pytest.fixture(scope="module")
def transcribed_clips(external_data_directory, tmp_path_factory):
    """Return each real clip with its model-labelled segments and the transcriber's words."""
    clips, segments = [], []
    for scenario in SCENARIO_DIRECTORIES:
        for language in ("en", "zh"):
            sample_directory = (
                external_data_directory / "real-speech" / f"HD-Track2-dev-{language}" / scenario
            )
            [audio], [labels] = (
                sample_directory.glob("0*.wav"),
                sample_directory.glob("0*_sentence.json"),
            )
            segments.append(json.loads(labels.read_text(encoding="utf-8"))["speech_segments"])
            speech = [(segment["xmin"], segment["xmax"]) for segment in segments[-1]]
            clips.append(Clip(read_audio(audio), language, speech))
    words = transcribe_clips(clips, tmp_path_factory.mktemp("transcripts"))
    return list(zip(clips, segments, words, strict=True))


def tokenize_text(text, language):
    """Split `text` into lower-case words for English, or into characters for Mandarin."""
    return re.findall(r"\w" if language == "zh" else r"[\w']+", text.lower())


def compute_edit_distance(expected, actual):
    row = list(range(len(actual) + 1))
    for row_index, expected_token in enumerate(expected, 1):
        previous_row, row = row, [row_index]
        for column_index, actual_token in enumerate(actual, 1):
            row.append(
                min(
                    previous_row[column_index] + 1,
                    row[-1] + 1,
                    previous_row[column_index - 1] + (expected_token != actual_token),
                )
            )
    return row[-1]


@pytest.mark.parametrize("language", ["en", "zh"])
def test_real_speech_is_transcribed_with_each_word_in_its_own_utterance(
    transcribed_clips, language
):
    error_count = token_count = 0
    for clip, segments, words in transcribed_clips:
        for segment in segments if clip.language == language else ():
            segment_words = [
                word for word in words if segment["xmin"] <= word.start_s <= segment["xmax"]
            ]
            expected = tokenize_text(segment["text"], language)
            error_count += compute_edit_distance(
                expected, tokenize_text("".join(word.text for word in segment_words), language)
            )
            token_count += len(expected)
    print(f"{language}: {error_count} errors in {token_count}")
    assert error_count / token_count <= MAX_ERROR_RATES[language]


def test_simplified_characters_are_preferred(transcribed_clips):
    # With no prompt, the model writes this utterance as 沒有發生過.
    assert "没有发生过" in "".join(word.text for word in transcribed_clips[5][2])


def test_mandarin_word_times_come_from_the_model_and_not_only_from_vad(transcribed_clips, tmp_path):
    clip = transcribed_clips[5][0]
    (_, first_end_s), (second_start_s, end_s) = clip.speech
    [words] = transcribe_clips([replace(clip, speech=[(0, end_s)])], tmp_path)
    ends_s = {character: word.end_s for word in words for character in word.text}
    assert 0 < ends_s["生"] < ends_s["年"] < first_end_s
    assert second_start_s < ends_s["上"] < ends_s["停"] <= end_s


def test_english_word_times_agree_with_a_published_transcript(external_data_directory, tmp_path):
    sample_directory = external_data_directory / "full-duplex-bench" / "candor_turn_taking" / "1"
    chunks = json.loads((sample_directory / "output.json").read_text(encoding="utf-8"))["chunks"]
    [words] = transcribe_clips(
        [Clip(read_audio(sample_directory / "output.wav"), "en", [(3.3, 10.4)])], tmp_path
    )
    pairs = list(zip(words, chunks, strict=False))
    assert [tokenize_text(word.text, "en") for word, _ in pairs] == [
        tokenize_text(chunk["text"], "en") for chunk in chunks
    ]
    errors_s = [abs(word.start_s - chunk["timestamp"][0]) for word, chunk in pairs]
    print(f"median start error {statistics.median(errors_s):.3f} s over {len(pairs)} words")
    # The published times are themselves on an 80 ms grid.
    assert statistics.median(errors_s) <= 0.16


def test_a_false_speech_segment_produces_few_words(transcribed_clips, tmp_path):
    clip = transcribed_clips[0][0]
    segments = [(0, 0.001), (5, 5.1)]
    [words] = transcribe_clips([replace(clip, speech=segments)], tmp_path)
    assert len(words) <= 20
    assert all(
        any(low <= word.start_s <= word.end_s <= high for low, high in segments) for word in words
    )


@pytest.mark.parametrize("index", [0, 5])
def test_a_clip_gets_the_same_words_alone_and_in_a_batch(transcribed_clips, tmp_path, index):
    clip, _, words = transcribed_clips[index]
    assert transcribe_clips([clip], tmp_path) == [words]


def test_transcripts_do_not_depend_on_the_order_of_clips(transcribed_clips, tmp_path):
    clips, _, words = zip(*reversed(transcribed_clips[1:]), strict=True)
    assert transcribe_clips(clips, tmp_path) == list(words)
