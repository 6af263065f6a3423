"""Tests of the organiser's listening page and CLI commands.

They use a real server without a worker, and run its jobs in the test process.
"""

import csv
import json
from datetime import UTC, datetime

import openpyxl
import pytest
from playwright.sync_api import expect

from orchestrator.server.model.settings import ServerSettings
from orchestrator.server.store import Store
from tests.support.browser import INSPECT_PAGE_SCRIPT, click_button, open_browser_page
from tests.support.emotion_suite import answer_judge_request
from tests.support.endpoints import serve_fake_endpoint
from tests.support.server.fake_round import LISTENING_TEST_PATH, create_audit_request, create_rating
from tests.support.server.harness import ServerHarness
from tests.support.server.pages import INJECTED_MARKUP
from tests.support.server.processes import run_server_process
from tests.support.server.recorded_round import RecordedListeningRound

pytestmark = pytest.mark.browser


@pytest.fixture(scope="module")
def listening_round(tmp_path_factory):
    """Yield a round that the tests share. Each of them must leave its listening test open."""
    directory = tmp_path_factory.mktemp("consoles")
    harness = ServerHarness(Store(ServerSettings(directory / "data")))
    harness.store.clock = lambda: datetime.now(UTC)
    with harness.client, serve_fake_endpoint(answer_judge_request) as judge:
        listening_round = RecordedListeningRound(harness, judge, directory)
        listening_round.submission_ids = [
            listening_round.add_submission(team, 1) for team in ("Red", INJECTED_MARKUP)
        ]
        with run_server_process(
            harness.store.data_directory, "--no-worker"
        ) as listening_round.server:
            listening_round.server.token = harness.get_token("organiser")
            yield listening_round
    harness.store.engine.dispose()


@pytest.fixture
def console(browser, listening_round):
    with open_browser_page(
        browser, listening_round.server.url, viewport={"width": 375, "height": 700}
    ) as page:
        page.request.post("/api/session", data={"secret": listening_round.server.token})
        yield page


def test_external_ratings_reach_the_leaderboard_through_the_cli(listening_round, arena, tmp_path):
    arena.log_in_as_organiser(listening_round.server)

    def run_listening_command(command, *arguments, **options):
        return arena.run("round", "listening", command, "dev", *arguments, **options)

    assert "Provisional: listener ratings" in arena.run("round", "board", "dev").out
    run_listening_command(
        "plan",
        "--entry",
        listening_round.submission_ids[0],
        "--dialogues",
        1,
        "--ratings-per-clip",
        1,
    )
    assert "/join#arena_invitation_" in run_listening_command("invite", "zh", "Vendor").out
    run_listening_command("clips", "--out", tmp_path / "clips")
    ratings_path = tmp_path / "clips" / "ratings.csv"
    with ratings_path.open(encoding="utf-8-sig", newline="") as file:
        rows = list(csv.DictReader(file))
    assert {path.stem for path in ratings_path.parent.glob("*.wav")} == {
        row["clip"] for row in rows
    }
    assert "contains no ratings" in run_listening_command("import", ratings_path, status=2).err
    workbook = openpyxl.Workbook()
    workbook.active.append(list(rows[0]))
    for row in rows:
        workbook.active.append(list((row | {"rater": "Vendor"} | create_rating(2)).values()))
    workbook.save(tmp_path / "rated.xlsx")
    assert "2 added" in run_listening_command("import", tmp_path / "rated.xlsx").out
    assert (
        "may hold ratings"
        in run_listening_command("clips", "--out", ratings_path.parent, status=2).err
    )
    run_listening_command("exclude", 1, "--reason", "Too quick")
    assert "fewer than 1 ratings: 1." in run_listening_command("close", status=2).err
    run_listening_command("reinstate", 1)
    run_listening_command("close")
    listening_round.run_jobs()
    leaderboard_output = " ".join(arena.run("round", "board", "dev").out.split())
    assert (
        f"1 Red {listening_round.submission_ids[0]} {0.2 * 3 + 0.2 * 5 + 0.1 * 4 + 0.5 * 2:.2f}"
        in leaderboard_output
    )
    assert "(not rated)" in leaderboard_output
    run_listening_command("export", "--out", tmp_path / "all.xlsx")
    assert openpyxl.load_workbook(tmp_path / "all.xlsx").active.max_row == 3
    (tmp_path / "audit.json").write_text(create_audit_request("marker")["text"])
    arena.run("round", "judge-audit", "dev", tmp_path / "audit.json")
    assert "It reads only the words." in run_listening_command("reopen").out
    arena.run("round", "judge-audit", "dev", "--remove")
    listening_round.run_jobs()


