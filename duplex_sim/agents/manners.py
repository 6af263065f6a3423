"""The turn-taking policies of the reference agents, applied frame by frame."""

import math
from collections import deque
from dataclasses import dataclass
from enum import Enum, auto

from duplex_sim.audio import Audio
from duplex_sim.protocol import FRAME_S

MIN_SPEECH_POWER = 10 ** (-52 / 10)
"""The power of -52 dBFS. A quieter frame never counts as speech."""

MIN_SPEECH_TO_NOISE_RATIO = 10 ** (9 / 10)
"""A frame counts as speech if its power is 9 dB above the noise floor."""

NOISE_WINDOW_FRAMES = 150
"""The noise floor is the minimum frame power of the last 3 s."""

MAX_UTTERANCE_GAP_S = 0.8
"""Speech frames that are at most this far apart belong to the same utterance."""


@dataclass(frozen=True)
class TurnPolicy:
    """The two thresholds that decide when an agent starts and stops speaking."""

    wait_s: float
    """The silence after the user's speech that triggers an answer."""
    yield_after_s: float
    """How long the user must speak over an answer before the agent stops."""


MANNERS = {
    # Most hesitations are shorter than `wait_s`, and a backchannel such as "uh-huh" is shorter than
    # `yield_after_s`.
    "polite": TurnPolicy(wait_s=1.3, yield_after_s=1.0),
    "jumpy": TurnPolicy(wait_s=0.4, yield_after_s=0.0),
    "stubborn": TurnPolicy(wait_s=1.3, yield_after_s=math.inf),
}
"""The turn-taking policy of each reference agent, by name."""


class Action(Enum):
    """What the agent should do after a frame: start its answer, or stop speaking."""

    ANSWER = auto()
    YIELD = auto()


class TurnTaker:
    """Applies the turn-taking policy `manners` to the user's audio.

    `answer_s` is the duration of the agent's answer. Time is measured by counting frames, not with
    a clock.
    """

    def __init__(self, manners: TurnPolicy, answer_s: float) -> None:
        self._policy = manners
        self._answer_s = answer_s
        self._recent_powers = deque([0.0], maxlen=NOISE_WINDOW_FRAMES)
        self._now_s = 0.0
        self._utterance_start_s = 0.0
        self._last_speech_s = -math.inf
        self._answer_end_s = 0.0
        self._is_answer_pending = False

    def hear(self, frame: Audio) -> Action | None:
        """Process the user's next 20 ms `frame`, and return the action to take, if any."""
        self._now_s += FRAME_S
        power = float(frame @ frame) / len(frame)
        self._recent_powers.append(power)
        if power > MIN_SPEECH_POWER and power > MIN_SPEECH_TO_NOISE_RATIO * min(
            self._recent_powers
        ):
            return self._process_speech_frame()
        if self._is_answer_pending and self._now_s - self._last_speech_s >= self._policy.wait_s:
            self._is_answer_pending = False
            self._answer_end_s = self._now_s + self._answer_s
            return Action.ANSWER
        return None

    def _process_speech_frame(self) -> Action | None:
        if self._now_s - self._last_speech_s > MAX_UTTERANCE_GAP_S:
            self._utterance_start_s = self._now_s - FRAME_S
        self._last_speech_s = self._now_s
        if self._now_s >= self._answer_end_s:
            self._is_answer_pending = True
        elif self._now_s - self._utterance_start_s >= self._policy.yield_after_s:
            self._answer_end_s, self._is_answer_pending = self._now_s, True
            return Action.YIELD
        return None
