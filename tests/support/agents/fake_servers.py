"""Fake agent servers with known timing, one for each wire protocol.

To serve one, run `python -m tests.support.agents.fake_servers NAME [DELAY_S]`.
"""

import asyncio
import base64
import functools
import json
import os
import sys
from contextlib import asynccontextmanager, suppress

import numpy as np
import sphn
from websockets.asyncio.server import serve
from websockets.exceptions import ConnectionClosed

from duplex_sim.adapters.connect import ADAPTERS
from duplex_sim.adapters.interface import ToAgent
from duplex_sim.adapters.pipecat import PipecatFrame
from duplex_sim.agents import SAMPLE_RATE, answer
from duplex_sim.audio import SAMPLE_RATE_HZ, resample, to_audio, to_pcm
from duplex_sim.session.duplex import DuplexScript
from scoring.vad.detection import detect_speech
from tests.support.simulation import simulate_session

REPLY_DELAY_S, STOP_DELAY_S = 0.6, 0.3
"""The delays with which the agent reacts to the user.

The reply starts `REPLY_DELAY_S` after the user's speech ends. It stops `STOP_DELAY_S` after the
user starts to speak again.
"""
MIN_SPEECH_AMPLITUDE = 0.1


@functools.cache
def create_sharp_edged_speech(length_s, rate):
    """Return speech with 10 ms of hum at each end, so that its first and last samples are loud."""
    sample_count = round(length_s * rate)
    hum = np.cos(2 * np.pi * 200 * np.arange(sample_count) / rate)
    edges = np.zeros(sample_count)
    edges[: rate // 100] = edges[-rate // 100 :] = 0.3
    speech = resample(np.tile(answer()[: SAMPLE_RATE * 11 // 10], 9), SAMPLE_RATE, rate)[
        :sample_count
    ]
    return (speech / np.abs(speech).max() / 2 + edges * hum).astype(np.float32)


class ExactTimingAgent:
    """Generates an agent's output stream with sample-accurate timing, one chunk per input chunk."""

    def __init__(self, rate, out_rate=SAMPLE_RATE):
        self._rate, self._out_rate = rate, out_rate
        self._reply = create_sharp_edged_speech(6, out_rate)
        self.input_sample_count = 0
        self.start_s = self.stop_s = np.inf

    def process_audio(self, audio):
        speech_times_s = (
            self.input_sample_count + np.flatnonzero(np.abs(audio) > MIN_SPEECH_AMPLITUDE)
        ) / self._rate
        self.input_sample_count += len(audio)
        if len(speech_times_s) and speech_times_s[0] < self.start_s:
            self.start_s = speech_times_s[-1] + REPLY_DELAY_S
        elif len(speech_times_s):
            self.stop_s = min(self.stop_s, speech_times_s[0] + STOP_DELAY_S)
        start, end = (
            index * self._out_rate // self._rate
            for index in (self.input_sample_count, self.input_sample_count + len(audio))
        )
        times_s = np.arange(start, end) / self._out_rate
        is_speaking = (times_s >= self.start_s) & (times_s < self.stop_s)
        indices = ((times_s[is_speaking] - self.start_s) * self._out_rate).round().astype(int)
        output = np.zeros(len(times_s), np.float32)
        output[is_speaking] = self._reply[indices % len(self._reply)]
        return output

    def process_pcm(self, pcm):
        return to_pcm(self.process_audio(to_audio(np.frombuffer(pcm, "<i2")))).tobytes()


class ArenaPeer:
    """The server side of one connection that uses the arena protocol.

    Every peer class has the same interface: `initial_messages` are sent when the connection opens,
    and `receive` returns the replies to one message.
    """

    initial_messages = ()

    def __init__(self):
        self.agent = ExactTimingAgent(SAMPLE_RATE_HZ)

    def receive(self, message):
        if isinstance(message, bytes):
            return [self.agent.process_pcm(message)]
        return [json.dumps({"type": "session.ready", "sample_rate": SAMPLE_RATE})]


class RealtimePeer:
    initial_messages = (json.dumps({"type": "session.created", "session": {"type": "realtime"}}),)

    def __init__(self):
        self.agent = ExactTimingAgent(SAMPLE_RATE)

    def receive(self, message):
        match json.loads(message):
            case {"type": "session.update", "session": session}:
                events = [{"type": "session.updated", "session": session}]
            case {"type": "input_audio_buffer.append", "audio": audio}:
                delta = base64.b64encode(self.agent.process_pcm(base64.b64decode(audio))).decode()
                events = [{"type": "response.output_audio.delta", "item_id": "a", "delta": delta}]
            case {"type": "response.create"}:
                events = [
                    {"type": "response.output_text.delta", "delta": "Heard."},
                    {"type": "response.done", "response": {"status": "completed"}},
                ]
            case _:
                events = []
        return list(map(json.dumps, events))


class MoshiPeer:
    initial_messages = (b"\x00\x01\x02",)
    STEP_SAMPLES = 1920

    def __init__(self):
        self.agent = ExactTimingAgent(SAMPLE_RATE)
        self._reader = sphn.OpusStreamReader(SAMPLE_RATE)
        self._writer = sphn.OpusStreamWriter(SAMPLE_RATE)
        self._pending_audio = np.zeros(0, np.float32)

    def receive(self, message):
        assert message[:5] == b"\x01OggS"
        self._pending_audio = np.concatenate(
            [self._pending_audio, self._reader.append_bytes(message[1:])]
        )
        if len(self._pending_audio) < self.STEP_SAMPLES:
            return []
        step, self._pending_audio = np.split(self._pending_audio, [self.STEP_SAMPLES])
        return [b"\x01" + self._writer.append_pcm(self.agent.process_audio(step))]


class PipecatPeer:
    initial_messages = ()

    def __init__(self, rate=SAMPLE_RATE):
        self.agent, self._rate = ExactTimingAgent(SAMPLE_RATE_HZ, rate), rate

    def receive(self, message):
        if not (pcm := PipecatFrame.FromString(message).audio.audio):
            return []
        pcm = self.agent.process_pcm(pcm)
        audio = {"audio": pcm, "sample_rate": self._rate, "num_channels": 1}
        return [PipecatFrame(audio=audio).SerializeToString()]


FAKE_SERVERS = {
    "arena": ("arena", ArenaPeer, 0),
    "openai-realtime": ("openai-realtime", RealtimePeer, 0.002),
    "moshi": ("moshi", MoshiPeer, 0.015),
    "pipecat": ("pipecat", PipecatPeer, 0),
    "pipecat-22050": ("pipecat", lambda: PipecatPeer(22_050), 0.002),
}
"""For each server name: its protocol, its factory, and the adapter's delay in seconds as documented
in docs/reference/adapters.md."""


def _create_adapted_agent(protocol, peer):
    """Return an agent for `simulate_session` that reaches `peer` through the protocol's adapter."""
    if protocol not in ADAPTERS:
        return lambda frame, _: peer.receive(to_pcm(frame).tobytes())
    adapter = ADAPTERS[protocol]()

    def route_messages(translation, now_s):
        for translated in translation:
            if isinstance(translated, ToAgent):
                for reply in peer.receive(translated.message):
                    yield from route_messages(adapter.translate_agent_message(reply, now_s), now_s)
            else:
                yield translated.message

    list(
        route_messages(
            adapter.translate_session_message('{"type": "session.start", "mode": "duplex"}'), 0
        )
    )
    for message in peer.initial_messages:
        list(route_messages(adapter.translate_agent_message(message, 0), 0))
    return lambda frame, now_s: route_messages(
        adapter.translate_session_message(to_pcm(frame).tobytes()), now_s
    )


def create_user_track(start_s=0.2):
    """Return a 1 s request that starts at `start_s`, and an interruption 2 s after its end."""
    clip, start_index = (
        create_sharp_edged_speech(1.0, SAMPLE_RATE_HZ),
        round(start_s * SAMPLE_RATE_HZ),
    )
    audio = np.zeros(start_index + 5 * SAMPLE_RATE_HZ, np.float32)
    audio[start_index:][:SAMPLE_RATE_HZ] = audio[start_index + 3 * SAMPLE_RATE_HZ :][
        :SAMPLE_RATE_HZ
    ] = clip
    return to_pcm(audio)


def simulate_server_session(name, start_s, output_delay_s=0.0):
    """Simulate a session with the server `name`, whose output is delayed by `output_delay_s`."""
    protocol, create_peer, _ = FAKE_SERVERS[name]
    agent = _create_adapted_agent(protocol, create_peer())
    return simulate_session(
        DuplexScript(create_user_track(start_s)), agent, rate=SAMPLE_RATE, delay_s=output_delay_s
    )


def measure_reply_lateness_s(recording, start_s):
    """Return the measured start and end of the reply, minus the times that the server intended."""
    speech = detect_speech(recording.get_agent_audio())
    return speech[0].start_s - (start_s + 1 + REPLY_DELAY_S), speech[-1].end_s - (
        start_s + 3 + STOP_DELAY_S
    )


def create_peer_handler(create_peer, output_delay_s=0.0):
    """Return a WebSocket handler that serves a new peer, delaying audio by `output_delay_s`."""

    async def handle_connection(websocket):
        peer, loop, outbox = create_peer(), asyncio.get_running_loop(), asyncio.Queue()

        async def send_when_due():
            with suppress(ConnectionClosed):
                while True:
                    due_at, message = await outbox.get()
                    await asyncio.sleep(due_at - loop.time())
                    await websocket.send(message)

        for message in peer.initial_messages:
            outbox.put_nowait((0, message))
        sender = asyncio.create_task(send_when_due())
        with suppress(ConnectionClosed):
            async for message in websocket:
                arrived_at, replies = loop.time(), peer.receive(message)
                for reply in replies:
                    outbox.put_nowait(
                        (arrived_at + output_delay_s * bool(peer.agent.input_sample_count), reply)
                    )
        sender.cancel()

    return handle_connection


@asynccontextmanager
async def serve_on_loopback(handler, port=0, **options):
    """Serve `handler` on the loopback interface, and yield the port."""
    async with serve(handler, "127.0.0.1", port, compression=None, **options) as server:
        yield server.sockets[0].getsockname()[1]


async def _serve_forever(name, output_delay_s="0"):
    # Creating a peer caches its reply audio, which would otherwise delay the first session.
    FAKE_SERVERS[name][1]()
    async with serve_on_loopback(
        create_peer_handler(FAKE_SERVERS[name][1], float(output_delay_s)), os.environ["ARENA_PORT"]
    ):
        await asyncio.Future()


if __name__ == "__main__":
    asyncio.run(_serve_forever(*sys.argv[1:]))
