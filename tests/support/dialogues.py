"""Runs of turn-based suites without sockets, using the real sessions, storage and scoring."""

import itertools
import json
import re

from duplex_sim.audio import SAMPLE_RATE_HZ
from duplex_sim.limits import SessionLimits
from duplex_sim.session.base import SessionState
from duplex_sim.session.turns import TurnSession
from orchestrator.runs.evaluation import score_and_write_results, validate_dataset
from orchestrator.runs.run_directory import AgentIdentity, claim_run_directory
from scoring.common.progress import ignore_progress
from scoring.pipeline.session_plan import build_session_script, plan_sessions
from scoring.results import read_results
from scoring.settings import PlaybackSettings, Scoring
from tests.support.endpoints import create_chat_response
from tests.support.simulation import DISCONNECT_ERROR, FakeMessageSender, encode_ready_message

RESPONSE_END_MESSAGE = json.dumps({"type": "response.end"})


def simulate_turn_session(script, reply, sent_messages=None):
    """Run `script` against the function `reply`, and return the recording.

    `reply(turn, turn_index)` returns text, or text and 16 kHz PCM bytes, or None to disconnect.
    """
    sender = FakeMessageSender()
    session = TurnSession(script, sender, SessionLimits(), 0.0)
    session.message_received(encode_ready_message(SAMPLE_RATE_HZ), 0.0)
    for turn_index, turn in enumerate(script.turns):
        if (response := reply(turn, turn_index)) is None:
            break
        text, audio = (response, b"") if isinstance(response, str) else response
        for message in (json.dumps({"type": "text", "text": text}), audio, RESPONSE_END_MESSAGE):
            session.message_received(message, 1.0 + turn_index)
    session.connection_ended(DISCONNECT_ERROR)
    assert session.state is SessionState.CLOSED
    if sent_messages is not None:
        sent_messages += sender.sent
    return session.get_recording()


def simulate_dialogue_run(path, reply, run_directory, scoring=None, suite=None, sent_messages=None):
    """Run the dataset at `path`, and return the result and the rows by id.

    `reply(dialogue, turn, turn_index)` returns the same as for `simulate_turn_session`. Unlike a
    real agent, it can read the expected answers in the dialogue's `gold`, so that a test can script
    correct and incorrect answers. Every message to the agent is appended to `sent_messages`.
    """
    scoring = scoring or Scoring()
    dataset = validate_dataset(path, suite, False, ignore_progress, scoring.options)
    run = dataset.create_run_manifest(
        AgentIdentity(kind="command", name="scripted", digest=""), PlaybackSettings(), scoring
    )
    with claim_run_directory(run_directory, run, dataset.samples) as run:
        for spec in itertools.chain(*plan_sessions(dataset.samples, run.playing)):
            script = build_session_script(dataset.files, spec, run.playing)
            recording = simulate_turn_session(
                script, lambda *turn, spec=spec: reply(spec.sample, *turn), sent_messages
            )
            spec.get_stored_recording(run_directory).save(recording)
        score_and_write_results(run_directory, run, dataset.samples, ignore_progress)
    result, rows = read_results(run_directory)
    return result, {row["id"]: row for row in rows}


def create_judge_handler(scores, **extra):
    """Return a judge handler for `serve_fake_endpoint` that responds with `scores`.

    A field that is missing from `scores` gets the maximum of its scale. The fields in `extra` are
    added to every response.
    """

    def handle_request(request):
        schema = re.search(r"JSON Schema:\n(.*)\n", request.system)
        fields = json.loads(schema[1])["properties"] if schema else {}
        max_scores = {
            name: field_schema.get("enum", ["Because."])[-1]
            for name, field_schema in fields.items()
        }
        return create_chat_response(
            {name: scores.get(name, max_scores[name]) for name in max_scores} | extra
        )

    return handle_request


reply_with_max_scores = create_judge_handler({})
