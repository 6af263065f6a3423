"""Tests with real sockets and the real clock. No test asserts a duration."""

import asyncio
import gc
import time
from contextlib import suppress
from types import SimpleNamespace

import numpy as np
import pytest
import uvloop
from hypothesis import given, settings
from hypothesis import strategies as st
from websockets.asyncio.server import serve
from websockets.exceptions import ConnectionClosed

from duplex_sim import sdk
from duplex_sim.errors import Fault
from duplex_sim.limits import SessionLimits
from duplex_sim.session.duplex import DuplexScript, DuplexSession
from duplex_sim.transport import session_driver
from duplex_sim.transport.connection import WebSocketConnection
from duplex_sim.transport.session_driver import run_session
from tests.support.simulation import FakeMessageSender, create_silence_pcm, encode_ready_message

BEEP_PCM = np.full(800, 1000, "<i2")


def run_session_with_server(create_server, script=None, linger_s=0, limits=None):
    """Run `script` against a server from `create_server`, and return the recording."""
    limits = limits or SessionLimits()

    async def run_client():
        async with create_server() as server:
            url = f"ws://127.0.0.1:{server.sockets[0].getsockname()[1]}"
            connection = await WebSocketConnection.open(url, limits=limits)
            recording = await run_session(
                script or DuplexScript(create_silence_pcm(0.6)), connection, limits
            )
            await asyncio.sleep(linger_s)
            return recording

    return uvloop.run(run_client())


def create_server_factory(behavior):
    """Return a factory of servers that complete the handshake and then run `behavior`."""

    async def handle_connection(websocket):
        with suppress(ConnectionClosed):
            await websocket.recv()
            await websocket.send(encode_ready_message())
            await behavior(websocket)
            async for _ in websocket:
                pass

    return lambda: serve(handle_connection, "127.0.0.1", 0, close_timeout=0.1)


def test_sdk_agent_receives_user_audio_and_its_reply_is_recorded():
    frames = []

    async def run_agent(call):
        await call.say(BEEP_PCM / 32768)
        await call.write("你")
        await call.write("好")
        frames.extend([frame async for frame in call])

    pcm = np.arange(9600, dtype="<i2")
    recording = run_session_with_server(
        lambda: sdk.serve(run_agent, 24_000, "127.0.0.1", 0), DuplexScript(pcm)
    )
    assert np.array_equal(np.concatenate(frames) * 32768, pcm)
    assert (recording.log.fault, recording.log.text, recording.agent_sample_rate_hz) == (
        None,
        "你好",
        24_000,
    )
    assert np.count_nonzero(recording.agent_pcm == 1000) == len(BEEP_PCM)


def test_sdk_agent_that_returns_early_stays_connected():
    async def run_agent(call):
        await call.say(BEEP_PCM)

    assert (
        run_session_with_server(lambda: sdk.serve(run_agent, 16_000, "127.0.0.1", 0)).log.fault
        is None
    )


def test_fragments_pings_and_large_messages_are_accepted():
    async def run_agent_behavior(websocket):
        await websocket.send([BEEP_PCM.tobytes()[:333], BEEP_PCM.tobytes()[333:]])
        await (await websocket.ping())
        await websocket.send(['{"type":"text",', '"text":"whole"}'])
        await websocket.send(bytes(2**21))

    recording = run_session_with_server(create_server_factory(run_agent_behavior))
    assert (recording.log.fault, recording.log.text) == (None, "whole")
    assert np.count_nonzero(recording.agent_pcm) == len(BEEP_PCM)


def test_an_agent_that_reads_and_answers_pings_late_is_tolerated():
    async def run_agent_behavior(websocket):
        websocket.transport.pause_reading()
        await asyncio.sleep(1)
        websocket.transport.resume_reading()

    assert run_session_with_server(create_server_factory(run_agent_behavior)).log.fault is None


async def close_connection(websocket):
    await websocket.recv()
    await websocket.close()


async def abort_connection(websocket):
    await websocket.recv()
    websocket.transport.abort()


async def stop_reading(websocket):
    websocket.transport.pause_reading()
    await asyncio.sleep(1.5)
    websocket.transport.resume_reading()


async def send_oversized_message(websocket):
    await websocket.send(bytes(5000))


