"""Measures the latency and the CPU time that each adapter adds.

The codecs and resamplers are measured alone first, by cross-correlation. Whole sessions then run
against servers with known timing, with output delays of 0 s and 1 s, on a simulated clock and over
real sockets.
"""

import argparse
import asyncio
import sys
import tempfile
import time
from itertools import product
from pathlib import Path

import numpy as np
import soxr
import sphn

from duplex_sim.adapters.connect import ADAPTERS
from duplex_sim.adapters.connection_config import ConnectionConfig, WireProtocol
from duplex_sim.adapters.resampler import StreamingResampler
from duplex_sim.agents import SAMPLE_RATE, answer
from duplex_sim.audio import SAMPLE_RATE_HZ, Audio, resample, to_pcm
from duplex_sim.protocol import FRAME_S, FRAME_SAMPLES
from duplex_sim.recording import Recording
from duplex_sim.session.duplex import DuplexScript
from orchestrator.runs.agent_factory import create_process_agent
from orchestrator.runs.shard import run_in_real_time
from orchestrator.runs.supervisor import Supervisor, SupervisorConfig
from tests.support.agents import fake_servers

AUDIO_DURATION_S = 4
PORT = 18_765


def measure_lag_ms(processed: Audio, original: Audio) -> float:
    """Return the delay of `processed` relative to `original`, from their cross-correlation."""
    correlation = np.correlate(processed, original[: -SAMPLE_RATE // 5], "valid")
    return 1000 * int(correlation.argmax()) / SAMPLE_RATE


def print_component_costs() -> None:
    """Print the delay of the resamplers and of Opus, and the CPU time of each adapter."""
    original = answer()[: AUDIO_DURATION_S * SAMPLE_RATE]
    frames = resample(original, SAMPLE_RATE, SAMPLE_RATE_HZ).reshape(-1, FRAME_SAMPLES)
    resampler, stream = (
        StreamingResampler(SAMPLE_RATE_HZ, SAMPLE_RATE),
        soxr.ResampleStream(SAMPLE_RATE_HZ, SAMPLE_RATE, 1),
    )
    resampled = np.concatenate([resampler.push(frame) for frame in frames])
    print(f"Resampler, 16 to 24 kHz: {measure_lag_ms(resampled, original):.1f} ms")
    output_s = np.cumsum([len(stream.resample_chunk(frame)) for frame in frames]) / SAMPLE_RATE
    buffered_ms = 1000 * (FRAME_S * np.arange(1, len(frames) + 1) - output_s)
    print(f"soxr's stream, for comparison: {buffered_ms.min():.1f} to {buffered_ms.max():.1f} ms")
    pages = sphn.OpusStreamWriter(SAMPLE_RATE).append_pcm(original)
    decoded = sphn.OpusStreamReader(SAMPLE_RATE).append_bytes(pages)
    print(f"Opus, one way: {measure_lag_ms(decoded, original):.1f} ms")
    for name, (protocol, create_peer, _) in fake_servers.FAKE_SERVERS.items():
        if protocol in ADAPTERS:
            cpu_s = measure_translation_cpu_s(WireProtocol(protocol), create_peer, frames)
            print(f"{name}: {1000 * cpu_s / AUDIO_DURATION_S:.1f} ms of CPU per second of audio")


def measure_translation_cpu_s(protocol: WireProtocol, create_peer: type, frames: Audio) -> float:
    """Return the CPU time that the adapter needs to translate `frames` and the replies to them."""
    pcm_frames = [to_pcm(frame).tobytes() for frame in frames]
    adapter, peer = ADAPTERS[protocol](), create_peer()
    start_cpu_s = time.thread_time()
    sent = [
        translated.message
        for frame in pcm_frames
        for translated in adapter.translate_session_message(frame)
    ]
    cpu_s = time.thread_time() - start_cpu_s
    replies = [reply for message in sent for reply in peer.receive(message)]
    start_cpu_s = time.thread_time()
    for reply in replies:
        list(adapter.translate_agent_message(reply, 0))
    return cpu_s + time.thread_time() - start_cpu_s


def run_simulated_sessions(
    name: str, output_delay_s: float, starts_s: list[float], _: int
) -> list[Recording]:
    return [
        fake_servers.simulate_server_session(name, start_s, output_delay_s) for start_s in starts_s
    ]


def run_socket_sessions(
    name: str, output_delay_s: float, starts_s: list[float], concurrency: int
) -> list[Recording]:
    """Run a real-time session against the fake server `name` for each start time in `starts_s`.

    A session in which the simulator sent audio too late is run again.
    """
    command = [sys.executable, "-m", fake_servers.__name__, name, str(output_delay_s)]
    agent = create_process_agent(
        command,
        name,
        ConnectionConfig.from_protocol(WireProtocol(fake_servers.FAKE_SERVERS[name][0]), PORT),
    )
    pending_starts_s, recordings = list(starts_s), {}

    async def run_pending_sessions(supervisor: Supervisor) -> None:
        while pending_starts_s:
            recording = await supervisor.run_session(
                DuplexScript(fake_servers.create_user_track(start_s := pending_starts_s.pop()))
            )
            assert not recording.log.fault, recording.log.fault_message
            recordings[start_s] = recording
            if recording.log.is_platform_fault:
                pending_starts_s.append(start_s)

    async def run_all_sessions(log_directory: Path) -> None:
        supervisor = Supervisor(agent, SupervisorConfig(), 3_600, log_directory)
        try:
            await asyncio.gather(*(run_pending_sessions(supervisor) for _ in range(concurrency)))
        finally:
            await supervisor.stop()

    with tempfile.TemporaryDirectory() as log_directory:
        run_in_real_time(run_all_sessions(Path(log_directory)))
    return [recordings[start_s] for start_s in starts_s]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sessions", type=int, default=20)
    parser.add_argument("--concurrency", type=int, default=2)
    parser.add_argument(
        "--no-sockets",
        action="store_true",
        help="Skip the real-time sessions, which need an idle machine.",
    )
    options = parser.parse_args()
    print_component_costs()
    starts_s = list(
        np.random.default_rng(0).integers(
            SAMPLE_RATE_HZ // 5, SAMPLE_RATE_HZ // 2, options.sessions
        )
        / SAMPLE_RATE_HZ
    )
    runners = {"simulated": run_simulated_sessions} | (
        {} if options.no_sockets else {"sockets": run_socket_sessions}
    )
    for title, run_sessions in runners.items():
        print(f"{title + ', ms':18}{'delay':>10}{'mean':>8}{'p95':>8}{'worst':>8}")
        for (name, (_, _, delay_s)), output_delay_s in product(
            fake_servers.FAKE_SERVERS.items(), (0, 1)
        ):
            recordings = run_sessions(name, output_delay_s, starts_s, options.concurrency)
            reply_lateness_s = np.array(
                list(map(fake_servers.measure_reply_lateness_s, recordings, starts_s, strict=True))
            )
            errors_ms = 1000 * np.abs(reply_lateness_s - delay_s - output_delay_s)
            statistics = errors_ms.mean(), np.percentile(errors_ms, 95), errors_ms.max()
            print(
                f"{name:18}{output_delay_s:8} s"
                + "".join(f"{statistic:8.1f}" for statistic in statistics)
            )


if __name__ == "__main__":
    main()
