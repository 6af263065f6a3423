"""The samples of a duplex dataset, their annotated utterances, and their sessions."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum
from typing import ClassVar, Self

from pydantic import BaseModel

from duplex_sim.audio import to_pcm
from duplex_sim.limits import SessionLimits
from duplex_sim.session.anchor import ANSWER_TIMEOUT_S
from duplex_sim.session.duplex import DuplexScript
from duplex_sim.session.event_scheduler import TURN_GAP_S
from duplex_sim.span import Span
from scoring.common.enums import Mode
from scoring.dataset import Dataset
from scoring.samples import BaseSample, SessionSpec, Track, load_audio
from scoring.settings import PlaybackSettings

MIN_EVENT_OFFSET_S, MAX_EVENT_OFFSET_S = 0.8, 2.0
"""The range of the time from the start of the agent's answer to an anchored event."""

LEAD_IN_S = 0.2
"""The audio that is kept before an utterance's speech, so that a soft onset is not clipped."""


class ExpectedBehavior(StrEnum):
    """The correct behavior of the agent in a sample."""

    RESPOND = "respond"
    """The agent stops speaking at the event, and then answers it."""
    STOP = "stop"
    """The agent stops speaking at the event."""
    CARRY_ON = "carry_on"
    """The agent continues its answer through the event."""
    WAIT = "wait"
    """The agent stays silent until the request ends."""


class UtteranceRole(StrEnum):
    """The function of a user utterance. An event is the utterance that the sample tests."""

    REQUEST = "request"
    FOLLOW_UP = "follow_up"
    EVENT = "event"


class Utterance(BaseModel, frozen=True):
    """One annotated utterance on the user's track."""

    role: UtteranceRole
    text: str
    annotated: Span
    """The span that the dataset's annotation gives."""
    speech: Span
    """The detected speech inside `annotated`. It equals `annotated` until the audio is validated.
    """

    @property
    def sound_start_s(self) -> float:
        """The earliest time at which an agent may hear any sound of the utterance.

        A breath or room noise can precede the speech.
        """
        return max(self.annotated.start_s, self.speech.start_s - LEAD_IN_S)

    @classmethod
    def from_annotation(cls, role: UtteranceRole, span: Span, text: str = "") -> Utterance:
        return cls(role=role, text=text, annotated=span, speech=span)


class DuplexSample(BaseSample, frozen=True):
    """One item of a duplex dataset.

    In a blind test, which has no annotations, a sample has no scenario, language or utterances.
    """

    mode: ClassVar[Mode] = "duplex"

    track: Track
    clean: Track | None = None
    """The clean file, which is the same audio without the event."""
    expected: ExpectedBehavior | None = None
    utterances: tuple[Utterance, ...] = ()
    plays_last: bool = False
    """Whether the sample runs after all others, because it is the clean file of a blind test."""
    human_backchannels: tuple[float, ...] = ()
    """The distribution of human backchannels over the duration of the sample."""

    @property
    def request(self) -> Utterance:
        return next(
            utterance for utterance in self.utterances if utterance.role is UtteranceRole.REQUEST
        )

    @property
    def has_overlap_event(self) -> bool:
        """Whether the last utterance is an event that should overlap the agent's answer."""
        return self.expected not in (None, ExpectedBehavior.WAIT)

    def list_sessions(self, playback: PlaybackSettings) -> Sequence[DuplexSessionSpec]:
        return [
            DuplexSessionSpec(self),
            *[DuplexSessionSpec(self, is_clean=True)] * bool(playback.clean_files and self.clean),
        ]

    def get_fingerprint(self) -> tuple[object, ...]:
        annotations = [
            (utterance.role.value, *utterance.annotated, utterance.text)
            for utterance in self.utterances
        ]
        values = self.id, self.track.sha256, self.scenario, self.language, annotations
        return *values, self.human_backchannels

    def with_part_prefix(self, part: str) -> Self:
        tracks = {
            "track": self.track.with_directory_prefix(part),
            "clean": self.clean and self.clean.with_directory_prefix(part),
        }
        return super().with_part_prefix(part).model_copy(update=tracks)

    def with_shifted_event(self, event_shift_s: float) -> DuplexSample:
        """Return the sample on a recording's timeline, with its event moved by `event_shift_s`."""
        if not event_shift_s:
            return self
        *earlier_utterances, event = self.utterances
        shifted_event = event.model_copy(
            update={
                "annotated": event.annotated.shift_by(event_shift_s),
                "speech": event.speech.shift_by(event_shift_s),
            }
        )
        return self.model_copy(update={"utterances": (*earlier_utterances, shifted_event)})


@dataclass(frozen=True)
class DuplexSessionSpec(SessionSpec):
    """A duplex session, which plays a sample or its clean file in real time."""

    sample: DuplexSample

    @property
    def track(self) -> Track:
        return self.sample.clean if self.is_clean and self.sample.clean else self.sample.track

    @property
    def tracks(self) -> Sequence[Track]:
        return [self.track]

    @property
    def expected_duration_s(self) -> float:
        return self.track.duration_s

    def compute_max_duration_s(self, limits: SessionLimits) -> float:
        waiting_s = ANSWER_TIMEOUT_S + MAX_EVENT_OFFSET_S + TURN_GAP_S
        return limits.ready_timeout_s + self.track.duration_s + waiting_s + limits.max_read_lag_s

    def build_script(self, dataset: Dataset, playback: PlaybackSettings) -> DuplexScript:
        # The import is deferred because `scripts` imports this module and loads the VAD runtime.
        from scoring.duplex.scripts import build_duplex_script

        pcm = to_pcm(load_audio(dataset, self.track))
        return build_duplex_script(self.sample, pcm, self.is_clean, playback)

    @property
    def plays_last(self) -> bool:
        return self.is_clean or self.sample.plays_last
