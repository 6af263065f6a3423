"""The adapter for OpenAI's Realtime API over a WebSocket, in its current and beta versions."""

import base64
import json
from dataclasses import dataclass
from typing import Any

from duplex_sim import protocol
from duplex_sim.adapters.interface import (
    CLEAR,
    OUT_OF_CREDIT_CODES,
    READY,
    WIRE_SAMPLE_RATE_HZ,
    AgentAccessError,
    ToAgent,
    ToSession,
    Translation,
    create_bad_message_error,
    create_text_message,
    parse_json_object,
)
from duplex_sim.adapters.resampler import RESAMPLER_DELAY_S, StreamingResampler
from duplex_sim.audio import SAMPLE_RATE_HZ, to_pcm
from duplex_sim.errors import AgentError

AUDIO_DELTA_TYPES = ("response.output_audio.delta", "response.audio.delta")
TEXT_DELTA_TYPES = (
    *("response.output_text.delta", "response.output_audio_transcript.delta"),
    *("response.text.delta", "response.audio_transcript.delta"),
)
ACCESS_ERROR_CAUSES = {
    "invalid_api_key": "the API key is invalid",
    **dict.fromkeys(OUT_OF_CREDIT_CODES, "the account's quota is exhausted"),
    "rate_limit_exceeded": "the account's rate limit is reached",
    "model_not_found": "the requested model does not exist",
    "missing_model": "the URL names no model",
}
"""The explanation of each error code, or code suffix, that means that access is denied."""

MAX_ITEM_ID_LENGTH, MAX_PENDING_ITEMS = 256, 200
"""These limits bound memory, because each item and its ID are kept until the item has been played.
A response has one or two items."""

MIN_COMMIT_S = 0.1
"""The minimum duration of input audio that `input_audio_buffer.commit` accepts."""


@dataclass
class _ItemPlayback:
    """The playback state of one assistant message (a conversation item)."""

    sample_count: int = 0
    end_s: float = 0.0
    """The monotonic time at which the item's audio received so far finishes playing."""
    is_complete: bool = False
    """Whether the item's response has ended, so that no more audio will arrive for it."""


