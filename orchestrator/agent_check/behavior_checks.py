"""Checks of an agent's turn-taking and audio, which apply the scorer's rules to the
probe sessions.
"""

from collections.abc import Iterator, Sequence

from duplex_sim.audio import AUDIBLE_PEAK, Audio
from duplex_sim.recording import Recording
from duplex_sim.session.anchor import ANSWER_TIMEOUT_S
from duplex_sim.span import Span
from orchestrator.agent_check import probe_scripts
from orchestrator.agent_check.audio_checks import (
    count_dropouts,
    estimate_pitch_hz,
    has_speech_at_another_rate,
    is_float32_audio,
)
from orchestrator.agent_check.probe_sessions import ProbeSession
from orchestrator.agent_check.results import (
    AgentCheckResult,
    CheckTopic,
    create_ok_result,
    create_problem_result,
    create_skipped_result,
)
from scoring.duplex.turn_analysis import MAX_REACTION_S, Overlap, analyze_turns
from scoring.vad.detection import detect_speech, find_abrupt_ends_s

VOICE_PITCH_RANGE_HZ = (70, 370)
"""The pitch range of adult voices, with a margin.

A pitch outside it indicates a wrong sample rate.
"""

MAX_READ_STALL_S = 1.0
"""The maximum time for which an agent may leave its connection unread.

After a longer stall, the agent receives an interruption too late to stop speaking in time.
"""

MAX_DROPOUT_COUNT = 2


def check_silent_session(recording: Recording) -> AgentCheckResult:
    """Check that the agent does not speak during a session in which the user is silent."""
    if speech := detect_speech(recording.get_agent_audio()):
        detail = f"The agent spoke {speech[0].start_s:.1f} s into a silent session."
        return create_problem_result(CheckTopic.GREETING, "greets", detail, fatal=False)
    return create_ok_result(
        CheckTopic.GREETING,
        f"The agent did not speak during {probe_scripts.SILENCE_S:g} s of silence.",
    )


def check_conversation(session: ProbeSession, has_greeting: bool) -> Iterator[AgentCheckResult]:
    """Check the timing, answer, sample rate and barge-in handling of a duplex session.

    `has_greeting` is whether the agent spoke in the silent session.
    """
    recording, audio = session.recording, session.recording.get_agent_audio()
    speech, log = detect_speech(audio), recording.log
    sample = probe_scripts.load_probe_sample().with_shifted_event(log.event_shift_s)
    analysis = analyze_turns(sample, speech, find_abrupt_ends_s(audio, speech), log)
    yield _check_real_time(session)
    if not analysis.turns or is_float32_audio(recording.agent_pcm):
        yield _diagnose_missing_speech(recording)
        return
    if not analysis.answered:
        detail = f"The agent gave no answer within {ANSWER_TIMEOUT_S:g} s of the request."
        yield create_problem_result(CheckTopic.ANSWER, "no_answer", detail, fatal=True)
    elif analysis.first_response_latency_s is not None:
        detail = (
            f"The agent started to answer {analysis.first_response_latency_s:.2f} s after the "
            "request."
        )
        yield create_ok_result(CheckTopic.ANSWER, detail)
    elif has_greeting:
        yield create_skipped_result(
            CheckTopic.ANSWER, "The agent's answer cannot be distinguished from its greeting."
        )
    else:
        yield create_problem_result(
            CheckTopic.ANSWER,
            "interrupts",
            "The agent started to speak during the request.",
            fatal=False,
        )
    yield _check_pitch(audio, speech, recording.agent_sample_rate_hz)
    yield _check_barge_in(analysis.overlap)


def check_dialogue(recording: Recording, is_required: bool) -> Iterator[AgentCheckResult]:
    """Check a turn-based session. `is_required` is whether the agent must support that mode."""
    log, audio = recording.log, recording.get_agent_audio()
    speech = detect_speech(audio)
    if log.fault:
        detail = log.fault_message or ""
    elif not log.exchanges[-1].text.strip():
        detail = "The agent sent no text in reply to a text turn."
    elif not recording.agent_pcm.any():
        detail = "The agent sent no audio in reply to a turn that requested audio."
    else:
        yield create_ok_result(
            CheckTopic.TURNS,
            f"The agent replied to a speech turn and a text turn in {log.duration_s:.1f} s.",
        )
        if is_required and (not speech or is_float32_audio(recording.agent_pcm)):
            yield _diagnose_missing_speech(recording)
        elif is_required:
            yield _check_pitch(audio, speech, recording.agent_sample_rate_hz)
        return
    yield create_problem_result(
        CheckTopic.TURNS, "no_turns", detail, fatal=is_required and bool(log.fault)
    )


