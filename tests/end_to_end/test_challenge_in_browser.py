"""A test from an empty server to a ranked leaderboard, using only Chromium and real Docker."""

import re

import pytest
from playwright.sync_api import expect

from tests.support.browser import click_button, open_browser_page
from tests.support.datasets import write_sample, write_short_dataset
from tests.support.server.api_client import build_agent_image, export_image_archive
from tests.support.server.processes import run_server_process

pytestmark = [pytest.mark.browser, pytest.mark.docker]

SCORING_TIMEOUT_MS = 240_000


def create_round(page, token, dataset):
    page.goto("/login")
    page.get_by_label("Token").fill(token)
    click_button(page, "Log in")
    page.get_by_role("link", name="Create a challenge").click()
    page.get_by_text("Scoring, limits and sources").click()
    for label, value in {
        "Challenge id": "cup",
        "Challenge title": "Cup",
        "Round id": "dev",
        "CPUs": "1",
        "Memory in GiB": "1",
    }.items():
        page.get_by_label(label).first.fill(value)
    page.get_by_role("textbox", name="Dataset").fill(str(dataset))
    page.get_by_role("combobox", name="GPU").select_option(label="None")
    visibility = page.get_by_role("combobox", name="Visibility")
    expect(visibility.locator("option:checked")).to_have_text("Hidden")
    visibility.select_option(label="Public")
    click_button(page, "Create the challenge")
    page.get_by_role("link", name="Invite the teams").click()


def prepare_submission(console, page, team, archive):
    """Invite `team`, accept the invitation, and select `archive` in the upload form.

    `console` is the organiser's browser page, and `page` is the team's.
    """
    console.get_by_label("Team name").fill(team)
    click_button(console, "Invite the team")
    expect(console.get_by_role("row", name=team)).to_be_visible()
    page.goto(console.locator("#invitation code").inner_text())
    click_button(page, "Accept the invitation")
    page.get_by_role("link", name="Go to the rounds").click()
    page.get_by_role("link", name="Submit an image").click()
    page.wait_for_load_state()
    page.get_by_label("Image archive").set_input_files(archive)


def test_two_invited_teams_upload_images_and_are_ranked(browser, tmp_path):
    dataset = write_short_dataset(tmp_path / "set", 1, length_s=3)
    write_sample(dataset / "en" / "stop" / "0000", (0, 2), length_s=5.2)
    deaf_archive, polite_archive = tmp_path / "deaf.tar", tmp_path / "polite.tar"
    for archive in (deaf_archive, polite_archive):
        archive.write_bytes(export_image_archive(build_agent_image(archive.stem)))
    with (
        run_server_process(tmp_path / "data") as server,
        open_browser_page(browser, server.url) as console,
        open_browser_page(browser, server.url) as red_page,
        open_browser_page(browser, server.url) as blue_page,
    ):
        create_round(console, server.token, dataset)
        prepare_submission(console, red_page, "Red", deaf_archive)
        click_button(red_page, "Upload and submit")
        expect(red_page.locator("#upload output")).to_contain_text("was received.")

        prepare_submission(console, blue_page, "Blue", polite_archive)
        blue_page.route(re.compile(r"chunks/[1-9]"), lambda route: route.abort())
        click_button(blue_page, "Upload and submit")
        expect(blue_page.locator(".progress-text")).to_contain_text("8.4 MB of")
        click_button(blue_page, "Pause")
        expect(blue_page.locator("#upload output")).to_contain_text("Paused.")
        blue_page.unroute_all()
        blue_page.reload()
        blue_page.get_by_label("Image archive").set_input_files(polite_archive)
        click_button(blue_page, "Upload and submit")
        expect(blue_page.locator("#upload output")).to_contain_text("was received.")
        expect(blue_page.locator(".progress-text")).to_contain_text("the server already had 8.4 MB")

        for page in (red_page, blue_page):
            expect(page.locator("article .state")).to_contain_text(
                "Done", timeout=SCORING_TIMEOUT_MS
            )
        red_page.get_by_role("link", name="Report").click()
        expect(red_page.get_by_role("heading", level=1)).to_contain_text("Red")
        console.goto("/rounds/dev")
        expect(console.locator("tbody .name bdi")).to_have_text(["Blue", "Red"])
        expect(console.locator("tbody .rank")).to_have_text(["1", "2"])
