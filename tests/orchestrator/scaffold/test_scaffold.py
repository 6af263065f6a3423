"""Tests of the projects that `arena init` writes."""

import json
import os
import shutil
import subprocess
import sys
import sysconfig

import pytest

from duplex_sim.errors import InputError
from orchestrator.scaffold import write_project
from tests.support.datasets import run_arena
from tests.support.requirements import skip_or_fail_in_ci


@pytest.mark.parametrize("name", ["agent.py", "sdk"])
def test_existing_file_is_not_overwritten(tmp_path, name):
    (tmp_path / name).write_text("original")
    with pytest.raises(InputError, match=rf"{name} already exists"):
        write_project(tmp_path, "python")
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [(name, "original")]


def test_copied_sdk_contains_every_module_that_the_starter_agents_import(tmp_path):
    write_project(tmp_path, "python")
    (tmp_path / "sdk").rename(tmp_path / "duplex_sim")
    # -S disables the editable install, through which a missing module would still be found.
    subprocess.run(
        [sys.executable, "-S", "-c", "import agent, duplex_sim.agents as a; a.answer()"],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": sysconfig.get_path("purelib")},
        check=True,
    )


@pytest.mark.install
def test_javascript_agent_passes_the_check_in_both_modes(tmp_path):
    if not shutil.which("npm"):
        skip_or_fail_in_ci("This test requires npm on PATH.")
    run_arena("init", tmp_path, "--language", "javascript")
    subprocess.run(["npm", "install", "--no-audit", "--no-fund"], cwd=tmp_path, check=True)
    check = run_arena("check", "--command", f"node {tmp_path / 'agent.js'}", "--json")
    findings = json.loads(check.stdout)["findings"]
    outcomes = {finding["check"]: finding["outcome"] for finding in findings}
    assert {outcomes[name] for name in ("greeting", "answer", "yielding", "turns")} == {"ok"}
