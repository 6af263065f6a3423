"""Tests of the HTML of the pages, which need no browser."""

import html
import re
from urllib.parse import quote

import pytest

from orchestrator.server.model.challenge_file import parse_challenge
from orchestrator.server.model.enums import JobKind
from orchestrator.server.queue.leases import JobOutcome
from orchestrator.server.store.tables import Round, Submission
from orchestrator.server.web import console, leaderboard
from orchestrator.server.web.console import EVENTS_PER_PAGE
from orchestrator.server.web.rendering import format_approximate_duration
from tests.support.server.harness import AGENT_TEXT, parametrize_databases
from tests.support.server.pages import (
    ALLOWED_CALLERS_BY_PAGE,
    INJECTED_MARKUP,
    extract_text,
    fetch_page,
    populate_text_fields,
    write_agent_log,
)


def fetch_leaderboard_rows(harness, caller_name=None, query=""):
    """Return the text of each row of the leaderboard of the round "dev"."""
    text = fetch_page(harness, caller_name, f"/rounds/dev{query}")
    return [
        extract_text(row) for row in re.findall('<tr id="leaderboard-row.*?</tr>', text, re.DOTALL)
    ]


@parametrize_databases
def test_each_page_checks_roles_and_redirects_anonymous_callers_to_login(harness):
    populate_text_fields(harness, "words", "Red")
    for path, allowed_callers in ALLOWED_CALLERS_BY_PAGE.items():
        for caller_name in ALLOWED_CALLERS_BY_PAGE["/"]:
            expected = 200 if caller_name in allowed_callers else 403 if caller_name else 303
            assert harness.send_request(caller_name, "GET", path).status_code == expected, (
                caller_name,
                path,
            )
    assert not set(ALLOWED_CALLERS_BY_PAGE) & set(
        harness.send_request(None, "GET", "/openapi.json").json()["paths"]
    )


def test_markup_is_escaped_on_every_page(harness):
    populate_text_fields(harness, INJECTED_MARKUP, INJECTED_MARKUP)
    for path, allowed_callers in ALLOWED_CALLERS_BY_PAGE.items():
        for caller_name in {"Red", "organiser"} & allowed_callers:
            text = fetch_page(
                harness, INJECTED_MARKUP if caller_name == "Red" else caller_name, path
            )
            assert "<img src=x" not in text, path
            if caller_name == "Red" or path not in ("/login", "/join", "/account", "/console/new"):
                assert "<img src=x" in html.unescape(text), path


def test_a_hidden_round_leaks_nothing_and_publishing_shows_only_scores(harness):
    harness.open_round(visibility="hidden")
    write_agent_log(harness, harness.create_scored_submission("Red", 73.2), AGENT_TEXT)

    def fetch_all_pages(*caller_names):
        return "".join(
            harness.send_request(caller_name, "GET", path).text
            for caller_name in caller_names
            for path in ALLOWED_CALLERS_BY_PAGE
        )

    # The organiser requests the pages first, so that a leak through the cache would show.
    organiser_text = fetch_all_pages("organiser")
    assert all(secret in organiser_text for secret in ("73.2", AGENT_TEXT, "report.html"))
    text_before = fetch_all_pages(None, "Red", "ops")
    assert "73.2" not in text_before
    assert "This round is hidden" in text_before
    harness.post_round_action("publish")
    text_after = fetch_all_pages(None, "Red", "ops")
    assert "73.2" in text_after
    assert AGENT_TEXT not in text_before + text_after
    assert "report.html" not in text_before + text_after


def test_leaderboard_labels_ties_baselines_and_own_team_and_is_sortable(harness):
    harness.open_round()
    harness.create_scored_submission("Red", 70, spread=10, delay_s=3)
    harness.create_scored_submission("Blue", 69, delay_s=1)
    harness.create_scored_submission("organiser", 20, name="Echo", delay_s=2)
    harness.create_scored_submission("Mute", None, delay_s=None)
    assert fetch_leaderboard_rows(harness, "Blue") == [
        "1 Red Tie A 70.0 60.0 to 80.0 3.000 s",
        "2 Blue You Tie A 69.0 69.0 to 69.0 1.000 s",
        "– Echo Baseline 20.0 20.0 to 20.0 2.000 s",
        "3 Mute – –",
    ]
    assert "You" not in "".join(fetch_leaderboard_rows(harness))
    assert (
        fetch_leaderboard_rows(harness, None, "?columns=scenarios")[0]
        == "1 Red Tie A 70.0 60.0 to 80.0 70.0"
    )
    sort_link = re.search(r'href="(\S+)">Delay<', fetch_page(harness, None, "/rounds/dev"))[1]
    rows_by_delay = fetch_leaderboard_rows(harness, None, html.unescape(sort_link))
    assert [row.split()[1] for row in rows_by_delay] == ["Blue", "Echo", "Red", "Mute"]


