"""Tests of the baseline's turn-taking state machine, on a simulated clock."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from duplex_sim.agents.baseline.turn_taking import TurnTakingAction, TurnTakingStateMachine
from duplex_sim.protocol import FRAME_S


class TurnTakingHarness:
    """Feeds VAD results and transcripts to a `TurnTakingStateMachine`."""

    def __init__(self):
        self.state_machine, self.now_s = TurnTakingStateMachine(), 0.0

    def advance_clock(self, length_s, is_voiced=False):
        """Advance the clock by `length_s`, and return each action with its offset in seconds."""
        actions = []
        for frame in range(1, round(length_s / FRAME_S) + 1):
            self.now_s += FRAME_S
            if action := self.state_machine.process_frame(self.now_s, is_voiced):
                actions.append((action, frame * FRAME_S))
        return actions

    def speak_utterance(self, transcript, length_s=0.5):
        """Speak for `length_s`, pause for 0.3 s, and return the action for `transcript`."""
        self.advance_clock(length_s, is_voiced=True)
        assert self.advance_clock(0.3) == [expect_action(TurnTakingAction.DRAFT, 0.2)]
        return self.state_machine.process_transcript(self.now_s, transcript)


def expect_action(action, time_s):
    return action, pytest.approx(time_s, abs=1.5 * FRAME_S)


def start_answer(length_s=10, is_complete=True):
    """Return a harness whose agent has queued `length_s` of an answer."""
    harness = TurnTakingHarness()
    harness.state_machine.begin_answer()
    harness.state_machine.queue_audio(0, length_s)
    if is_complete:
        harness.state_machine.end_answer()
    return harness


@pytest.mark.parametrize(
    ("transcript", "wait_s"),
    [
        ("What is the time?", 0.8),
        ("Where is the band?", 0.8),
        ("现在几点了？", 0.8),
        ("I would like a...", 1.8),
        ("Tell me about the.", 1.8),
        ("我想去北京，然后", 1.8),
    ],
)
def test_silence_timeout_is_longer_after_an_unfinished_sentence(transcript, wait_s):
    harness = TurnTakingHarness()
    assert harness.speak_utterance(transcript) is None
    assert harness.advance_clock(3) == [expect_action(TurnTakingAction.SPEAK, wait_s - 0.3)]


def test_agent_does_not_speak_before_the_transcript_arrives():
    harness = TurnTakingHarness()
    harness.advance_clock(1, is_voiced=True)
    assert harness.advance_clock(5) == [expect_action(TurnTakingAction.DRAFT, 0.2)]
    harness.state_machine.process_transcript(harness.now_s, "Hello")
    assert harness.advance_clock(1) == [expect_action(TurnTakingAction.SPEAK, 0)]


@pytest.mark.parametrize("pause_s", [0.1, 3])
def test_speech_before_the_reply_starts_extends_the_utterance(pause_s):
    harness = TurnTakingHarness()
    harness.speak_utterance("Book a table.")
    harness.advance_clock(pause_s)
    assert harness.advance_clock(2, is_voiced=True) == [expect_action(TurnTakingAction.DISCARD, 0)]
    assert harness.state_machine.utterance_start_s == FRAME_S
    assert harness.advance_clock(1) == [expect_action(TurnTakingAction.DRAFT, 0.2)]


@pytest.mark.parametrize(
    "transcript",
    ["Uh-huh.", "Mm-hmm", "Oh, I see!", "yeah, right", "嗯嗯", "哦，对对对", "對", "", "..."],
)
def test_repeated_backchannels_do_not_stop_the_answer(transcript):
    harness = start_answer()
    for _ in range(3):
        assert harness.speak_utterance(transcript) is TurnTakingAction.DISCARD
    assert harness.advance_clock(3) == []
    assert harness.state_machine.playing_until_s == 10


@pytest.mark.parametrize(
    "transcript", ["Stop.", "No.", "Okay, stop.", "Yesterday?", "不对", "好，别说了"]
)
def test_short_interruption_stops_the_answer_once_transcribed_and_gets_a_reply(transcript):
    harness = start_answer()
    assert harness.speak_utterance(transcript) is TurnTakingAction.YIELD
    assert harness.state_machine.playing_until_s == harness.now_s
    assert harness.advance_clock(2) == [expect_action(TurnTakingAction.SPEAK, 0.5)]


def test_long_interruption_stops_the_answer_without_a_transcript():
    harness = start_answer()
    assert harness.advance_clock(3, is_voiced=True) == [expect_action(TurnTakingAction.YIELD, 1)]


def test_backchannel_that_stopped_the_answer_gets_a_reply():
    harness = start_answer()
    assert harness.speak_utterance("Yeah, yeah, right, I see.", length_s=2) is None
    assert harness.advance_clock(2) == [expect_action(TurnTakingAction.SPEAK, 0.5)]


def test_yes_is_an_answer_once_the_agent_has_finished():
    harness = start_answer(length_s=1)
    harness.advance_clock(2)
    assert harness.speak_utterance("Yes.") is None
    assert harness.advance_clock(2) == [expect_action(TurnTakingAction.SPEAK, 0.5)]


def test_an_answer_can_be_interrupted_while_its_next_sentence_is_late():
    harness = start_answer(length_s=1, is_complete=False)
    harness.advance_clock(2)
    assert harness.speak_utterance("Stop.") is TurnTakingAction.YIELD


def test_a_click_is_not_transcribed():
    harness = start_answer()
    assert harness.advance_clock(0.06, is_voiced=True) + harness.advance_clock(2) == []


def test_audio_plays_after_the_queue_or_immediately():
    state_machine = TurnTakingStateMachine()
    assert [
        state_machine.queue_audio(1, 2),
        state_machine.queue_audio(2, 2),
        state_machine.queue_audio(9, 1),
    ] == [
        1,
        3,
        9,
    ]


@given(st.lists(st.tuples(st.booleans(), st.integers(1, 60), st.sampled_from(["Yes", "Why", ""]))))
def test_agent_speaks_only_with_a_transcribed_draft_after_silence_and_never_overlaps_itself(
    segments,
):
    harness, draft_state, silent_frames = TurnTakingHarness(), None, 0
    for is_voiced, frame_count, transcript in segments:
        for _ in range(frame_count):
            silent_frames = 0 if is_voiced else silent_frames + 1
            for action, _ in harness.advance_clock(FRAME_S, is_voiced):
                if action is TurnTakingAction.DRAFT:
                    assert draft_state is None
                    draft_state = "awaiting_transcript"
                elif action is TurnTakingAction.DISCARD:
                    draft_state = None
                elif action is TurnTakingAction.SPEAK:
                    assert draft_state == "transcribed"
                    assert silent_frames * FRAME_S >= 0.8
                    draft_state = None
                    harness.state_machine.begin_answer()
                    assert harness.state_machine.queue_audio(harness.now_s, 3) == harness.now_s
                    harness.state_machine.end_answer()
        if draft_state == "awaiting_transcript":
            draft_state = (
                None
                if harness.state_machine.process_transcript(harness.now_s, transcript)
                is TurnTakingAction.DISCARD
                else "transcribed"
            )
