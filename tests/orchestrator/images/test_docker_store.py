"""Tests of loading, resolving and removing images in the Docker engine."""

import gzip
import lzma
import secrets
import tracemalloc
from compression import zstd

import pytest
from docker import APIClient
from urllib3.exceptions import ProtocolError

from duplex_sim.errors import InputError, PlatformError
from orchestrator.images.docker_store import has_image, load_archive, remove_image, resolve_image
from orchestrator.sandboxes.docker.relay_image import create_tar
from tests.support.agent_client import MIB
from tests.support.images.archives import (
    SyntheticImage,
    append_tar_members,
    create_archive_from_layers,
    create_docker_archive,
    create_oci_archive,
    encode_json,
    get_blob_path,
)
from tests.support.images.registry import open_engine_registry


@pytest.mark.docker
def test_docker_save_archive_loads_as_the_same_image_without_its_tag(docker_sdk, archive_writer):
    image, tag = SyntheticImage(), f"saved:{secrets.token_hex(4)}"
    docker_sdk.images.load(create_docker_archive(image, RepoTags=[tag]))
    archive = b"".join(docker_sdk.api.get_image(tag))
    docker_sdk.images.remove(tag)
    image_id = resolve_image(str(archive_writer(gzip.compress(archive))))
    assert image.matches_engine_image(docker_sdk, image_id)
    assert docker_sdk.images.get(image_id).tags == []


@pytest.mark.docker
def test_oci_layout_loads_the_image_for_the_engine_platform(docker_sdk, archive_writer):
    image = SyntheticImage()
    archive = create_oci_archive(
        SyntheticImage("arm64"), image, SyntheticImage("unknown", "unknown")
    )
    assert image.matches_engine_image(docker_sdk, resolve_image(str(archive_writer(archive))))


@pytest.mark.docker
def test_a_layer_may_be_a_link(docker_sdk, archive_writer):
    image = SyntheticImage()
    link = {"twin/layer.tar": f"../{get_blob_path(image.layer)}"}
    archive = append_tar_members(create_docker_archive(image, Layers=list(link)), link)
    assert image.matches_engine_image(docker_sdk, resolve_image(str(archive_writer(archive))))


@pytest.mark.docker
@pytest.mark.parametrize("obfuscation", ["none", "lower case", "dotted path"])
def test_archive_cannot_overwrite_a_local_tag(docker_sdk, archive_writer, obfuscation):
    local_image, uploaded_image, tag = (
        SyntheticImage(),
        SyntheticImage(),
        f"victim:{secrets.token_hex(4)}",
    )
    docker_sdk.images.load(create_docker_archive(local_image, RepoTags=[tag]))
    tagged_manifest = encode_json([uploaded_image.manifest_entry | {"RepoTags": [tag]}])
    members = {
        "none": {"manifest.json": tagged_manifest},
        "lower case": {"manifest.json": tagged_manifest.replace(b"RepoTags", b"repotags")},
        "dotted path": {"./blobs/../manifest.json": tagged_manifest},
    }[obfuscation]
    archive = append_tar_members(create_docker_archive(uploaded_image), members)

    assert uploaded_image.matches_engine_image(
        docker_sdk, resolve_image(str(archive_writer(archive)))
    )
    assert local_image.matches_engine_image(docker_sdk, tag)
    docker_sdk.images.load(archive)
    assert uploaded_image.matches_engine_image(docker_sdk, tag), (
        "The unmodified archive must move the tag."
    )


@pytest.mark.docker
def test_corrupt_layer_is_an_input_error_without_engine_paths(archive_writer):
    truncated_layer = create_tar({"file": secrets.token_bytes(5000)})[:2048]
    with pytest.raises(InputError, match=r"^upload is not.*the engine reported") as exc_info:
        load_archive(archive_writer(create_archive_from_layers(truncated_layer)), "upload")
    assert " /" not in str(exc_info.value)


LOADED_EVENT = {"stream": f"Loaded image ID: sha256:{'0' * 64}\n"}
UNPACK_ERROR_PREFIX = "Error unpacking image sha256:0: failed to extract layer sha256:1: "