def test_leaderboard_pagination_keeps_sort_order_and_own_row(harness, monkeypatch):
    monkeypatch.setattr(leaderboard, "ROWS_PER_PAGE", 2)
    harness.open_round()
    for score, team in enumerate("EDCBA"):
        harness.create_scored_submission(team, score)

    def fetch_team_names(caller_name, query):
        return "".join(
            row.split()[1] for row in fetch_leaderboard_rows(harness, caller_name, query)
        )

    assert [fetch_team_names(None, f"?page={page}") for page in (1, 2, 3, 4)] == [
        "AB",
        "CD",
        "E",
        "E",
    ]
    assert [fetch_team_names("C", f"?page={page}") for page in (1, 2, 3)] == ["ABC", "CD", "CE"]
    first_page = fetch_page(harness, None, "/rounds/dev?sort=final&ascending=true")
    assert (
        fetch_team_names(None, html.unescape(re.search(r'href="(\S+)">Next', first_page)[1]))
        == "CB"
    )


@parametrize_databases
def test_user_search_matches_user_and_team_names_and_is_paginated(harness, monkeypatch):
    monkeypatch.setattr(console, "USERS_PER_PAGE", 1)
    for team, name in (("Ünal Lab", "A"), ("Other", "A 100% lab"), ("Third", "B")):
        harness.call_api("organiser", "POST", "/invitations", {"team": team, "name": name})

    def find_user_ids(query):
        """Return the ids of the listed users, following the link to each older page."""
        page = fetch_page(harness, "organiser", f"/console/people{query}")
        older_link = re.search(r'href="(\S+)">Older', page)
        return re.findall(r'id="user-(\d)', page) + (
            find_user_ids(html.unescape(older_link[1])) if older_link else []
        )

    assert find_user_ids("") == ["4", "3", "2", "1"]
    assert [find_user_ids(f"?name={quote(name)}") for name in ("LAB", "ünal", "%")] == [
        ["3", "2"],
        ["2"],
        ["3"],
    ]


@pytest.mark.parametrize(
    ("suite", "scenario", "value", "expected_text", "expected_bar"),
    [
        ("humdial-duplex", "pause", 40, "Pause 40.0 Success, 0 to 100", ["40.0", "100"]),
        ("humdial-emotion", "empathy", 4, "Empathy 4.00 Score, 1 to 5", ["3.0", "4"]),
    ],
)
def test_scenario_bar_uses_bounds_of_its_measure(
    harness, suite, scenario, value, expected_text, expected_bar
):
    harness.open_round()
    submission_id = harness.create_scored_submission("Red", 50)
    with harness.store.begin_write() as tx:
        submission = tx.get_row(Submission, submission_id)
        submission.round.dataset = submission.round.dataset | {"suite": suite}
        submission.scores = submission.scores | {"scenarios": {scenario: value}}
    page = fetch_page(harness, "Red", f"/submissions/{submission_id}")
    assert expected_text in extract_text(page)
    assert re.findall(r'(?:<progress value|max)="(.*?)"', page) == expected_bar


def test_cached_leaderboard_table_reflects_rescore_unless_frozen(harness):
    harness.open_round()
    # This wide interval keeps the axis range constant, so that cached rows can be reused.
    harness.create_scored_submission("Blue", 10, spread=80)
    submission_id = harness.create_scored_submission("Red", 70)
    assert "70.0" in fetch_leaderboard_rows(harness)[0]
    harness.post_submission_action(submission_id, "rescore")
    assert "1 submission is waiting for a rerun or a rescore" in fetch_page(
        harness, None, "/rounds/dev"
    )
    harness.complete_jobs(60)
    assert "60.0" in fetch_leaderboard_rows(harness)[0]
    harness.post_round_action("freeze")
    harness.post_submission_action(submission_id, "rescore")
    harness.complete_jobs(50)
    assert "50.0" in fetch_leaderboard_rows(harness, "organiser")[0]
    assert "60.0" in fetch_leaderboard_rows(harness)[0]
    assert "The leaderboard is frozen" in fetch_page(harness, None, "/rounds/dev")


