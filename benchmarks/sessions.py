"""Measures concurrent sessions on one core, and the error of their latencies against known timing.

The simulator runs with its defaults: it anchors events, ends sessions early and records them. The
agent is a process on another core behind a real WebSocket, so the error includes pacing, transport,
playout, storage and speech detection. Unmodified Silero measures the same recordings as a baseline.
The benchmark needs two cores.
"""

import argparse
import asyncio
import json
import os
import socket
import subprocess
import sys
import tempfile
import time
from array import array
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from unittest.mock import patch

import numpy as np
import soundfile

from benchmarks.known_agent import find_audible_indices
from duplex_sim.audio import SAMPLE_RATE_HZ, Audio, resample_track
from duplex_sim.session.base import MessageSender
from duplex_sim.session.pacer import Pacer
from duplex_sim.span import Span
from duplex_sim.transport.connection import WebSocketConnection
from duplex_sim.transport.receive_cpu_time import RECEIVE_CPU_TIME
from orchestrator.paths import DEMO_SET
from orchestrator.runs.agent_factory import AgentSpec, create_url_agent
from orchestrator.runs.evaluation import Evaluation, run_evaluations, validate_dataset
from orchestrator.runs.supervisor import SupervisorConfig
from orchestrator.sandboxes.remote import RemoteAgent
from scoring.common.progress import ignore_progress
from scoring.duplex.samples import DuplexSessionSpec
from scoring.results import read_results
from scoring.samples import load_audio
from scoring.settings import PlaybackSettings, Scoring
from scoring.vad.detection import detect_speech_with_default_silero

REQUEST_END_S, EVENT_S, LENGTH_S = 5.0, 6.5, 20.0
CONCURRENCY, SAMPLES_PER_SLOT = 410, 5
"""A few slots are always between sessions, so this concurrency keeps 400 sessions active."""

MEASUREMENT_NAMES = ("onset", "cut", "first response", "stop", "response")
"""The start (onset) and end (cut) of the agent's first answer, followed by the three latencies."""
MAX_SILERO_SESSIONS = 200
"""Unmodified Silero is slow, and this many sessions are enough for its statistics."""


@dataclass(frozen=True)
class LoadResult:
    """The results of one load test."""

    mean_concurrency: float
    """The mean number of active sessions, from the end of ramp-up until the last session starts."""
    cpu_utilization: float
    """The fraction of its core that the simulator used during the same period."""
    session_s: float
    """The mean duration of a session."""
    replays: int
    """The number of sessions that were run again because the simulator was late."""
    late_ms: np.ndarray
    """The send lateness of every frame, including the frames of replayed sessions.

    The CPU time spent receiving the agent's messages is not subtracted.
    """
    late_for_agent_ms: np.ndarray
    """The lateness that the agent measured, which adds two socket transfers and its own delays."""
    errors_ms: dict[str, np.ndarray]
    """The absolute error in each session, for each of `MEASUREMENT_NAMES`."""
    silero_errors_ms: dict[str, np.ndarray]


def load_voice_clips(path: Path) -> list[Audio]:
    """Return each distinct utterance of a dataset, trimmed and scaled to half of full scale."""
    dataset, clips = validate_dataset(path, None, False, ignore_progress), {}
    for sample in dataset.samples:
        audio = load_audio(dataset.files, sample.track)
        for utterance in sample.utterances:
            clip = audio[
                round(utterance.speech.start_s * SAMPLE_RATE_HZ) : round(
                    utterance.speech.end_s * SAMPLE_RATE_HZ
                )
            ]
            first, last = find_audible_indices(clip)[[0, -1]]
            if "[break]" not in utterance.text and last - first < 4.5 * SAMPLE_RATE_HZ:
                clips[utterance.text] = clip[first : last + 1] / np.abs(clip).max() / 2
    return list(clips.values())


def write_dataset(work_directory: Path, clips: list[Audio], sample_count: int) -> None:
    """Write a dataset of `sample_count` samples whose requests and events are `clips`.

    The annotations are imprecise, like HumDial's, so the user's speech boundaries must also be
    detected.
    """
    work_directory.mkdir()
    for index, (request, event) in enumerate(zip([clips[-1], *clips], clips, strict=False)):
        audio = np.zeros(round(LENGTH_S * SAMPLE_RATE_HZ), np.float32)
        audio[: round(REQUEST_END_S * SAMPLE_RATE_HZ)][-len(request) :] = request
        audio[round(EVENT_S * SAMPLE_RATE_HZ) :][: len(event)] = event
        soundfile.write(work_directory / f"{index}.wav", audio, SAMPLE_RATE_HZ)
    segments = [{"start": 0, "end": REQUEST_END_S + 0.4}, {"start": EVENT_S - 0.4, "end": 11.5}]
    with (work_directory / "manifest.jsonl").open("w") as manifest:
        for index in range(sample_count):
            line = {"id": str(index), "audio": f"{index % len(clips)}.wav", "segments": segments}
            print(json.dumps(line | {"scenario": "negation", "language": "en"}), file=manifest)


