"""Tests of copying images to a real registry without a Docker engine."""

import base64
import gzip
import json
import secrets
import threading
from compression import zstd
from contextlib import closing
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, urlsplit

import httpx
import pytest

from duplex_sim.errors import InputError, PlatformError
from orchestrator.images import tar_reader
from orchestrator.images.registry_client import (
    ACCEPTED_MEDIA_TYPES,
    MANIFEST_MEDIA_TYPE,
    RepositoryClient,
)
from orchestrator.images.registry_mirror import RegistryMirror
from orchestrator.sandboxes.docker.relay_image import create_tar
from tests.support.images.archives import (
    SyntheticImage,
    compute_sha256_digest,
    create_archive_from_layers,
    create_docker_archive,
    create_image_config,
    create_oci_archive,
    encode_json,
)
from tests.support.images.registry import open_registry

pytestmark = pytest.mark.docker

LAYER = create_tar({"agent.py": b"print()"})
OTHER_LAYER = create_tar({"weights": bytes(5000)})


@pytest.fixture(scope="module")
def host():
    with open_registry() as host:
        yield host


@pytest.fixture(autouse=True)
def docker_config_path(tmp_path, monkeypatch):
    (tmp_path / "config.json").write_text('{"auths": {"nowhere.invalid": {}}}')
    monkeypatch.setenv("DOCKER_CONFIG", str(tmp_path))
    return tmp_path / "config.json"


@pytest.fixture
def mirror(host):
    return RegistryMirror.from_address(f"http://{host}/arena-{secrets.token_hex(3)}")


@pytest.fixture
def archive_copier(mirror, tmp_path):
    def copy_archive(content, team_id=1):
        (tmp_path / "agent.tar").write_bytes(content)
        return mirror.copy_image(tmp_path / "agent.tar", "agent.tar", team_id)

    return copy_archive


def pull_image(image):
    """Return the configuration and the layers of `image`, downloaded with a plain HTTP client."""
    host, _, path = image.partition("/")
    name, _, image_digest = path.partition("@")
    with httpx.Client(base_url=f"http://{host}/v2/{name}/", trust_env=False) as client:
        manifest = client.get(
            f"manifests/{image_digest}", headers={"Accept": MANIFEST_MEDIA_TYPE}
        ).json()
        descriptors = [manifest["config"], *manifest["layers"]]
        config, *layers = contents = [
            client.get(f"blobs/{descriptor['digest']}").content for descriptor in descriptors
        ]
    assert [descriptor["size"] for descriptor in descriptors] == list(map(len, contents))
    return json.loads(config), layers


def push_team_images(name, *images):
    """Push `images` as a team would, with gzip layers under an index, and return the index digest.

    Each image is a (config, layer) pair.
    """
    descriptors = []
    with closing(RepositoryClient(name, False, PlatformError)) as repository:
        for config, layer in images:
            blobs = [config, gzip.compress(layer)]
            for content in blobs:
                repository.upload_blob(compute_sha256_digest(content), [content])
            config_descriptor, layer_descriptor = (
                {"digest": compute_sha256_digest(content), "size": len(content)}
                for content in blobs
            )
            manifest = encode_json(
                {"schemaVersion": 2, "config": config_descriptor, "layers": [layer_descriptor]}
            )
            repository.upload_manifest(compute_sha256_digest(manifest), manifest)
            descriptor = {
                "mediaType": MANIFEST_MEDIA_TYPE,
                "digest": compute_sha256_digest(manifest),
                "size": len(manifest),
            }
            descriptors.append(descriptor | {"platform": json.loads(config)})
    index = encode_json(
        {"schemaVersion": 2, "mediaType": ACCEPTED_MEDIA_TYPES[1], "manifests": descriptors}
    )
    url = "http://{}/v2/{}/manifests/v1".format(*name.split("/", 1))
    httpx.put(
        url, content=index, headers={"Content-Type": ACCEPTED_MEDIA_TYPES[1]}
    ).raise_for_status()
    return compute_sha256_digest(index)


