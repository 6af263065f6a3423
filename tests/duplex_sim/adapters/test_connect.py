"""Tests of adapters over real sockets, and of the API key of an agent at a URL."""

import asyncio
import json
import logging
import ssl
import subprocess
from http import HTTPStatus

import numpy as np
import pytest

from duplex_sim.adapters.connection_config import ConnectionConfig, WireProtocol
from duplex_sim.errors import InputError
from duplex_sim.recording import Recording
from duplex_sim.session.duplex import DuplexScript
from duplex_sim.session.turns import ScriptedTurn, TurnScript
from orchestrator.runs.agent_factory import create_url_agent
from orchestrator.runs.supervisor import AgentUnreachableError, Supervisor, SupervisorConfig
from tests.support.agent_client import run_with_timeout
from tests.support.agents.fake_servers import (
    FAKE_SERVERS,
    RealtimePeer,
    create_peer_handler,
    create_user_track,
    serve_on_loopback,
)

API_KEY = "sk-made-up"
SHORT_SCRIPT = DuplexScript(np.zeros(1_600, "<i2"))


async def run_session_at_url(url, protocol, script=SHORT_SCRIPT):
    agent = create_url_agent(url, ConnectionConfig.from_protocol(WireProtocol(protocol)))
    return await Supervisor(agent, SupervisorConfig(start_timeout_s=1), 60, None).run_session(
        script
    )


def serve_and_run_session(
    handler, protocol="openai-realtime", script=SHORT_SCRIPT, url="ws://127.0.0.1:{}", **options
):
    """Serve `handler` with the server `options`, and return the recording of `script`."""

    async def run_scenario():
        async with serve_on_loopback(handler, **options) as port:
            return await run_session_at_url(url.format(port), protocol, script)

    return run_with_timeout(run_scenario())


def test_every_protocol_delivers_a_reply_at_its_default_path():
    paths, script = set(), DuplexScript(create_user_track(0)[:40_000])

    async def run_session_with_server(protocol, create_peer, _):
        def record_path(_, request):
            paths.add((protocol, request.path))

        async with serve_on_loopback(
            create_peer_handler(create_peer), process_request=record_path
        ) as port:
            return await run_session_at_url(f"ws://127.0.0.1:{port}", protocol, script)

    async def run_scenario():
        return await asyncio.gather(
            *(run_session_with_server(*server) for server in FAKE_SERVERS.values())
        )

    recordings: list[Recording] = run_with_timeout(run_scenario())
    for recording in recordings:
        assert recording.log.fault is None
        assert np.abs(recording.agent_pcm).max() > 8_000
    assert {("moshi", "/api/chat"), ("openai-realtime", "/v1/realtime")} < paths


def test_realtime_agent_completes_a_dialogue_in_turns_mode():
    script = TurnScript(
        [ScriptedTurn(np.zeros(40_000, "<i2")), ScriptedTurn(np.zeros(0, "<i2"), "And now?")]
    )
    log = serve_and_run_session(create_peer_handler(RealtimePeer), script=script).log
    assert [exchange.text for exchange in log.exchanges] == ["Heard.", "Heard."]


@pytest.fixture(scope="module")
def certificate(tmp_path_factory):
    path = tmp_path_factory.mktemp("tls") / "localhost.pem"
    options = "-x509 -newkey ed25519 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    command = ["openssl", "req", *options.split(), "-keyout", path, "-out", path]
    subprocess.run(command, check=True, capture_output=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(path)
    return path, context


def require_api_key(connection, request):
    if request.headers.get("Authorization") != f"Bearer {API_KEY}":
        return connection.respond(HTTPStatus.UNAUTHORIZED, "")
    return None


def test_api_key_is_sent_only_to_a_trusted_tls_server_and_never_logged(
    certificate, monkeypatch, caplog
):
    monkeypatch.setenv("ARENA_AGENT_API_KEY", API_KEY)
    caplog.set_level(logging.DEBUG, "websockets.client")
    server_options = {
        "ssl": certificate[1],
        "process_request": require_api_key,
        "url": "wss://127.0.0.1:{}",
    }
    with pytest.raises(AgentUnreachableError, match="certificate"):
        serve_and_run_session(create_peer_handler(RealtimePeer), **server_options)
    monkeypatch.setenv("SSL_CERT_FILE", str(certificate[0]))
    assert (
        serve_and_run_session(create_peer_handler(RealtimePeer), **server_options).log.fault is None
    )
    assert API_KEY not in caplog.text


def test_api_key_is_never_sent_unencrypted_to_a_remote_host(monkeypatch):
    monkeypatch.setenv("ARENA_AGENT_API_KEY", API_KEY)
    with pytest.raises(InputError, match="unencrypted"):
        run_with_timeout(create_url_agent("ws://agent.invalid").create_sandbox(None).start())


def test_invalid_api_key_stops_the_run_without_failing_a_sample(monkeypatch):
    async def reject_api_key(websocket):
        error = {"code": "invalid_api_key", "message": "Incorrect key: sk-wrong"}
        await websocket.send(json.dumps({"type": "error", "error": error}))
        await websocket.close()

    with pytest.raises(InputError, match=r"HTTP 401.* is not set"):
        serve_and_run_session(reject_api_key, process_request=require_api_key)
    monkeypatch.setenv("ARENA_AGENT_API_KEY", "sk-wrong")
    with pytest.raises(InputError, match="the API key is invalid") as raised:
        serve_and_run_session(reject_api_key)
    assert "sk-wrong" not in str(raised.value)


def test_agent_name_keeps_the_model_of_a_url_and_omits_credentials():
    agent = create_url_agent("wss://me:secret@host.invalid/v1/realtime?key=secret&model=big#secret")
    assert agent.identity.name == "wss://host.invalid/v1/realtime?model=big"
