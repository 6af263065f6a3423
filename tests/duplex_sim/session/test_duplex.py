import json
from dataclasses import replace
from unittest.mock import patch

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from duplex_sim.audio import SAMPLE_RATE_HZ
from duplex_sim.errors import Fault
from duplex_sim.limits import SessionLimits
from duplex_sim.session.anchor import Anchor
from duplex_sim.session.base import SessionState
from duplex_sim.session.duplex import DuplexScript, DuplexSession, StopDecision
from tests.support.simulation import (
    CLEAR_MESSAGE,
    DISCONNECT_ERROR,
    FakeMessageSender,
    create_scripted_agent,
    create_silence_pcm,
    create_speech_pcm,
    encode_ready_message,
    simulate_session,
)

BEEP_PCM = np.full(SAMPLE_RATE_HZ // 10, 1000, "<i2").tobytes()


def find_onsets_s(recording):
    is_audible = recording.agent_pcm != 0
    return (
        np.flatnonzero(is_audible & ~np.roll(is_audible, 1)) / recording.agent_sample_rate_hz
    ).tolist()


def start_session(length_s=1):
    """Return a session of `length_s` of silence that became ready at time 5, and its sender."""
    sender = FakeMessageSender()
    session = DuplexSession(DuplexScript(create_silence_pcm(length_s)), sender, SessionLimits(), 0)
    session.message_received(encode_ready_message(), 5)
    return session, sender


def test_session_start_reveals_only_a_random_id():
    first, second = (json.loads(start_session()[1].sent[0]) for _ in range(2))
    assert first.pop("session_id") != second.pop("session_id")
    assert first == {"type": "session.start", "protocol": 1, "mode": "duplex", "sample_rate": 16000}


def test_frame_is_due_at_the_time_of_its_last_sample():
    session, sender = start_session()
    session.tick(5.0199)
    assert len(sender.sent) == 1
    session.tick(5.0201)
    assert [len(frame) for frame in sender.sent[1:]] == [640]


def test_all_audio_is_sent_before_session_end():
    pcm, sender = np.arange(1000, dtype="<i2"), FakeMessageSender()
    session = DuplexSession(DuplexScript(pcm), sender, SessionLimits(), 0)
    session.message_received(encode_ready_message(), 0)
    session.tick(1)
    assert b"".join(sender.sent[1:-1]) == pcm.tobytes().ljust(4 * 640, b"\0")
    assert json.loads(sender.sent[-1]) == {"type": "session.end"}
    assert sender.closed


def test_send_cost_does_not_accumulate_as_drift():
    agent = create_scripted_agent({1: [BEEP_PCM], 59: [BEEP_PCM]})
    recording = simulate_session(DuplexScript(create_silence_pcm(60)), agent, send_cost_s=0.002)
    assert find_onsets_s(recording) == [1, 59]


@pytest.mark.parametrize("delay_s", [0, 0.3, 1])
def test_network_delay_shifts_the_onset_by_the_same_amount(delay_s):
    recording = simulate_session(
        DuplexScript(create_silence_pcm(4)), create_scripted_agent({1: [BEEP_PCM]}), delay_s=delay_s
    )
    assert find_onsets_s(recording) == [pytest.approx(1 + delay_s)]


@pytest.mark.parametrize("chunk_s", [0.013, 0.02, 1])
def test_recording_is_independent_of_chunk_size(chunk_s):
    reply, chunk_bytes = create_speech_pcm(3, 24_000), 2 * round(chunk_s * 24_000)
    chunks = [reply[offset : offset + chunk_bytes] for offset in range(0, len(reply), chunk_bytes)]
    recording = simulate_session(
        DuplexScript(create_silence_pcm(5)), create_scripted_agent({1: chunks}), rate=24_000
    )
    assert recording.agent_pcm.tobytes() == bytes(48_000) + reply + bytes(48_000)


@pytest.mark.parametrize(("reply_s", "cut_off"), [(0.5, False), (3, True)])
def test_audio_still_queued_at_the_end_is_reported_as_cut_off(reply_s, cut_off):
    recording = simulate_session(
        DuplexScript(create_silence_pcm(2)),
        create_scripted_agent({1: [create_speech_pcm(reply_s)]}),
    )
    assert recording.log.cut_off is cut_off
    assert len(recording.agent_pcm) == 2 * SAMPLE_RATE_HZ


@pytest.mark.parametrize(("blocked_s", "expected_disturbed"), [(0.004, False), (0.3, True)])
def test_simulator_lateness_is_recorded(blocked_s, expected_disturbed):
    session, _ = start_session(10)
    session.tick(session.deadline + blocked_s)
    while session.state is SessionState.STREAMING:
        session.tick(session.deadline)
    timing_stats = session.get_recording().log.health
    assert timing_stats.late_max_s == pytest.approx(blocked_s)
    assert timing_stats.is_disturbed is expected_disturbed


def test_lateness_from_receiving_agent_messages_does_not_disturb_the_session():
    session, sender = start_session(10)
    sender.receive_cpu_time.record_read(session.deadline + 0.3, 0.3)
    session.tick(session.deadline + 0.3)
    assert not session.get_recording().log.health.is_disturbed


def test_constant_small_lateness_disturbs_the_session():
    session, _ = start_session(10)
    while session.state is SessionState.STREAMING:
        session.tick(session.deadline + 0.015)
    assert session.get_recording().log.health.is_disturbed


def encode_text_message(length):
    return json.dumps({"type": "text", "text": "a" * length})


@pytest.mark.parametrize(
    ("messages", "fault"),
    [
        (
            [
                bytes(2 * SAMPLE_RATE_HZ * 299),
                CLEAR_MESSAGE,
                bytes(2 * SAMPLE_RATE_HZ * 299),
                encode_text_message(100_000),
            ],
            None,
        ),
        ([bytes(2 * SAMPLE_RATE_HZ * 301)], Fault.TOO_MUCH_AUDIO),
        ([encode_text_message(60_000), encode_text_message(60_000)], Fault.TOO_MUCH_TEXT),
        ([encode_text_message(300_000)], Fault.MESSAGE_TOO_LARGE),
        (["hello"], Fault.BAD_MESSAGE),
        ([DISCONNECT_ERROR], Fault.DISCONNECTED),
    ],
    ids=lambda value: value if isinstance(value, Fault) else "",
)
def test_each_limit_has_a_named_fault(messages, fault):
    assert (
        simulate_session(
            DuplexScript(create_silence_pcm(2)), create_scripted_agent({1: messages})
        ).log.fault
        is fault
    )


def test_missing_session_ready_is_a_fault():
    session = DuplexSession(
        DuplexScript(create_silence_pcm(1)), FakeMessageSender(), SessionLimits(), 0
    )
    session.tick(29.9)
    assert session.state is SessionState.HANDSHAKE
    session.tick(30)
    assert session.get_recording().log.fault is Fault.NOT_READY


def test_audio_before_session_ready_is_a_fault():
    session = DuplexSession(
        DuplexScript(create_silence_pcm(1)), FakeMessageSender(), SessionLimits(), 0
    )
    session.message_received(BEEP_PCM, 0)
    assert session.get_recording().log.fault is Fault.BAD_MESSAGE


def test_unanswered_close_is_a_stall():
    session, _ = start_session()
    while session.state is not SessionState.CLOSED:
        session.tick(session.deadline)
    assert session.get_recording().log.fault is Fault.STALLED


def test_a_backlog_of_unsent_audio_is_a_stall():
    session, sender = start_session(5)
    sender.unsent_bytes = 11 * 2 * SAMPLE_RATE_HZ
    session.tick(session.deadline + 0.5)
    assert session.get_recording().log.fault is Fault.STALLED


def test_text_messages_are_concatenated():
    assert (
        simulate_session(
            DuplexScript(create_silence_pcm(2)),
            create_scripted_agent({1: [encode_text_message(1), encode_text_message(2)]}),
        ).log.text
        == "aaa"
    )


def create_anchored_script():
    """Return a script whose prompt has the sample value 1, and whose event has the value 2."""
    pcm = create_silence_pcm(12)
    pcm[: SAMPLE_RATE_HZ // 2], pcm[6 * SAMPLE_RATE_HZ : 7 * SAMPLE_RATE_HZ] = 1, 2
    return DuplexScript(
        pcm, Anchor(prompt_end_s=0.5, hold_s=5.5, resume_s=5.8, event_s=6, offset_s=1.2)
    )


@pytest.mark.parametrize("answer_s", [0.8, 3, 9])
def test_anchored_event_starts_at_its_offset_into_the_answer(answer_s):
    recording = simulate_session(
        create_anchored_script(), create_scripted_agent({answer_s: [create_speech_pcm(10)]})
    )
    event = np.flatnonzero(recording.user_pcm == 2) / SAMPLE_RATE_HZ
    assert event[0] == pytest.approx(answer_s + 1.2, abs=0.06)
    assert event[0] == pytest.approx(6 + recording.log.event_shift_s)
    assert len(event) == SAMPLE_RATE_HZ
    assert recording.log.duration_s == pytest.approx(event[0] + 6)


def test_a_filler_does_not_anchor_the_event():
    recording = simulate_session(
        create_anchored_script(),
        create_scripted_agent({1: [create_speech_pcm(0.5)], 4: [create_speech_pcm(10)]}),
    )
    assert np.flatnonzero(recording.user_pcm == 2)[0] / SAMPLE_RATE_HZ == pytest.approx(
        4 + 1.2, abs=0.06
    )


def test_event_due_in_a_pause_waits_until_the_agent_resumes():
    recording = simulate_session(
        create_anchored_script(),
        create_scripted_agent({1: [create_speech_pcm(0.7)], 2.4: [create_speech_pcm(10)]}),
    )
    assert 2.4 < np.flatnonzero(recording.user_pcm == 2)[0] / SAMPLE_RATE_HZ < 3


def test_event_plays_after_ten_seconds_without_an_answer():
    recording = simulate_session(create_anchored_script(), create_scripted_agent({}))
    assert np.flatnonzero(recording.user_pcm == 2)[0] / SAMPLE_RATE_HZ == pytest.approx(10.5)


@settings(max_examples=25)
@given(
    st.dictionaries(st.floats(0.02, 12), st.sampled_from([CLEAR_MESSAGE, 0.1, 0.3, 0.7, 1.2, 5])),
    st.floats(0.8, 2),
    st.floats(0, 0.2),
)
def test_preparing_frames_in_batches_does_not_change_the_recording(schedule, offset_s, lead_s):
    messages_by_time = {
        time_s: [step if step == CLEAR_MESSAGE else create_speech_pcm(step)]
        for time_s, step in schedule.items()
    }
    script = create_anchored_script()
    script = replace(
        script,
        anchor=replace(script.anchor, offset_s=offset_s, resume_s=6 - lead_s),
        stop_policy=lambda recording: StopDecision(
            recording.log.duration_s + 1.1, recording.log.duration_s > 9
        ),
    )
    batched = simulate_session(script, create_scripted_agent(messages_by_time))
    with patch("duplex_sim.session.duplex.MAX_PREPARED_FRAMES", 1):
        unbatched = simulate_session(script, create_scripted_agent(messages_by_time))
    assert batched.log == unbatched.log
    assert np.array_equal(batched.user_pcm, unbatched.user_pcm)


def test_stop_decision_during_a_batch_ends_the_session_at_the_next_frame():
    session, sender = start_session(10)
    session.tick(5.101)
    session.apply_stop_decision(StopDecision(0.05, is_final=True))
    session.tick(5.121)
    assert (sender.closed, session.get_recording().log.duration_s) == (True, 0.12)


def test_failed_session_records_only_the_sent_frames():
    session, _ = start_session(10)
    session.tick(5.101)
    session.connection_ended(DISCONNECT_ERROR)
    assert session.get_recording().log.duration_s == 0.1


MESSAGES = st.one_of(
    st.binary(max_size=3000),
    st.text('{}[]":,a1', max_size=30),
    st.sampled_from(
        [
            CLEAR_MESSAGE,
            encode_ready_message(8000),
            '{"type":"response.end"}',
            encode_text_message(5),
            "{}",
            DISCONNECT_ERROR,
        ]
    ),
)


@given(
    st.dictionaries(st.floats(0.02, 1), st.lists(MESSAGES, max_size=4), max_size=4),
    st.integers(8000, 96_000),
)
def test_both_tracks_have_the_session_duration_for_any_agent_messages(schedule, rate):
    recording = simulate_session(
        DuplexScript(create_silence_pcm(1)), create_scripted_agent(schedule), rate=rate
    )
    assert recording.log.fault in (None, Fault.BAD_MESSAGE, Fault.DISCONNECTED)
    assert len(recording.user_pcm) == round(recording.log.duration_s * SAMPLE_RATE_HZ)
    assert len(recording.agent_pcm) == round(recording.log.duration_s * rate)


def test_stop_policy_runs_at_its_requested_time_and_can_end_the_session():
    check_times_s = []

    def stop_policy(recording):
        check_times_s.append(recording.log.duration_s)
        return (
            StopDecision(2, is_final=False)
            if len(check_times_s) == 1
            else StopDecision(3, is_final=True)
        )

    log = simulate_session(
        DuplexScript(create_silence_pcm(10), stop_policy=stop_policy), create_scripted_agent({})
    ).log
    assert check_times_s == [0.02, 2]
    assert (log.duration_s, log.ended_early, log.fault) == (3, True, None)
