"""The script and the state machine of a duplex session."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Self

import numpy as np

from duplex_sim import protocol
from duplex_sim.audio import SAMPLE_RATE_HZ, Pcm
from duplex_sim.errors import AgentError, Fault
from duplex_sim.limits import SessionLimits
from duplex_sim.protocol import FRAME_BYTES, FRAME_S, FRAME_SAMPLES
from duplex_sim.recording import Recording, SessionLog, TimingStats
from duplex_sim.session.anchor import MAX_EVENT_DELAY_S, Anchor
from duplex_sim.session.base import BackgroundRunner, BaseSession, MessageSender, SessionState
from duplex_sim.session.degrader import AudioDegrader
from duplex_sim.session.event_scheduler import EventScheduler
from duplex_sim.session.pacer import Pacer
from duplex_sim.session.playout import Playout

MAX_PREPARED_FRAMES = 25
"""Frames are prepared in batches of up to 0.5 s. After each batch the session checks that the agent
is still reading."""


@dataclass(frozen=True)
class StopDecision:
    """A stop policy's decision about a session in progress."""

    at_s: float
    """The session time at which to end the session or to run the stop policy again."""
    is_final: bool
    """If True, the session may end at `at_s`. If False, the stop policy runs again at `at_s`."""


@dataclass(frozen=True)
class DuplexScript:
    """The user's side of a duplex session."""

    pcm: Pcm
    anchor: Anchor | None = None
    """How to move the event. If None, the audio is played with its recorded timing."""
    stop_policy: Callable[[Recording], StopDecision] | None = None
    """Decides from the recording so far whether the session may end early. It runs outside the
    event loop. If None, the audio is played to its end."""
    noise: Pcm | None = None
    """Noise that is added after an anchored event has been moved, so that it stays fixed in session
    time."""

    def create_session(
        self, sender: MessageSender, limits: SessionLimits, now: float
    ) -> BaseSession:
        """Start a duplex session that plays this script through `sender`."""
        return DuplexSession(self, sender, limits, now)

    def degrade_audio(self, degrader: AudioDegrader) -> Self:
        """Return a copy whose user audio has been processed by `degrader`."""
        if self.anchor is None:
            return replace(self, pcm=degrader.degrade_pcm(self.pcm))
        # The noise is kept separate and mixed during playback. If it were mixed here, it would stop
        # while the event is delayed, and an agent could detect the event from the noise resuming.
        noise_samples = len(self.pcm) + round(MAX_EVENT_DELAY_S * SAMPLE_RATE_HZ)
        voice, noise = degrader.create_layers(self.pcm, noise_samples)
        return replace(self, pcm=voice, noise=noise)

    def render_pcm(self, anchor: Anchor, shift_s: float) -> Pcm:
        """Return the user's audio with the event moved by `shift_s` and `noise` added."""
        pcm = anchor.shift_event(self.pcm, shift_s)
        return pcm if self.noise is None else pcm + np.resize(self.noise, len(pcm))

    @property
    def unanswered_shift_s(self) -> float | None:
        """The anchor's `unanswered_shift_s`, or None if the event is not anchored."""
        return self.anchor.unanswered_shift_s if self.anchor else None

    @property
    def is_paced(self) -> bool:
        """A duplex session streams audio in real time."""
        return True


