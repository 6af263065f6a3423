"""Tests of the Realtime adapter. Every message is validated against the `openai` package's
types."""

import base64
import json

import pydantic
import pytest
from openai.types import realtime as current
from openai.types.beta import realtime as beta

from duplex_sim.adapters.interface import CLEAR, READY, AgentAccessError, ToAgent
from duplex_sim.adapters.realtime import RealtimeAdapter
from duplex_sim.errors import AgentError
from duplex_sim.protocol import SessionMode, encode_message, encode_session_start, encode_turn_start

EVENT_VALIDATORS = {
    is_beta: tuple(map(pydantic.TypeAdapter, (api.RealtimeClientEvent, api.RealtimeServerEvent)))
    for is_beta, api in ((False, current), (True, beta))
}


def list_unknown_fields(value):
    """Return the names of all extra fields, which the package accepts but the API would reject."""
    if isinstance(value, pydantic.BaseModel):
        return [*(value.model_extra or ()), *list_unknown_fields([child for _, child in value])]
    return (
        [name for child in value for name in list_unknown_fields(child)]
        if isinstance(value, list)
        else []
    )


class RealtimeHarness:
    """Drives a `RealtimeAdapter`, and collects what it sends to the agent and to the session."""

    def __init__(self, is_beta):
        self.is_beta, self.adapter = is_beta, RealtimeAdapter()
        self.sent_to_agent, self.sent_to_session = [], []

    def open_session(self, mode=SessionMode.DUPLEX, **turn_detection):
        """Complete the handshake, and return the session settings that the adapter requested."""
        turn_settings = {"turn_detection": {"type": "server_vad", **turn_detection}}
        session = (
            turn_settings
            if self.is_beta
            else {"type": "realtime", "audio": {"input": turn_settings}}
        )
        self.send_from_session(encode_session_start("id", mode))
        self.receive_event("session.created", session=session)
        assert not self.sent_to_session
        self.receive_event("session.updated", session=session)
        assert self.sent_to_session.pop() == READY
        return self.sent_to_agent.pop()["session"]

    def send_from_session(self, message):
        self._collect_messages(self.adapter.translate_session_message(message))

    def receive_event(self, event_type, now=0.0, **fields):
        message = json.dumps({"type": event_type, "event_id": "e", **fields})
        EVENT_VALIDATORS[self.is_beta][1].validate_json(message)
        self._collect_messages(self.adapter.translate_agent_message(message, now))

    def receive_delta(self, content_type, delta, now=0.0, item_id="a", response_id="r"):
        event_type = f"response.{'' if self.is_beta else 'output_'}{content_type}.delta"
        identifiers = {
            "item_id": item_id,
            "response_id": response_id,
            "output_index": 0,
            "content_index": 0,
        }
        self.receive_event(event_type, now, delta=delta, **identifiers)

    def receive_audio(self, length_s, now, **ids):
        self.receive_delta(
            "audio", base64.b64encode(bytes(round(48_000 * length_s))).decode(), now, **ids
        )

    def receive_speech_started(self, now):
        self.receive_event(
            "input_audio_buffer.speech_started", now, audio_start_ms=0, item_id="user"
        )

    def receive_response_done(self, status, now=0.0, response_id="r", **fields):
        self.receive_event(
            "response.done", now, response={"id": response_id, "status": status, **fields}
        )

    def list_truncations(self):
        return [(event["item_id"], event["audio_end_ms"]) for event in self.sent_to_agent]

    def _collect_messages(self, translation):
        for translated in translation:
            if isinstance(translated, ToAgent):
                assert not list_unknown_fields(
                    EVENT_VALIDATORS[self.is_beta][0].validate_json(translated.message)
                )
                self.sent_to_agent.append(json.loads(translated.message))
            else:
                self.sent_to_session.append(translated)


@pytest.fixture(params=[False, True], ids=["current", "beta"])
def harness(request):
    return RealtimeHarness(request.param)


def test_frame_is_sent_at_24_khz_and_existing_turn_detection_is_kept(harness):
    assert "turn_detection" not in json.dumps(harness.open_session(silence_duration_ms=900))
    harness.send_from_session(bytes(640))
    assert [len(base64.b64decode(event["audio"])) for event in harness.sent_to_agent] == [960]


