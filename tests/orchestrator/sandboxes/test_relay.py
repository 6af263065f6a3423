"""Tests of the relay's forwarding, backpressure and connection cleanup."""

import random
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from orchestrator.sandboxes.docker.relay_image import RELAY_SCRIPT
from tests.support.agent_client import MIB, SANDBOX_TIMEOUT_S

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the relay runs only on Linux")


@pytest.fixture
def relayed_sockets(tmp_path):
    """The simulator's socket and the agent's socket, connected through a relay process."""
    with socket.create_server(("127.0.0.1", 0)) as server, socket.socket(socket.AF_UNIX) as client:
        server.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 65_536)
        server.settimeout(SANDBOX_TIMEOUT_S)
        port = str(server.getsockname()[1])
        with subprocess.Popen([sys.executable, "-IS", RELAY_SCRIPT, tmp_path / "s", port]) as relay:
            try:
                while client.connect_ex(str(tmp_path / "s")):
                    assert relay.poll() is None
                    time.sleep(0.01)
                client.settimeout(SANDBOX_TIMEOUT_S)
                client.sendall(b"!")
                with server.accept()[0] as agent:
                    agent.settimeout(SANDBOX_TIMEOUT_S)
                    assert agent.recv(1) == b"!"
                    yield client, agent
            finally:
                relay.kill()


def test_all_data_sent_before_the_agent_closes_is_delivered(relayed_sockets):
    client, agent = relayed_sockets
    data = random.Random(0).randbytes(8 * MIB)
    with ThreadPoolExecutor() as pool, client.makefile("rb") as stream:
        received = pool.submit(stream.read)
        agent.sendall(data)
        agent.close()
        assert received.result() == data


def test_agent_that_stops_reading_blocks_the_sender_and_can_still_send(relayed_sockets):
    client, agent = relayed_sockets
    client.settimeout(0.5)
    with pytest.raises(TimeoutError):
        client.sendall(bytes(MIB))
    client.settimeout(SANDBOX_TIMEOUT_S)
    agent.sendall(b"hello")
    assert client.recv(5) == b"hello"


def test_connection_to_a_stalled_agent_is_closed_when_the_simulator_disconnects(relayed_sockets):
    client, agent = relayed_sockets
    client.settimeout(0.5)
    with pytest.raises(TimeoutError):
        client.sendall(bytes(MIB))
    client.close()
    # After the relay has closed its socket, the kernel responds to a write with a TCP reset.
    with pytest.raises(ConnectionError):
        agent.sendall(bytes(64 * MIB))
