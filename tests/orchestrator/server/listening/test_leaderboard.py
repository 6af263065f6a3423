import pytest

from orchestrator.server.model.enums import JobKind
from orchestrator.server.queue.leases import JobOutcome
from tests.support.server.fake_round import (
    DATASET_CHECK_PAYLOAD,
    JUDGE_SETTINGS,
    LISTENING_ROUND_SPEC,
    METRICS,
    FakeListeningRound,
    create_audit_request,
    create_rating,
)
from tests.support.server.harness import create_check_result, parametrize_databases
from tests.support.server.pages import INJECTED_MARKUP, extract_text, fetch_page

PROVISIONAL_ROWS = [(1, "Red", 4, "provisional"), (2, "Blue", 3, "provisional")]
FINAL_ROWS = [(1, "Blue", 4, "listeners"), (2, "Red", 3, "listeners")]


def create_planned_round(harness, **spec):
    """Return a round with a planned listening test, and the rating to give each submission.

    The ratings reverse the provisional order.
    """
    listening_round = FakeListeningRound(harness, dialogues=2, **spec)
    scores_by_submission = {
        listening_round.add_submission("Red", 4): 2,
        listening_round.add_submission("Blue", 3): 5,
    }
    listening_round.plan_test()
    return listening_round, scores_by_submission


@parametrize_databases
def test_the_leaderboard_is_provisional_until_all_shortlisted_submissions_are_rescored(harness):
    listening_round, scores_by_submission = create_planned_round(harness)
    listening_round.rate_clips("one", lambda item: scores_by_submission[item.clip.submission_id])
    assert listening_round.get_leaderboard_rows() == PROVISIONAL_ROWS
    assert [row["tie_group"] for row in harness.get_leaderboard()["standings"]] == [1, 2]
    assert listening_round.run_action("close")["state"] == "scoring"
    listening_round.run_jobs(max_jobs=1)
    assert listening_round.get_leaderboard_rows() == PROVISIONAL_ROWS
    assert [row["metrics"]["final"] for row in harness.get_leaderboard()["standings"]] == [
        None,
        None,
    ]
    assert "Provisional. The human ratings are not complete" in extract_text(
        fetch_page(harness, None, "/rounds/dev")
    )
    assert (
        ",provisional,"
        in fetch_page(harness, None, "/api/rounds/dev/leaderboard.csv").splitlines()[1]
    )
    listening_round.run_jobs()
    assert (listening_round.get_leaderboard_rows(), listening_round.call_api("GET")["state"]) == (
        FINAL_ROWS,
        "closed",
    )


@parametrize_databases
def test_a_team_outside_the_shortlist_has_no_rank_and_the_rated_submission_counts(harness):
    listening_round = FakeListeningRound(harness, dialogues=1)
    for team, provisional_score in (("Red", 2), ("Grey", 1), ("Green", 2)):
        listening_round.add_submission(team, provisional_score)
    scores_by_submission = {
        listening_round.add_submission("Red", 4): 1,
        listening_round.add_submission("organiser", 1): 3,
    }
    listening_round.plan_test(top=1)
    listening_round.complete_test(scores_by_submission)
    listening_round.add_submission("Red", 5)
    assert listening_round.get_leaderboard_rows() == [
        (1, "Red", 2.5, "listeners"),
        (None, "organiser", 2, "listeners"),
        (None, "Green", None, "unrated"),
        (None, "Grey", None, "unrated"),
    ]


def test_a_listening_test_cannot_close_until_the_shortlist_considers_a_late_submission(harness):
    listening_round, scores_by_submission = create_planned_round(harness)
    listening_round.rate_clips("one")
    late_submission_id = harness.submit_reference("Green")
    assert (
        f"not finished: {late_submission_id}." in listening_round.run_action("close", 409)["detail"]
    )
    listening_round.provisional_scores[late_submission_id] = 1
    listening_round.silent_samples[late_submission_id] = ()
    listening_round.run_jobs()
    assert (
        f"omits these submissions: {late_submission_id}."
        in listening_round.run_action("close", 409)["detail"]
    )
    listening_round.plan_test(entries=list(scores_by_submission))
    listening_round.run_action("close")


