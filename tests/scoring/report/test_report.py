"""Tests that open the report from disk in a real browser."""

import json

import pytest

from scoring.common.enums import Timing
from scoring.report import write_report
from scoring.results import read_results
from scoring.settings import PlaybackSettings, Scoring
from scoring.suites import get_suite
from tests.support.datasets import load_demo_dataset
from tests.support.dialogues import simulate_dialogue_run
from tests.support.simulation import create_reference_agent_factory, create_speech_pcm, simulate_run

pytestmark = pytest.mark.browser

INJECTED_MARKUP = "</script><img src=x onerror='document.title=1'><!--"


@pytest.fixture(scope="module")
def run_directory(tmp_path_factory):
    directory, playback = (
        tmp_path_factory.mktemp("run"),
        PlaybackSettings(timing=Timing.RECORDED, end_early=False),
    )
    simulate_run(
        load_demo_dataset(),
        create_reference_agent_factory(),
        directory,
        playback,
        Scoring(both_rules=True),
    )
    return directory


@pytest.fixture
def page(browser):
    context = browser.new_context(offline=True)
    page, errors = context.new_page(), []
    page.on("pageerror", lambda error: errors.append(error))
    page.on("console", lambda message: message.type == "error" and errors.append(message.text))
    page.on(
        "request",
        lambda request: request.url.startswith(("file:", "data:")) or errors.append(request.url),
    )
    yield page
    context.close()
    assert errors == []


def test_the_report_shows_scores_plots_and_sample_timelines(page, run_directory):
    result, _ = read_results(run_directory)
    page.goto((run_directory / "report.html").as_uri())
    assert f"{result.metrics['final']:.1f}" in page.inner_text(".cards")
    assert page.locator("#plots figure").count() == 3
    page.select_option("[name=scenario]", "negation")
    sample = page.locator("article").first
    assert page.locator("article").count() == 2
    assert "Yielded, then responded." in sample.inner_text()
    for selector in ("rect.request", "rect.event", "rect.agent", "line.clear", "line.latency"):
        assert sample.locator(selector).count() >= 1


def test_clicking_a_timeline_plays_the_recording_from_there(page, run_directory):
    page.goto((run_directory / "report.html").as_uri())
    page.locator(".timeline svg").first.click()
    audio = page.locator("audio").first
    audio.evaluate("audio => new Promise(done => audio.addEventListener('timeupdate', done))")
    position_s, length_s = audio.evaluate("audio => [audio.currentTime, audio.duration]")
    assert length_s == pytest.approx(read_results(run_directory)[1][0]["session_s"], abs=0.05)
    assert position_s > 0.45 * length_s


def test_the_filter_lists_samples_whose_verdicts_differ_between_rule_sets(page, run_directory):
    result, rows = read_results(run_directory)
    rows[3]["other_rules"]["success"] = not rows[3]["success"]
    changed_ids = [row["id"] for row in rows if row["success"] != row["other_rules"]["success"]]
    write_report(run_directory / "changed", result, rows)
    page.goto((run_directory / "changed/report.html").as_uri())
    page.click("#show-changed")
    assert page.locator("article header code").all_inner_texts() == changed_ids
    assert "Under humdial-2026" in page.inner_text("article")


def test_5000_samples_are_paginated_and_their_text_is_escaped(page, run_directory, tmp_path):
    result, rows = read_results(run_directory)
    result.provenance.agent = INJECTED_MARKUP
    many_rows = [
        rows[index % 20] | {"id": f"{index}{INJECTED_MARKUP}", "transcript": INJECTED_MARKUP}
        for index in range(5000)
    ]
    write_report(tmp_path, result, iter(many_rows))
    page.goto((tmp_path / "report.html").as_uri())
    page.click("#next")
    page.get_by_text("21 to 40 of 5000", exact=True).wait_for()
    assert (tmp_path / "report.html").stat().st_size < len(json.dumps(many_rows)) / 4
    assert page.evaluate("document.querySelectorAll('*').length") < 5000
    page.fill("[name=search]", "4999<")
    assert page.locator("article header code").all_inner_texts() == [f"4999{INJECTED_MARKUP}"]
    assert page.inner_text("h1") == INJECTED_MARKUP
    assert page.locator("img").count() == 0


def test_the_report_fits_a_phone_viewport(page, run_directory):
    page.set_viewport_size({"width": 375, "height": 700})
    page.goto((run_directory / "report.html").as_uri())
    assert page.evaluate("document.documentElement.scrollWidth") <= 375


def test_a_dialogue_shows_its_turns_as_text_and_plays_one_reply(page, tmp_path):
    example = get_suite("humdial-emotion").example
    _, rows = simulate_dialogue_run(
        example, lambda *_: (INJECTED_MARKUP, create_speech_pcm(0.5)), tmp_path
    )
    page.goto((tmp_path / "report.html").as_uri())
    assert "–" not in page.inner_text(".cards")
    assert "Failures" not in page.inner_text("[name=show]")
    page.fill("[name=search]", "whole trip")
    assert page.locator("article").count() == 1
    assert page.inner_text("article").count(INJECTED_MARKUP) == 3
    start_s, end_s = rows["en/empathy/en_T3_1"]["turns"][1]["reply_s"]
    audio = page.locator("audio").element_handle()
    audio.evaluate("audio => { audio.onplaying = () => (audio.startedAtS ??= audio.currentTime) }")
    page.get_by_label("Play reply 2").click()
    page.wait_for_function("audio => audio.paused && audio.startedAtS !== undefined", arg=audio)
    assert audio.evaluate("audio => audio.startedAtS") >= start_s - 0.01
    assert audio.evaluate("audio => audio.currentTime") >= end_s
    assert not audio.evaluate("audio => audio.ended")
