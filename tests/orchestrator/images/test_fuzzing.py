"""Fuzz tests: any archive or reference is accepted, or rejected with a short, printable message."""

import io
import json
import tarfile
from contextlib import contextmanager
from types import SimpleNamespace

from hypothesis import given
from hypothesis import strategies as st

from duplex_sim.errors import InputError
from orchestrator.images.archive import stream_without_tags
from orchestrator.images.reference import parse_reference
from orchestrator.sandboxes.docker.relay_image import create_tar
from tests.support.images.archives import (
    COMPRESSORS,
    compute_sha256_digest,
    create_image_config,
    encode_json,
    get_blob_path,
)

LAYER = create_tar({"agent.py": b"print()"})[:1024]
CONFIG = create_image_config([LAYER])
MANIFEST = encode_json(
    {
        "config": {"digest": compute_sha256_digest(CONFIG)},
        "layers": [{"digest": compute_sha256_digest(LAYER)}],
    }
)
BLOBS = {get_blob_path(content): content for content in (LAYER, CONFIG, MANIFEST)}
ARCHIVE_LAYOUTS = [
    BLOBS
    | {
        "manifest.json": encode_json(
            [{"Config": get_blob_path(CONFIG), "Layers": [get_blob_path(LAYER)]}]
        )
    },
    BLOBS
    | {"index.json": encode_json({"manifests": [{"digest": compute_sha256_digest(MANIFEST)}]})},
]

strings = st.text(st.characters(), max_size=5) | st.sampled_from(
    [*BLOBS, compute_sha256_digest(LAYER), "\ud800"]
)
json_values = st.recursive(
    st.none() | st.integers() | st.floats() | strings,
    lambda children: (
        st.lists(children, max_size=2) | st.dictionaries(strings, children, max_size=2)
    ),
    max_leaves=4,
)


@contextmanager
def allow_printable_input_error():
    try:
        yield
    except InputError as error:
        message = str(error)
    else:
        return
    assert message.isprintable()
    assert len(message) < 3000


def rewrite_and_verify(content):
    archive = SimpleNamespace(open=lambda _: io.BufferedReader(io.BytesIO(content)))
    with allow_printable_input_error():
        stream = b"".join(stream_without_tags(archive, "linux/amd64", "upload"))
        with tarfile.open(fileobj=io.BytesIO(stream)) as tar:
            (manifest_entry,) = json.load(tar.extractfile("manifest.json"))
            diff_ids = json.load(tar.extractfile(manifest_entry["Config"]))["rootfs"]["diff_ids"]
            assert [
                compute_sha256_digest(tar.extractfile(name).read())
                for name in manifest_entry["Layers"]
            ] == diff_ids


def mutate_json(document, data):
    """Return `document` with one randomly chosen value replaced."""
    if not (document and isinstance(document, dict | list)) or data.draw(st.integers(0, 4)) == 0:
        return data.draw(json_values)
    keys = list(document) if isinstance(document, dict) else range(len(document))
    key = data.draw(st.sampled_from(keys))
    document[key] = mutate_json(document[key], data)
    return document


@given(st.sampled_from(ARCHIVE_LAYOUTS), st.data())
def test_archive_with_a_mutated_json_value_is_valid_or_rejected(files, data):
    name = data.draw(st.sampled_from([name for name in files if files[name] != LAYER]))
    rewrite_and_verify(
        create_tar(files | {name: encode_json(mutate_json(json.loads(files[name]), data))})
    )


@given(st.sampled_from(ARCHIVE_LAYOUTS), st.sampled_from([bytes, *COMPRESSORS]), st.data())
def test_archive_with_mutated_bytes_is_valid_or_rejected(files, compress, data):
    content = bytearray(compress(create_tar(files)))
    start = data.draw(st.integers(0, len(content)))
    content[start : start + data.draw(st.integers(0, 600))] = data.draw(st.binary(max_size=20))
    rewrite_and_verify(content)


@given(
    st.sampled_from(ARCHIVE_LAYOUTS),
    st.text(max_size=5) | st.sampled_from([*BLOBS, compute_sha256_digest(LAYER)]),
    st.sampled_from([bytes([member_type]) for member_type in b"0125gxKLS"]),
    st.binary(max_size=40)
    | st.sampled_from([b"11 size=-1\n", b"22 GNU.sparse.map=0,1\n", b"21 GNU.sparse.size=9\n"]),
    st.booleans(),
)
def test_archive_with_any_leading_member_type_is_valid_or_rejected(
    files, name, member_type, content, links_to_itself
):
    member = tarfile.TarInfo(name)
    member.type, member.size, member.linkname = member_type, len(content), name * links_to_itself
    rewrite_and_verify(member.tobuf() + content + bytes(-len(content) % 512) + create_tar(files))


@given(
    st.text()
    | st.lists(st.sampled_from([*"aZ0.-_/:@[] ", "localhost", compute_sha256_digest(b"")])).map(
        "".join
    )
)
def test_reference_normalization_is_idempotent(text):
    with allow_printable_input_error():
        normalized = str(parse_reference(text))
        assert str(parse_reference(normalized)) == normalized