def test_duplex_session_enables_turn_detection_if_it_is_off(harness):
    harness.send_from_session(encode_session_start("id", SessionMode.DUPLEX))
    harness.receive_event(
        "session.created", session={} if harness.is_beta else {"type": "realtime"}
    )
    assert '"turn_detection": {"type": "server_vad"}' in json.dumps(harness.sent_to_agent)


def test_barge_in_clears_the_queue_and_reports_the_played_duration(harness):
    harness.open_session()
    harness.receive_audio(1, now=10)
    harness.receive_audio(4, now=12)  # This chunk follows a gap of 1 s.
    harness.receive_audio(2, now=12, item_id="b")
    harness.receive_speech_started(now=13.5)
    assert harness.sent_to_session[-1] == CLEAR
    assert harness.list_truncations() == [("a", 2_500), ("b", 0)]


def test_audio_in_flight_at_a_barge_in_is_discarded(harness):
    harness.open_session()
    harness.receive_audio(1, now=0)
    harness.receive_speech_started(now=3)
    harness.receive_audio(1, now=3.01)
    assert harness.sent_to_session[-1] == CLEAR
    assert harness.list_truncations() == [("a", 1_000)]
    harness.receive_response_done("cancelled", now=3.02)
    harness.receive_audio(0.5, now=5)
    assert len(harness.sent_to_session[-1].message) == 24_000


def test_fully_played_reply_is_not_truncated(harness):
    harness.open_session()
    harness.receive_audio(2, now=0)
    harness.receive_response_done("completed", now=0.1)
    harness.receive_speech_started(now=2.5)
    assert harness.sent_to_agent == []


def test_agent_without_interrupt_response_is_cleared_only_when_it_cancels(harness):
    harness.open_session(interrupt_response=False)
    harness.receive_audio(5, now=0)
    harness.receive_speech_started(now=1)
    harness.receive_response_done("cancelled", now=1.5, response_id="an earlier one")
    assert CLEAR not in harness.sent_to_session
    harness.receive_response_done("cancelled", now=2)
    assert harness.sent_to_session[-1] == CLEAR
    assert harness.list_truncations() == [("a", 2_000)]


@pytest.mark.parametrize("wants_audio", [False, True])
def test_turn_is_committed_explicitly_and_its_reply_is_ended(harness, wants_audio):
    assert '"turn_detection": null' in json.dumps(harness.open_session(SessionMode.TURNS))
    for message in (
        encode_turn_start("Which?", wants_audio),
        bytes(640),
        encode_message("turn.end"),
    ):
        harness.send_from_session(message)
    item, *appended, commit, create = harness.sent_to_agent
    assert item["item"]["content"] == [{"type": "input_text", "text": "Which?"}]
    assert (
        sum(len(base64.b64decode(event["audio"])) for event in appended) == 4_800
    )  # This is 100 ms.
    assert commit["type"] == "input_audio_buffer.commit"
    assert ("audio" in json.dumps(create)) is wants_audio
    harness.receive_delta("audio_transcript" if wants_audio else "text", "That one.")
    harness.receive_response_done("completed")
    assert [translated.message for translated in harness.sent_to_session] == [
        encode_message("text", text="That one."),
        encode_message("response.end"),
    ]


def test_text_only_turn_commits_no_audio(harness):
    harness.open_session(SessionMode.TURNS)
    harness.send_from_session(encode_turn_start("Hello", False))
    harness.send_from_session(encode_message("turn.end"))
    assert [event["type"] for event in harness.sent_to_agent] == [
        "conversation.item.create",
        "response.create",
    ]


def test_failed_response_is_a_fault_and_a_rejected_truncation_is_not(harness):
    harness.open_session()
    harness.receive_event("error", error={"type": "invalid_request_error", "message": "Too long."})
    with pytest.raises(AgentError, match="failed response"):
        harness.receive_response_done("failed")
    for error in ({"type": "insufficient_quota"}, {"code": "project_spend_limit_exceeded"}):
        with pytest.raises(AgentAccessError, match="quota"):
            harness.receive_response_done("failed", status_details={"error": error})
