"""Checks of one machine: its Docker engine, its GPUs, and the actual isolation of a sandbox."""

import asyncio
import re
import secrets
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from docker import APIClient

from duplex_sim.errors import PlatformError
from orchestrator.doctor.results import DoctorResult
from orchestrator.images import docker_client
from orchestrator.sandboxes.docker.cleanup import compute_name_prefix, remove_orphaned_resources
from orchestrator.sandboxes.docker.container_config import OWNER_LABEL
from orchestrator.sandboxes.docker.relay_image import (
    INTERPRETER,
    INTERPRETER_OPTIONS,
    ensure_relay_image,
)
from orchestrator.sandboxes.docker.sandbox import DockerSandbox
from orchestrator.sandboxes.interface import GIB, Resources
from orchestrator.server.model.settings import GB
from orchestrator.telemetry.gpu_metrics import read_nvml
from orchestrator.worker.slots import find_gpus

PROBE_SCRIPT = Path(__file__).with_name("probe.py")
LISTENER_PORT = "8000"
REPORT_TIMEOUT_S = 30
POLL_INTERVAL_S = 0.05

VIOLATION_DESCRIPTIONS = {
    "listener": "reached the test listener",
    "routes": "has a network",
    "root": "runs as root",
    "capabilities": "has capabilities",
    "writable": "can write to its image",
    "gpu": "sees a GPU that it was not given",
}
TOOLKIT_REMEDIATION = (
    "Install the NVIDIA Container Toolkit, run `nvidia-ctk runtime configure --runtime=docker`, "
    "and restart Docker."
)


def check_engine(min_free_bytes: int) -> DoctorResult:
    if problem := docker_client.diagnose_engine():
        cause, _, remediation = problem.partition(": ")
        return DoctorResult.create_failed(f"{cause}.", remediation[:1].upper() + remediation[1:])
    with (
        docker_client.open_engine(docker_client.PROBE_TIMEOUT_S) as client,
        docker_client.translate_engine_errors(),
    ):
        detail = (
            f"Docker {client.version()['Version']} enforces limits on memory, CPU and processes."
        )
    free_bytes = docker_client.get_engine_free_bytes()
    if free_bytes is not None and free_bytes < min_free_bytes:
        return DoctorResult.create_failed(
            f"The engine's disk has {free_bytes / GB:.1f} GB free, and a worker stops below "
            f"{min_free_bytes / GB:g} GB.",
            "Free some space, or move Docker's data-root to a larger disk.",
        )
    return DoctorResult.create_ok(detail)


def check_gpus(has_engine: bool) -> DoctorResult:
    try:
        gpus = read_nvml()
    except PlatformError as error:
        if find_gpus():
            return DoctorResult.create_failed(
                str(error), "Reboot if the driver was upgraded, or reinstall it."
            )
        return DoctorResult.create_warning(
            f"{error} Rounds that ask for a GPU will wait.",
            "Install NVIDIA's driver, or set resources.gpus to 0 in each round.",
        )
    if not gpus or len(gpus) < len(find_gpus()):
        return DoctorResult.create_failed(
            f"The driver is loaded, but only {len(gpus)} of its GPUs respond.",
            "Look for Xid errors in `dmesg`, and reboot. Until then, list working GPUs in --gpus.",
        )
    model_counts = Counter(gpu.model or "unknown model" for gpu in gpus)
    detail = ", ".join(f"{count} × {model}" for model, count in model_counts.items())
    if not has_engine:
        return DoctorResult.create_warning(
            f"{detail}, not tested in a container.", "Fix the engine first."
        )
    try:
        with _open_probe_runner() as probe_runner:
            has_gpu = "gpu" in probe_runner.probe_in_sandbox(
                probe_runner.probe_in_plain_container("")[1], gpus=1
            )
    except PlatformError as error:
        return DoctorResult.create_failed(f"{detail}. {error}", TOOLKIT_REMEDIATION)
    if not has_gpu:
        return DoctorResult.create_failed(
            f"{detail}, but a sandbox cannot open its assigned GPU.", TOOLKIT_REMEDIATION
        )
    if len(model_counts) > 1:
        return DoctorResult.create_warning(
            f"{detail}. A team's latency would depend on which GPU model it is assigned.",
            "Give the worker GPUs of one model, with --gpus.",
        )
    return DoctorResult.create_ok(f"{detail}. A sandbox can open one.")


