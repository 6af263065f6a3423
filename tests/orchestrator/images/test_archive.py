"""Tests of the validation and rewriting of image archives."""

import gzip
import io
import json
import lzma
import struct
import subprocess
import sys
import tarfile
import tracemalloc
import zipfile
import zlib
from compression import zstd
from pathlib import Path

import pytest

from duplex_sim.errors import InputError, PlatformError
from orchestrator.images import tar_reader
from orchestrator.images.archive import check_archive, is_compressed, stream_without_tags
from orchestrator.sandboxes.docker.relay_image import create_tar
from tests.support.agent_client import MIB
from tests.support.images.archives import (
    COMPRESSORS,
    SyntheticImage,
    append_tar_members,
    create_archive_from_layers,
    create_docker_archive,
    create_image_config,
    create_oci_archive,
    get_blob_path,
)


def check_upload(path):
    check_archive(path, "upload")


def rewrite_upload(path):
    list(stream_without_tags(path, "linux/amd64", "upload"))


def create_tar_header(name, size):
    member = tarfile.TarInfo(name)
    member.size = size
    return member.tobuf(tarfile.GNU_FORMAT)


def create_gzip_with_wrong_checksum():
    compressed = gzip.compress(create_docker_archive(SyntheticImage()))
    return compressed[:-8] + bytes(4) + compressed[-4:]


def create_zstd_with_large_window():
    stream = zstd.ZstdCompressor(options={zstd.CompressionParameter.window_log: 28})
    return stream.compress(create_docker_archive(SyntheticImage())) + stream.flush()


def create_xz_with_large_window():
    """Return an xz archive whose first block declares a 1 GiB dictionary (the value 36
    in byte 16).
    """
    data = bytearray(lzma.compress(create_docker_archive(SyntheticImage())))
    data[16] = 36
    data[20:24] = struct.pack("<I", zlib.crc32(data[12:20]))
    return data


def create_zip(data):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        archive.writestr("agent.tar", data)
    return buffer.getvalue()


def simulate_powershell_redirect(data, encoding):
    """Corrupt `data` as PowerShell before 7.4 does, by treating a program's output as
    lines of text.
    """
    return data.decode("cp437").replace("\n", "\r\n").encode(encoding)


LAYER = create_tar({"agent.py": b"print()"})
CONFIG_WITH_DUPLICATE_ROOTFS = create_image_config([LAYER])[:-1] + b', "RootFS": {"diff_ids": []}}'

