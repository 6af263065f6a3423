"""Enumerations of settings. The CLI imports this module at startup, so it must import quickly."""

from enum import StrEnum
from typing import Literal

type Mode = Literal["duplex", "turns"]
"""The protocol mode of one session."""

type Modes = Literal["duplex", "turns", "both"]
"""The protocol modes that the sessions of a run use."""


class Rules(StrEnum):
    """The rule set that turns a duplex recording into a verdict and latencies."""

    ARENA = "arena"
    HUMDIAL_2026 = "humdial-2026"


class Timing(StrEnum):
    """Whether an event is anchored to the start of the agent's answer or plays as recorded."""

    ANCHORED = "anchored"
    RECORDED = "recorded"
