"""Reference agents. They take turns by audio level and always play the same recorded answer."""

import re
from functools import cache
from pathlib import Path

from duplex_sim.agents.manners import Action, TurnPolicy, TurnTaker
from duplex_sim.audio import Audio, read_audio
from duplex_sim.sdk import Call, SessionHandler

SAMPLE_RATE = 24_000
"""The sample rate of the recorded answer, in Hz."""

TURN_REPLY_S = 4
"""In turns mode, a spoken reply is this many seconds of the recorded answer."""


@cache
def answer() -> Audio:
    """Load the recorded answer, which is synthetic speech that is long enough to be interrupted."""
    return read_audio(Path(__file__).with_name("answer.flac"), SAMPLE_RATE)


def create_reference_agent(policy: TurnPolicy) -> SessionHandler:
    """Return a duplex session handler that plays the recorded answer according to `policy`."""
    speech = answer()

    async def handle_session(call: Call) -> None:
        turn_taker = TurnTaker(policy, answer_s=len(speech) / SAMPLE_RATE)
        async for frame in call:
            match turn_taker.hear(frame):
                case Action.ANSWER:
                    await call.say(speech)
                case Action.YIELD:
                    await call.clear()

    return handle_session


async def reply_in_turns(call: Call) -> None:
    """Reply to each turn with the first option of a multiple-choice question, or a fixed phrase.

    This agent understands nothing, so its score is a trivial baseline for a suite.
    """
    async for turn in call.turns():
        has_options = re.search(r"^A[.)] ", turn.text or "", re.MULTILINE)
        await call.write("The answer is A." if has_options else "I see. Please tell me more.")
        if turn.wants_audio:
            await call.say(answer()[: TURN_REPLY_S * SAMPLE_RATE])
