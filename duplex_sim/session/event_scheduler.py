"""Chooses the start time of an anchored event while the session runs."""

from duplex_sim.protocol import FRAME_S
from duplex_sim.session.anchor import ANSWER_TIMEOUT_S, Anchor
from duplex_sim.session.onset import WINDOW_FRAMES, OnsetDetector
from duplex_sim.session.playout import Playout

TURN_GAP_S = 1.0
"""A longer silence ends the agent's turn. Real systems pause for up to 0.9 s between sentences."""

MAX_INTRAWORD_SILENCE_S = 0.15
"""The agent still counts as speaking after a silence of this length, which is longer than the
silence inside a word."""


class EventScheduler:
    """Schedules an event at its offset into the agent's answer, delaying it while the agent is
    silent.

    An event that is due during a pause therefore starts after the pause, and a filler such as "hmm"
    is not mistaken for the answer.
    """

    def __init__(self, anchor: Anchor) -> None:
        self._anchor = anchor
        self._detector = OnsetDetector()
        self._answer_start_s: float | None = None
        self._answer_deadline_s = anchor.prompt_end_s + ANSWER_TIMEOUT_S
        self.latest_start_s = self._answer_deadline_s + anchor.offset_s + TURN_GAP_S
        """The latest session time at which the event's speech can start."""

    def get_earliest_decision_s(self, now_s: float) -> float:
        """Return a time before which `process_frame` returns None, whatever the agent does."""
        anchor = self._anchor
        answer_start_s = self._answer_start_s
        if answer_start_s is None:
            answer_start_s = max(now_s - WINDOW_FRAMES * FRAME_S, anchor.prompt_end_s - FRAME_S)
        due_s = min(answer_start_s + anchor.offset_s, self._answer_deadline_s)
        return due_s - (anchor.event_s - anchor.resume_s) - FRAME_S

    def process_frame(self, playout: Playout, now_s: float) -> float | None:
        """Analyze the frame of `playout` that ends at `now_s`. Call this method for every frame.

        Return the start time of the event's speech once it is decided, and None before that.
        """
        anchor, detector = self._anchor, self._detector
        if now_s <= anchor.prompt_end_s:
            return None
        onset_s = detector.process_frame(playout.get_pcm(now_s - FRAME_S, now_s), now_s)
        silence_s = now_s - detector.last_speech_s
        if silence_s > TURN_GAP_S:
            self._answer_start_s = None
        if self._answer_start_s is None:
            self._answer_start_s = onset_s
        earliest_s = now_s + anchor.event_s - anchor.resume_s
        due_s = (
            self._answer_deadline_s
            if self._answer_start_s is None
            else self._answer_start_s + anchor.offset_s
        )
        due_s = min(due_s, self.latest_start_s)
        if earliest_s + FRAME_S <= due_s:
            return None
        is_speaking = silence_s <= MAX_INTRAWORD_SILENCE_S or playout.has_sound_queued(earliest_s)
        if (
            is_speaking
            or self._answer_start_s is None
            or earliest_s + FRAME_S > self.latest_start_s
        ):
            return max(due_s, earliest_s)
        return None
