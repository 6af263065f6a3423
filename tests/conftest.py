"""Project-wide pytest configuration: plugins, required services, test order and shared fixtures."""

import os
import shutil
from pathlib import Path

import pytest
from hypothesis import settings

from tests.support.requirements import skip_or_fail_in_ci

pytest_plugins = [
    "tests.support.client_fixtures",
    "tests.support.nvidia.fixtures",
    "tests.support.sandbox_fixtures",
    "tests.support.server.fixtures",
]

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")


SERVICE_VARIABLES = {
    "docker": "ARENA_TEST_DOCKER_HOST",
    "kubernetes": "ARENA_TEST_KUBECONFIG",
    "models": "ARENA_TEST_MODELS",
    "postgres": "ARENA_TEST_POSTGRES",
    "programs": "ARENA_TEST_PROGRAMS",
    "s3": "ARENA_TEST_S3",
}
"""Maps each marker to the environment variable that locates the service or data that it
requires.
"""


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Group the tests for xdist by file, and order the groups.

    The cluster serves one test at a time, so all its tests form one group, which starts first.
    Files with only fast tests come last, to balance the load between processes.
    """
    slow_paths = {
        item.path
        for item in items
        if SERVICE_VARIABLES.keys() & {marker.name for marker in item.iter_markers()}
    }
    for item in items:
        in_cluster = item.get_closest_marker("kubernetes")
        item.add_marker(pytest.mark.xdist_group("cluster" if in_cluster else item.module.__name__))
    items.sort(
        key=lambda item: (not item.get_closest_marker("kubernetes"), item.path not in slow_paths)
    )


def pytest_runtest_setup(item):
    for marker, variable in SERVICE_VARIABLES.items():
        if item.get_closest_marker(marker) and not os.environ.get(variable):
            skip_or_fail_in_ci(f"The {marker} marker requires {variable} to be set (see .ci/run).")
    if item.get_closest_marker("browser") and not shutil.which("chromium"):
        skip_or_fail_in_ci("The browser marker requires chromium on PATH.")
    if item.get_closest_marker("install") and not os.environ.get("CI"):
        pytest.skip("Install tests are slow and need a package index. Set CI=true to run them.")


@pytest.fixture(scope="session", autouse=True)
def _isolated_environment():
    """Prevent tests from reaching the developer's own Docker engine or cluster."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("DOCKER_HOST", os.environ.get("ARENA_TEST_DOCKER_HOST", "unix:///dev/null"))
        patch.setenv("KUBECONFIG", os.environ.get("ARENA_TEST_KUBECONFIG", os.devnull))
        patch.delenv("KUBERNETES_SERVICE_HOST", raising=False)
        yield


@pytest.fixture(scope="session")
def external_data_directory():
    """The directory of third-party speech recordings and published tables, outside the
    repository.
    """
    default_directory = Path(__file__).parents[2] / "shared" / "data"
    directory = Path(os.environ.get("ARENA_TEST_DATA", default_directory))
    if not directory.is_dir():
        skip_or_fail_in_ci(f"The external test data is not in {directory}. Set ARENA_TEST_DATA.")
    return directory


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    # The scope is one module, because Playwright keeps an event loop running in its thread, which
    # would break other tests.
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"))
