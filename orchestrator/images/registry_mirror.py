"""Copying of an untrusted image, from an archive or another registry, to the platform's registry.

The manifest and the configuration are regenerated here, so a node reads only validated data. Each
team has its own repository.
"""

import json
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import partial
from io import BytesIO
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, Field, StringConstraints, ValidationError

from duplex_sim.adapters.connection_config import ConnectionConfig
from duplex_sim.errors import InputError, PlatformError
from orchestrator.images import archive
from orchestrator.images.layers import DIGEST_PATTERN, LayerVerifier
from orchestrator.images.reference import (
    ImageReference,
    create_registry_error,
    parse_reference,
    pin_reference,
)
from orchestrator.images.registry_client import (
    MANIFEST_MEDIA_TYPE,
    RepositoryClient,
    compute_digest,
)
from orchestrator.images.tar_reader import (
    CORRUPT_STREAM_ERRORS,
    SIGNATURE_BYTES,
    ImageArchiveFile,
    ImageTooLargeError,
    detect_compression,
    open_decompressed,
)

PLATFORM = "linux/amd64"
RUNTIME_LABEL_PREFIXES = ("containerd.io/", "io.cri-containerd.")
"""Prefixes of labels that configure containerd, which copies an image's labels to its
containers.
"""
DEVICE_VARIABLE_PREFIXES = ("NVIDIA_VISIBLE_DEVICES", "NVIDIA_MIG_", "NVIDIA_IMEX_")
NO_GPUS_VARIABLE = "NVIDIA_VISIBLE_DEVICES=void"
"""The environment entry that overrides the request for all GPUs in CUDA base images.

A value that the Kubernetes device plugin sets takes precedence over it.
"""

type Digest = Annotated[str, StringConstraints(pattern=f"^{DIGEST_PATTERN.pattern}$")]


class _ProcessConfig(BaseModel):
    """The process settings that are copied.

    Volumes are omitted, because a node would create each as a writable directory with no size
    limit.
    """

    Entrypoint: list[str] | None = None
    Cmd: list[str] | None = None
    Env: list[str] | None = None
    WorkingDir: str | None = None
    User: str | None = None
    Labels: dict[str, str] | None = None


class _RootFilesystem(BaseModel):
    type: str = "layers"
    diff_ids: list[Digest]


class _Platform(BaseModel):
    os: str = Field(default="unknown", max_length=100)
    architecture: str = Field(default="unknown", max_length=100)

    def __str__(self) -> str:
        return f"{self.os}/{self.architecture}"


class _ImageConfig(_Platform):
    config: _ProcessConfig | None = None
    rootfs: _RootFilesystem


class _Descriptor(BaseModel):
    digest: Digest
    platform: _Platform = _Platform()


class _Manifest(BaseModel):
    """An image manifest, or an index of manifests."""

    manifests: list[_Descriptor] = []
    config: _Descriptor | None = None
    layers: list[_Descriptor] = []


