"""Runs sessions and whole evaluations with the production logic on a simulated clock."""

import heapq
import itertools
import json

import numpy as np

from duplex_sim.agents import SAMPLE_RATE, answer
from duplex_sim.agents.manners import MANNERS, Action, TurnTaker
from duplex_sim.audio import SAMPLE_RATE_HZ, resample, to_audio, to_pcm
from duplex_sim.errors import AgentError, Fault
from duplex_sim.limits import SessionLimits
from duplex_sim.session.base import SessionState
from duplex_sim.session.duplex import DuplexSession
from duplex_sim.transport.receive_cpu_time import ReceiveCpuTime
from orchestrator.runs.evaluation import score_and_write_results
from orchestrator.runs.run_directory import AgentIdentity, claim_run_directory
from scoring.common.progress import ignore_progress
from scoring.pipeline.session_plan import build_session_script, plan_sessions
from scoring.results import read_results
from scoring.settings import PlaybackSettings, Scoring

CLEAR_MESSAGE = json.dumps({"type": "audio.clear"})
DISCONNECT_ERROR = AgentError(Fault.DISCONNECTED, "The agent closed the connection.")


def encode_ready_message(rate=SAMPLE_RATE_HZ):
    return json.dumps({"type": "session.ready", "sample_rate": rate})


def create_speech_pcm(length_s, rate=SAMPLE_RATE_HZ):
    """Return the first `length_s` seconds of the reference answer as PCM bytes.

    The speech starts at the first sample, and its first pause is at 1.2 s.
    """
    return to_pcm(resample(answer(), SAMPLE_RATE, rate))[: round(length_s * rate)].tobytes()


def create_silence_pcm(length_s):
    return np.zeros(round(length_s * SAMPLE_RATE_HZ), "<i2")


class FakeMessageSender:
    """A `MessageSender` that records the sent messages in `sent`."""

    def __init__(self):
        self.sent, self.closed, self.unsent_bytes = [], False, 0
        self.receive_cpu_time = ReceiveCpuTime()
        self.get_receive_cpu_time_s = self.receive_cpu_time.get_cpu_s_since

    def send(self, message):
        self.sent.append(message)

    def prepare_frame(self, frame):
        return frame

    send_prepared = send

    def close(self):
        self.closed = True


def simulate_session(
    script, agent, *, rate=SAMPLE_RATE_HZ, delay_s=0.0, send_cost_s=0.0, limits=None
):
    """Run `script` as a duplex session on a simulated clock, and return the recording.

    `agent(frame, frame_end_s)` returns the messages that answer one frame. They arrive `delay_s`
    later. Each sent frame advances the clock by `send_cost_s`.
    """
    sender, now = FakeMessageSender(), 1000.0
    session = DuplexSession(script, sender, limits or SessionLimits(), now)
    session.message_received(encode_ready_message(rate), now)
    inbox, sequence_numbers, frame_numbers = [], itertools.count(), itertools.count(1)
    while session.state is not SessionState.CLOSED:
        if sender.closed:
            session.connection_ended(DISCONNECT_ERROR)
        elif inbox and inbox[0][0] <= session.deadline:
            arrival_time, _, message = heapq.heappop(inbox)
            if message is DISCONNECT_ERROR:
                session.connection_ended(DISCONNECT_ERROR)
            else:
                session.message_received(message, arrival_time)
        else:
            now = max(now, session.deadline)
            sender.sent.clear()
            session.tick(now)
            for frame in (sent for sent in sender.sent if isinstance(sent, bytes)):
                for message in agent(
                    to_audio(np.frombuffer(frame, "<i2")), next(frame_numbers) / 50
                ):
                    # The arrival time is rounded, so that floating-point error in the deadlines
                    # cannot change the order of events.
                    heapq.heappush(
                        inbox, (round(now + delay_s, 9), next(sequence_numbers), message)
                    )
                now += send_cost_s
            if session.poll_stop_check():
                session.apply_stop_decision(script.stop_policy(session.get_recording()))
    return session.get_recording()


def create_scripted_agent(messages_by_time):
    """Return an agent that sends `messages_by_time[t]` after the frame that ends at `t` seconds."""
    messages_by_frame = {
        round(50 * time_s): messages for time_s, messages in messages_by_time.items()
    }
    return lambda frame, frame_end_s: messages_by_frame.get(round(50 * frame_end_s), ())


def create_reference_agent_factory(policy=MANNERS["polite"], answer_s=14.0):
    """Return a factory of reference agents that follow `policy` and answer for `answer_s`."""
    reply = create_speech_pcm(answer_s)

    def create_agent():
        turn_taker = TurnTaker(policy, answer_s)
        return lambda frame, _: {Action.ANSWER: [reply], Action.YIELD: [CLEAR_MESSAGE]}.get(
            turn_taker.hear(frame), ()
        )

    return create_agent


def simulate_run(dataset, create_agent, run_directory, playback_settings=None, scoring=None):
    """Evaluate agents from `create_agent` on `dataset`, and return the result and rows by ID."""
    agent_identity = AgentIdentity(kind="command", name="simulated", digest="")
    run = dataset.create_run_manifest(
        agent_identity, playback_settings or PlaybackSettings(), scoring or Scoring()
    )
    with claim_run_directory(run_directory, run, dataset.samples) as run:
        for session_spec in itertools.chain(*plan_sessions(dataset.samples, run.playing)):
            script = build_session_script(dataset.files, session_spec, run.playing)
            session_spec.get_stored_recording(run_directory).save(
                simulate_session(script, create_agent())
            )
        score_and_write_results(run_directory, run, dataset.samples, ignore_progress)
    result, rows = read_results(run_directory)
    return result, {row["id"]: row for row in rows}
