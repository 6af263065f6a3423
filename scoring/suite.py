"""The base class of suites. A suite defines how to read a benchmark's data and score a run."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, ClassVar

from pydantic import BaseModel, BeforeValidator, JsonValue, TypeAdapter

from duplex_sim.errors import InputError
from scoring.common.enums import Modes
from scoring.common.progress import Progress
from scoring.dataset import Dataset, Findings, validate_value
from scoring.figures import Figure
from scoring.measures import Measure
from scoring.results import Record, Result
from scoring.samples import BaseSample
from scoring.settings import PlaybackSettings, Scoring
from scoring.statistics import Tally, Total
from scoring.transcription import Transcriber


def _split_on_commas(value: object) -> object:
    return [item.strip() for item in value.split(",")] if isinstance(value, str) else value


type CommaSeparated[T] = Annotated[tuple[T, ...], BeforeValidator(_split_on_commas)]
"""The type of an option that takes a list, which `--set` accepts as comma-separated text."""


class Options(BaseModel, frozen=True, extra="forbid", allow_inf_nan=False):
    """The base class of a suite's options, which come from `--set` or a round's `options`."""

    for_scoring: ClassVar[tuple[str, ...]] = ()
    """The names of the options that a rescore may change. The others affect the agent's input."""

    def dump_playback_options(self) -> dict[str, JsonValue]:
        """Return the options that affect the agent's input, which a rescore must not change."""
        return self.model_dump(mode="json", exclude=set(self.for_scoring))


@dataclass
class Assessment:
    """The rows and notes that a suite produces from a run's recordings."""

    rows: list[Record]
    """There is one row per sample, including failed samples.

    Each has the fields `id`, `language`, `scenario`, `status`, `success` and `reason`.
    """
    notes: list[str] = field(default_factory=list)
    """Caveats that a reader needs in order to interpret the metrics."""
    not_computed: dict[str, str] = field(default_factory=dict)
    """Maps the name of each metric that could not be computed to the reason."""


@dataclass(frozen=True)
class Outputs:
    """A system's outputs that were produced outside the platform and have passed validation."""

    digest: str
    """A hash of all output files, which identifies the system in `run.json`."""
    store_in: Callable[[Path], None]
    """Saves the outputs as recordings in the given run directory."""


class Suite[SampleT: BaseSample, OptionsT: Options](ABC):
    """A benchmark. Subclass `DuplexSuite` or `TurnSuite`, which implement most of the members."""

    name: str
    layout: str
    """A description of the dataset layout, which is shown if no suite recognises a dataset."""
    options_type: type[OptionsT]
    mode: Modes
    """The protocol mode of the suite's sessions. It is `both` if samples may use either mode."""
    scenarios: Sequence[str] = ()
    """The scenario names in report order. A dataset's other scenarios come after them."""
    example: Path | None = None
    """The path of a small bundled dataset, which users select with `example:NAME`."""
    rated_dimensions: Sequence[str] = ()
    """The names of the measures that come from human ratings."""

    def options(self, values: Mapping[str, JsonValue]) -> OptionsT:
        """Validate the option `values`, and return them as an `options_type` with its defaults."""
        try:
            return validate_value(TypeAdapter(self.options_type), values)
        except InputError as error:
            names = ", ".join(self.options_type.model_fields) or "none"
            raise InputError(f"Option {error}. The options of {self.name} are: {names}.") from None

    @abstractmethod
    def recognises(self, dataset: Dataset) -> bool:
        """Return whether `dataset` is in this suite's layout."""

    @abstractmethod
    def find_samples(
        self, dataset: Dataset, findings: Findings, options: OptionsT
    ) -> Sequence[SampleT]:
        """Read the samples from the layout and annotations of `dataset`, without decoding audio."""

    @abstractmethod
    def check_samples(
        self,
        dataset: Dataset,
        samples: Sequence[SampleT],
        findings: Findings,
        options: OptionsT,
        clean_files: bool,
        progress: Progress,
    ) -> Sequence[SampleT]:
        """Decode and validate the audio of `samples`, and return those that are usable."""

    def settle(self, scoring: Scoring) -> Scoring:
        """Return `scoring` with all defaults filled in, and without settings that are not used."""
        options = self.options(scoring.options)
        return scoring.model_copy(update={"options": options.model_dump(mode="json")})

    def check_scorable(self, samples: Sequence[SampleT], scoring: Scoring) -> None:  # noqa: B027
        """Raise `InputError` if `samples` cannot be scored. This runs before the agent starts."""

    def check_models(self, options: OptionsT) -> None:  # noqa: B027
        """Raise an error if a model of the suite is unavailable, before the agent starts.

        The platform checks the judge and the transcriber itself.
        """

    def playing(self, samples: Sequence[SampleT], requested: PlaybackSettings) -> PlaybackSettings:
        """Return the playback settings to use for `samples`, given the `requested` ones."""
        return requested

    @abstractmethod
    def assess(
        self, samples: Sequence[SampleT], run_directory: Path, scoring: Scoring, progress: Progress
    ) -> Assessment:
        """Grade the recordings in `run_directory`. The agent and the dataset are not available."""

    @abstractmethod
    def measures(self, rows: Sequence[Record], options: OptionsT) -> Mapping[str, Measure]:
        """Return the measures to read from each row and aggregate.

        `rows` may be placeholders that have only the fields `id`, `language` and `scenario`.
        """

    def scenario_of(self, sample: SampleT) -> str | None:
        """Return the value of `scenario` in the row of `sample`."""
        return sample.scenario

    def headline(self, scenario: str, options: OptionsT) -> str:
        """Return the primary measure of `scenario`, for leaderboards and comparisons."""
        return "success"

    @abstractmethod
    def totals(self, tally: Tally, scoring: Scoring) -> dict[str, Total]:
        """Return the metrics of `tally` by name, with the primary one first.

        This method is called for all samples, and again for the samples of each language.
        """

    def scenario_totals(self, tally: Tally, scoring: Scoring) -> dict[str, Total]:
        """Return a scenario's metrics other than the means of measures.

        `tally` holds only the samples of that scenario.
        """
        return {}

    def figures(self, result: Result, rows: Sequence[Record], options: OptionsT) -> list[Figure]:
        """Return the suite's own tables and charts for the report."""
        return []

    @abstractmethod
    def check_outputs(
        self,
        dataset: Dataset,
        outputs: Dataset,
        samples: Sequence[SampleT],
        options: OptionsT,
        progress: Progress,
    ) -> Outputs:
        """Validate a system's `outputs` for `samples`, for `arena score`."""

    @abstractmethod
    def export(
        self,
        samples: Sequence[SampleT],
        run_directory: Path,
        output_directory: Path,
        playback: PlaybackSettings,
        options: OptionsT,
        transcriber: Transcriber | None,
        progress: Progress,
    ) -> tuple[int, int]:
        """Write the run's outputs to `output_directory`, in the format that `check_outputs` reads.

        Return the number of outputs written and the number expected.
        """


AnySuite = Suite[Any, Any]
