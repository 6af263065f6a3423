"""The adapter interface, and the message validation that all adapters share."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Protocol, TypeAlias

from duplex_sim import protocol
from duplex_sim.errors import AgentError, Fault
from duplex_sim.limits import SessionLimits

WIRE_SAMPLE_RATE_HZ = 24_000
"""The fixed or default sample rate of the Realtime API, Moshi and Pipecat."""

MAX_MESSAGE_BYTES = 2**21
"""This size holds 30 s of base64 audio. Parsing a larger message would delay other sessions."""

MAX_JSON_VALUES = 2**15
"""The limit on the number of values in one JSON message. Parsing time depends more on this number
than on the length of an audio string.
"""

OUT_OF_CREDIT_CODES = (
    *("insufficient_quota", "credit_balance_exhausted", "billing_not_active"),
    *("spend_limit_exceeded", "usage_limit_exceeded"),
)
"""OpenAI's error codes, or their suffixes, for billing errors that a retry cannot resolve."""


@dataclass(frozen=True, slots=True)
class ToAgent:
    """A message for the agent, in the agent's protocol."""

    message: bytes | str


@dataclass(frozen=True, slots=True)
class ToSession:
    """A message for the session, in the arena protocol."""

    message: bytes | str


Translation: TypeAlias = Iterator[ToAgent | ToSession]

READY = ToSession(protocol.encode_message("session.ready", sample_rate=WIRE_SAMPLE_RATE_HZ))
CLEAR = ToSession(protocol.encode_message("audio.clear"))


class Adapter(Protocol):
    """Translates the messages of one session in both directions. It does no I/O and has no
    clock."""

    def translate_session_message(self, message: bytes | str) -> Translation:
        """Translate a message from the session. The first `message` is always `session.start`."""

    def translate_agent_message(self, message: bytes | str, now: float) -> Translation:
        """Translate an agent's message that arrived at `now`. This may raise `AgentError`."""


class AgentAccessError(AgentError):
    """The agent rejected the API key, the account's quota or the model name.

    For an agent at a URL, the user supplies these, so the error is not the agent's fault.
    """

    def __init__(self, cause: str) -> None:
        super().__init__(Fault.DISCONNECTED, f"The agent refused service: {cause}.")


def create_text_message(text: str) -> ToSession:
    """Return `text` as an arena `text` message, or raise `AgentError` if it is too long."""
    if len(text) > SessionLimits.max_text_characters:
        raise AgentError(
            Fault.TOO_MUCH_TEXT,
            f"The agent sent more than {SessionLimits.max_text_characters:,} characters of text.",
        )
    return ToSession(protocol.encode_message("text", text=text))


def check_message_size(message: bytes | str, max_bytes: int = MAX_MESSAGE_BYTES) -> None:
    """Raise `AgentError` if `message` is longer than `max_bytes`."""
    if len(message) > max_bytes:
        raise AgentError(
            Fault.MESSAGE_TOO_LARGE,
            f"The agent sent a message of more than {max_bytes:,} bytes. Split long audio into "
            "several messages.",
        )


def parse_json_object(message: str) -> dict[str, Any]:
    """Parse `message` as a JSON object within the size limits, or raise `AgentError`."""
    check_message_size(message)
    if len(message) > MAX_JSON_VALUES and sum(map(message.count, ",[{")) > MAX_JSON_VALUES:
        raise AgentError(
            Fault.MESSAGE_TOO_LARGE,
            f"The agent sent a message of more than {MAX_JSON_VALUES:,} JSON values.",
        )
    try:
        # Integers are parsed as floats, because parsing a long integer takes quadratic time and no
        # adapter needs an exact one.
        fields = json.loads(message, parse_int=float)
    except (ValueError, RecursionError):
        fields = None
    if not isinstance(fields, dict):
        raise create_bad_message_error("a message that is not a JSON object")
    return fields


def create_bad_message_error(description: str) -> AgentError:
    """Return the error for an invalid message. `description` completes "The agent sent ..."."""
    return AgentError(Fault.BAD_MESSAGE, f"The agent sent {description}.")
