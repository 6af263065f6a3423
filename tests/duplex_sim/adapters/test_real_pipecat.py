import os
import shlex
import socket
from pathlib import Path

import pytest

from scoring.results import read_results
from tests.support.datasets import run_arena, write_sample
from tests.support.paths import AGENTS_DIRECTORY, ROOT
from tests.support.requirements import skip_or_fail_in_ci

pytestmark = pytest.mark.models


def test_unmodified_pipecat_pipeline_is_evaluated_in_sequential_sessions(tmp_path):
    python = Path(os.environ["ARENA_TEST_MODELS"], "pipecat", "bin", "python")
    if not python.exists():
        skip_or_fail_in_ci("no Pipecat to test with: run .ci/pipecat.sh")
    with socket.create_server(("127.0.0.1", 0)) as port_probe:
        port = port_probe.getsockname()[1]
    bot_path, answer_path = (
        (AGENTS_DIRECTORY / "pipecat_bot.py"),
        ROOT / "duplex_sim/agents/answer.flac",
    )
    for name in ("a", "b"):
        write_sample(tmp_path / "data" / "en" / "repeat" / name, (0.5, 4), length_s=8)

    run_arena(
        *("evaluate", tmp_path / "data", "--out", tmp_path / "run", "--concurrency", 2),
        *("--protocol", "pipecat", "--port", port),
        *("--command", shlex.join(map(str, [python, bot_path, port, answer_path]))),
    )

    result, rows = read_results(tmp_path / "run")
    assert result.statuses == {"ok": 2}
    assert result.provenance.protocol == "pipecat"
    for row in rows:
        # The first session ends during an answer, and the second session must not receive the rest
        # of that answer.
        assert (row["early_interrupt"], row["landed"], row["success"]) == (False, True, True)
        assert row["first_response_latency_s"] > 0.8
