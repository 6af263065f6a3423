"""The position of a duplex session's event relative to the agent's answer."""

from dataclasses import dataclass

import numpy as np

from duplex_sim.audio import SAMPLE_RATE_HZ, Pcm

ANSWER_TIMEOUT_S = 10.0
"""If the agent has not answered this long after the prompt, an anchored event plays anyway."""

MAX_EVENT_DELAY_S = 2 * ANSWER_TIMEOUT_S
"""An upper bound on the delay of an anchored event.

Background noise is generated this much longer than the user's audio, so that it never repeats.
"""


@dataclass(frozen=True)
class Anchor:
    """Describes how to move an event to a fixed offset into the agent's answer.

    The event is the user's interruption or other speech under test. All times except `offset_s` are
    positions in the dataset's audio file.
    """

    prompt_end_s: float
    """The end of the user's speech that the agent should answer."""
    hold_s: float
    """The position at which playback pauses. Silence follows until the event is due."""
    resume_s: float
    """The position at which playback resumes, just before the event's speech."""
    event_s: float
    """The start of the event's speech."""
    offset_s: float
    """The time from the start of the agent's answer to the start of the event's speech."""

    @property
    def unanswered_shift_s(self) -> float:
        """How much later the event is played than in the file, if the agent never answers."""
        return self.prompt_end_s + ANSWER_TIMEOUT_S - self.event_s

    def shift_event(self, pcm: Pcm, shift_s: float) -> Pcm:
        """Return `pcm` with the event, and all audio after it, moved later by `shift_s`."""
        source_index = round(self.resume_s * SAMPLE_RATE_HZ)
        target_index = source_index + round(shift_s * SAMPLE_RATE_HZ)
        prefix = pcm[: min(round(self.hold_s * SAMPLE_RATE_HZ), target_index)]
        return np.concatenate(
            [prefix, np.zeros(target_index - len(prefix), "<i2"), pcm[source_index:]]
        )
