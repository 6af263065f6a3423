"""Tests of the raters' HTTP routes, with real recordings and real scoring."""

import io
import json

import numpy as np
import pytest
import soundfile

from orchestrator.server.listening.stimuli import encode_normalized_wav
from scoring.suites import get_suite
from tests.support.emotion_suite import answer_judge_request
from tests.support.endpoints import serve_fake_endpoint
from tests.support.server.fake_round import LISTENING_TEST_PATH, create_rating
from tests.support.server.harness import BUCKET_BACKEND, create_harness
from tests.support.server.recorded_round import (
    CLIP_PADDING_S,
    REPLY_DURATION_S,
    RecordedListeningRound,
)

VOLUME_BY_TEAM = {"Crimson": 1.0, "Cobalt": 0.25}
PADDED_CLIP_DURATION_S = REPLY_DURATION_S + CLIP_PADDING_S


@pytest.fixture(scope="module", params=["sqlite", BUCKET_BACKEND])
def listening_round(request, tmp_path_factory):
    directory = tmp_path_factory.mktemp("raters")
    with (
        create_harness(directory / "data", request.param) as harness,
        serve_fake_endpoint(answer_judge_request) as judge,
    ):
        listening_round = RecordedListeningRound(harness, judge, directory)
        for team, volume in VOLUME_BY_TEAM.items():
            listening_round.add_submission(team, volume)
        listening_round.plan_test(dialogues=1, ratings_per_clip=100)
        yield listening_round


class RaterClient:
    """An HTTP client for a newly invited rater."""

    def __init__(self, listening_round, name, language="en"):
        self.harness, self.token = (
            listening_round.harness,
            listening_round.invite_rater(name, language),
        )

    def send_request(self, method, path, json=None):
        headers = {"Authorization": f"Bearer {self.token}"}
        return self.harness.send_request(None, method, f"/api/listening/{path}", json, headers)

    def get_next_item(self):
        return self.send_request("POST", "next").json()

    def submit_rating(self, item_id, rating=None):
        return self.send_request(
            "PUT", f"items/{item_id}", {"marks": rating or create_rating(3)}
        ).status_code

    def rate_all_items(self):
        """Rate every item, and yield the responses for its form, reply and first user turn."""
        while item_id := (assignment := self.get_next_item())["item_id"]:
            yield (
                assignment,
                self.send_request("POST", f"items/{item_id}/play"),
                self.send_request("GET", f"items/{item_id}/turns/1"),
            )
            self.harness.advance_clock(seconds=15)
            assert self.submit_rating(item_id) == 204


