"""Tests of the latency that adapters add, on a simulated clock."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from duplex_sim.adapters.pipecat import SUPPORTED_SAMPLE_RATES_HZ
from duplex_sim.adapters.resampler import StreamingResampler
from tests.support.agents.fake_servers import (
    FAKE_SERVERS,
    measure_reply_lateness_s,
    simulate_server_session,
)

ADAPTED_SERVER_NAMES = [name for name in FAKE_SERVERS if name != "arena"]


@pytest.mark.parametrize("start_s", [0.2, 0.233, 0.271])
@pytest.mark.parametrize("name", ADAPTED_SERVER_NAMES)
def test_measured_latency_is_within_10_ms_of_the_true_latency_plus_the_documented_delay(
    name, start_s
):
    late_s = measure_reply_lateness_s(simulate_server_session(name, start_s), start_s)
    assert late_s == pytest.approx(2 * [FAKE_SERVERS[name][2]], abs=0.010)


@pytest.mark.parametrize("name", ADAPTED_SERVER_NAMES)
def test_output_delayed_by_one_second_is_measured_one_second_later(name):
    added_latency_s = np.subtract(
        *(
            measure_reply_lateness_s(simulate_server_session(name, 0.2, delay_s), 0.2)
            for delay_s in (1, 0)
        )
    )
    assert added_latency_s == pytest.approx([1, 1], abs=0.002)


def generate_tone(frequency_hz, rate, delay_s=0.0):
    return np.sin(2 * np.pi * frequency_hz * (np.arange(rate // 5) / rate - delay_s)).astype(
        np.float32
    )


@pytest.mark.parametrize("rate", SUPPORTED_SAMPLE_RATES_HZ)
@pytest.mark.parametrize("frequency_hz", [130, 2_800])
def test_resampler_preserves_a_tone_and_delays_it_by_2_ms(rate, frequency_hz):
    resampled = StreamingResampler(rate, 24_000).push(generate_tone(frequency_hz, rate))
    assert resampled[120:] == pytest.approx(
        generate_tone(frequency_hz, 24_000, 0.002)[120:], abs=0.002
    )


def test_tone_above_the_new_nyquist_frequency_does_not_alias():
    assert (
        np.abs(StreamingResampler(48_000, 24_000).push(generate_tone(12_500, 48_000))[120:]).max()
        < 0.001
    )


@given(st.sampled_from(SUPPORTED_SAMPLE_RATES_HZ), st.lists(st.integers(0, 1_600), max_size=8))
def test_resampler_output_is_independent_of_chunk_boundaries(rate, split_indices):
    audio, resampler = generate_tone(440, rate), StreamingResampler(rate, 24_000)
    chunks = [resampler.push(chunk) for chunk in np.split(audio, sorted(split_indices))]
    np.testing.assert_allclose(
        np.concatenate(chunks), StreamingResampler(rate, 24_000).push(audio), atol=1e-6
    )
