"""Tests of the leaderboard: ranking, ties, freezing, disqualification, rescoring and CSV export."""

import csv
import io

import pytest

from orchestrator.server.model.enums import JobKind
from orchestrator.server.queue.leases import JobOutcome
from tests.support.server.harness import IMAGE_REFERENCE, create_score_result, parametrize_databases

DISQUALIFICATION = {"reason": "Broke rule 2"}
RANKING_BY_DELAY = {"metric": "delay_s", "lower_is_better": True}


def test_the_round_settings_select_the_best_or_the_latest_submission(harness):
    harness.open_round()
    for score in (40, 70, 55):
        harness.create_scored_submission("Red", score)
    assert harness.get_standings() == [("Red", 70)]
    harness.apply_round(ranking={"lower_is_better": True})
    assert harness.get_standings() == [("Red", 40)]
    harness.apply_round(counts="latest")
    assert harness.get_standings() == [("Red", 55)]


@parametrize_databases
def test_the_earliest_of_equal_scores_and_the_latest_baseline_submission_are_listed(harness):
    harness.open_round()
    first_id, _ = (
        harness.create_scored_submission("Red", 70),
        harness.create_scored_submission("Red", 70),
    )
    baseline_ids = [
        harness.create_scored_submission("organiser", score, name="Echo") for score in (60, 20)
    ]
    assert harness.get_standings(fields=("submission_id",)) == [(first_id,), (baseline_ids[1],)]


def test_the_latest_submission_is_selected_by_receipt_time_not_scoring_time(harness):
    harness.open_round(counts="latest")
    first_id = harness.create_scored_submission("Red", 70)
    harness.create_scored_submission("Red", 55)
    harness.post_submission_action(first_id, "rerun")
    harness.complete_jobs(80)
    assert harness.get_standings() == [("Red", 55)]


@parametrize_databases
def test_a_missing_score_sorts_last_in_both_directions(harness):
    harness.open_round()
    for team, score in [("None", None), ("High", 5), ("Low", -5), ("Zero", 0), ("High", None)]:
        harness.create_scored_submission(team, score, delay_s=score)
    descending_order, ascending_order = (
        ["High", "Zero", "Low", "None"],
        ["Low", "Zero", "High", "None"],
    )
    for params, expected_order in [
        ({}, descending_order),
        ({"sort": "delay_s"}, descending_order),
        ({"sort": "delay_s", "ascending": True}, ascending_order),
        ({"sort": "pause", "ascending": True}, ascending_order),
    ]:
        assert [team for team, _ in harness.get_standings(**params)] == expected_order
    harness.apply_round(ranking={"lower_is_better": True})
    assert [team for team, _ in harness.get_standings()] == ascending_order


def test_equal_scores_share_a_rank_and_a_baseline_has_no_rank(harness):
    baselines = [{"name": "Echo", "image": IMAGE_REFERENCE}]
    harness.open_round(baselines=baselines)
    harness.complete_jobs(60)
    harness.apply_round(baselines=baselines)
    assert harness.claim_job() is None
    for team, score in [("A", 70), ("B", 50), ("C", 50), ("D", 40)]:
        harness.create_scored_submission(team, score)
    expected_ranks = [("A", 1), ("Echo", None), ("B", 2), ("C", 2), ("D", 4)]
    assert harness.get_standings(fields=("team", "rank")) == expected_ranks


@parametrize_databases
def test_submissions_are_tied_if_the_paired_bootstrap_difference_is_not_significant(harness):
    harness.open_round()
    for team, score, spread in [("A", 70, 0), ("B", 69, 5), ("C", 60, 5), ("D", 59, 5)]:
        harness.create_scored_submission(team, score, spread=spread)
    # C and D differ by the same amount in every resample, so their difference is significant.
    assert harness.get_standings(fields=("rank", "tie_group")) == [(1, 1), (2, 1), (3, 2), (4, 3)]
    # The new leader E is correlated with B, so the earlier pairwise comparisons no longer apply.
    harness.create_scored_submission("E", 71, spread=5)
    assert harness.get_standings(fields=("team", "tie_group")) == list(
        zip("EABCD", [1, 1, 2, 3, 4], strict=True)
    )


