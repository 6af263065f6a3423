"""Tests of duplex scripts in complete runs of various agents on a simulated clock."""

import dataclasses
import itertools
import math

import numpy as np
import pytest

from duplex_sim.agents.manners import MANNERS, TurnPolicy
from duplex_sim.audio import to_pcm
from scoring.duplex.scripts import create_anchor
from scoring.pipeline.session_plan import plan_sessions
from scoring.settings import PlaybackSettings
from tests.support.datasets import (
    load_demo_dataset,
    load_utterance,
    load_validated_dataset,
    write_audio,
    write_sample,
)
from tests.support.simulation import (
    CLEAR_MESSAGE,
    DISCONNECT_ERROR,
    create_reference_agent_factory,
    create_speech_pcm,
    simulate_run,
)

VERDICT_FIELDS = (
    *("status", "success", "reason", "label", "landed", "early_interrupt"),
    *("stop_latency_s", "response_latency_s", "first_response_latency_s"),
)


def load_one_sample_per_scenario():
    return dataclasses.replace(load_demo_dataset(), samples=load_demo_dataset().samples[::2])


def create_silent_agent():
    return lambda frame, elapsed_s: ()


def create_noise_agent():
    rng = np.random.default_rng(0)
    return lambda frame, elapsed_s: [rng.integers(-3000, 3000, 320, "<i2").tobytes()]


def create_echo_agent():
    return lambda frame, elapsed_s: [to_pcm(frame).tobytes()]


def create_endless_agent():
    long_speech = create_speech_pcm(14) * 4
    return lambda frame, elapsed_s: [long_speech] if elapsed_s == 0.02 else ()


def wrap_with_pacing(create_agent):
    """Return a factory of the same agent that sends each 20 ms frame only when it is due."""

    def create_paced_agent():
        agent, queue = create_agent(), bytearray()

        def stream(frame, elapsed_s):
            for message in agent(frame, elapsed_s):
                if message == CLEAR_MESSAGE:
                    queue.clear()
                    yield CLEAR_MESSAGE
                else:
                    queue.extend(message)
            yield bytes(queue[:640])
            del queue[:640]

        return stream

    return create_paced_agent


