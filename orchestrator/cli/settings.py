"""Builds scoring settings from command-line options, with their interdependent defaults."""

from collections.abc import Sequence
from copy import deepcopy
from typing import Any

from pydantic import BaseModel, JsonValue, TypeAdapter

from duplex_sim.errors import InputError
from orchestrator.cli.options import ScoringFlags
from scoring.common.delay_anchors import create_delay_anchors
from scoring.dataset import validate_value
from scoring.judge import JudgeSettings
from scoring.settings import Scoring
from scoring.suite import AnySuite
from scoring.transcription import TranscriberSettings


def build_scoring_settings(
    suite: AnySuite, flags: ScoringFlags, base: Scoring | None = None
) -> Scoring:
    """Return `base` with the options in `flags` applied, and with the suite's defaults."""
    base = base or Scoring()
    asr_options = flags.asr_model, flags.asr_url, flags.asr_device
    scoring = suite.settle(
        Scoring(
            rules=flags.rules or base.rules,
            both_rules=base.both_rules if flags.both_rules is None else flags.both_rules,
            anchors=create_delay_anchors(flags.anchors) if flags.anchors else base.anchors,
            judge=build_judge_settings(
                flags.judge_url, flags.judge_model, flags.judge_concurrency, base.judge
            ),
            transcriber=build_transcriber_settings(*asr_options, base=base.transcriber),
            options=apply_assignments(base.options, flags.assignments),
        )
    )
    if any(asr_options) and scoring.transcriber is None:
        raise InputError(
            f"With these settings, {suite.name} does not transcribe speech. Remove the --asr- "
            f"options" + ("." if scoring.judge else ", or add --judge-url and --judge-model.")
        )
    return scoring


def build_judge_settings(
    url: str | None, model: str | None, concurrency: int | None, base: JudgeSettings | None = None
) -> JudgeSettings | None:
    if not base and (url, model, concurrency) != (None,) * 3 and not (url and model):
        raise InputError("A judge requires both --judge-url and --judge-model.")
    return _apply_overrides(
        JudgeSettings, base, "--judge-", url=url, model=model, concurrency=concurrency
    )


def build_transcriber_settings(
    model: str | None, url: str | None, device: str | None, base: TranscriberSettings | None = None
) -> TranscriberSettings | None:
    if url and not (model or base):
        raise InputError(
            "--asr-url requires --asr-model, which is the model's name at that endpoint."
        )
    return _apply_overrides(
        TranscriberSettings, base, "--asr-", model=model, url=url, device=device
    )


def _apply_overrides[SettingsT: BaseModel](
    settings_type: type[SettingsT], base: SettingsT | None, flag_prefix: str, **options: Any
) -> SettingsT | None:
    """Return `base` with the `options` that are not None applied and validated.

    A validation error starts with `flag_prefix`, so that it names the command-line flag.
    """
    overrides = {name: value for name, value in options.items() if value is not None}
    if not overrides:
        return base
    try:
        return validate_value(TypeAdapter(settings_type), (dict(base) if base else {}) | overrides)
    except InputError as error:
        raise InputError(f"{flag_prefix}{error}") from None


def apply_assignments(
    base: dict[str, JsonValue], assignments: Sequence[str] | None
) -> dict[str, JsonValue]:
    """Return a copy of `base` with the `--set` assignments applied.

    `a.b=c` sets the key `b` in the object `a`, and `a=` resets `a` to its default.
    """
    options = deepcopy(base)
    for assignment in assignments or ():
        name, separator, value = assignment.partition("=")
        if not separator:
            raise InputError(f"--set requires the form NAME=VALUE, not {assignment}.")
        *parent_keys, leaf_key = name.strip().split(".")
        parent = options
        for key in parent_keys:
            child = parent.get(key)
            parent[key] = parent = child if isinstance(child, dict) else {}
        if value.strip():
            parent[leaf_key] = value.strip()
        else:
            parent.pop(leaf_key, None)
    return options
