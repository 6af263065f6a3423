"""Baselines for the sessions benchmark: `websockets` clients that send silence and record
nothing."""

import asyncio
import time
from pathlib import Path

import numpy as np
import uvloop
from websockets.asyncio.client import unix_connect

from duplex_sim import protocol
from duplex_sim.protocol import FRAME_BYTES, FRAME_S

FRAME_COUNT = 400
RAMP_UP_S = 2.0
"""The sessions start at even intervals within this time."""


def measure_lateness_ms(
    socket_path: Path, session_count: int, uses_absolute_deadlines: bool
) -> np.ndarray:
    """Return the lateness of each frame, with one row for each session.

    Without `uses_absolute_deadlines`, a client sleeps for one frame duration between frames, as
    Full-Duplex-Bench's Moshi client does.
    """

    async def run_client(session_index: int) -> list[float]:
        await asyncio.sleep(RAMP_UP_S * session_index / session_count)
        async with unix_connect(str(socket_path), compression=None, max_queue=None) as websocket:
            await websocket.send(protocol.encode_session_start("", protocol.SessionMode.DUPLEX))
            await websocket.recv()
            start, late_s = time.monotonic(), []
            for frame_number in range(1, FRAME_COUNT + 1):
                deadline = start + frame_number * FRAME_S
                await asyncio.sleep(
                    deadline - time.monotonic() if uses_absolute_deadlines else FRAME_S
                )
                await websocket.send(bytes(FRAME_BYTES))
                late_s.append(time.monotonic() - deadline)
        return late_s

    async def run_all_clients() -> list[list[float]]:
        return await asyncio.gather(*map(run_client, range(session_count)))

    return 1000 * np.array(
        (uvloop.run if uses_absolute_deadlines else asyncio.run)(run_all_clients())
    )
