"""The program of a simulator pod, whose arguments are the host and port of its worker.

It runs one shard with the same code as the command line. Its only credential is a token, which the
worker accepts for this shard only, and only during the job's lease.
"""

import asyncio
import os
import sys
import tempfile
from concurrent.futures import Future, ThreadPoolExecutor
from http import HTTPStatus
from itertools import count
from pathlib import Path
from typing import Any

import httpx
from pydantic import TypeAdapter

from duplex_sim.errors import ArenaError, InputError, PlatformError
from duplex_sim.recording import StoredRecording
from orchestrator.runs import smoke_test
from orchestrator.runs.agent_factory import AgentSpec
from orchestrator.runs.hardware import describe_hardware
from orchestrator.runs.shard import Shard
from orchestrator.sandboxes.interface import SandboxStatus
from orchestrator.sandboxes.kubernetes.labels import TOKEN_VARIABLE
from orchestrator.sandboxes.kubernetes.sandbox import KubernetesSandbox
from orchestrator.telemetry.job_metrics import MetricTotals, report_job_metrics
from orchestrator.worker.kubernetes.messages import (
    MAX_ERROR_CHARACTERS,
    AgentStartRequest,
    PlannedSession,
    PlanRequest,
    SimulatorPlan,
    SimulatorReport,
)
from orchestrator.worker.submission_shard import run_submission_shard
from scoring.dataset import MAX_FILE_BYTES, Dataset
from scoring.pipeline.session_plan import STORED_SAMPLE_ADAPTER
from scoring.samples import SessionSpec

CONNECT_TIMEOUT_S, MAX_CONNECT_RETRIES = 2.0, 8
"""The timeout and the retry limit for connecting to the worker.

Retries are needed because the network policy that allows the connection may take effect after the
pod has started.
"""

_STATUS_ADAPTER = TypeAdapter(SandboxStatus)


class GatewayClient:
    """A blocking client of the worker's gateway.

    Requests have no read timeout, because an image pull can take an hour and the worker removes the
    pod of a job that exceeds its time limit.
    """

    def __init__(self, host: str, port: int, token: str) -> None:
        self._client = httpx.Client(
            base_url=httpx.URL(scheme="http", host=host, port=port),
            headers={"Authorization": f"Bearer {token}"},
            timeout=httpx.Timeout(None, connect=CONNECT_TIMEOUT_S),
            transport=httpx.HTTPTransport(retries=MAX_CONNECT_RETRIES),
            trust_env=False,
        )

    def send_request(self, method: str, path: str, **content: Any) -> httpx.Response:
        """Send a request. A failure raises `PlatformError`, or `InputError` for status 409."""
        try:
            response = self._client.request(method, path, **content)
        except httpx.HTTPError as error:
            raise PlatformError(f"The simulator cannot reach its worker: {error!r}") from error
        if response.status_code == HTTPStatus.CONFLICT:
            raise InputError(response.text)
        if response.is_error:
            raise PlatformError(response.text)
        return response


class _RemoteAgentPod:
    """An `AgentPodController` that forwards each call to the worker.

    `refunded_count` is sent as `AgentStartRequest.refunded`.
    """

    def __init__(self, gateway: GatewayClient, instance_index: int, refunded_count: int) -> None:
        self._gateway, self._path, self._refunded_count = (
            gateway,
            f"/lives/{instance_index}",
            refunded_count,
        )

    async def start(self, time_limit_s: float | None) -> str:
        start_request = AgentStartRequest(time_limit_s=time_limit_s, refunded=self._refunded_count)
        return str((await self._send_request("PUT", json=start_request.model_dump())).json())

    async def get_status(self, timeout_s: float) -> SandboxStatus:
        response = await self._send_request("GET", params={"patience_s": timeout_s})
        return _STATUS_ADAPTER.validate_json(response.content)

    async def read_logs(self) -> bytes:
        """Return no logs, because the worker stores them itself when the instance stops."""
        return b""

    async def stop(self) -> None:
        await self._send_request("DELETE")

    async def _send_request(self, method: str, **content: Any) -> httpx.Response:
        return await asyncio.to_thread(self._gateway.send_request, method, self._path, **content)


