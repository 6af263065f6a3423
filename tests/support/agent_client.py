"""Helpers that run probe_agent.py in a sandbox and exchange messages with it."""

import asyncio
import json
from contextlib import asynccontextmanager

import uvloop

from orchestrator.sandboxes.interface import SandboxState
from tests.support.paths import AGENTS_DIRECTORY

PROBE_AGENT = AGENTS_DIRECTORY / "probe_agent.py"
MIB = 2**20
SANDBOX_TIMEOUT_S = 60
"""The timeout after which a test fails if its sandbox hangs."""


def run_with_timeout(coroutine):
    return uvloop.run(asyncio.wait_for(coroutine, SANDBOX_TIMEOUT_S))


@asynccontextmanager
async def run_sandbox(sandbox):
    """Start `sandbox`, yield it, and stop it afterwards."""
    await sandbox.start()
    try:
        yield sandbox
    finally:
        await sandbox.stop()


class ProbeAgentClient:
    """A request-response client for one connection to the probe agent."""

    def __init__(self, connection):
        self.connection = connection
        self._inbox = asyncio.Queue()
        connection.listener = self

    def message_received(self, message, now):
        self._inbox.put_nowait(message)

    def connection_ended(self, error):
        self._inbox.put_nowait(error)

    async def send_and_receive(self, message):
        """Send `message`, and return the agent's next message or the connection's error."""
        self.connection.send(message)
        return await self._inbox.get()

    async def evaluate(self, expression):
        """Return the value of the Python `expression`, evaluated in the agent's process."""
        return json.loads(await self.send_and_receive(expression))


async def connect_when_ready(sandbox):
    """Retry until the agent accepts a connection, and return a client. Fail if the agent exits."""
    while True:
        try:
            return ProbeAgentClient(await sandbox.connect())
        except OSError:
            assert (await sandbox.get_status()).state is SandboxState.RUNNING, (
                await sandbox.read_logs()
            )
            await asyncio.sleep(0.02)


async def wait_for_exit(sandbox):
    """Return the sandbox's status once the agent has an exit code."""
    while (status := await sandbox.get_status()).exit_code is None:  # noqa: ASYNC110
        await asyncio.sleep(0.02)
    return status


def evaluate_in_sandbox(sandbox, expression):
    """Return the value of `expression` in the agent's process.

    `sandbox` is started before the evaluation and stopped afterwards.
    """

    async def start_and_evaluate():
        async with run_sandbox(sandbox):
            return await (await connect_when_ready(sandbox)).evaluate(expression)

    return run_with_timeout(start_and_evaluate())
