"""Coalesces all ticks that are due in the same millisecond into one timer.

An event loop timer costs more than sending a frame, and each of hundreds of sessions would need 50
timers per second.
"""

import asyncio
import math
import time
from dataclasses import dataclass
from typing import Protocol
from weakref import WeakValueDictionary

from duplex_sim.protocol import FRAME_S

FRAME_MS = round(1000 * FRAME_S)

HALF_TIMER_STEP_S = 0.0005
"""uvloop rounds a delay to the nearest millisecond. Adding this value makes it round up."""


class TickTarget(Protocol):
    def tick(self) -> bool:
        """Return True to request another tick one frame later, which cannot be cancelled."""


@dataclass(frozen=True, slots=True)
class _TickGroup:
    """The timer of one millisecond, and the ordered set of targets that it ticks."""

    timer: asyncio.TimerHandle
    targets: dict[TickTarget, None]


class TickScheduler:
    """Calls `tick` on its targets at scheduled times, with one timer per millisecond."""

    def __init__(self) -> None:
        self._groups: dict[int, _TickGroup] = {}

    def schedule_tick(self, deadline: float, target: TickTarget) -> int:
        """Schedule a tick of `target` at the monotonic time `deadline`.

        Return the millisecond of the tick, which `cancel_tick` needs.
        """
        millisecond = math.ceil(deadline * 1000)
        self._get_or_create_group(millisecond).targets[target] = None
        return millisecond

    def cancel_tick(self, millisecond: int, target: TickTarget) -> None:
        if group := self._groups.get(millisecond):
            group.targets.pop(target, None)
            if not group.targets:
                self._groups.pop(millisecond).timer.cancel()

    def _get_or_create_group(self, millisecond: int) -> _TickGroup:
        if (group := self._groups.get(millisecond)) is None:
            delay_s = millisecond / 1000 - time.monotonic() + HALF_TIMER_STEP_S
            timer = asyncio.get_running_loop().call_later(delay_s, self._run_due_ticks, millisecond)
            group = self._groups[millisecond] = _TickGroup(timer, {})
        return group

    def _run_due_ticks(self, millisecond: int) -> None:
        if repeating_targets := {
            target: None for target in self._groups.pop(millisecond).targets if target.tick()
        }:
            self._get_or_create_group(millisecond + FRAME_MS).targets.update(repeating_targets)


_SCHEDULERS: WeakValueDictionary[asyncio.AbstractEventLoop, TickScheduler] = WeakValueDictionary()


def get_tick_scheduler(loop: asyncio.AbstractEventLoop) -> TickScheduler:
    """Return the scheduler that all sessions on `loop` share."""
    return _SCHEDULERS.setdefault(loop, TickScheduler())
