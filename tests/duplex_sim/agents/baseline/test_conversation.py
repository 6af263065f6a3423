"""Tests of whole sessions without a real clock, using fake models. test_image.py runs real
models."""

import asyncio
import json
from types import SimpleNamespace

import httpx
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from duplex_sim.agents.baseline.asr import StreamingVad
from duplex_sim.agents.baseline.conversation import Conversation, iter_phrases
from duplex_sim.agents.baseline.llm import RemoteLanguageModel
from duplex_sim.agents.baseline.models import TTS_SAMPLE_RATE_HZ, CascadeModels
from duplex_sim.agents.baseline.tts import PiperTts
from duplex_sim.audio import SAMPLE_RATE_HZ
from duplex_sim.sdk import UserTurn
from tests.support.datasets import build_track, load_utterance
from tests.support.endpoints import FakeResponse, serve_fake_endpoint

FRAME_SAMPLES = 320
WORDS_BY_LEVEL = {1: "Question", 2: "Mm-hmm", 3: "Stop", 4: "More"}
"""The fake ASR transcribes audio with each constant sample value as the corresponding word."""


class ConversationHarness:
    """A fake `Call` and fake models around a real `Conversation`.

    Each of `sounds` is a start time, an end time and a key of `WORDS_BY_LEVEL`. Each reply has ten
    sentences of 2 s.
    """

    session_id = "test"

    def __init__(self, *sounds, length_s=12, turns=()):
        clips = (
            (start_s, np.full(round((end_s - start_s) * SAMPLE_RATE_HZ), level))
            for start_s, end_s, level in sounds
        )
        self.audio, self.user_turns = build_track(length_s, *clips), turns
        self.now_s, self.open_reply_count = 0, 0
        self.send_times_s, self.clear_times_s, self.text, self.prompts = [], [], "", []
        models = CascadeModels(lambda: np.any, self.transcribe, self.reply, self.synthesize)
        self.conversation = Conversation(self, models)

    async def __aiter__(self):
        for frame_number, frame in enumerate(self.audio.reshape(-1, FRAME_SAMPLES), 1):
            await asyncio.sleep(0)
            self.now_s = frame_number * FRAME_SAMPLES / SAMPLE_RATE_HZ
            yield frame

    async def turns(self):
        for turn in self.user_turns:
            yield turn

    async def say(self, audio):
        self.send_times_s.append(self.now_s)

    async def clear(self):
        self.clear_times_s.append(self.now_s)

    async def write(self, text):
        self.text += text

    async def transcribe(self, audio):
        return " ".join(WORDS_BY_LEVEL[level] for level in dict.fromkeys(audio.tolist()) if level)

    async def reply(self, messages):
        self.prompts.append([message["content"] for message in messages[1:]])
        self.open_reply_count += 1
        try:
            for letter in "ABCDEFGHIJ":
                yield f"{letter}. "
        finally:
            self.open_reply_count -= 1

    async def synthesize(self, text):
        return np.zeros(2 * TTS_SAMPLE_RATE_HZ, np.float32)


def run_duplex_conversation(*sounds, **options):
    harness = ConversationHarness(*sounds, **options)

    async def run_and_check_cleanup():
        await harness.conversation.run_duplex_session()
        assert harness.open_reply_count == 0

    asyncio.run(run_and_check_cleanup())
    return harness


def approximate_time(time_s):
    return pytest.approx(time_s, abs=0.07)


def test_reply_starts_at_the_end_of_the_turn_and_generation_stays_close_to_playback():
    harness = run_duplex_conversation((0, 1, 1), length_s=7)
    assert harness.send_times_s == [approximate_time(1.8)] * 4 + [
        approximate_time(3.8),
        approximate_time(5.8),
    ]


def test_backchannel_does_not_interrupt_the_answer():
    harness = run_duplex_conversation((0, 1, 1), (3, 3.5, 2), length_s=24)
    assert harness.clear_times_s == []
    assert harness.text == "A. B. C. D. E. F. G. H. I. J. "
    assert harness.prompts == [["Question"]]


@pytest.mark.parametrize(("end_s", "expected_stop_s"), [(4.5, 4.7), (7, 5)])
def test_interruption_stops_the_answer_and_history_keeps_only_played_phrases(
    end_s, expected_stop_s
):
    harness = run_duplex_conversation((0, 1, 1), (4, end_s, 3))
    assert harness.clear_times_s == [approximate_time(expected_stop_s)]
    assert next(
        time_s for time_s in harness.send_times_s if time_s > expected_stop_s
    ) == approximate_time(end_s + 0.8)
    assert harness.text.startswith("A. B. C. D. E. A. ")
    assert harness.prompts[-1] == ["Question", "A. B. ", "Stop"]


def test_draft_from_a_pause_is_not_spoken_or_added_to_history():
    harness = run_duplex_conversation((0, 1, 1), (1.6, 3, 4))
    assert harness.prompts == [["Question"], ["Question More"]]
    assert harness.send_times_s[0] == approximate_time(3.8)


