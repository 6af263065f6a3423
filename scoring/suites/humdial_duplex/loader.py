"""The loader for HumDial's layouts: the dev set, the public release and the blind test."""

import posixpath
import re
from collections.abc import Iterator, Sequence

from pydantic import BaseModel, Field, TypeAdapter

from duplex_sim.errors import InputError
from scoring.common.languages import Language, detect_language_in_names, detect_text_language
from scoring.dataset import (
    AUDIO_EXTENSIONS,
    Dataset,
    Findings,
    get_stem,
    is_audio,
    strip_extension,
    validate_value,
)
from scoring.duplex.samples import DuplexSample
from scoring.samples import Track
from scoring.suites.humdial_duplex.annotations import annotate_sample
from scoring.suites.humdial_duplex.scenarios import MAX_SEGMENTS, Segment, parse_scenario_name

_BLIND_TEST_STEM = re.compile(r"(test|clean)-\d+", re.IGNORECASE)
_NON_INPUT_STEM = re.compile(r"clean_.*|.*_output", re.IGNORECASE)


class _Annotation(BaseModel):
    speech_segments: list[Segment] = Field(max_length=MAX_SEGMENTS)


_ANNOTATION_ADAPTER = TypeAdapter(_Annotation)


def matches_layout(dataset: Dataset) -> bool:
    """Return whether `dataset` has audio in a scenario directory or with a blind test name."""
    return any(
        _BLIND_TEST_STEM.fullmatch(get_stem(name)) or _get_scenario(dataset, name)
        for name in _iter_input_names(dataset)
    )


def find_samples(dataset: Dataset, findings: Findings) -> list[DuplexSample]:
    """Return a sample for each input file, and add missing files to `findings`."""
    samples: list[DuplexSample | None] = []
    for name in _iter_input_names(dataset):
        with findings.about(name):
            if scenario := _get_scenario(dataset, name):
                samples.append(_load_annotated_sample(dataset, name, scenario, findings))
            elif blind_match := _BLIND_TEST_STEM.fullmatch(get_stem(name)):
                kind = blind_match[1].lower()
                track = Track(audio=name, output=f"{kind}/{blind_match[0]}_output")
                samples.append(
                    DuplexSample(id=blind_match[0], track=track, plays_last=kind == "clean")
                )
            elif dataset.find_file(strip_extension(name), "_sentence.json", ".json"):
                raise InputError(
                    f"its directory, {dataset.list_parent_directories(name)[0]}, names no scenario"
                )
            else:
                findings.note_skipped(name, "it is not in a scenario directory")
    for name in dataset.names:
        if name.lower().endswith(".json") and _get_scenario(dataset, name):
            stem = re.sub("(?i)_(sentence|timestamp)$", "", strip_extension(name))
            is_input = not _NON_INPUT_STEM.fullmatch(posixpath.basename(stem))
            if is_input and not dataset.find_file(stem, *AUDIO_EXTENSIONS):
                with findings.about(name):
                    if _is_annotation(dataset.read_json(name)):
                        raise InputError(f"its audio, {posixpath.basename(stem)}.wav, is missing")
    return list(filter(None, samples))


def _iter_input_names(dataset: Dataset) -> Iterator[str]:
    audio_names = filter(is_audio, dataset.names)
    return (name for name in audio_names if not _NON_INPUT_STEM.fullmatch(get_stem(name)))


def _get_scenario(dataset: Dataset, name: str) -> str | None:
    """Return the scenario that the directory of the file `name` is named after, or None."""
    return parse_scenario_name(dataset.list_parent_directories(name)[0])


def _is_annotation(content: object) -> bool:
    """Return whether `content` is an annotation. In the dev set, X.json may be a transcript."""
    return isinstance(content, dict) and "speech_segments" in content


def _load_annotated_sample(
    dataset: Dataset, name: str, scenario: str, findings: Findings
) -> DuplexSample | None:
    stem = get_stem(name)
    annotation_name = dataset.find_file(strip_extension(name), "_sentence.json", ".json")
    if annotation_name is None:
        raise InputError(f"its annotation, {stem}_sentence.json or {stem}.json, is missing")
    with findings.about(annotation_name):
        segments = validate_value(
            _ANNOTATION_ADAPTER, dataset.read_json(annotation_name)
        ).speech_segments
        language = _detect_language(dataset.list_parent_directories(name), segments)
        clean_name = dataset.find_file(
            posixpath.join(posixpath.dirname(name), f"clean_{stem}"), *AUDIO_EXTENSIONS
        )
        sample = DuplexSample(
            id=f"{language}/{scenario}/{stem}",
            language=language,
            track=_create_track(name),
            clean=_create_track(clean_name) if clean_name else None,
        )
        return annotate_sample(sample, scenario, segments, findings)
    return None


def _create_track(name: str) -> Track:
    return Track(audio=name, output=f"{strip_extension(name)}_output")


def _detect_language(directories: Sequence[str], segments: Sequence[Segment]) -> Language:
    text = " ".join(segment.text or "" for segment in segments)
    if language := detect_language_in_names(*directories) or detect_text_language(text):
        return language
    raise InputError(
        "neither its directories nor its text show its language. Put it under a directory named "
        "en or zh"
    )
