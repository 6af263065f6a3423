"""Handling of tests whose external requirements are missing."""

import os

import pytest


def skip_or_fail_in_ci(reason):
    """Skip the test with `reason`, or fail it in CI, where every requirement must be available."""
    (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)