class _RemoteDataset(Dataset):
    """A dataset whose files are downloaded from the worker."""

    def __init__(self, gateway: GatewayClient, directory: Path) -> None:
        super().__init__(directory)
        self._gateway = gateway

    def read(self, name: str, most_bytes: int = MAX_FILE_BYTES) -> bytes:
        return self._gateway.send_request("GET", "/audio", params={"name": name}).content


def upload_recording(gateway: GatewayClient, recording: StoredRecording) -> None:
    """Upload `recording` as one line of JSON followed by any audio, and delete its files."""
    files = [recording.get_sibling_path(".json"), recording.audio_path]
    content = b"\n".join(path.read_bytes() if path.exists() else b"" for path in files)
    gateway.send_request("PUT", f"/recordings/{recording.stem.name}", content=content)
    for path in files:
        path.unlink(missing_ok=True)


def _run_plan(gateway: GatewayClient, plan: SimulatorPlan, directory: Path) -> None:
    """Run the smoke test or the shard that `plan` describes."""
    instance_indices, refunded_count = count(), 0

    def count_refund() -> None:
        nonlocal refunded_count
        refunded_count += 1

    agent = AgentSpec(
        plan.subject,
        lambda resources: KubernetesSandbox(
            _RemoteAgentPod(gateway, next(instance_indices), refunded_count), resources, plan.wiring
        ),
        connection_config=plan.wiring,
        on_restart_refunded=count_refund,
    )
    if plan.batches is None:
        smoke_test.run_smoke_test(agent, plan.supervision, plan.mode, plan.concurrency, directory)
        return

    def parse_session(planned: PlannedSession) -> SessionSpec:
        sessions = STORED_SAMPLE_ADAPTER.validate_json(planned.sample).list_sessions(plan.playing)
        return next(session for session in sessions if session.is_clean == planned.is_clean)

    uploads: list[Future[None]] = []

    def on_recorded(session: SessionSpec) -> None:
        while uploads and uploads[0].done():
            uploads.pop(0).result()
        uploads.append(
            upload_pool.submit(upload_recording, gateway, session.get_stored_recording(directory))
        )

    batches = [list(map(parse_session, batch)) for batch in plan.batches]
    dataset = _RemoteDataset(gateway, directory)
    # Leaving the block waits for the uploads, so finished recordings are stored even after an
    # error.
    with ThreadPoolExecutor(1, "recordings") as upload_pool:
        run_submission_shard(
            Shard(
                dataset,
                batches,
                plan.playing,
                directory,
                agent,
                plan.supervision,
                plan.concurrency,
                on_recorded,
            )
        )
    for upload in uploads:
        upload.result()


def main(host: str, port: str) -> None:
    """Fetch the plan from the worker at `host` and `port`, run it, and report the outcome."""
    gateway = GatewayClient(host, int(port), os.environ[TOKEN_VARIABLE])

    def send_totals(totals: MetricTotals) -> None:
        try:
            gateway.send_request("PUT", "/observed", json=totals)
        except PlatformError as error:
            # The worker is unreachable or the lease has ended, so no more recordings can be stored.
            print(error, file=sys.stderr, flush=True)
            os._exit(1)

    report, plan_request = SimulatorReport(), PlanRequest(hardware=describe_hardware())
    try:
        response = gateway.send_request("POST", "/plan", json=plan_request.model_dump())
        plan = SimulatorPlan.model_validate_json(response.content)
        with (
            report_job_metrics(send_totals, plan.log_fields, plan.supervision.resources.gpus),
            tempfile.TemporaryDirectory() as directory,
        ):
            _run_plan(gateway, plan, Path(directory))
    except ArenaError as error:
        message = str(error)[:MAX_ERROR_CHARACTERS]
        report = SimulatorReport(error=message, is_input=isinstance(error, InputError))
    gateway.send_request("PUT", "/report", json=report.model_dump())


if __name__ == "__main__":
    main(*sys.argv[1:])
