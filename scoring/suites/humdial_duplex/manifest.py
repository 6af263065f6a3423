"""The loader for a manifest, which describes an organiser's own samples in JSON Lines."""

import posixpath
from typing import Annotated

from pydantic import AfterValidator, BaseModel, BeforeValidator, Field, TypeAdapter

from scoring.common.languages import Language, detect_language_in_names
from scoring.dataset import Dataset, Findings, locate, strip_extension, validate_value
from scoring.duplex.samples import DuplexSample
from scoring.records import read_first_record, read_records
from scoring.samples import Track
from scoring.suites.humdial_duplex.annotations import annotate_sample
from scoring.suites.humdial_duplex.scenarios import (
    EXPECTED_BY_SCENARIO,
    MAX_SEGMENTS,
    Segment,
    parse_scenario_name,
)


def _parse_scenario(name: str) -> str:
    if scenario := parse_scenario_name(name):
        return scenario
    raise ValueError(f"{name!r} is none of {', '.join(EXPECTED_BY_SCENARIO)}")


def _parse_language(name: object) -> Language:
    if language := detect_language_in_names(str(name)):
        return language
    raise ValueError(f"{name!r} is neither en nor zh")


class _ManifestLine(BaseModel, coerce_numbers_to_str=True, str_strip_whitespace=True):
    id: str | None = Field(default=None, max_length=200)
    audio: str
    clean_audio: str | None = None
    scenario: Annotated[str, AfterValidator(_parse_scenario)]
    language: Annotated[Language, BeforeValidator(_parse_language)]
    segments: list[Segment] = Field(max_length=MAX_SEGMENTS)


_LINE_ADAPTER = TypeAdapter(_ManifestLine)


def find_manifests(dataset: Dataset) -> list[str]:
    """Return the JSONL file that the user named, or else all files called `manifest.jsonl`."""
    if dataset.path.is_file() and dataset.path.suffix.lower() == ".jsonl":
        return dataset.names
    return [name for name in dataset.names if posixpath.basename(name).lower() == "manifest.jsonl"]


def has_manifest(dataset: Dataset) -> bool:
    """Return whether `dataset` has a manifest of duplex samples.

    Other suites use JSONL files too. An unreadable file counts as a manifest, so that its errors
    are reported.
    """
    records = (read_first_record(dataset, name) for name in find_manifests(dataset))
    return any(not record or {"scenario", "segments"} & record.keys() for record in records)


def read_manifest(dataset: Dataset, name: str, findings: Findings) -> list[DuplexSample]:
    """Return the samples of the manifest file `name`, and add its problems to `findings`."""
    samples = []
    for location, record in read_records(dataset, name, findings):
        with findings.about(location):
            line = validate_value(_LINE_ADAPTER, record)
            samples.append(
                annotate_sample(_create_sample(line, name), line.scenario, line.segments, findings)
            )
    return list(filter(None, samples))


def _create_sample(line: _ManifestLine, manifest_name: str) -> DuplexSample:
    sample_id = line.id or strip_extension(locate(manifest_name, line.audio))
    clean_track = line.clean_audio and Track(
        audio=locate(manifest_name, line.clean_audio), output=f"{sample_id}_clean_output"
    )
    return DuplexSample(
        id=sample_id,
        language=line.language,
        track=Track(audio=locate(manifest_name, line.audio), output=f"{sample_id}_output"),
        clean=clean_track or None,
    )
