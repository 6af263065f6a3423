"""The adapter for Pipecat's WebSocket transports. Each message is one protobuf `PipecatFrame`."""

import json
from typing import Any

import numpy as np
from google.protobuf import descriptor_pb2, message_factory  # type: ignore[import-untyped]
from google.protobuf.message import DecodeError  # type: ignore[import-untyped]

from duplex_sim.adapters.interface import (
    CLEAR,
    READY,
    WIRE_SAMPLE_RATE_HZ,
    ToAgent,
    ToSession,
    Translation,
    check_message_size,
    create_bad_message_error,
    create_text_message,
    parse_json_object,
)
from duplex_sim.adapters.resampler import StreamingResampler
from duplex_sim.audio import SAMPLE_RATE_HZ, to_audio, to_pcm
from duplex_sim.errors import AgentError, Fault

SUPPORTED_SAMPLE_RATES_HZ = (8_000, 11_025, 16_000, 22_050, 24_000, 32_000, 44_100, 48_000)
MAX_WAV_HEADER_BYTES = 1_024
MAX_CONVERTED_FRAME_S = 1
"""Pipecat sends 40 ms per frame. Converting a much longer frame would delay other sessions."""

SCHEMA = {
    "Text": {"text": (3, "string")},
    "Audio": {"audio": (3, "bytes"), "sample_rate": (4, "uint32"), "num_channels": (5, "uint32")},
    "Message": {"data": (1, "string")},
    "Interruption": {},
    "Frame": {
        "text": (1, "Text"),
        "audio": (2, "Audio"),
        "message": (4, "Message"),
        "interruption": (5, "Interruption"),
    },
}
"""The number and type of each protobuf field that the adapter uses. The message classes are built
at run time, so they work with any version of the protobuf runtime."""

CLIENT_READY = {
    "label": "rtvi-ai",
    "type": "client-ready",
    "id": "1",
    "data": {"version": "1.0.0", "about": {"library": "duplex-arena"}},
}
"""Pipecat's own clients send this message first, and a pipeline may wait for it."""


def _build_frame_class() -> Any:
    file = descriptor_pb2.FileDescriptorProto(name="pipecat.proto", syntax="proto3")
    for name, fields in SCHEMA.items():
        message_descriptor = file.message_type.add(name=name)
        for field, (number, field_type) in fields.items():
            type_arguments = (
                {"type_name": field_type}
                if field_type in SCHEMA
                else {"type": f"TYPE_{field_type.upper()}"}
            )
            message_descriptor.field.add(name=field, number=number, **type_arguments)
    return message_factory.GetMessages([file])["Frame"]


PipecatFrame = _build_frame_class()


class PipecatAdapter:
    def __init__(self) -> None:
        self._rate: int | None = None
        self._resampler: StreamingResampler | None = None

    def translate_session_message(self, message: bytes | str) -> Translation:
        if isinstance(message, bytes):
            yield _encode_frame(
                audio={"audio": message, "sample_rate": SAMPLE_RATE_HZ, "num_channels": 1}
            )
        elif (message_type := json.loads(message)["type"]) == "session.start":
            yield _encode_frame(message={"data": json.dumps(CLIENT_READY)})
            yield READY
        elif message_type == "session.end":
            # One pipeline may serve every session. Without an interruption, it would continue this
            # answer in the next session.
            yield _encode_frame(interruption={})

    def translate_agent_message(self, message: bytes | str, now: float) -> Translation:
        check_message_size(message)
        try:
            frame = PipecatFrame.FromString(message)
        except (DecodeError, TypeError):
            raise create_bad_message_error(
                "a message that is not from ProtobufFrameSerializer"
            ) from None
        if frame.HasField("audio"):
            yield ToSession(self._convert_audio_frame(frame.audio))
        elif frame.HasField("interruption"):
            yield CLEAR
        elif frame.HasField("text"):
            yield create_text_message(frame.text.text)
        elif '"bot-tts-text"' in frame.message.data:
            match parse_json_object(frame.message.data):
                case {"type": "bot-tts-text", "data": {"text": str(text)}}:
                    yield create_text_message(f"{text} ")

    def _convert_audio_frame(self, frame: Any) -> bytes:
        """Validate an audio `frame`, and return its audio as mono PCM at `WIRE_SAMPLE_RATE_HZ`."""
        pcm: bytes = _strip_wav_header(frame.audio)
        rate, channels = frame.sample_rate, frame.num_channels
        self._rate = self._rate or rate
        if rate not in SUPPORTED_SAMPLE_RATES_HZ or rate != self._rate:
            raise create_bad_message_error(
                f"audio whose sample rate changes or is not one of {SUPPORTED_SAMPLE_RATES_HZ}"
            )
        if channels not in (1, 2) or len(pcm) % (2 * channels):
            raise create_bad_message_error("audio that is not 16-bit mono or stereo")
        if rate == WIRE_SAMPLE_RATE_HZ and channels == 1:
            return pcm
        if len(pcm) > 2 * channels * rate * MAX_CONVERTED_FRAME_S:
            raise AgentError(
                Fault.MESSAGE_TOO_LARGE,
                f"The agent sent more than {MAX_CONVERTED_FRAME_S} s of audio in one frame.",
            )
        audio = to_audio(np.frombuffer(pcm, "<i2")).reshape(-1, channels).mean(axis=1)
        if rate != WIRE_SAMPLE_RATE_HZ:
            self._resampler = self._resampler or StreamingResampler(rate, WIRE_SAMPLE_RATE_HZ)
            audio = self._resampler.push(audio)
        return to_pcm(audio).tobytes()


def _encode_frame(**content: object) -> ToAgent:
    return ToAgent(PipecatFrame(**content).SerializeToString())


def _strip_wav_header(audio: bytes) -> bytes:
    if (audio[:4], audio[8:12]) != (b"RIFF", b"WAVE"):
        return audio
    # A general WAV parser would iterate over as many chunks as an agent sends, so only the start of
    # the header is searched.
    start = audio.find(b"data", 12, MAX_WAV_HEADER_BYTES)
    if start < 0:
        raise create_bad_message_error("audio with an invalid WAV header")
    return audio[start + 8 :]
