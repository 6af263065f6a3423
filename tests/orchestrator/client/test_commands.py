"""Tests that run the client commands against a real `arena serve` without Docker."""

import re
import subprocess
import sys

import httpx
import pytest

from orchestrator.cli.output import leaderboard
from orchestrator.client import credentials
from tests.support.client_fixtures import IMAGE_REFERENCE
from tests.support.datasets import write_sample
from tests.support.paths import ROOT


def test_client_modules_do_not_import_numpy_pydantic_or_docker():
    code = (
        "import sys, orchestrator.cli.output.leaderboard; "
        "from orchestrator.client import accounts, submission_status, submit; "
        "print({'numpy', 'pydantic', 'docker'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, text=True) == "set()\n"


def test_an_invitation_logs_in_once_and_only_its_owner_can_read_the_token(arena, server):
    arena.log_in_as_organiser(server)
    link = arena.run_json("user", "invite", "ops")["link"]
    assert "would replace" in arena.run_expecting_input_error("login", link)
    arena.switch_user("ops")
    assert arena.run_json("login", link)["role"] == "ops"
    assert credentials.get_config_path().stat().st_mode & 0o777 == 0o600
    assert " check " in arena.run("jobs").out
    assert "may not do this" in arena.run_expecting_input_error("audit")
    arena.run("logout")
    assert "not logged in" in arena.run_expecting_input_error("jobs")
    assert "used up" in arena.run_expecting_input_error("login", link)


def test_a_token_that_cannot_be_saved_is_shown(arena, server, tmp_path):
    arena.log_in_as_organiser(server)
    link = arena.run_json("team", "invite", "Unlucky")["link"]
    (tmp_path / "blocked").touch()
    arena.switch_user("blocked")
    [token] = re.findall(r"arena_token_\w+", arena.run("login", link, status=1).err)
    arena.switch_user("team")
    assert "team Unlucky" in arena.run("login", server.url, stdin_text=token).out


def test_a_saved_token_goes_only_to_its_own_server(arena, server, network, monkeypatch):
    arena.log_in_as_organiser(server)
    monkeypatch.setenv("ARENA_SERVER", server.url + "/")
    assert arena.run_json("whoami")["role"] == "organiser"
    sent_headers = []
    network.fault = lambda request, deliver: sent_headers.append(dict(request.headers)) or deliver()
    monkeypatch.setenv("ARENA_SERVER", server.url.replace("127.0.0.1", "localhost"))
    assert "no token for http://localhost" in arena.run_expecting_input_error("whoami")
    assert server.token not in str(sent_headers)
    monkeypatch.setenv("ARENA_TOKEN", server.token)
    assert arena.run_json("whoami")["role"] == "organiser"


def test_plain_http_to_another_machine_needs_a_flag(arena, network):
    def raise_connect_error(request, deliver):
        raise httpx.ConnectError("No route")

    network.fault = raise_connect_error
    link = "http://arena.invalid/join#secret"
    assert "--allow-http" in arena.run_expecting_input_error("login", link)
    error = arena.run("login", link, "--allow-http", status=1).err
    assert error.startswith("Error: Cannot reach http://arena.invalid (No route).")


@pytest.mark.parametrize("address", ["arena.invalid", "ftp://a", "https://me:pw@a", "http://a:b"])
def test_an_invalid_server_address_is_rejected(arena, address):
    assert "Give a full URL" in arena.run_expecting_input_error("login", address)


def test_revoked_tokens_and_users_are_locked_out(arena, server, team, monkeypatch):
    created_token, user = arena.run_json("token", "create", "laptop"), arena.run_json("whoami")
    assert "laptop" in arena.run("token", "list").out
    arena.run("token", "revoke", created_token["id"])
    assert "revoked" in arena.run_expecting_input_error(
        "login", server.url, stdin_text=created_token["token"]
    )
    assert arena.run_json("whoami") == user
    arena.switch_user("organiser")
    arena.run("user", "revoke", user["id"])
    assert f"(user {user['id']}, revoked)" in arena.run("team", "list").out
    assert team in arena.run("user", "list").out
    arena.switch_user("team")
    assert "revoked" in arena.run_expecting_input_error("whoami")


def test_an_organiser_can_disqualify_and_reinstate_submissions_and_teams(arena, team):
    submission_id = arena.run_json("submit", IMAGE_REFERENCE, "--no-wait")["id"]
    assert arena.run_json("choose", submission_id)["chosen"]
    assert "no result" in arena.run_expecting_input_error(
        "fetch", submission_id, "--out", arena.directory / "out"
    )
    arena.switch_user("organiser")
    arena.run("entry", "disqualify", submission_id, "--reason", "Canned [/b] audio")
    assert "Disqualified: Canned [/b] audio" in arena.run("status", submission_id).out
    assert arena.run_json("entry", "reinstate", submission_id)["disqualified"] is None
    arena.run("team", "disqualify", team.upper(), "--round", "dev", "--reason", "Two accounts")
    assert f"{team}: Two accounts" in arena.run("round", "show", "dev").out
    arena.run("team", "reinstate", team, "--round", "dev")
    [submission] = arena.run_json("status", "--team", team)
    assert (submission["id"], submission["disqualified"]) == (submission_id, None)
    assert arena.run_json("cancel", submission_id)["state"] == "cancelled"
    assert arena.run_json("entry", "rerun", submission_id)["state"] == "checking"
    assert "submission.rerun" in arena.run("audit", "--limit", 1).out


@pytest.mark.parametrize(
    ("action", "inverse_action", "timestamp_field"),
    [("freeze", "unfreeze", "frozen_at"), ("publish", "unpublish", "published_at")],
)
def test_freezing_and_publishing_a_round_can_be_undone(
    arena, server, action, inverse_action, timestamp_field
):
    arena.log_in_as_organiser(server)
    assert arena.run_json("round", action, "final")[timestamp_field]
    assert arena.run_json("round", inverse_action, "final")[timestamp_field] is None


def test_apply_reports_dataset_errors_changed_settings_and_unknown_keys(arena, server, tmp_path):
    write_sample(tmp_path / "set" / "en" / "pause" / "0001", [0], 1.4)
    (tmp_path / "set" / "en" / "pause" / "0001.wav").write_bytes(b"not audio")
    file = tmp_path / "broken.yaml"
    text = "id: b\ntitle: B\nrounds:\n- {id: b, dataset: set, deadline: 2020-01-01 12:00 UTC}\n"
    file.write_text(text, encoding="utf-8-sig", newline="\r\n")
    arena.log_in_as_organiser(server)
    assert "0001.wav" in arena.run_expecting_input_error("round", "apply", file)
    file.write_text(text.replace("12:00", "13:00"))
    expected_notice = 'b: deadline was "2020-01-01T12:00:00Z", and is now "2020-01-01T13:00:00Z"'
    assert expected_notice in arena.run("round", "apply", file, "--no-wait").err
    file.write_text(text.replace("deadline", "dedline"))
    assert "broken.yaml: rounds.0.dedline" in arena.run_expecting_input_error(
        "round", "apply", file
    )


def test_the_leaderboard_labels_only_shared_tie_groups_and_escapes_team_names(arena, capsys):
    def build_row(rank, team, group):
        scores = {"metrics": {}, "intervals": {"final": [6, 9]}, "scenarios": {"stop": 7 * rank}}
        identity = {
            "rank": rank,
            "team": team,
            "kind": None,
            "tie_group": group,
            "submission_id": 10 + rank,
        }
        return scores | identity | {"score": 8, "baseline": False}

    rows = [build_row(1, "[red]A", 1), build_row(2, "\x1b[2JB", 2), build_row(3, "C", 2)]
    leaderboard_json = {"metric": "final", "metrics": [], "scenarios": ["stop"], "standings": rows}
    leaderboard_json |= {
        "frozen_at": None,
        "rescoring": 0,
        "is_provisional": False,
        "stand_in": None,
    }
    leaderboard.print_leaderboard(leaderboard_json, ["stop"])
    lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert "1 [red]A 11 8.0 6.0 to 9.0 7.0" in lines
    assert "2 ?[2JB 12 8.0 6.0 to 9.0 2 14.0" in lines
