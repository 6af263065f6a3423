"""Sends a duplex session's frames at their deadlines and records the lateness of each.

Frames are prepared in batches. With hundreds of sessions, CPU cache misses dominate the cost of
sending a frame, so this module accesses as few objects as possible.
"""

import math
from array import array

from duplex_sim.protocol import FRAME_S
from duplex_sim.session.base import MessageSender

MAX_TIMER_JITTER_S = 0.002
"""Lateness up to this value is normal timer jitter, and is never attributed to the agent."""


class Pacer:
    """Holds a session's prepared frames, its next deadline and its lateness measurements."""

    __slots__ = ("_sender", "deadline", "lateness_s", "prepared_frames")

    def __init__(self, sender: MessageSender) -> None:
        self.deadline = math.inf
        self.lateness_s = array("d")
        self.prepared_frames: list[bytes] = []
        """The frames from `MessageSender.prepare_frame`, in reverse order of sending."""
        self._sender = sender

    def send_next_frame(self, now: float) -> None:
        """Send the next prepared frame. Deadlines are absolute, so lateness does not accumulate."""
        self.record_lateness(now)
        self._sender.send_prepared(self.prepared_frames.pop())
        self.deadline += FRAME_S

    def record_lateness(self, now: float) -> None:
        """Append `now - deadline` to `lateness_s`.

        Above `MAX_TIMER_JITTER_S`, subtract the CPU time spent receiving the agent's messages.
        """
        late_s = now - self.deadline
        if late_s > MAX_TIMER_JITTER_S:
            late_s = max(0.0, late_s - self._sender.get_receive_cpu_time_s(self.deadline))
        self.lateness_s.append(late_s)
