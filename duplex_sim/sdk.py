"""The agent SDK. An agent is one coroutine function for each mode that it serves.

This agent echoes the user in duplex mode, and repeats each turn in turns mode:

async def echo(call: Call) -> None:
    async for frame in call:
        await call.say(frame)

async def repeat(call: Call) -> None:
    async for turn in call.turns():
        await call.write("You said:")
        await call.say(turn.audio)

run(echo, sample_rate=16_000, turns=repeat)
"""

import asyncio
import json
import os
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AbstractAsyncContextManager, suppress
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
import numpy.typing as npt
from websockets.asyncio import server
from websockets.exceptions import ConnectionClosed

from duplex_sim import protocol
from duplex_sim.audio import Audio, to_audio, to_pcm

CHUNK_SAMPLES = 16_384
"""Long audio is sent in chunks, because playback cannot start until the first message has arrived
completely."""


@dataclass(frozen=True)
class UserTurn:
    """One complete user turn in turns mode."""

    audio: Audio
    """The user's speech at 16 kHz. It is empty in a text-only turn."""
    text: str | None
    """An instruction or question that accompanies the audio."""
    wants_audio: bool
    """Whether the reply should be spoken. If False, the simulator discards the reply's audio."""


class Call:
    """The agent's side of one session: it receives the user's audio and sends the replies."""

    def __init__(self, websocket: server.ServerConnection, session_id: str) -> None:
        self.session_id = session_id
        self._websocket = websocket

    async def __aiter__(self) -> AsyncIterator[Audio]:
        """Yield the user's audio in duplex mode, as 20 ms float frames at 16 kHz.

        Silent frames are included. Iteration stops when the session ends.
        """
        async for message in self._websocket:
            if isinstance(message, bytes):
                yield to_audio(np.frombuffer(message, "<i2"))
            elif json.loads(message).get("type") == "session.end":
                return

    async def turns(self) -> AsyncIterator[UserTurn]:
        """Yield each user turn in turns mode. Advancing the iterator ends the current reply."""
        turn_start: dict[str, Any] = {}
        turn_pcm = bytearray()
        async for message in self._websocket:
            if isinstance(message, bytes):
                turn_pcm += message
                continue
            match json.loads(message):
                case {"type": "turn.start"} as turn_start:
                    turn_pcm = bytearray()
                case {"type": "turn.end"}:
                    audio = to_audio(np.frombuffer(turn_pcm, "<i2"))
                    yield UserTurn(audio, turn_start.get("text"), "audio" in turn_start["want"])
                    await self._websocket.send(protocol.encode_message("response.end"))
                case {"type": "session.end"}:
                    return

    async def say(self, audio: npt.NDArray[Any]) -> None:
        """Send mono `audio`, as floats in [-1, 1] or as int16, without waiting for playback."""
        if audio.ndim != 1 or not (audio.dtype == np.int16 or audio.dtype.kind == "f"):
            raise ValueError(
                "audio must be a one-dimensional float or int16 array, but it has shape "
                f"{audio.shape} and dtype {audio.dtype}."
            )
        for start in range(0, len(audio), CHUNK_SAMPLES):
            chunk = audio[start : start + CHUNK_SAMPLES]
            pcm = chunk if chunk.dtype == np.int16 else to_pcm(chunk.astype(np.float32))
            await self._websocket.send(pcm.tobytes())

    async def clear(self) -> None:
        """Stop speaking by discarding all sent audio that has not been played yet."""
        await self._websocket.send(protocol.encode_message("audio.clear"))

    async def write(self, text: str) -> None:
        """Append `text` to the reply text. Turns mode scores it, and duplex mode only stores it."""
        await self._websocket.send(protocol.encode_message("text", text=text))


SessionHandler: TypeAlias = Callable[[Call], Awaitable[None]]
"""A coroutine function that handles one session."""


def serve(
    agent: SessionHandler | None,
    sample_rate: int,
    host: str,
    port: int,
    turns: SessionHandler | None = None,
) -> AbstractAsyncContextManager[server.Server]:
    """Return a WebSocket server as an async context manager.

    The server calls `agent` for each duplex session and `turns` for each session in turns mode.
    `sample_rate` is the rate of the agent's audio in Hz.
    """

    async def handle_connection(websocket: server.ServerConnection) -> None:
        with suppress(ConnectionClosed):
            session_start = json.loads(await websocket.recv())
            is_turns_mode = session_start["mode"] == protocol.SessionMode.TURNS
            if (handler := turns if is_turns_mode else agent) is None:
                raise NotImplementedError(
                    f"This agent does not serve {session_start['mode']} mode."
                )
            await websocket.send(protocol.encode_message("session.ready", sample_rate=sample_rate))
            call = Call(websocket, session_start["session_id"])
            await handler(call)
            # An agent that disconnects first fails a duplex sample. In turns mode, disconnecting
            # keeps the simulator from waiting for the reply timeout.
            if not is_turns_mode:
                async for _ in call:
                    pass

    return server.serve(
        handle_connection, host, port, compression=None, ping_interval=None, backlog=1024
    )


def run(
    agent: SessionHandler | None, sample_rate: int, turns: SessionHandler | None = None
) -> None:
    """Serve `agent` (duplex mode) and `turns` (turns mode) until the process is interrupted.

    The server listens on `$ARENA_HOST` (default 127.0.0.1) and `$ARENA_PORT` (default 8000).
    `sample_rate` is the rate of the agent's audio in Hz.
    """
    host = os.environ.get("ARENA_HOST", "127.0.0.1")
    port = int(os.environ.get("ARENA_PORT", protocol.DEFAULT_PORT))

    async def serve_forever() -> None:
        async with serve(agent, sample_rate, host, port, turns) as websocket_server:
            print(f"Listening on ws://{host}:{port}", flush=True)
            await websocket_server.serve_forever()

    with suppress(KeyboardInterrupt):
        asyncio.run(serve_forever())
