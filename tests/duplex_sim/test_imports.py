"""Tests that the agent SDK imports only its documented dependencies."""

import subprocess
import sys

import pytest

from tests.support.paths import ROOT

LIST_IMPORTED_DISTRIBUTIONS = """
import importlib, importlib.metadata, sys
modules_at_startup = set(sys.modules)
importlib.import_module(sys.argv[1])
packages = {name.partition(".")[0] for name in set(sys.modules) - modules_at_startup}
distributions = importlib.metadata.packages_distributions()
for package in packages - {"duplex_sim"}:
    print(*distributions.get(package, ()))
"""
SOUNDFILE_DEPENDENCIES = {"cffi", "typing_extensions"}


@pytest.mark.parametrize("module", ["duplex_sim.sdk", "duplex_sim.agents"])
def test_sdk_imports_only_numpy_soundfile_soxr_and_websockets(module):
    command = [sys.executable, "-c", LIST_IMPORTED_DISTRIBUTIONS, module]
    distributions = set(subprocess.check_output(command, cwd=ROOT, text=True).split())
    assert distributions - SOUNDFILE_DEPENDENCIES == {"numpy", "soundfile", "soxr", "websockets"}
