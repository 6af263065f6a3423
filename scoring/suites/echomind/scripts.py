"""Reads EchoMind's scripts.

A script is a neutral sentence that is spoken in three variants: with a target cue, with an
alternative cue, and with no cue.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from scoring.dataset import Dataset, Findings, RecurringError, locate, normalize_name
from scoring.records import Fields, read_records
from scoring.suites.echomind.options import VARIANTS, EchoMindOptions, Variant

SPEAKER_TRAITS = ("male", "female", "child", "adult", "elderly")
"""The cues that describe the speaker.

Every voice has a gender and an age, so scripts with these cues have no neutral variant.
"""
NO_FIELD = "none"
"""The value of the option `fields.reference` for a dataset that has no reference replies."""

FIELD_ALIASES = {
    "case_id": [],
    "topic": [],
    "spoken_info": [],
    "transcript": ["script", "text", "user_text", "input_text", "spoken_text", "utterance"],
    "input_audio_file": [],
    "alternative_cue": ["spoken_info", "cue"],
    "reference": ["reference_reply", "reference_response", "response", "response_text", "reply"],
    "reference_audio": ["response_audio_file", "response_audio", "output_audio_file"],
    "question_id": [],
    "audio_dir": [],
    "audio_name": [],
    "question": [],
    "options_text": ["options"],
    "answer": ["correct_answer", "correct_option", "gold", "ground_truth"],
    "question_type": ["type", "task_type", "category"],
}
"""The alternative names under which each field is looked up."""
_VARIANT_PREFIX = re.compile(rf"^(?:(?:{'|'.join(VARIANTS)})_(?:audio_info\.)?)+", re.IGNORECASE)


def create_field_reader(options: EchoMindOptions) -> Fields:
    """Return the field reader for `options`.

    A configured field name applies to all three variants, even if it has the prefix of one variant.
    """
    configured_names = dict(options.fields)
    for field_name in configured_names.keys() & {
        "input_audio_file",
        "reference",
        "reference_audio",
    }:
        configured_names[field_name] = _VARIANT_PREFIX.sub("", configured_names[field_name])
    return Fields(FIELD_ALIASES, configured_names)


def get_cue_family(cue: str) -> str:
    """Return the category of `cue`: speaker, environment, neutral or paralinguistic."""
    if cue.lower() in SPEAKER_TRAITS:
        return "speaker"
    if cue.lower().startswith("sound of"):
        return "environment"
    return "neutral" if cue == "neutral" else "paralinguistic"


@dataclass(frozen=True)
class VariantClip:
    """One spoken variant of a script, with its reference reply."""

    audio: str
    cue: str | None
    """The vocal cue in the clip, or None if the dataset does not label an alternative variant."""
    reference: str | None
    reference_audio: str | None


@dataclass(frozen=True)
class EchoMindScript:
    """A sentence with its target cue and the clip of each variant."""

    id: str
    topic: str
    cue: str
    transcript: str
    clips_by_variant: Mapping[Variant, VariantClip]


def read_scripts(
    dataset: Dataset, file: str, findings: Findings, options: EchoMindOptions
) -> list[EchoMindScript]:
    fields, scripts = create_field_reader(options), []
    needs_transcript = not {"transcription", "conversation"}.isdisjoint(options.tasks)
    needs_reference = (
        "conversation" in options.tasks and options.fields.get("reference") != NO_FIELD
    )
    for location, record in read_records(dataset, file, findings):
        with findings.about(location):
            case_id, topic, cue = (
                fields.text(record, field_name, needed=True)
                for field_name in ("case_id", "topic", "spoken_info")
            )
            fields_by_variant = {
                variant: _get_variant_fields(record, variant) for variant in VARIANTS
            }
            target_fields = {**record, **fields_by_variant["target"]}
            transcript = (
                fields.text(target_fields, "transcript", needed=True) if needs_transcript else ""
            )
            # A reference reply at the top level of the record responds to the script's cue, so it
            # applies only to the target variant.
            fields_by_variant["target"] = target_fields
            if needs_reference:
                fields.get_required(target_fields, "reference")
            fields.text(target_fields, "input_audio_file", needed=True)
            cues = {"target": cue, "neutral": "neutral"}
            clips_by_variant = {
                variant: VariantClip(
                    resolve_audio_path(file, path),
                    cues.get(variant)
                    or _get_optional_text(fields, variant_fields, "alternative_cue"),
                    _get_optional_text(fields, variant_fields, "reference"),
                    _get_optional_text(fields, variant_fields, "reference_audio"),
                )
                for variant, variant_fields in fields_by_variant.items()
                if (path := _get_optional_text(fields, variant_fields, "input_audio_file"))
                and not (variant == "neutral" and get_cue_family(cue) == "speaker")
            }
            scripts.append(EchoMindScript(case_id, topic, cue, transcript, clips_by_variant))
    return scripts


def resolve_audio_path(script_file: str, path: str) -> str:
    return locate(script_file, f"audio/{path}")


def _get_variant_fields(record: Mapping[str, Any], variant: Variant) -> dict[str, Any]:
    """Return the fields that are in `VARIANT_audio_info` or start with `VARIANT_`.

    Each field is returned under its name both with and without the variant prefix.
    """
    variant_fields: dict[str, Any] = {}
    for name, value in record.items():
        if normalize_name(name) == f"{variant}audioinfo" and isinstance(value, dict):
            variant_fields |= value
        if name.lower().startswith(f"{variant}_"):
            variant_fields[name] = value
    return variant_fields | {
        _VARIANT_PREFIX.sub("", name): value for name, value in variant_fields.items()
    }


def _get_optional_text(
    fields: Fields, variant_fields: Mapping[str, Any], field_name: str
) -> str | None:
    """Return the text of a field, or None if it is empty or absent.

    A field that the user configured may exist for only some of the variants.
    """
    try:
        fields.get_required(variant_fields, field_name)
    except RecurringError:
        return None
    return fields.text(variant_fields, field_name) or None
