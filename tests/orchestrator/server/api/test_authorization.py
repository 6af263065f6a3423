"""Tests of which roles can call each route, and of which data each caller receives."""

import re

import pytest
from fastapi.routing import iter_route_contexts

from orchestrator.server.api.authorization import AccessRule
from orchestrator.server.store.tables import Submission
from tests.support.server.harness import AGENT_TEXT, parametrize_databases

CALLER_NAMES_BY_ROLE = {
    None: None,
    "organiser": "organiser",
    "team": "Red",
    "rater": "rater",
    "ops": "ops",
}
ALL_ROLES = set(CALLER_NAMES_BY_ROLE)
AUTHENTICATED = ALL_ROLES - {None}
SUBMITTERS, OPERATORS, ORGANISERS = {"team", "organiser"}, {"ops", "organiser"}, {"organiser"}
ALLOWED_ROLES_BY_ROUTE = {
    "GET /healthz": ALL_ROLES,
    "GET /livez": ALL_ROLES,
    "GET /openapi.json": ALL_ROLES,
    "GET /api/me": AUTHENTICATED,
    "GET /api/users": ORGANISERS,
    "POST /api/users/{user_id}/revoke": ORGANISERS,
    "POST /api/invitations": ORGANISERS,
    "POST /api/invitations/accept": ALL_ROLES,
    "GET /api/tokens": AUTHENTICATED,
    "POST /api/tokens": AUTHENTICATED,
    "DELETE /api/tokens/{token_id}": AUTHENTICATED,
    "POST /api/session": ALL_ROLES,
    "DELETE /api/session": AUTHENTICATED,
    "GET /api/challenges": ALL_ROLES,
    "POST /api/challenges": ORGANISERS,
    "POST /api/challenges/yaml": ORGANISERS,
    "GET /api/rounds/{round_id}": ALL_ROLES,
    "POST /api/rounds/{round_id}/actions/{action}": ORGANISERS,
    "PUT /api/rounds/{round_id}/disqualified-teams/{team_id}": ORGANISERS,
    "DELETE /api/rounds/{round_id}/disqualified-teams/{team_id}": ORGANISERS,
    "GET /api/rounds/{round_id}/leaderboard": ALL_ROLES,
    "GET /api/rounds/{round_id}/leaderboard.csv": ALL_ROLES,
    "GET /api/rounds/{round_id}/listening": ORGANISERS,
    "PUT /api/rounds/{round_id}/listening": ORGANISERS,
    "POST /api/rounds/{round_id}/listening/actions/{action}": ORGANISERS,
    "POST /api/rounds/{round_id}/listening/raters": ORGANISERS,
    "PUT /api/rounds/{round_id}/listening/raters/{rater_id}/exclusion": ORGANISERS,
    "DELETE /api/rounds/{round_id}/listening/raters/{rater_id}/exclusion": ORGANISERS,
    "GET /api/rounds/{round_id}/listening/ratings": ORGANISERS,
    "POST /api/rounds/{round_id}/listening/ratings": ORGANISERS,
    "GET /api/rounds/{round_id}/listening/clips": ORGANISERS,
    "GET /api/rounds/{round_id}/listening/clips/{clip_id}": ORGANISERS,
    "PUT /api/rounds/{round_id}/judge-audit": ORGANISERS,
    "DELETE /api/rounds/{round_id}/judge-audit": ORGANISERS,
    "POST /api/listening/next": {"rater"},
    "GET /api/listening/items/{item_id}/turns/{number}": {"rater"},
    "POST /api/listening/items/{item_id}/play": {"rater"},
    "PUT /api/listening/items/{item_id}": {"rater"},
    "GET /listen": {"rater"},
    "GET /console/rounds/{round_id}/listening": ORGANISERS,
    "GET /api/jobs": OPERATORS,
    "GET /api/audit": ORGANISERS,
    "POST /api/rounds/{round_id}/uploads": SUBMITTERS,
    "PUT /api/uploads/{upload_id}/chunks/{number}": SUBMITTERS,
    "POST /api/rounds/{round_id}/submissions": SUBMITTERS,
    "GET /api/submissions": SUBMITTERS,
    "GET /api/submissions/{submission_id}": SUBMITTERS,
    "GET /api/submissions/{submission_id}/logs": SUBMITTERS,
    "GET /api/submissions/{submission_id}/files/{name:path}": SUBMITTERS,
    "POST /api/submissions/{submission_id}/cancel": SUBMITTERS,
    "POST /api/submissions/{submission_id}/choose": SUBMITTERS,
    "POST /api/submissions/{submission_id}/actions/{action}": ORGANISERS,
    "PUT /api/submissions/{submission_id}/disqualification": ORGANISERS,
    "DELETE /api/submissions/{submission_id}/disqualification": ORGANISERS,
}
RESULT_FILES = [
    "report.html",
    "result.json",
    "samples.jsonl",
    "recordings/a-1.flac",
    "logs/agent-1.log",
]


