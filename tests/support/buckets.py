"""Temporary key prefixes in the S3 bucket that `ARENA_TEST_S3` names."""

import os
import secrets
from contextlib import contextmanager
from urllib.parse import urlsplit

import pytest

from orchestrator.server.store.bucket import Bucket


def get_s3_environment(endpoint=None):
    """Return the AWS_* environment variables for the test server, or for `endpoint` if given."""
    url = urlsplit(os.environ["ARENA_TEST_S3"])
    return {
        "AWS_ENDPOINT_URL": endpoint or f"http://{url.hostname}:{url.port}",
        "AWS_ACCESS_KEY_ID": url.username,
        "AWS_SECRET_ACCESS_KEY": url.password,
    }


@contextmanager
def create_temporary_storage():
    """Yield the s3:// URL of an empty prefix, and delete its objects afterwards.

    Inside the context, the AWS_* environment variables refer only to the test server.
    """
    bucket = Bucket(urlsplit(os.environ["ARENA_TEST_S3"]).path[1:], f"test-{secrets.token_hex(6)}")
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("AWS_")]:
            patch.delenv(name)
        for name, value in get_s3_environment().items():
            patch.setenv(name, value)
        yield str(bucket)
        bucket.delete([name for name, _ in bucket.walk()])
