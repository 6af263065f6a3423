"""Measures the error of speech edges in noise, beside Silero with its default settings.

Each utterance of a dataset is measured whole and cut off in mid-word, in a track with 0.3 to 1 s
of background on each side. The true edges are the first and last samples within 40 dB of the
utterance's peak, before the noise is added. The SNR compares the mean power between those edges
with the mean power of the noise. A latency runs from the natural end of one utterance to the onset
of another, and both are in noise.

The true edges are valid only for clean utterances: a breath or a noise that is already in the
recording counts as speech if it is within 40 dB of the peak.
"""

import argparse
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.known_agent import find_audible_indices
from duplex_sim.audio import SAMPLE_RATE_HZ, Audio, read_audio
from duplex_sim.span import Span
from orchestrator.paths import DEMO_SET
from orchestrator.runs.evaluation import validate_dataset
from scoring.common.progress import ignore_progress
from scoring.samples import load_audio
from scoring.vad.detection import (
    detect_speech,
    detect_speech_with_default_silero,
    find_abrupt_ends_s,
)

type NoiseGenerator = Callable[[int, np.random.Generator], np.ndarray]

DETECTORS = detect_speech, detect_speech_with_default_silero
SNRS_DB = 10, 20, 30
LATENCY_GOALS_MS = {"clean": 5, "pink, 10 dB": 30, "keyboard, 30 dB": 30}
MIN_CUT_TIME_S = 0.3
MIN_LABELLED_PAUSE_S = 0.3
"""Only labelled edges next to a pause of this length are compared."""


@dataclass(frozen=True)
class Track:
    audio: Audio
    speech: Span
    """The true edges."""


def generate_white_noise(sample_count: int, rng: np.random.Generator) -> np.ndarray:
    return rng.standard_normal(sample_count)


def generate_pink_noise(sample_count: int, rng: np.random.Generator) -> np.ndarray:
    """Return noise with equal power in each octave above 20 Hz."""
    frequencies_hz = np.fft.rfftfreq(sample_count, 1 / SAMPLE_RATE_HZ)
    gains = (frequencies_hz >= 20) / np.sqrt(np.maximum(frequencies_hz, 20))
    return np.fft.irfft(np.fft.rfft(rng.standard_normal(sample_count)) * gains, sample_count)


def generate_hum(sample_count: int, rng: np.random.Generator) -> np.ndarray:
    """Return the first seven harmonics of 50 Hz."""
    harmonics = np.arange(1, 8)[:, None]
    phases = 50 * harmonics * np.arange(sample_count) / SAMPLE_RATE_HZ + rng.random(harmonics.shape)
    return (np.sin(2 * np.pi * phases) / harmonics).sum(axis=0)


def generate_keyboard_clicks(sample_count: int, rng: np.random.Generator) -> np.ndarray:
    """Return noise bursts that are 80 to 300 ms apart, with time constants of 2 to 8 ms."""
    envelope, index = np.zeros(sample_count), 0
    while (index := index + round(rng.uniform(0.08, 0.3) * SAMPLE_RATE_HZ)) < sample_count:
        times_s = np.arange(sample_count - index) / SAMPLE_RATE_HZ
        envelope[index:] += rng.uniform(0.4, 1) * np.exp(-times_s / rng.uniform(0.002, 0.008))
    return envelope * rng.standard_normal(sample_count)


def loop_recording(recording: Audio, sample_count: int, rng: np.random.Generator) -> np.ndarray:
    return np.resize(np.roll(recording, rng.integers(len(recording))), sample_count)


def load_utterances(path: Path) -> list[Audio]:
    """Return each distinct utterance of a dataset, as annotated, so that no detector trims it."""
    dataset, clips = validate_dataset(path, None, False, ignore_progress), {}
    for sample in dataset.samples:
        audio = load_audio(dataset.files, sample.track)
        for utterance in sample.utterances:
            start, end = (round(time_s * SAMPLE_RATE_HZ) for time_s in utterance.annotated)
            clips[audio[start:end].tobytes()] = audio[start:end]
    return list(clips.values())


