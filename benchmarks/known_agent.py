"""An agent that starts and stops recorded speech at known times.

Usage: python -m benchmarks.known_agent DIRECTORY ADDRESS STREAMS

The agent reports those times as its reply text, and writes the lateness of each received frame to
DIRECTORY/late_s. It uses the sans-I/O WebSocket protocol directly, so that one core serves hundreds
of sessions.

ADDRESS is a TCP port or the path of a Unix socket. If STREAMS is "True", the agent streams each
reply in real time instead of sending all of it at once.
"""

import asyncio
import gc
import json
import random
import sys
import time
from functools import partial
from itertools import count
from pathlib import Path
from typing import BinaryIO

import numpy as np
import uvloop
from websockets.frames import Frame, Opcode
from websockets.protocol import State
from websockets.server import ServerProtocol

from duplex_sim import protocol
from duplex_sim.audio import SAMPLE_RATE_HZ, Audio, resample, to_pcm
from duplex_sim.protocol import FRAME_BYTES, FRAME_S
from duplex_sim.sdk import CHUNK_SAMPLES

AGENT_SAMPLE_RATE_HZ = 24_000
REPLY_S = 6
MIN_RELATIVE_AMPLITUDE = 0.01
"""A clip starts and ends at its first and last samples that are within 40 dB of its peak."""

ANSWER_FRAMES = 260, 290
"""The range of frames in which the answer starts. The user's request ends at frame 250."""
STOP_DELAY_FRAMES = 10, 30
"""The range of frame counts from the start of the event until the agent stops."""
RESPONSE_DELAY_FRAMES = 55, 70
"""The range of frame counts from the end of the event until the agent responds."""

STEP_FRAMES = 4
STEP_BYTES = round(2 * AGENT_SAMPLE_RATE_HZ * STEP_FRAMES * FRAME_S)
"""The size of one streaming step: 80 ms of audio, which Moshi also sends at a time.

In streaming mode, the agent sends each step one step before it is played.
"""

SILENT_FRAME = bytes(FRAME_BYTES)
SEEDS = count()


def find_audible_indices(clip: Audio) -> np.ndarray:
    return np.flatnonzero(np.abs(clip) > MIN_RELATIVE_AMPLITUDE * np.abs(clip).max())


class KnownTimingSession(asyncio.Protocol):
    def __init__(
        self, replies: list[tuple[bytes, np.ndarray]], streams: bool, lateness_file: BinaryIO
    ) -> None:
        self.streams, self.lateness_file, self.sent_bytes = (
            streams,
            lateness_file,
            len(replies[0][0]),
        )
        rng = random.Random(next(SEEDS))
        self.reply, self.audible_s = rng.choice(replies)
        self.answer_frame = rng.randrange(*ANSWER_FRAMES)
        self.stop_delay_frames = rng.randrange(*STOP_DELAY_FRAMES)
        self.response_delay_frames = rng.randrange(*RESPONSE_DELAY_FRAMES)
        self.stop_frame = self.response_frame = self.ready_at = 0
        self.arrival_times: list[float] = []
        self.websocket = ServerProtocol()

    def connection_made(self, transport) -> None:
        self.transport = transport

    def connection_lost(self, error: Exception | None) -> None:
        deadlines = self.ready_at + FRAME_S * np.arange(1, len(self.arrival_times) + 1)
        self.lateness_file.write((self.arrival_times - deadlines).tobytes())

    def data_received(self, data: bytes) -> None:
        now = time.monotonic()
        self.websocket.receive_data(data)
        for event in self.websocket.events_received():
            if not isinstance(event, Frame):
                self.websocket.send_response(self.websocket.accept(event))
            elif event.opcode is Opcode.BINARY:
                self.arrival_times.append(now)
                # The same socket read may have contained the close frame.
                if self.websocket.state is State.OPEN:
                    self.process_frame(len(self.arrival_times), event.data)
            elif event.opcode is Opcode.TEXT and not self.ready_at:
                self.send("session.ready", sample_rate=AGENT_SAMPLE_RATE_HZ)
                self.ready_at = time.monotonic()
        for output in self.websocket.data_to_send():
            self.transport.write(output) if output else self.transport.close()

    def process_frame(self, frame_number: int, pcm: bytes) -> None:
        if frame_number > self.answer_frame and pcm != SILENT_FRAME:
            self.stop_frame = self.stop_frame or frame_number + self.stop_delay_frames
            self.response_frame = frame_number + self.response_delay_frames
        if frame_number == self.stop_frame:
            self.send("audio.clear")
            self.sent_bytes = len(self.reply)
        if frame_number == self.answer_frame or frame_number == self.response_frame:
            self.sent_bytes = 0
            self.send_reply_audio(2 * STEP_BYTES if self.streams else len(self.reply))
        elif self.streams and frame_number % STEP_FRAMES == 0:
            self.send_reply_audio(STEP_BYTES)
        if frame_number == self.response_frame:
            self.report_true_times()

    def send_reply_audio(self, byte_count: int) -> None:
        chunk = self.reply[self.sent_bytes : self.sent_bytes + byte_count]
        self.sent_bytes += len(chunk)
        for start in range(0, len(chunk), 2 * CHUNK_SAMPLES):
            self.websocket.send_binary(chunk[start : start + 2 * CHUNK_SAMPLES])

    def report_true_times(self) -> None:
        """Send the true times of the agent's speech as its reply text.

        `onset_s` is the start of the first answer, and `cut_s` is its last audible sample before
        the agent sent `audio.clear` at `clear_s`. `response_s` is the start of the response to the
        event.
        """
        onset_s, clear_s = self.answer_frame * FRAME_S, self.stop_frame * FRAME_S
        last_index = np.searchsorted(self.audible_s, clear_s - onset_s) - 1
        true_times = {
            "onset_s": onset_s + self.audible_s[0],
            "cut_s": onset_s + self.audible_s[last_index],
            "clear_s": clear_s,
            "response_s": self.response_frame * FRAME_S + self.audible_s[0],
        }
        self.send("text", text=json.dumps(true_times))

    def send(self, message_type: str, **fields: object) -> None:
        self.websocket.send_text(protocol.encode_message(message_type, **fields).encode())


async def serve(work_directory: Path, address: str, streams: bool, lateness_file: BinaryIO) -> None:
    clips = [
        resample(clip, SAMPLE_RATE_HZ, AGENT_SAMPLE_RATE_HZ)
        for clip in np.load(work_directory / "voices.npz").values()
    ]
    long_clips = [np.resize(clip, REPLY_S * AGENT_SAMPLE_RATE_HZ) for clip in clips]
    replies = [
        (to_pcm(clip).tobytes(), find_audible_indices(clip) / AGENT_SAMPLE_RATE_HZ)
        for clip in long_clips
    ]
    create_session = partial(KnownTimingSession, replies, streams, lateness_file)
    gc.freeze()
    loop = asyncio.get_running_loop()
    if address.isdigit():
        server = await loop.create_server(create_session, "127.0.0.1", int(address))
    else:
        server = await loop.create_unix_server(create_session, address)
    print("Listening", flush=True)
    await server.serve_forever()


if __name__ == "__main__":
    work_directory = Path(sys.argv[1])
    with (work_directory / "late_s").open("wb", buffering=0) as lateness_file:
        uvloop.run(serve(work_directory, sys.argv[2], sys.argv[3] == "True", lateness_file))
