import subprocess
import sys

import pytest

from orchestrator.cli.output.terminal import sanitize_text
from orchestrator.paths import DEMO_SET
from scoring.results import read_results
from tests.support.datasets import run_arena
from tests.support.paths import ROOT

URL_ARGUMENTS = ("--url", "ws://127.0.0.1:1")
JUDGE_ARGUMENTS = ("--judge-model", "m", "--judge-url")


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ((), "exactly one of --url, --image and --command"),
        ((*URL_ARGUMENTS, "--command", "x"), "exactly one of"),
        (("--url", "localhost:8000"), "not a websocket URL"),
        (("--command", "no-such-program"), "Cannot run no-such-program"),
        (("--command", "'open"), "cannot be split"),
        (("--image", "missing.tar"), "no file missing.tar"),
        ((*URL_ARGUMENTS, "--suite", "other"), "There is no suite called"),
        ((*URL_ARGUMENTS, "--rules", "humdial-2026", "--timing", "anchored"), "played as recorded"),
        ((*URL_ARGUMENTS, "--judge-model", "m"), "both --judge-url and --judge-model"),
        ((*URL_ARGUMENTS, *JUDGE_ARGUMENTS, "http://me:hunter2@127.0.0.1:1/v1"), "--judge-url"),
        ((*URL_ARGUMENTS, "--asr-model", "tiny"), "does not transcribe speech"),
        ((*URL_ARGUMENTS, "--delay-anchors", 2, 1), "the fastest, then"),
        ((*URL_ARGUMENTS, "--out", DEMO_SET / "run"), "only read"),
    ],
)
def test_bad_input_exits_with_2_and_names_its_cause(tmp_path, options, cause):
    error = run_arena("evaluate", DEMO_SET, "--out", tmp_path, *options, status=2).stderr
    assert cause in error
    assert "hunter2" not in error
    assert "Traceback" not in error


def test_unrelated_files_in_the_output_directory_are_not_overwritten(tmp_path):
    (tmp_path / "report.html").write_text("mine")
    assert (
        "not from a run"
        in run_arena("evaluate", DEMO_SET, "--out", tmp_path, *URL_ARGUMENTS, status=2).stderr
    )


def test_a_run_from_a_newer_release_is_rejected(tmp_path):
    (tmp_path / "run.json").write_text('{"format": 99}')
    assert (
        "newer Duplex Arena"
        in run_arena("rescore", tmp_path, "--out", tmp_path / "b", status=2).stderr
    )


def test_the_cli_module_does_not_import_numpy_pydantic_or_docker():
    code = "import sys, orchestrator.cli; print({'numpy', 'pydantic', 'docker'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, text=True) == "set()\n"


def test_escape_sequences_do_not_reach_the_terminal():
    assert sanitize_text("\x1b]0;owned\x07 好\n") == "?]0;owned? 好\n"


@pytest.mark.alone
def test_the_demo_ranks_the_polite_agent_first(tmp_path):
    output = run_arena("demo", "--out", tmp_path).stdout
    assert output.index("1  polite") < output.index("2  jumpy") < output.index("3  stubborn")
    assert "synthetic" in output
    assert 'href="polite/report.html"' in (tmp_path / "report.html").read_text()
    result, _ = read_results(tmp_path / "polite")
    assert [scores.samples for scores in result.scenarios.values()] == [2] * 10
    assert result.statuses == {"ok": 20}
    assert sum(path.stat().st_size for path in DEMO_SET.iterdir()) < 3_000_000


@pytest.fixture(scope="module")
def bin_directory(tmp_path_factory):
    """The bin directory of a new virtual environment. The first test installs the dependencies."""
    venv_directory = tmp_path_factory.mktemp("venv")
    subprocess.run([sys.executable, "-m", "venv", venv_directory], check=True)
    return venv_directory / "bin"


@pytest.mark.alone
@pytest.mark.install
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_demo_runs_when_installed_outside_the_checkout(tmp_path, bin_directory, source):
    def run_command(*command):
        subprocess.run(command, cwd=tmp_path, check=True)

    package = f"git+{ROOT.as_uri()}"
    if source == "wheel":
        run_command(sys.executable, "-m", "build", "--wheel", "--outdir", tmp_path, ROOT)
        [package] = tmp_path.glob("*.whl")
    run_command(bin_directory / "pip", "uninstall", "--quiet", "--yes", "duplex-arena")
    constraint_arguments = "--constraint", ROOT / "constraints.txt"
    run_command(
        bin_directory / "pip", "install", "--quiet", "--no-compile", *constraint_arguments, package
    )
    run_command(bin_directory / "arena", "demo")
    assert read_results(tmp_path / "arena-demo/polite")[0].metrics["interruption"] == 100
