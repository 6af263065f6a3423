"""The worker's HTTP API for its simulator pods. It has its own port, which users cannot reach.

In paths, `/lives/N` is the shard's agent instance with index N.
"""

from collections.abc import Awaitable, Callable, Mapping
from http import HTTPStatus
from typing import Annotated

from fastapi import APIRouter, Depends, FastAPI, Query, Request, Response
from fastapi.responses import PlainTextResponse
from starlette.requests import ClientDisconnect

from duplex_sim.errors import ArenaError, InputError, PlatformError
from orchestrator.sandboxes.interface import SandboxStatus
from orchestrator.sandboxes.kubernetes.sandbox import TERMINATION_STATUS_TIMEOUT_S
from orchestrator.worker.kubernetes.messages import (
    AgentStartRequest,
    PlanRequest,
    SimulatorPlan,
    SimulatorReport,
)
from orchestrator.worker.kubernetes.shard_controller import ShardController, hash_token

MAX_RECORDING_BYTES = 512 * 2**20
"""The size limit of an uploaded recording.

The longest dialogue, of 40 minutes, is smaller even as uncompressed stereo at 48 kHz.
"""
MAX_MESSAGE_BYTES = 2**20

router = APIRouter()


def create_gateway(shards: Mapping[bytes, ShardController]) -> FastAPI:
    """Return the application that serves `shards`, which maps token hashes to running shards."""
    app = FastAPI(openapi_url=None)
    app.include_router(router)
    for error_type in (ArenaError, OSError, ClientDisconnect):
        app.add_exception_handler(error_type, _handle_error)

    @app.middleware("http")
    async def authorize_request(
        request: Request, call_next: Callable[[Request], Awaitable[Response]]
    ) -> Response:
        """Check the request's token and size before any of its body is read."""
        token = request.headers.get("Authorization", "").removeprefix("Bearer ")
        shard = request.state.shard = shards.get(hash_token(token))
        if not (shard and shard.is_running):
            return PlainTextResponse(
                "The token does not belong to a running job.", HTTPStatus.UNAUTHORIZED
            )
        is_recording = request.url.path.startswith("/recordings/")
        max_bytes = MAX_RECORDING_BYTES if is_recording else MAX_MESSAGE_BYTES
        size = int(request.headers.get("Content-Length", 0))
        if size > max_bytes or "Transfer-Encoding" in request.headers:
            message = f"The request must have a Content-Length of at most {max_bytes:,} bytes."
            return PlainTextResponse(message, HTTPStatus.REQUEST_ENTITY_TOO_LARGE)
        return await call_next(request)

    return app


async def _handle_error(request: Request, error: Exception) -> Response:
    if isinstance(error, PlatformError):
        request.state.shard.record_platform_error(error)
    is_input_error = isinstance(error, InputError)
    return PlainTextResponse(
        str(error), HTTPStatus.CONFLICT if is_input_error else HTTPStatus.SERVICE_UNAVAILABLE
    )


async def _get_shard(request: Request) -> ShardController:
    shard: ShardController = request.state.shard
    return shard


CurrentShard = Annotated[ShardController, Depends(_get_shard)]


@router.post("/plan")
async def create_plan(shard: CurrentShard, plan_request: PlanRequest) -> SimulatorPlan:
    return await shard.create_plan(plan_request.hardware)


@router.get("/audio")
async def read_audio(shard: CurrentShard, name: str) -> Response:
    return Response(await shard.read_audio(name))


@router.put("/recordings/{name}")
async def store_recording(shard: CurrentShard, name: str, request: Request) -> None:
    """Store a recording, whose body is the log as one line of JSON followed by the audio."""
    log, _, audio = (await request.body()).partition(b"\n")
    await shard.store_recording(name, log, audio)


@router.put("/lives/{instance_index}")
async def start_agent(
    shard: CurrentShard, instance_index: int, start_request: AgentStartRequest
) -> str:
    return await shard.agent_restarts.start(instance_index, start_request)


@router.get("/lives/{instance_index}")
async def get_agent_status(
    shard: CurrentShard,
    instance_index: int,
    timeout_s: Annotated[float, Query(alias="patience_s", ge=0, le=TERMINATION_STATUS_TIMEOUT_S)],
) -> SandboxStatus:
    return await shard.agent_restarts.get_status(instance_index, timeout_s)


@router.delete("/lives/{instance_index}")
async def stop_agent(shard: CurrentShard, instance_index: int) -> None:
    await shard.agent_restarts.stop(instance_index)


@router.put("/observed")
async def store_metric_totals(shard: CurrentShard, totals: dict[str, float]) -> None:
    shard.metric_totals = totals


@router.put("/report")
async def receive_report(shard: CurrentShard, report: SimulatorReport) -> None:
    shard.handle_report(report)
