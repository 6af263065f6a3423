"""Validation of an untrusted image archive, and a streaming rewrite of it that is safe to load.

An archive declares its own tags, and loading it takes those tags away from local images. Removing
the tags by editing the archive would require parsing every path, link and JSON key exactly as the
engine does. The engine therefore receives only the layers and the configuration, with file names
and a `manifest.json` that this module generates. As a result, engines that predate the OCI layout
can also load an OCI archive.
"""

import json
import re
import tarfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from posixpath import dirname, join, normpath
from typing import IO, Any

from duplex_sim.errors import InputError, PlatformError
from orchestrator.images.layers import LayerVerifier
from orchestrator.images.tar_reader import (
    CHUNK_BYTES,
    CORRUPT_STREAM_ERRORS,
    SIGNATURE_BYTES,
    ImageArchiveFile,
    ImageTooLargeError,
    check_unpacked_size,
    detect_compression,
    iter_tar_members,
    open_decompressed,
)

MAX_DOCUMENT_BYTES = 16 * 2**20
"""The maximum total size of the JSON documents.

All documents are kept in memory, because the index that refers to them can be the last file.
"""
MAX_NAME_LENGTH = 256
MEMORY_LIMIT_ERROR_PATTERN = re.compile(r"requires too much memory|Memory usage limit")
"""Matches the errors that zstd and xz raise for a window above the decompressor's memory limit."""
NESTED_ARCHIVE_PATTERN = re.compile(r"(?i)^[^/]+(\.tar(\.\w+)?|\.tgz|/oci-layout|/manifest\.json)$")
"""Matches a member of an archive that was packed twice, or repacked with its parent directory."""
PORTABLE_COMPRESSION = "gzip"
"""The only layer compression that every engine supports. Other layers are sent decompressed.

Docker 20.10 does not support zstd, and containerd supports neither xz nor bzip2.
"""

type LayerContent = tuple[list[int], IO[bytes]]
"""A pair of a layer's indices in the image's layer list and its unpacked content.

Index 0 is the base layer. An image can list the same layer more than once.
"""


class WrongPlatformError(InputError):
    """The image is valid, but is built for another operating system or CPU architecture."""


@dataclass(frozen=True)
class _ArchiveMember:
    member_index: int
    """The index among the tar members.

    If several members have the same path, the last one applies.
    """
    size: int
    compression: str | None


@dataclass(frozen=True)
class _ImagePaths:
    """The paths inside the archive of one image's configuration and layers."""

    config: str
    layers: tuple[str, ...]


@dataclass
class _ArchiveIndex:
    """The files, links and JSON documents found in one pass over an archive, each by its path."""

    files: dict[str, _ArchiveMember] = field(default_factory=dict)
    links: dict[str, str] = field(default_factory=dict)
    documents: dict[str, bytes] = field(default_factory=dict)

    def resolve_path(self, name: str) -> str:
        """Return the normalized path of `name`, following one link.

        Before version 25, Docker saves a repeated layer as a link to its first copy.
        """
        return self.links.get(normpath(name), normpath(name))

    def require_files(self, *paths: str) -> None:
        if not self.files.keys() >= set(paths):
            raise ValueError("a file that its manifest lists is missing")

    def list_images(self) -> set[_ImagePaths]:
        """Return the images that `manifest.json` lists, or else those that `index.json` lists."""
        if "manifest.json" in self.documents:
            return {
                _ImagePaths(
                    self.resolve_path(manifest_entry["Config"]),
                    tuple(map(self.resolve_path, manifest_entry["Layers"])),
                )
                for manifest_entry in json.loads(self.documents["manifest.json"])
            }
        if "index.json" in self.documents:
            return set(self._iter_oci_layout_images())
        if nested_path := next(filter(NESTED_ARCHIVE_PATTERN.search, self.files), None):
            raise ValueError(f"it is an outer archive around {nested_path!r}, so unpack it first")
        raise ValueError("it has neither manifest.json nor index.json")

    def get_platform(self, config_path: str) -> str:
        self.require_files(config_path)
        config = json.loads(self.documents[config_path])
        return f"{config['os']}/{config['architecture']}"

    def _iter_oci_layout_images(self) -> Iterator[_ImagePaths]:
        unvisited_documents = dict(self.documents)
        pending_paths = ["index.json"]
        while pending_paths:
            # An index can list platforms that were not saved. Each document is visited only once,
            # so a cycle cannot cause an infinite loop.
            document = json.loads(unvisited_documents.pop(pending_paths.pop(), b"{}"))
            pending_paths += map(_get_blob_path, document.get("manifests", []))
            if "layers" in document:
                layers = tuple(
                    self.resolve_path(_get_blob_path(layer)) for layer in document["layers"]
                )
                yield _ImagePaths(self.resolve_path(_get_blob_path(document["config"])), layers)


