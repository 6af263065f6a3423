"""Tests of the pages in Chromium. The server is real, and the tests complete its jobs directly."""

from contextlib import ExitStack
from datetime import UTC, datetime

import pytest
from playwright.sync_api import expect

from orchestrator.server.model.settings import ServerSettings
from orchestrator.server.services.uploads import CHUNK_BYTES
from orchestrator.server.store import Store
from orchestrator.worker import garbage_collection
from tests.support.browser import (
    BROWSER_TIMEOUT_MS,
    INSPECT_PAGE_SCRIPT,
    click_and_confirm,
    click_button,
    open_browser_page,
)
from tests.support.images.archives import SyntheticImage, create_docker_archive
from tests.support.server.harness import IMAGE_REFERENCE, WORKER_SETTINGS, ServerHarness
from tests.support.server.pages import (
    ALLOWED_CALLERS_BY_PAGE,
    INJECTED_MARKUP,
    populate_text_fields,
)
from tests.support.server.processes import run_server_process

pytestmark = pytest.mark.browser

LONG_MARKUP = INJECTED_MARKUP + "W" * 50
expect.set_options(timeout=BROWSER_TIMEOUT_MS)


def trigger_poll(page):
    """Make `page` poll the server now, as it does when its tab becomes visible again."""
    page.evaluate("document.dispatchEvent(new Event('visibilitychange'))")


@pytest.fixture(scope="module")
def harness(tmp_path_factory):
    """Yield a server harness that all tests share. Each test creates its own round."""
    harness = ServerHarness(Store(ServerSettings(tmp_path_factory.mktemp("pages") / "data")))
    harness.store.clock = lambda: datetime.now(UTC)
    with harness.client:
        populate_text_fields(harness, LONG_MARKUP, "Red")
        harness.complete_jobs()
        harness.create_scored_submission(LONG_MARKUP, 60)
        yield harness
    harness.store.engine.dispose()


@pytest.fixture(scope="module")
def server(harness):
    with run_server_process(harness.store.data_directory, "--no-worker") as server:
        yield server


@pytest.fixture
def open_page_as(browser, server, harness):
    """Yield a function that opens `path` in a new browser context, logged in as `caller_name`."""

    def open_page(caller_name, path, **options):
        page = exit_stack.enter_context(open_browser_page(browser, server.url, **options))
        if caller_name:
            assert page.request.post(
                "/api/session", data={"secret": harness.get_token(caller_name)}
            ).ok
        page.goto(path)
        return page

    with ExitStack() as exit_stack:
        yield open_page


def test_every_page_fits_phone_width_labels_its_fields_and_escapes_markup(open_page_as):
    team_paths = [
        path
        for path, allowed_callers in ALLOWED_CALLERS_BY_PAGE.items()
        if "Red" in allowed_callers
    ]
    organiser_paths = [
        "/rounds/dev/entries",
        *(path for path in ALLOWED_CALLERS_BY_PAGE if path not in team_paths),
    ]
    for caller_name, paths in (("Red", team_paths), ("organiser", organiser_paths)):
        page = open_page_as(caller_name, "about:blank", viewport={"width": 375, "height": 700})
        for path in paths:
            assert page.goto(path).ok
            assert page.evaluate(INSPECT_PAGE_SCRIPT) == {
                "width": 375,
                "unlabelled": 0,
                "images": 0,
            }, path


def test_keyboard_user_logs_in_reaches_requested_page_and_manages_tokens(open_page_as, harness):
    page = open_page_as(None, "/account")
    for key in ("Tab", "Enter", "Tab"):
        page.keyboard.press(key)
    expect(page.get_by_label("Token")).to_be_focused()
    page.keyboard.insert_text("wrong")
    page.keyboard.press("Enter")
    expect(page.locator("output")).to_contain_text("That token is unknown")
    page.keyboard.press("Control+A")
    page.keyboard.insert_text(harness.get_token("ops"))
    page.keyboard.press("Enter")
    page.wait_for_url("**/account")
    page.get_by_label("Label").fill("laptop")
    page.keyboard.press("Enter")
    expect(page.locator("#new-token")).to_be_focused()
    auth_headers = {"Authorization": f"Bearer {page.locator('#new-token code').first.inner_text()}"}
    harness.call_api(None, "GET", "/me", headers=auth_headers)
    row = page.get_by_role("row", name="laptop")
    click_and_confirm(page, row, "Revoke")
    expect(row).to_have_count(0)
    harness.call_api(None, "GET", "/me", status=401, headers=auth_headers)
    click_button(page, "Log out")
    expect(page.get_by_role("link", name="Log in")).to_be_visible()


