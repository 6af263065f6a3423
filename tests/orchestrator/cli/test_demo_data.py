"""Tests of the example data that the demo server is populated with."""

from duplex_sim.agents.manners import MANNERS
from orchestrator.cli.demo_data import populate_example_challenge
from tests.support.datasets import load_demo_dataset
from tests.support.simulation import create_reference_agent_factory, simulate_run


def test_the_demo_data_contains_real_run_results_and_can_be_populated_twice(harness, tmp_path):
    run_directories = {"jumpy": tmp_path / "jumpy"}
    result, _ = simulate_run(
        load_demo_dataset(),
        create_reference_agent_factory(MANNERS["jumpy"]),
        run_directories["jumpy"],
    )
    first_tokens, second_tokens = (
        populate_example_challenge(harness.store, run_directories) for _ in range(2)
    )

    assert harness.get_standings(round_id="development") == [("jumpy", result.metrics["final"])]
    rounds = harness.call_api(None, "GET", "/challenges")[0]["rounds"]
    assert [
        (round_view["phase"], round_view["visibility"], round_view["dataset_state"])
        for round_view in rounds
    ] == [
        ("open", "public", "ready"),
        ("upcoming", "hidden", "ready"),
    ]
    queue = harness.call_api("organiser", "GET", "/jobs")
    assert queue["waiting"] == queue["running"] == []

    assert set(first_tokens.values()).isdisjoint(second_tokens.values())
    headers_by_role = {
        role: {"Authorization": f"Bearer {second_tokens[role]}"} for role in ("organiser", "team")
    }
    for role, headers in headers_by_role.items():
        assert harness.call_api(None, "GET", "/me", headers=headers)["role"] == role
    [submission] = harness.call_api(None, "GET", "/submissions", headers=headers_by_role["team"])
    recording_name = next(run_directories["jumpy"].glob("recordings/*.flac")).name
    for name in ("report.html", f"recordings/{recording_name}"):
        path = f"/api/submissions/{submission['id']}/files/{name}"
        assert (
            harness.send_request(None, "GET", path, headers=headers_by_role["team"]).status_code
            == 200
        )
