"""The fixture that builds the fake NVML library."""

import pytest

from tests.support.nvidia.fakes import build_nvml


@pytest.fixture(scope="session")
def nvml_directory(tmp_path_factory):
    return build_nvml(tmp_path_factory.mktemp("nvml"))
