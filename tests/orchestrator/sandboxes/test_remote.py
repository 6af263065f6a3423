"""Tests of the back end for an agent at a URL."""

import pytest
from websockets.asyncio.server import serve

from duplex_sim.errors import InputError
from orchestrator.sandboxes.remote import RemoteAgent
from tests.support.agent_client import connect_when_ready, run_sandbox, run_with_timeout


@pytest.mark.parametrize("url", ["http://localhost", "localhost:8000", "ws://", "ws://localhost:x"])
def test_non_websocket_url_is_an_input_error(url):
    with pytest.raises(InputError, match="not a websocket URL"):
        run_with_timeout(RemoteAgent(url).start())


def test_connection_uses_the_path_of_the_url():
    async def reply_with_path(websocket):
        await websocket.recv()
        await websocket.send(websocket.request.path)

    async def run_scenario():
        async with serve(reply_with_path, "127.0.0.1", 0) as server:
            url = f"ws://127.0.0.1:{server.sockets[0].getsockname()[1]}/talk"
            async with run_sandbox(RemoteAgent(url)) as agent:
                return await (await connect_when_ready(agent)).send_and_receive("where?")

    assert run_with_timeout(run_scenario()) == "/talk"
