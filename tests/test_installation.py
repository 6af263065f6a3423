"""Tests of the package metadata, of the SDK's own distribution, and of the installer script."""

import json
import os
import shlex
import shutil
import subprocess
import sys
import tomllib

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version
from uv import find_uv_bin

from orchestrator.scaffold import write_project
from tests.support.datasets import run_arena
from tests.support.paths import ROOT

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
SDK_DIRECTORY = ROOT / "duplex_sim"
SDK_PROJECT = tomllib.loads((SDK_DIRECTORY / "pyproject.toml").read_text())["project"]
STARTER_AGENT = ROOT / "dockerfiles/starter/agent.py"
MAX_SDK_SIZE_BYTES = 100_000_000


def create_environment(directory, python_version):
    """Create an empty virtual environment in `directory`, and return its interpreter."""
    subprocess.run([find_uv_bin(), "venv", "-q", "--python", python_version, directory], check=True)
    return directory / "bin/python"


def install_with_pip(python, *arguments, cwd=None):
    pip_command = [sys.executable, "-m", "pip", "--python", python, "install", "--quiet"]
    subprocess.run([*pip_command, *arguments], cwd=cwd, check=True)


def assert_agent_passes_check(python, agent_path):
    # -I keeps the checkout off the module search path, so that only the installed SDK is imported.
    check = run_arena(
        "check", "--command", shlex.join([str(python), "-I", str(agent_path)]), "--json"
    )
    findings = json.loads(check.stdout)["findings"]
    outcomes = {finding["check"]: finding["outcome"] for finding in findings}
    assert {outcomes[name] for name in ("greeting", "answer", "yielding", "turns")} == {"ok"}


def test_sdk_has_the_version_of_the_project():
    assert SDK_PROJECT["version"] == PROJECT["version"]


def test_each_lower_bound_is_the_release_series_that_is_pinned():
    pins = dict(
        line.split("==")
        for line in (ROOT / "constraints.txt").read_text().splitlines()
        if not line.startswith("#")
    )
    extras = PROJECT["optional-dependencies"]
    lines = PROJECT["dependencies"] + extras["postgres"] + extras["models"] + extras["baseline"]
    for requirement in map(Requirement, lines):
        pinned_version = Version(pins[canonicalize_name(requirement.name)])
        lower_bound = min(Version(specifier.version) for specifier in requirement.specifier)
        assert pinned_version in requirement.specifier
        assert lower_bound.release[:2] == pinned_version.release[:2], requirement


@pytest.mark.install
@pytest.mark.parametrize(("python_version", "source"), [("3.11", "git"), ("3.15", "wheel")])
def test_sdk_alone_is_small_and_serves_the_starter_agent(tmp_path, python_version, source):
    package = f"git+{ROOT.as_uri()}#subdirectory=duplex_sim"
    if source == "wheel":
        subprocess.run([find_uv_bin(), "build", "-q", "-o", tmp_path, SDK_DIRECTORY], check=True)
        [package] = tmp_path.glob("*.whl")
    python = create_environment(tmp_path / "venv", python_version)
    install_with_pip(python, package)

    installed_files = [path for path in (tmp_path / "venv/lib").rglob("*") if path.is_file()]
    assert sum(path.stat().st_size for path in installed_files) < MAX_SDK_SIZE_BYTES
    assert_agent_passes_check(python, STARTER_AGENT)


@pytest.mark.install
def test_python_template_runs_with_the_oldest_dependencies_of_the_sdk(tmp_path):
    write_project(tmp_path / "project", "python")
    python = create_environment(tmp_path / "venv", "3.11")
    oldest_versions = [line.replace(">=", "==") + ".*" for line in SDK_PROJECT["dependencies"]]
    install_with_pip(python, "-r", "requirements.txt", *oldest_versions, cwd=tmp_path / "project")
    assert_agent_passes_check(python, tmp_path / "project/agent.py")


@pytest.fixture
def checkout(tmp_path):
    """A directory with the installer script and a stale environment of Python 3.11."""
    (tmp_path / "scripts").mkdir()
    for name in (".python-version", "constraints.txt", "scripts/install.sh"):
        shutil.copy(ROOT / name, tmp_path / name)
    create_environment(tmp_path / ".venv", "3.11")
    return tmp_path


@pytest.mark.install
def test_installer_rebuilds_an_environment_of_another_python_version(checkout):
    subprocess.run([checkout / "scripts/install.sh", "six"], check=True)
    code = "import pip, six, sys; print(*sys.version_info[:2], sep='.')"
    version = subprocess.check_output([checkout / ".venv/bin/python", "-c", code], text=True)
    assert version == (ROOT / ".python-version").read_text()


@pytest.mark.install
def test_installer_rejects_an_unsupported_interpreter_and_keeps_the_environment(checkout):
    python = checkout / ".venv/bin/python"
    installer = subprocess.run(
        [checkout / "scripts/install.sh", "six"],
        env=os.environ | {"PYTHON": str(python)},
        capture_output=True,
        text=True,
    )
    assert installer.returncode == 1
    assert f"PYTHON={python} is not Python 3.{sys.version_info.minor}" in installer.stderr
    assert python.exists()
