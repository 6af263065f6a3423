"""Transcription in a background process during a run, which fills the ASR cache for scoring."""

import multiprocessing
import os
import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from multiprocessing.queues import Queue
from pathlib import Path
from queue import Empty

from duplex_sim.errors import ArenaError
from scoring.common.progress import ignore_progress
from scoring.duplex.features import extract_features
from scoring.duplex.samples import DuplexSample
from scoring.settings import Scoring

MIN_SPARE_CORES = 2
"""The number of cores that local transcription needs in addition to the agent's cores.

The simulator uses one of them for pacing, and Whisper uses the others.
"""

MAX_BATCH_SIZE = 32
LOWEST_PRIORITY_NICENESS = 19


def can_transcribe_in_background(run_directory: Path, scoring: Scoring, agent_cores: float) -> bool:
    """Return whether a transcriber is set and can run without slowing the pacing or the agent.

    A remote transcriber always qualifies. A local one must not use the GPU, and needs
    `MIN_SPARE_CORES` cores in addition to `agent_cores`.
    """
    transcriber = scoring.create_transcriber(run_directory)
    if transcriber is None or transcriber.settings.url:
        return transcriber is not None
    spare_cores = (os.process_cpu_count() or 1) - agent_cores
    return not transcriber.uses_local_gpu and spare_cores >= MIN_SPARE_CORES


@contextmanager
def transcribe_in_background(
    run_directory: Path, scoring: Scoring
) -> Iterator[Callable[[DuplexSample], None]]:
    """Start the background process, and yield a function that queues a recorded sample for it."""
    context = multiprocessing.get_context("spawn")
    samples: Queue[DuplexSample] = context.Queue()
    samples.cancel_join_thread()
    process = context.Process(
        target=_transcribe_queued_samples, args=(samples, run_directory, scoring), daemon=True
    )
    process.start()
    try:
        yield samples.put
    finally:
        process.kill()
        process.join()
        samples.close()


def _transcribe_queued_samples(
    samples: Queue[DuplexSample], run_directory: Path, scoring: Scoring
) -> None:
    os.nice(LOWEST_PRIORITY_NICENESS)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    transcriber = scoring.create_transcriber(run_directory)
    parent = multiprocessing.parent_process()
    while parent and parent.is_alive():
        batch: list[DuplexSample] = []
        with suppress(Empty):
            batch.append(samples.get(timeout=1))
            while len(batch) < MAX_BATCH_SIZE:
                batch.append(samples.get_nowait())
        # Scoring repeats a failed transcription, and reports the error if it fails again.
        with suppress(ArenaError):
            extract_features(batch, run_directory, scoring, transcriber, ignore_progress)
