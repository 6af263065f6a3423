"""Exception classes, grouped by who caused the error: the user, the agent or the platform."""

from enum import StrEnum


class ArenaError(Exception):
    """The base class of errors whose message is written for the person who ran the command."""


class InputError(ArenaError):
    """A file or setting that the user supplied is invalid."""


class PlatformError(ArenaError):
    """The platform failed. The error never counts against an agent, and the work can be resumed."""


class Fault(StrEnum):
    """The reason why an agent failed a sample. The value is stored as the sample's `status`."""

    NOT_READY = "not_ready"
    BAD_MESSAGE = "bad_message"
    MESSAGE_TOO_LARGE = "message_too_large"
    TOO_MANY_MESSAGES = "too_many_messages"
    TOO_MUCH_AUDIO = "too_much_audio"
    TOO_MUCH_TEXT = "too_much_text"
    NO_REPLY = "no_reply"
    STALLED = "stalled"
    DISCONNECTED = "disconnected"
    CRASHED = "crashed"
    OUT_OF_MEMORY = "out_of_memory"
    NO_PORT = "no_port"
    TIME_LIMIT = "time_limit"
    MISSING_OUTPUT = "missing_output"


class AgentError(ArenaError):
    """The agent failed. The message never quotes anything that the agent sent."""

    def __init__(self, fault: Fault, message: str) -> None:
        super().__init__(message)
        self.fault = fault