def test_the_console_can_shortlist_import_ratings_exclude_a_rater_and_attach_an_audit(
    listening_round, console
):
    def select_file(label, text):
        file = {"name": "file", "mimeType": "text/plain", "buffer": text.encode()}
        console.get_by_label(label).first.set_input_files(file)

    console.goto(f"/console{LISTENING_TEST_PATH}")
    console.get_by_label("Red", exact=True).uncheck()
    console.get_by_label(INJECTED_MARKUP).check()
    console.locator("#shortlist > form button").click()
    expect(console.locator("#shortlist > form output")).to_have_text("Saved.")
    assert [
        candidate["shortlisted"] for candidate in listening_round.call_api("GET")["entries"]
    ] == [False, True]
    console.get_by_text("Or shortlist the best teams").click()
    console.get_by_label("Down to rank").fill("1")
    with console.expect_navigation():
        click_button(console, "Shortlist them")
    assert [
        (candidate["rank"], candidate["shortlisted"])
        for candidate in listening_round.call_api("GET")["entries"]
    ] == [(1, True)] * 2
    header = ";".join(["clip", "rater", *create_rating(0)])
    clip_id = listening_round.call_api("GET", "/clips")[-1]["id"]
    select_file("Ratings made elsewhere", f"{header}\n{clip_id};<img src=x>;3,5;4")
    click_button(console, "Import the ratings")
    expect(console.locator("#imported")).to_contain_text("1 added")
    row = console.locator("#raters tr", has_text="<img src=x>")
    row.get_by_text("Exclude", exact=True).click()
    row.get_by_label("Reason").fill(INJECTED_MARKUP)
    click_button(row, "Exclude this rater")
    expect(row).to_contain_text("Excluded")
    select_file("audit.json", text := create_audit_request("marker", INJECTED_MARKUP)["text"])
    expect(console.locator("#audit-text")).to_have_value(text)
    click_button(console, "Attach the audit")
    expect(console.locator("#judge-audit")).to_contain_text(INJECTED_MARKUP)
    expected_layout = {"width": 375, "unlabelled": 0, "images": 0}
    assert console.evaluate(INSPECT_PAGE_SCRIPT) == expected_layout
    console.request.post(
        "/api/session", data={"secret": listening_round.invite_rater("On a phone")}
    )
    console.goto("/listen")
    expect(console.locator("#dialogue li").first).to_be_visible()
    assert console.evaluate(INSPECT_PAGE_SCRIPT) == expected_layout


def test_the_round_form_preserves_and_edits_suite_options_and_the_gpu_product(
    listening_round, console
):
    options = {"weights": {"reasoning": 0.5}, "stand_in": False}
    resources = {"gpus": 0, "gpu_product": "Another-GPU"}
    listening_round.apply_spec(id="edited", options=options, resources=resources, stress="white=10")

    def get_spec():
        return listening_round.harness.call_api("organiser", "GET", "/rounds/edited")["organiser"][
            "spec"
        ]

    def save_round(expected_message):
        click_button(console, "Save the round")
        expect(console.locator("#settings output")).to_contain_text(expected_message)
        expect(console.locator("[aria-busy]")).to_have_count(0)

    original_spec = get_spec()
    console.goto("/console/rounds/edited")
    save_round("Saved.")
    assert get_spec() == original_spec
    console.get_by_text("Scoring, limits and sources").click()
    field = console.get_by_label("The suite's options")
    assert field.input_value().split("\n")[:2] == [
        f"{name}={json.dumps(value)}" for name, value in options.items()
    ]
    field.fill(field.input_value() + "judged_turn")
    save_round("not of the form NAME=VALUE")
    field.fill(field.input_value() + " = last")
    console.get_by_label("GPU model").fill("A-third")
    save_round("Saved.")
    assert get_spec()["options"] == options | {"stand_in": "false", "judged_turn": "last"}
    assert get_spec()["resources"] == original_spec["resources"] | {"gpu_product": "A-third"}