INVALID_ARCHIVES = {
    "zip": (
        lambda: create_zip(create_docker_archive(SyntheticImage())),
        "a zip file, so unpack it",
    ),
    "PowerShell": (
        lambda: simulate_powershell_redirect(create_docker_archive(SyntheticImage()), "utf-16"),
        "PowerShell.*-o FILE",
    ),
    "PowerShell, then gzip": (
        lambda: gzip.compress(
            simulate_powershell_redirect(create_docker_archive(SyntheticImage()), "utf-16")
        ),
        "PowerShell",
    ),
    "packed twice": (
        lambda: create_tar({"Agent.TAR": create_docker_archive(SyntheticImage())}),
        "around 'Agent.TAR'",
    ),
    "with its parent directory": (
        lambda: create_tar({"agent/manifest.json": b"[]"}),
        "unpack it first",
    ),
    "too many layers": (
        lambda: create_docker_archive(SyntheticImage(repeat_count=128)),
        "128 layers",
    ),
    "two lists of layers": (
        lambda: create_archive_from_layers(LAYER, config=CONFIG_WITH_DUPLICATE_ROOTFS),
        "one rootfs",
    ),
    "platform that is not text": (
        lambda: create_docker_archive(SyntheticImage("\0\ud800")),
        r"linux/\\x00\\ud800",
    ),
    "export": (lambda: create_tar({"bin/sh": b"", ".dockerenv": b""}), "not `docker export`"),
    "text": (lambda: b"FROM python", "not a valid image archive"),
    "empty": (lambda: b"", "not a valid image archive"),
    "truncated": (
        lambda: create_docker_archive(SyntheticImage(size=MIB))[: MIB // 2],
        "all of it was copied",
    ),
    "truncated gzip": (
        lambda: gzip.compress(create_docker_archive(SyntheticImage(size=MIB)))[:-9000],
        "all of it was copied",
    ),
    "missing layer": (
        lambda: create_docker_archive(SyntheticImage(), Layers=["gone"]),
        "is missing",
    ),
    "malformed manifest": (
        lambda: create_tar({"manifest.json": b"[1]"}),
        "not a valid image archive",
    ),
    "path traversal": (
        lambda: append_tar_members(create_docker_archive(SyntheticImage()), {"../x": b""}),
        "points outside",
    ),
    "huge name": (
        lambda: append_tar_members(create_docker_archive(SyntheticImage()), {"x" * 5000: b""}),
        "too large",
    ),
    "two images": (
        lambda: create_docker_archive(SyntheticImage(), SyntheticImage()),
        "contains 2 images",
    ),
    "two images in an OCI layout": (
        lambda: create_oci_archive(SyntheticImage(), SyntheticImage()),
        "contains 2 images",
    ),
    "arm": (
        lambda: create_docker_archive(SyntheticImage("arm64")),
        "linux/arm64.*--platform linux/amd64",
    ),
    "truncated zstd": (
        lambda: zstd.compress(create_docker_archive(SyntheticImage(size=MIB)))[:-9000],
        "all of it was copied",
    ),
    "truncated xz": (
        lambda: lzma.compress(create_docker_archive(SyntheticImage()))[:-20],
        "all of it was copied",
    ),
    "truncated in a large last file": (
        lambda: append_tar_members(create_docker_archive(SyntheticImage()), {"z": bytes(3 * MIB)})[
            : 2 * MIB
        ],
        "all of it was copied",
    ),
    "checksum": (create_gzip_with_wrong_checksum, "CRC"),
    "missing config": (
        lambda: create_docker_archive(SyntheticImage(), Config="gone"),
        "is missing",
    ),
    "many files": (
        lambda: b"".join(create_tar_header(str(index), 0) for index in range(5000)),
        "more than 4096 files",
    ),
    "many long headers": (
        lambda: (
            (
                tarfile.TarInfo.create_pax_global_header({"a": "b" * 4000})
                + create_tar_header("a", 0)
            )
            * 2000
        ),
        "header is too large",
    ),
    "long number": (lambda: tarfile.TarInfo.create_pax_global_header({"a": "1" * 999}), "too long"),
    "negative size": (
        lambda: create_tar_header("a", 0) + create_tar_header("b", -512),
        "not a valid image archive",
    ),
    "declares a terabyte": (
        lambda: gzip.compress(create_tar_header("layer", 10**12)),
        "more than 200 GB",
    ),
    "zstd window": (create_zstd_with_large_window, "too much memory"),
    "zstd window in a later frame": (
        lambda: zstd.compress(create_tar_header("a", 0)) + create_zstd_with_large_window(),
        "too much memory",
    ),
    "xz window": (create_xz_with_large_window, "too much memory"),
}


@pytest.mark.parametrize("case", INVALID_ARCHIVES)
def test_invalid_archive_error_has_a_remediation_and_no_file_path(archive_writer, case):
    create_content, expected_message = INVALID_ARCHIVES[case]
    path = archive_writer(create_content())
    with pytest.raises(InputError, match=f"^upload .*{expected_message}") as exc_info:
        check_upload(path)
    assert path.name not in str(exc_info.value)


@pytest.mark.parametrize("compress", [bytes, *COMPRESSORS])
@pytest.mark.parametrize("create_archive", [create_docker_archive, create_oci_archive])
def test_every_archive_format_is_accepted_only_for_its_platform(
    archive_writer, create_archive, compress
):
    path = archive_writer(compress(create_archive(SyntheticImage("arm64"))))
    assert is_compressed(path) == (compress is not bytes)
    check_archive(path, "upload", "linux/arm64")
    with pytest.raises(InputError, match="built for linux/arm64"):
        check_upload(path)


def test_only_layers_of_the_requested_platform_are_required(archive_writer):
    arm_image = SyntheticImage("arm64")
    del arm_image.blobs[get_blob_path(arm_image.layer)]
    path = archive_writer(create_oci_archive(arm_image, SyntheticImage()))
    check_upload(path)
    with pytest.raises(InputError, match="is missing"):
        check_archive(path, "upload", "linux/arm64")


@pytest.mark.skipif(sys.platform != "linux", reason="counts reads through /proc")
def test_layers_of_an_uncompressed_archive_are_not_read(tmp_path):
    def count_bytes_read():
        return int(Path("/proc/thread-self/io").read_text().split()[1])

    path, size = tmp_path / "sparse.tar", 50 * 2**30
    with path.open("wb") as file:
        file.write(create_tar_header("layer", size))
        file.seek(size, 1)
        file.write(create_docker_archive(SyntheticImage(), Layers=["layer"]))
    initial_byte_count = count_bytes_read()
    check_upload(path)
    assert count_bytes_read() - initial_byte_count < 4 * MIB
    path.unlink()


def test_repeated_layer_counts_towards_the_size_limit_each_time(archive_writer, monkeypatch):
    monkeypatch.setattr(tar_reader, "MAX_UNPACKED_BYTES", 3 * MIB)
    check_upload(archive_writer(create_docker_archive(SyntheticImage(size=MIB, repeat_count=2))))
    with pytest.raises(InputError, match="unpacks to more than"):
        check_upload(
            archive_writer(create_docker_archive(SyntheticImage(size=MIB, repeat_count=3)))
        )


@pytest.mark.parametrize("compress", COMPRESSORS)
def test_a_compressed_layer_counts_at_its_unpacked_size_when_loaded(
    archive_writer, monkeypatch, compress
):
    monkeypatch.setattr(tar_reader, "MAX_UNPACKED_BYTES", MIB)
    rewrite_upload(archive_writer(create_oci_archive(SyntheticImage(compress=compress))))
    oversized_image = SyntheticImage(compress=lambda layer: compress(layer + bytes(2 * MIB)))
    with pytest.raises(InputError, match="unpacks to more than"):
        rewrite_upload(archive_writer(create_oci_archive(oversized_image)))


@pytest.mark.parametrize("compress", [bytes, *COMPRESSORS])
def test_rewritten_archive_has_only_the_config_and_each_layer_once_in_a_portable_format(
    archive_writer, compress
):
    other_layer = create_tar({"weights": bytes(5000)})
    layers = [compress(layer) for layer in (LAYER, other_layer, LAYER)]
    content = create_archive_from_layers(*layers, declared_layers=[LAYER, other_layer, LAYER])
    content = append_tar_members(content, {"repositories": b'{"victim": {"v1": "0"}}'})
    stream = b"".join(stream_without_tags(archive_writer(content), "linux/amd64", "upload"))
    with tarfile.open(fileobj=io.BytesIO(stream)) as tar:
        sent_members = {member.name: tar.extractfile(member).read() for member in tar}
    (manifest_entry,) = json.loads(sent_members.pop("manifest.json"))
    assert sent_members.pop(manifest_entry["Config"]) == create_image_config(
        [LAYER, other_layer, LAYER]
    )
    expected = layers if compress is gzip.compress else [LAYER, other_layer, LAYER]
    assert [sent_members[name] for name in manifest_entry["Layers"]] == expected
    assert len(sent_members) == 2


@pytest.mark.parametrize("compress", [bytes, gzip.compress])
def test_layer_that_does_not_match_its_declared_digest_is_rejected(archive_writer, compress):
    with pytest.raises(InputError, match="not the one that its configuration lists"):
        rewrite_upload(
            archive_writer(
                create_archive_from_layers(
                    compress(LAYER), declared_layers=[b"another team's layer"]
                )
            )
        )


def test_global_pax_headers_are_not_copied_to_each_member(archive_writer):
    def create_member_with_global_header(member_index):
        pax_headers = {f"{member_index}.{index}": "" for index in range(200)}
        return tarfile.TarInfo.create_pax_global_header(pax_headers) + create_tar_header(
            str(member_index), 0
        )

    path = archive_writer(
        b"".join(map(create_member_with_global_header, range(100)))
        + create_docker_archive(SyntheticImage())
    )
    tracemalloc.start()
    try:
        check_upload(path)
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak_bytes < 8 * MIB


def test_missing_archive_file_is_a_platform_error(tmp_path):
    with pytest.raises(PlatformError, match="Cannot read upload") as exc_info:
        check_upload(tmp_path / "gone")
    assert str(tmp_path) not in str(exc_info.value)


def test_checking_an_archive_does_not_import_the_docker_sdk():
    code = "import sys, orchestrator.images.archive; sys.exit('docker' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