def check_archive(path: ImageArchiveFile, name: str, platform: str = "linux/amd64") -> None:
    """Raise the errors that `stream_without_tags` would, except those that need the layer content.

    Error messages refer to the file as `name`. A compressed archive is read in full; an
    uncompressed one is not.
    """
    with translate_archive_errors(name):
        _find_image(path, name, platform)


def read_image(
    path: ImageArchiveFile, name: str, platform: str
) -> tuple[bytes, LayerVerifier, Iterator[LayerContent]]:
    """Return the configuration, the layer verifier and the layers of the image for `platform`.

    Call this function and consume the iterator inside `translate_archive_errors`.
    """
    config, layer_verifier, indices_by_file = _find_image(path, name, platform)
    return config, layer_verifier, _iter_unpacked_layers(path, indices_by_file)


def is_compressed(path: ImageArchiveFile) -> bool:
    """Return whether the archive is compressed, in which case `check_archive` reads all of it."""
    with translate_archive_errors("the archive"), path.open("rb") as file:
        return detect_compression(file.read(SIGNATURE_BYTES)) is not None


def stream_without_tags(path: ImageArchiveFile, platform: str, name: str) -> Iterator[bytes]:
    """Yield a tar stream, without tags, of the archive's only image for `platform`.

    Any `InputError` is raised before the manifest is yielded, so the engine loads nothing from a
    rejected archive.
    """
    with translate_archive_errors(name):
        config, layer_verifier, indices_by_file = _find_image(path, name, platform)
        # A tar header needs the unpacked size, which the archive does not record, so compressed
        # layers are measured in a first pass.
        compressed_files = {
            file: layer_indices
            for file, layer_indices in indices_by_file.items()
            if file.compression
        }
        for layer_indices, content in _iter_unpacked_layers(path, compressed_files):
            for _ in layer_verifier.iter_verified_chunks(layer_indices, content):
                pass
        for file, source in _iter_member_streams(path, indices_by_file):
            layer_indices = indices_by_file[file]
            if file.compression == PORTABLE_COMPRESSION:
                yield from _encode_tar_member(
                    layer_indices[0], file.size, iter(partial(source.read, CHUNK_BYTES), b"")
                )
                continue
            size = (
                layer_verifier.unpacked_sizes[layer_indices[0]] if file.compression else file.size
            )
            with open_decompressed(source, file.compression) as content:
                yield from _encode_tar_member(
                    layer_indices[0],
                    size,
                    layer_verifier.iter_verified_chunks(layer_indices, content),
                )
    member_names = {
        layer_index: str(layer_indices[0])
        for layer_indices in indices_by_file.values()
        for layer_index in layer_indices
    }
    manifest_entry = {
        "Config": "config.json",
        "Layers": [member_names[layer_index] for layer_index in sorted(member_names)],
    }
    for file_name, document in (
        ("config.json", config),
        ("manifest.json", json.dumps([manifest_entry]).encode()),
    ):
        yield from _encode_tar_member(file_name, len(document), [document])
    yield bytes(2 * tarfile.BLOCKSIZE)


def create_invalid_archive_error(name: str, cause: str) -> InputError:
    return InputError(
        f"{name} is not a valid image archive ({cause}). Create it with `docker save IMAGE -o "
        "FILE`, not `docker export`, and check that all of it was copied."
    )


def create_wrong_platform_error(
    name: str, image_platform: str, platform: str
) -> WrongPlatformError:
    # The value comes from the untrusted image, and will be printed to a terminal and stored in the
    # database.
    escaped_platform = image_platform[:MAX_NAME_LENGTH].encode("unicode_escape").decode()
    return WrongPlatformError(
        f"{name} is built for {escaped_platform}, and this engine runs {platform}. "
        f"Build it with `docker build --platform {platform}`."
    )


@contextmanager
def translate_archive_errors(name: str) -> Iterator[None]:
    """Convert errors from reading the archive `name` into `InputError` or `PlatformError`."""
    try:
        yield
    except ImageTooLargeError as error:
        raise InputError(
            f"{name} {error}. Remove the files that the agent does not need from the image."
        ) from error
    # A corrupt stream raises one of `CORRUPT_STREAM_ERRORS`. JSON with the wrong structure raises
    # the other types.
    except (
        *CORRUPT_STREAM_ERRORS,
        ValueError,
        LookupError,
        TypeError,
        AttributeError,
        RecursionError,
    ) as error:
        # Decompressors also raise OSError, but only errors from the operating system have an errno.
        if isinstance(error, OSError) and error.errno:
            raise PlatformError(
                f"Cannot read {name}: {error.strerror}. Check the file and the disk that stores it."
            ) from error
        if MEMORY_LIMIT_ERROR_PATTERN.search(str(error)):
            raise InputError(
                f"{name} needs too much memory to decompress. Compress it with the default "
                "settings."
            ) from error
        raise create_invalid_archive_error(name, str(error)) from error


