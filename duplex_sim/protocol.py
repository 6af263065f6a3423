"""The messages of wire protocol version 1."""

import json
from dataclasses import dataclass
from enum import StrEnum

from duplex_sim.audio import SAMPLE_RATE_HZ
from duplex_sim.errors import AgentError, Fault

PROTOCOL_VERSION = 1
DEFAULT_PORT = 8000

FRAME_SAMPLES = 320
FRAME_BYTES = 2 * FRAME_SAMPLES
FRAME_S = FRAME_SAMPLES / SAMPLE_RATE_HZ

MIN_SAMPLE_RATE_HZ, MAX_SAMPLE_RATE_HZ = 8_000, 96_000


class SessionMode(StrEnum):
    """The kind of session: real-time full duplex, or turn by turn."""

    DUPLEX = "duplex"
    TURNS = "turns"


@dataclass(frozen=True)
class SessionReady:
    """The agent's `session.ready` message, with the sample rate of its audio in Hz."""

    sample_rate: int


@dataclass(frozen=True)
class AudioClear:
    """The agent's `audio.clear` message, which discards its audio that has not been played."""


@dataclass(frozen=True)
class ResponseEnd:
    """The agent's `response.end` message, which ends a reply in turns mode."""


@dataclass(frozen=True)
class ReplyText:
    """The agent's `text` message, which holds a part of its reply text."""

    text: str


def encode_message(message_type: str, **fields: object) -> str:
    """Return the JSON text of a message with the type `message_type` and the given `fields`."""
    return json.dumps({"type": message_type, **fields}, ensure_ascii=False)


def encode_session_start(session_id: str, mode: SessionMode) -> str:
    return encode_message(
        "session.start",
        protocol=PROTOCOL_VERSION,
        session_id=session_id,
        mode=mode,
        sample_rate=SAMPLE_RATE_HZ,
    )


def encode_turn_start(text: str | None, wants_audio: bool) -> str:
    modalities = ["text", "audio"] if wants_audio else ["text"]
    return encode_message("turn.start", **({"text": text} if text else {}), want=modalities)


def parse_agent_message(message: str) -> SessionReady | AudioClear | ResponseEnd | ReplyText | None:
    """Parse an agent's text message, or return None if its type is unknown.

    Raise `AgentError` if the message is malformed.
    """
    try:
        fields = json.loads(message)
    except (ValueError, RecursionError):
        fields = None
    match fields:
        case {"type": "session.ready", "sample_rate": int(rate) | float(rate)} if (
            MIN_SAMPLE_RATE_HZ <= rate <= MAX_SAMPLE_RATE_HZ and rate == int(rate)
        ):
            return SessionReady(int(rate))
        case {"type": "session.ready"}:
            error_message = (
                f"The sample_rate of session.ready must be an integer from {MIN_SAMPLE_RATE_HZ} to "
                f"{MAX_SAMPLE_RATE_HZ}."
            )
        case {"type": "audio.clear"}:
            return AudioClear()
        case {"type": "response.end"}:
            return ResponseEnd()
        case {"type": "text", "text": str(text)}:
            # JSON can encode an unpaired surrogate, which cannot be written to a UTF-8 file.
            return ReplyText(text.encode(errors="replace").decode())
        case {"type": "text"}:
            error_message = "The text field of a text message must be a string."
        case dict():
            return None
        case _:
            error_message = "The agent sent a text message that is not a JSON object."
    raise AgentError(Fault.BAD_MESSAGE, error_message)
