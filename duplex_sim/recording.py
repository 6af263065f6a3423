"""The recording of a session: both audio tracks, the event log and the timing statistics."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, Self

import numpy as np
import soundfile
from pydantic import BaseModel, ValidationError

from duplex_sim.atomic_write import write_text_atomically
from duplex_sim.audio import (
    AUDIBLE_PEAK,
    EMPTY_PCM,
    SAMPLE_RATE_HZ,
    Audio,
    Pcm,
    compute_resampled_length,
    iter_resampled_segments,
    resample,
    resample_track,
    to_pcm,
    write_audio,
)
from duplex_sim.errors import Fault, InputError
from duplex_sim.span import Span

MAX_LATENESS_S = 0.050
"""The limit on how late the simulator may be for any one deadline of a session.

A stall of the simulator can shift a measured latency by the duration of the stall.
"""

MAX_P95_LATENESS_S = 0.010
"""The limit on the simulator's p95 lateness. It equals the documented measurement error of a
latency.
"""

NON_REPLAYABLE_FAULTS = (
    Fault.BAD_MESSAGE,
    Fault.MESSAGE_TOO_LARGE,
    Fault.TOO_MANY_MESSAGES,
    Fault.TOO_MUCH_AUDIO,
    Fault.TOO_MUCH_TEXT,
    Fault.TIME_LIMIT,
)
"""Faults that count against the agent even if the simulator ran late.

An agent can cause lateness by sending too much data, and that must not trigger a replay. After the
time limit, the agent cannot be restarted for a replay.
"""

MIN_REPLY_S = 0.2
"""Reply audio that is shorter than this, or inaudible, does not count as speech. The word "yes" is
longer."""


class TimingStats(BaseModel, frozen=True):
    """Statistics of how late the simulator was for its own deadlines in one session."""

    deadlines: int
    """The number of deadlines that were measured."""
    late_mean_s: float
    late_p95_s: float
    late_p99_s: float
    late_max_s: float

    @classmethod
    def from_lateness(cls, lateness_s: Sequence[float]) -> Self:
        """Summarize `lateness_s`, which holds one value for each deadline."""
        sorted_lateness_s = np.sort(lateness_s)
        p95, p99, maximum = (
            sorted_lateness_s[int(quantile * (len(sorted_lateness_s) - 1))]
            for quantile in (0.95, 0.99, 1)
        )
        return cls(
            deadlines=len(sorted_lateness_s),
            late_mean_s=sorted_lateness_s.mean(),
            late_p95_s=p95,
            late_p99_s=p99,
            late_max_s=maximum,
        )

    @property
    def is_disturbed(self) -> bool:
        """Whether the simulator ran too late for the session's latencies to be reliable."""
        return self.late_max_s > MAX_LATENESS_S or self.late_p95_s > MAX_P95_LATENESS_S


class Exchange(BaseModel, frozen=True):
    """One user turn and the agent's reply to it, in turns mode."""

    text: str
    """The text of the agent's reply."""
    took_s: float | None = None
    """The time from sending the turn to receiving `response.end`."""
    user: Span | None = None
    """The interval of the user's turn in the recording, or None if its audio is not stored."""
    agent: Span | None = None
    """The interval of the agent's reply in the recording, or None if its audio is not stored."""


class SessionLog(BaseModel, frozen=True):
    """Everything in a recording except its audio. Times are seconds since `session.ready`."""

    format: Literal[1] = 1
    duration_s: float = 0.0
    fault: Fault | None = None
    fault_message: str | None = None
    event_shift_s: float = 0.0
    """How much later the event was played than its position in the dataset's file."""
    unanswered_shift_s: float | None = None
    """The value that `event_shift_s` has if the agent never answers. It is None if the event was
    not anchored."""
    ended_early: bool = False
    """Whether the stop policy ended the session before the end of the user's audio."""
    cut_off: bool | None = None
    """Whether the agent still had audible audio queued when the session ended."""
    cuts_s: tuple[float, ...] = ()
    """The times at which `audio.clear` cut off audible audio."""
    sent_ahead: tuple[Span, ...] = ()
    """The intervals of agent audio that arrived well before they were played."""
    text: str = ""
    """The text that the agent sent in duplex mode. Turns mode stores it in `exchanges`."""
    exchanges: tuple[Exchange, ...] = ()
    health: TimingStats | None = None
    """How late the simulator was for its deadlines, or None if that was not measured."""
    replays: int = 0
    """The number of earlier attempts that were discarded because the simulator ran late."""

    @property
    def is_platform_fault(self) -> bool:
        """Whether the simulator's lateness invalidates the session as a measurement of the
        agent."""
        return (
            self.health is not None
            and self.health.is_disturbed
            and self.fault not in NON_REPLAYABLE_FAULTS
        )