class RealtimeAdapter:
    def __init__(self) -> None:
        self._resampler = StreamingResampler(SAMPLE_RATE_HZ, WIRE_SAMPLE_RATE_HZ)
        self._is_turns_mode = False
        self._is_beta = False
        self._is_ready = False
        self._speech_interrupts = True
        self._wants_audio = True
        self._turn_sample_count = 0
        self._items: dict[str, _ItemPlayback] = {}
        self._truncated_item_ids: set[str] = set()
        self._playback_end_s = 0.0
        self._last_response_id: object = None
        """The ID of the response that sent the most recent audio."""

    def translate_session_message(self, message: bytes | str) -> Translation:
        if isinstance(message, bytes):
            yield self._encode_audio_append(message)
            return
        match fields := json.loads(message):
            case {"type": "session.start", "mode": mode}:
                self._is_turns_mode = mode == "turns"
            case {"type": "turn.start", "want": modalities}:
                self._wants_audio, self._turn_sample_count = "audio" in modalities, 0
                if text := fields.get("text"):
                    content = [{"type": "input_text", "text": text}]
                    item = {"type": "message", "role": "user", "content": content}
                    yield _encode_event("conversation.item.create", item=item)
            case {"type": "turn.end"}:
                yield from self._end_turn()

    def translate_agent_message(self, message: bytes | str, now: float) -> Translation:
        if isinstance(message, bytes):
            raise create_bad_message_error(
                "a binary message, but the Realtime API uses only text messages"
            )
        match event := parse_json_object(message):
            case {"type": event_type} if event_type in AUDIO_DELTA_TYPES:
                yield from self._translate_audio_delta(event, now)
            case {"type": event_type, "delta": str(text)} if event_type in TEXT_DELTA_TYPES:
                yield create_text_message(text)
            case {"type": "session.created"}:
                yield self._encode_session_update(event.get("session"))
            case {"type": "session.updated"}:
                self._read_session_settings(event.get("session"))
                yield from self._signal_ready_once()
            case {"type": "input_audio_buffer.speech_started"}:
                # An agent that does not stop for backchannels still reports the start of speech.
                if self._speech_interrupts and not self._is_turns_mode:
                    yield from self._stop_playing(now)
            case {"type": "response.created"}:
                self._truncated_item_ids.clear()
            case {"type": "response.done"}:
                yield from self._end_response(event.get("response"), now)
            case {"type": "error"}:
                failure = _convert_error(event.get("error"), "an error")
                # Other errors are harmless in a running duplex session. An example is a truncation
                # that arrived too late.
                if (
                    isinstance(failure, AgentAccessError)
                    or self._is_turns_mode
                    or not self._is_ready
                ):
                    raise failure

    def _encode_audio_append(self, pcm: bytes) -> ToAgent:
        self._turn_sample_count += len(pcm) // 2
        audio = to_pcm(self._resampler.push_pcm(pcm)).tobytes()
        return _encode_event("input_audio_buffer.append", audio=base64.b64encode(audio).decode())

    def _end_turn(self) -> Translation:
        if self._turn_sample_count:
            # The padding also flushes the samples that remain in the resampler.
            padding_s = max(
                2 * RESAMPLER_DELAY_S, MIN_COMMIT_S - self._turn_sample_count / SAMPLE_RATE_HZ
            )
            yield self._encode_audio_append(bytes(2 * round(padding_s * SAMPLE_RATE_HZ)))
            yield _encode_event("input_audio_buffer.commit")
        if self._is_beta:
            response = {"modalities": ["text", "audio"] if self._wants_audio else ["text"]}
        else:
            # An audio response includes its transcript.
            response = {"output_modalities": ["audio" if self._wants_audio else "text"]}
        yield _encode_event("response.create", response=response)

    def _encode_session_update(self, session: Any) -> ToAgent:
        """Return a `session.update` event that selects PCM audio and sets the turn detection.

        In duplex mode, an agent that has its own turn detection keeps it.
        """
        self._is_beta = _get_nested(session, "type") != "realtime"
        self._read_session_settings(session)
        turn_settings: dict[str, object] = {}
        if self._is_turns_mode:
            turn_settings["turn_detection"] = None
        elif self._get_turn_detection(session) is None:
            turn_settings["turn_detection"] = {"type": "server_vad"}
        if self._is_beta:
            settings = {
                "input_audio_format": "pcm16",
                "output_audio_format": "pcm16",
                **turn_settings,
            }
        else:
            pcm_format = {"format": {"type": "audio/pcm", "rate": WIRE_SAMPLE_RATE_HZ}}
            settings = {
                "type": "realtime",
                "audio": {"input": {**pcm_format, **turn_settings}, "output": pcm_format},
            }
        return _encode_event("session.update", session=settings)

    def _read_session_settings(self, session: Any) -> None:
        """Record whether `session` is configured to interrupt a response when the user speaks."""
        interrupts = _get_nested(self._get_turn_detection(session), "interrupt_response")
        if isinstance(interrupts, bool):
            self._speech_interrupts = interrupts

    def _get_turn_detection(self, session: Any) -> Any:
        return _get_nested(
            session, *(() if self._is_beta else ("audio", "input")), "turn_detection"
        )

    def _signal_ready_once(self) -> Translation:
        if not self._is_ready:
            self._is_ready = True
            yield READY

    def _translate_audio_delta(self, event: dict[str, Any], now: float) -> Translation:
        try:
            pcm = base64.b64decode(event["delta"], validate=True)
        except (KeyError, TypeError, ValueError):
            raise create_bad_message_error("an audio delta that is not base64") from None
        self._playback_end_s = max(now, self._playback_end_s)
        if isinstance(item_id := event.get("item_id"), str):
            if item_id in self._truncated_item_ids:
                return
            if len(item_id) > MAX_ITEM_ID_LENGTH or len(self._items) > MAX_PENDING_ITEMS:
                raise create_bad_message_error("an overlong item_id, or too many items at once")
            item = self._items.setdefault(item_id, _ItemPlayback())
            item.sample_count += len(pcm) // 2
            item.end_s = self._playback_end_s = (
                self._playback_end_s + len(pcm) / 2 / WIRE_SAMPLE_RATE_HZ
            )
        self._last_response_id = event.get("response_id")
        # The agent's first audio may arrive before its `session.updated` event.
        yield from self._signal_ready_once()
        yield ToSession(pcm)

    def _stop_playing(self, now: float) -> Translation:
        """Clear the queued audio, and tell the agent how much of each item was played."""
        yield CLEAR
        for item_id, item in self._items.items():
            if item.end_s > now or not item.is_complete:
                played_s = max(
                    0.0, item.sample_count / WIRE_SAMPLE_RATE_HZ - max(0.0, item.end_s - now)
                )
                yield _encode_event(
                    "conversation.item.truncate",
                    item_id=item_id,
                    content_index=0,
                    audio_end_ms=int(1000 * played_s),
                )
                self._truncated_item_ids.add(item_id)
        self._items.clear()
        self._playback_end_s = now

    def _end_response(self, response: Any, now: float) -> Translation:
        status = _get_nested(response, "status")
        if status == "failed":
            raise _convert_error(
                _get_nested(response, "status_details", "error"), "a failed response"
            )
        if self._is_turns_mode:
            yield ToSession(protocol.encode_message("response.end"))
        elif status == "cancelled" and self._last_response_id in (
            None,
            _get_nested(response, "id"),
        ):
            yield from self._stop_playing(now)
        self._truncated_item_ids.clear()
        self._items = {
            item_id: _ItemPlayback(item.sample_count, item.end_s, is_complete=True)
            for item_id, item in self._items.items()
            if item.end_s > now and not self._is_turns_mode
        }


def _encode_event(event_type: str, **fields: object) -> ToAgent:
    # The JSON is escaped to ASCII, because an ID from the agent may contain an unpaired surrogate,
    # which UTF-8 cannot encode.
    return ToAgent(json.dumps({"type": event_type, **fields}))


def _get_nested(value: Any, *keys: str) -> Any:
    """Return the value at the path `keys` in nested dictionaries, or None if it is missing."""
    for key in keys:
        value = value.get(key) if isinstance(value, dict) else None
    return value


def _convert_error(error: Any, description: str) -> AgentError:
    """Convert the API's `error` object to an `AgentError` that does not quote the agent."""
    error_identifiers = (_get_nested(error, "code"), _get_nested(error, "type"))
    for code, cause in ACCESS_ERROR_CAUSES.items():
        if any(
            isinstance(identifier, str) and identifier.endswith(code)
            for identifier in error_identifiers
        ):
            return AgentAccessError(cause)
    return create_bad_message_error(f"{description}. The agent's log may show the cause")
