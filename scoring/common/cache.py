"""A cache of model responses. Each is one JSON file, which is named by the hash of its input."""

import hashlib
import json
from dataclasses import dataclass
from pathlib import Path

import pydantic
from filelock import FileLock

from duplex_sim.atomic_write import write_text_atomically
from duplex_sim.audio import Pcm


def compute_cache_key(*parts: str | int) -> str:
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()


def compute_audio_hash(pcm: Pcm) -> str:
    return hashlib.sha256(pcm.tobytes()).hexdigest()


@dataclass(frozen=True)
class Cache[RecordT: pydantic.BaseModel]:
    """A directory of JSON records of one type, addressed by key."""

    directory: Path
    record_type: type[RecordT]

    def read(self, key: str) -> RecordT | None:
        """Return the record for `key`, or None if it is absent or a power loss corrupted it."""
        try:
            return self.record_type.model_validate_json(
                (self.directory / f"{key}.json").read_bytes()
            )
        except FileNotFoundError, pydantic.ValidationError:
            return None

    def write(self, key: str, record: RecordT) -> None:
        write_text_atomically(
            self.directory / f"{key}.json", record.model_dump_json(indent=1) + "\n"
        )

    def write_once(self, key: str, record: RecordT) -> RecordT:
        """Store `record` unless `key` already has one, and return the stored record.

        The first writer wins, so concurrent processes all use the same record.
        """
        self.directory.mkdir(parents=True, exist_ok=True)
        with FileLock(self.directory / ".lock"):
            if (existing_record := self.read(key)) is not None:
                return existing_record
            self.write(key, record)
        return record