@dataclass(frozen=True)
class Recording:
    """A session's log and its two audio tracks, in memory."""

    log: SessionLog
    user_pcm: Pcm
    """The user's track, at 16 kHz."""
    agent_pcm: Pcm
    """The agent's track as a listener would have heard it, at `agent_sample_rate_hz`."""
    agent_sample_rate_hz: int

    @classmethod
    def from_failure(
        cls, fault: Fault, message: str, unanswered_shift_s: float | None = None
    ) -> Self:
        """Create a recording without audio for a sample that failed before it was played."""
        return cls(
            SessionLog(fault=fault, fault_message=message, unanswered_shift_s=unanswered_shift_s),
            EMPTY_PCM,
            EMPTY_PCM,
            SAMPLE_RATE_HZ,
        )

    @classmethod
    def from_turns(
        cls, log: SessionLog, user_turns: Sequence[Pcm], replies: Sequence[Pcm], agent_rate: int
    ) -> Self:
        """Create a recording in which each of `user_turns` is followed by its reply.

        If no reply is audible, no audio is kept, because it would only duplicate the dataset.
        """
        replies = [pcm if _is_audible(pcm, agent_rate) else EMPTY_PCM for pcm in replies]
        if not any(map(len, replies)):
            return cls(log, EMPTY_PCM, EMPTY_PCM, agent_rate)
        length_s = sum(map(len, user_turns)) / SAMPLE_RATE_HZ + sum(map(len, replies)) / agent_rate
        # Each segment starts on a sample boundary of its own track, which can delay it by up to one
        # sample.
        length_s += len(user_turns) / min(SAMPLE_RATE_HZ, agent_rate)
        user_track, agent_track = (
            np.zeros(math.ceil(length_s * rate), "<i2") for rate in (SAMPLE_RATE_HZ, agent_rate)
        )
        exchanges, end_s = [], 0.0
        for exchange, turn, reply in zip(log.exchanges, user_turns, replies, strict=False):
            spans = {}
            sides = (
                ("user", user_track, turn, SAMPLE_RATE_HZ),
                ("agent", agent_track, reply, agent_rate),
            )
            for side, track, pcm, rate in sides:
                if len(pcm):
                    start = round(end_s * rate)
                    track[start : start + len(pcm)] = pcm
                    spans[side] = Span(start / rate, end_s := (start + len(pcm)) / rate)
            exchanges.append(exchange.model_copy(update=spans))
        return cls(
            log.model_copy(update={"exchanges": tuple(exchanges)}),
            user_track,
            agent_track,
            agent_rate,
        )

    def get_agent_audio(self) -> Audio:
        """Return the agent's track as float audio at 16 kHz."""
        return resample_track(self.agent_pcm, self.agent_sample_rate_hz, SAMPLE_RATE_HZ)


def _is_audible(pcm: Pcm, rate: int) -> bool:
    return len(pcm) >= MIN_REPLY_S * rate and max(int(pcm.max()), -int(pcm.min())) > AUDIBLE_PEAK


@dataclass(frozen=True)
class StoredRecording:
    """A recording on disk, as the files `STEM.flac` and `STEM.json`.

    The FLAC file has the user on the left channel and the agent on the right channel. The JSON file
    holds the `SessionLog`.
    """

    stem: Path
    """The path of the recording's files, without an extension."""

    @property
    def audio_path(self) -> Path:
        return self.get_sibling_path(".flac")

    def get_sibling_path(self, suffix: str) -> Path:
        """Return the path that consists of `stem` followed by `suffix`."""
        return self.stem.with_name(self.stem.name + suffix)

    def exists(self) -> bool:
        return self.get_sibling_path(".json").exists()

    def save(self, recording: Recording) -> None:
        """Write the audio first and the log last, so that a recording that exists is complete."""
        if len(recording.user_pcm):
            rate = max(recording.agent_sample_rate_hz, SAMPLE_RATE_HZ)
            # Above 65,535 Hz, FLAC supports only sample rates that are multiples of 10.
            rate += -rate % 10 * (rate > 65_535)
            tracks = (
                (recording.user_pcm, SAMPLE_RATE_HZ),
                (recording.agent_pcm, recording.agent_sample_rate_hz),
            )
            stereo = np.zeros(
                (max(compute_resampled_length(*track, rate) for track in tracks), 2), "<i2"
            )
            for channel, (pcm, track_rate) in zip(stereo.T, tracks, strict=True):
                if track_rate == rate:
                    channel[: len(pcm)] = pcm
                else:
                    for output_slice, segment in iter_resampled_segments(pcm, track_rate, rate):
                        channel[output_slice] = to_pcm(segment)
            write_audio(self.audio_path, stereo, rate)
        write_text_atomically(self.get_sibling_path(".json"), recording.log.model_dump_json())

    def read_log(self) -> SessionLog:
        try:
            return SessionLog.model_validate_json(self.get_sibling_path(".json").read_bytes())
        except ValidationError as error:
            raise self._create_damage_error() from error

    def read_tracks(self) -> tuple[Pcm, Pcm, int]:
        """Return the user's track, the agent's track and their common sample rate in Hz."""
        try:
            stereo, rate = soundfile.read(self.audio_path, dtype="int16")
        except soundfile.LibsndfileError as error:
            raise self._create_damage_error() from error
        return stereo[:, 0], stereo[:, 1], rate

    def read_agent_audio(self) -> Audio:
        """Return the agent's track as float audio at 16 kHz."""
        _, agent, rate = self.read_tracks()
        return resample_track(agent, rate, SAMPLE_RATE_HZ)

    def read_excerpt(
        self, span: Span, side: Literal["user", "agent"], rate: int = SAMPLE_RATE_HZ
    ) -> Audio:
        """Return the interval `span` of one side's track at `rate` Hz, decoding only that
        interval."""
        try:
            with soundfile.SoundFile(self.audio_path) as file:
                file.seek(round(span.start_s * file.samplerate))
                stereo = file.read(round(span.length_s * file.samplerate), dtype="float32")
        except soundfile.LibsndfileError as error:
            raise self._create_damage_error() from error
        return resample(stereo[:, int(side == "agent")].copy(), file.samplerate, rate)

    def _create_damage_error(self) -> InputError:
        return InputError(
            f"The recording {self.stem} is damaged. Restore it, or delete its .json file and run "
            "the command that created it again."
        )
