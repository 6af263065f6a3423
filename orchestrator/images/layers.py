"""Verification of an image's layers against the digests in its configuration.

A Docker engine or a Kubernetes node looks up cached layers by digest alone. Every layer is
therefore read and hashed here first, so that a team cannot obtain another team's layer by listing
its digest.
"""

import hashlib
import json
import re
import tarfile
from collections.abc import Iterator, Sequence
from typing import IO, Any

from orchestrator.images.tar_reader import CHUNK_BYTES, check_unpacked_size

MAX_LAYER_COUNT = 127
"""Docker's limit on the number of layers in one image."""
DIGEST_PATTERN = re.compile(r"sha256:[0-9a-f]{64}")


class LayerVerifier:
    """The layer digests that an image's `config` lists, and the check of content against them.

    `layer_count` is the number of layers in the manifest. Any inconsistency raises `ValueError`.
    """

    def __init__(self, config: bytes, layer_count: int) -> None:
        diff_ids = _get_unique_key(_get_unique_key(json.loads(config), "rootfs"), "diff_ids")
        if not isinstance(diff_ids, list) or not all(
            DIGEST_PATTERN.fullmatch(str(diff_id)) for diff_id in diff_ids
        ):
            raise ValueError("its configuration has no valid layer digests in rootfs.diff_ids")
        if layer_count != len(diff_ids):
            raise ValueError(
                f"its manifest and its configuration list different layers: {layer_count} and "
                f"{len(diff_ids)}"
            )
        if not 0 < layer_count <= MAX_LAYER_COUNT:
            raise ValueError(f"it has {layer_count} layers, and must have 1 to {MAX_LAYER_COUNT}")
        self.digests: list[str] = diff_ids
        self.unpacked_sizes = [0] * layer_count
        """The unpacked size in bytes of each layer, or 0 for a layer that has not been read yet."""

    def iter_verified_chunks(
        self, layer_indices: Sequence[int], content: IO[bytes]
    ) -> Iterator[bytes]:
        """Yield the unpacked `content` of one layer in chunks, and then verify its digest.

        `layer_indices` are the layer's indices in the image's layer list, where 0 is the base.
        """
        hasher, size_bytes = hashlib.sha256(), 0
        while chunk := content.read(CHUNK_BYTES):
            # The content must start with a tar header. An engine would decompress a doubly
            # compressed layer again, which would bypass the size limit.
            if not size_bytes and any(header := chunk[: tarfile.BLOCKSIZE]):
                tarfile.TarInfo.frombuf(header, "utf-8", "surrogateescape")
            hasher.update(chunk)
            size_bytes += len(chunk)
            for layer_index in layer_indices:
                self.unpacked_sizes[layer_index] = size_bytes
            check_unpacked_size(sum(self.unpacked_sizes))
            yield chunk
        if {self.digests[layer_index] for layer_index in layer_indices} != {
            f"sha256:{hasher.hexdigest()}"
        }:
            raise ValueError(
                f"layer {layer_indices[0]} is not the one that its configuration lists"
            )


def _get_unique_key(document: Any, key: str) -> Any:
    """Return `document[key]`. Raise `ValueError` if `key` is missing or has a case variant.

    Go matches JSON keys case-insensitively, so a variant such as `RootFS` could give an engine a
    different list of layers from the one that is verified here.
    """
    if not isinstance(document, dict) or [name for name in document if name.casefold() == key] != [
        key
    ]:
        raise ValueError(f"its configuration must have exactly one {key} key")
    return document[key]
