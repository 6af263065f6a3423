"""Tests of how a simulator pod detects that its node ran out of memory."""

import asyncio

import pytest

from duplex_sim.errors import PlatformError
from orchestrator.sandboxes import oom_monitor
from orchestrator.sandboxes.interface import Resources, SandboxState, SandboxStatus
from orchestrator.sandboxes.kubernetes.sandbox import KubernetesSandbox


class FakeTerminatedPod:
    def __init__(self, state, on_start):
        self.state, self.on_start = state, on_start

    async def start(self, _):
        self.on_start()
        return ""

    async def get_status(self, _):
        return SandboxStatus(self.state, 1)

    async def stop(self):
        pass


@pytest.mark.parametrize(
    ("state", "available_kb", "is_platform_error"),
    [
        (SandboxState.OUT_OF_MEMORY, 10, True),
        (SandboxState.EXITED, 10, True),
        (SandboxState.TIMED_OUT, 10, False),
        (SandboxState.OUT_OF_MEMORY, 500, False),
    ],
)
def test_pod_termination_is_a_platform_error_if_the_node_was_out_of_memory(
    tmp_path, monkeypatch, state, available_kb, is_platform_error
):
    monkeypatch.setattr(oom_monitor, "PROC_DIRECTORY", tmp_path)
    (tmp_path / "meminfo").write_text(f"MemTotal: 1000 kB\nMemAvailable: {available_kb} kB\n")
    pod = FakeTerminatedPod(state, lambda: (tmp_path / "vmstat").write_text("oom_kill 1\n"))
    sandbox = KubernetesSandbox(pod, Resources())

    async def start_and_get_status():
        await sandbox.start()
        try:
            return await sandbox.get_status()
        finally:
            await sandbox.stop()

    if is_platform_error:
        with pytest.raises(PlatformError, match="machine ran out of memory"):
            asyncio.run(start_and_get_status())
    else:
        assert asyncio.run(start_and_get_status()).state is state
