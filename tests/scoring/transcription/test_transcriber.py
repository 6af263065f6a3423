"""Tests of the transcriber's windowing, batching, caching and endpoint handling."""

import itertools
import re
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from duplex_sim.audio import SAMPLE_RATE_HZ
from duplex_sim.errors import InputError
from scoring.transcription import Clip, Transcriber, TranscriberSettings, TranscriptionError, Word
from scoring.transcription.remote import _convert_words, _TimedWord
from scoring.transcription.windows import split_into_windows
from tests.support.endpoints import (
    FakeClock,
    FakeResponse,
    create_json_response,
    create_sequence_handler,
    create_transcription_response,
    serve_fake_endpoint,
)


def create_level_track(level, length_s=10):
    """Return a track with the constant amplitude `level` / 128."""
    return np.full(length_s * SAMPLE_RATE_HZ, level / 128, np.float32)


def transcribe_level(request):
    """Transcribe the uploaded audio as one word, its level, from 0.3 s to 0.5 s."""
    return create_transcription_response([(str(round(request.audio.max() * 128)), 0.3, 0.5)])


def join_text(words):
    return "".join(word.text for word in words)


@pytest.fixture
def transcriber_factory(tmp_path):
    def create_transcriber(url, model="whisper-1"):
        settings = TranscriberSettings(url=url, model=model)
        return Transcriber(settings, tmp_path, FakeClock().create_retry_policy())

    return create_transcriber


def test_only_padded_speech_is_sent_and_words_return_on_the_tracks_timeline(transcriber_factory):
    with serve_fake_endpoint(transcribe_level) as server:
        [words] = transcriber_factory(server.url).transcribe(
            [Clip(create_level_track(5), "en", [(1, 2), (6, 8)])]
        )
    assert sorted(len(request.audio) / SAMPLE_RATE_HZ for request in server.requests) == [1.4, 2.4]
    assert words == [Word("5", 1.1, 1.3), Word(" 5", 6.1, 6.3)]


def test_nearby_segments_share_a_window_and_the_gap_is_silenced():
    [(pcm, placement)] = split_into_windows(Clip(create_level_track(5), "en", [(1, 2), (2.7, 3)]))
    assert np.count_nonzero(pcm == 0) == round((0.7 - 2 * 0.2) * SAMPLE_RATE_HZ)
    word_spanning_pause = Word(" late", 1.15, 2.1)
    assert list(placement.map_to_track([word_spanning_pause])) == [Word(" late", 2.7, 2.9)]


def test_long_speech_is_cut_in_a_pause_and_none_of_it_is_lost():
    audio = create_level_track(5, 70)
    audio[17 * SAMPLE_RATE_HZ : round(17.3 * SAMPLE_RATE_HZ)] = 0
    asr_windows = list(split_into_windows(Clip(audio, "zh", [(0, 70)])))
    assert 17 < asr_windows[1][1].offset_s < 17.3
    assert max(len(pcm) for pcm, _ in asr_windows) <= 30 * SAMPLE_RATE_HZ
    assert np.array_equal(np.concatenate([pcm for pcm, _ in asr_windows]), audio * 32768)


SPANS = st.tuples(st.floats(-2, 50), st.floats(-2, 50))


@given(st.lists(SPANS, max_size=6), st.lists(SPANS, min_size=1, max_size=6))
def test_words_stay_ordered_and_inside_speech_for_any_timestamps(speech, times):
    aligned_words = []
    for _, placement in split_into_windows(Clip(create_level_track(5, 45), "en", speech)):
        words = list(placement.map_to_track([Word("x", *span) for span in times]))
        assert len(words) == len(times)
        aligned_words += words
    edges_s = [edge for word in aligned_words for edge in (word.start_s, word.end_s)]
    assert edges_s == sorted(edges_s)
    for edge_s in edges_s:
        assert any(max(start_s, 0) <= edge_s <= min(end_s, 45) for start_s, end_s in speech)


def test_clips_in_both_languages_are_returned_in_order(transcriber_factory):
    clips = [
        Clip(create_level_track(level, 2), ["en", "zh"][level % 2], [(0, 2 - level / 50)])
        for level in range(1, 41)
    ]
    with serve_fake_endpoint(transcribe_level) as server:
        texts = [join_text(words) for words in transcriber_factory(server.url).transcribe(clips)]
    assert texts == [str(level) for level in range(1, 41)]
    assert sum(request.form["language"] == b"zh" for request in server.requests) == 20


@pytest.mark.parametrize("speech", [[], [(0, 1)]])
def test_results_are_yielded_before_the_clip_stream_is_exhausted(transcriber_factory, speech):
    clips = itertools.repeat(Clip(create_level_track(5, 1), "en", speech), 1000)
    with serve_fake_endpoint(transcribe_level) as server:
        next(transcriber_factory(server.url).transcribe(clips))
    assert len(list(clips)) > 700


def test_identical_speech_is_transcribed_once_at_any_offset(transcriber_factory):
    early, late = (Clip(create_level_track(5), "en", [span]) for span in [(1, 2), (4, 5)])
    with (
        serve_fake_endpoint(transcribe_level) as server,
        serve_fake_endpoint(transcribe_level) as other_server,
    ):
        list(transcriber_factory(server.url).transcribe([early, early]))
        assert list(transcriber_factory(other_server.url).transcribe([late])) == [
            [Word("5", 4.1, 4.3)]
        ]
        assert (len(server.requests), other_server.connections) == (1, 0)
        list(transcriber_factory(server.url, "another-model").transcribe([early]))
        list(transcriber_factory(server.url).transcribe([Clip(early.audio, "zh", early.speech)]))
    assert len(server.requests) == 3


