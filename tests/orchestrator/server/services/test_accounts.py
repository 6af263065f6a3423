"""Tests of invitations, tokens, login sessions, request limits and the audit log."""

from dataclasses import replace

import pytest
from sqlalchemy import select

from orchestrator.server.api.authorization import CSRF_HEADER, SESSION_COOKIE
from orchestrator.server.services import accounts
from orchestrator.server.store.tables import Table
from tests.support.server.harness import parametrize_databases


def create_invitation(harness, team="Red"):
    return harness.call_api("organiser", "POST", "/invitations", {"team": team})


def accept_invitation(harness, invitation, status=None):
    return harness.call_api(
        None, "POST", "/invitations/accept", {"secret": invitation["secret"]}, status
    )


def get_current_user(harness, token, status=None):
    return harness.call_api(
        None, "GET", "/me", None, status, headers={"Authorization": f"Bearer {token}"}
    )


def log_in(harness, token):
    return harness.send_request(None, "POST", "/api/session", {"secret": token})


def test_an_invitation_is_single_use_expires_after_14_days_and_is_not_a_bearer_token(harness):
    accepted_invitation, expired_invitation = create_invitation(harness), create_invitation(harness)
    get_current_user(harness, accepted_invitation["secret"], 401)
    harness.advance_clock(days=14, seconds=-1)
    assert (
        get_current_user(harness, accept_invitation(harness, accepted_invitation)["token"])["team"]
        == "Red"
    )
    accept_invitation(harness, accepted_invitation, 401)
    harness.advance_clock(seconds=1)
    accept_invitation(harness, expired_invitation, 401)


def test_team_names_that_differ_in_case_spacing_or_width_identify_the_same_team(harness):
    names = ["Red Team", "red  TEAM", "Ｒed team", "Blue"]
    assert [create_invitation(harness, name)["user"]["team_id"] for name in names] == [1, 1, 1, 2]


def test_no_secret_is_stored_in_plain_text(harness):
    secrets = [
        create_invitation(harness)["secret"],
        harness.get_token("Blue"),
        harness.get_token("organiser"),
    ]
    secrets.append(log_in(harness, secrets[1]).cookies[SESSION_COOKIE])
    with harness.store.begin_read() as tx:
        database_dump = str(
            [tx.db.execute(select(table)).all() for table in Table.metadata.sorted_tables]
        )
    assert "Blue" in database_dump
    assert [secret for secret in secrets if secret[-16:] in database_dump] == []


@parametrize_databases
def test_revoking_a_token_invalidates_its_sessions_but_not_the_users_other_tokens(harness):
    second_token = harness.call_api("Red", "POST", "/tokens", {"label": "laptop"})
    log_in(harness, second_token["token"])
    assert harness.call_api(None, "GET", "/me")["team"] == "Red"
    harness.call_api("Red", "DELETE", f"/tokens/{second_token['id']}")
    get_current_user(harness, second_token["token"], 401)
    harness.call_api(None, "GET", "/me", status=401)
    assert len(harness.call_api("Red", "GET", "/tokens")) == 1


@parametrize_databases
def test_revoking_a_user_invalidates_their_tokens_sessions_and_invitations(harness):
    invitation = create_invitation(harness, "Blue")
    user = log_in(harness, harness.get_token("Red")).json()
    for revoked_user in (user, invitation["user"]):
        harness.call_api("organiser", "POST", f"/users/{revoked_user['id']}/revoke")
    for actor in ("Red", None):
        harness.call_api(actor, "GET", "/me", status=401)
    accept_invitation(harness, invitation, 401)
    harness.call_api("organiser", "POST", "/users/1/revoke", status=409)


def test_has_organiser_is_false_after_the_last_organiser_is_revoked(harness):
    with harness.store.begin_write() as tx:
        assert accounts.has_organiser(tx)
        accounts.revoke_user(tx, 1)
        assert not accounts.has_organiser(tx)


def test_a_write_request_with_a_session_cookie_requires_that_sessions_csrf_token(harness):
    other_cookie = log_in(harness, harness.get_token("Blue")).cookies[SESSION_COOKIE]
    response = log_in(harness, harness.get_token("Red"))
    assert {"HttpOnly", "SameSite=lax"} <= set(response.headers["set-cookie"].split("; "))
    cookie = response.cookies[SESSION_COOKIE]
    for headers, status in [
        ({}, 403),
        ({CSRF_HEADER: accounts.compute_csrf_token(other_cookie)}, 403),
        ({CSRF_HEADER: b"\xff"}, 403),
        ({CSRF_HEADER: accounts.compute_csrf_token(cookie)}, 201),
    ]:
        harness.call_api(None, "POST", "/tokens", {"label": "new"}, status, headers=headers)


