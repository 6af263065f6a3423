"""Tests of parsing, pinning and pulling image references."""

import subprocess
import sys
from contextlib import contextmanager

import pytest

from duplex_sim.errors import InputError, PlatformError
from orchestrator.images.docker_store import has_image, pull_pinned_image, remove_image
from orchestrator.images.reference import pin_reference
from tests.support.images.archives import SyntheticImage, create_docker_archive
from tests.support.images.registry import open_engine_registry, push_image
from tests.support.paths import DOCKER_UP

DIGEST = "sha256:" + "429a" * 16
ALLOWED_PREFIXES = ["registry.example.org/challenge/", "docker.io/someone", "localhost:5000"]
FAILING_REGISTRY_SCRIPT = """
import json, sys
from http.server import BaseHTTPRequestHandler, HTTPServer

class Handler(BaseHTTPRequestHandler):
    # The engine tries TLS first, and a TLS handshake may never contain a newline.
    timeout = 0.2
    default_request_version = "HTTP/1.0"

    def do_GET(self):
        self.send_response(200 if self.path == "/v2/" else int(sys.argv[1]))
        self.send_header("Content-Type", "application/json")
        self.send_header("Docker-Distribution-API-Version", "registry/2.0")
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(json.dumps({"errors": [{"code": sys.argv[2]}]}).encode())

    do_HEAD = do_GET

server = HTTPServer(("127.0.0.1", 0), Handler)
print(server.server_port, flush=True)
server.serve_forever()
"""


@contextmanager
def serve_failing_registry(status, error_code):
    command = [
        DOCKER_UP,
        "exec",
        sys.executable,
        "-c",
        FAILING_REGISTRY_SCRIPT,
        str(status),
        error_code,
    ]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as server:
        try:
            yield f"127.0.0.1:{int(server.stdout.readline())}"
        finally:
            server.kill()


@pytest.fixture(scope="module")
def registry_host():
    with open_engine_registry() as registry_host:
        yield registry_host


@pytest.fixture
def image_pusher(docker_sdk):
    def load_and_push(image, reference):
        image.id = docker_sdk.images.load(create_docker_archive(image))[0].id
        return push_image(image.id, reference)

    return load_and_push


@pytest.fixture
def forbidden_engine(monkeypatch):
    monkeypatch.setattr(
        "docker.from_env", lambda **_: pytest.fail("The Docker engine must not be called.")
    )


@pytest.mark.parametrize(
    ("reference", "expected_name"),
    [
        ("someone/agent", "docker.io/someone/agent"),
        ("index.docker.io/someone/agent:v1", "docker.io/someone/agent"),
        ("Registry.Example.org/challenge/a/b", "registry.example.org/challenge/a/b"),
        ("registry.example.org/challenge", "registry.example.org/challenge"),
        ("localhost:5000/agent:v1", "localhost:5000/agent"),
    ],
)
def test_reference_with_a_digest_is_normalized_without_an_engine(
    forbidden_engine, reference, expected_name
):
    assert pin_reference(f"{reference}@{DIGEST}", ALLOWED_PREFIXES) == f"{expected_name}@{DIGEST}"


@pytest.mark.parametrize(
    "reference",
    [
        "registry.example.org/challenge-2/agent",
        "registry.example.org.example.net/challenge/agent",
        "registry.example.org:444/challenge/agent",
        "example.net/registry.example.org/challenge/agent",
        "someone:v1",
        "docker.io/someone",
        "someone-else/agent",
        "localhost:5000",
        "localhost:50001/agent",
    ],
)
def test_name_outside_the_allowed_prefixes_is_rejected_without_an_engine_call(
    forbidden_engine, reference
):
    with pytest.raises(InputError, match=r"organiser allows\. Push it under"):
        pin_reference(reference, ALLOWED_PREFIXES)


@pytest.mark.parametrize("allowed_prefixes", [[], [""], ["/"]])
def test_an_empty_list_or_prefix_allows_nothing(forbidden_engine, allowed_prefixes):
    with pytest.raises(InputError, match="organiser allows"):
        pin_reference(f"someone/agent@{DIGEST}", allowed_prefixes)


@pytest.mark.parametrize(
    "reference",
    [
        *("", "someone/../other", "someone//agent", "Someone/agent", "someone/agent\n"),
        *("https://localhost:5000/agent", "localhost:5000@example.net/agent", "someone/a?b"),
        *("someone/agent@sha256:abc", "someone/agent:", "someone/" + "a" * 300),
    ],
)
def test_malformed_reference_is_rejected_without_an_engine_call(forbidden_engine, reference):
    with pytest.raises(InputError, match="not an image reference"):
        pin_reference(reference, ALLOWED_PREFIXES)


