"""Builders of image archives in each supported format, which need no Docker engine."""

import bz2
import gzip
import hashlib
import io
import json
import lzma
import secrets
import struct
import tarfile
from compression import zstd

from orchestrator.sandboxes.docker.relay_image import create_tar


def compress_multi_frame_zstd(data):
    """Compress `data` as pzstd does: into several frames, each preceded by a skippable frame."""
    skippable_frame = struct.pack("<III", 0x184D2A50, 4, 0)
    return b"".join(skippable_frame + zstd.compress(part) for part in (data[:700], data[700:]))


def compress_multi_stream_xz(data):
    """Compress `data` into two concatenated xz streams with padding between them."""
    return lzma.compress(data[:700]) + bytes(4) + lzma.compress(data[700:])


COMPRESSORS = [
    gzip.compress,
    bz2.compress,
    lzma.compress,
    compress_multi_stream_xz,
    zstd.compress,
    compress_multi_frame_zstd,
]


def compute_sha256_digest(data):
    return f"sha256:{hashlib.sha256(data).hexdigest()}"


def get_blob_path(data):
    return f"blobs/{compute_sha256_digest(data).replace(':', '/')}"


def encode_json(document):
    return json.dumps(document).encode()


class SyntheticImage:
    """An OCI image with one random layer, which its manifest lists `repeat_count` times.

    The layer contains one file of `size` bytes, and `system` is the operating system.
    """

    def __init__(
        self, architecture="amd64", system="linux", size=16, compress=bytes, repeat_count=1
    ):
        uncompressed_layer = create_tar({"file": secrets.token_bytes(size)})
        self.layer = compress(uncompressed_layer)
        self.digests = [compute_sha256_digest(uncompressed_layer)] * repeat_count
        rootfs = {"type": "layers", "diff_ids": self.digests}
        self.config = encode_json({"os": system, "architecture": architecture, "rootfs": rootfs})
        layers = [{"digest": compute_sha256_digest(self.layer)}] * repeat_count
        self.manifest = encode_json(
            {"config": {"digest": compute_sha256_digest(self.config)}, "layers": layers}
        )
        self.blobs = {
            get_blob_path(data): data for data in (self.layer, self.config, self.manifest)
        }
        self.manifest_entry = {
            "Config": get_blob_path(self.config),
            "Layers": [get_blob_path(self.layer)] * repeat_count,
        }

    def matches_engine_image(self, client, reference):
        """Return whether `reference` in the engine has this image's layers.

        Layer digests are compared because the image id depends on the engine's image store.
        """
        return client.api.inspect_image(reference)["RootFS"]["Layers"] == self.digests


def create_docker_archive(*images, **manifest_overrides):
    """Return an archive of `images` in the format of `docker save`."""
    files = {name: data for image in images for name, data in image.blobs.items()}
    return create_tar(
        files
        | {
            "manifest.json": encode_json(
                [image.manifest_entry | manifest_overrides for image in images]
            )
        }
    )


def create_image_config(layers, architecture="amd64", **process_config):
    rootfs = {"type": "layers", "diff_ids": [compute_sha256_digest(layer) for layer in layers]}
    return encode_json(
        {"os": "linux", "architecture": architecture, "config": process_config, "rootfs": rootfs}
    )


def create_archive_from_layers(*layers, declared_layers=None, config=None, **process_config):
    """Return an archive of `layers` whose configuration has the digests of `declared_layers`.

    `declared_layers` defaults to `layers`, and `config` replaces the whole configuration.
    """
    config = config or create_image_config(
        layers if declared_layers is None else declared_layers, **process_config
    )
    manifest = encode_json(
        [
            {
                "Config": get_blob_path(config),
                "Layers": [get_blob_path(content) for content in layers],
            }
        ]
    )
    return create_tar(
        {get_blob_path(content): content for content in (config, *layers)}
        | {"manifest.json": manifest}
    )


def create_oci_archive(*images):
    """Return a tar of an OCI layout that has `images` under a nested index tagged victim:v1."""
    files = {name: data for image in images for name, data in image.blobs.items()}
    nested_index = encode_json(
        {"manifests": [{"digest": compute_sha256_digest(image.manifest)} for image in images]}
    )
    descriptor = {
        "digest": compute_sha256_digest(nested_index),
        "annotations": {"io.containerd.image.name": "victim:v1"},
    }
    index = encode_json({"manifests": [descriptor]})
    return create_tar(
        files
        | {get_blob_path(nested_index): nested_index, "index.json": index, "oci-layout": b"{}"}
    )


def append_tar_members(archive, members):
    """Return `archive` with `members` appended under their exact names.

    A bytes value is the content of a file, and a str value is the target of a symbolic link.
    """
    buffer = io.BytesIO(archive)
    with tarfile.open(fileobj=buffer, mode="a") as tar:
        for name, content in members.items():
            member = tarfile.TarInfo(name)
            if isinstance(content, str):
                member.type, member.linkname = tarfile.SYMTYPE, content
                tar.addfile(member)
            else:
                member.size = len(content)
                tar.addfile(member, io.BytesIO(content))
    return buffer.getvalue()