@parametrize_databases
def test_only_organisers_see_updates_to_a_frozen_leaderboard_until_it_is_published(harness):
    harness.open_round()
    harness.create_scored_submission("Red", 50)
    harness.post_round_action("freeze")
    harness.create_scored_submission("Blue", 77.5)
    harness.post_round_action("freeze")
    assert harness.get_standings("organiser") == [("Blue", 77.5), ("Red", 50)]
    for actor in (None, "Red", "Blue", "ops"):
        assert harness.get_standings(actor) == [("Red", 50)]
    assert "77.5" not in harness.send_request(None, "GET", "/api/rounds/dev/leaderboard.csv").text
    harness.post_round_action("publish")
    assert harness.get_standings() == [("Blue", 77.5), ("Red", 50)]


def test_a_frozen_leaderboard_keeps_its_original_ranking_metric(harness):
    harness.open_round()
    harness.create_scored_submission("Red", 50)
    harness.post_round_action("freeze")
    harness.apply_round(ranking=RANKING_BY_DELAY)
    assert (harness.get_leaderboard()["metric"], harness.get_leaderboard()["lower_is_better"]) == (
        "final",
        False,
    )
    assert harness.get_leaderboard("organiser")["metric"] == "delay_s"


def test_unpublishing_hides_the_scores_of_a_hidden_round_again(harness):
    harness.open_round(visibility="hidden")
    submission_id = harness.create_scored_submission("Red", 50)
    for action, score in [("freeze", None), ("publish", 50), ("unpublish", None)]:
        harness.post_round_action(action)
        assert harness.get_submission(submission_id, "Red")["score"] == score
        assert harness.get_standings() == ([("Red", score)] if score else [])


@pytest.mark.parametrize("frozen", [False, True])
def test_a_disqualified_team_is_removed_from_the_leaderboard_and_sees_the_reason(harness, frozen):
    harness.open_round()
    submission_id, path = (
        harness.create_scored_submission("Red", 70),
        "/rounds/dev/disqualified-teams/1",
    )
    harness.create_scored_submission("Blue", 50)
    if frozen:
        harness.post_round_action("freeze")
    initial_ranks = harness.get_standings(fields=("team", "rank"))
    harness.call_api("organiser", "PUT", path, DISQUALIFICATION)
    assert harness.get_standings(fields=("team", "rank")) == [("Blue", 1)]
    assert (
        harness.get_submission(submission_id, "Red")["disqualified"] == DISQUALIFICATION["reason"]
    )
    assert DISQUALIFICATION["reason"] in harness.get_submission_rejection("Red")
    harness.call_api("organiser", "DELETE", path)
    assert (
        harness.get_standings(fields=("team", "rank")) == initial_ranks == [("Red", 1), ("Blue", 2)]
    )


def test_disqualifying_a_submission_ranks_the_teams_next_best_submission(harness):
    harness.open_round()
    harness.create_scored_submission("Red", 40)
    best_id = harness.create_scored_submission("Red", 70)
    assert harness.get_standings() == [("Red", 70)]
    harness.call_api(
        "organiser", "PUT", f"/submissions/{best_id}/disqualification", DISQUALIFICATION
    )
    assert harness.get_standings() == [("Red", 40)]


@pytest.mark.parametrize("action", ["rerun", "rescore"])
def test_a_result_stays_on_the_leaderboard_until_a_rerun_or_rescore_replaces_it(harness, action):
    harness.open_round()
    submission_id = harness.create_scored_submission("Red", 70)
    harness.post_submission_action(submission_id, action)
    assert (harness.get_standings(), harness.get_leaderboard()["rescoring"]) == ([("Red", 70)], 1)
    harness.post_submission_action(submission_id, "cancel", "Red", 409)
    harness.complete_jobs(30)
    assert (harness.get_standings(), harness.get_leaderboard()["rescoring"]) == ([("Red", 30)], 0)


@pytest.mark.parametrize("kind", [JobKind.SHARD, JobKind.SCORE])
def test_a_failed_rerun_keeps_the_previous_score_and_allows_rescoring(harness, kind):
    harness.open_round()
    submission_id = harness.create_scored_submission("Red", 70)
    harness.post_submission_action(submission_id, "rerun")
    harness.complete_jobs(excluded_kind=kind)
    harness.fail_all_attempts(kind)
    team_view = harness.get_submission(submission_id, "Red")
    assert (team_view["state"], team_view["score"], team_view["uses_quota"]) == ("done", 70, True)
    assert harness.post_submission_action(submission_id, "rescore")["state"] == "scoring"


