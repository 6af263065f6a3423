"""Tests of acoustic stress in scripts, runs, sweeps and rounds."""

import json
import sys

import numpy as np
import pytest

from duplex_sim.audio import EMPTY_PCM, SAMPLE_RATE_HZ, to_pcm
from duplex_sim.errors import InputError
from duplex_sim.session.turns import ScriptedTurn, TurnScript
from orchestrator.cli import run_cli
from orchestrator.runs import stress as stress_module
from orchestrator.runs.offline import rescore_run
from orchestrator.server.model.challenge_file import parse_challenge
from scoring.common.enums import Rules, Timing
from scoring.common.progress import ignore_progress
from scoring.pipeline.session_plan import build_session_script
from scoring.settings import PlaybackSettings, Scoring
from scoring.stress import Stress
from scoring.stress.scripts import StressDegrader
from tests.support.datasets import (
    load_utterance,
    load_validated_dataset,
    write_sample,
    write_short_dataset,
)
from tests.support.simulation import (
    create_scripted_agent,
    create_speech_pcm,
    simulate_run,
    simulate_session,
)


def test_noise_does_not_reveal_time_of_anchored_event(tmp_path):
    write_sample(tmp_path / "en/negation/0001", starts_s=(0, 4), length_s=6)
    dataset = load_validated_dataset(tmp_path)

    def record_session(stress, answer_at_s):
        playback = PlaybackSettings(stress=stress, end_early=False)
        script = build_session_script(
            dataset.files, dataset.samples[0].list_sessions(playback)[0], playback
        )
        return simulate_session(
            script, create_scripted_agent({answer_at_s: [create_speech_pcm(5)]})
        )

    noises = []
    for answer_at_s in (1.5, 8):
        clean, noisy = record_session(None, answer_at_s), record_session("white=20", answer_at_s)
        assert noisy.log.event_shift_s == clean.log.event_shift_s
        noises.append(noisy.user_pcm - clean.user_pcm)
    early, late = noises
    assert len(late) > len(early) + 5 * SAMPLE_RATE_HZ
    assert np.array_equal(early, late[: len(early)])
    levels = late[: len(late) // 1600 * 1600].reshape(-1, 1600).std(axis=1)
    assert 0 < levels.max() < 1.2 * levels.min()


def test_stress_applies_to_audio_turns_and_not_to_text_turns():
    pcm = to_pcm(load_utterance())
    script = TurnScript(
        [ScriptedTurn(pcm, "Which?", wants_audio=True), ScriptedTurn(EMPTY_PCM, "Why?")]
    )
    degrader = StressDegrader(Stress(kind="white", level=0), "key")
    audio_turn, text_turn = script.degrade_audio(degrader).turns
    assert np.mean(audio_turn.pcm != pcm) > 0.9
    assert (audio_turn.text, audio_turn.wants_audio, len(text_turn.pcm)) == ("Which?", True, 0)


def test_stressed_run_is_noted_and_rejects_other_stress_and_humdial_2026_rules(
    tmp_path,
):
    dataset, run_directory = (
        load_validated_dataset(write_short_dataset(tmp_path / "set", 1)),
        tmp_path / "run",
    )

    def run_with_stress(stress):
        playback = PlaybackSettings(timing=Timing.RECORDED, end_early=False, stress=stress)
        return simulate_run(dataset, lambda: create_scripted_agent({}), run_directory, playback)[0]

    result = run_with_stress("reverb=500")
    assert result.provenance.stress == "reverb=500"
    assert "reverb=500" in result.notes[0]
    with pytest.raises(InputError, match="not the same stress"):
        run_with_stress(None)
    with pytest.raises(InputError, match="stress would move it"):
        rescore_run(
            run_directory, tmp_path / "again", Scoring(rules=Rules.HUMDIAL_2026), ignore_progress
        )


def test_sweep_compares_each_level_with_clean_run(tmp_path, monkeypatch, capsys):
    def create_noise_sensitive_agent():
        return lambda frame, elapsed_s: (
            [create_speech_pcm(1)] if elapsed_s == 2 and frame.std() < 0.01 else []
        )

    def simulate_evaluations(evaluations, progress):
        return [
            simulate_run(
                evaluation.dataset,
                create_noise_sensitive_agent,
                evaluation.run_directory,
                evaluation.playback,
            )[0]
            for evaluation in evaluations
        ]

    monkeypatch.setattr(stress_module, "run_evaluations", simulate_evaluations)
    monkeypatch.setattr(stress_module, "MAX_PLOTTED_METRICS", 1)
    dataset, sweep_directory = (
        write_short_dataset(tmp_path / "set", 2, length_s=3),
        tmp_path / "sweep",
    )

    def run_evaluate(*flags, sweep_directory=sweep_directory):
        with pytest.raises(SystemExit) as exit_info:
            run_cli(
                [
                    "evaluate",
                    str(dataset),
                    f"--out={sweep_directory}",
                    f"--command={sys.executable}",
                    *flags,
                ]
            )
        return exit_info.value.code, capsys.readouterr()

    assert run_evaluate("--stress=white=0,50")[0] == 0
    points = json.loads((sweep_directory / "stress.json").read_text())["points"]
    assert [(point["condition"], point["metrics"]["rejection"]) for point in points] == [
        ("clean", 100),
        ("white=50", 100),
        ("white=0", 0),
    ]
    assert [point["change"]["difference"] for point in points[1:]] == [0, -100]
    page = (sweep_directory / "report.html").read_text()
    assert page.count("<svg") == 1
    assert 'href="white%3D0/report.html"' in page
    assert (sweep_directory / "white=0/report.html").exists()
    assert (
        "holds a single run"
        in run_evaluate("--stress=white=0,50", sweep_directory=sweep_directory / "clean")[1].err
    )
    assert "not from a run" in run_evaluate("--stress=white=0")[1].err


def test_round_accepts_only_one_stress_condition():
    def parse_round(round_fields):
        return parse_challenge(
            f"{{id: c, title: C, rounds: [{{id: r, dataset: demo, {round_fields}}}]}}"
        ).rounds[0]

    noisy = parse_round("stress: Babble = 5.0")
    assert (noisy.stress, noisy.get_playback_settings().stress) == (
        "babble=5",
        Stress(kind="babble", level=5),
    )
    assert noisy.get_agent_conditions() != parse_round("stress: babble=0").get_agent_conditions()
    for round_fields, cause in {
        "stress: 'white=10,0'": "one number without a unit",
        "stress: cafe.wav=10": "one of white, babble, reverb",
        "stress: white=10, rules: humdial-2026": "stress would move it",
    }.items():
        with pytest.raises(InputError, match=cause):
            parse_round(round_fields)
