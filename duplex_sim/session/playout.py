"""The playout buffer, which places an agent's audio on the timeline that a listener would hear."""

import math

import numpy as np

from duplex_sim.audio import AUDIBLE_PEAK, Pcm
from duplex_sim.span import Span

SPEECH_TO_NOISE_RATIO = 10
"""An amplitude ratio of 20 dB. Clearing audio that is this much quieter than the preceding speech,
such as comfort noise, does not count as a cut."""

MAX_STREAMING_GAP_S = 0.5
"""An agent counts as still streaming if its last chunk arrived at most this long ago."""

LOOKBACK_S, LOOKAHEAD_S = 2.0, 5.0
"""The durations before and after an `audio.clear` over which peak levels are compared. They bound
the cost of handling that message.
"""

MAX_STREAMING_LEAD_S = 1.5
"""Audio that is queued further ahead than this counts as sent ahead. An agent that streams in real
time never reaches this lead, even with 1 s chunks."""


class Playout:
    """Holds the played audio and the queued audio as one timeline, in seconds of session time."""

    def __init__(self, rate: int) -> None:
        self.rate = rate
        self.cuts_s: list[float] = []
        """The times at which `audio.clear` cut off audible audio."""
        self.sent_ahead: list[Span] = []
        """The intervals of audio that arrived well before they were played."""
        self._timeline = bytearray()
        self._half_sample = b""
        """The last byte of a chunk of odd length, which the next chunk completes to a sample."""
        self._last_chunk_s = -math.inf

    @property
    def end_s(self) -> float:
        """The time at which the audio received so far ends."""
        return len(self._timeline) / 2 / self.rate

    def push(self, chunk: bytes, now_s: float) -> None:
        """Queue `chunk` to start at `now_s` or at the end of the queued audio, whichever is
        later."""
        if self._half_sample or len(chunk) % 2:
            chunk = self._half_sample + chunk
            even_length = len(chunk) // 2 * 2
            chunk, self._half_sample = chunk[:even_length], chunk[even_length:]
        if chunk:
            self._last_chunk_s = now_s
        silence_bytes = self._to_byte_offset(now_s) - len(self._timeline)
        if silence_bytes > 0:
            self._timeline += bytes(silence_bytes)
        ahead_from_s = self.end_s
        self._timeline += chunk
        if self.end_s > max(ahead_from_s, now_s + MAX_STREAMING_LEAD_S):
            if self.sent_ahead and self.sent_ahead[-1].end_s == ahead_from_s:
                ahead_from_s = self.sent_ahead.pop().start_s
            self.sent_ahead.append(Span(ahead_from_s, self.end_s))

    def clear(self, now_s: float) -> None:
        """Discard the audio that has not been played by `now_s`."""
        # An agent that streams in real time has nothing queued, so its most recent audio decides
        # whether the clear is a cut.
        is_streaming = now_s - self._last_chunk_s <= MAX_STREAMING_GAP_S
        if self.has_sound_queued(now_s - MAX_STREAMING_GAP_S * is_streaming):
            self.cuts_s.append(now_s)
        del self._timeline[self._to_byte_offset(now_s) :]
        self._half_sample, self._last_chunk_s = b"", -math.inf
        while self.sent_ahead and self.sent_ahead[-1].start_s >= now_s:
            self.sent_ahead.pop()
        if self.sent_ahead and self.sent_ahead[-1].end_s > now_s:
            self.sent_ahead[-1] = Span(self.sent_ahead[-1].start_s, now_s)

    def has_sound_queued(self, from_s: float) -> bool:
        """Return whether audible audio follows `from_s` on the timeline."""
        peak_threshold = max(
            AUDIBLE_PEAK, self._compute_peak(from_s - LOOKBACK_S, from_s) / SPEECH_TO_NOISE_RATIO
        )
        return self._compute_peak(from_s, from_s + LOOKAHEAD_S) > peak_threshold

    def get_pcm(self, start_s: float, end_s: float) -> Pcm:
        """Return the timeline's audio from `start_s` to `end_s`, padded with silence."""
        start, end = self._to_byte_offset(start_s), self._to_byte_offset(end_s)
        pcm_bytes = self._timeline[start:end]
        pcm_bytes += bytes(end - start - len(pcm_bytes))
        return np.frombuffer(pcm_bytes, "<i2")

    def _compute_peak(self, start_s: float, end_s: float) -> int:
        start, end = self._to_byte_offset(max(0, start_s)), self._to_byte_offset(max(0, end_s))
        pcm = np.frombuffer(memoryview(self._timeline)[start:end], "<i2")
        return max(int(pcm.max(initial=0)), -int(pcm.min(initial=0)))

    def _to_byte_offset(self, time_s: float) -> int:
        return 2 * round(time_s * self.rate)
