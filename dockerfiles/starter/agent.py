"""A polite agent with a canned answer. Put your own system in place of `turns` and `answer`."""

from duplex_sim.agents import SAMPLE_RATE, answer, reply_in_turns
from duplex_sim.agents.manners import MANNERS, Action, TurnTaker
from duplex_sim.sdk import Call, run

# Load models here, before listening, so that the first session does not wait for them.
SPEECH = answer()


async def talk(call: Call) -> None:
    """One session. Slow work belongs in a task or a thread, so that this loop keeps listening."""
    turns = TurnTaker(MANNERS["polite"], answer_s=len(SPEECH) / SAMPLE_RATE)
    async for frame in call:
        action = turns.hear(frame)
        if action is Action.ANSWER:
            await call.say(SPEECH)
        elif action is Action.YIELD:
            await call.clear()


run(talk, SAMPLE_RATE, turns=reply_in_turns)
