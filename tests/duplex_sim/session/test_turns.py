import asyncio
import json

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from duplex_sim import sdk
from duplex_sim.audio import SAMPLE_RATE_HZ, to_pcm
from duplex_sim.errors import Fault
from duplex_sim.limits import SessionLimits
from duplex_sim.recording import StoredRecording
from duplex_sim.session.base import SessionState
from duplex_sim.session.turns import ScriptedTurn, TurnScript, TurnSession
from duplex_sim.transport.connection import WebSocketConnection
from duplex_sim.transport.session_driver import run_session
from tests.support.simulation import (
    CLEAR_MESSAGE,
    DISCONNECT_ERROR,
    FakeMessageSender,
    encode_ready_message,
)

RESPONSE_END_MESSAGE = json.dumps({"type": "response.end"})


def encode_text_message(text):
    return json.dumps({"type": "text", "text": text})


def create_constant_pcm(level, sample_count):
    return np.full(sample_count, level, "<i2")


def start_session(*turns, rate=SAMPLE_RATE_HZ, limits=None):
    sender = FakeMessageSender()
    session = TurnSession(TurnScript(turns), sender, limits or SessionLimits(), 100.0)
    session.message_received(encode_ready_message(rate), 100.0)
    return session, sender


def receive_messages(session, *messages, now=101.0):
    for message in messages:
        session.message_received(message, now)


def test_turn_is_sent_completely_and_the_next_turn_waits_for_the_reply():
    session, sender = start_session(
        ScriptedTurn(create_constant_pcm(1, SAMPLE_RATE_HZ + 5), "Which?"),
        ScriptedTurn(create_constant_pcm(2, 3), wants_audio=True),
    )
    session_start, turn_start, *audio, turn_end = sender.sent
    assert json.loads(session_start)["mode"] == "turns"
    assert json.loads(turn_start) == {"type": "turn.start", "text": "Which?", "want": ["text"]}
    assert (b"".join(audio), json.loads(turn_end)) == (
        create_constant_pcm(1, SAMPLE_RATE_HZ + 5).tobytes(),
        {"type": "turn.end"},
    )
    sender.sent.clear()
    receive_messages(session, encode_text_message("B"))
    assert not sender.sent
    receive_messages(session, RESPONSE_END_MESSAGE)
    assert json.loads(sender.sent[0]) == {"type": "turn.start", "want": ["text", "audio"]}
    receive_messages(
        session,
        encode_text_message("Fine, "),
        encode_text_message("thanks."),
        RESPONSE_END_MESSAGE,
        now=103.5,
    )
    assert (json.loads(sender.sent[-1]), sender.closed) == ({"type": "session.end"}, True)
    replies = [
        (exchange.text, exchange.took_s) for exchange in session.get_recording().log.exchanges
    ]
    assert replies == [("B", 1.0), ("Fine, thanks.", 2.5)]


@given(
    st.lists(
        st.tuples(st.integers(0, 900), st.just(0) | st.integers(4800, 6000)), min_size=1, max_size=5
    ),
    st.sampled_from([16_000, 22_050, 24_000]),
    st.integers(301, 5001),
)
@example([(1, 4801), (0, 4800)], 24_000, 301)
def test_each_reply_is_complete_within_its_recorded_span(lengths, rate, chunk_bytes):
    session, _ = start_session(
        *(
            ScriptedTurn(create_constant_pcm(7, turn_length), wants_audio=True)
            for turn_length, _ in lengths
        ),
        rate=rate,
    )
    for level, (_, length) in enumerate(lengths, 200):
        reply = create_constant_pcm(level, length).tobytes()
        receive_messages(
            session,
            *(reply[offset : offset + chunk_bytes] for offset in range(0, len(reply), chunk_bytes)),
        )
        receive_messages(session, RESPONSE_END_MESSAGE)
    recording = session.get_recording()
    for level, (exchange, (_, length)) in enumerate(
        zip(recording.log.exchanges, lengths, strict=True), 200
    ):
        assert (exchange.agent is None) == (length == 0)
        if length:
            remaining_pcm = recording.agent_pcm[round(exchange.agent.start_s * rate) :]
            assert (remaining_pcm[: round(exchange.agent.length_s * rate)] == level).sum() == length


def test_unrequested_or_cleared_audio_is_not_recorded():
    session, _ = start_session(
        ScriptedTurn(create_constant_pcm(1, 50)),
        ScriptedTurn(create_constant_pcm(1, 50), wants_audio=True),
    )
    receive_messages(
        session,
        b"\0\1" * SAMPLE_RATE_HZ,
        RESPONSE_END_MESSAGE,
        b"\0\1" * SAMPLE_RATE_HZ,
        CLEAR_MESSAGE,
        RESPONSE_END_MESSAGE,
    )
    recording = session.get_recording()
    assert [exchange.agent for exchange in recording.log.exchanges] == [None, None]
    assert len(recording.user_pcm) == 0