@pytest.mark.docker
@pytest.mark.parametrize(
    ("events", "expected_error", "expected_message"),
    [
        (
            [LOADED_EVENT, {"stream": f"{UNPACK_ERROR_PREFIX}invalid tar header\n"}],
            InputError,
            "tar header",
        ),
        (
            [LOADED_EVENT, {"stream": f"{UNPACK_ERROR_PREFIX}no space left on device\n"}],
            PlatformError,
            "full",
        ),
        ([{"errorDetail": {"message": "ApplyLayer signal: killed"}}], PlatformError, "killed"),
        ([{"error": "database not open"}], PlatformError, "database not open"),
        ([], PlatformError, "no reason"),
        (ProtocolError("Connection broken"), PlatformError, "Cannot reach"),
    ],
)
def test_failed_load_is_an_input_error_only_if_the_engine_reports_an_invalid_image(
    archive_writer, monkeypatch, events, expected_error, expected_message
):
    def load_image(*_, **__):
        if isinstance(events, Exception):
            raise events
        return events

    monkeypatch.setattr(APIClient, "load_image", load_image)
    with pytest.raises(expected_error, match=expected_message):
        load_archive(archive_writer(create_docker_archive(SyntheticImage())), "upload")


@pytest.mark.docker
def test_loading_uses_far_less_memory_than_the_archive_size(docker_sdk, archive_writer):
    path = archive_writer(create_docker_archive(SyntheticImage(size=48 * MIB)))
    tracemalloc.start()
    try:
        image_id = resolve_image(str(path))
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    docker_sdk.images.remove(image_id)
    assert peak_bytes < 12 * MIB


@pytest.mark.docker
def test_a_local_image_for_another_architecture_names_the_build_flag(docker_sdk):
    (image,) = docker_sdk.images.load(create_docker_archive(SyntheticImage("arm64")))
    with pytest.raises(InputError, match="--platform linux/amd64"):
        resolve_image(image.id)


@pytest.mark.docker
def test_missing_name_is_pulled_and_missing_id_is_not():
    with (
        open_engine_registry() as host,
        pytest.raises(InputError, match=r"cannot be pulled.*not found"),
    ):
        resolve_image(f"{host}/agent:v1")
    with pytest.raises(InputError, match="has no image"):
        resolve_image(f"sha256:{'0' * 64}")


@pytest.mark.parametrize(
    "name",
    [
        "agent.tar",
        "out/agent.tar.gz",
        "./agent",
        "/agent",
        "Agent.TAR",
        "a b",
        "",
        "./" + "a" * 300,
    ],
)
def test_missing_file_is_not_treated_as_an_image_name(name):
    with pytest.raises(InputError, match=r"no file|neither a file"):
        resolve_image(name)


@pytest.mark.docker
@pytest.mark.parametrize("compress_layer", [gzip.compress, lzma.compress, zstd.compress])
def test_layers_may_be_compressed(docker_sdk, archive_writer, compress_layer):
    image = SyntheticImage(size=2 * MIB, compress=compress_layer)
    path = archive_writer(zstd.compress(create_oci_archive(image)))
    assert image.matches_engine_image(docker_sdk, load_archive(path, "upload"))


@pytest.mark.docker
def test_image_is_removed_unless_it_has_a_tag_or_a_container(docker_sdk, archive_writer):
    path, tag = (
        archive_writer(create_docker_archive(SyntheticImage())),
        f"kept:{secrets.token_hex(4)}",
    )
    image = docker_sdk.images.get(load_archive(path, "upload"))
    container = docker_sdk.containers.create(image.id, "never-started")
    assert not remove_image(image.id)
    container.remove()
    docker_sdk.api.tag(image.id, tag)
    assert not remove_image(image.id)
    assert has_image(image.id)
    assert docker_sdk.images.get(image.id).tags == [tag]

    docker_sdk.images.remove(tag)
    load_archive(path, "upload")
    assert remove_image(image.id)
    assert not has_image(image.id)
    assert remove_image(image.id)