def test_the_shortlist_must_be_selected_again_if_its_provisional_scores_change(harness):
    listening_round, (_, blue_id) = create_planned_round(harness)
    listening_round.plan_test(top=1)
    listening_round.rate_clips("one")
    listening_round.provisional_scores[blue_id] = 5
    harness.post_submission_action(blue_id, "rerun")
    listening_round.run_jobs()
    assert (
        f"omits these submissions: {blue_id}." in listening_round.run_action("close", 409)["detail"]
    )


def test_closing_and_reopening_do_not_show_a_team_whether_it_was_shortlisted(harness):
    listening_round, scores_by_submission = create_planned_round(harness, visibility="hidden")
    listening_round.plan_test(top=1)
    listening_round.rate_clips("one")
    for action in ("close", "reopen"):
        listening_round.run_action(action)
        assert [
            harness.get_submission(submission_id)["state"] for submission_id in scores_by_submission
        ] == ["scoring"] * 2
        listening_round.run_jobs()


def test_a_submission_whose_rescore_with_ratings_was_cancelled_is_reported(harness):
    listening_round, (red_id, _) = create_planned_round(harness)
    listening_round.rate_clips("one")
    assert listening_round.run_action("close")["obstacles"] == []
    harness.post_submission_action(red_id, "cancel")
    listening_round.run_jobs()
    assert listening_round.call_api("GET")["obstacles"][0].endswith(
        f"Rescore these submissions: {red_id}."
    )
    harness.post_submission_action(red_id, "rescore")
    listening_round.run_jobs()
    assert listening_round.call_api("GET")["state"] == "closed"


def test_a_final_score_that_gives_listeners_no_weight_is_not_provisional(harness):
    FakeListeningRound(harness, options={"weights": create_rating(0)}).add_submission("Red", 4)
    assert (harness.get_leaderboard()["metric"], harness.get_leaderboard()["is_provisional"]) == (
        "final",
        False,
    )


def test_a_disqualified_submission_needs_no_ratings_and_is_unrated_when_reinstated(harness):
    listening_round, scores_by_submission = create_planned_round(harness)
    disqualification_path = "/rounds/dev/disqualified-teams/1"
    harness.call_api("organiser", "PUT", disqualification_path, {"reason": "Rule 2"})
    listening_round.complete_test(scores_by_submission)
    harness.call_api("organiser", "DELETE", disqualification_path)
    assert listening_round.get_leaderboard_rows() == [FINAL_ROWS[0], (None, "Red", None, "unrated")]
    assert (
        "Reopen the test and select the shortlist again"
        in listening_round.call_api("GET")["obstacles"][0]
    )


def test_a_rescore_keeps_the_ratings_and_a_rerun_invalidates_those_of_its_submission(harness):
    listening_round, scores_by_submission = create_planned_round(harness)
    red_id, blue_id = scores_by_submission
    listening_round.complete_test(scores_by_submission)
    harness.post_round_action("rescore")
    listening_round.run_jobs()
    harness.post_submission_action(red_id, "rerun")
    harness.post_submission_action(red_id, "cancel")
    assert listening_round.get_leaderboard_rows() == FINAL_ROWS
    harness.post_submission_action(red_id, "rerun")
    listening_round.run_jobs(max_jobs=4)
    assert (listening_round.get_leaderboard_rows(), listening_round.call_api("GET")["state"]) == (
        PROVISIONAL_ROWS,
        "open",
    )
    assert harness.get_submission(blue_id, "Blue")["score"] is None
    listening_round.run_jobs()
    assert {clip[0] for clip in listening_round.rate_clips("rater 0", lambda item: 4) if clip} == {
        red_id
    }
    listening_round.complete_test({})
    assert listening_round.get_leaderboard_rows() == [
        (1, "Red", 4, "listeners"),
        (1, "Blue", 4, "listeners"),
    ]


