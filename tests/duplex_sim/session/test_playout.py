from itertools import pairwise

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from duplex_sim.session.playout import Playout

SAMPLE_RATE_HZ = 1000


def create_loud_pcm(length_s):
    return np.full(round(length_s * SAMPLE_RATE_HZ), 1000, "<i2").tobytes()


def find_audible_spans(playout, end_s):
    edges = np.flatnonzero(np.diff(playout.get_pcm(0, end_s) != 0, prepend=False, append=False))
    return [tuple(pair) for pair in (edges / SAMPLE_RATE_HZ).reshape(-1, 2)]


def test_chunk_plays_after_the_previous_chunk():
    playout = Playout(SAMPLE_RATE_HZ)
    playout.push(create_loud_pcm(1), 0.5)
    playout.push(create_loud_pcm(1), 0.6)
    assert find_audible_spans(playout, 5) == [(0.5, 2.5)]


def test_silence_between_replies_is_kept_without_packets():
    playout = Playout(SAMPLE_RATE_HZ)
    playout.push(create_loud_pcm(1), 1)
    playout.push(create_loud_pcm(1), 9)
    assert find_audible_spans(playout, 12) == [(1, 2), (9, 10)]


def test_a_stall_followed_by_a_burst_is_counted_once():
    playout = Playout(SAMPLE_RATE_HZ)
    for chunk_index in range(30):
        due_s = chunk_index / 10
        playout.push(create_loud_pcm(0.1), 1.5 if 1 <= due_s < 1.5 else due_s)
    assert find_audible_spans(playout, 5) == [(0, 1), (1.5, 3.5)]


def test_audio_cleared_before_playback_is_not_recorded():
    playout = Playout(SAMPLE_RATE_HZ)
    playout.push(create_loud_pcm(10), 1)
    playout.clear(2)
    playout.push(create_loud_pcm(1), 3)
    assert find_audible_spans(playout, 12) == [(1, 2), (3, 4)]
    assert playout.cuts_s == [2]


def test_clearing_only_silence_is_not_a_cut():
    playout = Playout(SAMPLE_RATE_HZ)
    playout.push(create_loud_pcm(1) + bytes(2 * SAMPLE_RATE_HZ), 0)
    playout.clear(1.5)
    playout.clear(5)
    assert playout.cuts_s == []


def test_clearing_faint_noise_after_the_speech_is_not_a_cut():
    playout = Playout(SAMPLE_RATE_HZ)
    playout.push(
        np.repeat(np.array([9000, 200], "<i2"), [SAMPLE_RATE_HZ, 3 * SAMPLE_RATE_HZ]).tobytes(), 0
    )
    playout.clear(1.5)
    assert playout.cuts_s == []


def test_a_clear_from_an_agent_that_streams_in_real_time_is_a_cut():
    playout = Playout(SAMPLE_RATE_HZ)
    playout.push(create_loud_pcm(0.02), 1)
    playout.clear(1.03)
    assert playout.cuts_s == [1.03]


def test_only_audio_that_arrives_well_before_playback_counts_as_sent_ahead():
    paced, unpaced = Playout(SAMPLE_RATE_HZ), Playout(SAMPLE_RATE_HZ)
    for second in range(6):
        paced.push(create_loud_pcm(1), second)
        unpaced.push(create_loud_pcm(1), 0)
    unpaced.clear(4)
    assert paced.sent_ahead == []
    assert unpaced.sent_ahead == [(1, 4)]


@given(st.binary(min_size=2, max_size=400), st.lists(st.integers(0, 400)))
def test_every_sample_is_kept_for_any_chunk_boundaries(stream, split_offsets):
    playout = Playout(SAMPLE_RATE_HZ)
    edges = [0, *sorted(split_offsets), len(stream)]
    for start, end in pairwise(edges):
        playout.push(stream[start:end], 1)
    even_length = len(stream) // 2 * 2
    assert playout.get_pcm(1, 2).tobytes() == stream[:even_length].ljust(2 * SAMPLE_RATE_HZ, b"\0")


@given(st.lists(st.tuples(st.integers(0, 300), st.none() | st.integers(0, 500))))
def test_played_audio_never_changes(steps):
    playout, now_ms = Playout(SAMPLE_RATE_HZ), 0
    for wait_ms, length_ms in steps:
        now_ms += wait_ms
        before = playout.get_pcm(0, now_ms / SAMPLE_RATE_HZ)
        if length_ms is None:
            playout.clear(now_ms / SAMPLE_RATE_HZ)
        else:
            playout.push(create_loud_pcm(length_ms / SAMPLE_RATE_HZ), now_ms / SAMPLE_RATE_HZ)
        assert np.array_equal(playout.get_pcm(0, now_ms / SAMPLE_RATE_HZ), before)
