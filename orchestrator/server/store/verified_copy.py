"""Copies job directories and archives between a server and a backup, and verifies them.

A file that fails verification is never written, so it cannot replace an intact copy.
"""

import shutil
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path

from duplex_sim.atomic_write import write_atomically
from orchestrator.server.store.archives import ArchiveStorage, CorruptChunkError
from orchestrator.server.store.bucket_files import split_into_copy_batches, transfer_concurrently
from orchestrator.server.store.checksums import (
    Checksum,
    Checksums,
    compute_checksum,
    describe_read_error,
    find_damage,
    get_manifest_key,
    is_manifest,
    read_manifest,
    write_manifest,
)
from orchestrator.server.store.file_validation import (
    RUN_FILES,
    find_format_error,
    list_required_files,
)
from orchestrator.server.store.files import FileStorage, LocalFileStorage
from orchestrator.server.store.job_directories import JobDirectory
from orchestrator.server.store.pairing import Storage
from orchestrator.server.store.scratch import create_scratch_directory
from orchestrator.server.store.tables import Chunk, Upload

SUPERSEDED_DIRECTORY = "superseded"
"""The directory of a backup that keeps the old copy of a replaced file.

An old copy is kept if it had no checksum, because it may not have been damaged.
"""
COMPARED_BYTES_PER_BLOCK = 2**20

_INTACT_COPY = "the backup has an intact copy"
_NO_INTACT_COPY = "the backup has no intact copy"


@dataclass(frozen=True, order=True)
class Problem:
    """A file, an archive or a whole job directory that is missing or damaged."""

    key: str
    description: str

    def __str__(self) -> str:
        return f"{self.key} {self.description}"


@dataclass
class CopyResult:
    problems: list[Problem] = field(default_factory=list)
    repaired_keys: list[str] = field(default_factory=list)
    """The damaged copies in the backup that were replaced by intact originals."""
    new_checksums: Checksums = field(default_factory=dict)
    """The checksums for a new manifest.

    After a backup, they cover the copies that no manifest lists. After a restore, they cover all
    restored files.
    """