def test_submission_shows_queue_position_and_then_progress(harness):
    harness.open_round()
    harness.register_worker()
    harness.submit_reference("Red")
    harness.complete_jobs(excluded_kind=JobKind.SHARD)
    assert "number 1 in the queue. The estimated wait is under a minute" in fetch_page(
        harness, "Red", "/entries"
    )
    harness.finish_job(harness.claim_job(JobKind.SHARD))
    assert "2 of 4 samples played" in fetch_page(harness, "Red", "/submissions/1")


def test_console_yaml_parses_to_the_stored_round(harness):
    judge = {"url": "http://judge.invalid/v1", "model": "m", "concurrency": 3}
    harness.apply_round(title="no: #1", judge=judge, seed=7, deadline="2031-01-01 23:59 AoE")
    page = fetch_page(harness, "organiser", "/console/challenges/cup")
    text = html.unescape(re.search('id="yaml".*?>(.*?)</textarea>', page, re.DOTALL)[1])
    with harness.store.begin_read() as tx:
        assert parse_challenge(text).rounds == (tx.get_row(Round, "dev").spec,)


def test_console_shows_dataset_validation_error(harness):
    assert "Create your first round" in fetch_page(harness, "organiser", "/")
    assert "Create your first round" not in fetch_page(harness, None, "/")
    harness.apply_round()
    harness.finish_job(harness.claim_job(JobKind.CHECK), JobOutcome("refused", "a.wav is silent."))
    assert "a.wav is silent." in fetch_page(harness, "organiser", "/console/rounds/dev")
    assert "a.wav" not in fetch_page(harness, "Red", "/")


def test_paging_through_the_audit_log_shows_each_event_once(harness):
    with harness.store.begin_write() as tx:
        for number in range(EVENTS_PER_PAGE + 5):
            tx.record_audit_event("test", f"subject {number}")
    first_page = fetch_page(harness, "organiser", "/console/audit")
    second_page = fetch_page(
        harness, "organiser", "/console/audit" + re.search(r'"(\?before=\d+)"', first_page)[1]
    )
    assert "?before=" not in second_page
    event_numbers = [
        int(number) for number in re.findall(r"subject (\d+)", first_page + second_page)
    ]
    assert event_numbers == list(reversed(range(EVENTS_PER_PAGE + 5)))


def test_errors_are_html_on_pages_and_json_in_the_api(harness):
    harness.open_round()
    submission_id = harness.create_scored_submission("Red", 50)
    for path, status in {
        "/nowhere": 404,
        "/rounds/other": 404,
        "/console/challenges/other": 403,
        "/static/1/absent.js": 404,
        f"/submissions/{submission_id}": 404,
        "/rounds/dev?sort=height": 422,
    }.items():
        response = harness.send_request("Blue", "GET", path)
        assert (response.status_code, response.headers["content-type"][:9]) == (status, "text/html")
    assert harness.send_request("Blue", "GET", "/api/nowhere").json() == {"detail": "Not Found"}
    invalid_headers = {"Authorization": "Bearer wrong"}
    assert harness.send_request(None, "GET", "/login", headers=invalid_headers).status_code == 401


def test_login_redirects_only_to_local_paths(harness):
    def get_redirect_path(next_path):
        return re.search(
            'data-redirect="(.*?)"', fetch_page(harness, None, f"/login?next={quote(next_path)}")
        )[1]

    assert get_redirect_path("/entries?before=3") == "/entries?before=3"
    for next_path in ("//a.invalid", "/\\a.invalid", "/\t/a.invalid", "javascript:1", "http://a"):
        assert get_redirect_path(next_path) == "/"


def test_static_file_is_cacheable_only_under_current_version(harness):
    current_path = re.search(r"/static/\w+/palette.css", fetch_page(harness, None, "/"))[0]
    for path, is_cacheable in ((current_path, True), ("/static/another/palette.css", False)):
        response = harness.send_request(None, "GET", path)
        assert "--page" in response.text
        assert ("immutable" in response.headers["Cache-Control"]) == is_cacheable


@pytest.mark.parametrize(
    ("duration_s", "expected"),
    [(59, "under a minute"), (100, "about 2 min"), (7190, "about 2 h 0 min")],
)
def test_duration_is_rounded_to_minutes(duration_s, expected):
    assert format_approximate_duration(duration_s) == expected