@pytest.mark.parametrize(
    "reply", [create_constant_pcm(9000, 1), create_constant_pcm(50, SAMPLE_RATE_HZ)]
)
def test_very_short_or_inaudible_reply_is_not_speech(reply):
    session, _ = start_session(ScriptedTurn(create_constant_pcm(1, 50), wants_audio=True))
    receive_messages(session, reply.tobytes(), RESPONSE_END_MESSAGE)
    assert session.get_recording().log.exchanges[0].agent is None


def test_sample_rate_that_flac_does_not_support_is_stored(tmp_path):
    session, _ = start_session(
        ScriptedTurn(create_constant_pcm(1, 50), wants_audio=True), rate=95_999
    )
    receive_messages(session, create_constant_pcm(9000, 95_999).tobytes(), RESPONSE_END_MESSAGE)
    (stored := StoredRecording(tmp_path / "odd")).save(session.get_recording())
    assert len(stored.read_excerpt(stored.read_log().exchanges[0].agent, "agent")) == SAMPLE_RATE_HZ


def test_each_turn_has_its_own_timeout():
    session, _ = start_session(
        ScriptedTurn(create_constant_pcm(1, 5)),
        ScriptedTurn(create_constant_pcm(1, 5)),
        limits=SessionLimits(reply_timeout_s=10),
    )
    receive_messages(session, RESPONSE_END_MESSAGE, now=109.0)
    session.tick(118.9)
    assert session.state is SessionState.STREAMING
    session.tick(119.0)
    assert session.get_recording().log.fault is Fault.NO_REPLY


def test_reply_that_arrives_during_a_simulator_stall_is_accepted():
    session, _ = start_session(
        ScriptedTurn(create_constant_pcm(1, 5)), limits=SessionLimits(reply_timeout_s=10)
    )
    session.tick(500.0)
    receive_messages(session, encode_text_message("Here."), RESPONSE_END_MESSAGE, now=500.1)
    session.tick(session.deadline)
    log = session.get_recording().log
    assert (session.state, log.fault, log.exchanges[0].text) == (SessionState.CLOSED, None, "Here.")


def test_disconnect_is_a_fault_only_before_the_last_reply():
    faults = []
    for reply_count in (1, 2):
        session, _ = start_session(
            ScriptedTurn(create_constant_pcm(1, 5)), ScriptedTurn(create_constant_pcm(1, 5))
        )
        receive_messages(session, *[RESPONSE_END_MESSAGE] * reply_count)
        session.connection_ended(DISCONNECT_ERROR)
        faults.append(session.get_recording().log.fault)
    assert faults == [Fault.DISCONNECTED, None]


def test_audio_limit_covers_the_whole_dialogue_including_discarded_audio():
    session, _ = start_session(
        ScriptedTurn(create_constant_pcm(1, 5)),
        ScriptedTurn(create_constant_pcm(1, 5), wants_audio=True),
        limits=SessionLimits(max_reply_audio_bytes=2 * SAMPLE_RATE_HZ),
    )
    receive_messages(session, bytes(SAMPLE_RATE_HZ), RESPONSE_END_MESSAGE, bytes(SAMPLE_RATE_HZ))
    assert session.state is SessionState.STREAMING
    receive_messages(session, bytes(2))
    assert session.get_recording().log.fault is Fault.TOO_MUCH_AUDIO


async def reply_with_reversed_audio(call):
    async for turn in call.turns():
        await call.write(f"{turn.text} {turn.wants_audio}")
        await call.say(turn.audio[::-1])


def run_session_over_socket(script, handler):
    async def run_client():
        async with sdk.serve(None, SAMPLE_RATE_HZ, "127.0.0.1", 0, handler) as server:
            url = f"ws://127.0.0.1:{server.sockets[0].getsockname()[1]}"
            return await run_session(script, await WebSocketConnection.open(url), SessionLimits())

    return asyncio.run(run_client())


def test_dialogue_with_an_sdk_agent_round_trips_through_storage(tmp_path):
    user_pcm = np.arange(-20_000, 20_000, dtype="<i2")
    script = TurnScript(
        [ScriptedTurn(user_pcm[:0], "Hello"), ScriptedTurn(user_pcm, wants_audio=True)]
    )
    stored = StoredRecording(tmp_path / "dialogue")
    stored.save(run_session_over_socket(script, reply_with_reversed_audio))
    first, second = stored.read_log().exchanges
    assert (first.text, first.user, second.text) == ("Hello False", None, "None True")
    assert np.array_equal(to_pcm(stored.read_excerpt(second.user, "user")), user_pcm)
    assert np.array_equal(to_pcm(stored.read_excerpt(second.agent, "agent")), user_pcm[::-1])


async def return_without_reply(call):
    async for _ in call.turns():
        return


@pytest.mark.parametrize("handler", [None, return_without_reply])
def test_agent_without_turns_support_fails_immediately(handler):
    recording = run_session_over_socket(
        TurnScript([ScriptedTurn(create_constant_pcm(1, 5))]), handler
    )
    assert recording.log.fault is Fault.DISCONNECTED