def test_changing_the_judged_turn_invalidates_the_ratings_until_it_is_reverted(harness):
    listening_round, scores_by_submission = create_planned_round(harness)
    listening_round.complete_test(scores_by_submission)
    listening_round.apply_spec(options={"judged_turn": "last"})
    listening_round.run_jobs()
    assert listening_round.get_leaderboard_rows() == PROVISIONAL_ROWS
    assert listening_round.call_api("GET")["languages"]["en"]["ratings"] == 0
    listening_round.apply_spec()
    listening_round.run_jobs()
    listening_round.complete_test({})
    assert listening_round.get_leaderboard_rows() == FINAL_ROWS


def test_a_frozen_leaderboard_stays_provisional_until_it_is_published(harness):
    listening_round, scores_by_submission = create_planned_round(harness)
    harness.post_round_action("freeze")
    listening_round.complete_test(scores_by_submission)
    assert (
        listening_round.get_leaderboard_rows(),
        harness.get_leaderboard()["is_provisional"],
    ) == (
        PROVISIONAL_ROWS,
        True,
    )
    assert listening_round.get_leaderboard_rows("organiser") == FINAL_ROWS
    harness.post_round_action("publish")
    assert listening_round.get_leaderboard_rows() == FINAL_ROWS


def test_a_final_round_takes_the_best_submission_of_each_team_by_provisional_score(harness):
    listening_round = FakeListeningRound(harness)
    assert harness.call_api(None, "GET", "/rounds/dev")["mode"] == "turns"
    best_submission_id = [
        listening_round.add_submission("Red", provisional_score) for provisional_score in (2, 4, 3)
    ][1]
    assert harness.get_standings(fields=["submission_id"]) == [(best_submission_id,)]
    harness.apply_round("final", entries_from="dev", **LISTENING_ROUND_SPEC)
    harness.finish_job(
        harness.claim_job(JobKind.CHECK),
        JobOutcome("done", result=create_check_result(**DATASET_CHECK_PAYLOAD, metrics=METRICS)),
    )
    harness.post_round_action("carry-over", "final")
    assert len(harness.call_api("organiser", "GET", "/submissions?round_id=final")) == 1


def test_a_fallback_judge_is_shown_with_its_audit_until_listener_ratings_replace_it(harness):
    listening_round, scores_by_submission = create_planned_round(
        harness, options={"stand_in": True}
    )
    listening_round.add_submission("Green", 5)
    assert listening_round.get_leaderboard_rows()[:2] == [
        (1, "Green", 3, "stand_in"),
        (2, "Red", 2.5, "stand_in"),
    ]
    page = extract_text(fetch_page(harness, None, "/rounds/dev"))
    assert "come from the model marker , not from people. This judge has no audit" in page
    path = "/rounds/dev/judge-audit"
    harness.call_api("organiser", "PUT", path, create_audit_request("another"), 422)
    harness.call_api("organiser", "PUT", path, create_audit_request("marker", INJECTED_MARKUP))
    page = fetch_page(harness, None, "/rounds/dev")
    assert INJECTED_MARKUP not in page
    assert "Pointwise accuracy 50.0 (45.0 to 55.0)" in extract_text(page)
    listening_round.plan_test(entries=list(scores_by_submission))
    listening_round.complete_test(scores_by_submission)
    assert listening_round.get_leaderboard_rows() == [*FINAL_ROWS, (None, "Green", None, "unrated")]
    assert harness.get_leaderboard()["standings"][2]["metrics"]["final"] is None
    listening_round.run_action("reopen")
    assert {kind for *_, kind in listening_round.get_leaderboard_rows()} == {"provisional"}
    listening_round.apply_spec(
        options={"stand_in": True}, judge=JUDGE_SETTINGS | {"model": "newer"}
    )
    listening_round.run_jobs()
    assert (harness.get_leaderboard()["stand_in"], harness.get_leaderboard()["judge_audit"]) == (
        "newer",
        None,
    )


@pytest.mark.parametrize(
    ("suite", "expected"), [(LISTENING_ROUND_SPEC, (None, "marker")), ({}, ("arena", "timing"))]
)
def test_a_round_reports_rules_and_a_timing_judge_only_if_its_suite_has_them(
    harness, suite, expected
):
    [round_] = harness.apply_round(**suite)["rounds"]
    assert (round_["rules"], round_["judge"]) == expected
    harness.call_api("organiser", "GET", "/rounds/dev/listening", status=200 if suite else 409)
