"""One session of the baseline agent, in either mode.

In duplex mode, the main loop only processes the user's audio. Replies are generated in concurrent
tasks.
"""

import asyncio
import logging
import re
from collections import deque
from collections.abc import AsyncGenerator
from contextlib import aclosing
from pathlib import Path

import numpy as np
from websockets.exceptions import ConnectionClosed

from duplex_sim.agents.baseline.models import TTS_SAMPLE_RATE_HZ, CascadeModels, ChatMessage
from duplex_sim.agents.baseline.turn_taking import TurnTakingAction, TurnTakingStateMachine
from duplex_sim.audio import Audio
from duplex_sim.protocol import FRAME_S
from duplex_sim.sdk import Call

logger = logging.getLogger(__name__)

PROMPT = Path(__file__).with_name("prompt.txt").read_text(encoding="utf-8")
MAX_HISTORY_TURNS = 12
MAX_UTTERANCE_S = 60
PRE_ROLL_S = 0.3
"""An utterance includes this much earlier audio, because the VAD triggers after speech starts."""
MAX_QUEUED_SPEECH_S = 6.0
"""Generation pauses while more speech than this is queued, because the user may interrupt it."""
PHRASE_PATTERN = re.compile(
    r".*?(?:[^\d][.!?]+\s|[。！？\n])|.{30,}?(?:[,;:]\s|[，；：])", re.DOTALL
)
"""Matches a sentence or, if none is complete, a long clause. A digit followed by a full stop does
not end a sentence, because it may number a list item."""


async def iter_phrases(pieces: AsyncGenerator[str, None]) -> AsyncGenerator[str, None]:
    """Regroup the streamed text `pieces` into phrases that can each be synthesized separately."""
    text = ""
    async with aclosing(pieces):
        async for piece in pieces:
            text += piece
            while phrase := PHRASE_PATTERN.match(text):
                text = text[phrase.end() :]
                yield phrase[0]
    if text:
        yield text


class Conversation:
    """Connects the session `call` to `models`, and keeps the dialogue history."""

    def __init__(self, call: Call, models: CascadeModels) -> None:
        self._call = call
        self._models = models
        self._history: deque[tuple[str, list[tuple[float, str]]]] = deque(maxlen=MAX_HISTORY_TURNS)
        """For each turn, the user's transcript and each reply phrase with its playback start
        time."""
        self._turn_state = TurnTakingStateMachine()
        self._now_s = 0.0
        """The session time, measured as the duration of the audio received so far."""
        self._frames: deque[Audio] = deque(maxlen=round(MAX_UTTERANCE_S / FRAME_S))
        self._tasks = asyncio.TaskGroup()
        self._draft_task: asyncio.Task[None] | None = None
        """The task that generates the next reply, before any of that reply is spoken."""
        self._answer_task: asyncio.Task[None] | None = None
        """The task of the reply that is being spoken. `_begin_answer` moves `_draft_task` here."""
        self._may_speak = asyncio.Event()
        self._frame_received = asyncio.Event()

    async def run_turns_session(self) -> None:
        async for turn in self._call.turns():
            transcript = await self._transcribe(turn.audio) if len(turn.audio) else ""
            user_text = f"{transcript}\n\n{turn.text or ''}".strip()
            reply_phrases = []
            async with aclosing(self._generate_reply(user_text)) as reply:
                async for phrase in reply:
                    reply_phrases.append((0.0, phrase))
                    await self._call.write(phrase)
                    if turn.wants_audio:
                        await self._call.say(await self._models.synthesize(phrase))
            self._history.append((user_text, reply_phrases))

    async def run_duplex_session(self) -> None:
        try:
            async with self._tasks:
                await self._process_frames()
                _cancel_task(self._draft_task)
                _cancel_task(self._answer_task)
        except* ConnectionClosed:
            logger.info("The simulator closed the connection of session %s.", self._call.session_id)

    async def _process_frames(self) -> None:
        is_voiced = self._models.create_vad()
        async for frame in self._call:
            self._now_s += FRAME_S
            self._frames.append(frame)
            self._frame_received.set()
            match self._turn_state.process_frame(self._now_s, is_voiced(frame)):
                case TurnTakingAction.DRAFT:
                    self._draft_task = self._tasks.create_task(
                        self._respond(self._get_utterance_audio())
                    )
                case TurnTakingAction.DISCARD:
                    self._may_speak.clear()
                    _cancel_task(self._draft_task)
                case TurnTakingAction.YIELD:
                    await self._stop_speaking()
                case TurnTakingAction.SPEAK:
                    self._may_speak.set()

    async def _respond(self, utterance: Audio) -> None:
        """Transcribe `utterance`, draft a reply, and speak it once the user's turn has ended."""
        transcript = await self._transcribe(utterance)
        match self._turn_state.process_transcript(self._now_s, transcript):
            case TurnTakingAction.DISCARD:
                return
            case TurnTakingAction.YIELD:
                await self._stop_speaking()
        reply_phrases: list[tuple[float, str]] = []
        async with aclosing(self._generate_reply(transcript)) as reply:
            async for phrase in reply:
                speech = await self._models.synthesize(phrase)
                if not reply_phrases:
                    await self._begin_answer()
                    self._history.append((transcript, reply_phrases))
                reply_phrases.append(
                    (
                        self._turn_state.queue_audio(self._now_s, len(speech) / TTS_SAMPLE_RATE_HZ),
                        phrase,
                    )
                )
                await self._call.say(speech)
                await self._call.write(phrase)
                while self._turn_state.playing_until_s - self._now_s > MAX_QUEUED_SPEECH_S:
                    self._frame_received.clear()
                    await self._frame_received.wait()
        if not reply_phrases:
            await self._begin_answer()
        self._turn_state.end_answer()

    async def _begin_answer(self) -> None:
        """Wait for the end of the user's turn, and promote the draft to the current answer."""
        await self._may_speak.wait()
        self._may_speak.clear()
        self._answer_task, self._draft_task = self._draft_task, None
        self._turn_state.begin_answer()

    async def _stop_speaking(self) -> None:
        """Cancel the current answer and discard its audio that has not been played."""
        _cancel_task(self._answer_task)
        # The history keeps only the phrases that the user has started to hear.
        _, reply_phrases = self._history[-1]
        reply_phrases[:] = [
            (start_s, phrase) for start_s, phrase in reply_phrases if start_s <= self._now_s
        ]
        await self._call.clear()

    def _get_utterance_audio(self) -> Audio:
        frame_count = round(
            (self._now_s - self._turn_state.utterance_start_s + PRE_ROLL_S) / FRAME_S
        )
        return np.concatenate(list(self._frames)[-frame_count:])

    async def _transcribe(self, audio: Audio) -> str:
        transcript = await self._models.transcribe(audio)
        logger.info("%s transcript: %s", self._call.session_id, transcript)
        return transcript

    def _generate_reply(self, user_text: str) -> AsyncGenerator[str, None]:
        messages: list[ChatMessage] = [{"role": "system", "content": PROMPT}]
        for earlier_user_text, reply_phrases in self._history:
            messages.append({"role": "user", "content": earlier_user_text})
            messages.append(
                {"role": "assistant", "content": "".join(text for _, text in reply_phrases)}
            )
        return iter_phrases(
            self._models.generate_reply([*messages, {"role": "user", "content": user_text}])
        )


def _cancel_task(task: "asyncio.Task[None] | None") -> None:
    if task:
        task.cancel()
