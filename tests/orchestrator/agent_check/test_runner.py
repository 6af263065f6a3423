"""Tests of `arena check` on deliberately broken images, which run concurrently to save time."""

import json
import shlex
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial

import docker
import numpy as np
import pytest

from duplex_sim.limits import SessionLimits
from duplex_sim.span import Span
from orchestrator.agent_check import behavior_checks, probe_scripts, runner
from orchestrator.agent_check.audio_checks import estimate_pitch_hz
from orchestrator.agent_check.probe_sessions import ProbeSession
from orchestrator.runs import agent_factory
from orchestrator.runs.supervisor import SupervisorConfig
from orchestrator.sandboxes.interface import Resources
from tests.support.datasets import run_arena
from tests.support.images.archives import SyntheticImage, create_docker_archive
from tests.support.images.builder import build_image
from tests.support.paths import AGENTS_DIRECTORY
from tests.support.simulation import (
    CLEAR_MESSAGE,
    create_scripted_agent,
    create_speech_pcm,
    simulate_session,
)

FLAWED_AGENT = AGENTS_DIRECTORY / "flawed_agent.py"
DOCKERFILE = """
ARG BASE
FROM $BASE
COPY agent.py answer.pcm /
RUN echo weights > /root/weights && chmod 700 /root && python -c 'import websockets.asyncio.server'
ENTRYPOINT ["python", "/agent.py"]
"""

FAILED, WARNING = "failed", "warning"
CRASHED = ("start", FAILED, "crashed")
IMAGE_CASES = {
    # Each value holds the agent's flaw, extra Dockerfile instructions, and the expected problems.
    "correct": ("none", "", []),
    "mute": ("mute", "", [("answer", FAILED, "no_answer")]),
    "floats": ("floats", "", [("answer", FAILED, "not_speech")]),
    "slow": ("slow", "", [("real_time", WARNING, "falls_behind")]),
    "no-turns": ("no-turns", "", [("turns", WARNING, "no_turns")]),
    "stutters": ("stutters", "", [("real_time", WARNING, "stutters")]),
    "greets": ("greets", "", [("greeting", WARNING, "greets")]),
    "stubborn": ("stubborn", "", [("yielding", WARNING, "does_not_yield")]),
    "wrong-rate": ("wrong-rate", "", [("sample_rate", FAILED, "wrong_sample_rate")]),
    "tries-to-write": ("tries-to-write", "", [("writable_paths", WARNING, "needs_writable_path")]),
    "port-labelled": ("on-9000", "LABEL duplex-arena.port=9000", []),
    "path-labelled": ("at-ws", "LABEL duplex-arena.path=/ws", []),
    "realtime": ("realtime", "LABEL duplex-arena.protocol=openai-realtime", []),
    "unlabelled": ("realtime", "", [("handshake", FAILED, "no_handshake")]),
    "wrong-port": ("on-9000", "", [("start", FAILED, "wrong_port")]),
    "wrong-path": ("at-ws", "", [("start", FAILED, "wrong_path")]),
    "loading": ("loading", "", [("start", FAILED, "slow_start")]),
    "network": ("network", "", [CRASHED, ("network", FAILED, "needs_network")]),
    "root": ("root", "USER root", [CRASHED, ("root", FAILED, "needs_root")]),
    "writes": ("writes", "", [CRASHED, ("writable_paths", FAILED, "needs_writable_path")]),
    "crashes": ("crashes", "", [CRASHED]),
    "greedy": ("greedy", "", [("start", FAILED, "out_of_memory")]),
    "never-ready": ("never-ready", "", [("handshake", FAILED, "no_handshake")]),
    "impossible-rate": ("impossible-rate", "", [("sample_rate", FAILED, "wrong_sample_rate")]),
    "raises": ("raises", "", [("sessions", FAILED, "hung_up")]),
    "serves-once": ("serves-once", "", [("sessions", FAILED, "one_session")]),
    "no-program": ("none", 'ENTRYPOINT ["pyhton"]', [("start", FAILED, "bad_command")]),
    "bad-label": ("none", "LABEL duplex-arena.port=http", [("image", FAILED, "bad_image")]),
    "bad-volume": ("none", "VOLUME /proc/x", [("image", FAILED, "bad_image")]),
}


def list_problems(report):
    return [
        (result.check, result.outcome, result.cause) for result in report.findings if result.cause
    ]


def build_case_images():
    """Return an image id for each case.

    Repeated commits of one container are much faster than builds.
    """
    files = {"agent.py": FLAWED_AGENT.read_bytes(), "answer.pcm": create_speech_pcm(14, 24_000)}
    with closing(docker.from_env()) as engine:
        container = engine.containers.create(build_image(DOCKERFILE, files))
        try:
            return {
                name: container.commit(
                    changes=f'{extra_instructions}\nCMD ["{flaw}", "/answer.pcm"]'
                ).id
                for name, (flaw, extra_instructions, _) in IMAGE_CASES.items()
            }
        finally:
            container.remove()


