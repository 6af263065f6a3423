"""The protocol, port, path and session limit of an agent, and the image labels that set them.

The command line imports this module at startup, so it uses only the standard library.
"""

import difflib
import re
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from enum import StrEnum
from typing import Self

from duplex_sim.errors import InputError

LABEL_PREFIX = "duplex-arena."
LABELS = tuple(LABEL_PREFIX + name for name in ("protocol", "port", "path", "sessions"))
MIN_MISSPELLING_SIMILARITY = 0.88
"""An unknown label that is at least this similar to one of `LABELS` is reported as a
misspelling."""

MAX_PORT = 65_535
MAX_SESSIONS = 100_000
PATH_PATTERN = re.compile(r"/[A-Za-z0-9._~!$&'()*+,=:@%/?-]{0,1023}")
"""Matches a URL path with its query. The path goes into an HTTP request line, so whitespace and
control characters are excluded."""


class LabelError(InputError):
    """A `duplex-arena.*` label of an image has an invalid name or value."""


class WireProtocol(StrEnum):
    ARENA = "arena"
    OPENAI_REALTIME = "openai-realtime"
    MOSHI = "moshi"
    PIPECAT = "pipecat"


@dataclass(frozen=True)
class ConnectionConfig:
    """The settings for connecting to an agent."""

    protocol: WireProtocol = WireProtocol.ARENA
    port: int = 8000
    path: str = "/"
    sessions: int | None = None
    """The maximum number of concurrent sessions that the agent serves, or None for no limit."""

    def __post_init__(self) -> None:
        if not 1 <= self.port <= MAX_PORT:
            raise _create_label_error("port", f"a number from 1 to {MAX_PORT}")
        if not PATH_PATTERN.fullmatch(self.path):
            raise _create_label_error(
                "path", "a URL path of at most 1,024 characters, such as /api/chat"
            )
        if self.sessions is not None and not 1 <= self.sessions <= MAX_SESSIONS:
            raise _create_label_error("sessions", f"a number from 1 to {MAX_SESSIONS}")

    @classmethod
    def from_protocol(cls, protocol: WireProtocol | None = None, port: int | None = None) -> Self:
        """Return the default configuration for `protocol`. `port` overrides the default port."""
        return cls.from_labels({}, protocol, port)

    @classmethod
    def from_labels(
        cls,
        labels: Mapping[str, object] | None,
        protocol: WireProtocol | None = None,
        port: int | None = None,
    ) -> Self:
        """Parse an image's `labels`. The arguments `protocol` and `port` override them.

        Labels are untrusted, so an error message never quotes a value and may be shown to anyone.
        """
        label_values = _select_arena_labels(labels or {})
        try:
            defaults = _DEFAULTS_BY_PROTOCOL[
                protocol or WireProtocol(label_values.get("protocol", "arena").lower())
            ]
        except ValueError:
            raise _create_label_error("protocol", f"one of {', '.join(WireProtocol)}") from None
        port_text, sessions_text = label_values.get("port"), label_values.get("sessions")
        return cls(
            protocol=defaults.protocol,
            port=port or (_parse_integer(port_text) if port_text else defaults.port),
            path=label_values.get("path", defaults.path),
            sessions=_parse_integer(sessions_text) if sessions_text else defaults.sessions,
        )

    def to_labels(self) -> dict[str, str]:
        """Return the image labels from which `from_labels` creates an equal configuration."""
        return {LABEL_PREFIX + name: str(value) for name, value in asdict(self).items() if value}

    @property
    def supports_turns(self) -> bool:
        """Whether the protocol supports turns mode."""
        return self.protocol in (WireProtocol.ARENA, WireProtocol.OPENAI_REALTIME)

    def require_turns(self) -> None:
        """Raise `InputError` if the protocol does not support turns mode."""
        if not self.supports_turns:
            raise InputError(
                f"This suite is played turn by turn, and the {self.protocol} protocol has no "
                "turns. Use an agent with the protocol arena or openai-realtime."
            )

    def limit_concurrency(self, concurrency: int) -> int:
        """Return the requested `concurrency`, capped at the agent's session limit."""
        return min(concurrency, self.sessions or concurrency)


def _select_arena_labels(labels: Mapping[str, object]) -> dict[str, str]:
    """Return the non-empty values of `LABELS`, keyed by name without `LABEL_PREFIX`."""
    label_values = {}
    for label, value in labels.items():
        if label in LABELS:
            # An empty value counts as unset, because that is the only way for a Dockerfile to
            # remove a label of its base image.
            if text := str(value or "").strip():
                label_values[label.removeprefix(LABEL_PREFIX)] = text
        elif "arena" in label.lower() and (
            close_matches := difflib.get_close_matches(
                label.lower(), LABELS, 1, MIN_MISSPELLING_SIMILARITY
            )
        ):
            raise LabelError(
                f"The image has a label that looks like a misspelling of {close_matches[0]}. "
                "Correct its name in the Dockerfile."
            )
    return label_values


def _parse_integer(text: str) -> int:
    """Parse `text` as a decimal integer, or return 0, which every field rejects."""
    return int(text) if re.fullmatch(r"[0-9]{1,9}", text) else 0


def _create_label_error(name: str, expected: str) -> LabelError:
    return LabelError(f"The label {LABEL_PREFIX}{name} must be {expected}. Correct the Dockerfile.")


DEFAULT_CONNECTION_CONFIG = ConnectionConfig()
_DEFAULTS_BY_PROTOCOL = {
    WireProtocol.ARENA: DEFAULT_CONNECTION_CONFIG,
    WireProtocol.OPENAI_REALTIME: ConnectionConfig(
        WireProtocol.OPENAI_REALTIME, path="/v1/realtime"
    ),
    WireProtocol.MOSHI: ConnectionConfig(WireProtocol.MOSHI, 8998, "/api/chat", sessions=1),
    WireProtocol.PIPECAT: ConnectionConfig(WireProtocol.PIPECAT, 8765, sessions=1),
}
