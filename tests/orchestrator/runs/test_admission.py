"""Tests of the admission timeout, with an agent that serves only one session at a time."""

import asyncio
import json
from http import HTTPStatus

import pytest
from websockets.asyncio.server import serve

from duplex_sim.errors import Fault
from duplex_sim.session.duplex import DuplexScript
from orchestrator.runs.agent_factory import create_url_agent
from orchestrator.runs.supervisor import Supervisor, SupervisorConfig
from tests.support.simulation import create_silence_pcm


@pytest.mark.parametrize(
    ("behavior", "admission_s", "fault"),
    [
        ("refuses", 0.05, Fault.NOT_READY),
        ("stalls", 0.05, Fault.NOT_READY),
        ("refuses", None, None),
    ],
)
def test_delayed_session_fails_only_with_admission_timeout(tmp_path, behavior, admission_s, fault):
    async def run_sessions():
        gpu_lock, started_sessions = asyncio.Lock(), asyncio.Queue()

        def process_request(connection, _):
            if behavior == "refuses" and gpu_lock.locked():
                return connection.respond(HTTPStatus.SERVICE_UNAVAILABLE, "")
            return None

        async def handle_session(websocket):
            await websocket.recv()
            async with gpu_lock:
                await websocket.send(json.dumps({"type": "session.ready", "sample_rate": 16000}))
                started_sessions.put_nowait(None)
                async for _ in websocket:
                    pass

        async with serve(handle_session, "127.0.0.1", 0, process_request=process_request) as server:
            agent = create_url_agent(f"ws://127.0.0.1:{server.sockets[0].getsockname()[1]}")
            supervisor = Supervisor(
                agent, SupervisorConfig(admission_timeout_s=admission_s), 60, tmp_path
            )
            await supervisor.run_session(DuplexScript(create_silence_pcm(0.02)))
            first_session = asyncio.create_task(
                supervisor.run_session(DuplexScript(create_silence_pcm(60 if fault else 0.3)))
            )
            await started_sessions.get(), await started_sessions.get()
            try:
                return (
                    await supervisor.run_session(DuplexScript(create_silence_pcm(0.02)))
                ).log.fault
            finally:
                first_session.cancel()

    assert asyncio.run(run_sessions()) is fault