def test_invitation_is_consumed_by_accepting_and_not_by_opening_its_link(open_page_as, server):
    console = open_page_as("organiser", "/console/people")
    console.get_by_label("Team name").fill("Green")
    click_button(console, "Invite the team")
    expect(console.get_by_role("row", name="Green")).to_contain_text("Invited")
    link = console.locator("#invitation code").inner_text()
    console.get_by_label("Find a user").fill("gree")
    click_button(console, "Find")
    expect(console.locator("#users tbody tr")).to_have_count(1)
    console.goto(link)
    page = open_page_as(None, link)
    click_button(page, "Accept the invitation")
    expect(page.get_by_role("link", name="Account of Green")).to_be_visible()
    expect(page.locator("#new-token")).to_contain_text(f"arena login {server.url}")
    assert "#" not in page.url
    click_button(console, "Accept the invitation")
    expect(console.locator("output")).to_contain_text("used up")


def test_saving_a_round_changes_only_the_edited_fields(open_page_as, harness):
    judge = {"url": "http://judge.invalid/v1", "model": "m", "concurrency": 3}
    settings_without_fields = {
        "seed": 7,
        "delay_anchors": [0.5, 2],
        "timing": "recorded",
        "judge": judge,
    }
    harness.open_round(
        "edited",
        **settings_without_fields,
        resources={"restarts": 9},
        deadline="2999-01-01 23:59 AoE",
    )

    def get_round_spec():
        return harness.call_api("organiser", "GET", "/rounds/edited")["organiser"]["spec"]

    def save_round(expected_message):
        click_button(page, "Save the round")
        expect(page.locator("#settings output")).to_contain_text(expected_message)
        expect(page.locator("[aria-busy]")).to_have_count(0)

    original_spec = get_round_spec()
    page = open_page_as(
        "organiser", "/console/rounds/edited", timezone_id="Asia/Tokyo", locale="en-GB"
    )
    page.get_by_label("Round title").fill("Spring")
    save_round("Saved.")
    assert get_round_spec() == original_spec | {"title": "Spring"}
    page.get_by_label("Opens").fill("tomorrow")
    save_round("give a date, a time and a zone")
    page.get_by_label("Opens").clear()
    page.get_by_text("Scoring, limits and sources").click()
    page.get_by_label("Judge's URL").clear()
    page.get_by_label("Judge's model").clear()
    save_round("Saved.")
    assert get_round_spec() == original_spec | {"title": "Spring", "judge": None}
    harness.apply_round(**get_round_spec() | {"title": "Summer"})
    save_round("Someone has saved the round edited since you opened it")
    assert get_round_spec()["title"] == "Summer"

    page.goto("/rounds/edited")
    expect(page.locator("#about")).to_contain_text("2 Jan 2999, 20:59")
    expect(page.locator("#about")).to_contain_text("2999-01-02 11:59:00 UTC")
    harness.complete_jobs()


def test_new_round_form_rejects_existing_id_and_yaml_form_loads_a_file(open_page_as, harness):
    page = open_page_as("organiser", "/console/challenges/cup")
    page.get_by_text("Add a round").click()
    for round_id, is_valid in (("dev", False), ("dev-2", True)):
        page.get_by_label("Round id").fill(round_id)
        assert page.get_by_label("Round id").evaluate("(field) => field.validity.valid") == is_valid
    page.get_by_text("Edit the challenge as YAML").click()
    text = "id: second\ntitle: From a file"
    file = {"name": "a.yaml", "mimeType": "text/yaml", "buffer": text.encode()}
    page.get_by_label("Open a file").set_input_files(file)
    expect(page.locator("#yaml")).to_have_value(text)
    click_button(page, "Apply the YAML")
    expect(page.get_by_role("heading", name="From a file")).to_be_visible()


def test_publishing_requires_confirmation_and_team_can_be_disqualified(open_page_as, harness):
    harness.open_round("closed", visibility="hidden")
    harness.create_scored_submission("Red", 70, "closed")
    page = open_page_as("organiser", "/console/rounds/closed")
    # Playwright dismisses a confirmation dialog that has no handler.
    click_button(page, "Publish")
    click_button(page, "Freeze")
    expect(page.get_by_role("button", name="Unfreeze")).to_be_visible()
    assert harness.get_leaderboard(round_id="closed")["hidden"]
    click_and_confirm(page, page, "Publish")
    expect(page.get_by_role("button", name="Unpublish")).to_be_visible()
    page.locator("select[name=team]").select_option(label="Red")
    page.get_by_label("Reason").fill("Used the test set")
    click_and_confirm(page, page, "Disqualify the team")
    expect(page.locator("#disqualified")).to_contain_text("Used the test set")
    assert harness.get_standings(round_id="closed") == []
    click_button(page, "Reinstate")
    expect(page.locator("#disqualified")).to_contain_text("No team is disqualified.")
    assert harness.get_standings(round_id="closed") == [("Red", 70)]


