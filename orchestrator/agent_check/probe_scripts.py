"""The scripts that `arena check` plays to an agent: silence, and a public clip from the
demo set.
"""

import json
from functools import cache

import numpy as np

from duplex_sim.audio import SAMPLE_RATE_HZ, Pcm, read_audio, to_pcm
from duplex_sim.session.duplex import DuplexScript
from duplex_sim.session.turns import ScriptedTurn, TurnScript
from duplex_sim.span import Span
from orchestrator.paths import DEMO_SET
from scoring.duplex.samples import DuplexSample, ExpectedBehavior, Utterance, UtteranceRole
from scoring.duplex.scripts import create_anchor
from scoring.duplex.turn_analysis import MAX_REACTION_S
from scoring.samples import Track

CLIP_NAME = "stop-1.flac"
"""In this clip, the user asks for a long story and then asks the agent to stop."""

SILENCE_S = 2.5
TRAILING_MARGIN_S = 0.5
"""The extra audio at the end of a script.

It is needed to detect that an agent stopped speaking exactly at the `MAX_REACTION_S` limit.
"""

TEXT_TURN = "Which is a fruit?\nA. Apple\nB. Chair"


@cache
def load_probe_sample() -> DuplexSample:
    lines = (DEMO_SET / "manifest.jsonl").read_text("utf-8").splitlines()
    segments = next(row["segments"] for row in map(json.loads, lines) if row["audio"] == CLIP_NAME)
    utterances = tuple(
        Utterance.from_annotation(role, Span(segment["start"], segment["end"]))
        for role, segment in zip(
            (UtteranceRole.REQUEST, UtteranceRole.EVENT), segments, strict=True
        )
    )
    track = Track(audio=CLIP_NAME, output=CLIP_NAME)
    return DuplexSample(
        id=CLIP_NAME, track=track, expected=ExpectedBehavior.STOP, utterances=utterances
    )


def create_silence_script() -> DuplexScript:
    return DuplexScript(np.zeros(round(SILENCE_S * SAMPLE_RATE_HZ), "<i2"))


def create_interruption_script() -> DuplexScript:
    end_s = load_probe_sample().utterances[-1].speech.end_s + MAX_REACTION_S + TRAILING_MARGIN_S
    return DuplexScript(_read_clip_until(end_s), create_anchor(load_probe_sample(), seed=0))


def create_dialogue_script() -> TurnScript:
    request = _read_clip_until(load_probe_sample().request.speech.end_s + TRAILING_MARGIN_S)
    return TurnScript(
        [ScriptedTurn(request, wants_audio=True), ScriptedTurn(request[:0], TEXT_TURN)]
    )


def _read_clip_until(end_s: float) -> Pcm:
    return to_pcm(read_audio(DEMO_SET / CLIP_NAME))[: round(end_s * SAMPLE_RATE_HZ)]