class DuplexSession(BaseSession):
    """Sends the user's audio in real time and plays out the agent's audio as it arrives."""

    pacer: Pacer

    def __init__(
        self, script: DuplexScript, sender: MessageSender, limits: SessionLimits, now: float
    ) -> None:
        self.pacer = Pacer(sender)
        super().__init__(protocol.SessionMode.DUPLEX, sender, limits, now)
        self._script = script
        self._playout = Playout(SAMPLE_RATE_HZ)
        self._prepared_frame_count = self._analyzed_frame_count = 0
        self._user_pcm = script.pcm
        self._event_shift_s = 0.0
        self._end_s = math.inf
        self._next_stop_check_s = 0.0 if script.stop_policy else math.inf
        self._event_scheduler: EventScheduler | None = None
        if anchor := script.anchor:
            self._event_scheduler = EventScheduler(anchor)
            self._next_stop_check_s = math.inf
            self._move_event(anchor, self._event_scheduler.latest_start_s)

    @property
    def deadline(self) -> float:
        return self.pacer.deadline

    @deadline.setter
    def deadline(self, deadline: float) -> None:
        self.pacer.deadline = deadline

    @property
    def _sent_frame_count(self) -> int:
        return self._prepared_frame_count - len(self.pacer.prepared_frames)

    @property
    def _played_s(self) -> float:
        return self._sent_frame_count * FRAME_S

    def tick(self, now: float) -> None:
        """Send every frame that is due at `now`, and enforce the timeouts.

        While the pacer holds more than one prepared frame, `Pacer.send_next_frame` has the same
        effect for a single due frame.
        """
        pacer = self.pacer
        while now >= pacer.deadline:
            if self.state is SessionState.STREAMING:
                pacer.send_next_frame(now)
                if not pacer.prepared_frames:
                    self._finish_batch(now)
            else:
                pacer.record_lateness(now)
                if self.state is SessionState.HANDSHAKE:
                    self._fail_not_ready()
                else:
                    self._fail_stalled()

    def start_background_work(self, run_in_background: BackgroundRunner) -> None:
        if self._script.stop_policy and self.poll_stop_check():
            run_in_background(
                partial(self._script.stop_policy, self.get_recording()), self.apply_stop_decision
            )

    def poll_stop_check(self) -> bool:
        """Return True once each time that the script's stop policy is due to run.

        The caller passes the policy's result to `apply_stop_decision`.
        """
        is_due = self.state is SessionState.STREAMING and self._played_s >= self._next_stop_check_s
        if is_due:
            self._next_stop_check_s = math.inf
        return is_due

    def apply_stop_decision(self, decision: StopDecision) -> None:
        """Schedule the end of the session, or the next stop check, according to `decision`."""
        if decision.is_final:
            self._end_s = decision.at_s
        else:
            self._next_stop_check_s = decision.at_s
        # Keep only the next frame, because the later frames were prepared without this decision.
        self._prepared_frame_count -= len(self.pacer.prepared_frames[:-1])
        del self.pacer.prepared_frames[:-1]

    def get_recording(self) -> Recording:
        played_s, playout, lateness_s = self._played_s, self._playout, self.pacer.lateness_s
        user_pcm = self._user_pcm[: self._sent_frame_count * FRAME_SAMPLES]
        log = SessionLog(
            duration_s=len(user_pcm) / SAMPLE_RATE_HZ,
            fault=self._error.fault if self._error else None,
            fault_message=str(self._error) if self._error else None,
            event_shift_s=self._event_shift_s,
            unanswered_shift_s=self._script.unanswered_shift_s,
            ended_early=self._error is None and len(user_pcm) < len(self._user_pcm),
            cut_off=playout.has_sound_queued(played_s),
            cuts_s=tuple(playout.cuts_s),
            sent_ahead=tuple(playout.sent_ahead),
            text="".join(self._text_parts),
            health=TimingStats.from_lateness(lateness_s) if lateness_s else None,
        )
        return Recording(log, user_pcm, playout.get_pcm(0, log.duration_s), playout.rate)

    def _finish_batch(self, now: float) -> None:
        """Fail, close or continue the session after all prepared frames have been sent."""
        if self._event_scheduler and self._script.anchor:
            self._update_event_scheduler(self._event_scheduler, self._script.anchor)
        is_at_end = self._prepared_frame_count * FRAME_SAMPLES >= len(self._user_pcm)
        if self._sender.unsent_bytes > self._limits.max_read_lag_s / FRAME_S * FRAME_BYTES:
            self._fail_stalled()
        elif is_at_end or self._played_s >= self._end_s:
            # Socket buffers hold minutes of audio, so only the agent's reply to the close frame
            # proves that it has been reading.
            self._close(now + self._limits.max_read_lag_s)
        else:
            self._prepare_frames()

    def _prepare_frames(self) -> None:
        """Prepare as many frames as can be sent before the next decision may be due."""
        until_s = min(self._next_stop_check_s, self._end_s, len(self._user_pcm) / SAMPLE_RATE_HZ)
        if self._event_scheduler:
            until_s = min(until_s, self._event_scheduler.get_earliest_decision_s(self._played_s))
        first_frame = self._prepared_frame_count
        frame_count = max(1, min(MAX_PREPARED_FRAMES, int(until_s / FRAME_S) - first_frame))
        pcm = self._user_pcm[
            first_frame * FRAME_SAMPLES : (first_frame + frame_count) * FRAME_SAMPLES
        ].tobytes()
        pcm, prepare = pcm.ljust(frame_count * FRAME_BYTES, b"\0"), self._sender.prepare_frame
        offsets = reversed(range(0, len(pcm), FRAME_BYTES))
        self.pacer.prepared_frames = [
            prepare(pcm[offset : offset + FRAME_BYTES]) for offset in offsets
        ]
        self._prepared_frame_count += frame_count
        self.deadline = self._started_at + first_frame * FRAME_S + FRAME_S

    def _update_event_scheduler(self, scheduler: EventScheduler, anchor: Anchor) -> None:
        """Feed the newly played frames to `scheduler`, and move the event once it is scheduled.

        Audio that has been played never changes, so it can be analyzed in batches.
        """
        event_s = None
        while event_s is None and self._analyzed_frame_count < self._prepared_frame_count:
            self._analyzed_frame_count += 1
            event_s = scheduler.process_frame(self._playout, self._analyzed_frame_count * FRAME_S)
        if event_s is not None:
            self._move_event(anchor, event_s)
            self._event_scheduler = None
            if self._script.stop_policy:
                self._next_stop_check_s = self._played_s

    def _move_event(self, anchor: Anchor, event_start_s: float) -> None:
        """Rearrange the user's audio so that the event's speech starts at `event_start_s`."""
        self._event_shift_s = (
            math.ceil((event_start_s - anchor.event_s) * SAMPLE_RATE_HZ) / SAMPLE_RATE_HZ
        )
        self._user_pcm = self._script.render_pcm(anchor, self._event_shift_s)

    def _start_streaming(self, sample_rate: int, now: float) -> None:
        self._playout = Playout(sample_rate)
        self._prepare_frames()

    def _handle_control_message(
        self, control_message: protocol.AudioClear | protocol.ResponseEnd, now: float
    ) -> None:
        if isinstance(control_message, protocol.AudioClear):
            self._playout.clear(now - self._started_at)

    def _handle_audio(self, chunk: bytes, now: float) -> None:
        now_s = now - self._started_at
        self._playout.push(chunk, now_s)
        if self._playout.end_s - now_s > self._limits.max_queued_audio_s:
            raise AgentError(
                Fault.TOO_MUCH_AUDIO,
                f"The agent queued more than {self._limits.max_queued_audio_s:g} s of audio.",
            )

    def _fail_stalled(self) -> None:
        max_lag_s = self._limits.max_read_lag_s
        message = f"The agent stopped reading, or fell more than {max_lag_s:g} s behind."
        self._finish(AgentError(Fault.STALLED, message))