class SessionCountingAgent(RemoteAgent):
    """A remote agent that periodically records the number of its active sessions.

    Its address is a TCP port, or a Unix socket like the one that the Docker sandbox uses.
    """

    def __init__(self, address: int | Path, sampling_range: range) -> None:
        """Sampling runs while the number of started sessions is in `sampling_range`."""
        super().__init__(f"ws://127.0.0.1:{address if isinstance(address, int) else 80}")
        self.unix_socket = address if isinstance(address, Path) else None
        self.sampling_range, self.started_session_count = sampling_range, 0
        self.load_samples: list[tuple[int, float, float]] = []
        """Tuples of the active session count, the monotonic time and this process's CPU time."""

    async def connect(self) -> WebSocketConnection:
        connection = await WebSocketConnection.open(self._url, unix_socket=self.unix_socket)
        self._connections.append(connection)
        self.started_session_count += 1
        if self.started_session_count == self.sampling_range.start:
            self.sample_load()
        return connection

    def sample_load(self) -> None:
        self._prune_closed_connections()
        self.load_samples.append((len(self._connections), time.monotonic(), time.process_time()))
        if self.started_session_count in self.sampling_range:
            asyncio.get_running_loop().call_later(0.2, self.sample_load)


@contextmanager
def start_known_agent(
    work_directory: Path, clips: list[Audio], over_tcp: bool = False, streams: bool = False
) -> Iterator[int | Path]:
    """Start `benchmarks.known_agent`, and yield its TCP port or the path of its Unix socket.

    The agent and this process are pinned to different cores. If `streams` is set, the agent streams
    its replies in real time.
    """
    np.savez(work_directory / "voices.npz", *clips)
    with socket.create_server(("127.0.0.1", 0)) as port_probe:
        address = port_probe.getsockname()[1] if over_tcp else work_directory / "agent.sock"
    cores = os.sched_getaffinity(0)
    simulator_core, agent_core, *_ = sorted(cores)
    command = [
        sys.executable,
        "-m",
        "benchmarks.known_agent",
        work_directory,
        str(address),
        str(streams),
    ]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as agent:
        try:
            os.sched_setaffinity(agent.pid, {agent_core})
            os.sched_setaffinity(0, {simulator_core})
            agent.stdout.readline()
            yield address
        finally:
            agent.kill()
            os.sched_setaffinity(0, cores)


@contextmanager
def collect_pacer_lateness() -> Iterator[list[array]]:
    """Yield a list that collects the lateness values of each session's pacer."""
    lateness_s = []

    def create_observed_pacer(sender: MessageSender) -> Pacer:
        lateness_s.append((pacer := Pacer(sender)).lateness_s)
        return pacer

    with (
        patch("duplex_sim.session.duplex.Pacer", create_observed_pacer),
        patch.object(RECEIVE_CPU_TIME, "get_cpu_s_since", lambda _: 0),
    ):
        yield lateness_s


def measure_load(
    work_directory: Path,
    path: Path,
    concurrency: int,
    samples_per_slot: int,
    over_tcp: bool = False,
    streams: bool = False,
) -> LoadResult:
    """Run a load test of `concurrency` sessions with speech clips from the dataset at `path`."""
    clips = load_voice_clips(path)
    write_dataset(work_directory / "data", clips, samples_per_slot * concurrency)
    dataset = validate_dataset(work_directory / "data", None, False, ignore_progress)
    with (
        start_known_agent(work_directory, clips, over_tcp, streams) as address,
        collect_pacer_lateness() as late_s,
    ):
        counting_agent = SessionCountingAgent(
            address, range(concurrency, samples_per_slot * concurrency)
        )
        run_directory = work_directory / "run"
        agent = AgentSpec(create_url_agent("ws://known").identity, lambda _: counting_agent)
        evaluation = Evaluation(
            dataset,
            agent,
            run_directory,
            PlaybackSettings(),
            Scoring(),
            SupervisorConfig(),
            concurrency,
        )
        [result] = run_evaluations([evaluation], ignore_progress)
    arena_errors_s, silero_errors_s = [], []
    for sample, row in zip(dataset.samples, read_results(run_directory)[1], strict=True):
        stored = DuplexSessionSpec(sample).get_stored_recording(run_directory)
        log = stored.read_log()
        true_times = json.loads(log.text)
        length_s = len(clips[int(sample.id) % len(clips)]) / SAMPLE_RATE_HZ
        event = Span(EVENT_S, EVENT_S + length_s).shift_by(log.event_shift_s)
        expected = compute_measurements(
            REQUEST_END_S,
            event,
            true_times["onset_s"],
            true_times["cut_s"],
            true_times["response_s"],
        )
        if len(silero_errors_s) < MAX_SILERO_SESSIONS:
            user, agent_track, rate = stored.read_tracks()
            tracks = (
                detect_speech_with_default_silero(resample_track(pcm, rate, SAMPLE_RATE_HZ))
                for pcm in (user, agent_track)
            )
            silero_errors_s.append(
                compute_silero_measurements(*tracks, event, true_times["clear_s"]) - expected
            )
        # If the agent pauses before the event and sends `audio.clear` during that pause, the
        # scoring rules extend its turn until the `audio.clear`.
        if true_times["cut_s"] <= event.start_s:
            expected[MEASUREMENT_NAMES.index("stop")] = true_times["clear_s"] - event.start_s
        answer = [span for span in row["agent_speech"] if span[0] < true_times["clear_s"]]
        latencies = [row[f"{name}_latency_s"] for name in ("first_response", "stop", "response")]
        arena_errors_s.append(np.array([answer[0][0], answer[-1][1], *latencies], float) - expected)
    session_counts, clock_s, cpu_s = np.transpose(counting_agent.load_samples)
    return LoadResult(
        mean_concurrency=session_counts.mean(),
        cpu_utilization=np.ptp(cpu_s) / np.ptp(clock_s),
        session_s=result.sessions.total_s / result.sessions.count,
        replays=result.sessions.replays,
        late_ms=1000 * np.concatenate(late_s),
        late_for_agent_ms=1000 * np.fromfile(work_directory / "late_s"),
        errors_ms=dict(zip(MEASUREMENT_NAMES, 1000 * np.abs(arena_errors_s).T, strict=True)),
        silero_errors_ms=dict(
            zip(MEASUREMENT_NAMES, 1000 * np.abs(silero_errors_s).T, strict=True)
        ),
    )