@dataclass(frozen=True)
class DirectoryBackup:
    """Brings the backup's copy of one job directory up to date."""

    directory: JobDirectory
    server: FileStorage
    backup_root: Path
    previous_snapshot_time: datetime
    """The `BackupMetadata.snapshot_time` of the backup before this update."""
    preserves_replaced_files: bool
    """Whether to keep replaced copies in `SUPERSEDED_DIRECTORY`.

    It is true if the existing copies were made without checksums.
    """
    result: CopyResult = field(default_factory=CopyResult)

    def run(self) -> CopyResult:
        key, expected = self.directory.key, self._copy_manifests()
        batches = split_into_copy_batches(lambda: self.server.walk(key))
        stored_names = {name for batch in batches for name, _ in batch}
        absent_names = self._list_unlisted_requirements(stored_names) - stored_names
        transfer_concurrently(self._copy_listed_file, expected.items())
        for names in (*map(dict, batches), absent_names):
            transfer_concurrently(self._copy_unlisted_file, _exclude_listed(names, expected))
        if self.result.problems and not stored_names:
            has_complete_copy = not any(
                _NO_INTACT_COPY in problem.description for problem in self.result.problems
            )
            copy_state = _INTACT_COPY if has_complete_copy else "the backup has no complete copy"
            self.result.problems = [Problem(key, f"is missing on the server; {copy_state}")]
        return self.result

    @property
    def _was_final(self) -> bool:
        """Whether a copy from an earlier backup must equal the server's file."""
        return self.directory.is_final(self.previous_snapshot_time)

    def _copy_manifests(self) -> Checksums:
        """Copy the directory's manifests to the backup, and return the checksums that they list."""
        key, backup = self.directory.key, LocalFileStorage(self.backup_root)
        expected: Checksums = {}
        for sha256 in self.directory.manifests:
            original, copy = (
                read_manifest(storage, key, sha256) for storage in (self.server, backup)
            )
            manifest_key = get_manifest_key(key, sha256)
            if original is None:
                self._report(manifest_key, "is missing or damaged", copy is not None)
            elif copy is None:
                if backup.get_size(manifest_key) is not None:
                    self.result.repaired_keys.append(manifest_key)
                write_manifest(backup, key, original)
            expected |= original or copy or {}
        return expected

    def _list_unlisted_requirements(self, stored_names: Collection[str]) -> set[str]:
        """Return the names of the files that must exist if the directory has no manifest."""
        directory = self.directory
        if directory.manifests:
            return set()
        required = _list_required_outputs(directory, self.server, stored_names)
        if required or stored_names:
            required.update(LocalFileStorage(self.backup_root).list_sizes(directory.key))
        return required

    def _copy_listed_file(self, name_and_checksum: tuple[str, Checksum]) -> None:
        """Back up a file that a manifest lists, and verify it against its checksum."""
        name, expected = name_and_checksum
        key = f"{self.directory.key}/{name}"
        copy = self.backup_root / key
        is_copy_intact = find_damage(copy, expected) is None
        try:
            with self.server.open_local_file(key) as original:
                damage = find_damage(original, expected)
                if not (damage or is_copy_intact):
                    self._replace_copy(key, original, expected)
        except FileNotFoundError as error:
            damage = describe_read_error(error)
        except CorruptChunkError:
            damage = "changed while it was being copied"
        if damage:
            self._report(key, damage, is_copy_intact)

    def _copy_unlisted_file(self, name: str) -> None:
        """Back up a file that no manifest lists, and validate its format."""
        key = f"{self.directory.key}/{name}"
        copy = self.backup_root / key
        is_copy_valid = find_format_error(copy, name) is None
        # The file may still be changing, so a private copy is validated and stored.
        with create_scratch_directory(self.server.data_directory) as scratch_directory:
            original = scratch_directory / "original"
            try:
                with self.server.open_local_file(key) as path:
                    shutil.copyfile(path, original)
                damage = find_format_error(original, name)
            except (FileNotFoundError, PermissionError) as error:
                damage = describe_read_error(error)
            if damage:
                self._report(key, damage, is_copy_valid)
            elif not find_damage(copy, checksum := compute_checksum(original)):
                is_copy_valid = True
            elif is_copy_valid and not self._is_later_version(original, copy):
                description = (
                    "differs between the server and the backup and has no checksum; both copies "
                    "are unchanged, so replace the wrong one"
                )
                self.result.problems.append(Problem(key, description))
            else:
                self._replace_copy(key, original, checksum)
                is_copy_valid = True
        if is_copy_valid:
            self.result.new_checksums[name] = compute_checksum(copy)

    def _is_later_version(self, original: Path, copy: Path) -> bool:
        """Return whether a job, and not damage, explains why `original` differs from `copy`."""
        return _starts_with(original, copy) if copy.suffix == ".log" else not self._was_final

    def _replace_copy(self, key: str, original: Path, expected: Checksum) -> None:
        copy = self.backup_root / key
        with write_atomically(copy) as temporary_path:
            shutil.copyfile(original, temporary_path)
            if find_damage(temporary_path, expected):
                raise CorruptChunkError(f"{key} changed while it was being copied.")
            if self._was_final and copy.exists():
                self.result.repaired_keys.append(key)
                if self.preserves_replaced_files and not find_format_error(copy, key):
                    LocalFileStorage(self.backup_root).write(f"{SUPERSEDED_DIRECTORY}/{key}", copy)

    def _report(self, key: str, damage: str, is_copy_intact: bool) -> None:
        copy_state = _INTACT_COPY if is_copy_intact else _NO_INTACT_COPY
        self.result.problems.append(Problem(key, f"{damage} on the server; {copy_state}"))