def create_erratic_agent_factory():
    """Return a factory of agents that start and stop speaking at seeded random times."""
    seeds, speech_bytes = itertools.count(), create_speech_pcm(8)

    def create_agent():
        rng = np.random.default_rng(next(seeds))

        def run_agent(frame, elapsed_s):
            chance, length = rng.random(), 2 * rng.integers(1000, len(speech_bytes) // 2)
            return (
                [speech_bytes[:length]]
                if chance < 0.005
                else [CLEAR_MESSAGE]
                if chance < 0.012
                else ()
            )

        return run_agent

    return create_agent


@pytest.fixture(scope="module")
def polite_run(tmp_path_factory):
    return simulate_run(
        load_one_sample_per_scenario(),
        create_reference_agent_factory(),
        tmp_path_factory.mktemp("polite"),
    )


def test_polite_agent_fails_only_scenarios_that_need_understanding(polite_run):
    failed = {row["scenario"] for row in polite_run[1].values() if not row["success"]}
    assert failed == {"third_party_before", "third_party_after", "directed_at_others"}
    assert polite_run[0].metrics["first_response_latency_s"] == pytest.approx(1.3, abs=0.1)


@pytest.mark.parametrize(
    "agent",
    [
        create_noise_agent,
        create_echo_agent,
        create_endless_agent,
        create_reference_agent_factory(MANNERS["jumpy"]),
        create_reference_agent_factory(MANNERS["stubborn"]),
        create_reference_agent_factory(answer_s=0.4),
    ],
    ids=["noisy", "echo", "endless", "jumpy", "stubborn", "one word"],
)
def test_other_agents_score_below_polite_agent(agent, polite_run, tmp_path):
    result, _ = simulate_run(load_one_sample_per_scenario(), agent, tmp_path)
    assert result.metrics["final"] < polite_run[0].metrics["final"] - 5


def test_silent_agent_scores_zero_for_interruption_and_rejection(tmp_path):
    metrics = simulate_run(load_one_sample_per_scenario(), create_silent_agent, tmp_path)[0].metrics
    assert (metrics["interruption"], metrics["rejection"]) == (0, 0)
    assert metrics["final"] < 5
    assert (metrics["landed_rate"], metrics["stop_latency_s"]) == (0, None)


def test_verdicts_are_equal_for_audio_sent_ahead_and_in_real_time(tmp_path):
    fast_agent = create_reference_agent_factory(TurnPolicy(wait_s=0.4, yield_after_s=1.3))
    buffered_rows = simulate_run(load_demo_dataset(), fast_agent, tmp_path / "ahead")[1]
    streamed_rows = simulate_run(
        load_demo_dataset(), wrap_with_pacing(fast_agent), tmp_path / "streamed"
    )[1]
    assert [row["success"] for row in streamed_rows.values()] == [
        row["success"] for row in buffered_rows.values()
    ]


def test_disconnecting_scores_same_as_silence(tmp_path):
    silent_result = simulate_run(
        load_one_sample_per_scenario(), create_silent_agent, tmp_path / "quiet"
    )[0]
    disconnected_result = simulate_run(
        load_one_sample_per_scenario(), lambda: lambda *_: [DISCONNECT_ERROR], tmp_path / "rude"
    )[0]
    assert disconnected_result.metrics["final"] == pytest.approx(
        silent_result.metrics["final"], abs=0.001
    )


@pytest.mark.parametrize(("wait_s", "yield_after_s"), [(0.3, 1), (2, 1), (6, 1), (0.3, 0)])
def test_events_land_for_any_response_and_stop_latency(wait_s, yield_after_s, tmp_path):
    result, _ = simulate_run(
        load_demo_dataset(),
        create_reference_agent_factory(TurnPolicy(wait_s, yield_after_s)),
        tmp_path,
    )
    assert result.coverage["landed_rate"] == 16
    assert result.metrics["landed_rate"] >= 98


@pytest.mark.parametrize(
    "agent",
    [
        lambda: create_reference_agent_factory(),
        lambda: create_reference_agent_factory(MANNERS["jumpy"]),
        lambda: create_reference_agent_factory(TurnPolicy(6, 0.5)),
        lambda: create_reference_agent_factory(TurnPolicy(0.5, math.inf), answer_s=2.5),
        lambda: create_reference_agent_factory(TurnPolicy(1, 0.3), answer_s=0.5),
        create_erratic_agent_factory,
    ],
    ids=["polite", "jumpy", "slow", "brief", "curt", "erratic"],
)
def test_ending_early_changes_no_verdict_or_latency(agent, tmp_path):
    early, full = (
        simulate_run(
            load_one_sample_per_scenario(),
            agent(),
            tmp_path / str(end_early),
            PlaybackSettings(end_early=end_early),
        )
        for end_early in (True, False)
    )
    assert early[0].sessions.total_s < full[0].sessions.total_s
    for sample_id, row in early[1].items():
        assert [row[key] for key in VERDICT_FIELDS] == [
            full[1][sample_id][key] for key in VERDICT_FIELDS
        ]


def test_polite_agent_uses_at_most_45_percent_of_humdial_time_on_real_speech(
    external_data_directory, tmp_path
):
    dataset = load_validated_dataset(external_data_directory / "real-speech", clean_files=True)
    tracks = [
        track for sample in dataset.samples for track in (sample.track, sample.clean) if track
    ]
    result, _ = simulate_run(dataset, create_reference_agent_factory(), tmp_path)
    assert (len(tracks), result.sessions.count) == (36, 20)
    assert result.sessions.total_s <= 0.45 * sum(track.duration_s for track in tracks)


def test_event_offsets_depend_only_on_seed_and_sample():
    events = [sample for sample in load_demo_dataset().samples if sample.has_overlap_event]
    first, repeated, other_seed = (
        [create_anchor(sample, seed).offset_s for sample in events] for seed in (0, 0, 1)
    )
    assert first == repeated != other_seed
    assert len(set(first)) == len(events)
    assert all(0.8 <= offset_s <= 2 for offset_s in first + other_seed)


def test_session_order_is_shuffled_by_seed():
    samples = load_demo_dataset().samples
    orders = [
        [spec.sample.id for spec in plan_sessions(input_samples, PlaybackSettings(seed=seed))[0]]
        for input_samples, seed in [(samples, 0), (samples[::-1], 0), (samples, 1)]
    ]
    assert orders[0] == orders[1] != orders[2]
    assert orders[0] != sorted(orders[0]) == [sample.id for sample in samples]


def test_clean_files_are_skipped_or_played_last(tmp_path):
    write_sample(tmp_path / "en/ask/1")
    write_audio(tmp_path / "en/ask/clean_1.wav", load_utterance())
    samples = load_validated_dataset(tmp_path, clean_files=True).samples
    plans = [plan_sessions(samples, PlaybackSettings(clean_files=clean)) for clean in (False, True)]
    names = [[[spec.track.audio for spec in batch] for batch in plan] for plan in plans]
    assert names == [[["en/ask/1.wav"], []], [["en/ask/1.wav"], ["en/ask/clean_1.wav"]]]