def test_a_tag_is_never_pulled(forbidden_engine):
    with pytest.raises(InputError, match="has no digest"):
        pull_pinned_image("localhost:5000/agent:v1")


def test_tag_without_an_engine_is_an_input_error_that_requests_the_digest(monkeypatch, tmp_path):
    monkeypatch.setenv("DOCKER_HOST", f"unix://{tmp_path}/none")
    with pytest.raises(InputError, match="Specify the digest"):
        pin_reference("localhost:5000/agent:v1", ALLOWED_PREFIXES)


@pytest.mark.docker
def test_a_pinned_image_stays_the_same_when_its_tag_moves(registry_host, image_pusher):
    first_image, tag = SyntheticImage(), f"{registry_host}/team/agent:v1"
    digest = image_pusher(first_image, tag)
    pinned = pin_reference(tag, [f"{registry_host}/team"])
    assert pinned == f"{registry_host}/team/agent@{digest}"
    image_pusher(SyntheticImage(), tag)
    assert pin_reference(tag, [registry_host]) != pinned
    assert not has_image(first_image.id)
    assert pull_pinned_image(f"{tag}@{digest}") == first_image.id


@pytest.mark.docker
def test_an_image_pulled_under_two_names_is_removed_once_unused(
    docker_sdk, registry_host, image_pusher
):
    image, names = SyntheticImage(), [f"{registry_host}/one", f"{registry_host}/two"]
    pinned = [f"{name}@{image_pusher(image, f'{name}:v1')}" for name in names]
    assert [pull_pinned_image(reference) for reference in pinned] == [image.id] * 2
    container = docker_sdk.containers.create(image.id, "never-started")
    assert not remove_image(image.id)
    assert sorted(docker_sdk.images.get(image.id).attrs["RepoDigests"]) == pinned
    container.remove()
    assert remove_image(image.id)
    assert not has_image(image.id)


@pytest.mark.docker
def test_image_for_another_platform_is_rejected_and_removed(registry_host, image_pusher):
    image = SyntheticImage("arm64")
    digest = image_pusher(image, f"{registry_host}/foreign:v1")
    with pytest.raises(InputError, match="--platform linux/amd64"):
        pin_reference(f"{registry_host}/foreign:v1", [registry_host])
    with pytest.raises(InputError, match="--platform"):
        pull_pinned_image(f"{registry_host}/foreign@{digest}")
    assert not has_image(image.id)


@pytest.mark.docker
def test_missing_image_is_an_input_error(registry_host):
    with pytest.raises(InputError, match="missing from its registry"):
        pin_reference(f"{registry_host}/absent:v1", [registry_host])
    with pytest.raises(InputError, match="missing from its registry"):
        pull_pinned_image(f"{registry_host}/absent@{DIGEST}")


@pytest.mark.docker
def test_unavailable_registry_is_a_platform_error_unless_the_image_is_cached(image_pusher):
    image = SyntheticImage()
    with open_engine_registry() as registry_host:
        pinned = f"{registry_host}/agent@{image_pusher(image, f'{registry_host}/agent:v1')}"
        pull_pinned_image(pinned)
    assert pull_pinned_image(pinned) == image.id
    assert remove_image(image.id)
    with pytest.raises(PlatformError, match="Try again later"):
        pull_pinned_image(pinned)
    with pytest.raises(PlatformError, match="Try again later"):
        pin_reference(f"{registry_host}/agent:v1", [registry_host])


@pytest.mark.docker
@pytest.mark.parametrize(
    ("status", "error_code", "expected_error", "expected_message"),
    [
        (429, "TOOMANYREQUESTS", PlatformError, "(?i)too ?many ?requests"),
        (503, "UNAVAILABLE", PlatformError, "503"),
        (401, "UNAUTHORIZED", InputError, "private"),
        (403, "DENIED", InputError, "private"),
    ],
)
def test_registry_status_determines_whether_the_error_is_an_input_or_platform_error(
    status, error_code, expected_error, expected_message
):
    with serve_failing_registry(status, error_code) as registry_host:
        with pytest.raises(expected_error, match=expected_message):
            pin_reference(f"{registry_host}/agent:v1", [registry_host])
        with pytest.raises(expected_error, match=expected_message):
            pull_pinned_image(f"{registry_host}/agent@{DIGEST}")