def test_copy_keeps_layers_command_and_labels_and_drops_volumes_and_gpus(mirror, archive_copier):
    labels = {"duplex-arena.port": "9000", "author": "Red"}
    submitted_labels = labels | {"containerd.io/restart.status": "running"}
    process = {
        "Cmd": ["agent"],
        "Env": ["NVIDIA_VISIBLE_DEVICES=all", "A=1"],
        "Labels": submitted_labels,
    }
    content = create_archive_from_layers(
        LAYER, OTHER_LAYER, LAYER, Volumes={"/data": {}}, **process
    )
    image = archive_copier(content, 7)

    config, layers = pull_image(image)
    assert image.startswith(f"{mirror.prefix}/team-7@sha256:")
    assert layers == [LAYER, OTHER_LAYER, LAYER]
    assert config["config"] == {
        "Cmd": ["agent"],
        "Env": ["A=1", "NVIDIA_VISIBLE_DEVICES=void"],
        "Labels": labels,
    }
    assert mirror.get_image_labels(image) == labels
    assert archive_copier(gzip.compress(content), 7) == image


@pytest.mark.parametrize("create_archive", [create_docker_archive, create_oci_archive])
@pytest.mark.parametrize("compress", [gzip.compress, zstd.compress])
def test_compressed_layers_are_stored_under_their_declared_digests(
    archive_copier, create_archive, compress
):
    image = SyntheticImage(compress=compress)
    _, layers = pull_image(archive_copier(create_archive(image)))
    assert (
        list(map(compute_sha256_digest, layers)) == json.loads(image.config)["rootfs"]["diff_ids"]
    )


def test_team_cannot_obtain_a_layer_of_another_team_by_its_digest(mirror, archive_copier):
    other_team_image = archive_copier(create_archive_from_layers(OTHER_LAYER), team_id=1)

    # Team 1's repository already has the layer, which some registries would report for every team.
    for team_id in (2, 1):
        with pytest.raises(InputError, match="not the one that its configuration lists"):
            archive_copier(
                create_archive_from_layers(LAYER, declared_layers=[OTHER_LAYER]), team_id
            )
    with pytest.raises(InputError, match="not the one"):
        archive_copier(
            create_archive_from_layers(LAYER, LAYER, declared_layers=[LAYER, OTHER_LAYER]),
            team_id=2,
        )
    with pytest.raises(InputError, match="different layers"):
        archive_copier(
            create_archive_from_layers(LAYER, declared_layers=[LAYER, OTHER_LAYER]), team_id=2
        )
    with pytest.raises(InputError, match="copies of all submissions"):
        mirror.pin_reference(other_team_image, [mirror.prefix.partition("/")[0]])


@pytest.mark.parametrize(
    ("content", "expected_message"),
    [
        (create_archive_from_layers(LAYER, architecture="arm64"), "--platform linux/amd64"),
        (
            create_archive_from_layers(LAYER, Labels={"duplex-arena.port": "http"}),
            "duplex-arena.port",
        ),
        (create_archive_from_layers(LAYER, Cmd=5), "config.Cmd"),
        (create_archive_from_layers(b"no tar" * 100), "not a valid image"),
        (create_archive_from_layers(LAYER)[:3000], "docker save"),
    ],
    ids=["arm64", "label", "command", "layer", "truncated"],
)
def test_unrunnable_image_is_an_input_error(archive_copier, content, expected_message):
    with pytest.raises(InputError, match=expected_message):
        archive_copier(content)


def test_layer_that_unpacks_beyond_the_size_limit_is_rejected(archive_copier, monkeypatch):
    monkeypatch.setattr(tar_reader, "MAX_UNPACKED_BYTES", 100_000)
    large_layer = create_tar({"zeros": bytes(200_000)})
    with pytest.raises(InputError, match="unpacks to more than"):
        archive_copier(
            create_archive_from_layers(gzip.compress(large_layer), declared_layers=[large_layer])
        )


