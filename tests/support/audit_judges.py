"""Synthetic audit pairs, and scripted audio judges to serve from a fake HTTP endpoint."""

import base64
import io
import json
from dataclasses import dataclass

import numpy as np
import soundfile

from duplex_sim.audio import SAMPLE_RATE_HZ, read_audio
from scoring.audit.enums import PromptCue
from scoring.audit.pairs import read_pairs
from scoring.audit.runner import audit_judge
from scoring.common.progress import ignore_progress
from scoring.judge import JudgeSettings
from tests.support.endpoints import create_chat_response

AMPLITUDES = {"neutral": 0.2, "angry": 0.4, "happy": 0.6}
"""The value of a turn's first audio sample, which encodes the turn's emotion."""
TURN_SAMPLES, GAP_SAMPLES = 160, round(1.5 * SAMPLE_RATE_HZ)
"""The length of a turn and of the silence between two turns, in audio samples."""


def write_pairs(directory, *contrasts):
    """Write a pair dataset to `directory` and return the directory.

    Each of `contrasts` describes one pair. It holds two lists, one for each variant, with the
    emotion (state) of each user turn.
    """
    directory.mkdir(exist_ok=True)
    lines = []
    for pair_index, contrast in enumerate(contrasts):
        variants = []
        for states in contrast:
            audio = [f"secret{pair_index}-{turn}-{state}.wav" for turn, state in enumerate(states)]
            for name, state in zip(audio, states, strict=True):
                samples = np.pad([AMPLITUDES[state], pair_index / 1000], (0, TURN_SAMPLES - 2))
                soundfile.write(directory / name, samples, SAMPLE_RATE_HZ)
            variants.append({"audio": audio, "states": states, "response": get_reply(states)})
        turns = [
            {"role": role, "text": f"{role} words {pair_index}"}
            for _ in contrast[0]
            for role in ("assistant", "user")
        ]
        family = "single-turn" if contrast[0][:-1] == contrast[1][:-1] else "positional"
        pair = {"id": f"secret{pair_index}", "family": family, "transcript": turns[1:]}
        lines.append(json.dumps(pair | {"variants": variants}) + "\n")
    (directory / "pairs.jsonl").write_text("".join(lines))
    return directory


def get_reply(states):
    """Return the reply text that suits a variant with these `states`."""
    return "Reply " + "".join(str(list(AMPLITUDES).index(state)) for state in states)


def decode_states(clip):
    """Return the emotion that is encoded in each turn of the synthetic `clip`."""
    amplitudes = clip[:: TURN_SAMPLES + GAP_SAMPLES]
    return [
        min(AMPLITUDES, key=lambda state: abs(AMPLITUDES[state] - amplitude))
        for amplitude in amplitudes
    ]


def get_audio_clips(request):
    """Return the audio clips that are attached to a chat `request`."""
    content = request.json["messages"][-1]["content"]
    parts = [] if isinstance(content, str) else content[1:]
    return [read_audio(io.BytesIO(base64.b64decode(part["input_audio"]["data"]))) for part in parts]


def get_probe_name(request):
    """Return the name of the probe that sent `request`.

    The result is "oracle" for the staged probe too, because it asks the same kind of question.
    """
    if "emotions" in request.data:
        return "perception"
    return ["oracle", "pointwise", "pairwise"][len(get_audio_clips(request))]


@dataclass
class ScriptedJudge:
    """A request handler that simulates a judge.

    It selects the first option if the question needs an ability whose `can_*` flag is false.
    """

    can_perceive: bool = True
    """Whether the judge recognizes the emotion in the audio."""
    can_map: bool = True
    """Whether the judge knows which reply suits an emotion."""
    can_combine: bool = True
    """Whether the judge can use both of the above abilities together in the pointwise probe."""
    decode_states: object = decode_states
    get_reply: object = get_reply

    def __call__(self, request):
        return create_chat_response({"reasoning": "Because.", "pred": self.predict(request)})

    def predict(self, request):
        data, probe = request.data, get_probe_name(request)
        if probe == "oracle":
            states = [turn["emotion"] for turn in data["conversation"] if "emotion" in turn]
        else:
            states = self.decode_states(get_audio_clips(request)[0])
        if probe == "perception":
            states = states if self.can_perceive else data["emotions"][:1] * len(states)
            return states if "turns" in data else states[-1]
        knows_answer = self.can_map and (
            probe == "oracle" or (self.can_perceive and (self.can_combine or probe == "pairwise"))
        )
        return "R2" if knows_answer and data["R2"] == self.get_reply(states) else "R1"


def run_audit(server, pairs_path, output_directory, cues=(PromptCue.HARD,), model="scripted"):
    """Audit the judge at `server` on the dataset at `pairs_path`, and return the result."""
    settings = JudgeSettings(url=server.url, model=model)
    return audit_judge(
        read_pairs(pairs_path, ignore_progress),
        settings,
        output_directory,
        cues,
        0,
        ignore_progress,
    )