def cut_in_mid_word(clip: Audio, rng: np.random.Generator) -> Audio:
    """Return `clip` up to a random time at which its power is within 10 dB of its mean."""
    power = np.convolve(
        np.square(clip), np.ones(SAMPLE_RATE_HZ // 200) / (SAMPLE_RATE_HZ // 200), "same"
    )
    candidates = np.flatnonzero(power > power.mean() / 10)
    earliest = min(candidates[0] + MIN_CUT_TIME_S * SAMPLE_RATE_HZ, candidates[-1])
    return clip[: rng.choice(candidates[candidates >= earliest])]


def build_track(
    clip: Audio, generate_noise: NoiseGenerator | None, snr_db: float, rng: np.random.Generator
) -> Track:
    first, last = find_audible_indices(clip)[[0, -1]]
    leading_sample_count, trailing_sample_count = rng.integers(
        round(0.3 * SAMPLE_RATE_HZ), SAMPLE_RATE_HZ, 2
    )
    audio = np.pad(clip, (leading_sample_count, trailing_sample_count))
    if generate_noise:
        noise = generate_noise(len(audio), rng)
        audio = audio + noise * clip[first:last].std() / noise.std() * 10 ** (-snr_db / 20)
    return Track(
        audio.astype(np.float32),
        Span(
            (leading_sample_count + first) / SAMPLE_RATE_HZ,
            (leading_sample_count + last + 1) / SAMPLE_RATE_HZ,
        ),
    )


def compute_errors_ms(tracks: list[Track], detections: list[list[Span]]) -> np.ndarray:
    """Return the signed errors of each track's onset and end, or NaN if its speech was missed."""
    edges_s = [
        (speech[0].start_s, speech[-1].end_s) if speech else (np.nan, np.nan)
        for speech in detections
    ]
    return 1000 * (np.array(edges_s) - [track.speech for track in tracks])


def measure_condition(
    name: str, complete_tracks: list[Track], truncated_tracks: list[Track]
) -> None:
    """Print one row of the table, for complete and truncated tracks in one noise condition."""
    tracks, mean_errors_ms, missed_counts = complete_tracks + truncated_tracks, [], []
    detections = [[detect(track.audio) for track in tracks] for detect in DETECTORS]
    for detection in detections:
        onsets_ms, ends_ms = compute_errors_ms(tracks, detection).T
        natural_ends_ms, cuts_ms = np.split(ends_ms, 2)
        latencies_ms = onsets_ms[: len(complete_tracks), None] - natural_ends_ms
        errors_ms = onsets_ms, natural_ends_ms, cuts_ms, latencies_ms
        mean_errors_ms.append([np.nanmean(np.abs(values)) for values in errors_ms])
        missed_counts.append(detection.count([]))
    is_abrupt = [
        bool(speech) and speech[-1].end_s in find_abrupt_ends_s(track.audio, speech)
        for track, speech in zip(tracks, detections[0], strict=True)
    ]
    (*_, latency_ms), (*_, silero_latency_ms) = mean_errors_ms
    is_met = latency_ms <= min(LATENCY_GOALS_MS.get(name, np.inf), silero_latency_ms)
    print(
        f"{name:18}",
        *(
            f"{arena_error_ms:7.1f} /{silero_error_ms:4.0f}"
            for arena_error_ms, silero_error_ms in zip(*mean_errors_ms, strict=True)
        ),
        "{:4} /{:2}".format(*missed_counts),
        f"{np.mean(is_abrupt[len(complete_tracks) :]):12.0%}",
        f"{np.mean(is_abrupt[: len(complete_tracks)]):9.0%}",
        "met" if is_met else "MISSED",
        flush=True,
    )


def iter_labelled_errors_s(
    path: Path, detect: Callable[[Audio], list[Span]]
) -> Iterator[tuple[str, float]]:
    """Yield the kind of each labelled edge of a recording, and its distance to a detected edge."""
    labels = path.with_suffix(".scv").read_text().strip().split(",")[1:]
    intervals = np.array(labels, float).reshape(-1, 3)
    speech = np.array(detect(read_audio(path)) or [(np.inf, np.inf)])
    for index, (start_s, end_s, is_speech) in enumerate(intervals):
        if not is_speech and end_s - start_s >= MIN_LABELLED_PAUSE_S:
            if index > 0:
                yield "end", np.abs(speech[:, 1] - start_s).min()
            if index < len(intervals) - 1:
                yield "onset", np.abs(speech[:, 0] - end_s).min()


def measure_labelled_recordings(directory: Path) -> None:
    for detect in DETECTORS:
        paths = sorted(directory.glob("*.wav"))
        errors = [error for path in paths for error in iter_labelled_errors_s(path, detect)]
        for edge in ("onset", "end"):
            errors_ms = [1000 * error_s for kind, error_s in errors if kind == edge]
            median_ms, p90_ms = np.percentile(errors_ms, [50, 90])
            print(
                f"{detect.__name__}, {len(errors_ms)} labelled {edge}s: "
                f"median error {median_ms:.0f} ms, p90 {p90_ms:.0f} ms"
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dataset", type=Path, nargs="?", default=DEMO_SET, help="A duplex dataset.")
    parser.add_argument("--seed", type=int, default=1000, help="The seed of the noise and cuts.")
    parser.add_argument("--noise", type=Path, help="A recording of another noise, without speech.")
    parser.add_argument(
        "--labelled",
        type=Path,
        help="A directory of real recordings in the format of the TEN VAD test set. Each X.wav has "
        "an X.scv with its name, then the start, end and speech flag (0 or 1) of each interval.",
    )
    arguments = parser.parse_args()
    generators: dict[str, NoiseGenerator] = {
        "pink": generate_pink_noise,
        "keyboard": generate_keyboard_clicks,
        "white": generate_white_noise,
        "hum": generate_hum,
    }
    if arguments.noise:
        generators["recorded"] = partial(loop_recording, read_audio(arguments.noise))
    conditions: dict[str, tuple[NoiseGenerator | None, float]] = {"clean": (None, np.inf)}
    for name, generator in generators.items():
        conditions |= {f"{name}, {snr_db} dB": (generator, snr_db) for snr_db in SNRS_DB}

    rng = np.random.default_rng(arguments.seed)
    clips = load_utterances(arguments.dataset)
    cut_clips = [cut_in_mid_word(clip, rng) for clip in clips]
    print(f"Mean absolute error in ms on {len(clips)} utterances: Duplex Arena / plain Silero")
    print(
        f"{'':18}",
        *(f"{title:>13}" for title in ("onset", "natural end", "cut", "latency")),
        f"{'missed':>8} {'abrupt: cuts':>12} {'naturals':>9}",
    )
    for name, (generate_noise, snr_db) in conditions.items():
        complete_tracks, truncated_tracks = (
            [build_track(clip, generate_noise, snr_db, rng) for clip in group]
            for group in (clips, cut_clips)
        )
        measure_condition(name, complete_tracks, truncated_tracks)
    if arguments.labelled:
        measure_labelled_recordings(arguments.labelled)


if __name__ == "__main__":
    main()