def restore_directory(
    directory: JobDirectory, manifests: Sequence[str], backup_root: Path, server: FileStorage
) -> CopyResult:
    """Copy the intact files of `directory` to `server`, verifying them against `manifests`."""
    backup, result = LocalFileStorage(backup_root), CopyResult()
    stored_names = backup.list_sizes(directory.key).keys()
    expected: Checksums = {}
    for sha256 in manifests:
        if (checksums := read_manifest(backup, directory.key, sha256)) is None:
            key = get_manifest_key(directory.key, sha256)
            result.problems.append(Problem(key, "is missing or damaged in the backup"))
        elif sha256 in directory.manifests:
            write_manifest(server, directory.key, checksums)
        expected |= checksums or {}
    names = {*expected, *_exclude_listed(stored_names, expected)}
    if not directory.manifests:
        names |= _list_required_outputs(directory, backup, stored_names)

    def restore_file(name: str) -> None:
        key = f"{directory.key}/{name}"
        path, checksum = backup_root / key, expected.get(name)
        if damage := find_damage(path, checksum) if checksum else find_format_error(path, name):
            result.problems.append(Problem(key, f"{damage} in the backup"))
            return
        server.write(key, path)
        result.new_checksums[name] = checksum or compute_checksum(path)

    transfer_concurrently(restore_file, names)
    if result.problems and not stored_names:
        result.problems = [Problem(directory.key, "is missing in the backup")]
    return result


def back_up_archive(
    upload: Upload, chunks: Sequence[Chunk], server: Storage, backup: Storage
) -> CopyResult:
    """Verify both copies of the archive, and copy each intact chunk that the backup lacks."""
    key, result = f"uploads/{upload.id}", CopyResult()
    copy_size = backup.files.get_size(key)
    damaged_count, is_copy_intact, was_written = 0, True, False
    for chunk in chunks:
        has_copy = backup.archives.read_chunk(chunk, upload.size) is not None
        if (content := server.archives.read_chunk(chunk, upload.size)) is None:
            damaged_count += 1
            is_copy_intact &= has_copy
        elif not has_copy:
            backup.archives.write_chunk(upload.id, chunk.number, content)
            was_written = True
    if copy_size is not None and copy_size > upload.size:
        with (backup.data_directory / key).open("r+b") as file:
            file.truncate(upload.size)
        was_written = True
    if was_written and copy_size is not None:
        result.repaired_keys.append(key)
    size = None if server.bucket else server.files.get_size(key)
    if damaged_count or size not in (None, upload.size):
        damage = (
            f"has {damaged_count:,} of {len(chunks):,} chunks missing or damaged"
            if damaged_count
            else f"has {size:,} bytes instead of {upload.size:,}"
        )
        copy_state = _INTACT_COPY if is_copy_intact else _NO_INTACT_COPY
        result.problems.append(Problem(key, f"{damage} on the server; {copy_state}"))
    return result


def restore_archive(
    upload: Upload, chunks: Sequence[Chunk], backup: ArchiveStorage, server: ArchiveStorage
) -> list[Problem]:
    """Copy the archive and set each chunk's `piece`. A damaged archive is not copied at all.

    An incomplete archive would be rejected as the team's mistake when it is loaded.
    """
    with suppress(CorruptChunkError):
        for _ in _read_chunks(backup, upload, chunks):
            pass
        # An interrupted restore may have left objects that no chunk refers to.
        server.remove_archive(upload.id)
        for chunk, content in zip(chunks, _read_chunks(backup, upload, chunks), strict=True):
            chunk.piece = server.write_chunk(upload.id, chunk.number, content)
        return []
    return [Problem(f"uploads/{upload.id}", "is missing or damaged in the backup")]


def _read_chunks(
    archives: ArchiveStorage, upload: Upload, chunks: Sequence[Chunk]
) -> Iterator[bytes]:
    for chunk in chunks:
        if (content := archives.read_chunk(chunk, upload.size)) is None:
            raise CorruptChunkError(f"Chunk {chunk.number} of upload {chunk.upload_id} is damaged.")
        yield content


def _list_required_outputs(
    directory: JobDirectory, files: FileStorage, stored_names: Collection[str]
) -> set[str]:
    """Return the names of the files that the finished jobs of `directory` must have written."""
    if kind := directory.complete_kind:
        return list_required_files(files, directory.key, kind, stored_names)
    return set(RUN_FILES if directory.has_finished_shard else ())


def _exclude_listed(names: Collection[str], expected: Checksums) -> list[str]:
    """Return the `names` that have no checksum in `expected` and are not manifests."""
    return [name for name in names if name not in expected and not is_manifest(name)]


def _starts_with(path: Path, prefix_path: Path) -> bool:
    with path.open("rb") as file, prefix_path.open("rb") as prefix_file:
        while block := prefix_file.read(COMPARED_BYTES_PER_BLOCK):
            if file.read(len(block)) != block:
                return False
    return True
