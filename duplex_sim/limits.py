"""The size, rate and time limits that a session enforces on an agent."""

from dataclasses import dataclass


@dataclass(frozen=True)
class SessionLimits:
    """The limits of one session. Each default is far above what real agents need."""

    max_message_bytes: int = 16 * 2**20
    """The size of one WebSocket message. The default holds nearly three minutes of 48 kHz audio."""

    max_json_characters: int = 2**18
    """The length of one text message. Parsing a longer one would delay every session's frames."""

    max_message_burst: int = 20_000
    max_messages_per_s: int = 1_000
    """An agent may send `max_message_burst` WebSocket frames, pings included, plus this many per
    second. The burst holds three minutes of audio in 10 ms chunks."""

    max_messages_per_read: int = 1_500
    """The number of messages in one socket read of 32 KiB. At this limit each message holds less
    than 1 ms of audio, and more messages would stall the event loop."""

    max_queued_audio_s: float = 300.0
    """The duration of audio that has arrived and has not been played yet."""

    max_reply_audio_bytes: int = 32 * 2**20
    """The total reply audio of one dialogue. The default holds nearly 12 minutes at 24 kHz."""

    max_text_characters: int = 100_000
    """The total reply text of one session."""

    ready_timeout_s: float = 30.0
    """The time allowed from `session.start` to `session.ready`."""

    reply_timeout_s: float = 120.0
    """The time allowed from sending a turn to receiving its `response.end`."""

    max_read_lag_s: float = 10.0
    """How far an agent may lag behind in reading what the simulator sends."""
