"""Tests of the Docker engine's capability checks and error translation."""

import re
import shutil
import socket

import pytest
from docker import APIClient

from duplex_sim.errors import PlatformError
from orchestrator.images.docker_client import (
    UNIX_SOCKET_URL,
    diagnose_engine,
    get_engine_free_bytes,
    get_unsupported_engine_reason,
)
from orchestrator.images.docker_store import resolve_image

SUPPORTED_ENGINE_INFO = {
    "OperatingSystem": "Debian",
    "MemoryLimit": True,
    "PidsLimit": True,
    "CpuCfsQuota": True,
}


@pytest.mark.parametrize(
    ("url", "info_overrides", "expected_message"),
    [
        ("http+docker://ssh", {}, "remote"),
        (UNIX_SOCKET_URL, {"OperatingSystem": "Docker Desktop"}, "Docker Desktop"),
        (UNIX_SOCKET_URL, {"PidsLimit": False}, "cannot enforce PidsLimit"),
    ],
)
def test_remote_engine_or_engine_without_resource_limits_is_unsupported(
    url, info_overrides, expected_message
):
    assert get_unsupported_engine_reason(UNIX_SOCKET_URL, SUPPORTED_ENGINE_INFO) is None
    assert expected_message in get_unsupported_engine_reason(
        url, SUPPORTED_ENGINE_INFO | info_overrides
    )


def test_unreachable_engine_is_a_platform_error(monkeypatch, tmp_path):
    monkeypatch.setenv("DOCKER_HOST", f"unix://{tmp_path}/none")
    with pytest.raises(PlatformError, match="Start Docker"):
        resolve_image("agent:v1")


def test_unreachable_engine_has_a_remediation_and_unknown_free_space(monkeypatch, tmp_path):
    monkeypatch.setenv("DOCKER_HOST", f"unix://{tmp_path}/none")
    assert "start Docker" in diagnose_engine()
    assert get_engine_free_bytes() is None


def test_unresponsive_engine_is_diagnosed_after_the_timeout(monkeypatch, tmp_path_factory):
    path = tmp_path_factory.mktemp("e") / "sock"
    monkeypatch.setenv("DOCKER_HOST", f"unix://{path}")
    monkeypatch.setattr("orchestrator.images.docker_client.PROBE_TIMEOUT_S", 0.1)
    with socket.socket(socket.AF_UNIX) as unresponsive_socket:
        unresponsive_socket.bind(str(path))
        unresponsive_socket.listen()
        assert "No Docker engine is answering" in diagnose_engine()


@pytest.mark.docker
@pytest.mark.parametrize(
    ("info_overrides", "expected_diagnosis", "is_free_space_known"),
    [
        ({}, "^None$", True),
        ({"DockerRootDir": "/not/mounted/here"}, "^None$", False),
        ({"OperatingSystem": "Docker Desktop"}, "Docker Desktop: run", False),
        ({"PidsLimit": False}, "cannot enforce PidsLimit: enable", True),
    ],
)
def test_engine_info_determines_the_diagnosis_and_the_free_space(
    docker_sdk, monkeypatch, info_overrides, expected_diagnosis, is_free_space_known
):
    info = docker_sdk.info()
    monkeypatch.setattr(APIClient, "info", lambda _: info | info_overrides)
    assert re.search(expected_diagnosis, str(diagnose_engine()))
    if is_free_space_known:
        assert 0 < get_engine_free_bytes() < shutil.disk_usage(info["DockerRootDir"]).total
    else:
        assert get_engine_free_bytes() is None
