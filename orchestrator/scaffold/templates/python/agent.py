"""A voice agent for Duplex Arena. Put your own system in `generate_reply`."""

import asyncio
from collections.abc import AsyncIterator
from pathlib import Path

import numpy as np
import soundfile

from duplex_sim.sdk import Call, run

SAMPLE_RATE_HZ = 24_000  # This is the rate of the agent's audio. The user's audio is 16 kHz.
FRAME_S = 0.02

# A frame whose RMS level is above this value counts as speech.
MIN_SPEECH_LEVEL = 0.009
# The agent answers after this much silence. A lower value is faster, but interrupts hesitations.
WAIT_S = 1.0
# The agent stops after this much overlapping speech. A lower value also stops at a backchannel.
YIELD_S = 0.8

# Load models here, before the server listens, so that no session waits for them.
ANSWER_AUDIO, _ = soundfile.read(Path(__file__).with_name("answer.wav"), dtype="float32")


async def generate_reply(
    user_audio: np.ndarray, user_text: str | None, wants_audio: bool
) -> AsyncIterator[str | np.ndarray]:
    """Yield the reply as chunks of text and of mono float audio.

    Run slow calls with `asyncio.to_thread`, so that the agent continues to receive audio.
    """
    yield "This is a recorded answer."
    if wants_audio:
        for start in range(0, len(ANSWER_AUDIO), SAMPLE_RATE_HZ):
            yield ANSWER_AUDIO[start : start + SAMPLE_RATE_HZ]


async def handle_duplex_session(call: Call) -> None:
    """Decide when to speak and when to stop, while the user's audio arrives continuously."""
    now_s = speech_start_s = speech_end_s = playback_end_s = 0.0
    utterance_frames: list[np.ndarray] = []
    reply_task: asyncio.Task[None] | None = None

    async def send_reply(user_audio: np.ndarray) -> None:
        nonlocal playback_end_s
        async for chunk in generate_reply(user_audio, None, wants_audio=True):
            if isinstance(chunk, str):
                await call.write(chunk)
            else:
                playback_end_s = max(playback_end_s, now_s) + len(chunk) / SAMPLE_RATE_HZ
                await call.say(chunk)

    async with asyncio.TaskGroup() as tasks:
        async for frame in call:
            now_s += FRAME_S
            if frame.std() > MIN_SPEECH_LEVEL:
                speech_start_s = speech_start_s if utterance_frames else now_s
                speech_end_s = now_s
            elif not utterance_frames:
                continue
            utterance_frames.append(frame)
            if reply_task and (not reply_task.done() or now_s < playback_end_s):
                if speech_end_s - speech_start_s >= YIELD_S:
                    reply_task.cancel()
                    reply_task, playback_end_s = None, now_s
                    await call.clear()
                elif now_s - speech_end_s >= WAIT_S:
                    utterance_frames.clear()  # The utterance was too short for an interruption.
            elif now_s - speech_end_s >= WAIT_S:
                # The reply runs in a task, so that this loop can detect an interruption.
                reply_task = tasks.create_task(send_reply(np.concatenate(utterance_frames)))
                utterance_frames.clear()
        if reply_task:
            reply_task.cancel()


async def handle_turns_session(call: Call) -> None:
    """Send one reply to each complete user turn."""
    async for turn in call.turns():
        async for chunk in generate_reply(turn.audio, turn.text, turn.wants_audio):
            await (call.write(chunk) if isinstance(chunk, str) else call.say(chunk))


if __name__ == "__main__":
    run(handle_duplex_session, SAMPLE_RATE_HZ, turns=handle_turns_session)
