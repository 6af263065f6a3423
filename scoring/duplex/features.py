"""Feature extraction from each recording: VAD segments, turn analysis and transcripts."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from duplex_sim.audio import SAMPLE_RATE_HZ, resample_track
from duplex_sim.errors import InputError
from duplex_sim.recording import SessionLog
from duplex_sim.span import Span
from scoring.common.enums import Rules
from scoring.common.progress import Progress
from scoring.common.thread_pool import map_in_threads
from scoring.duplex.samples import DuplexSample, DuplexSessionSpec
from scoring.duplex.transcripts import TRANSCRIPT_SUFFIX, parse_transcript
from scoring.duplex.turn_analysis import TurnAnalysis, analyze_turns
from scoring.settings import Scoring
from scoring.transcription import Clip, Transcriber, Word
from scoring.vad.detection import (
    detect_speech,
    detect_speech_with_default_silero,
    find_abrupt_ends_s,
)


@dataclass(frozen=True)
class Evidence:
    """The features of one sample's recording, from which a suite derives its verdict."""

    sample: DuplexSample
    """The sample, with its utterances on the recording's timeline."""
    log: SessionLog
    recording: str | None
    """The path of the audio in the run directory, or None if no audio was recorded."""
    speech: Sequence[Span] = ()
    """The agent's speech segments."""
    facts: TurnAnalysis | None = None
    """The turn analysis. It is None if the session failed or the sample has no annotation."""
    plain_user: Sequence[Span] = ()
    """The user's segments from Silero VAD with default settings, under `humdial-2026` only."""
    plain_agent: Sequence[Span] = ()
    """The agent's segments from Silero VAD with default settings, under `humdial-2026` only."""
    words: Sequence[Word] | None = None
    """The transcript of the agent's speech, or None if there is no transcript."""
    clean_words: Sequence[Word] | None = None
    """The transcript of the answer to the clean file (the audio without the event), or None."""


def extract_features(
    samples: Sequence[DuplexSample],
    run_directory: Path,
    scoring: Scoring,
    transcriber: Transcriber | None,
    progress: Progress,
) -> list[Evidence]:
    """Analyze the recording of each sample, and transcribe the speech that the rules need."""
    evidence_iterator = map_in_threads(
        lambda sample: _analyze_recording(sample, run_directory, scoring.rules),
        samples,
        progress("Finding speech", len(samples)),
    )
    evidence = list(evidence_iterator)
    if transcriber is None:
        return evidence
    pending_clips = [
        (index, spec, speech)
        for index, features in enumerate(evidence)
        for spec, speech in _iter_untranscribed(features, run_directory, scoring)
    ]
    advance = progress("Transcribing", len(pending_clips))
    clips = (load_agent_clip(spec, run_directory, speech) for _, spec, speech in pending_clips)
    for (index, spec, _), words in zip(pending_clips, transcriber.transcribe(clips), strict=True):
        features = evidence[index]
        evidence[index] = (
            replace(features, clean_words=words)
            if spec.is_clean
            else replace(features, words=words)
        )
        advance()
    return evidence


def load_agent_clip(
    spec: DuplexSessionSpec, run_directory: Path, speech: Sequence[Span] | None = None
) -> Clip:
    """Load the agent's track for ASR. `speech` selects segments, and defaults to all speech."""
    if spec.sample.language is None:
        raise InputError("A blind test gives no language, so it cannot be transcribed.")
    audio = spec.get_stored_recording(run_directory).read_agent_audio()
    return Clip(audio, spec.sample.language, detect_speech(audio) if speech is None else speech)


def _analyze_recording(sample: DuplexSample, run_directory: Path, rules: Rules) -> Evidence:
    recording = DuplexSessionSpec(sample).get_stored_recording(run_directory)
    log = recording.read_log()
    sample = sample.with_shifted_event(log.event_shift_s)
    if not log.duration_s:
        return Evidence(sample, log, None)
    user_pcm, agent_pcm, rate = recording.read_tracks()
    agent_audio = resample_track(agent_pcm, rate, SAMPLE_RATE_HZ)
    speech = detect_speech(agent_audio)
    evidence = Evidence(
        sample, log, recording.audio_path.relative_to(run_directory).as_posix(), speech
    )
    if log.fault or not sample.utterances:
        return evidence
    evidence = replace(
        evidence, facts=analyze_turns(sample, speech, find_abrupt_ends_s(agent_audio, speech), log)
    )
    if rules is Rules.ARENA:
        return evidence
    return replace(
        evidence,
        plain_user=detect_speech_with_default_silero(
            resample_track(user_pcm, rate, SAMPLE_RATE_HZ)
        ),
        plain_agent=detect_speech_with_default_silero(agent_audio),
        words=_read_supplied_words(DuplexSessionSpec(sample), run_directory),
        clean_words=_read_supplied_words(DuplexSessionSpec(sample, is_clean=True), run_directory),
    )


def _read_supplied_words(spec: DuplexSessionSpec, run_directory: Path) -> list[Word] | None:
    """Return the transcript that was imported with an output, if there is one.

    The `arena` rules never use it, since it may not match the audio.
    """
    path = spec.get_stored_recording(run_directory).get_sibling_path(TRANSCRIPT_SUFFIX)
    return parse_transcript(path.read_bytes()) if path.exists() else None


def _iter_untranscribed(
    evidence: Evidence, run_directory: Path, scoring: Scoring
) -> Iterator[tuple[DuplexSessionSpec, Sequence[Span] | None]]:
    """Yield each session that still needs a transcript, with the segments to transcribe.

    None instead of segments selects all of the agent's speech.
    """
    if evidence.facts is None:
        return
    spec, clean_spec = (
        DuplexSessionSpec(evidence.sample),
        DuplexSessionSpec(evidence.sample, is_clean=True),
    )
    if scoring.rules is Rules.HUMDIAL_2026:
        if evidence.words is None:
            yield spec, evidence.speech
        recording = clean_spec.get_stored_recording(run_directory)
        needs_clean = scoring.judge and evidence.clean_words is None
        if needs_clean and recording.exists() and not recording.read_log().fault:
            yield clean_spec, None
    elif scoring.judge and (overlap := evidence.facts.overlap):
        until_s = overlap.excerpt.end_s
        excerpt_speech = [
            Span(start, min(end, until_s)) for start, end in evidence.speech if start < until_s
        ]
        yield spec, excerpt_speech