@dataclass(frozen=True)
class RegistryMirror:
    """The platform's registry, which stores a validated copy of each image under `prefix`.

    Instances can be pickled. Methods raise `InputError` if the submitted image is at fault.
    """

    prefix: str
    has_tls: bool

    @classmethod
    def from_address(cls, address: str | None) -> RegistryMirror:
        """Return the registry that the value of --registry names.

        TLS is used unless `address` starts with http://.
        """
        prefix = (address or "").removeprefix("http://").removeprefix("https://").rstrip("/")
        try:
            if parse_reference(f"{prefix}/team").name == f"{prefix}/team":
                return cls(prefix, not (address or "").startswith("http://"))
        except InputError:
            pass
        raise InputError(
            "--registry must name the registry and path that store teams' images, such as "
            "registry.example.org/arena."
        )

    def pin_reference(self, reference: str, allowed_prefixes: Sequence[str]) -> str:
        """Return a team's `reference` pinned to a digest.

        References to this registry are rejected.
        """
        if self._contains_reference(reference):
            raise InputError(
                f"{self.prefix} stores the platform's copies of all submissions, so its images "
                "cannot be submitted. Upload an archive created by `docker save`."
            )
        return pin_reference(reference, allowed_prefixes, self._resolve_digest)

    def copy_image(self, source: ImageArchiveFile | str, name: str, team_id: int | None) -> str:
        """Copy an image to this registry, and return its reference with a reproducible digest.

        `source` is an archive, the absolute path of an archive, or an image reference. Error
        messages refer to it as `name`.
        """
        if isinstance(source, str) and source.startswith("/"):
            source = Path(source)
            if not source.is_file():
                raise InputError(f"The worker has no file {source}. Upload the archive instead.")
        with self._open_platform_repository(
            f"{self.prefix}/{f'team-{team_id}' if team_id else 'baselines'}"
        ) as platform_repository:
            if not isinstance(source, str):
                with (
                    archive.translate_archive_errors(name),
                    _translate_image_errors(name, ValidationError),
                ):
                    return _push_image(
                        platform_repository, *archive.read_image(source, name, PLATFORM)
                    )
            reference = parse_reference(source)
            with self._open_source_repository(reference) as source_repository:
                _, config, layer_digests = _resolve_reference(source_repository, reference)
                return _push_image(
                    platform_repository,
                    config,
                    LayerVerifier(config, len(layer_digests)),
                    _download_layers(source_repository, layer_digests),
                )

    def get_image_labels(self, image: str) -> dict[str, str] | None:
        """Return the labels of an image that `copy_image` returned, or None if the
        registry lacks it.
        """
        # An image outside this registry was loaded before the server was configured to use it.
        if not self._contains_reference(image):
            return None
        reference = parse_reference(image)
        with self._open_platform_repository(reference.name) as platform_repository:
            if platform_repository.get_size(f"manifests/{reference.digest}") is None:
                return None
            process_config = _ImageConfig.model_validate_json(
                _resolve_reference(platform_repository, reference)[1]
            ).config
        return (process_config and process_config.Labels) or {}

    def push_test_image(self) -> str:
        """Push an empty image and return its reference. Raise `PlatformError` if the push fails."""
        empty_layer = bytes(1024)
        rootfs = {"type": "layers", "diff_ids": [compute_digest(empty_layer)]}
        config_fields = {"os": "linux", "architecture": "amd64", "rootfs": rootfs}
        config = json.dumps(config_fields).encode()
        with self._open_platform_repository(f"{self.prefix}/baselines") as platform_repository:
            return _push_image(
                platform_repository, config, LayerVerifier(config, 1), [([0], BytesIO(empty_layer))]
            )

    def _contains_reference(self, reference: str) -> bool:
        return f"{parse_reference(reference).name}/".startswith(f"{self.prefix}/")

    def _resolve_digest(self, reference: ImageReference) -> str:
        with self._open_source_repository(reference) as source_repository:
            return _resolve_reference(source_repository, reference)[0]

    def _open_platform_repository(self, name: str) -> closing[RepositoryClient]:
        def create_error(cause: str) -> PlatformError:
            return PlatformError(
                f"The platform's registry {self.prefix} failed ({cause}). Check that it is up, "
                "and that the account in DOCKER_CONFIG may push there."
            )

        return closing(RepositoryClient(name, self.has_tls, create_error, "pull,push"))

    @contextmanager
    def _open_source_repository(self, reference: ImageReference) -> Iterator[RepositoryClient]:
        has_tls = self.has_tls or reference.name.split("/")[0] != self.prefix.split("/")[0]
        create_error = partial(create_registry_error, str(reference))
        with (
            closing(RepositoryClient(reference.name, has_tls, create_error)) as source_repository,
            _translate_image_errors(
                str(reference),
                ValueError,
                RecursionError,
                ImageTooLargeError,
                *CORRUPT_STREAM_ERRORS,
            ),
        ):
            yield source_repository


@contextmanager
def _translate_image_errors(name: str, *error_types: type[Exception]) -> Iterator[None]:
    """Convert `error_types` into an `InputError` that reports the image `name` as invalid."""
    try:
        yield
    except error_types as error:
        cause = str(error)
        if isinstance(error, ValidationError):
            first_error = error.errors()[0]
            cause = f"{'.'.join(map(str, first_error['loc'][:2]))}: {first_error['msg']}"
        raise InputError(
            f"{name} is not a runnable image ({cause}). Build it again with `docker build`."
        ) from error


