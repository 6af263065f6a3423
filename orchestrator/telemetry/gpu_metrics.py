"""GPU utilization and memory, from NVML on one machine or from DCGM via Prometheus in a cluster."""

import math
import os
from collections import defaultdict
from collections.abc import Callable, Collection
from contextlib import ExitStack
from functools import partial
from typing import Any

import httpx
import pydantic
import pynvml

from duplex_sim.errors import PlatformError
from orchestrator.telemetry.background_poller import BackgroundPoller
from orchestrator.telemetry.gpu_ids import GPU_ID_PATTERN

PROMETHEUS_VARIABLE = "ARENA_PROMETHEUS_URL"
READ_INTERVAL_S = 5.0
STALE_AFTER_S = 30.0
QUERY_TIMEOUT_S = 10
MIB = 2**20
DCGM_QUERY = '{__name__=~"DCGM_FI_DEV_(GPU_UTIL|FB_USED|FB_FREE|FB_RESERVED)"}'


class GpuReading(pydantic.BaseModel):
    """One measurement of one GPU. A field is None if its value is unknown."""

    uuid: str
    index: str | None = None
    host: str | None = None
    """The name of the GPU's node. It is set only in a cluster."""
    pod: str | None = None
    model: str | None = None
    utilisation: float | None = None
    """The fraction of time during which a kernel was running, from 0 to 1."""
    memory_used_bytes: int | None = None
    memory_total_bytes: int | None = None


def read_nvml() -> list[GpuReading]:
    """Return a reading for each of this machine's GPUs that responds."""
    with ExitStack() as stack:
        try:
            pynvml.nvmlInit()
            stack.callback(pynvml.nvmlShutdown)
            device_count = pynvml.nvmlDeviceGetCount()
        except pynvml.NVMLError as error:
            raise PlatformError(f"NVIDIA's driver does not respond ({error}).") from error
        return [
            reading
            for index in range(device_count)
            if (reading := _call_or_none(_read_device, index))
        ]


def _read_device(index: int) -> GpuReading:
    device = pynvml.nvmlDeviceGetHandleByIndex(index)
    utilization = _call_or_none(pynvml.nvmlDeviceGetUtilizationRates, device)
    # `nvmlMemory_v2` excludes the driver's reserved memory from the used memory, as DCGM does.
    # `nvmlMemory_v1` includes it.
    memory = _call_or_none(pynvml.nvmlDeviceGetMemoryInfo, device, pynvml.nvmlMemory_v2)
    return GpuReading(
        uuid=pynvml.nvmlDeviceGetUUID(device),
        index=str(index),
        model=_call_or_none(pynvml.nvmlDeviceGetName, device),
        utilisation=utilization.gpu / 100 if utilization else None,
        memory_used_bytes=memory.used if memory else None,
        memory_total_bytes=memory.total if memory else None,
    )


def _call_or_none(function: Callable[..., Any], *arguments: object) -> Any:
    """Return the result of an NVML call, or None if it fails.

    A GPU can lack a metric, for example under MIG, or can have been disconnected from the PCIe bus.
    """
    try:
        return function(*arguments)
    except pynvml.NVMLError:
        return None


class _PrometheusSeries(pydantic.BaseModel):
    metric: dict[str, str]
    value: tuple[float, float]


class _PrometheusResponse(pydantic.BaseModel):
    result: list[_PrometheusSeries] = pydantic.Field(
        validation_alias=pydantic.AliasPath("data", "result")
    )


def read_dcgm(prometheus_url: str) -> list[GpuReading]:
    """Return a reading for each GPU in the cluster.

    One Prometheus query covers all nodes, whereas each DCGM exporter reports only its own node.
    """
    try:
        response = httpx.get(
            f"{prometheus_url.rstrip('/')}/api/v1/query",
            params={"query": DCGM_QUERY},
            timeout=QUERY_TIMEOUT_S,
        )
        query_result = _PrometheusResponse.model_validate_json(response.raise_for_status().content)
    except (httpx.HTTPError, httpx.InvalidURL, pydantic.ValidationError) as error:
        # Only the error's type is reported, because its message contains the URL, which can include
        # a password.
        raise PlatformError(
            f"The URL in {PROMETHEUS_VARIABLE} did not return a valid Prometheus response "
            f"({type(error).__name__})."
        ) from None
    series_by_uuid = defaultdict(list)
    for series in query_result.result:
        if "UUID" in series.metric and math.isfinite(series.value[1]):
            series_by_uuid[series.metric["UUID"]].append(series)
    readings = [_parse_dcgm_series(uuid, gpu_series) for uuid, gpu_series in series_by_uuid.items()]
    return sorted(readings, key=lambda reading: (reading.host or "", reading.index or ""))


def _parse_dcgm_series(uuid: str, gpu_series: list[_PrometheusSeries]) -> GpuReading:
    # The host label is Hostname or hostname, depending on the exporter's version.
    labels = {name.lower(): value for series in gpu_series for name, value in series.metric.items()}
    values = {
        series.metric["__name__"].removeprefix("DCGM_FI_DEV_"): series.value[1]
        for series in gpu_series
    }
    utilization, used_mib, free_mib = (
        values.get(name) for name in ("GPU_UTIL", "FB_USED", "FB_FREE")
    )
    total_mib = (
        None
        if used_mib is None or free_mib is None
        else used_mib + free_mib + values.get("FB_RESERVED", 0)
    )
    return GpuReading(
        uuid=uuid,
        index=labels.get("gpu"),
        host=labels.get("hostname") or labels.get("instance"),
        # Prometheus renames the label to exported_pod if it uses `pod` for the exporter's own pod.
        pod=labels.get("exported_pod") or labels.get("pod"),
        model=labels.get("modelname"),
        utilisation=None if utilization is None else utilization / 100,
        memory_used_bytes=None if used_mib is None else round(used_mib * MIB),
        memory_total_bytes=None if total_mib is None else round(total_mib * MIB),
    )


class GpuPoller(BackgroundPoller[list[Any]]):
    """Polls the GPUs `gpu_ids`, and provides their `GpuReading`s as dicts for the worker to store.

    Polling runs in the background because a failing driver hangs, and the heartbeat must not block.
    """

    def __init__(self, gpu_ids: Collection[str]) -> None:
        super().__init__(
            "GPU use", partial(_read_worker_gpus, gpu_ids), READ_INTERVAL_S, STALE_AFTER_S
        )


def _read_worker_gpus(gpu_ids: Collection[str]) -> list[Any]:
    if url := os.environ.get(PROMETHEUS_VARIABLE):
        return [reading.model_dump() for reading in read_dcgm(url)]
    # In a cluster, the ids are node names, and the worker has no NVIDIA driver to query.
    readings = read_nvml() if any(map(GPU_ID_PATTERN.fullmatch, gpu_ids)) else []
    return [
        reading.model_dump()
        for reading in readings
        if reading.uuid in gpu_ids or reading.index in gpu_ids
    ]