def check_isolation() -> DoctorResult:
    """Check that a probe in a sandbox has no network and no privileges.

    As a control, the same probe connects to the same listener from a container with default
    settings.
    """
    with _open_probe_runner() as probe_runner:
        plain_violations, image_id = probe_runner.probe_in_plain_container(
            probe_runner.start_listener()
        )
        sandbox_violations = probe_runner.probe_in_sandbox(image_id)
    if descriptions := [
        description
        for name, description in VIOLATION_DESCRIPTIONS.items()
        if name in sandbox_violations
    ]:
        return DoctorResult.create_failed(
            f"A sandbox {', '.join(descriptions)}.",
            "Do not run teams' images on this machine. The container's settings are being "
            "overridden: check the engine's default runtime and plugins, and any proxy in "
            "DOCKER_HOST.",
        )
    control_result = (
        "A plain container reached" if "listener" in plain_violations else "No container can reach"
    )
    return DoctorResult.create_ok(
        f"{control_result} the test listener. A sandbox did not reach it, and has no network "
        "route, no root user, no capabilities and a read-only image."
    )


class _ProbeRunner:
    """Runs probe.py in containers that belong to `owner`."""

    def __init__(self, client: APIClient, owner: str, cleanup: ExitStack) -> None:
        self._client, self._owner, self._cleanup = client, owner, cleanup

    def start_listener(self) -> str:
        """Start a TCP listener in a container, and return its IP address.

        The address is an empty string if the engine has no bridge network.
        """
        container, _ = self._run_probe("listen", LISTENER_PORT)
        networks = self._client.inspect_container(container)["NetworkSettings"]["Networks"]
        return str(networks.get("bridge", {}).get("IPAddress", ""))

    def probe_in_plain_container(self, host: str) -> tuple[set[str], str]:
        """Run the probe against `host` in a container with default settings.

        Return the violations that it reports, and the id of an image that runs the same probe.
        """
        container, violations = self._run_probe("connect", host, LISTENER_PORT)
        image_id: str = self._client.commit(container, pause=False)["Id"]
        self._cleanup.callback(self._client.remove_image, image_id, force=True)
        return violations, image_id

    def probe_in_sandbox(self, image_id: str, gpus: int = 0) -> set[str]:
        """Run the probe image `image_id` in a sandbox, and return the violations it reports."""
        sandbox = DockerSandbox(image_id, Resources(gpus, 1, GIB), self._owner)
        asyncio.run(sandbox.start())
        return _wait_for_report(lambda: asyncio.run(sandbox.read_logs()))

    def _run_probe(self, *arguments: str) -> tuple[str, set[str]]:
        name = compute_name_prefix(self._owner) + secrets.token_hex(6)
        self._client.create_container(
            ensure_relay_image(self._client),
            entrypoint=[
                str(INTERPRETER),
                *INTERPRETER_OPTIONS,
                "-c",
                PROBE_SCRIPT.read_text(),
                *arguments,
            ],
            name=name,
            labels={OWNER_LABEL: self._owner},
        )
        self._client.start(name)
        return name, _wait_for_report(lambda: self._client.logs(name))


@contextmanager
def _open_probe_runner() -> Iterator[_ProbeRunner]:
    owner = f"doctor-{secrets.token_hex(6)}"
    with (
        docker_client.open_engine(docker_client.QUICK_CALL_TIMEOUT_S) as client,
        docker_client.translate_engine_errors(),
        ExitStack() as image_cleanup,
    ):
        try:
            yield _ProbeRunner(client, owner, image_cleanup)
        finally:
            remove_orphaned_resources(owner)


def _wait_for_report(read_log: Callable[[], bytes]) -> set[str]:
    """Poll `read_log` until the probe prints its report, and return the violation names in it."""
    deadline = time.monotonic() + REPORT_TIMEOUT_S
    while True:
        log = read_log().decode(errors="replace")
        if report := re.search(r"^report:(.*)\n", log, re.MULTILINE):
            return set(report[1].split())
        if time.monotonic() > deadline:
            raise PlatformError(f"The probe did not report. It printed {log[-300:]!r}.")
        time.sleep(POLL_INTERVAL_S)
