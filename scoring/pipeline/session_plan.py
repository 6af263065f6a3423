"""The order of a run's sessions, and the script of each session."""

from collections.abc import Sequence
from typing import Annotated, Any

from pydantic import Discriminator, Tag, TypeAdapter

from duplex_sim.session.duplex import DuplexScript
from duplex_sim.session.turns import TurnScript
from scoring.common.enums import Modes
from scoring.dataset import Dataset
from scoring.duplex.samples import DuplexSample
from scoring.samples import BaseSample, SessionSpec, hash_to_unit_interval
from scoring.settings import PlaybackSettings
from scoring.stress.scripts import StressDegrader
from scoring.turns.dialogues import Dialogue


def _get_stored_mode(value: Any) -> str:
    """Return the mode of a serialized sample, which has no explicit tag."""
    return "turns" if isinstance(value, dict) and "turns" in value else "duplex"


STORED_SAMPLE_ADAPTER: TypeAdapter[DuplexSample | Dialogue] = TypeAdapter(
    Annotated[
        Annotated[DuplexSample, Tag("duplex")] | Annotated[Dialogue, Tag("turns")],
        Discriminator(_get_stored_mode),
    ]
)
"""Parses a line of `dataset.jsonl` as a sample of either mode."""


def get_run_mode(samples: Sequence[BaseSample]) -> Modes:
    """Return the mode that all `samples` share, or `both` if they use different modes."""
    modes: set[Modes] = {sample.mode for sample in samples}
    return "both" if len(modes) > 1 else next(iter(modes), "duplex")


def plan_sessions(
    samples: Sequence[BaseSample], playback: PlaybackSettings
) -> list[list[SessionSpec]]:
    """Return the shuffled sessions in two batches: the samples, and then the clean files.

    The clean files come last because they would reveal the content of the samples.
    """
    specs = [spec for sample in samples for spec in sample.list_sessions(playback)]
    # The sort key includes the audio's hash, so an agent that knows the seed and the layout still
    # cannot infer a session's scenario from its position in the order.
    specs.sort(
        key=lambda spec: hash_to_unit_interval(
            playback.seed, "order", spec.sample.id, *(track.sha256 for track in spec.tracks)
        )
    )
    return [[spec for spec in specs if spec.plays_last == is_last] for is_last in (False, True)]


def build_session_script(
    dataset: Dataset, spec: SessionSpec, playback: PlaybackSettings
) -> DuplexScript | TurnScript:
    """Return the script of a session, with any stress applied. It is the agent's only input."""
    script = spec.build_script(dataset, playback)
    if playback.stress is None:
        return script
    return script.degrade_audio(
        StressDegrader(playback.stress, f"{playback.seed} {spec.sample.id}")
    )
