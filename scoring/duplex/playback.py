"""The playback settings that each duplex rule set requires."""

from pathlib import Path

from duplex_sim.errors import InputError
from scoring.common.enums import Timing
from scoring.settings import PlaybackSettings, Scoring
from scoring.stress import Stress


def require_no_stress(playback: PlaybackSettings) -> None:
    """Raise `InputError` if `playback` has acoustic stress, which `humdial-2026` cannot score."""
    if playback.stress:
        raise InputError(
            "The humdial-2026 rules detect the user's speech in the recording, and stress would "
            "move it. Use only the arena rules."
        )


def require_whole_files(playback: PlaybackSettings, run_directory: Path, purpose: str) -> None:
    """Raise `InputError` unless the run played each file as recorded and to its end.

    `purpose` is the plural subject of the error message, such as "Submissions".
    """
    if not playback.plays_whole_files:
        raise InputError(
            f"{purpose} need each file played as recorded, to its end, but the run in "
            f"{run_directory} moved events or ended sessions early. Evaluate again with "
            "--timing recorded."
        )


def resolve_playback_settings(
    scoring: Scoring,
    timing: Timing | None,
    end_early: bool | None,
    clean_files: bool,
    seed: int,
    stress: Stress | None = None,
) -> PlaybackSettings:
    """Return playback settings that suit `scoring`, with defaults for the arguments that are None.

    The `humdial-2026` rules are defined on files that are played as recorded and to their end.
    Raises `InputError` if the arguments conflict with that.
    """
    timing = timing or (Timing.RECORDED if scoring.uses_humdial_2026_rules else Timing.ANCHORED)
    playback = PlaybackSettings(
        timing=timing,
        end_early=timing is Timing.ANCHORED if end_early is None else end_early,
        clean_files=clean_files or (scoring.uses_humdial_2026_rules and scoring.judge is not None),
        seed=seed,
        stress=stress,
    )
    if scoring.uses_humdial_2026_rules:
        require_no_stress(playback)
    if scoring.uses_humdial_2026_rules and not playback.plays_whole_files:
        raise InputError(
            "The humdial-2026 rules need each file played as recorded, to its end. Use recorded "
            "timing, and do not end sessions early."
        )
    return playback
