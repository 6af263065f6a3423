"""A real image registry.

It is installed with the test Docker engine, so tests that use it need the `docker` marker.
"""

import json
import os
import re
import subprocess
import tempfile
from contextlib import closing, contextmanager
from pathlib import Path

import docker

from tests.support.paths import DOCKER_UP
from tests.support.waiting import wait_until


@contextmanager
def open_registry(address="127.0.0.1", auth=None, command_prefix=()):
    """Run a registry on `address`, and yield its host and port.

    This process can reach it, and so can the cluster if `address` is the cluster's host address.
    """
    engine_directory = Path(os.environ["ARENA_TEST_DOCKER_HOST"].removeprefix("unix://")).parents[1]
    with tempfile.TemporaryDirectory() as directory:
        config_path, log_path = Path(directory, "config.yml"), Path(directory, "log")
        storage = {
            "filesystem": {"rootdirectory": f"{directory}/data"},
            "delete": {"enabled": True},
        }
        settings = {"version": "0.1", "storage": storage, "http": {"addr": f"{address}:0"}}
        config_path.write_text(json.dumps(settings | ({"auth": auth} if auth else {})))
        command = [
            *command_prefix,
            engine_directory / "pkg/usr/bin/docker-registry",
            "serve",
            config_path,
        ]
        environment = os.environ | {"DIR": str(engine_directory)}
        with (
            log_path.open("wb") as output,
            subprocess.Popen(command, env=environment, stdout=output, stderr=output) as registry,
        ):
            try:
                wait_until(
                    lambda: registry.poll() is not None or "listening on" in log_path.read_text()
                )
                assert registry.poll() is None, log_path.read_text()
                yield log_path.read_text().partition("listening on ")[2].partition('"')[0]
            finally:
                registry.kill()


def open_engine_registry():
    """Run a registry in the engine's network namespace, where only the engine can reach it."""
    return open_registry(command_prefix=[DOCKER_UP, "exec"])


def push_image(image_id: str, reference: str) -> str:
    """Push `image_id` to `reference`, which has the form `host/name:tag`, and return the digest.

    The image is then removed from the engine, unless it has another tag.
    """
    with closing(docker.from_env()) as client:
        client.api.tag(image_id, *reference.rsplit(":", 1))
        events = list(client.api.push(reference, stream=True, decode=True))
        client.api.remove_image(reference, noprune=True)
    digest_match = re.search(r"digest: (sha256:\w+)", str(events))
    assert digest_match, events
    return digest_match[1]
