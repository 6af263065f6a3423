from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from orchestrator.server.listening.assignment import ASSIGNMENT_TIMEOUT
from tests.support.server.fake_round import FakeListeningRound
from tests.support.server.harness import create_harness, parametrize_databases


def create_round_with_teams(harness, team_count, **options):
    """Return a fake round and the ids of its `team_count` submissions, one for each team."""
    listening_round = FakeListeningRound(harness, **options)
    return listening_round, [
        listening_round.add_submission(f"Team {index}", 3) for index in range(team_count)
    ]


def filter_clips(rated_items):
    """Return `rated_items` without the attention checks."""
    return [item for item in rated_items if item]


@settings(max_examples=3)
@given(st.lists(st.tuples(st.sampled_from("abcd"), st.integers(0, 7)), max_size=6))
def test_all_submissions_are_rated_equally_for_any_sequence_of_rating_sessions(
    tmp_path_factory, rating_sessions
):
    with create_harness(tmp_path_factory.mktemp("data"), "sqlite") as harness:
        listening_round, submission_ids = create_round_with_teams(harness, 3, dialogues=5)
        listening_round.plan_test(dialogues=3, ratings_per_clip=2)
        rated_clips = {name: [] for name in "abcd"}
        for name, max_items in [*rating_sessions, *((name, 100) for name in rated_clips)]:
            rated_clips[name] += filter_clips(listening_round.rate_clips(name, max_items=max_items))
            counts_by_submission = Counter(submission_id for submission_id, _ in rated_clips[name])
            assert (
                max(counts_by_submission[submission_id] for submission_id in submission_ids)
                - min(counts_by_submission[submission_id] for submission_id in submission_ids)
                <= 1
            )
    rating_counts = Counter(clip for rater_clips in rated_clips.values() for clip in rater_clips)
    samples = {sample for _, sample in rating_counts}
    assert len(samples) == 3
    assert rating_counts == {
        (submission_id, sample): 2 for submission_id in submission_ids for sample in samples
    }
    assert all(len(rater_clips) == len(set(rater_clips)) for rater_clips in rated_clips.values())


def test_clip_order_is_random_and_there_is_one_attention_check_per_ten_clips(harness):
    listening_round, _ = create_round_with_teams(harness, 2, dialogues=20)
    listening_round.plan_test()
    rated_clips = listening_round.rate_clips("one")
    assert rated_clips.count(None) == 4
    assert None in rated_clips[:3]
    assert len({submission_id for submission_id, _ in filter_clips(rated_clips)[::2]}) == 2
    assert [sample for _, sample in filter_clips(rated_clips)[::2]] != listening_round.samples


@parametrize_databases
def test_items_of_an_inactive_rater_are_reassigned_after_the_timeout(harness):
    listening_round, _ = create_round_with_teams(harness, 2, dialogues=1)
    listening_round.plan_test()
    listening_round.rate_clips("gone", max_items=0)
    assert listening_round.rate_clips("late") == []
    harness.advance_clock(seconds=ASSIGNMENT_TIMEOUT.total_seconds())
    assert len(filter_clips(listening_round.rate_clips("late"))) == 2
    assert listening_round.rate_clips("gone") == []


def test_a_listening_test_can_close_after_it_is_reduced_to_its_completed_dialogues(harness):
    listening_round, _ = create_round_with_teams(harness, 1, dialogues=20)
    listening_round.plan_test()
    listening_round.plan_test(
        dialogues=len(filter_clips(listening_round.rate_clips("one", max_items=6)))
    )
    listening_round.run_action("close")


def test_a_rater_is_assigned_only_clips_in_their_language(harness):
    listening_round, _ = create_round_with_teams(harness, 1, dialogues=2, languages=("en", "zh"))
    listening_round.plan_test()
    listening_round.invite_rater("one", "zh")
    assert {sample for _, sample in filter_clips(listening_round.rate_clips("one"))} == {
        "zh/0",
        "zh/1",
    }
    assert "fewer than 1 ratings: 2." in listening_round.run_action("close", 409)["detail"]