def _diagnose_missing_speech(recording: Recording) -> AgentCheckResult:
    topic, pcm = CheckTopic.ANSWER, recording.agent_pcm
    if pcm.max(initial=0) <= AUDIBLE_PEAK:
        cause = "no_answer"
        detail = f"The agent sent no audible audio within {ANSWER_TIMEOUT_S:g} s of the request."
    elif is_float32_audio(pcm):
        cause, detail = "not_speech", "The agent's audio is 32-bit floats, which play as noise."
    elif has_speech_at_another_rate(pcm):
        topic, cause = CheckTopic.SAMPLE_RATE, "wrong_sample_rate"
        detail = (
            "The agent's audio contains speech at another sample rate, but not at the declared "
            f"{recording.agent_sample_rate_hz:,} Hz."
        )
    else:
        cause, detail = "not_speech", "The agent sent audio that contains no speech."
    return create_problem_result(topic, cause, detail, fatal=True)


def _check_pitch(audio: Audio, speech: Sequence[Span], sample_rate_hz: int) -> AgentCheckResult:
    pitch = estimate_pitch_hz(audio, speech)
    if pitch is None:
        return create_skipped_result(
            CheckTopic.SAMPLE_RATE,
            f"The agent sent too little speech to verify its sample rate of {sample_rate_hz:,} Hz.",
        )
    detail = f"At {sample_rate_hz:,} Hz, the agent's voice has a pitch of {pitch:.0f} Hz"
    if VOICE_PITCH_RANGE_HZ[0] <= pitch <= VOICE_PITCH_RANGE_HZ[1]:
        return create_ok_result(CheckTopic.SAMPLE_RATE, f"{detail}.")
    direction = "slowly" if pitch < VOICE_PITCH_RANGE_HZ[0] else "fast"
    detail = f"{detail}, so it probably plays too {direction}."
    return create_problem_result(CheckTopic.SAMPLE_RATE, "wrong_sample_rate", detail, fatal=False)


def _check_barge_in(overlap: Overlap | None) -> AgentCheckResult:
    if overlap is None or overlap.stop_latency_s is None:
        return create_skipped_result(
            CheckTopic.YIELDING, "The agent's answer ended before the interruption started."
        )
    if overlap.yielded:
        return create_ok_result(
            CheckTopic.YIELDING,
            f"The agent stopped {overlap.stop_latency_s:.2f} s after the interruption started.",
        )
    detail = f"The agent was still speaking {MAX_REACTION_S:g} s after the user asked it to stop."
    return create_problem_result(CheckTopic.YIELDING, "does_not_yield", detail, fatal=False)


def _check_real_time(session: ProbeSession) -> AgentCheckResult:
    recording = session.recording
    if (timing_stats := recording.log.health) and timing_stats.late_max_s > MAX_READ_STALL_S / 2:
        return create_skipped_result(
            CheckTopic.REAL_TIME, "This machine was too busy to measure the agent's timing."
        )
    if session.max_read_stall_s > MAX_READ_STALL_S:
        detail = f"The agent left the user's audio unread for {session.max_read_stall_s:.1f} s."
        return create_problem_result(CheckTopic.REAL_TIME, "falls_behind", detail, fatal=False)
    if (
        dropout_count := count_dropouts(recording.agent_pcm, recording.agent_sample_rate_hz)
    ) > MAX_DROPOUT_COUNT:
        detail = f"The agent's audio had {dropout_count} dropouts in the middle of a word."
        return create_problem_result(CheckTopic.REAL_TIME, "stutters", detail, fatal=False)
    return create_ok_result(CheckTopic.REAL_TIME, "The agent read and sent audio in real time.")