def test_responses_to_a_rater_reveal_neither_the_team_nor_an_attention_check(listening_round):
    assignments, reply_responses, turn_responses = zip(
        *RaterClient(listening_round, "blind", "zh").rate_all_items(), strict=True
    )
    assert [(assignment["done"], assignment["most_left"]) for assignment in assignments] == [
        (0, 3),
        (1, 2),
        (2, 1),
    ]
    assert len({json.dumps(assignment["sheet"]) for assignment in assignments}) == 1
    assert assignments[0]["sheet"]["scales"][0]["title"] == "语气"
    assert not any(team in json.dumps(assignments) for team in VOLUME_BY_TEAM)
    assert len({response.content for response in turn_responses}) == 1
    assert (
        len({str(dict(response.headers) | {"content-length": 0}) for response in reply_responses})
        == 1
    )
    assert len({response.content[8:40] for response in reply_responses}) == 1
    loud, quiet, check = sorted(
        (soundfile.read(io.BytesIO(response.content))[0] for response in reply_responses), key=len
    )
    assert len(loud) == len(quiet) == pytest.approx(PADDED_CLIP_DURATION_S * 48_000, abs=10)
    assert np.abs(loud - quiet).max() < 0.001
    # Speech has nearly all its power below 4 kHz, whereas white noise has only one sixth there.
    low_band_fractions = []
    for audio in (loud, check):
        power = np.abs(np.fft.rfft(audio)) ** 2
        low_band_fractions.append(power[: len(power) // 6].sum() / power.sum())
    assert low_band_fractions[0] > 0.9 > 0.7 > low_band_fractions[1]


def test_an_empty_reply_is_encoded_as_a_playable_file():
    assert (
        soundfile.info(io.BytesIO(encode_normalized_wav(np.zeros(0, np.float32)))).duration
        == CLIP_PADDING_S
    )


def test_a_clip_can_be_rated_only_after_its_playback_time_has_elapsed(listening_round):
    rater = RaterClient(listening_round, "hasty")
    item_id = rater.get_next_item()["item_id"]
    listening_round.harness.advance_clock(minutes=1)
    assert rater.submit_rating(item_id) == 409
    rater.send_request("POST", f"items/{item_id}/play")
    assert rater.submit_rating(item_id) == 409
    listening_round.harness.advance_clock(seconds=15)
    assert rater.get_next_item()["item_id"] == item_id
    assert [
        rater.submit_rating(item_id, rating)
        for rating in (create_rating(6), create_rating(2.5), {"other": 3})
    ] == [422] * 3
    assert [
        rater.submit_rating(item_id),
        rater.submit_rating(item_id),
        rater.submit_rating(item_id, create_rating(5)),
    ] == [204, 204, 404]
    assert rater.send_request("POST", f"items/{item_id}/play").status_code == 404


def test_a_rater_cannot_access_an_item_of_another_rater_or_a_later_turn(listening_round):
    owner, other = RaterClient(listening_round, "owner"), RaterClient(listening_round, "other")
    assignment, _ = owner.get_next_item(), other.get_next_item()
    item_path = f"items/{assignment['item_id']}"
    later_turn_number = len(assignment["sheet"]["dialogue"]) + 1
    assert other.send_request("POST", f"{item_path}/play").status_code == 404
    assert other.send_request("GET", f"{item_path}/turns/1").status_code == 404
    assert other.submit_rating(assignment["item_id"]) == 404
    assert owner.send_request("GET", f"{item_path}/turns/{later_turn_number}").status_code == 404
    listening_round.exclude_rater("owner")
    assert owner.send_request("POST", f"{item_path}/play").status_code == 404


def test_the_final_score_applies_the_humdial_formula_to_the_imported_ratings(listening_round):
    listening_round.plan_test(dialogues=2)
    for name in listening_round.raters:
        listening_round.exclude_rater(name)
    clips = listening_round.call_api("GET", "/clips")
    assert not any(team in json.dumps(clips) for team in VOLUME_BY_TEAM)
    audio_response = listening_round.harness.send_request(
        "organiser", "GET", f"/api{LISTENING_TEST_PATH}/clips/{clips[0]['id']}"
    )
    assert soundfile.info(io.BytesIO(audio_response.content)).duration == pytest.approx(
        PADDED_CLIP_DURATION_S, abs=0.001
    )
    lines = [",".join(["clip", "rater", *create_rating(0)])]
    lines += [f"{clip['id']},v,{2 if clip['sheet']['language'] == 'en' else 3},5" for clip in clips]
    assert listening_round.call_api("POST", "/ratings", content="\n".join(lines))["added"] == 8
    weighted_judge_score = 0.2 * 3 + 0.2 * 5 + 0.1 * 4
    assert [score for _, _, score, _ in listening_round.get_leaderboard_rows()] == [
        weighted_judge_score / 0.5
    ] * 2
    listening_round.run_action("close")
    listening_round.run_jobs()
    assert [score for _, _, score, _ in listening_round.get_leaderboard_rows()] == [
        weighted_judge_score + 0.25 * 2.5 + 0.25 * 5
    ] * 2


def test_a_suite_without_final_or_provisional_metrics_supports_a_listening_test(harness, tmp_path):
    with serve_fake_endpoint(answer_judge_request) as judge:
        ranking = {"metric": "audio_quality_naturalness"}
        listening_round = RecordedListeningRound(
            harness, judge, tmp_path, get_suite("eibench"), ranking=ranking
        )
        submission_id = listening_round.add_submission("Red", 1)
        assert (
            harness.get_leaderboard()["metric"],
            harness.get_leaderboard()["is_provisional"],
        ) == (
            "choice_accuracy",
            True,
        )
        listening_round.plan_test()
        for language in ("en", "zh"):
            listening_round.invite_rater(language, language)
            listening_round.rate_clips(language, lambda item_id: 4)
        for path in (
            "/rounds/dev",
            "/entries",
            f"/submissions/{submission_id}",
            f"/console{LISTENING_TEST_PATH}",
        ):
            assert harness.send_request("organiser", "GET", path).status_code == 200
        listening_round.complete_test({})
    assert listening_round.get_leaderboard_rows() == [(1, "Red", 4, "listeners")]
    assert "final" not in harness.get_leaderboard()["standings"][0]["metrics"]
