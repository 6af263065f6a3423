"""A client for the objects under one s3://BUCKET/PREFIX address.

The endpoint and the credentials come from the AWS_* environment variables.
"""

import functools
import math
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path

from obstore.exceptions import AlreadyExistsError, BaseError
from obstore.store import S3Store

from duplex_sim.errors import InputError, PlatformError

ADDRESS_PATTERN = re.compile(
    r"s3://(?P<name>[a-z0-9][a-z0-9.-]{1,61}[a-z0-9])(/(?P<prefix>.*?))?/*"
)
CREDENTIAL_VARIABLES = (
    "AWS_ACCESS_KEY_ID",
    "AWS_WEB_IDENTITY_TOKEN_FILE",
    "AWS_CONTAINER_CREDENTIALS_FULL_URI",
    "AWS_CONTAINER_CREDENTIALS_RELATIVE_URI",
)
"""The environment variables that provide S3 credentials. One of them must be set.

Without any, the client would spend minutes looking for a cloud metadata service.
"""

RETRY_TIMEOUT = timedelta(seconds=20)
"""How long an S3 request is retried, which is long enough for one storage server to restart.

After this timeout, the whole job or API request is retried.
"""
MIN_BACKOFF, MAX_BACKOFF = timedelta(seconds=0.1), timedelta(seconds=2)
READ_TIMEOUT = timedelta(seconds=20)
"""The maximum wait for a response. The client starts this timer before it sends the request."""
LARGE_FILE_BYTES, LARGE_FILE_TIMEOUT = 2**20, timedelta(minutes=15)
"""A file above `LARGE_FILE_BYTES` gets this timeout for each request, because dozens of concurrent
uploads may share a slow uplink.
"""
REQUEST_TIMEOUT = timedelta(days=1)
"""The timeout for a whole request, which may be the download of a complete dataset zip."""
MAX_SINGLE_PUT_BYTES = 64 * 2**20
"""The maximum size of a file that is uploaded in one request.

One request is preferred, because an interrupted multipart upload leaves hidden parts in the bucket.
"""
MIN_PART_BYTES, MAX_PART_COUNT = 5 * 2**20, 10_000
"""S3's limits on a multipart upload.

The client enforces only the part size. With parts of `MIN_PART_BYTES`, a file above 52 GB would
exceed `MAX_PART_COUNT`.
"""
MAX_CAUSE_LENGTH = 400
"""The maximum number of characters of an S3 client error that an error message includes."""


@dataclass(frozen=True)
class ObjectMetadata:
    """The size of an object, and its ETag or modification time as a version."""

    size: int
    version: str


