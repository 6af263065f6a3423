"""Concurrent execution of sessions against one agent, with replays when the simulator ran late."""

import asyncio
import gc
import sys
from collections import deque
from collections.abc import AsyncIterator, Callable, Coroutine, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import uvloop

from duplex_sim.executor import run_in_audio_executor, set_session_count
from duplex_sim.recording import Recording
from orchestrator.runs.agent_factory import AgentSpec
from orchestrator.runs.supervisor import OverloadedError, Supervisor, SupervisorConfig
from orchestrator.telemetry.job_metrics import observe_conversation, observe_session
from scoring.dataset import Dataset
from scoring.pipeline.session_plan import build_session_script
from scoring.samples import SessionSpec
from scoring.settings import PlaybackSettings

MAX_SESSION_ATTEMPTS = 5
"""The maximum number of attempts at a session in which the simulator runs late.

A replay is appended to the queue, so a short load spike affects only one attempt of a session.
"""

MAX_LATE_SESSIONS_PER_SLOT = 10
"""The limit on consecutive late sessions, as a multiple of the concurrency.

When it is reached, the run stops with `OverloadedError`.
"""

EXTRA_WORKER_COUNT, EXTRA_WORKER_FRACTION = 2, 0.1
"""Extra workers load and save sessions while others stream, so that the agent is never idle."""

WORKER_START_INTERVAL_S = 0.04
"""The delay between the starts of consecutive workers.

Sessions that start together would also run their stop checks and save their recordings at the same
time. One core can do that work for one session in this interval.
"""

GIL_SWITCH_INTERVAL_S = 0.0001
"""The value for `sys.setswitchinterval` while sessions run.

With Python's default of 5 ms, a thread that saves a recording would delay audio frames.
"""


@dataclass(frozen=True)
class Shard:
    """A set of sessions to run against one agent, and the settings for running them."""

    dataset: Dataset
    batches: Sequence[Sequence[SessionSpec]]
    """Each batch finishes before the next one starts."""
    playback: PlaybackSettings
    run_directory: Path
    agent: AgentSpec
    supervisor_config: SupervisorConfig
    concurrency: int
    on_recorded: Callable[[SessionSpec], None]
    """Called with each session after its recording is saved."""

    @property
    def effective_concurrency(self) -> int:
        """The requested concurrency, limited to the number of sessions that the agent can serve."""
        return self.agent.connection_config.limit_concurrency(self.concurrency)


def run_in_real_time(*coroutines: Coroutine[Any, Any, None]) -> None:
    """Run `coroutines` concurrently on a new event loop, with the interpreter tuned for latency."""

    async def run_all() -> None:
        async with _open_task_group() as group:
            for coroutine in coroutines:
                group.create_task(coroutine)

    previous_interval_s = sys.getswitchinterval()
    sys.setswitchinterval(GIL_SWITCH_INTERVAL_S)
    # A full garbage collection over the samples of a large dataset would take longer than a frame.
    gc.freeze()
    try:
        uvloop.run(run_all())
    finally:
        gc.unfreeze()
        sys.setswitchinterval(previous_interval_s)


async def run_shard(shard: Shard) -> None:
    """Start the agent, record every session of `shard`, and stop the agent."""
    supervisor = Supervisor(
        shard.agent,
        shard.supervisor_config,
        _compute_time_limit_s(shard),
        shard.run_directory / "logs",
    )
    set_session_count(shard.effective_concurrency)
    await asyncio.to_thread(shard.agent.remove_orphaned_resources)
    queue = _SessionQueue(shard, supervisor)
    try:
        for batch in shard.batches:
            await queue.run_batch(batch)
    finally:
        await supervisor.stop()


class _SessionQueue:
    """Runs a shard's sessions with bounded concurrency, and requeues those that ran late."""

    def __init__(self, shard: Shard, supervisor: Supervisor) -> None:
        self._shard = shard
        self._supervisor = supervisor
        self._session_slots = asyncio.Semaphore(shard.effective_concurrency)
        self._pending = deque[tuple[SessionSpec, int]]()
        """The sessions to run, each with its number of earlier attempts."""
        self._consecutive_late_count = self._abandoned_count = 0

    async def run_batch(self, specs: Sequence[SessionSpec]) -> None:
        self._pending.extend((spec, 0) for spec in specs)
        concurrency = self._shard.effective_concurrency
        async with _open_task_group() as group:
            for _ in range(
                concurrency + EXTRA_WORKER_COUNT + int(EXTRA_WORKER_FRACTION * concurrency)
            ):
                if not self._pending:
                    break
                group.create_task(self._run_worker())
                await self._supervisor.has_connected.wait()
                await asyncio.sleep(WORKER_START_INTERVAL_S)
        if self._abandoned_count:
            raise OverloadedError(
                f"{self._abandoned_count:,} samples ran late in all {MAX_SESSION_ATTEMPTS} attempts"
            )

    async def _run_worker(self) -> None:
        while self._pending:
            await self._run_and_save_session(*self._pending.popleft())

    async def _run_and_save_session(self, spec: SessionSpec, replay_count: int) -> None:
        shard = self._shard
        recording = await self._record_session(spec)
        if recording.log.is_platform_fault:
            self._requeue_session(spec, replay_count + 1)
            return
        self._consecutive_late_count = 0
        recording = replace(
            recording, log=recording.log.model_copy(update={"replays": replay_count})
        )
        await run_in_audio_executor(spec.get_stored_recording(shard.run_directory).save, recording)
        shard.on_recorded(spec)

    async def _record_session(self, spec: SessionSpec) -> Recording:
        script = await run_in_audio_executor(
            build_session_script, self._shard.dataset, spec, self._shard.playback
        )
        async with self._session_slots:
            recording = await self._supervisor.run_session(script)
        if script.is_paced:
            observe_session(recording.log)
        else:
            observe_conversation(recording.log.fault)
        return recording

    def _requeue_session(self, spec: SessionSpec, replay_count: int) -> None:
        self._consecutive_late_count += 1
        if (
            self._consecutive_late_count
            >= MAX_LATE_SESSIONS_PER_SLOT * self._shard.effective_concurrency
        ):
            raise OverloadedError(f"{self._consecutive_late_count} consecutive sessions ran late")
        if replay_count < MAX_SESSION_ATTEMPTS:
            self._pending.append((spec, replay_count))
        else:
            self._abandoned_count += 1


def _compute_time_limit_s(shard: Shard) -> float:
    """Return the configured time limit, or else one that a conforming agent cannot reach."""
    config = shard.supervisor_config
    if config.resources.time_limit_s is not None:
        return config.resources.time_limit_s
    limits = config.session_limits
    sessions_s = sum(
        spec.compute_max_duration_s(limits) for batch in shard.batches for spec in batch
    )
    return round(
        MAX_SESSION_ATTEMPTS * sessions_s + (1 + config.max_restarts) * config.start_timeout_s
    )


@asynccontextmanager
async def _open_task_group() -> AsyncIterator[asyncio.TaskGroup]:
    """Yield a task group that raises its first exception instead of an `ExceptionGroup`."""
    try:
        async with asyncio.TaskGroup() as group:
            yield group
    except ExceptionGroup as failures:
        raise failures.exceptions[0] from None
