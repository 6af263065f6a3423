"""The adapter for Moshi's protocol.

Each direction carries one Ogg/Opus stream in binary messages. The first byte of a message is its
type.
"""

import sphn

from duplex_sim.adapters.interface import (
    READY,
    WIRE_SAMPLE_RATE_HZ,
    ToAgent,
    ToSession,
    Translation,
    check_message_size,
    create_bad_message_error,
    create_text_message,
)
from duplex_sim.adapters.resampler import StreamingResampler
from duplex_sim.audio import SAMPLE_RATE_HZ, to_pcm
from duplex_sim.errors import AgentError, Fault

HANDSHAKE, AUDIO, TEXT = b"\x00", b"\x01", b"\x02"
"""The values of a message's first byte, which identifies its type."""

DECODE_CHUNK_BYTES = 1_024
"""Input is decoded in chunks, because the decoder returns at most a few seconds per call."""

MAX_AUDIO_PER_READ_S = 20
"""The limit on the audio decoded from one socket read. Moshi sends 80 ms at a time, but one read of
Opus can decode to hours of audio, which would block the event loop."""

MAX_MESSAGE_BYTES = 2**18
"""This size holds `MAX_AUDIO_PER_READ_S` of audio at 100 kbit/s, several times Moshi's bit rate."""

MAX_UNDECODED_BYTES = 2**17
"""The limit on consecutive input bytes that produce no audio. It holds two maximal Ogg pages.

Without a limit, the decoder would keep buffering a packet that never ends.
"""


class MoshiAdapter:
    def __init__(self) -> None:
        self._resampler = StreamingResampler(SAMPLE_RATE_HZ, WIRE_SAMPLE_RATE_HZ)
        self._encoder = sphn.OpusStreamWriter(WIRE_SAMPLE_RATE_HZ)
        self._decoder = sphn.OpusStreamReader(WIRE_SAMPLE_RATE_HZ)
        self._undecoded_bytes = 0
        self._last_read_at = self._audio_in_read_s = 0.0

    def translate_session_message(self, message: bytes | str) -> Translation:
        # An Opus packet holds 40 ms, so every second frame completes one. Moshi processes two
        # packets per step.
        if isinstance(message, bytes) and (
            pages := self._encoder.append_pcm(self._resampler.push_pcm(message))
        ):
            yield ToAgent(AUDIO + pages)

    def translate_agent_message(self, message: bytes | str, now: float) -> Translation:
        if isinstance(message, str):
            raise create_bad_message_error(
                "a text message, but the Moshi protocol uses only binary messages"
            )
        check_message_size(message, MAX_MESSAGE_BYTES)
        message_type, payload = message[:1], message[1:]
        if message_type == HANDSHAKE:
            yield READY
        elif message_type == TEXT:
            yield create_text_message(payload.decode(errors="replace"))
        elif message_type == AUDIO:
            for start in range(0, len(payload), DECODE_CHUNK_BYTES):
                if pcm := self._decode(payload[start : start + DECODE_CHUNK_BYTES]):
                    self._count_decoded_audio(len(pcm) / 2 / WIRE_SAMPLE_RATE_HZ, now)
                    yield ToSession(pcm)

    def _count_decoded_audio(self, length_s: float, now: float) -> None:
        """Enforce `MAX_AUDIO_PER_READ_S`. All messages of one socket read have the same `now`."""
        self._audio_in_read_s = length_s + self._audio_in_read_s * (now == self._last_read_at)
        self._last_read_at = now
        if self._audio_in_read_s > MAX_AUDIO_PER_READ_S:
            raise AgentError(
                Fault.TOO_MUCH_AUDIO,
                f"The agent sent more than {MAX_AUDIO_PER_READ_S} s of Opus at once.",
            )

    def _decode(self, pages: bytes) -> bytes:
        try:
            audio = self._decoder.append_bytes(pages)
        except ValueError:
            raise create_bad_message_error("audio that is not Ogg/Opus") from None
        self._undecoded_bytes = 0 if len(audio) else self._undecoded_bytes + len(pages)
        if self._undecoded_bytes > MAX_UNDECODED_BYTES:
            raise create_bad_message_error("an Ogg stream that contains no audio")
        return to_pcm(audio).tobytes()
