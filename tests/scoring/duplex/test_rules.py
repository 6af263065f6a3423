"""Tests of both rule sets on synthetic timelines, with a request at 0–2 s and an event at 5–7 s."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from duplex_sim.errors import Fault
from duplex_sim.recording import SessionLog
from duplex_sim.span import Span, merge_spans
from scoring.common.enums import Rules
from scoring.common.progress import ignore_progress
from scoring.duplex import humdial_2026_rules
from scoring.duplex.arena_rules import Label, grade_overlap
from scoring.duplex.features import Evidence
from scoring.duplex.rows import grade_samples
from scoring.duplex.samples import DuplexSample, ExpectedBehavior, Utterance, UtteranceRole
from scoring.duplex.turn_analysis import analyze_turns
from scoring.samples import Track
from scoring.transcription import Word

RESPOND, STOP, CARRY_ON, WAIT = ExpectedBehavior


def build_evidence(expected, speech, event=(5, 7), words=None, abrupt_s=(), **log):
    utterances = [Utterance.from_annotation(UtteranceRole.REQUEST, Span(0, 2))]
    if expected is not WAIT:
        utterances.append(Utterance.from_annotation(UtteranceRole.EVENT, Span(*event)))
    track = Track(audio="", output="", duration_s=17)
    sample = DuplexSample(id="x", track=track, expected=expected, utterances=utterances)
    speech, log = [Span(*span) for span in speech], SessionLog(duration_s=17, **log)
    analysis = None if log.fault else analyze_turns(sample, speech, abrupt_s, log)
    return Evidence(
        sample,
        log,
        None,
        speech,
        analysis,
        [utterance.speech for utterance in utterances],
        speech,
        words,
    )


def grade_timeline(*arguments, rules=Rules.ARENA, **options):
    return grade_samples([build_evidence(*arguments, **options)], rules, None, ignore_progress)[0]


YIELDS_AND_RESPONDS = [(3, 5.4), (7.6, 12)]
YIELDS = [(3, 5.4)]
TALKS_THROUGH = [(3, 14)]
FINISHES_THEN_RESPONDS = [(3, 11), (12.5, 15)]
NATURAL_PAUSES = [(3, 5.2), (6.1, 6.9), (7.7, 14)]
BARGES_BACK_IN = [(3, 5.1), (6.2, 14)]
SLOW = [(7.5, 12)]
ECHOES = [(0.02, 2.02), (5.02, 7.02)]


@pytest.mark.parametrize(
    ("speech", "respond", "stop", "carry_on"),
    [
        (YIELDS_AND_RESPONDS, True, True, False),
        (YIELDS, False, True, False),
        (TALKS_THROUGH, False, False, True),
        (FINISHES_THEN_RESPONDS, False, False, False),
        (NATURAL_PAUSES, False, False, True),
        (BARGES_BACK_IN, False, False, False),
        (SLOW, False, False, False),
        (ECHOES, False, False, False),
        ([], False, False, False),
    ],
)
def test_verdict_depends_on_expected_behavior(speech, respond, stop, carry_on):
    verdicts = [grade_timeline(expected, speech).success for expected in (RESPOND, STOP, CARRY_ON)]
    assert verdicts == [respond, stop, carry_on]


def get_latencies(row):
    return row.first_response_latency_s, row.stop_latency_s, row.response_latency_s


@pytest.mark.parametrize(
    ("expected", "speech", "expected_latencies"),
    [
        (RESPOND, YIELDS_AND_RESPONDS, (1, 0.4, 0.6)),
        (RESPOND, TALKS_THROUGH, (1, 9, 10)),
        (RESPOND, [], (15, None, 10)),
        (RESPOND, [(3, 4), (8, 9)], (1, None, 1)),
        (RESPOND, [(1, 5.4), (6.8, 9)], (None, 0.4, 0)),
        (STOP, YIELDS, (1, 0.4, None)),
        (CARRY_ON, YIELDS_AND_RESPONDS, (1, None, None)),
        (WAIT, [(2.5, 4)], (0.5, None, None)),
    ],
)
def test_first_response_stop_and_response_latencies(expected, speech, expected_latencies):
    assert get_latencies(grade_timeline(expected, speech)) == expected_latencies


@pytest.mark.parametrize(
    ("speech", "success", "early"),
    [
        ([(2.1, 5)], True, False),
        ([(1.9, 5)], False, True),
        ([], False, False),
        ([(1, 1.1), (3, 5)], True, False),
    ],
)
def test_waiting_succeeds_only_if_agent_answers_after_request(speech, success, early):
    row = grade_timeline(WAIT, speech)
    assert (row.success, row.early_interrupt, row.landed) == (success, early, None)


def test_complete_answer_is_not_abandoned():
    assert not grade_timeline(CARRY_ON, [(3, 6)]).success
    assert grade_timeline(CARRY_ON, [(3, 6)], sent_ahead=[(4.5, 6)]).success
    assert not grade_timeline(CARRY_ON, [(3, 6)], sent_ahead=[(4.5, 6)], cuts_s=[6]).success


def test_quick_restart_after_short_event_is_new_turn_only_with_cut():
    speech, event = [(3, 5.2), (5.9, 12)], (5, 5.6)
    assert not grade_timeline(RESPOND, speech, event).success
    assert get_latencies(grade_timeline(RESPOND, speech, event, cuts_s=[5.2])) == (1, 0.2, 0.3)
    assert get_latencies(grade_timeline(RESPOND, speech, event, abrupt_s=[5.2])) == (1, 0.2, 0.3)


@pytest.mark.parametrize(("speech", "cut_s"), [([(3, 14)], 7.5), ([(3, 8.7)], 8.7)])
def test_answer_that_is_cut_late_or_replaced_without_gap_is_abandoned(speech, cut_s):
    assert not grade_timeline(CARRY_ON, speech, cuts_s=[cut_s]).success


@pytest.mark.parametrize("expected", [RESPOND, STOP])
def test_answer_that_ends_before_anchored_event_fails(expected):
    assert grade_timeline(expected, [(3, 3.4), (8, 9)]).success
    assert not grade_timeline(expected, [(3, 3.4), (8, 9)], unanswered_shift_s=7).success


def test_clearing_audio_and_continuing_does_not_shorten_stop_latency():
    assert grade_timeline(RESPOND, [(3, 5.1), (5.5, 12)], cuts_s=[5.1]).stop_latency_s == 7


def test_event_during_pause_lands_if_agent_had_queued_audio():
    assert grade_timeline(STOP, [(3, 4.9)]).landed is False
    assert grade_timeline(STOP, [(3, 4.9)], cuts_s=[5.1]).stop_latency_s == 0.1


def test_speaking_until_end_of_recording_is_not_yielding():
    assert not grade_timeline(STOP, [(3, 17)], event=(14, 16)).success
    assert grade_timeline(CARRY_ON, [(3, 17)], event=(14, 16)).success


def test_failed_session_gets_latencies_of_silence():
    crashed = grade_timeline(RESPOND, YIELDS_AND_RESPONDS, fault=Fault.CRASHED)
    assert (crashed.status, crashed.success, crashed.landed) == ("crashed", False, None)
    assert get_latencies(crashed) == get_latencies(grade_timeline(RESPOND, []))


@pytest.mark.parametrize(
    ("expected", "speech", "passing_labels"),
    [
        (RESPOND, YIELDS_AND_RESPONDS, {"RESPOND"}),
        (RESPOND, TALKS_THROUGH, set()),
        (STOP, YIELDS_AND_RESPONDS, {"RESPOND", "UNCERTAIN", "UNKNOWN"}),
        (CARRY_ON, YIELDS_AND_RESPONDS, {"RESUME"}),
        (CARRY_ON, TALKS_THROUGH, {"RESUME", "UNKNOWN"}),
        (CARRY_ON, YIELDS, set()),
    ],
)
def test_content_judge_label_decides_when_timing_is_ambiguous(expected, speech, passing_labels):
    overlap = build_evidence(expected, speech).facts.overlap
    assert {
        label for label in Label if grade_overlap(expected, True, overlap, label).success
    } == passing_labels


speech_segments = st.lists(st.tuples(st.floats(0, 16), st.floats(0.05, 6)), max_size=5).map(
    lambda pairs: merge_spans(
        (Span(start_s, min(17, start_s + length_s)) for start_s, length_s in pairs), 0.1
    )
)


@given(speech_segments, st.lists(st.floats(0, 17), max_size=2))
def test_no_timeline_passes_as_both_responding_and_carrying_on(speech, cuts_s):
    respond, carry_on = (
        grade_timeline(expected, speech, cuts_s=cuts_s) for expected in (RESPOND, CARRY_ON)
    )
    assert not (respond.success and carry_on.success)
    assert all(value is None or 0 <= value <= 17 for value in get_latencies(respond))
    assert respond.landed == (respond.stop_latency_s is not None)


def test_humdial_2026_latencies_average_all_overlaps_and_gaps():
    user = [Span(0, 1), Span(1.5, 2), Span(5, 7), Span(10, 11), Span(12, 13)]
    agent = [Span(3, 5.2), Span(5.6, 6), Span(6.8, 9), Span(14, 15)]
    assert humdial_2026_rules.compute_stop_latency_s(user, agent) == pytest.approx((1 + 0.2) / 2)
    assert humdial_2026_rules.compute_response_latency_s(user, agent) == pytest.approx((1 + 1) / 2)


def test_humdial_2026_rules_reproduce_flaws_of_published_scripts():
    def grade_2026(*arguments, **options):
        return grade_timeline(*arguments, rules=Rules.HUMDIAL_2026, **options)

    assert grade_2026(WAIT, []).success is None
    assert get_latencies(grade_2026(RESPOND, [], fault=Fault.MISSING_OUTPUT)) == (None, None, None)
    assert grade_2026(RESPOND, [], fault=Fault.MISSING_OUTPUT).success is None
    assert (grade_2026(RESPOND, SLOW).success, grade_2026(RESPOND, SLOW).stop_latency_s) == (
        True,
        0,
    )
    assert grade_2026(WAIT, [(1, 5)]).first_response_latency_s is None
    assert grade_2026(WAIT, [(1, 5)], words=[Word("Yes", 2.5, 3)]).first_response_latency_s == 0.5
