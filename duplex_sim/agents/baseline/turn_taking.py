"""The baseline's turn-taking state machine. It does no I/O, and callers pass the time."""

import re
from enum import Enum, auto

MIN_UTTERANCE_S = 0.1
"""A shorter sound is ignored as a click, because Whisper would hallucinate words for it."""
DRAFT_SILENCE_S = 0.2
"""After this much silence the reply is drafted, so that generation overlaps with endpointing."""
END_OF_TURN_S = 0.8
"""After this much silence the user's turn has ended, and the reply may be spoken."""
HESITATION_S = 1.8
"""This silence replaces `END_OF_TURN_S` when the transcript ends in an unfinished sentence."""
BARGE_IN_S = 1.0
"""Speech that overlaps an answer for this long is a barge-in, whatever its transcript."""

BACKCHANNEL_PATTERN = re.compile(
    r"(?:\W|\b(?:[hm]+|u+[hm]+|a+h+a?|o+h+|huh|yeah|yes|yep|ok|okay|right|alright|all right|sure"
    r"|wow|cool|nice|good|great|true|really|exactly|i see|got it|go on)\b"
    r"|明白|知道|[没沒][错錯]|[这這][样樣]|[嗯恩哦噢喔啊呃哈哇对對是好行的了呀])*+",
    re.IGNORECASE,
)
UNFINISHED_SENTENCE_PATTERN = re.compile(
    r"(?:\.\.\.|[…,，、—-]|(?:\b(?:and|but|or|because|if|the|an?|my|um+|uh+)"
    r"|然[后後]|因[为為]|但是|就是|那[个個]|呃)[.。]?)$",
    re.IGNORECASE,
)


class TurnTakingAction(Enum):
    """An instruction from the state machine to the conversation."""

    DRAFT = auto()
    """Transcribe the utterance so far, call `process_transcript`, and draft a reply."""
    DISCARD = auto()
    """Discard the draft. If the user continues to speak, another DRAFT follows."""
    YIELD = auto()
    """Stop speaking, and discard the rest of the answer."""
    SPEAK = auto()
    """The user's turn has ended, so the draft may be spoken."""


class _UserState(Enum):
    SILENT = auto()
    SPEAKING = auto()
    AWAITING_TRANSCRIPT = auto()
    """The user has paused, and the transcript is not available yet."""
    PAUSING = auto()
    AWAITING_REPLY = auto()
    """The user's turn has ended, and no audio of the reply has been sent yet."""


class TurnTakingStateMachine:
    """Decides when to draft, speak and stop, from VAD results and transcripts.

    An utterance stays open until its reply starts, so speech before that point extends it.
    """

    def __init__(self) -> None:
        self.utterance_start_s = 0.0
        self.playing_until_s = 0.0
        """The session time at which the agent's queued audio finishes playing."""
        self._user_state = _UserState.SILENT
        self._last_speech_s = 0.0
        self._continuous_speech_start_s = 0.0
        self._silence_timeout_s = END_OF_TURN_S
        self._overlaps_answer = False
        self._is_generating_answer = False

    def process_frame(self, now_s: float, is_voiced: bool) -> TurnTakingAction | None:
        """Process the VAD result of the frame that ends at `now_s`. Call it for every frame."""
        if is_voiced:
            return self._process_speech_frame(now_s)
        silence_s = now_s - self._last_speech_s
        if self._user_state is _UserState.SPEAKING and silence_s >= DRAFT_SILENCE_S:
            if self._last_speech_s - self.utterance_start_s < MIN_UTTERANCE_S:
                self._user_state = _UserState.SILENT
                return None
            self._user_state = _UserState.AWAITING_TRANSCRIPT
            return TurnTakingAction.DRAFT
        if self._user_state is _UserState.PAUSING and silence_s >= self._silence_timeout_s:
            self._user_state = _UserState.AWAITING_REPLY
            return TurnTakingAction.SPEAK
        return None

    def process_transcript(self, now_s: float, transcript: str) -> TurnTakingAction | None:
        """Process the `transcript` that a DRAFT action requested."""
        # "Yes" is an answer if the agent was silent, and a backchannel if the agent was speaking.
        if not re.search(r"\w", transcript) or (
            self._overlaps_answer and BACKCHANNEL_PATTERN.fullmatch(transcript)
        ):
            self._user_state = _UserState.SILENT
            return TurnTakingAction.DISCARD
        self._user_state = _UserState.PAUSING
        self._silence_timeout_s = (
            HESITATION_S if UNFINISHED_SENTENCE_PATTERN.search(transcript) else END_OF_TURN_S
        )
        return self._stop_answer(now_s)

    def begin_answer(self) -> None:
        self._user_state = _UserState.SILENT
        self._is_generating_answer = True

    def queue_audio(self, now_s: float, duration_s: float) -> float:
        """Record that `duration_s` of audio was sent at `now_s`, and return when it will play."""
        start_s = max(now_s, self.playing_until_s)
        self.playing_until_s = start_s + duration_s
        return start_s

    def end_answer(self) -> None:
        """Record that the whole answer has been sent. It may still be playing."""
        self._is_generating_answer = False

    def _process_speech_frame(self, now_s: float) -> TurnTakingAction | None:
        previous_state, self._user_state = self._user_state, _UserState.SPEAKING
        if previous_state is _UserState.SILENT:
            self.utterance_start_s = self._continuous_speech_start_s = now_s
            self._overlaps_answer = self._is_answering(now_s)
        elif now_s - self._last_speech_s >= END_OF_TURN_S:
            self._continuous_speech_start_s = now_s
        self._last_speech_s = now_s
        if previous_state not in (_UserState.SILENT, _UserState.SPEAKING):
            return TurnTakingAction.DISCARD
        return (
            self._stop_answer(now_s)
            if now_s - self._continuous_speech_start_s >= BARGE_IN_S
            else None
        )

    def _stop_answer(self, now_s: float) -> TurnTakingAction | None:
        self._overlaps_answer = False
        if not self._is_answering(now_s):
            return None
        self.playing_until_s, self._is_generating_answer = now_s, False
        return TurnTakingAction.YIELD

    def _is_answering(self, now_s: float) -> bool:
        return self._is_generating_answer or now_s < self.playing_until_s
