"""Serves a reference agent, for example with `python -m duplex_sim.agents polite`."""

import argparse
import dataclasses

from duplex_sim.agents import SAMPLE_RATE, create_reference_agent, reply_in_turns
from duplex_sim.agents.manners import MANNERS
from duplex_sim.sdk import run

parser = argparse.ArgumentParser(
    "python -m duplex_sim.agents", description="Serve a reference agent."
)
parser.add_argument("name", choices=MANNERS, help="The turn-taking policy.")
parser.add_argument(
    "--wait",
    type=float,
    metavar="SECONDS",
    help="The silence that the agent waits for before it answers.",
)
arguments = parser.parse_args()
policy = MANNERS[arguments.name]
if arguments.wait is not None:
    policy = dataclasses.replace(policy, wait_s=arguments.wait)
run(create_reference_agent(policy), SAMPLE_RATE, reply_in_turns)