def test_when_two_transcribers_race_both_use_the_stored_result(transcriber_factory):
    clip = Clip(create_level_track(5), "en", [(1, 2)])

    def respond_after_competitor(request):
        list(transcriber_factory(fast.url).transcribe([clip]))
        return create_transcription_response([("second", 0.3, 0.5)])

    with (
        serve_fake_endpoint(transcribe_level) as fast,
        serve_fake_endpoint(respond_after_competitor) as slow,
    ):
        [words] = transcriber_factory(slow.url).transcribe([clip])
    assert join_text(words) == "5"


@pytest.mark.parametrize(
    ("language", "word_texts", "expected"),
    [
        ("en", ["Hello", " there,", "you"], "Hello there, you"),
        ("zh", ["打开", "Apple", "Music", " 吧"], "打开Apple Music吧"),
        ("en", ["Sorry", "was", "it", "3", "5"], 'Sorry, was it "3.5"?'),
        ("en", [" Un", "believ", "able", "!"], "Unbelievable!"),
        ("zh", ["好", "什么"], "好，什么？"),
    ],
)
@pytest.mark.parametrize("in_segments", [False, True])
def test_words_join_into_readable_text(
    transcriber_factory, language, word_texts, expected, in_segments
):
    timed_words = {"words": [{"word": word, "start": 0.3, "end": 0.4} for word in word_texts]}
    response = create_json_response(
        {"text": expected} | ({"segments": [timed_words]} if in_segments else timed_words)
    )
    with serve_fake_endpoint(create_sequence_handler(response)) as server:
        [words] = transcriber_factory(server.url).transcribe(
            [Clip(create_level_track(5), language, [(1, 2)])]
        )
    assert join_text(words) == expected


WORDS = st.fixed_dictionaries(
    {"word": st.text("a好, ", max_size=3)},
    optional=dict.fromkeys(("start", "end"), st.floats(allow_nan=False, allow_infinity=False)),
)


@given(st.lists(WORDS, max_size=4), st.text("a好, ", max_size=8), st.sampled_from(["en", "zh"]))
def test_no_word_is_lost_whether_or_not_it_has_times_or_is_in_the_text(timed_words, text, language):
    words = _convert_words([_TimedWord(**word) for word in timed_words], text, language)
    [(_, placement)] = split_into_windows(Clip(create_level_track(5, 3), language, [(1, 2)]))
    assert all(1 <= word.start_s <= word.end_s <= 2 for word in placement.map_to_track(words))
    original_text = "".join(word["word"] for word in timed_words)
    assert re.findall(r"\w", join_text(words)) == re.findall(r"\w", original_text)


def test_the_request_asks_for_word_times_with_its_own_key_and_is_retried(
    transcriber_factory, monkeypatch
):
    monkeypatch.setenv("ARENA_ASR_API_KEY", "asr-key")
    monkeypatch.setenv("ARENA_JUDGE_API_KEY", "judge-key")
    with serve_fake_endpoint(
        create_sequence_handler(FakeResponse(500), create_transcription_response([]))
    ) as server:
        transcriber_factory(server.url).check()
    request = server.requests[1]
    assert request.path == "/v1/audio/transcriptions"
    assert request.headers["Authorization"] == "Bearer asr-key"
    assert request.form["response_format"] == b"verbose_json"
    assert request.form["timestamp_granularities[]"] == b"word"
    assert len(request.audio) == SAMPLE_RATE_HZ
    assert request.audio.max() > 0.1


@pytest.mark.parametrize(
    ("response", "expected_message"),
    [
        (
            create_json_response({"text": "Hello.", "words": None, "segments": [{}]}),
            "no word timestamps",
        ),
        (FakeResponse(401), "ARENA_ASR_API_KEY"),
        (FakeResponse(body=b"Hello."), "not in OpenAI's format"),
    ],
)
def test_a_failure_is_an_error_and_is_not_cached(
    transcriber_factory, tmp_path, response, expected_message
):
    with (
        serve_fake_endpoint(create_sequence_handler(response)) as server,
        pytest.raises(TranscriptionError, match=expected_message),
    ):
        list(
            transcriber_factory(server.url).transcribe(
                [Clip(create_level_track(5), "en", [(1, 2)])]
            )
        )
    assert not list(tmp_path.glob("*.json"))


def test_a_model_that_cannot_be_loaded_is_an_error_but_silence_needs_none(tmp_path):
    transcriber = Transcriber(TranscriberSettings(model=str(tmp_path), device="cpu"), tmp_path)
    assert list(transcriber.transcribe([Clip(create_level_track(0), "en", [])])) == [[]]
    with pytest.raises(TranscriptionError, match=r"it has no tokenizer\.json"):
        transcriber.check()
    (tmp_path / "tokenizer.json").touch()
    with pytest.raises(TranscriptionError, match=r"(?s)cannot be loaded on cpu.*--asr-model"):
        transcriber.check()


def test_an_unsupported_language_is_rejected(tmp_path):
    with pytest.raises(InputError, match="'de'"):
        list(Transcriber(TranscriberSettings(), tmp_path).transcribe([Clip(None, "de", [])]))


@pytest.mark.parametrize(
    ("url", "device", "expected"),
    [(None, "cuda", True), (None, "cpu", False), ("http://localhost/v1", "cuda", False)],
)
def test_only_a_local_model_uses_the_local_gpu(tmp_path, url, device, expected):
    settings = TranscriberSettings(url=url, device=device)
    assert Transcriber(settings, tmp_path).uses_local_gpu is expected


def test_importing_loads_no_model_library():
    code = "import sys, scoring.judge, scoring.transcription; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"faster_whisper", "ctranslate2"} & set(loaded)