def test_turns_share_a_history_and_are_spoken_only_on_request():
    turns = [UserTurn(np.ones(9), "Be brief.", False), UserTurn(np.ones(0), "Why?", True)]
    harness = ConversationHarness(turns=turns)
    asyncio.run(harness.conversation.run_turns_session())
    assert harness.prompts[-1] == [
        "Question\n\nBe brief.",
        "A. B. C. D. E. F. G. H. I. J. ",
        "Why?",
    ]
    assert len(harness.send_times_s) == 10


def collect_async(pieces):
    async def gather():
        return [piece async for piece in pieces]

    return asyncio.run(gather())


async def iterate_async(pieces):
    for piece in pieces:
        yield piece


@pytest.mark.parametrize(
    "expected_phrases",
    [
        ["Yes, it is 3.5 m long. ", "Why? ", "No"],
        ["Steps:\n", "1. Mix.\n", "2. Bake."],
        ["When the dough has doubled in size, ", "bake it."],
        ["好的，没问题。", "还有吗？"],
    ],
)
def test_text_is_split_at_sentences_and_long_clauses(expected_phrases):
    assert collect_async(iter_phrases(iterate_async("".join(expected_phrases)))) == expected_phrases


@given(st.lists(st.text("a1 .,\n。好")))
def test_phrase_splitting_preserves_all_text(pieces):
    assert "".join(collect_async(iter_phrases(iterate_async(pieces)))) == "".join(pieces)


def test_vad_detects_speech_and_ignores_noise():
    noise = np.random.default_rng(0).normal(0, 0.01, 4 * SAMPLE_RATE_HZ).astype(np.float32)
    frames = (build_track(4, (1, load_utterance())) + noise).reshape(-1, FRAME_SAMPLES)
    voiced_s = np.flatnonzero(list(map(StreamingVad(), frames))) * FRAME_SAMPLES / SAMPLE_RATE_HZ
    assert (voiced_s[0], voiced_s[-1]) == pytest.approx((1, 2.2), abs=0.2)


def test_tts_selects_the_voice_by_writing_system_and_resamples_it():
    def create_fake_voice(length_s, rate):
        chunk = SimpleNamespace(audio_float_array=np.zeros(length_s * rate, np.float32))
        config = SimpleNamespace(sample_rate=rate)
        return SimpleNamespace(config=config, synthesize=lambda text: [chunk] * bool(text.strip()))

    piper = PiperTts([])
    piper.voices = {"en": create_fake_voice(1, 22_050), "zh": create_fake_voice(2, 16_000)}
    texts = ["Hello.", "打开 Wi-Fi。", "**\n"]
    assert [len(asyncio.run(piper(text))) / TTS_SAMPLE_RATE_HZ for text in texts] == [1, 2, 0]


def test_remote_model_parses_the_stream_and_raises_http_errors():
    deltas = [{"role": "assistant", "content": None}, {"content": "你好"}, {"content": " there"}]
    events = [*({"choices": [{"delta": delta}]} for delta in deltas), {"choices": [{}]}, {}]
    body = ": ping\n\n" + "".join(f"data: {json.dumps(event)}\n\n" for event in events)
    answers = iter([FakeResponse(body=f"{body}data: [DONE]\n\n".encode()), FakeResponse(401)])
    messages = [{"role": "user", "content": "Hi"}]
    with serve_fake_endpoint(lambda request: next(answers)) as server:
        assert (
            "".join(collect_async(RemoteLanguageModel(server.url, "chat", "key")(messages)))
            == "你好 there"
        )
        with pytest.raises(httpx.HTTPStatusError):
            collect_async(RemoteLanguageModel(server.url, "chat", None)(messages))
    request = server.requests[0]
    assert request.path == "/v1/chat/completions"
    assert request.headers["Authorization"] == "Bearer key"
    assert request.json == {"model": "chat", "stream": True, "messages": messages}


def test_remote_reply_is_bounded_and_an_error_event_is_raised():
    delta_event = b'data: {"choices": [{"delta": {"content": "la "}}]}\n\n'
    answers = iter(
        [
            FakeResponse(body=300 * delta_event),
            FakeResponse(body=delta_event + b'data: {"error": "overloaded"}'),
        ]
    )
    with serve_fake_endpoint(lambda request: next(answers)) as server:
        assert collect_async(RemoteLanguageModel(server.url, "chat", None)([])) == 256 * ["la "]
        with pytest.raises(RuntimeError, match="overloaded"):
            collect_async(RemoteLanguageModel(server.url, "chat", None)([]))


def test_api_key_is_not_sent_unencrypted_to_a_remote_host():
    with pytest.raises(SystemExit, match="https://"):
        RemoteLanguageModel("http://models.invalid/v1", "chat", "key")