def compute_measurements(
    request_end_s: float, event: Span, onset_s: float, cut_s: float, response_s: float
) -> np.ndarray:
    """Return the speech boundaries and the latencies in the order of `MEASUREMENT_NAMES`."""
    latencies_s = onset_s - request_end_s, cut_s - event.start_s, response_s - event.end_s
    return np.array([onset_s, cut_s, *latencies_s])


def compute_silero_measurements(
    user: list[Span], agent: list[Span], event: Span, clear_s: float
) -> np.ndarray:
    """Return the measurements from Silero's spans, or NaN values if it missed an utterance."""
    request = [span for span in user if span.start_s < REQUEST_END_S]
    answer = [span for span in agent if span.start_s < clear_s]
    event_spans, response = user[len(request) :], agent[len(answer) :]
    if not (request and answer and event_spans and response):
        return np.full(len(MEASUREMENT_NAMES), np.nan)
    event = Span(event_spans[0].start_s, event_spans[-1].end_s)
    return compute_measurements(
        request[-1].end_s, event, answer[0].start_s, answer[-1].end_s, response[0].start_s
    )


def print_load(load: LoadResult) -> None:
    print(
        f"{load.mean_concurrency:.0f} sessions of {load.session_s:.1f} s at once, on "
        f"{load.cpu_utilization:.0%} of a core, with {load.replays} replays"
    )
    for label, late_ms in (("as sent", load.late_ms), ("for the agent", load.late_for_agent_ms)):
        p50, p99, worst = np.percentile(late_ms, [50, 99, 100])
        print(f"Frames late {label}: median {p50:.1f} ms, p99 {p99:.1f}, worst {worst:.1f}")
    print(f"{'error, ms':16}{'mean':>8}{'p95':>8}{'worst':>8}{'Silero mean':>14}{'p95':>8}")
    for name, arena_errors_ms in load.errors_ms.items():
        silero_errors_ms = load.silero_errors_ms[name]
        print(
            f"{name:16}{arena_errors_ms.mean():8.1f}{np.percentile(arena_errors_ms, 95):8.1f}"
            f"{arena_errors_ms.max():8.1f}"
            f"{np.nanmean(silero_errors_ms):14.1f}{np.nanpercentile(silero_errors_ms, 95):8.1f}"
        )
    print(
        "Sessions excluded from Silero's statistics because it missed speech: "
        f"{np.isnan(silero_errors_ms).sum()}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "voices",
        type=Path,
        nargs="?",
        default=DEMO_SET,
        help="The dataset that supplies the speech clips.",
    )
    parser.add_argument("--concurrency", type=int, default=CONCURRENCY)
    parser.add_argument(
        "--rounds",
        type=int,
        default=SAMPLES_PER_SLOT,
        help="The number of samples per concurrent slot.",
    )
    parser.add_argument(
        "--tcp",
        action="store_true",
        help="Connect over TCP, as --url does, not over a Unix socket.",
    )
    parser.add_argument(
        "--streams", action="store_true", help="Make the agent stream its replies in real time."
    )
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as work_directory:
        print_load(
            measure_load(
                Path(work_directory),
                arguments.voices,
                arguments.concurrency,
                arguments.rounds,
                arguments.tcp,
                arguments.streams,
            )
        )


if __name__ == "__main__":
    main()
