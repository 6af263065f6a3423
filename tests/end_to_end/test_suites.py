"""Tests of rounds of turn-based suites on real Docker, alone and as weighted parts of a mix."""

import pytest

from scoring.suites import get_suite
from tests.support.dialogues import reply_with_max_scores
from tests.support.endpoints import serve_fake_endpoint
from tests.support.images.builder import build_image
from tests.support.paths import AGENTS_DIRECTORY
from tests.support.server.api_client import ApiClient, create_round_spec, export_image_archive
from tests.support.server.processes import run_server_process

pytestmark = pytest.mark.docker

AGENT_PATH = AGENTS_DIRECTORY / "turns_agent.py"
MIX_PARTS = {
    "listen": {},
    "eibench": {"metric": "choice_accuracy", "scale": [0, 100], "weight": 2},
    "humdial-emotion": {"metric": "provisional", "scale": [1, 5]},
    "echomind": {"weight": 0},
    "televal": {"weight": 0},
}


def test_one_image_is_ranked_on_a_suite_under_stress_and_on_a_mix_of_all(tmp_path):
    (tmp_path / "all").mkdir()
    for name in MIX_PARTS:
        (tmp_path / "all" / name).symlink_to(get_suite(name).example)
    dockerfile = 'ARG BASE\nFROM $BASE\nCOPY agent.py /\nCMD ["python", "/agent.py"]'
    archive = export_image_archive(build_image(dockerfile, {"agent.py": AGENT_PATH.read_text()}))
    with (
        serve_fake_endpoint(reply_with_max_scores) as judge,
        run_server_process(tmp_path / "data") as server,
    ):
        organiser = ApiClient(server, server.token)
        mix_fields = {"suite": "mix", "options": {"parts": MIX_PARTS}, "ranking": {}}
        organiser.create_challenge(
            create_round_spec("example:listen", "alone", stress="white=5", ranking={}),
            create_round_spec(
                tmp_path / "all", "mixed", judge={"url": judge.url, "model": "m"}, **mix_fields
            ),
        )
        team = organiser.invite_team("Red")
        for submission_id in [team.submit_archive(archive, name) for name in ("alone", "mixed")]:
            assert list(team.wait_for_submission(submission_id)["statuses"]) == ["ok"]
        [single_suite_row], [mix_row] = (
            team.get(f"/rounds/{name}/leaderboard")["standings"] for name in ("alone", "mixed")
        )
        with server.create_client(None) as anonymous_client:
            page = anonymous_client.get("/rounds/mixed").text
    metrics = mix_row["metrics"]
    # The agent always selects the first option, so the stress condition does not change its score.
    assert metrics["listen.final"] == single_suite_row["score"]
    # The agent always replies in English, which scores 5 in English dialogues and 1 in Mandarin.
    assert metrics["humdial-emotion.provisional"] == 3
    weighted_sum = single_suite_row["score"] + 2 * metrics["eibench.choice_accuracy"] + 50
    assert (mix_row["rank"], mix_row["score"]) == (1, pytest.approx(weighted_sum / 4))
    assert "Red" in page