def _find_image(
    path: ImageArchiveFile, name: str, platform: str
) -> tuple[bytes, LayerVerifier, dict[_ArchiveMember, list[int]]]:
    """Return the image's configuration, its layer verifier, and the layer indices of each file."""
    archive_index = _index_archive(path)
    image = _select_image(name, archive_index, platform)
    config = archive_index.documents[image.config]
    indices_by_file: dict[_ArchiveMember, list[int]] = {}
    for layer_index, layer in enumerate(image.layers):
        indices_by_file.setdefault(archive_index.files[layer], []).append(layer_index)
    return config, LayerVerifier(config, len(image.layers)), indices_by_file


def _index_archive(path: ImageArchiveFile) -> _ArchiveIndex:
    archive_index, document_bytes = _ArchiveIndex(), 0
    for member_index, (member, source) in enumerate(iter_tar_members(path)):
        name = normpath(member.name)
        if name.startswith(("/", "..")) or len(name + member.linkname) > MAX_NAME_LENGTH:
            raise ValueError(
                f"a path in it is longer than {MAX_NAME_LENGTH} characters, or points outside the "
                "archive"
            )
        if member.issym():
            archive_index.links[name] = normpath(join(dirname(name), member.linkname))
        elif member.islnk():
            archive_index.links[name] = normpath(member.linkname)
        elif source:
            is_small = member.size <= CHUNK_BYTES
            leading_bytes = source.read(CHUNK_BYTES if is_small else SIGNATURE_BYTES)
            archive_index.documents.pop(name, None)
            if is_small and leading_bytes.lstrip().startswith((b"{", b"[")):
                archive_index.documents[name] = leading_bytes
                document_bytes += len(leading_bytes)
                if document_bytes > MAX_DOCUMENT_BYTES:
                    raise ValueError(
                        f"it has more than {MAX_DOCUMENT_BYTES // 2**20} MiB of JSON metadata"
                    )
            archive_index.files[name] = _ArchiveMember(
                member_index, member.size, detect_compression(leading_bytes)
            )
    return archive_index


def _select_image(name: str, archive_index: _ArchiveIndex, platform: str) -> _ImagePaths:
    """Return the only image for `platform`, after checking that its layers exist and
    are not too large.
    """
    images = archive_index.list_images()
    platforms = {
        config: archive_index.get_platform(config) for config in {image.config for image in images}
    }
    if not platforms:
        raise ValueError("it lists no image")
    # Build attestations are stored as images for unknown/unknown, so this filter excludes them.
    matching_images = [image for image in images if platforms[image.config] == platform]
    if not matching_images:
        raise create_wrong_platform_error(name, min(platforms.values()), platform)
    if len(matching_images) > 1:
        raise InputError(
            f"{name} contains {len(matching_images)} images. Save only the agent's image, by its "
            "tag: `docker save NAME:TAG -o FILE`."
        )
    # Only the selected image's layers are required, because other platforms may not have been
    # saved.
    archive_index.require_files(*matching_images[0].layers)
    # The engine unpacks a layer once for each time that the image lists it.
    check_unpacked_size(sum(archive_index.files[layer].size for layer in matching_images[0].layers))
    return matching_images[0]


def _iter_member_streams(
    path: ImageArchiveFile, files: Iterable[_ArchiveMember]
) -> Iterator[tuple[_ArchiveMember, IO[bytes]]]:
    files_by_index = {file.member_index: file for file in files}
    for member_index, (_, source) in enumerate(iter_tar_members(path) if files_by_index else ()):
        if source and (file := files_by_index.get(member_index)):
            yield file, source


def _iter_unpacked_layers(
    path: ImageArchiveFile, indices_by_file: Mapping[_ArchiveMember, list[int]]
) -> Iterator[LayerContent]:
    for file, source in _iter_member_streams(path, indices_by_file):
        with open_decompressed(source, file.compression) as content:
            yield indices_by_file[file], content


def _encode_tar_member(name: object, size: int, content: Iterable[bytes]) -> Iterator[bytes]:
    member = tarfile.TarInfo(str(name))
    member.size = size
    yield member.tobuf()
    yield from content
    if padding := -size % tarfile.BLOCKSIZE:
        yield bytes(padding)


def _get_blob_path(descriptor: dict[str, Any]) -> str:
    return f"blobs/{descriptor['digest'].replace(':', '/')}"
