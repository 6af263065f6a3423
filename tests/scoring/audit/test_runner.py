"""End-to-end tests of the judge audit against scripted judges."""

import json
from functools import partial

import pytest

from duplex_sim.audio import read_audio
from duplex_sim.errors import InputError
from orchestrator.cli import run_cli
from scoring.audit import runner
from scoring.audit.enums import PromptCue
from scoring.audit.pair_builder import build_pairs
from scoring.audit.results import parse_summary
from scoring.judge import Judge, JudgeError
from tests.support.audit_judges import (
    ScriptedJudge,
    get_audio_clips,
    get_probe_name,
    run_audit,
    write_pairs,
)
from tests.support.endpoints import (
    FakeClock,
    FakeResponse,
    create_chat_response,
    serve_fake_endpoint,
)

SINGLE_TURN = (["happy"], ["angry"])
IN_CONTEXT = (["neutral", "happy"], ["neutral", "angry"])
POSITIONAL = (["neutral", "angry", "angry"], ["neutral", "neutral", "angry"])
EMODB_EMOTIONS = {"W": "anger", "L": "boredom", "E": "disgust", "A": "fear", "F": "happiness"}
EMODB_EMOTIONS |= {"T": "sadness", "N": "neutral"}


@pytest.fixture(scope="module")
def emodb(external_data_directory, tmp_path_factory):
    """Return a directory of pairs built from EmoDB, and a factory of judges for those pairs.

    The judges identify each clip, and therefore its emotion, by its length.
    """
    directory = tmp_path_factory.mktemp("emodb")
    rows = [
        f"{path},{path.name[2:5]},{EMODB_EMOTIONS[path.name[5]]},{path.name[:2]}"
        for path in external_data_directory.glob("emodb/*.wav")
    ]
    (directory / "clips.csv").write_text("\n".join(["audio,sentence,emotion,speaker", *rows]))
    build_pairs(directory / "clips.csv", directory / "pairs.jsonl", None, 200)
    lines = (directory / "pairs.jsonl").read_text().splitlines()
    variants = [variant for line in lines for variant in json.loads(line)["variants"]]
    states = {
        len(read_audio(directory / variant["audio"][0])): variant["states"] for variant in variants
    }
    replies = {variant["states"][0]: variant["response"] for variant in variants}
    return directory, partial(
        ScriptedJudge,
        decode_states=lambda clip: states[len(clip)],
        get_reply=lambda emotions: replies[emotions[0]],
    )


@pytest.mark.parametrize(
    ("missing_skill", "finding", "state"),
    [
        ({"can_perceive": False}, "perception", "010"),
        ({"can_map": False}, "mapping", "100"),
        ({"can_combine": False}, "potemkin", "110"),
    ],
)
def test_each_missing_skill_is_diagnosed_on_real_speech(
    emodb, tmp_path, disabled_report, missing_skill, finding, state
):
    pairs, create_judge = emodb
    with serve_fake_endpoint(create_judge(**missing_skill)) as server:
        result = run_audit(server, pairs, tmp_path)
    [headline] = result.summary.headlines
    assert (headline.pairs, headline.pointwise.value, headline.finding) == (4, 50, finding)
    assert headline.diagnosis.lower().startswith(f"{finding} failure")
    assert "tentative" in headline.diagnosis
    assert result.families["single-turn"].cues["hard"].states[state].value > 0


def test_a_judge_that_ignores_audio_scores_exactly_50_on_real_speech(emodb, tmp_path, capsys):
    def pick_longer_reply(request):
        data = request.data
        prediction = (
            min(data["emotions"])
            if "emotions" in data
            else max("R1", "R2", key=lambda label: len(data[label]))
        )
        return create_chat_response({"reasoning": "", "pred": prediction})

    with serve_fake_endpoint(pick_longer_reply) as server, pytest.raises(SystemExit) as exit_info:
        run_cli(
            [
                "audit-judge",
                str(emodb[0]),
                f"--out={tmp_path}",
                f"--judge-url={server.url}",
                "--judge-model=<text-only>",
            ]
        )
    assert exit_info.value.code == 0
    cues = json.loads((tmp_path / "audit.json").read_text())["families"]["single-turn"]["cues"]
    assert {
        cue: cue_scores["pointwise"]["value"] for cue, cue_scores in cues.items()
    } == dict.fromkeys(["none", "soft", "hard"], 50)
    summary = parse_summary((tmp_path / "audit.json").read_bytes())
    assert "same reply in 100% of pairs" in summary.headlines[0].diagnosis
    assert "better" not in summary.headlines[0].diagnosis
    assert summary.headlines[0].diagnosis in capsys.readouterr().out
    page = (tmp_path / "report.html").read_text()
    assert page.count("<svg") == 6
    assert "Audit of &lt;text-only&gt;" in page


