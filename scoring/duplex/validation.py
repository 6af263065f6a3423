"""Validation of each sample's audio against its annotation, before an agent is started."""

import math
from collections.abc import Iterator, Sequence

from duplex_sim.audio import SAMPLE_RATE_HZ, Audio
from duplex_sim.span import Span
from scoring.common.progress import Progress
from scoring.common.thread_pool import map_in_threads
from scoring.dataset import Dataset, Findings
from scoring.duplex.samples import DuplexSample, Utterance
from scoring.samples import read_track
from scoring.vad.detection import detect_speech

ANNOTATION_TOLERANCE_S = 0.05
"""An annotation that extends at most this far past the next utterance's start or the audio's end is
trimmed without a warning.
"""

END_OF_FILE_S = math.inf
"""The end time of a span that extends to the end of its file."""


class UnusableSampleError(Exception):
    """A sample is well-formed, but no agent could be scored on it. HumDial's sets contain some."""


def check_samples(
    dataset: Dataset,
    samples: Sequence[DuplexSample],
    findings: Findings,
    clean_files: bool,
    progress: Progress,
) -> list[DuplexSample]:
    """Decode each file, fit its annotation to the audio, and detect the user's speech.

    Return the usable samples. Problems and warnings are added to `findings`.
    """

    def check_sample(sample: DuplexSample) -> DuplexSample | None:
        clean_track = None
        if clean_files and sample.clean:
            with findings.about(sample.clean.audio):
                clean_track, _ = read_track(dataset, sample.clean)
        with findings.about(sample.track.audio):
            track, audio = read_track(dataset, sample.track)
            try:
                utterances = tuple(_fit_utterances(sample, audio, findings))
            except UnusableSampleError as error:
                findings.note_skipped(track.audio, error)
                return None
            return sample.model_copy(
                update={"track": track, "clean": clean_track, "utterances": utterances}
            )
        return None

    checked_samples = map_in_threads(
        check_sample, samples, progress("Checking the dataset", len(samples))
    )
    return list(filter(None, checked_samples))


def _fit_utterances(sample: DuplexSample, audio: Audio, findings: Findings) -> Iterator[Utterance]:
    """Yield each utterance, trimmed to the audio and the next utterance, with its speech span."""
    duration_s = len(audio) / SAMPLE_RATE_HZ
    limits_s = [utterance.annotated.start_s for utterance in sample.utterances[1:]] + [duration_s]
    for utterance, limit_s in zip(sample.utterances, limits_s, strict=False):
        start_s, end_s = utterance.annotated
        description = f"its {utterance.role.replace('_', '-')}"
        span = Span(start_s, min(end_s, limit_s, duration_s))
        if start_s >= duration_s:
            raise UnusableSampleError(
                f"{description} starts at {start_s:g} s, after the audio's end"
            )
        if span.length_s <= 0:
            raise UnusableSampleError(f"{description} has no duration outside the next segment")
        if end_s - span.end_s > ANNOTATION_TOLERANCE_S and end_s != END_OF_FILE_S:
            boundary = "the audio's end" if span.end_s == duration_s else "the next segment"
            findings.notes.append(
                f"{sample.track.audio}: {description} runs past {boundary}, "
                "and is trimmed to end there"
            )
        utterance_audio = audio[
            round(span.start_s * SAMPLE_RATE_HZ) : round(span.end_s * SAMPLE_RATE_HZ)
        ]
        if not utterance_audio.any():
            raise UnusableSampleError(f"{description} is silent")
        # If VAD misses quiet speech, the annotated span is used instead.
        segments = detect_speech(utterance_audio) or [Span(0, span.length_s)]
        speech = Span(segments[0].start_s, segments[-1].end_s).shift_by(span.start_s)
        yield utterance.model_copy(update={"annotated": span, "speech": speech})
