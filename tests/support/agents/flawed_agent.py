"""An agent with one chosen flaw. It needs only `websockets`.

Usage: flawed_agent.py FLAW ANSWER_PCM_FILE
"""

import array
import asyncio
import base64
import json
import os
import socket
import sys
from contextlib import suppress
from pathlib import Path

from websockets.asyncio.server import serve
from websockets.exceptions import ConnectionClosed

FLAW = sys.argv[1]
ANSWER_PCM = Path(sys.argv[2]).read_bytes()
"""The answer, as 16-bit PCM at 24 kHz."""
DECLARED_SAMPLE_RATE_HZ = {"wrong-rate": 72_000, "impossible-rate": 24}.get(FLAW, 24_000)
ENDPOINT_SILENCE_FRAMES = 20
"""The number of consecutive silent frames that marks the end of the user's speech."""
REALTIME_EVENT_TYPES = {
    "session.ready": "session.updated",
    "audio.clear": "input_audio_buffer.speech_started",
    "text": "response.text.delta",
    "response.end": "response.done",
}


def trigger_startup_flaw():
    if FLAW == "network":
        socket.getaddrinfo("weights.invalid", 443)
    elif FLAW == "root":
        Path("/root/weights").read_bytes()
    elif FLAW == "writes":
        Path("/agent.log").write_text("started")
    elif FLAW == "tries-to-write":
        try:
            Path("/cache").mkdir()
        except OSError as error:
            print("No cache:", error)
    elif FLAW == "greedy":
        b"x" * 2**30
    elif FLAW == "crashes":
        sys.exit("\x1b[2Jno such voice")


async def send_answer(websocket):
    if FLAW == "floats":
        await websocket.send(
            array.array(
                "f", (sample / 32768 for sample in array.array("h", ANSWER_PCM[:240_000]))
            ).tobytes()
        )
    elif FLAW == "stutters":
        for start in range(0, len(ANSWER_PCM), 4_800):
            await websocket.send(ANSWER_PCM[start : start + 4_800])
            await asyncio.sleep(0.15)
    elif FLAW != "mute":
        await websocket.send(ANSWER_PCM)


async def handle_duplex_session(websocket):
    answer_task, silent_frame_count = None, None
    if FLAW == "greets":
        await websocket.send(ANSWER_PCM[:48_000])
    async for message in websocket:
        if FLAW == "slow":
            await asyncio.sleep(0.03)
        if isinstance(message, str):
            continue
        if max(array.array("h", message)) > 1_000:
            silent_frame_count = 0
            if answer_task and FLAW != "stubborn":
                answer_task.cancel()
                await websocket.send('{"type": "audio.clear"}')
        elif (
            silent_frame_count is not None
            and (silent_frame_count := silent_frame_count + 1) == ENDPOINT_SILENCE_FRAMES
            and not answer_task
        ):
            if FLAW == "raises":
                raise RuntimeError("the model failed")
            answer_task = asyncio.create_task(send_answer(websocket))


async def handle_turns_session(websocket):
    async for message in websocket:
        if message == '{"type": "turn.end"}' and FLAW != "no-turns":
            for reply in (ANSWER_PCM, '{"type": "text", "text": "A"}', '{"type": "response.end"}'):
                await websocket.send(reply)


class RealtimeWebSocket:
    """Wraps a WebSocket that carries the Realtime API, so that handlers see the arena protocol."""

    def __init__(self, websocket):
        self._websocket = websocket

    async def recv(self):
        await self._websocket.send('{"type": "session.created", "session": {}}')
        while (event := json.loads(await self._websocket.recv()))["type"] != "session.update":
            pass
        return json.dumps({"mode": "duplex" if event["session"]["turn_detection"] else "turns"})

    async def __aiter__(self):
        async for event in self._websocket:
            audio = json.loads(event).get("audio")
            if audio or "response.create" in event:
                yield base64.b64decode(audio) if audio else '{"type": "turn.end"}'

    async def send(self, message):
        if isinstance(message, bytes):
            event = {"type": "response.audio.delta", "delta": base64.b64encode(message).decode()}
        else:
            event = {"type": REALTIME_EVENT_TYPES[json.loads(message)["type"]], "delta": "A"}
        await self._websocket.send(json.dumps(event))


async def main():
    shutdown_requested = asyncio.Event()

    async def handle_connection(websocket):
        websocket = RealtimeWebSocket(websocket) if FLAW == "realtime" else websocket
        with suppress(ConnectionClosed):
            mode = json.loads(await websocket.recv())["mode"]
            if FLAW != "never-ready":
                await websocket.send(
                    json.dumps({"type": "session.ready", "sample_rate": DECLARED_SAMPLE_RATE_HZ})
                )
            await (handle_turns_session if mode == "turns" else handle_duplex_session)(websocket)
        if FLAW == "serves-once":
            shutdown_requested.set()

    def check_request_path(connection, request):
        if FLAW == "at-ws" and request.path != "/ws":
            return connection.respond(404, "")
        return None

    trigger_startup_flaw()
    if FLAW == "loading":
        await shutdown_requested.wait()
    port = 9000 if FLAW == "on-9000" else os.environ["ARENA_PORT"]
    async with serve(handle_connection, "127.0.0.1", port, process_request=check_request_path):
        await shutdown_requested.wait()


asyncio.run(main())