@pytest.fixture(scope="module")
def reports(tmp_path_factory):
    images, directory = build_case_images(), tmp_path_factory.mktemp("check")

    def check_case(name):
        supervisor_config = SupervisorConfig(
            Resources(memory_bytes=2**28),
            start_timeout_s=6 if name in ("wrong-port", "loading") else 60,
            session_limits=SessionLimits(ready_timeout_s=6),
        )
        return runner.check_agent(
            name,
            partial(agent_factory.create_image_agent, images[name], directory),
            supervisor_config,
        )

    def check_cases(names, concurrency):
        with ThreadPoolExecutor(concurrency) as pool:
            return dict(zip(names, pool.map(check_case, names), strict=True))

    original_switch_interval_s = sys.getswitchinterval()
    reports_by_name = check_cases(IMAGE_CASES, 10)
    # Under high concurrency on a busy machine, a correct agent can really fall behind, so
    # unexpected results are checked again with less concurrency.
    reports_by_name |= check_cases(
        [
            name
            for name in IMAGE_CASES
            if list_problems(reports_by_name[name]) != IMAGE_CASES[name][2]
        ],
        2,
    )
    # Each check restores the switch interval that it saw, which a concurrent check may have set.
    sys.setswitchinterval(original_switch_interval_s)
    return reports_by_name


@pytest.mark.docker
@pytest.mark.parametrize("name", IMAGE_CASES)
def test_report_lists_exactly_the_problems_of_the_image(reports, name):
    report, expected = reports[name], IMAGE_CASES[name][2]
    assert list_problems(report) == expected, report.model_dump_json(indent=1)
    assert report.passed is all(outcome == WARNING for _, outcome, _ in expected)
    assert all(result.cure for result in report.findings if result.cause)


@pytest.mark.docker
def test_correct_image_passes_every_topic(reports):
    assert {result.outcome for result in reports["correct"].findings} == {"ok"}


@pytest.mark.docker
def test_wrong_port_result_names_the_actual_listening_port(reports):
    assert "listens on 9000, not on 8000" in reports["wrong-port"].findings[1].detail


@pytest.mark.docker
@pytest.mark.parametrize(
    ("label", "port", "cause"),
    [("sessions=2", None, "too_few_sessions"), ("path=/", 9000, "unlabelled")],
)
def test_image_fails_if_its_labels_do_not_meet_the_round_requirements(label, port, cause, tmp_path):
    image = build_image(f'ARG BASE\nFROM $BASE\nLABEL duplex-arena.{label}\nCMD ["ls"]')
    agent = partial(agent_factory.create_image_agent, image, tmp_path, port=port)
    assert list_problems(runner.check_agent("", agent, SupervisorConfig(), session_count=3))[0] == (
        "image",
        FAILED,
        cause,
    )


@pytest.mark.docker
def test_arm_image_remediation_names_the_platform_flag(tmp_path):
    path = tmp_path / "arm.tar"
    path.write_bytes(create_docker_archive(SyntheticImage("arm64")))
    report = json.loads(run_arena("check", "--image", path, "--json", status=1).stdout)
    assert report["findings"][0]["cause"] == "wrong_platform"
    assert "--platform linux/amd64" in report["findings"][0]["cure"]


@pytest.fixture
def command_factory(tmp_path):
    (answer := tmp_path / "answer.pcm").write_bytes(create_speech_pcm(3, 24_000))
    return lambda flaw: shlex.join([sys.executable, str(FLAWED_AGENT), flaw, str(answer)])


def test_crash_report_shows_the_log_without_terminal_escape_sequences(command_factory):
    output = run_arena("check", "--command", command_factory("crashes"), status=1).stdout
    assert "exited with code 1 before it listened" in " ".join(output.split())
    assert "?[2Jno such voice" in output


@pytest.mark.parametrize("expected_pitch_hz", [45, 110, 240, 700])
def test_pitch_is_estimated_correctly_when_harmonics_are_louder(expected_pitch_hz):
    phase = 2 * np.pi * expected_pitch_hz * np.arange(16_000) / 16_000
    voice = sum(
        weight * np.sin(harmonic * phase) for harmonic, weight in ((1, 0.1), (2, 0.2), (3, 0.15))
    )
    assert estimate_pitch_hz(voice.astype(np.float32), [Span(0, 1)]) == pytest.approx(
        expected_pitch_hz, rel=0.03
    )


@pytest.mark.parametrize(
    ("agent_schedule", "rate", "expected_causes"),
    [
        ({2.5: [create_speech_pcm(14)], 6: [CLEAR_MESSAGE]}, 16_000, []),
        ({2.5: [create_speech_pcm(14)], 6: [CLEAR_MESSAGE]}, 29_000, ["wrong_sample_rate"]),
        ({1: [create_speech_pcm(14)], 5: [CLEAR_MESSAGE]}, 16_000, ["interrupts"]),
        ({2.5: [create_speech_pcm(0.6)]}, 16_000, []),
        ({14: [create_speech_pcm(1)]}, 16_000, ["no_answer"]),
    ],
    ids=["in time", "too fast", "too soon", "too short to interrupt", "too late"],
)
def test_conversation_problems_are_derived_from_the_recording(
    agent_schedule, rate, expected_causes
):
    recording = simulate_session(
        probe_scripts.create_interruption_script(), create_scripted_agent(agent_schedule), rate=rate
    )
    results = behavior_checks.check_conversation(
        ProbeSession(recording, max_read_stall_s=0), has_greeting=False
    )
    assert [result.cause for result in results if result.cause] == expected_causes


def test_turn_based_mode_can_be_required_without_duplex(command_factory, tmp_path):
    def check_case(flaw):
        supervisor_config = SupervisorConfig(
            session_limits=SessionLimits(reply_timeout_s=0.5 + 9 * (flaw == "none"))
        )
        agent = partial(agent_factory.create_command_agent, command_factory(flaw))
        return runner.check_agent(flaw, agent, supervisor_config, "turns", tmp_path / flaw)

    assert list_problems(check_case("no-turns")) == [("turns", FAILED, "no_turns")]
    assert check_case("none").passed
    assert (tmp_path / "none" / "check-dialogue.flac").exists()