def test_pinned_reference_is_copied_unchanged_after_its_tag_moves(mirror, host):
    name = f"{host}/teams/red"
    index = push_team_images(
        name,
        (create_image_config([OTHER_LAYER], "arm64"), OTHER_LAYER),
        (create_image_config([LAYER]), LAYER),
    )
    pinned = mirror.pin_reference(f"{name}:v1", [f"{host}/teams"])
    push_team_images(name, (create_image_config([OTHER_LAYER]), OTHER_LAYER))

    assert pinned == f"{name}@{index}"
    assert pull_image(mirror.copy_image(pinned, pinned, 1))[1] == [LAYER]


def test_missing_image_wrong_platform_or_forged_layer_is_an_input_error(mirror, host):
    push_team_images(f"{host}/teams/arm", (create_image_config([LAYER], "arm64"), LAYER))
    push_team_images(f"{host}/teams/forged", (create_image_config([OTHER_LAYER]), LAYER))
    for name, expected_message in [
        ("none", "missing"),
        ("arm", "linux/arm64"),
        ("forged", "not the one"),
    ]:
        with pytest.raises(InputError, match=expected_message):
            mirror.copy_image(f"{host}/teams/{name}:v1", name, 1)


def test_image_deleted_from_the_registry_has_no_labels(mirror, archive_copier):
    image = archive_copier(create_archive_from_layers(LAYER))
    assert mirror.get_image_labels(image) == {}
    url = "http://{}/v2/{}".format(*image.replace("@", "/manifests/").split("/", 1))
    httpx.delete(url).raise_for_status()

    assert mirror.get_image_labels(image) is None
    assert mirror.get_image_labels(image.replace("/arena-", "/earlier-")) is None
    assert mirror.get_image_labels(archive_copier(create_archive_from_layers(LAYER))) == {}


class TokenHandler(BaseHTTPRequestHandler):
    """A token endpoint that checks the credentials.

    The registry's `silly` scheme accepts any token.
    """

    def do_GET(self):
        self.server.scopes.update(parse_qs(urlsplit(self.path).query)["scope"])
        is_authorized = (
            self.headers["Authorization"] == f"Basic {base64.b64encode(b'arena:right').decode()}"
        )
        self.send_response(200 if is_authorized else 401)
        self.end_headers()
        self.wfile.write(self.server.response_body)

    def log_message(self, *_):
        pass


def test_stored_credentials_get_a_token_and_wrong_credentials_are_a_platform_error(
    docker_config_path, tmp_path
):
    (tmp_path / "agent.tar").write_bytes(create_archive_from_layers(LAYER))
    with ThreadingHTTPServer(("127.0.0.1", 0), TokenHandler) as token_server:
        token_server.scopes, token_server.response_body = set(), b'{"token": "granted"}'
        threading.Thread(target=token_server.serve_forever, args=[0.01], daemon=True).start()
        scheme = {"realm": f"http://127.0.0.1:{token_server.server_port}/token", "service": "test"}
        with open_registry(auth={"silly": scheme}) as host:

            def copy_with_credentials(credentials):
                auth_entry = {"auth": base64.b64encode(credentials).decode()}
                docker_config_path.write_text(json.dumps({"auths": {host: auth_entry}}))
                RegistryMirror.from_address(f"http://{host}/a").copy_image(
                    tmp_path / "agent.tar", "agent.tar", 1
                )

            copy_with_credentials(b"arena:right")
            with pytest.raises(PlatformError, match=r"401.*DOCKER_CONFIG"):
                copy_with_credentials(b"arena:wrong")
            token_server.response_body = b"<html>A proxy's own page</html>"
            with pytest.raises(PlatformError, match="does not follow the registry API"):
                copy_with_credentials(b"arena:right")
        token_server.shutdown()
    assert "repository:a/team-1:pull,push" in token_server.scopes


def test_plain_http_is_used_only_for_an_http_address(host):
    assert pull_image(RegistryMirror.from_address(f"http://{host}/arena/").push_test_image())[
        1
    ] == [bytes(1024)]
    with pytest.raises(PlatformError, match="platform's registry"):
        RegistryMirror.from_address(f"{host}/arena").push_test_image()


@pytest.mark.parametrize("address", [None, "arena", "registry.example.org/Arena", "ftp://a.org/b"])
def test_invalid_registry_address_is_rejected(address):
    with pytest.raises(InputError, match="--registry"):
        RegistryMirror.from_address(address)
