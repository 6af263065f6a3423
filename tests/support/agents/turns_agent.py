"""An agent for turns mode that answers "A", echoes the audio and prints each text message."""

import json
import os

from websockets.sync.server import serve


def handle_session(websocket):
    turn_pcm, turn = b"", {}
    for message in websocket:
        if isinstance(message, bytes):
            turn_pcm += message
            continue
        print(message, flush=True)
        match json.loads(message):
            case {"type": "session.start"}:
                websocket.send(json.dumps({"type": "session.ready", "sample_rate": 16_000}))
            case {"type": "turn.start"} as turn:
                turn_pcm = b""
            case {"type": "turn.end"}:
                websocket.send(json.dumps({"type": "text", "text": "The answer is A."}))
                if "audio" in turn["want"]:
                    websocket.send(turn_pcm[:64_000])
                websocket.send(json.dumps({"type": "response.end"}))


with serve(handle_session, "127.0.0.1", int(os.environ.get("ARENA_PORT", 8000))) as server:
    server.serve_forever()
