"""A silent agent that fails in a chosen way. It needs only `websockets`, so it runs in any image.

Usage: faulty_agent.py MODE [COUNTER_FILE SESSION_NUMBER...]

With a counter file, the agent fails only in the listed sessions, which are counted across restarts.
Without one, it fails in every session.
"""

import asyncio
import json
import os
import sys
import time
from pathlib import Path

from websockets.asyncio.server import serve

MODE, COUNTER_PATHS, FAULTY_SESSION_NUMBERS = sys.argv[1], sys.argv[2:3], sys.argv[3:]


def should_fail_session():
    """Count this session in the counter file, if there is one, and return whether it must fail."""
    if not COUNTER_PATHS:
        return True
    with Path(COUNTER_PATHS[0]).open("a") as counter:
        counter.write("x")
        return str(counter.tell()) in FAULTY_SESSION_NUMBERS


async def handle_session(websocket):
    await websocket.recv()
    mode = MODE if should_fail_session() else "behave"
    if mode != "never_ready":
        await websocket.send(json.dumps({"type": "session.ready", "sample_rate": 16000}))
    await websocket.recv()
    print("in a session", flush=True)
    if mode == "crash":
        print("final log line \x1b[31m", flush=True)
        os._exit(3)
    if mode == "hang_up":
        return
    if mode == "eat_memory":
        print(len([b"x" * 2**20 for _ in range(1024)]))
    async for _ in websocket:
        pass


async def main():
    async with serve(handle_session, "127.0.0.1", int(os.environ["ARENA_PORT"])) as server:
        await server.serve_forever()


print(f"pid {os.getpid()}", flush=True)
if MODE == "no_port":
    time.sleep(600)
if MODE == "import_error":
    sys.exit("No module named torch")
asyncio.run(main())