async def send_message_flood(websocket):
    for _ in range(5000):
        await websocket.send(b"")


async def send_invalid_frame(websocket):
    websocket.transport.write(b"\xff" * 20)


@pytest.mark.parametrize(
    ("behavior", "fault"),
    [
        (close_connection, Fault.DISCONNECTED),
        (abort_connection, Fault.DISCONNECTED),
        (stop_reading, Fault.STALLED),
        (send_oversized_message, Fault.MESSAGE_TOO_LARGE),
        (send_message_flood, Fault.TOO_MANY_MESSAGES),
        (send_invalid_frame, Fault.BAD_MESSAGE),
    ],
)
def test_a_misbehaving_agent_fails_with_a_named_fault(behavior, fault):
    limits = SessionLimits(
        max_message_bytes=4000, max_message_burst=100, max_messages_per_s=10, max_read_lag_s=0.2
    )
    assert (
        run_session_with_server(create_server_factory(behavior), limits=limits).log.fault is fault
    )


@pytest.mark.parametrize(
    "behavior", [lambda _: asyncio.sleep(0), abort_connection, send_invalid_frame]
)
def test_session_audio_is_freed_without_garbage_collection(behavior):
    gc.collect()
    gc.disable()
    try:
        run_session_with_server(create_server_factory(behavior), linger_s=0.05)
        assert not [instance for instance in gc.get_objects() if type(instance) is DuplexSession]
    finally:
        gc.enable()


@settings(max_examples=30)
@given(st.lists(st.tuples(st.sampled_from(b"\0\1\2\x80\x81\x82\x88\x89\x8a\xc1"), st.binary())))
def test_arbitrary_websocket_frames_produce_a_recording(frames):
    async def run_agent_behavior(websocket):
        for first_byte, data in frames:
            websocket.transport.write(bytes([first_byte, len(data) % 256]) + data)

    log = run_session_with_server(
        create_server_factory(run_agent_behavior),
        DuplexScript(create_silence_pcm(0.02)),
        limits=SessionLimits(max_read_lag_s=0.05),
    ).log
    assert log.fault or log.duration_s == 0.02


def test_a_burst_of_empty_messages_is_a_fault_and_not_a_replay():
    async def run_agent_behavior(websocket):
        websocket.transport.write(b"\x82\x00" * 19_000)

    assert (
        run_session_with_server(create_server_factory(run_agent_behavior)).log.fault
        is Fault.TOO_MANY_MESSAGES
    )


def test_blocking_the_event_loop_marks_the_session_as_disturbed():
    async def run_agent_behavior(websocket):
        await websocket.recv()
        time.sleep(0.3)  # noqa: ASYNC251

    assert run_session_with_server(
        create_server_factory(run_agent_behavior)
    ).log.health.is_disturbed


def test_all_overdue_frames_are_sent_in_one_tick(monkeypatch):
    async def collect_frames_after_stall():
        sender = FakeMessageSender()
        sender.error = None
        monkeypatch.setattr(session_driver, "time", clock := SimpleNamespace(monotonic=lambda: 0))
        driver = session_driver._SessionDriver(
            DuplexScript(create_silence_pcm(1)), sender, SessionLimits()
        )
        driver.message_received(encode_ready_message(), 0)
        clock.monotonic = lambda: 0.101
        driver.tick()
        return [message for message in sender.sent if isinstance(message, bytes)]

    assert len(asyncio.run(collect_frames_after_stall())) == 5


def test_exception_in_the_stop_policy_is_raised_without_hanging():
    with pytest.raises(ZeroDivisionError):
        run_session_with_server(
            create_server_factory(lambda _: asyncio.sleep(0)),
            DuplexScript(create_silence_pcm(1), stop_policy=lambda _: 1 / 0),
        )


def test_http_server_without_websocket_support_raises_connection_error():
    async def open_connection():
        def respond_with_404(_, writer):
            writer.write(b"HTTP/1.1 404 Not Found\r\nContent-Length: 0\r\n\r\n")

        server = await asyncio.start_server(respond_with_404, "127.0.0.1", 0)
        await WebSocketConnection.open(f"ws://127.0.0.1:{server.sockets[0].getsockname()[1]}")

    with pytest.raises(ConnectionError):
        uvloop.run(open_connection())
