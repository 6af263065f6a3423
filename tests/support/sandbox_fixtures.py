"""Fixtures for tests of Docker sandboxes and image archives."""

import secrets
from contextlib import closing

import docker
import pytest

from orchestrator.sandboxes.docker.sandbox import DockerSandbox, remove_orphaned_resources
from orchestrator.sandboxes.interface import Resources
from tests.support.agent_client import PROBE_AGENT
from tests.support.images.builder import build_image

DOCKERFILE = """
ARG BASE
FROM $BASE
COPY agent.py /
RUN mkdir -m 777 /open /weights && echo baked > /weights/model && python /agent.py 0
VOLUME /weights/ /tmp /dev/shm
ENV NVIDIA_VISIBLE_DEVICES=all
HEALTHCHECK --interval=1s CMD true
CMD ["python", "/agent.py"]
"""


@pytest.fixture(scope="session")
def agent_image():
    return build_image(DOCKERFILE, {"agent.py": PROBE_AGENT.read_bytes()})


@pytest.fixture
def docker_sdk():
    """A high-level Docker SDK client for the test engine."""
    with closing(docker.from_env()) as client:
        yield client


@pytest.fixture
def sandbox_owner():
    """A unique owner label. All resources that have it are removed after the test."""
    name = f"test {secrets.token_hex(4)}"
    yield name
    remove_orphaned_resources(name)


@pytest.fixture
def docker_sandbox_factory(agent_image, sandbox_owner):
    """A function that creates a `DockerSandbox` from an optional image and `Resources` fields."""
    return lambda image=agent_image, **limits: DockerSandbox(
        image, Resources(**limits), sandbox_owner
    )


@pytest.fixture
def archive_writer(tmp_path):
    """A function that writes bytes to a temporary agent.tar and returns its path."""

    def write_archive(data):
        path = tmp_path / "agent.tar"
        path.write_bytes(data)
        return path

    return write_archive