@dataclass(frozen=True)
class Bucket:
    """The objects under `prefix` in the S3 bucket `name`.

    A missing object raises FileNotFoundError, and every other failure raises PlatformError.
    """

    name: str
    prefix: str

    @classmethod
    def from_address(cls, address: str) -> Bucket:
        parts = ADDRESS_PATTERN.fullmatch(address)
        prefix = (parts and parts["prefix"]) or ""
        if not parts or (prefix and not is_valid_key(prefix)):
            raise InputError(f"{address} is not an S3 address. Write it as s3://BUCKET/PREFIX.")
        return cls(parts["name"], prefix)

    def __str__(self) -> str:
        return f"s3://{self.name}/{self.prefix}".rstrip("/")

    def walk(self, directory: str = "") -> Iterator[tuple[str, ObjectMetadata]]:
        """Yield the relative name and the metadata of every object under `directory`."""
        directory_key = self._get_full_key(directory)
        with self._open_client() as client:
            for page in client.list(directory_key or None, chunk_size=1000):
                for item in page:
                    name = item["path"].removeprefix(directory_key).lstrip("/")
                    yield (
                        name,
                        ObjectMetadata(item["size"], item["e_tag"] or str(item["last_modified"])),
                    )

    def list_directories(self, directory: str) -> list[str]:
        """Return the names of the directories directly inside `directory`."""
        with self._open_client() as client:
            prefixes = client.list_with_delimiter(self._get_full_key(directory))["common_prefixes"]
        return [prefix.rpartition("/")[2] for prefix in prefixes]

    def get_metadata(self, key: str) -> ObjectMetadata:
        with self._open_client() as client:
            metadata = client.head(self._get_full_key(key))
        return ObjectMetadata(metadata["size"], metadata["e_tag"] or str(metadata["last_modified"]))

    def read(self, key: str, start: int = 0) -> bytes:
        with self._open_client() as client:
            response = client.get(
                self._get_full_key(key), options={"range": {"offset": start}} if start else {}
            )
            return response.bytes().to_bytes()

    def download(self, key: str, path: Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        with self._open_client() as client:
            content = client.get(self._get_full_key(key))
            with path.open("wb") as file:
                file.writelines(content)

    def write(self, key: str, content: bytes | Path) -> None:
        size = content.stat().st_size if isinstance(content, Path) else 0
        with self._open_client(
            LARGE_FILE_TIMEOUT if size > LARGE_FILE_BYTES else READ_TIMEOUT
        ) as client:
            client.put(
                self._get_full_key(key),
                content,
                use_multipart=size > MAX_SINGLE_PUT_BYTES,
                chunk_size=max(MIN_PART_BYTES, math.ceil(size / MAX_PART_COUNT)),
            )

    def create(self, key: str, content: bytes) -> bool:
        """Write the object `key` unless it exists, and return whether it was written."""
        with self._open_client() as client:
            try:
                client.put(self._get_full_key(key), content, mode="create")
            except AlreadyExistsError:
                return False
        return True

    def delete(self, keys: Sequence[str]) -> None:
        if keys:
            with self._open_client() as client:
                client.delete([self._get_full_key(key) for key in keys])

    def _get_full_key(self, key: str) -> str:
        return "/".join(filter(None, (self.prefix, key)))

    @contextmanager
    def _open_client(self, read_timeout: timedelta = READ_TIMEOUT) -> Iterator[S3Store]:
        if not any(map(os.environ.get, CREDENTIAL_VARIABLES)):
            raise PlatformError(
                f"There are no credentials for {self}. Set AWS_ACCESS_KEY_ID and "
                "AWS_SECRET_ACCESS_KEY, and AWS_ENDPOINT_URL unless the storage is Amazon's."
            )
        variables = frozenset(
            (name, value) for name, value in os.environ.items() if name.startswith("AWS_")
        )
        try:
            yield _connect(self.name, variables, read_timeout)
        except BaseError as error:
            # The text after the first blank line is a dump of the client's internal structures.
            cause = " ".join(str(error).partition("\n\n")[0].split())[:MAX_CAUSE_LENGTH]
            raise PlatformError(
                f"The storage at {self} failed ({cause}). Check the bucket and the AWS_* variables."
            ) from error


def is_valid_key(name: str) -> bool:
    """Return whether `name` is a normalized relative path, valid in a bucket and on disk."""
    return name.isprintable() and not {"", ".", ".."} & set(name.split("/"))


@functools.lru_cache(maxsize=16)
def _connect(name: str, variables: frozenset[tuple[str, str]], read_timeout: timedelta) -> S3Store:
    """Return an S3 client for the bucket `name`. It is cached, so that its connections are reused.

    The client reads the environment itself. `variables` holds the AWS_* environment variables, so
    that a change to them creates a new client.
    """
    endpoints = (value for key, value in variables if key.startswith("AWS_ENDPOINT"))
    return S3Store(
        name,
        client_options={
            "allow_http": any(endpoint.startswith("http://") for endpoint in endpoints),
            "timeout": REQUEST_TIMEOUT,
            "read_timeout": read_timeout,
        },
        # Retries are limited by time, not by count, because the first five take under a second.
        retry_config={
            "retry_timeout": RETRY_TIMEOUT,
            "max_retries": 200,
            "backoff": {"init_backoff": MIN_BACKOFF, "base": 3, "max_backoff": MAX_BACKOFF},
        },
    )