@parametrize_databases
def test_a_leaderboard_never_mixes_scoring_settings_even_if_a_rescore_fails(harness):
    harness.open_round()
    harness.create_scored_submission("Red", 70)
    harness.create_scored_submission("Blue", 60)
    assert len(harness.get_standings()) == 2
    harness.apply_round(ranking=RANKING_BY_DELAY)
    assert (harness.get_standings(), harness.get_leaderboard()["rescoring"]) == ([], 2)
    harness.post_round_action("freeze", status=409)
    harness.finish_job(harness.claim_job(), JobOutcome("done", result=create_score_result(1.5)))
    harness.fail_all_attempts(JobKind.SCORE)
    assert harness.get_standings() == [("Red", 1.5)]
    harness.post_round_action("rescore")
    harness.complete_jobs(1.5)
    assert harness.get_standings() == [("Red", 1.5), ("Blue", 1.5)]


def test_a_score_computed_with_outdated_settings_is_discarded(harness):
    harness.open_round()
    harness.submit_reference("Red")
    harness.complete_jobs(excluded_kind=JobKind.SCORE)
    outdated_job = harness.claim_job()
    harness.apply_round(ranking=RANKING_BY_DELAY)
    harness.finish_job(outdated_job)
    assert harness.get_standings() == []
    harness.complete_jobs(1.5)
    assert harness.get_standings() == [("Red", 1.5)]


def test_a_failed_rescore_is_reported_on_the_leaderboard_and_blocks_publication(harness):
    harness.open_round()
    submission_id = harness.create_scored_submission("Red", 70)
    harness.apply_round(ranking=RANKING_BY_DELAY)
    harness.fail_all_attempts(JobKind.SCORE)
    assert (harness.get_standings(), harness.get_leaderboard()["rescoring"]) == ([], 1)
    assert "await rescoring" in harness.post_round_action("publish", status=409)["detail"]
    harness.post_submission_action(submission_id, "rescore")
    harness.complete_jobs(1.5)
    harness.post_round_action("publish")


def test_a_submission_with_a_platform_error_blocks_publication(harness):
    harness.open_round(visibility="hidden")
    submission_id = harness.submit_reference("Red")
    harness.fail_all_attempts(JobKind.LOAD)
    assert (
        f"could change the leaderboard: {submission_id}."
        in harness.post_round_action("publish", status=409)["detail"]
    )
    harness.post_submission_action(submission_id, "rerun")
    harness.post_round_action("publish", status=409)
    harness.call_api(
        "organiser",
        "PUT",
        f"/submissions/{submission_id}/disqualification",
        {"reason": "Duplicate"},
    )
    harness.post_round_action("publish")


def test_the_previous_run_is_rescored_if_scoring_settings_changed_during_a_cancelled_rerun(harness):
    harness.open_round()
    submission_id = harness.create_scored_submission("Red", 70)
    harness.post_submission_action(submission_id, "rerun")
    harness.apply_round(ranking=RANKING_BY_DELAY)
    assert harness.post_submission_action(submission_id, "cancel")["state"] == "scoring"
    harness.complete_jobs(1.5)
    assert harness.get_standings() == [("Red", 1.5)]


def test_changing_the_judge_model_invalidates_scores_but_changing_its_url_does_not(harness):
    harness.open_round(judge={"url": "http://a.invalid/v1", "model": "m"})
    harness.create_scored_submission("Red", 70)
    harness.apply_round(judge={"url": "http://b.invalid/v1", "model": "m", "concurrency": 2})
    assert (harness.get_standings(), harness.claim_job()) == ([("Red", 70)], None)
    harness.apply_round(judge={"url": "http://b.invalid/v1", "model": "n"})
    assert harness.get_standings() == []


def test_markup_and_formulas_in_team_names_are_exported_to_csv_as_text(harness):
    harness.open_round()
    formula_names, other_names = ["=1+1", "+1", "-1", "@SUM(A1)"], ['<b>"a", b</b>', "红队"]
    for name in formula_names + other_names:
        harness.create_scored_submission(name, -5)
    response = harness.send_request(None, "GET", "/api/rounds/dev/leaderboard.csv")
    rows = list(csv.DictReader(io.StringIO(response.content.decode("utf-8-sig"))))
    assert [row["team"] for row in rows] == [f"'{name}" for name in formula_names] + other_names
    assert {float(row["final"]) for row in rows} == {-5}
    assert response.headers["content-type"].startswith("text/csv")
    assert response.headers["x-content-type-options"] == "nosniff"
