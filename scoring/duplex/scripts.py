"""The script of a duplex session, which sets the time of the event and when the session ends."""

from dataclasses import replace
from functools import partial

import numpy as np

from duplex_sim.audio import Pcm
from duplex_sim.protocol import FRAME_S
from duplex_sim.recording import Recording
from duplex_sim.session.anchor import Anchor
from duplex_sim.session.duplex import DuplexScript, StopDecision
from duplex_sim.session.event_scheduler import TURN_GAP_S
from scoring.common.enums import Timing
from scoring.duplex.samples import LEAD_IN_S, MAX_EVENT_OFFSET_S, MIN_EVENT_OFFSET_S, DuplexSample
from scoring.duplex.turn_analysis import JUDGE_EXCERPT_S, MAX_RESPONSE_OVERLAP_S, analyze_turns
from scoring.samples import hash_to_unit_interval
from scoring.settings import PlaybackSettings
from scoring.vad.detection import detect_speech, find_abrupt_ends_s
from scoring.vad.silero import load_silero_model

STABLE_ONSET_AGE_S = 1.5
"""An onset that is at least this old is final, because VAD reads only 1 s past an onset."""

ISOLATING_SILENCE_S = TURN_GAP_S + 0.1
"""After this much digital silence, earlier audio does not affect where a turn starts."""

EXCERPT_MARGIN_S = 0.5
"""Extra audio after the judge's excerpt, so that VAD finds the same speech as in a full session."""


def build_duplex_script(
    sample: DuplexSample, pcm: Pcm, is_clean: bool, playback: PlaybackSettings
) -> DuplexScript:
    """Return the script that plays `pcm`, the audio of `sample` or of its clean file."""
    if is_clean or sample.expected is None:
        return DuplexScript(pcm)
    if playback.end_early:
        # Loading the VAD model later would delay the frames of running sessions.
        load_silero_model()
    anchored = playback.timing is Timing.ANCHORED and sample.has_overlap_event
    return DuplexScript(
        pcm,
        create_anchor(sample, playback.seed) if anchored else None,
        partial(decide_stop_time, sample) if playback.end_early else None,
    )


def create_anchor(sample: DuplexSample, seed: int) -> Anchor:
    """Return the anchor of the sample's event, at an offset that `seed` and the id determine."""
    *_, prompt, event = sample.utterances
    fraction = hash_to_unit_interval(seed, "offset", sample.id)
    return Anchor(
        prompt_end_s=prompt.speech.end_s,
        hold_s=event.annotated.start_s,
        resume_s=event.sound_start_s,
        event_s=event.speech.start_s,
        offset_s=MIN_EVENT_OFFSET_S + fraction * (MAX_EVENT_OFFSET_S - MIN_EVENT_OFFSET_S),
    )


def decide_stop_time(sample: DuplexSample, recording: Recording) -> StopDecision:
    """Return when the session may end, or when to check again, given the `recording` so far.

    The deciding turn is the agent's response to the event or, without an event, its first turn. A
    session may end once that turn has begun and the judge's excerpt is complete. Until then, more
    audio could still change the verdict or a latency. This function uses the same turn analysis as
    the scorer, and requests as few checks as possible.
    """
    log = recording.log
    sample = sample.with_shifted_event(log.event_shift_s)
    user_end_s = sample.utterances[-1].speech.end_s
    if sample.has_overlap_event:
        required_s = JUDGE_EXCERPT_S + EXCERPT_MARGIN_S
        first_check_s = user_end_s - MAX_RESPONSE_OVERLAP_S + required_s
    else:
        required_s = STABLE_ONSET_AGE_S
        first_check_s = user_end_s
    if log.duration_s < first_check_s:
        return StopDecision(first_check_s, is_final=False)
    truncated = (
        _truncate_after_next_onset(recording, user_end_s) if sample.has_overlap_event else None
    )
    for candidate in [truncated, recording] if truncated else [recording]:
        audio = candidate.get_agent_audio()
        speech = detect_speech(audio)
        analysis = analyze_turns(sample, speech, find_abrupt_ends_s(audio, speech), candidate.log)
        deciding_turn = (
            analysis.overlap.response if analysis.overlap else next(iter(analysis.turns), None)
        )
        if deciding_turn and deciding_turn.start_s + STABLE_ONSET_AGE_S <= candidate.log.duration_s:
            return StopDecision(deciding_turn.start_s + required_s, is_final=True)
    return StopDecision(
        (deciding_turn.start_s if deciding_turn else log.duration_s) + required_s, is_final=False
    )


def _truncate_after_next_onset(recording: Recording, from_s: float) -> Recording | None:
    """Return `recording` cut shortly after the first onset that follows `from_s`, or None.

    If the agent is silent at `from_s`, its next onset is probably the response. The truncated
    recording then gives the same decision with much less speech to analyze.
    """
    sample_rate = recording.agent_sample_rate_hz
    is_nonzero = recording.agent_pcm[round(from_s * sample_rate) :] != 0
    if (
        not is_nonzero.any()
        or (silent_sample_count := int(is_nonzero.argmax())) <= FRAME_S * sample_rate
    ):
        return None
    onset_index = round(from_s * sample_rate) + silent_sample_count
    until_s = onset_index / sample_rate + STABLE_ONSET_AGE_S + LEAD_IN_S
    if until_s >= recording.log.duration_s:
        return None
    agent_pcm = recording.agent_pcm[: round(until_s * sample_rate)]
    if not agent_pcm[
        max(0, onset_index - round(ISOLATING_SILENCE_S * sample_rate)) : onset_index
    ].any():
        agent_pcm = np.pad(agent_pcm[onset_index:], (onset_index, 0))
    return replace(
        recording, log=recording.log.model_copy(update={"duration_s": until_s}), agent_pcm=agent_pcm
    )