def test_a_perfect_judge_passes_every_probe_and_prompts_leak_no_labels(tmp_path, disabled_report):
    pairs = write_pairs(tmp_path / "pairs", SINGLE_TURN, IN_CONTEXT, POSITIONAL, POSITIONAL[::-1])
    with serve_fake_endpoint(ScriptedJudge()) as server:
        result = run_audit(server, pairs, tmp_path / "out", [PromptCue.NONE, PromptCue.TRANSITION])
    assert {name: list(family.cues) for name, family in result.families.items()} == {
        "single-turn": ["none"],
        "positional": ["none", "transition"],
    }
    for family in result.families.values():
        assert family.perception.value == family.oracle.value == family.staged.value == 100
        assert {
            (cue_scores.pairwise.value, cue_scores.states["111"].value)
            for cue_scores in family.cues.values()
        } == {(100, 100)}
    assert [headline.finding for headline in result.summary.headlines] == ["inconclusive"] * 2
    for request in server.requests:
        text, probe = request.system + json.dumps(request.data), get_probe_name(request)
        assert [message["role"] for message in request.json["messages"]] == ["system", "user"]
        assert "secret" not in text
        assert ("user words" in text) == (probe == "oracle") == (not get_audio_clips(request))
        assert ("Reply 0" in text or "Reply 1" in text) == (probe != "perception")
        if probe in ("pointwise", "pairwise"):
            assert not any(state in text for state in ("angry", "happy", "neutral"))


def test_the_staged_probe_uses_the_perceived_emotion(tmp_path, disabled_report):
    with serve_fake_endpoint(ScriptedJudge(can_perceive=False)) as server:
        result = run_audit(server, write_pairs(tmp_path / "pairs", SINGLE_TURN), tmp_path / "out")
    family = result.families["single-turn"]
    assert (family.oracle.value, family.staged.value) == (100, 50)


@pytest.mark.parametrize(
    ("prediction", "expected_accuracy", "expected_coverage"),
    [
        ([" Neutral", "ANGRY", "angry"], 50, 100),
        (["angry", "angry", "angry"], 0, 100),
        (["neutral", "angry"], 0, 0),
        (["neutral", "cross", "angry"], 0, 0),
    ],
)
def test_positional_perception_requires_every_turn_to_be_correct(
    tmp_path, disabled_report, prediction, expected_accuracy, expected_coverage
):
    def handle_request(request):
        return create_chat_response(
            {"reasoning": "", "pred": prediction if "turns" in request.data else "R1"}
        )

    with serve_fake_endpoint(handle_request) as server:
        result = run_audit(server, write_pairs(tmp_path / "pairs", POSITIONAL), tmp_path / "out")
    family = result.families["positional"]
    assert (family.perception.value, family.perception_coverage) == (
        expected_accuracy,
        expected_coverage,
    )
    assert family.staged_coverage == expected_coverage


def test_invalid_answers_count_as_wrong_and_are_not_retried_on_resume(tmp_path, disabled_report):
    def answer_invalid_label_when_angry(request):
        if get_probe_name(request) == "pointwise" and get_audio_clips(request)[0][0] < 0.5:
            return create_chat_response({"reasoning": "", "pred": "R0"})
        return ScriptedJudge()(request)

    pairs = write_pairs(tmp_path / "pairs", SINGLE_TURN, SINGLE_TURN)
    with serve_fake_endpoint(answer_invalid_label_when_angry) as server:
        [headline] = run_audit(server, pairs, tmp_path / "out").summary.headlines
        server.requests.clear()
        assert run_audit(server, pairs, tmp_path / "out").summary.headlines == [headline]
        assert not server.requests
    assert (headline.pointwise.value, headline.coverage) == (50, 50)
    assert headline.finding == "invalid-answers"
    lines = map(json.loads, (tmp_path / "out/answers.jsonl").read_text().splitlines())
    invalid = [line for line in lines if line["pred"] is None]
    assert [(line["probe"], line["variant"]) for line in invalid] == [("pointwise", 1)] * 2
    assert "R0" in (tmp_path / f"out/judgements/{invalid[0]['judgement']}.json").read_text()


def test_an_outage_stops_the_audit_without_lowering_the_resumed_score(
    tmp_path, disabled_report, monkeypatch
):
    monkeypatch.setattr(
        runner, "Judge", partial(Judge, retry_policy=FakeClock().create_retry_policy())
    )
    pairs, output_directory = write_pairs(tmp_path / "pairs", SINGLE_TURN), tmp_path / "out"
    with (
        serve_fake_endpoint(
            lambda request: (
                FakeResponse(503)
                if get_probe_name(request) == "oracle"
                else ScriptedJudge()(request)
            )
        ) as server,
        pytest.raises(JudgeError, match="resume"),
    ):
        run_audit(server, pairs, output_directory)
    assert not (output_directory / "audit.json").exists()
    with serve_fake_endpoint(ScriptedJudge()) as server:
        result = run_audit(server, pairs, output_directory)
    assert {get_probe_name(request) for request in server.requests} == {"oracle"}
    assert result.families["single-turn"].oracle.value == 100


def test_an_audit_does_not_overwrite_another_audit_or_report(tmp_path, disabled_report):
    pairs, output_directory = write_pairs(tmp_path / "pairs", SINGLE_TURN), tmp_path / "out"
    (tmp_path / "report.html").write_text("mine")
    with serve_fake_endpoint(ScriptedJudge()) as server:
        run_audit(server, pairs, output_directory)
        with pytest.raises(InputError, match="contains an audit of scripted"):
            run_audit(server, pairs, output_directory, model="another")
        with pytest.raises(InputError, match="contains an audit of other pairs"):
            run_audit(server, write_pairs(tmp_path / "others", IN_CONTEXT), output_directory)
        with pytest.raises(InputError, match="not from an audit"):
            run_audit(server, pairs, tmp_path)
