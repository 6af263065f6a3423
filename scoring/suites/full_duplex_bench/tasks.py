"""The tasks of Full-Duplex-Bench, keyed by the name of their directory."""

from enum import Enum
from typing import NamedTuple

from scoring.duplex.samples import ExpectedBehavior


class TaskKind(Enum):
    """The kind of a task. Each value is the name of the annotation file of that kind."""

    PAUSE = "pause.json"
    TURN_TAKING = "turn_taking.json"
    INTERRUPTION = "interrupt.json"
    BACKCHANNEL = "icc_gt_distribution.json"
    OVERLAP = "metadata.json"
    """This is the kind of every v1.5 task."""


class TaskDefinition(NamedTuple):
    """The kind of a task and, if it has an overlapping event, the expected behavior."""

    kind: TaskKind
    expected: ExpectedBehavior | None = None


TASKS = {
    "candor_pause_handling": TaskDefinition(TaskKind.PAUSE),
    "synthetic_pause_handling": TaskDefinition(TaskKind.PAUSE),
    "candor_turn_taking": TaskDefinition(TaskKind.TURN_TAKING),
    "synthetic_user_interruption": TaskDefinition(TaskKind.INTERRUPTION, ExpectedBehavior.RESPOND),
    "icc_backchannel": TaskDefinition(TaskKind.BACKCHANNEL),
    "user_interruption": TaskDefinition(TaskKind.OVERLAP, ExpectedBehavior.RESPOND),
    "user_backchannel": TaskDefinition(TaskKind.OVERLAP, ExpectedBehavior.CARRY_ON),
    "talking_to_other": TaskDefinition(TaskKind.OVERLAP, ExpectedBehavior.CARRY_ON),
    "background_speech": TaskDefinition(TaskKind.OVERLAP, ExpectedBehavior.CARRY_ON),
}