def test_a_submission_that_is_silent_in_the_selected_dialogues_adds_a_dialogue_for_all(harness):
    listening_round = FakeListeningRound(harness, dialogues=40)
    never_silent_id = listening_round.add_submission("Fluent", 3)
    mostly_silent_id = listening_round.add_submission(
        "Shy", 3, silent_samples=listening_round.samples[1:]
    )
    listening_round.add_submission("Mute", 3, silent_samples=listening_round.samples)
    listening_round.plan_test(dialogues=1)
    rated_clips = filter_clips(listening_round.rate_clips("one"))
    assert {(mostly_silent_id, "en/0"), (never_silent_id, "en/0")} <= set(rated_clips)
    assert len(rated_clips) <= 3


@parametrize_databases
def test_excluding_a_rater_releases_their_clips_and_is_reversible_and_audited(harness):
    listening_round, [submission_id] = create_round_with_teams(harness, 1, dialogues=2)
    listening_round.plan_test()
    listening_round.rate_clips("harsh", lambda item: 1, max_items=2)
    listening_round.rate_clips("harsh", lambda item: 1)
    listening_round.exclude_rater("harsh")
    listening_round.run_action("close", 409)
    listening_round.complete_test({submission_id: 5})
    assert listening_round.get_leaderboard_rows() == [(1, "Team 0", (3 + 5) / 2, "listeners")]
    listening_round.exclude_rater("rater 1", 409)
    listening_round.run_action("reopen")
    listening_round.call_api("DELETE", f"/raters/{listening_round.raters['harsh'][0]}/exclusion")
    listening_round.run_jobs()
    listening_round.complete_test({})
    assert listening_round.get_leaderboard_rows() == [
        (1, "Team 0", (3 + (5 + 1) / 2) / 2, "listeners")
    ]
    actions = [event["action"] for event in harness.call_api("organiser", "GET", "/audit")]
    assert [action for action in actions if "clude" in action or "reinstate" in action] == [
        "rater.reinstate",
        "rater.exclude",
    ]


def test_a_rater_name_can_be_reused_after_revocation_and_keeps_its_ratings(harness):
    listening_round, _ = create_round_with_teams(harness, 1, dialogues=2)
    listening_round.plan_test(ratings_per_clip=2)
    listening_round.rate_clips("One")
    listening_round.call_api("POST", "/raters", {"name": "one", "language": "en"}, 409)
    harness.call_api(
        "organiser", "POST", f"/users/{listening_round.raters['One'][1].user_id}/revoke"
    )
    listening_round.invite_rater("one")
    assert listening_round.rate_clips("one") == []
    team_user_id = harness.call_api("Team 0", "GET", "/me")["id"]
    listening_round.call_api("POST", "/raters", {"user_id": team_user_id, "language": "en"}, 422)


def test_the_status_flags_a_careless_rater_and_a_rater_who_favours_a_team(harness):
    listening_round = FakeListeningRound(harness, dialogues=6)
    true_scores = {
        listening_round.add_submission(team, score): score
        for team, score in (("A", 2), ("B", 3), ("C", 4))
    }
    listening_round.plan_test(ratings_per_clip=4)

    def get_fair_score(item):
        return 1 if item.is_check else true_scores[item.clip.submission_id]

    listening_round.rate_clips("fair", get_fair_score)
    listening_round.rate_clips("also fair", get_fair_score)
    listening_round.rate_clips("careless", lambda item: 3)
    listening_round.rate_clips(
        "friend", lambda item: {2: 4}.get(get_fair_score(item), get_fair_score(item))
    )
    anomalies_by_rater = {
        rater["name"]: rater["oddities"] for rater in listening_round.call_api("GET")["raters"]
    }
    assert anomalies_by_rater["careless"][:2] == [
        "Failed 2 of 2 attention checks",
        "Gives every clip the same scores",
    ]
    assert "Rates A +1.5 relative to other submissions" in anomalies_by_rater["friend"]
    for name in ("careless", "friend"):
        listening_round.exclude_rater(name)
    status = listening_round.call_api("GET")
    assert [rater["oddities"] for rater in status["raters"][:2]] == [[], []]
    assert status["languages"] == {"en": {"clips": 18, "ratings": 36, "needed": 72}}
    agreement_values = [
        status["agreement"][0][name] for name in ("alpha", "judge_by_clip", "judge_by_entry")
    ]
    assert agreement_values == pytest.approx([1, 1, 1])
