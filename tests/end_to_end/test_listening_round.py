"""A test of a HumDial Track I round from uploads to the final leaderboard.

It uses real Docker, a fake judge endpoint, and scripted raters in Chromium.
"""

import io
import json
import re
from contextlib import ExitStack

import pytest
import soundfile
from playwright.sync_api import expect

from duplex_sim.audio import read_audio
from scoring.suites.humdial_emotion import SUITE
from scoring.suites.humdial_emotion.formula import DIMENSIONS
from tests.support.browser import click_and_confirm, click_button, open_browser_page
from tests.support.dialogues import create_judge_handler
from tests.support.endpoints import serve_fake_endpoint
from tests.support.images.builder import build_image
from tests.support.paths import AGENTS_DIRECTORY
from tests.support.server.api_client import ApiClient, export_image_archive
from tests.support.server.fake_round import LISTENING_ROUND_SPEC, LISTENING_TEST_PATH
from tests.support.server.processes import run_server_process
from tests.support.simulation import create_speech_pcm
from tests.support.waiting import wait_until

pytestmark = [pytest.mark.browser, pytest.mark.docker]

REPLY_DURATIONS_S = {"Crimson": 0.3, "Cobalt": 0.4}
"""The duration of each team's reply, which the scripted raters use to identify the team."""
KEYSTROKES_BY_DURATION_S = {0.5: ["22", "12", "32"], 0.6: ["55", "45", "35"]}
"""The keystrokes of each of the three raters, by the clip's duration including its padding.

The first digit rates the tone of voice, and the second rates the audio quality.
"""
EXPECTED_FINAL_SCORES = {
    "Cobalt": 0.5 * 3 + 0.25 * (5 + 4 + 3) / 3 + 0.25 * 5,
    "Crimson": 0.5 * 5 + 0.25 * (2 + 1 + 3) / 3 + 0.25 * 2,
}


def build_archive(team):
    """Build an agent image that appends `team` to its replies, and return its archive."""
    mandarin_byte_counts = [2 * len(read_audio(path)) for path in SUITE.example.glob("zh/*/*.opus")]
    files = {
        "agent.py": (AGENTS_DIRECTORY / "listening_agent.py").read_text(),
        "answer.pcm": create_speech_pcm(REPLY_DURATIONS_S[team]),
        "mandarin.json": json.dumps(mandarin_byte_counts),
    }
    dockerfile = f'ARG BASE\nFROM $BASE\nCOPY . /\nCMD ["python", "/agent.py", "{team}"]'
    return export_image_archive(build_image(dockerfile, files))


def answer_judge_request(request):
    """Answer a judge request with the grade 5 for the team Crimson, and 3 for any other."""
    grade = 5 if b"Crimson" in request.body else 3
    return create_judge_handler(dict.fromkeys(DIMENSIONS, grade))(request)


def enrol_rater(console, page, name):
    """Invite the rater `name`, accept the invitation, and return the new user's id.

    `console` is the organiser's browser page, and `page` is the rater's.
    """
    invitation_form = console.locator("form", has_text="Invite a rater")
    invitation_form.get_by_label("Rater's name").fill(name)
    click_button(invitation_form, "Invite the rater")
    expect(console.locator("#invitation")).to_contain_text(name)
    page.goto(console.locator("#invitation code").inner_text())
    click_button(page, "Accept the invitation")
    page.get_by_role("link", name="Start listening").click()
    return page.request.get("/api/me").json()["id"]


def rate_one_clip_per_page(pages):
    """Rate one clip in each of `pages`, using only the keyboard.

    The pages play their clips concurrently, since playback takes real time.
    """
    durations_s = []
    for page in pages:
        expect(page.locator("#play")).to_be_focused()
        page.keyboard.press("5")
        assert page.locator("input:checked, input:enabled").count() == 0
        with page.expect_response("**/play") as response_info:
            page.keyboard.press("Space")
        durations_s.append(
            round(soundfile.info(io.BytesIO(response_info.value.body())).duration, 2)
        )
    for rater_index, (page, duration_s) in enumerate(zip(pages, durations_s, strict=True)):
        expect(page.locator("input").first).to_be_focused()
        assert not any(team in page.content() for team in REPLY_DURATIONS_S)
        page.keyboard.type(
            KEYSTROKES_BY_DURATION_S[duration_s][rater_index]
            if duration_s in KEYSTROKES_BY_DURATION_S
            else "31"
        )
        page.keyboard.press("Enter")
    for page in pages:
        expect(page.locator("#message")).to_have_text(re.compile("Saved|已保存"))