def _resolve_reference(
    repository: RepositoryClient, reference: ImageReference
) -> tuple[str, bytes, list[str]]:
    """Return the digest that `reference` resolves to, the configuration, and the layer digests."""
    top_manifest = repository.read_document(f"manifests/{reference.digest or reference.tag}")
    manifest = _Manifest.model_validate_json(top_manifest)
    if platforms := {
        str(descriptor.platform): descriptor.digest for descriptor in reversed(manifest.manifests)
    }:
        if PLATFORM not in platforms:
            raise archive.create_wrong_platform_error(str(reference), min(platforms), PLATFORM)
        platform_manifest = repository.read_document(f"manifests/{platforms[PLATFORM]}")
        manifest = _Manifest.model_validate_json(platform_manifest)
    if manifest.config is None:
        raise ValueError("its manifest names no configuration")
    config = repository.read_document(f"blobs/{manifest.config.digest}")
    if (platform := str(_Platform.model_validate_json(config))) != PLATFORM:
        raise archive.create_wrong_platform_error(str(reference), platform, PLATFORM)
    return (
        compute_digest(top_manifest),
        config,
        [descriptor.digest for descriptor in manifest.layers],
    )


def _download_layers(
    repository: RepositoryClient, layers: Sequence[str]
) -> Iterator[archive.LayerContent]:
    for layer_index, digest in enumerate(layers):
        with (
            repository.open(f"blobs/{digest}") as blob,
            open_decompressed(blob, detect_compression(blob.peek(SIGNATURE_BYTES))) as content,
        ):
            yield [layer_index], content


def _push_image(
    platform_repository: RepositoryClient,
    raw_config: bytes,
    layers: LayerVerifier,
    contents: Iterable[archive.LayerContent],
) -> str:
    """Push an image and return its reference.

    Layers are pushed uncompressed, so their digests equal those that the configuration lists.
    """
    config = _ImageConfig.model_validate_json(raw_config)
    config.config = _remove_runtime_directives(config.config or _ProcessConfig())
    for layer_indices, content in contents:
        digest = layers.digests[layer_indices[0]]
        verified_chunks = layers.iter_verified_chunks(layer_indices, content)
        if platform_repository.get_size(f"blobs/{digest}") is None:
            platform_repository.upload_blob(digest, verified_chunks)
        # The layer is verified even if it was not uploaded. Some registries share layers between
        # repositories, so its presence does not prove that the team has its content.
        for _ in verified_chunks:
            pass
    config_json = config.model_dump_json(exclude_none=True).encode()
    platform_repository.upload_blob(compute_digest(config_json), [config_json])
    manifest = {
        "schemaVersion": 2,
        "mediaType": MANIFEST_MEDIA_TYPE,
        "config": _create_descriptor(
            "config.v1+json", compute_digest(config_json), len(config_json)
        ),
        "layers": [
            _create_descriptor("layer.v1.tar", digest, size)
            for digest, size in zip(layers.digests, layers.unpacked_sizes, strict=True)
        ],
    }
    manifest_json = json.dumps(manifest).encode()
    digest = compute_digest(manifest_json)
    if platform_repository.get_size(f"manifests/{digest}") is None:
        # The manifest is tagged because registries garbage-collect untagged manifests.
        platform_repository.upload_manifest(digest.removeprefix("sha256:")[:32], manifest_json)
    return f"{platform_repository.name}@{digest}"


def _remove_runtime_directives(process: _ProcessConfig) -> _ProcessConfig:
    """Return `process` without the labels and variables that configure a node's
    container runtime.
    """
    labels = process.Labels or {}
    # The result is unused. The call raises an error if the connection labels are invalid.
    ConnectionConfig.from_labels(labels)
    safe_labels = {
        name: value for name, value in labels.items() if not name.startswith(RUNTIME_LABEL_PREFIXES)
    }
    variables = [
        variable
        for variable in process.Env or ()
        if not variable.startswith(DEVICE_VARIABLE_PREFIXES)
    ]
    return process.model_copy(update={"Labels": safe_labels, "Env": [*variables, NO_GPUS_VARIABLE]})


def _create_descriptor(media_type_suffix: str, digest: str, size: int) -> dict[str, Any]:
    return {
        "mediaType": f"application/vnd.oci.image.{media_type_suffix}",
        "digest": digest,
        "size": size,
    }
