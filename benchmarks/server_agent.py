"""A silent agent that prints its startup duration and the time at which it first receives audio."""

import asyncio
import json
import os
import time
from pathlib import Path

from websockets.asyncio.server import ServerConnection, serve

STARTTIME_FIELD_INDEX = 21
"""The index in /proc/self/stat of the process's start time, in clock ticks since boot."""


def get_process_age_s() -> float:
    ticks = int(Path("/proc/self/stat").read_text().split()[STARTTIME_FIELD_INDEX])
    return time.clock_gettime(time.CLOCK_BOOTTIME) - ticks / os.sysconf("SC_CLK_TCK")


async def handle_session(websocket: ServerConnection) -> None:
    await websocket.recv()
    await websocket.send(json.dumps({"type": "session.ready", "sample_rate": 16000}))
    await websocket.recv()
    print(time.time(), flush=True)
    async for _ in websocket:
        pass


async def main() -> None:
    async with serve(handle_session, "127.0.0.1", int(os.environ["ARENA_PORT"])) as server:
        print(get_process_age_s())
        await server.serve_forever()


if __name__ == "__main__":
    asyncio.run(main())
