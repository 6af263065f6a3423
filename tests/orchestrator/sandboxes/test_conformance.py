"""Tests of the behaviour that every sandbox back end must have."""

import asyncio
import random
import sys

import pytest

from duplex_sim.errors import AgentError
from orchestrator.sandboxes.interface import Resources, SandboxState, SandboxStatus
from orchestrator.sandboxes.process import ProcessSandbox
from tests.support.agent_client import (
    PROBE_AGENT,
    connect_when_ready,
    evaluate_in_sandbox,
    run_sandbox,
    run_with_timeout,
    wait_for_exit,
)
from tests.support.kubernetes import namespace_fixture
from tests.support.kubernetes.cluster import load_image

KUBERNETES_PARAM = pytest.param("kubernetes", marks=[pytest.mark.docker, pytest.mark.kubernetes])


@pytest.fixture(scope="module")
def kubernetes_sandbox_factory(agent_image):
    with namespace_fixture.open_sandbox_factory(load_image(agent_image)) as create_sandbox:
        yield create_sandbox


@pytest.fixture(
    params=["process", pytest.param("docker", marks=pytest.mark.docker), KUBERNETES_PARAM]
)
def sandbox_factory(request):
    if request.param == "docker":
        return request.getfixturevalue("docker_sandbox_factory")
    if request.param == "kubernetes":
        return request.getfixturevalue("kubernetes_sandbox_factory")
    return lambda **limits: ProcessSandbox([sys.executable, str(PROBE_AGENT)], Resources(**limits))


def test_400_concurrent_sessions_each_receive_their_own_echo(sandbox_factory):
    # The first message is larger than every buffer between the test and the agent.
    messages = [random.Random(index).randbytes(640 if index else 900_000) for index in range(400)]

    async def run_scenario():
        async with run_sandbox(sandbox_factory()) as sandbox:
            await connect_when_ready(sandbox)
            agent_clients = await asyncio.gather(*(connect_when_ready(sandbox) for _ in messages))
            echoes = [
                agent_client.send_and_receive(message)
                for agent_client, message in zip(agent_clients, messages, strict=True)
            ]
            assert await asyncio.gather(*echoes) == messages
            assert await sandbox.get_status() == SandboxStatus(SandboxState.RUNNING)

    run_with_timeout(run_scenario())


def test_crash_closes_the_session_and_preserves_the_exit_code_and_output(sandbox_factory):
    async def run_scenario():
        async with run_sandbox(sandbox_factory()) as sandbox:
            agent_client = await connect_when_ready(sandbox)
            crash_expression = "print('out'), print('err', file=sys.stderr), os._exit(3)"
            assert isinstance(await agent_client.send_and_receive(crash_expression), AgentError)
            assert await wait_for_exit(sandbox) == SandboxStatus(SandboxState.EXITED, 3)
            assert sorted((await sandbox.read_logs()).split()) == [b"err", b"out"]
            with pytest.raises(ConnectionError):
                await sandbox.connect()

    run_with_timeout(run_scenario())


def test_only_the_tail_of_a_long_log_is_kept(sandbox_factory):
    async def run_scenario():
        async with run_sandbox(sandbox_factory(log_bytes=50_000)) as sandbox:
            agent_client = await connect_when_ready(sandbox)
            await agent_client.send_and_receive(
                "print('first', ('x' * 999 + '\\n') * 900, 'last'), os._exit(0)"
            )
            await wait_for_exit(sandbox)
            return await sandbox.read_logs()

    logs = run_with_timeout(run_scenario())
    assert 40_000 < len(logs) <= 50_000
    assert logs.endswith(b"last\n")


def test_an_agent_is_killed_at_its_time_limit(sandbox_factory):
    async def run_scenario():
        async with run_sandbox(sandbox_factory(time_limit_s=0.2)) as sandbox:
            assert await wait_for_exit(sandbox) == SandboxStatus(SandboxState.TIMED_OUT, 137)

    run_with_timeout(run_scenario())


def test_stop_closes_open_sessions_and_is_safe_before_start_and_when_repeated(sandbox_factory):
    async def run_scenario():
        await sandbox_factory().stop()
        async with run_sandbox(sandbox_factory()) as sandbox:
            agent_client = await connect_when_ready(sandbox)
            await sandbox.stop()
            assert isinstance(await agent_client.send_and_receive(b"anyone?"), AgentError)
            assert (await sandbox.get_status()).state is SandboxState.EXITED

    run_with_timeout(run_scenario())


def test_platform_api_keys_are_not_in_the_agent_environment(sandbox_factory, monkeypatch):
    monkeypatch.setenv("ARENA_JUDGE_API_KEY", "secret")
    monkeypatch.setenv("ARENA_ASR_API_KEY", "secret")
    environment = evaluate_in_sandbox(sandbox_factory(), "dict(os.environ)")
    assert environment["ARENA_HOST"] == "127.0.0.1"
    assert "secret" not in environment.values()