def test_polling_updates_page_and_preserves_focus_and_typed_text(open_page_as, harness):
    harness.open_round("live")
    first_submission_id = harness.submit_reference("Red", "live")
    page = open_page_as("organiser", "/rounds/live/entries")
    card = page.locator(f"#submission-{first_submission_id}")
    card.locator("summary").click()
    card.get_by_label("Reason").fill("Half a")
    harness.create_scored_submission("Blue", 64.5, "live")
    expect(page.locator("article").first).to_contain_text("Blue")
    expect(card).to_contain_text("64.5")
    page.keyboard.insert_text(" thought")
    page.keyboard.press("Enter")
    expect(card).to_contain_text("Disqualified: Half a thought")
    assert page.evaluate("document.activeElement.id") == "submissions"
    page.route("**/entries", lambda route: route.abort())
    trigger_poll(page)
    expect(page.locator("#refresh-error")).to_contain_text("cannot be reached")


def test_a_team_submits_a_reference_chooses_it_and_cancels_it(open_page_as, harness):
    harness.open_round("heat", quota={"per_day": 1})
    harness.open_round("last", entries_from="heat")
    page = open_page_as("Red", "/rounds/heat/entries")
    page.get_by_label("Reference").fill(IMAGE_REFERENCE)
    click_button(page, "Submit the reference")
    expect(page.locator("#submit")).to_contain_text("has used its daily quota of 1")
    expect(page.locator("#upload")).to_be_hidden()
    click_button(page, "Choose for the final")
    expect(page.locator(".badge.chosen")).to_be_visible()
    click_and_confirm(page, page, "Cancel")
    expect(page.locator("article")).to_contain_text("Cancelled by its team.")
    expect(page.locator("#upload")).to_be_visible()


def test_an_upload_retries_and_resumes_with_the_chunks_that_differ(open_page_as, harness, tmp_path):
    harness.open_round("uploads")
    content, file = (
        create_docker_archive(SyntheticImage(size=2 * CHUNK_BYTES)),
        tmp_path / "agent.tar",
    )
    # The server has part of an earlier build of the same size. Only its second chunk still matches.
    upload_request = {"filename": file.name, "size": len(content)}
    upload = harness.call_api("Red", "POST", "/rounds/uploads/uploads", upload_request)
    harness.put_chunk("Red", upload, 0, bytes(CHUNK_BYTES))
    harness.put_chunk("Red", upload, 1, content[CHUNK_BYTES : 2 * CHUNK_BYTES])
    file.write_bytes(content)
    page, sent_chunk_numbers = open_page_as("Red", "/rounds/uploads/entries"), []

    def abort_last_chunk_once(route):
        sent_chunk_numbers.append(number := route.request.url.rpartition("/")[2])
        (
            route.abort
            if (number, sent_chunk_numbers.count(number)) == ("2", 1)
            else route.continue_
        )()

    # The route stays for the whole test, because Playwright can miss a request as a route expires.
    page.route("**/chunks/*", abort_last_chunk_once)
    page.get_by_label("Image archive").set_input_files(file)
    click_button(page, "Upload and submit")
    expect(page.locator("#upload output")).to_contain_text("was received.")
    expect(page.locator("#upload")).to_contain_text("the server already had 8.4 MB")
    assert sorted(sent_chunk_numbers) == ["0", "2", "2"]
    assert harness.read_uploaded_archive(upload) == content

    file.write_bytes(create_docker_archive(SyntheticImage("arm64")))
    page.get_by_label("Image archive").set_input_files(file)
    click_button(page, "Upload and submit")
    expect(page.locator("#upload output")).to_contain_text("--platform linux/amd64")

    page.add_init_script("delete Crypto.prototype.subtle")
    page.reload()
    expect(page.locator("#upload output")).to_contain_text("Open this site over HTTPS")
    harness.complete_jobs()


def test_pages_report_unavailable_docker_engine_as_reason_for_waiting(
    open_page_as, harness, tmp_path, monkeypatch
):
    monkeypatch.setenv("DOCKER_HOST", f"unix://{tmp_path}/absent")
    harness.open_round("waiting")
    submission_id = harness.submit_reference("Red", "waiting")
    harness.register_worker(
        problem=garbage_collection.collect_docker_garbage(harness.store, WORKER_SETTINGS)
    )
    page = open_page_as("Red", f"/submissions/{submission_id}")
    expect(page.locator("#submission")).to_contain_text("No Docker engine is answering")
    assert "No Docker engine is answering" in harness.send_request("ops", "GET", "/jobs").text
    harness.post_submission_action(submission_id, "cancel")
