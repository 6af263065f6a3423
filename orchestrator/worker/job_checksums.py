"""Writes and verifies the checksum manifests of a job's output, in the job's own process."""

from collections.abc import Collection, Iterable
from pathlib import Path

from orchestrator.server.store.archives import CorruptChunkError
from orchestrator.server.store.checksums import (
    Checksums,
    compute_checksum,
    compute_stored_checksums,
    find_damage,
    is_manifest,
    read_checksums,
    write_manifest,
)
from orchestrator.server.store.files import FileStorage, walk_local_files

_NON_INPUT_PREFIXES = ("logs/", "result.json", "samples.jsonl", "report.html")
"""The name prefixes of the files in a run directory that scoring does not read."""


def write_stored_manifest(
    files: FileStorage, directory: str, names: Iterable[str]
) -> dict[str, str]:
    """Write a manifest of the stored files `names` in `directory`.

    Return `{directory: manifest_sha256}`, or an empty dictionary if there are no files.
    """
    checksums = compute_stored_checksums(files, directory, names)
    return {directory: write_manifest(files, directory, checksums)} if checksums else {}


def write_local_manifest(
    files: FileStorage, directory: str, local_directory: Path, excluded_names: Collection[str] = ()
) -> dict[str, str]:
    """Write a manifest from the job's local copy of `directory`, which avoids a download.

    Return `{directory: manifest_sha256}`, or an empty dictionary if there are no files.
    """
    checksums = {
        name: compute_checksum(local_directory / name)
        for name, _ in walk_local_files(local_directory)
        if name not in excluded_names and not is_manifest(name)
    }
    return {directory: write_manifest(files, directory, checksums)} if checksums else {}


def verify_scoring_inputs(
    files: FileStorage, directory: str, local_directory: Path, manifests: Iterable[str]
) -> Checksums:
    """Return the checksums of `directory`. Raise CorruptChunkError if an input does not match.

    Otherwise a damaged recording would be scored, and its copy would get a valid checksum.
    """
    checksums = read_checksums(files, directory, manifests)
    for name, expected in checksums.items():
        if not name.startswith(_NON_INPUT_PREFIXES) and (
            damage := find_damage(local_directory / name, expected)
        ):
            raise CorruptChunkError(
                f"{directory}/{name} {damage}. Copy it from a backup, or rerun the submission."
            )
    return checksums
