"""An agent for turns mode that appends NAME to each reply. It needs only `websockets`.

Usage: agent.py NAME

The agent has no ASR. It recognizes Mandarin turns by their byte counts, which /mandarin.json lists.
"""

import asyncio
import json
import os
import sys
from pathlib import Path

from websockets.asyncio.server import serve

ANSWER_PCM = Path("/answer.pcm").read_bytes()
MANDARIN_TURN_BYTE_COUNTS = json.loads(Path("/mandarin.json").read_text())


async def handle_session(websocket):
    await websocket.recv()
    await websocket.send(json.dumps({"type": "session.ready", "sample_rate": 16000}))
    turn_byte_count, is_audio_requested = 0, False
    async for message in websocket:
        if isinstance(message, bytes):
            turn_byte_count += len(message)
        elif (event := json.loads(message))["type"] == "turn.start":
            turn_byte_count, is_audio_requested = 0, "audio" in event["want"]
        elif event["type"] == "turn.end":
            reply_text = (
                "这确实不容易。"
                if turn_byte_count in MANDARIN_TURN_BYTE_COUNTS
                else "That sounds hard."
            )
            await websocket.send(
                json.dumps({"type": "text", "text": f"{reply_text} {sys.argv[1]}"})
            )
            if is_audio_requested:
                await websocket.send(ANSWER_PCM)
            await websocket.send(json.dumps({"type": "response.end"}))


async def main():
    async with serve(handle_session, "127.0.0.1", int(os.environ["ARENA_PORT"])) as server:
        await server.serve_forever()


asyncio.run(main())
