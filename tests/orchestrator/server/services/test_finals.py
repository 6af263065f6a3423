"""Tests of carrying submissions over from an earlier round to a final round."""

import pytest

from orchestrator.server.model.enums import JobKind
from orchestrator.server.store.tables import Submission
from tests.support.server.harness import IMAGE_REFERENCE, parametrize_databases


@pytest.fixture(autouse=True)
def _dev_and_final_rounds(harness):
    harness.open_round()
    harness.open_round("final", entries_from="dev", visibility="hidden")


def carry_over_submissions(harness):
    """Run the carry-over and return the IDs of the final's uncancelled submissions by name."""
    harness.post_round_action("carry-over", "final")
    submissions = harness.call_api("organiser", "GET", "/submissions", params={"round_id": "final"})
    return {
        submission["name"]: submission["id"]
        for submission in submissions
        if submission["state"] != "cancelled"
    }


@parametrize_databases
def test_carry_over_uses_each_teams_chosen_submission_or_else_its_ranked_one(harness):
    for score in (60, 40):
        harness.post_submission_action(
            harness.create_scored_submission("Red", score, name=f"red {score}"), "choose", "Red"
        )
        harness.create_scored_submission("Blue", score, name=f"blue {score}")
    harness.create_scored_submission("organiser", 90)
    harness.create_scored_submission("Disqualified", 80)
    harness.call_api("organiser", "PUT", "/rounds/dev/disqualified-teams/3", {"reason": "Rule 2"})
    carried_ids_by_name = carry_over_submissions(harness)
    assert set(carried_ids_by_name) == {"red 40", "blue 60"}
    assert carry_over_submissions(harness) == carried_ids_by_name


def test_carry_over_is_blocked_by_unfinished_submissions_that_could_change_the_selection(harness):
    harness.post_submission_action(
        harness.create_scored_submission("Red", 40, name="chosen"), "choose", "Red"
    )
    harness.create_scored_submission("Blue", 40)
    unfinished_id = harness.submit_reference("Blue", name="unfinished")
    assert (
        f"finished: {unfinished_id}."
        in harness.post_round_action("carry-over", "final", 409)["detail"]
    )
    harness.complete_jobs(90)
    harness.submit_reference("Red")
    assert set(carry_over_submissions(harness)) == {"chosen", "unfinished"}


def test_carry_over_is_blocked_if_the_image_of_a_selected_submission_was_pruned(harness):
    harness.create_scored_submission("Blue", 50, name="blue")
    retained_id, pruned_id = (
        harness.create_scored_submission("Red", 40, name="kept"),
        harness.create_scored_submission("Red", 60),
    )
    with harness.store.begin_write() as tx:
        tx.get_row(Submission, pruned_id).reference = None
    assert (
        f"no longer kept: {pruned_id}."
        in harness.post_round_action("carry-over", "final", 409)["detail"]
    )
    harness.post_submission_action(retained_id, "choose", "Red")
    assert set(carry_over_submissions(harness)) == {"blue", "kept"}


def test_a_team_can_change_its_choice_after_carry_over_only_if_an_organiser_cancels_it(harness):
    other_id = harness.create_scored_submission("Red", 40, name="other")
    harness.create_scored_submission("Red", 60, name="best")
    carried_id = carry_over_submissions(harness)["best"]
    harness.call_api(
        "Red", "POST", "/rounds/final/submissions", {"reference": IMAGE_REFERENCE}, 409
    )
    harness.post_submission_action(other_id, "choose", "Red", 409)
    harness.post_submission_action(carried_id, "cancel", "Red", 409)
    harness.post_submission_action(carried_id, "cancel")
    harness.post_submission_action(other_id, "choose", "Red")
    assert set(carry_over_submissions(harness)) == {"other"}


def test_carry_over_is_blocked_until_a_submission_with_a_platform_error_is_rerun(harness):
    harness.create_scored_submission("Red", 40, name="older")
    failed_id = harness.submit_reference("Red", name="newer")
    harness.fail_all_attempts(JobKind.LOAD)
    assert "must be rerun" in harness.post_round_action("carry-over", "final", 409)["detail"]
    harness.call_api("organiser", "POST", f"/submissions/{failed_id}/actions/rerun")
    harness.complete_jobs(90)
    assert set(carry_over_submissions(harness)) == {"newer"}


def test_carry_over_is_blocked_until_the_source_rounds_deadline(harness):
    harness.apply_round(deadline="2030-03-02 00:00 UTC")
    harness.create_scored_submission("Red", 40, name="only")
    harness.post_round_action("carry-over", "final", 409)
    harness.advance_clock(days=1)
    assert set(carry_over_submissions(harness)) == {"only"}