def get_routes(app):
    """Return the routes of `app` by "METHOD path", and assert that there is no mount.

    A mount has no methods and cannot declare an access rule.
    """
    routes = list(iter_route_contexts(app.routes))
    assert all(route.methods for route in routes)
    return {f"{method} {route.path}": route for route in routes for method in route.methods}


def list_access_rules(dependant):
    """Return the access rules in the FastAPI dependency tree `dependant`."""
    direct_rules = [dependant.call] if isinstance(dependant.call, AccessRule) else []
    return direct_rules + [
        rule for child in dependant.dependencies for rule in list_access_rules(child)
    ]


def write_result_files(harness, submission_id, names=RESULT_FILES):
    with harness.store.begin_read() as tx:
        result_directory = (
            harness.store.data_directory / tx.get_row(Submission, submission_id).result_folder
        )
    for name in names:
        (result_directory / name).parent.mkdir(parents=True, exist_ok=True)
        (result_directory / name).write_text(AGENT_TEXT)


def fetch_all_get_routes(harness, caller_name, submission_id):
    """Return the concatenated response bodies of all GET routes as `caller_name` receives them."""
    path_values = {"round_id": "dev", "submission_id": submission_id, "challenge_id": "cup"}
    paths = [
        re.sub(r"\{(.*?)\}", lambda match: str(path_values.get(match[1], 1)), name[4:])
        for name in get_routes(harness.app)
        if name.startswith("GET /") and "openapi" not in name
    ]
    return "".join(harness.send_request(caller_name, "GET", path).text for path in paths)


def test_every_route_has_one_access_rule_and_every_api_route_has_expected_roles(harness):
    routes = get_routes(harness.app)
    assert [
        name for name, route in routes.items() if len(list_access_rules(route.dependant)) != 1
    ] == []
    assert (
        {name for name in routes if " /api/" in name} <= set(ALLOWED_ROLES_BY_ROUTE) <= set(routes)
    )


@pytest.mark.parametrize("role", CALLER_NAMES_BY_ROLE)
def test_every_route_accepts_only_its_allowed_roles(harness, role, monkeypatch):
    monkeypatch.setattr("orchestrator.server.app.MAX_INVALID_SECRETS_PER_MINUTE", 1000)
    unexpected_statuses = {}
    for name, route in get_routes(harness.app).items():
        allowed_roles = ALLOWED_ROLES_BY_ROUTE.get(name) or set(
            list_access_rules(route.dependant)[0].roles
        )
        method, path = re.sub(r"\{.*?\}", "999", name).split()
        response = harness.send_request(CALLER_NAMES_BY_ROLE[role], method, path)
        is_login_redirect = response.is_redirect and "login" in response.headers["location"]
        is_denied = response.status_code in (401, 403) or is_login_redirect
        if response.is_server_error or is_denied == (role in allowed_roles):
            unexpected_statuses[name] = response.status_code
    assert unexpected_statuses == {}


@parametrize_databases
def test_team_cannot_read_or_change_resources_of_other_teams_or_baselines(harness):
    harness.open_round()
    other_submission_ids = [
        harness.create_scored_submission("Red", 50),
        harness.create_scored_submission("organiser", 40),
        harness.submit_reference("Red"),
    ]
    write_result_files(harness, other_submission_ids[0])
    for submission_id in other_submission_ids:
        for path in ("", "/logs", "/files/report.html"):
            harness.call_api("Blue", "GET", f"/submissions/{submission_id}{path}", status=404)
        for action in ("cancel", "choose"):
            harness.post_submission_action(submission_id, action, "Blue", 404)
    red_team_id = harness.call_api("Red", "GET", "/me")["team_id"]
    assert harness.call_api("Blue", "GET", "/submissions", params={"team_id": red_team_id}) == []
    assert [
        submission["id"] for submission in harness.call_api("Red", "GET", "/submissions")
    ] == other_submission_ids[::-2]
    for owner in ("Red", "organiser"):
        upload = harness.begin_upload(owner, b"abc")
        assert harness.begin_upload("Blue", b"abc")["id"] != upload["id"]
        harness.put_chunk("Blue", upload, 0, b"abc", 404)
        harness.submit_upload("Blue", upload, 404)
    token_id = harness.call_api("Red", "GET", "/tokens")[0]["id"]
    harness.call_api("Blue", "DELETE", f"/tokens/{token_id}", status=404)


