"""Tests of `arena evaluate --image` on a real Docker engine."""

import shutil
import signal
import subprocess
import sys
from contextlib import closing

import docker
import pytest

from scoring.results import read_results
from tests.support.datasets import ARENA_COMMAND, run_arena, write_short_dataset
from tests.support.images.builder import ensure_base_image
from tests.support.images.faulty_agent import build_faulty_agent_image
from tests.support.paths import ROOT
from tests.support.waiting import wait_until

pytestmark = pytest.mark.docker


@pytest.fixture
def engine():
    with closing(docker.from_env()) as client:
        yield client


def list_run_containers(engine, run_directory):
    return engine.api.containers(all=True, filters={"label": f"duplex-arena.owner={run_directory}"})


def test_starter_image_is_scored_on_real_speech(engine, external_data_directory, tmp_path):
    context = tmp_path / "context"
    for name in ("dockerfiles", "duplex_sim"):
        shutil.copytree(ROOT / name, context / name)
    for name in ("constraints.txt", ".dockerignore"):
        shutil.copy(ROOT / name, context)
    download = "download -q -d dockerfiles/starter/wheels -r dockerfiles/starter/requirements.txt"
    pip = [sys.executable, "-m", "pip", *download.split(), "-c", "constraints.txt"]
    subprocess.run(pip, cwd=context, check=True)
    image, _ = engine.images.build(
        path=str(context),
        dockerfile="dockerfiles/starter/Dockerfile",
        buildargs={"BASE": ensure_base_image(), "PIP_NO_INDEX": "1"},
        network_mode="none",
        forcerm=True,
    )
    with (tmp_path / "team.tar").open("wb") as archive:
        archive.writelines(image.save())

    run_directory = tmp_path / "run"
    options = ("--image", tmp_path / "team.tar", "--out", run_directory, "--concurrency", 20)
    print(run_arena("evaluate", external_data_directory / "real-speech", *options).stdout)
    result, _ = read_results(run_directory)
    assert result.statuses == {"ok": 20}
    assert result.provenance.image_digest == image.id
    assert set(result.languages) == {"en", "zh"}
    # The starter agent yields to every interruption except one very short "stop", and passes the
    # backchannel and pause samples.
    assert result.metrics["interruption"] >= 90
    assert result.metrics["rejection"] == 50
    assert result.metrics["landed_rate"] == 100
    assert list_run_containers(engine, run_directory) == []


@pytest.mark.parametrize(
    ("mode", "options", "status", "message"),
    [
        ("crash", (), "crashed", "exit code 3"),
        ("eat_memory", ("--memory-gb", 0.125), "out_of_memory", "the limit is 0.125 GiB"),
        ("behave", ("--time-limit", 4), "time_limit", "time limit of 4 s"),
    ],
)
def test_container_exit_cause_is_reported_and_log_is_saved(
    engine, tmp_path, mode, options, status, message
):
    dataset_path, run_directory = (
        write_short_dataset(tmp_path / "data", 2, length_s=30),
        tmp_path / "run",
    )
    process = run_arena(
        "evaluate",
        dataset_path,
        "--image",
        build_faulty_agent_image(mode),
        "--out",
        run_directory,
        *options,
    )
    assert read_results(run_directory)[0].statuses == {status: 2}
    assert message in process.stdout
    assert "in a session" in (run_directory / "logs/agent-1.log").read_text()
    assert list_run_containers(engine, run_directory) == []


@pytest.mark.parametrize(
    ("mode", "options", "message"),
    [
        ("no_port", ("--start-timeout", 1), "did not accept a websocket on port 8000"),
        ("behave", ("--gpus", 1), "cannot give a container a GPU"),
    ],
)
def test_container_that_never_serves_gives_clear_error(engine, tmp_path, mode, options, message):
    dataset_path, run_directory = write_short_dataset(tmp_path / "data", 1), tmp_path / "run"
    process = run_arena(
        "evaluate",
        dataset_path,
        "--image",
        build_faulty_agent_image(mode),
        "--out",
        run_directory,
        *options,
        status=1,
    )
    assert message in process.stderr
    assert list_run_containers(engine, run_directory) == []


@pytest.mark.parametrize("stop_signal", [signal.SIGINT, signal.SIGKILL])
def test_containers_are_removed_on_sigint_or_on_resume_after_sigkill(engine, tmp_path, stop_signal):
    run_directory = tmp_path / "run"
    options = [
        "evaluate",
        write_short_dataset(tmp_path / "data", 3),
        "--image",
        build_faulty_agent_image("behave"),
        "--out",
        run_directory,
    ]
    with subprocess.Popen([*ARENA_COMMAND, *options], cwd=ROOT) as process:
        wait_until(lambda: any(run_directory.glob("recordings/*.json")))
        assert len(list_run_containers(engine, run_directory)) == 2
        process.send_signal(stop_signal)
    assert len(list_run_containers(engine, run_directory)) == (
        0 if stop_signal == signal.SIGINT else 2
    )
    run_arena(*options)
    assert read_results(run_directory)[0].statuses == {"ok": 3}
    assert list_run_containers(engine, run_directory) == []
