"""Tests of the back end that runs an agent as a local process."""

import asyncio
import os

import pytest

from duplex_sim.errors import InputError
from orchestrator.sandboxes.interface import Resources
from orchestrator.sandboxes.process import ProcessSandbox
from tests.support.agent_client import run_sandbox, run_with_timeout


@pytest.mark.parametrize("command", [["/no/such/agent"], ["/"], []])
def test_command_that_cannot_run_is_an_input_error(command):
    with pytest.raises(InputError, match=r"Cannot run|empty"):
        run_with_timeout(ProcessSandbox(command, Resources()).start())


@pytest.mark.parametrize("termination_cause", ["stop", "time limit", "parent exits"])
def test_child_processes_terminate_with_the_agent(tmp_path, termination_cause):
    # The child process keeps the pipe open, so end-of-file proves that it has exited.
    pipe = tmp_path / "pipe"
    os.mkfifo(pipe)
    last_command = "exit" if termination_cause == "parent exits" else "wait"
    command = ["sh", "-c", f'exec >"$0"; sleep 100 & echo started; {last_command}', str(pipe)]
    resources = Resources(time_limit_s=1 if termination_cause == "time limit" else None)

    async def run_scenario():
        async with run_sandbox(ProcessSandbox(command, resources)) as sandbox:
            with await asyncio.to_thread(pipe.open) as output:
                assert await asyncio.to_thread(output.readline) == "started\n"
                if termination_cause == "stop":
                    await sandbox.stop()
                assert await asyncio.to_thread(output.read) == ""

    run_with_timeout(run_scenario())
