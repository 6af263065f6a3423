"""The playback and scoring settings of a run, which `run.json` stores."""

from pathlib import Path

from pydantic import BaseModel, JsonValue

from scoring.common.delay_anchors import DelayAnchors
from scoring.common.enums import Rules, Timing
from scoring.judge import Judge, JudgeSettings
from scoring.stress import Stress
from scoring.transcription import Transcriber, TranscriberSettings


class PlaybackSettings(BaseModel, frozen=True):
    """How samples are played to the agent. A change requires running the agent again."""

    timing: Timing = Timing.ANCHORED
    end_early: bool = True
    """Whether a session ends as soon as its verdict and latencies can no longer change."""
    clean_files: bool = False
    """Whether each sample's clean file, which lacks the event, is played too."""
    seed: int = 0
    stress: Stress | None = None

    @property
    def plays_whole_files(self) -> bool:
        """Whether each file is played as recorded and to its end."""
        return self.timing is Timing.RECORDED and not self.end_early


OFFLINE_PLAYBACK = PlaybackSettings(timing=Timing.RECORDED, end_early=False, clean_files=True)
"""The playback settings of outputs that were produced outside the platform."""


class Scoring(BaseModel, frozen=True):
    """How recordings are scored. These settings can change without running the agent again."""

    rules: Rules = Rules.ARENA
    both_rules: bool = False
    """Whether to also score under the other rule set, and report where the two differ."""
    anchors: DelayAnchors = DelayAnchors()
    judge: JudgeSettings | None = None
    """The LLM judge. If it is None, duplex samples are labelled from timing alone."""
    transcriber: TranscriberSettings | None = None
    """The ASR model. If it is None and no transcript was imported, the rules use VAD segments."""
    options: dict[str, JsonValue] = {}
    """The suite-specific options."""

    def create_judge(self, run_directory: Path) -> Judge | None:
        """Return the LLM judge, if one is set. It caches its judgements in `run_directory`."""
        return Judge(self.judge, run_directory / "judgements") if self.judge else None

    def create_transcriber(self, run_directory: Path) -> Transcriber | None:
        """Return the transcriber, if one is set. It caches its transcripts in `run_directory`."""
        return (
            Transcriber(self.transcriber, run_directory / "transcripts")
            if self.transcriber
            else None
        )

    @property
    def uses_humdial_2026_rules(self) -> bool:
        """Whether the run is scored under `humdial-2026`, alone or as the second rule set."""
        return self.rules is Rules.HUMDIAL_2026 or self.both_rules

    def with_other_rules(self) -> Scoring:
        """Return a copy that uses the rule set that this one does not."""
        other_rules = Rules.ARENA if self.rules is Rules.HUMDIAL_2026 else Rules.HUMDIAL_2026
        return self.model_copy(update={"rules": other_rules})

    @property
    def judge_name(self) -> str:
        """The judge's name, as the provenance of a result shows it."""
        return f"content ({self.judge.model})" if self.judge else "timing"
