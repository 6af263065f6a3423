import csv
import io

import pytest
from sqlalchemy import select

from orchestrator.server.store.listening_tables import ReplyClip
from scoring.suites.humdial_emotion.formula import LISTENER_DIMENSIONS
from tests.support.server.fake_round import LISTENING_TEST_PATH, FakeListeningRound

HEADER = ";".join(["Clip", "Rater", *LISTENER_DIMENSIONS])


@pytest.fixture
def listening_round(harness):
    listening_round = FakeListeningRound(harness, dialogues=2)
    listening_round.add_submission("=Red", 3)
    listening_round.plan_test()
    with harness.store.begin_read() as tx:
        listening_round.clip_ids = tx.db.scalars(select(ReplyClip.id)).all()
    return listening_round


def import_lines(listening_round, *lines, status=None):
    """Import a CSV file that has a title row, a header, a blank row, and then `lines`."""
    content = "\r\n".join(["Day 1;;;", HEADER, ";;;", *lines]).encode()
    return listening_round.call_api("POST", "/ratings", None, status, content=content)


def export_ratings(listening_round, format="csv"):
    return listening_round.harness.send_request(
        "organiser", "GET", f"/api{LISTENING_TEST_PATH}/ratings?format={format}"
    ).content


def test_imported_ratings_count_and_can_be_corrected(listening_round):
    first_clip_id, second_clip_id = listening_round.clip_ids
    summary = import_lines(
        listening_round,
        f"{first_clip_id};Vendor 1;3,5;3,5",
        f"{second_clip_id};vendor 1;1;1",
        f"{second_clip_id};;;",
    )
    assert (summary["added"], summary["skipped"], summary["new_raters"]) == (
        2,
        1,
        ["Vendor 1 (en)"],
    )
    assert import_lines(listening_round, f"{second_clip_id};Vendor 1;4,5;4,5")["changed"] == 1
    listening_round.complete_test({})
    assert listening_round.get_leaderboard_rows() == [(1, "=Red", (3 + 4) / 2, "listeners")]
    import_lines(listening_round, f"{second_clip_id};Vendor 1;5;5", status=409)


def test_a_file_with_too_many_raters_is_rejected(listening_round):
    lines = (f"{listening_round.clip_ids[0]};Row {index};3;3" for index in range(501))
    assert "more than 500 raters" in import_lines(listening_round, *lines, status=422)["detail"]


@pytest.mark.parametrize("format", ["csv", "xlsx"])
def test_importing_an_export_changes_nothing(listening_round, format):
    listening_round.plan_test(ratings_per_clip=2)
    for name in ("@one", "two"):
        listening_round.rate_clips(name)
    listening_round.exclude_rater("two")
    summary = listening_round.call_api(
        "POST", "/ratings", content=export_ratings(listening_round, format)
    )
    assert summary == {"added": 0, "changed": 0, "unchanged": 2, "skipped": 2, "new_raters": []}
    rows = csv.DictReader(io.StringIO(export_ratings(listening_round).decode("utf-8-sig")))
    assert {(row["team"], row["rater"], row["status"]) for row in rows} == {
        ("'=Red", "'@one", "counted"),
        ("'=Red", "two", "excluded"),
    }


def test_an_export_with_a_rater_name_altered_by_a_spreadsheet_is_not_counted_twice(listening_round):
    listening_round.rate_clips("01")
    content = export_ratings(listening_round).replace(b",01,", b",1,")
    detail = listening_round.call_api("POST", "/ratings", None, 422, content=content)["detail"]
    assert "is stored under the name 1." in detail


def test_a_file_with_invalid_rows_changes_nothing_and_reports_every_problem(listening_round):
    first_clip_id, second_clip_id = listening_round.clip_ids
    listening_round.rate_clips("page")
    original_export = export_ratings(listening_round)
    lines = [
        f"{first_clip_id};new;4;4",
        f"{first_clip_id};NEW;2;2",
        "clip-1;new;4;4",
        f"{second_clip_id};page;5;5",
    ]
    detail = import_lines(listening_round, *lines, f"{second_clip_id};new;0;4", status=422)[
        "detail"
    ]
    for expected_problem in (
        "5: NEW has rated",
        "6: this test has no clip",
        "7: page gave",
        "8: vocal",
    ):
        assert f"line {expected_problem}" in detail
    assert export_ratings(listening_round) == original_export
    assert len(listening_round.call_api("GET")["raters"]) == 1


def test_a_file_with_too_many_ratings_is_rejected(listening_round, monkeypatch):
    monkeypatch.setattr("orchestrator.server.services.rating_import_export.MAX_IMPORT_RATINGS", 1)
    lines = [f"{clip_id};new;4;4" for clip_id in listening_round.clip_ids]
    assert "Split it" in import_lines(listening_round, *lines, status=422)["detail"]


def test_ratings_of_an_earlier_run_of_a_submission_cannot_be_imported(listening_round):
    listening_round.rate_clips("one")
    listening_round.harness.post_submission_action(1, "rerun")
    listening_round.run_jobs()
    assert (
        "is no longer in the test"
        in import_lines(listening_round, f"{listening_round.clip_ids[0]};new;4;4", status=422)[
            "detail"
        ]
    )
    assert export_ratings(listening_round).count(b",void,") == 2
