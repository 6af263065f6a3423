"""The parts of a mix: their options, and their views of the mix's samples, rows and tally."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Any, Self

import numpy as np
from pydantic import Field, JsonValue, NonNegativeFloat, StringConstraints, model_validator

from duplex_sim.errors import InputError
from scoring.measures import Measure
from scoring.results import Record
from scoring.samples import BaseSample
from scoring.settings import Scoring
from scoring.statistics import FloatArray, Stratum, Tally, Total
from scoring.suite import AnySuite, CommaSeparated, Options
from scoring.suites import get_suite

MIX_SUITE_NAME = "mix"
PartName = Annotated[str, StringConstraints(pattern=r"^[A-Za-z0-9][A-Za-z0-9_-]{0,39}$")]


class PartOptions(Options, frozen=True):
    """The options of one part, which are set as `parts.NAME.OPTION`."""

    suite: str | None = None
    """The name of the part's suite. It defaults to the name of the part."""
    weight: NonNegativeFloat = Field(default=1, le=1e6)
    metric: str = "final"
    """The metric of the part's suite that counts in the mix's final score."""
    scale: Annotated[CommaSeparated[float], Field(min_length=2, max_length=2)] | None = None
    """The worst and best values of `metric`, in that order.

    It is required if the part has a weight and `metric` is not `final`. Only `final` is assumed to
    be better when it is higher.
    """
    options: dict[str, JsonValue] = {}  # noqa: RUF012


class MixOptions(Options, frozen=True):
    """The options of the `mix` suite."""

    parts: dict[PartName, PartOptions] = Field(default={}, max_length=20)
    """The options of each part, keyed by the name of its subdirectory in the dataset."""

    @model_validator(mode="after")
    def _check_parts(self) -> Self:
        for name, part in self.parts.items():
            if part.suite == MIX_SUITE_NAME or (part.scale and part.scale[0] == part.scale[1]):
                raise ValueError(
                    f"parts.{name} must not be a mix, and its scale needs two different values"
                )
        try:
            self.dump_playback_options()
        except InputError as error:
            raise ValueError(f"parts: {str(error).removesuffix('.')}") from None
        if self.parts and not any(part.weight for part in self.parts.values()):
            raise ValueError("parts: at least one weight must be above 0")
        return self

    def list_parts(self) -> list[MixPart]:
        return [
            MixPart(name, get_suite(config.suite or name), config)
            for name, config in self.parts.items()
        ]

    def dump_playback_options(self) -> dict[str, JsonValue]:
        return {
            "parts": {
                part.name: [part.suite.name, part.options.dump_playback_options()]
                for part in self.list_parts()
            }
        }


@dataclass(frozen=True)
class MixPart:
    """A suite in a mix. Its ids and scenarios start with `NAME/`, and its metrics with `NAME.`."""

    name: str
    suite: AnySuite
    config: PartOptions

    @property
    def options(self) -> Options:
        """The validated options of the part's suite."""
        options: Options = self.suite.options(self.config.options)
        return options

    def resolve_scoring(self, mix_scoring: Scoring) -> Scoring:
        """Return the mix's scoring settings with this part's options and defaults."""
        return self.suite.settle(mix_scoring.model_copy(update={"options": self.config.options}))

    def select_samples(self, mix_samples: Sequence[BaseSample]) -> list[BaseSample]:
        return [sample for sample in mix_samples if sample.part == self.name]

    def select_rows(self, mix_rows: Sequence[Record]) -> list[Record]:
        """Return this part's rows, without the prefix in their scenario."""
        return [part_row for row in mix_rows if (part_row := self._to_part_row(row))]

    def get_measures(self, rows: Sequence[Record]) -> dict[str, Measure]:
        """Return this part's measures with prefixed names. They ignore the rows of other parts."""

        def restrict_to_part(measure: Measure) -> Measure:
            def read_value(row: Mapping[str, Any]) -> float | None:
                return measure.read(part_row) if (part_row := self._to_part_row(row)) else None

            return replace(measure, read=read_value, is_in_all_scenarios=False)

        part_measures = self.suite.measures(self.select_rows(rows), self.options)
        return {
            f"{self.name}.{name}": restrict_to_part(measure)
            for name, measure in part_measures.items()
        }

    def select_tally(self, mix_tally: Tally) -> Tally:
        """Return this part's strata and measures of `mix_tally`, without their prefixes."""
        names = {
            index: name.removeprefix(f"{self.name}.")
            for index, name in enumerate(mix_tally.measures)
            if name.startswith(f"{self.name}.")
        }
        columns = slice(min(names), max(names) + 1)
        strata = {
            Stratum(stratum.language, stratum.scenario.removeprefix(f"{self.name}/")): stratum
            for stratum in mix_tally.sizes
            if stratum.scenario.startswith(f"{self.name}/")
        }
        return Tally(
            dict(zip(names.values(), list(mix_tally.measures.values())[columns], strict=True)),
            {part_stratum: mix_tally.sizes[stratum] for part_stratum, stratum in strata.items()},
            {
                part_stratum: mix_tally.sums[stratum][:, columns]
                for part_stratum, stratum in strata.items()
            },
            {
                part_stratum: mix_tally.counts[stratum][:, columns]
                for part_stratum, stratum in strata.items()
            },
        )

    def scale_to_percent(self, total: Total) -> FloatArray:
        """Map `total` linearly to 0 at the worst value of the part's scale and 100 at the best."""
        worst, best = self.config.scale or total.bounds or (0, 100)
        return np.clip(100 * (total.values - worst) / (best - worst), 0, 100)

    def _to_part_row(self, row: Mapping[str, Any]) -> Record | None:
        """Return `row` without the prefix in its scenario, or None if it is from another part."""
        scenario = row["scenario"] or ""
        if not scenario.startswith(f"{self.name}/"):
            return None
        return {**row, "scenario": scenario.removeprefix(f"{self.name}/")}