def test_submission_after_freeze_is_visible_only_to_its_team(harness):
    harness.open_round()
    harness.post_round_action("freeze")
    submission_id = harness.create_scored_submission("Red", 73.2, name="our secret idea")
    for caller_name in ("Red", "Blue", None):
        response_text = fetch_all_get_routes(harness, caller_name, submission_id)
        visibility_results = {
            secret in response_text for secret in ("73.2", "our secret idea", AGENT_TEXT)
        }
        assert visibility_results == {caller_name == "Red"}


def test_only_organisers_see_dataset_location_and_judge_url(harness):
    harness.open_round(judge={"url": "http://judge.invalid/v1", "model": "m"})
    for caller_name in CALLER_NAMES_BY_ROLE.values():
        for path in ("/api/challenges", "/api/rounds/dev"):
            text = harness.send_request(caller_name, "GET", path).text
            assert ("judge.invalid" in text) == ('"demo"' in text) == (caller_name == "organiser")


def test_public_round_serves_a_team_only_its_own_result_files(harness):
    harness.open_round()
    submission_id = harness.create_scored_submission("Red", 50)
    write_result_files(harness, submission_id, [*RESULT_FILES, "run.json"])
    files_path = f"/api/submissions/{submission_id}/files"
    assert {
        harness.send_request("Red", "GET", f"{files_path}/{name}").text for name in RESULT_FILES
    } == {AGENT_TEXT}
    assert (
        harness.call_api("Red", "GET", f"/submissions/{submission_id}/logs")[0]["text"]
        == AGENT_TEXT
    )
    assert harness.get_submission(submission_id, "Red")["fault_messages"] == {"crashed": AGENT_TEXT}
    for name in ("run.json", "logs/%2E%2E/run.json", "%2E%2E/%2E%2E/%2E%2E/arena.db", "a%00"):
        assert harness.send_request("Red", "GET", f"{files_path}/{name}").status_code == 404


@pytest.mark.parametrize("published", [False, True])
def test_hidden_round_withholds_agent_output_and_shows_scores_only_after_publication(
    harness, published
):
    harness.open_round(visibility="hidden")
    submission_id = harness.create_scored_submission("Red", 73.2)
    write_result_files(harness, submission_id)
    if published:
        harness.post_round_action("publish")
    for path in ("logs", *(f"files/{name}" for name in RESULT_FILES)):
        harness.call_api("Red", "GET", f"/submissions/{submission_id}/{path}", status=403)
        assert (
            AGENT_TEXT
            in harness.send_request(
                "organiser", "GET", f"/api/submissions/{submission_id}/{path}"
            ).text
        )
    # The organiser requests the leaderboard first, so that a leak through the cache would show.
    assert harness.get_standings("organiser") == [("Red", 73.2)]
    for caller_name in (None, "Red", "ops"):
        response_text = fetch_all_get_routes(harness, caller_name, submission_id)
        assert AGENT_TEXT not in response_text
        assert ("73.2" in response_text) == published
    assert harness.get_submission(submission_id, "Red")["statuses"] is None


def test_rescoring_in_hidden_round_is_not_observable_by_the_team(harness):
    harness.open_round(visibility="hidden")
    submission_id = harness.create_scored_submission("Red", 70)
    harness.submit_reference("Red")

    def get_team_responses():
        listed_submission = harness.call_api("Red", "GET", "/submissions")[-1]
        return (
            listed_submission,
            harness.get_submission(submission_id, "Red"),
            harness.post_submission_action(submission_id, "cancel", "Red", 409),
        )

    responses_before = get_team_responses()
    assert harness.post_submission_action(submission_id, "rescore")["state"] == "scoring"
    assert get_team_responses() == responses_before