@pytest.mark.parametrize("headers", [{}, {"Content-Type": "text/plain"}])
def test_login_rejects_content_types_that_a_cross_site_form_can_send(harness, headers):
    body = f'{{"secret": "{harness.get_token("Red")}"}}'
    harness.call_api(None, "POST", "/session", None, 422, content=body, headers=headers)


def test_a_session_ends_on_logout_or_after_14_days(harness):
    cookie = log_in(harness, harness.get_token("Red")).cookies[SESSION_COOKIE]
    harness.call_api(
        None, "DELETE", "/session", headers={CSRF_HEADER: accounts.compute_csrf_token(cookie)}
    )
    harness.call_api(
        None, "GET", "/me", None, 401, headers={"Cookie": f"{SESSION_COOKIE}={cookie}"}
    )
    log_in(harness, harness.get_token("Red"))
    harness.call_api(None, "GET", "/me")
    harness.advance_clock(days=14)
    harness.call_api(None, "GET", "/me", status=401)


def test_the_request_rate_limit_applies_to_each_user_separately(harness):
    harness.store.settings = replace(harness.store.settings, requests_per_minute=3)
    responses = [harness.send_request("Red", "GET", "/api/me") for _ in range(8)]
    assert [response.status_code for response in responses[:3]] == [200] * 3
    limited_responses = [response for response in responses if response.status_code == 429]
    assert "60" in [response.headers["retry-after"] for response in limited_responses]
    harness.call_api("Blue", "GET", "/me")


def test_invalid_secrets_are_rate_limited_without_blocking_a_valid_secret(harness, monkeypatch):
    monkeypatch.setattr("orchestrator.server.app.MAX_INVALID_SECRETS_PER_MINUTE", 2)
    assert {log_in(harness, "wrong").status_code for _ in range(6)} == {401, 429}
    assert log_in(harness, harness.get_token("Red")).status_code == 201


@pytest.mark.parametrize("has_content_length", [True, False])
def test_an_oversized_body_is_rejected_with_or_without_content_length(harness, has_content_length):
    for method, path, max_bytes in [
        ("POST", "/tokens", 2**20),
        ("PUT", f"/uploads/{'0' * 32}/chunks/0", 8 * 2**20),
    ]:
        body = bytes(max_bytes + 1) if has_content_length else iter([bytes(max_bytes), b"."])
        harness.call_api(
            "Red", method, path, None, 413, content=body, headers={"X-SHA256": "0" * 64}
        )


def test_the_audit_log_records_each_organiser_action_with_its_actor_and_reason(harness):
    harness.open_round()
    harness.open_round("final", entries_from="dev")
    submission_id, disqualification = (
        harness.create_scored_submission("Red", 50),
        {"reason": "Broke rule 2"},
    )
    last_setup_event_id = harness.call_api("organiser", "GET", "/audit")[0]["id"]
    harness.apply_round(title="Renamed")
    for action in ("freeze", "unfreeze", "publish", "unpublish", "rescore"):
        harness.post_round_action(action)
    for action in ("cancel", "rerun", "cancel", "rescore", "cancel", "choose"):
        harness.post_submission_action(submission_id, action)
    for path in (
        f"/submissions/{submission_id}/disqualification",
        "/rounds/dev/disqualified-teams/1",
    ):
        harness.call_api("organiser", "PUT", path, disqualification)
        harness.call_api("organiser", "DELETE", path)
    harness.post_round_action("carry-over", "final")
    harness.call_api(
        "organiser", "POST", f"/users/{create_invitation(harness)['user']['id']}/revoke"
    )
    events = [
        event
        for event in harness.call_api("organiser", "GET", "/audit")
        if event["id"] > last_setup_event_id
    ]
    assert " ".join(event["action"] for event in reversed(events)) == (
        "challenge.apply round.update round.freeze round.unfreeze round.publish round.unpublish "
        "round.rescore submission.cancel submission.rerun submission.cancel submission.rescore "
        "submission.cancel submission.choose submission.disqualify submission.reinstate "
        "round.disqualify round.reinstate submission.create round.carry_over user.invite "
        "user.revoke"
    )
    assert {event["actor"] for event in events} == {"Organiser (user 1)"}
    reasons = [event["details"]["reason"] for event in events if "disqualify" in event["action"]]
    assert reasons == [disqualification["reason"]] * 2


def test_invisible_characters_in_a_team_name_are_ignored(harness):
    def get_invited_team_id(name, status=None):
        invitation = harness.call_api("organiser", "POST", "/invitations", {"team": name}, status)
        return status or invitation["user"]["team_id"]

    assert {
        get_invited_team_id(name) for name in ("\ufeffRed Fox\r", "red\xa0fox", "Red  Fox\u200b")
    } == {1}
    assert {get_invited_team_id(name) for name in ("\ufeffOld", "Old")} == {2}
    get_invited_team_id("\u200b", 422)
