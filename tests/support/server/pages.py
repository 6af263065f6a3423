"""Test data and helpers for checking the HTML pages without a browser."""

import html
import re

from orchestrator.server.model.enums import JobKind
from orchestrator.server.queue.leases import JobOutcome
from orchestrator.server.store.tables import Submission

INJECTED_MARKUP = "\"'></textarea><img src=x onerror=alert(1)>"
"""Text that injects an image element into any page that does not escape it."""

ALLOWED_CALLERS_BY_PAGE = {
    "/": {None, "Red", "rater", "ops", "organiser"},
    "/login": {None, "Red", "rater", "ops", "organiser"},
    "/join": {None, "Red", "rater", "ops", "organiser"},
    "/rounds/dev": {None, "Red", "rater", "ops", "organiser"},
    "/rounds/dev?columns=scenarios": {None, "Red", "rater", "ops", "organiser"},
    "/account": {"Red", "rater", "ops", "organiser"},
    "/entries": {"Red", "organiser"},
    "/rounds/dev/entries": {"Red", "organiser"},
    "/submissions/1": {"Red", "organiser"},
    "/submissions/1/logs": {"Red", "organiser"},
    "/jobs": {"ops", "organiser"},
    "/console": {"organiser"},
    "/console/new": {"organiser"},
    "/console/challenges/cup": {"organiser"},
    "/console/rounds/dev": {"organiser"},
    "/console/people": {"organiser"},
    "/console/audit": {"organiser"},
}
"""The callers that may open each page. None is an anonymous caller, and "Red" is a team."""


def fetch_page(harness, caller_name, path):
    """Return the body of the page at `path` as `caller_name` sees it, and assert status 200."""
    response = harness.send_request(caller_name, "GET", path)
    assert response.status_code == 200, response.text
    return response.text


def extract_text(markup):
    """Return the text of `markup` without tags and with normalized whitespace."""
    return " ".join(html.unescape(re.sub("<.*?>", " ", markup)).split())


def write_agent_log(harness, submission_id, text):
    with harness.store.begin_read() as tx:
        log_directory = (
            harness.store.data_directory
            / tx.get_row(Submission, submission_id).recordings_folder
            / "logs"
        )
    log_directory.mkdir(parents=True)
    (log_directory / "agent-1.log").write_text(text)


def populate_text_fields(harness, text, team):
    """Store `text` in every field that a user or an agent controls.

    The submission with id 1 belongs to `team`.
    """
    harness.open_round(title=text)
    challenge = {"id": "cup", "title": text, "description": text}
    harness.call_api("organiser", "POST", "/challenges", challenge)
    write_agent_log(harness, harness.create_scored_submission(team, 70, name=text), text)
    harness.create_scored_submission("organiser", 40, name=text)
    disqualified_id = harness.create_scored_submission(team, 80)
    harness.call_api(
        "organiser", "PUT", f"/submissions/{disqualified_id}/disqualification", {"reason": text}
    )
    other_team_id = harness.call_api(f"{text} 2", "GET", "/me")["team_id"]
    harness.call_api(
        "organiser", "PUT", f"/rounds/dev/disqualified-teams/{other_team_id}", {"reason": text}
    )
    harness.submit_reference(team)
    harness.finish_job(harness.claim_job(JobKind.LOAD), JobOutcome("refused", text))
    harness.submit_reference("organiser", name=text)
    harness.register_worker(problem=text)
    harness.call_api(team, "POST", "/tokens", {"label": text})