def test_three_raters_turn_a_provisional_leaderboard_into_a_final_one(browser, tmp_path):
    with ExitStack() as stack:
        judge = stack.enter_context(serve_fake_endpoint(answer_judge_request))
        with run_server_process(tmp_path / "data") as server:
            organiser = ApiClient(server, server.token)
            round_fields = {"id": "dev", "visibility": "public", "resources": {"gpus": 0}}
            organiser.create_challenge(
                LISTENING_ROUND_SPEC
                | round_fields
                | {"judge": {"url": judge.url, "model": "marker"}}
            )
            submission_ids = [
                organiser.invite_team(team).submit_archive(build_archive(team))
                for team in REPLY_DURATIONS_S
            ]
            console, *rater_pages = (
                stack.enter_context(open_browser_page(browser, server.url)) for _ in "1234"
            )
            console.request.post("/api/session", data={"secret": server.token})
            assert [
                organiser.wait_for_submission(submission_id)["score"]
                for submission_id in submission_ids
            ] == [None, None]
            console.goto("/rounds/dev")
            expect(console.locator("#score-source")).to_contain_text("Provisional")
            expect(console.locator("tbody .name bdi")).to_have_text(["Crimson", "Cobalt"])

            console.get_by_role("link", name="Listening test").click()
            console.get_by_role("spinbutton", name="Dialogues").fill("1")
            click_button(console, "Start the test")
            expect(console.locator("#state")).to_contain_text("0 of 6 ratings")
            for rater_index, page in enumerate(rater_pages):
                user_id = enrol_rater(console, page, f"Rater {rater_index}")
                organiser.post(f"{LISTENING_TEST_PATH}/raters", user_id=user_id, language="zh")
            for _ in range(2):
                rate_one_clip_per_page(rater_pages)

        with run_server_process(tmp_path / "data") as organiser.server:
            url = organiser.server.url
            for page in rater_pages:
                page.goto(f"{url}/listen")
                expect(page.locator("#progress")).to_have_text("2 rated, at most 4 remaining")
            for _ in range(4):
                rate_one_clip_per_page(rater_pages)
            for page in rater_pages:
                expect(page.locator("#no-items")).to_contain_text("You have rated 6 clips")
            status = organiser.get(LISTENING_TEST_PATH)
            assert [(rater["checks"], rater["failed_checks"]) for rater in status["raters"]] == [
                (1, 0)
            ] * 6

            console.goto(f"{url}/console{LISTENING_TEST_PATH}")
            click_and_confirm(console, console, "Close the test")
            expect(console.locator("#state")).to_contain_text(
                "The ratings are complete", timeout=240_000
            )
            console.get_by_role("link", name="Leaderboard").click()
            expect(console.locator("tbody .name bdi")).to_have_text(list(EXPECTED_FINAL_SCORES))
            expect(console.locator("tbody .ranking-metric")).to_contain_text(["3.75", "3.50"])

            organiser.post("/rounds/dev/actions/rescore")
            wait_until(
                lambda: not organiser.get("/rounds/dev/leaderboard")["rescoring"],
                timeout_s=240,
                interval_s=0.25,
            )
            assert [
                organiser.get_submission(submission_id)["message"]
                for submission_id in submission_ids
            ] == [None, None]
            standings = organiser.get("/rounds/dev/leaderboard")["standings"]
            assert {row["team"]: row["score"] for row in standings} == pytest.approx(
                EXPECTED_FINAL_SCORES
            )
