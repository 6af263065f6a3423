"""The specs in which organisers define challenges and rounds."""

import re
from collections.abc import Callable
from contextlib import suppress
from datetime import UTC, datetime
from operator import methodcaller
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    AwareDatetime,
    BaseModel,
    BeforeValidator,
    Field,
    JsonValue,
    StringConstraints,
    TypeAdapter,
    field_validator,
    model_validator,
)

from duplex_sim.errors import InputError
from orchestrator.paths import DEMO_SET
from scoring.common.delay_anchors import create_delay_anchors
from scoring.common.enums import Rules, Timing
from scoring.dataset import validate_value
from scoring.duplex.playback import resolve_playback_settings
from scoring.judge import JudgeSettings
from scoring.settings import PlaybackSettings, Scoring
from scoring.stress import Stress
from scoring.suite import Options
from scoring.suites import EXAMPLE_PREFIX, get_suite, resolve_dataset_path
from scoring.transcription import TranscriberSettings

TIME_ZONE_OFFSETS = {"aoe": "-12:00", "utc": "+00", "gmt": "+00", "z": "+00"}
"""The UTC offset of each time zone name that a timestamp may use."""
_TIMESTAMP_PATTERN = re.compile(
    r"(\d{4})[-/](\d\d?)[-/](\d\d?)[,T\s]+(\d\d?)(:\d\d(?::[\d.]+)?)\s*\(?([^\s()]+)\)?",
    re.IGNORECASE,
)
_UTC_OFFSET_PATTERN = re.compile(r"(?:UTC|GMT)?([+-])(\d\d?)(?::?([0-5]\d))?")

SLUG_PATTERN = "^[a-z0-9][a-z0-9-]{0,62}$"
NO_CONTROL_CHARACTERS_PATTERN = r"^[^\x00-\x1f\x7f-\x9f]*$"
"""Matches text without control characters.

The ranges are explicit because many OpenAPI tools do not support Unicode character classes.
"""


def _validate_slug(value: object) -> object:
    """Reject an invalid slug with a clearer message than pydantic's, which shows the pattern."""
    if isinstance(value, str) and not re.fullmatch(SLUG_PATTERN, value):
        raise ValueError(
            "use up to 63 lower-case letters, digits and hyphens, and do not start with a hyphen"
        )
    return value


Slug = Annotated[str, StringConstraints(pattern=SLUG_PATTERN), BeforeValidator(_validate_slug)]
SingleLineText = Annotated[
    str,
    StringConstraints(
        strip_whitespace=True, min_length=1, max_length=500, pattern=NO_CONTROL_CHARACTERS_PATTERN
    ),
]
Name = Annotated[SingleLineText, StringConstraints(max_length=100)]
GpuProduct = Annotated[str, StringConstraints(pattern=r"^[A-Za-z0-9]([\w.-]{0,61}[A-Za-z0-9])?$")]
MultilineText = Annotated[str, StringConstraints(max_length=10_000, pattern=r"^[^\x00]*$")]


def _parse_timestamp(value: object) -> datetime:
    """Parse a date, time and time zone, and return the timestamp in UTC.

    A date without a time, or a time without a zone, is ambiguous and raises ValueError.
    """
    text = value.isoformat() if isinstance(value, datetime) else str(value).strip()
    if match := _TIMESTAMP_PATTERN.fullmatch(text):
        year, month, day, hour, minutes_and_seconds, zone = match.groups()
        # An offset that was copied from a web page can contain a Unicode minus sign.
        zone = TIME_ZONE_OFFSETS.get(zone.lower(), zone.upper().replace("\N{MINUS SIGN}", "-"))
        if offset := _UTC_OFFSET_PATTERN.fullmatch(zone):
            zone = f"{offset[1]}{offset[2]:0>2}:{offset[3] or '00'}"
            with suppress(ValueError):
                timestamp = datetime.fromisoformat(
                    f"{year}-{month:0>2}-{day:0>2}T{hour:0>2}{minutes_and_seconds}{zone}"
                )
                if 2000 <= timestamp.year <= 2999:
                    return timestamp.astimezone(UTC)
    raise ValueError(
        "give a date, a time and a zone, such as 2027-03-01 23:59:59 AoE or 2027-03-01T18:00+08:00"
    )


Timestamp = Annotated[AwareDatetime, BeforeValidator(_parse_timestamp)]


def _normalize_stress_condition(text: str) -> str:
    """Validate the stress condition `text`, and return its canonical form."""
    try:
        return str(validate_value(TypeAdapter(Stress), text))
    except InputError as error:
        raise ValueError(str(error)) from None


def is_dataset_identifier(dataset: str) -> bool:
    """Return whether `dataset` is `demo`, `example:SUITE` or an S3 URL, and not a local path."""
    return dataset == "demo" or dataset.startswith((EXAMPLE_PREFIX, "s3://"))


class StrictModel(BaseModel, frozen=True, extra="forbid", allow_inf_nan=False):
    """A base model that rejects unknown keys, so that a misspelt key never selects a default."""


class Quota(StrictModel, frozen=True):
    """The submission limits of each team. A day is a sliding window of 24 hours."""

    per_day: int = Field(default=3, ge=1, le=100_000)
    total: int | None = Field(default=None, ge=1, le=100_000)
    attempts_per_day: int = Field(default=20, ge=1, le=100_000)
    """The daily limit on all submissions, including rejected images, which use no other quota."""


class RoundResources(StrictModel, frozen=True):
    """The resources and limits of one agent container."""

    gpus: int = Field(default=1, ge=0, le=1)
    gpu_product: GpuProduct = "NVIDIA-RTX-A6000"
    """The value of the `nvidia.com/gpu.product` label that selects nodes in a cluster."""
    cpus: float = Field(default=8, ge=0.1, le=1024)
    memory_gb: float = Field(default=32, ge=0.01, le=16_384)
    start_timeout_s: float = Field(default=300, ge=1, le=3600)
    restarts: int = Field(default=3, ge=0, le=100)
    """The maximum number of times that a crashed agent is restarted in each shard."""


class RankingSpec(StrictModel, frozen=True):
    """The metric by which a leaderboard is ordered, and its direction."""

    metric: Name = "final"
    lower_is_better: bool = False


class BaselineSpec(StrictModel, frozen=True):
    """A reference agent that is evaluated in a round and listed without a rank."""

    name: Name
    image: SingleLineText
    """An image reference that the workers' engine has or can pull, or the path of an archive."""


class RoundSpec(StrictModel, frozen=True):
    """The dataset, scoring settings, schedule and limits of one round."""

    id: Slug
    title: Name | None = None
    dataset: SingleLineText
    """An absolute path on the server, `s3://BUCKET/PREFIX`, `demo` or `example:SUITE`."""
    suite: Name | None = None
    options: dict[Name, JsonValue] = Field(default={}, max_length=100)
    """The options of the suite. They require `suite` to be set."""
    rules: Rules = Rules.ARENA
    timing: Timing | None = None
    seed: int = Field(default=0, ge=0, lt=2**53)
    stress: Annotated[Name, AfterValidator(_normalize_stress_condition)] | None = None
    """A stress condition for the user audio, such as `white=10`."""
    delay_anchors: tuple[float, float] | None = None
    """The total delays, in seconds, that get the delay scores 100 and 60."""
    judge: JudgeSettings | None = None
    transcriber: TranscriberSettings | None = None
    ranking: RankingSpec = RankingSpec()
    opens: Timestamp | None = None
    deadline: Timestamp | None = None
    visibility: Literal["public", "hidden"] = "hidden"
    counts: Literal["best", "latest"] = "best"
    """Which of a team's scored submissions appears on the leaderboard."""
    quota: Quota = Quota()
    resources: RoundResources = RoundResources()
    sessions_per_container: int = Field(default=1, ge=1, le=100)
    samples_per_shard: int = Field(default=250, ge=1, le=1_000_000)
    registries: tuple[SingleLineText, ...] = Field(default=(), max_length=100)
    """The allowed prefixes of submitted image references. `{team}` is replaced by the team's id."""
    baselines: tuple[BaselineSpec, ...] = Field(default=(), max_length=100)
    entries_from: Slug | None = None
    """The id of the round from which this final round takes each team's chosen submission."""

    @field_validator("suite", "rules", "timing", "visibility", "counts", mode="before")
    @classmethod
    def _lowercase_choice(cls, value: object) -> object:
        return value.lower() if isinstance(value, str) else value

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        if self.opens and self.deadline and self.deadline <= self.opens:
            raise ValueError(
                f"deadline ({format_utc(self.deadline)}) must be later than "
                f"opens ({format_utc(self.opens)})"
            )
        if not is_dataset_identifier(self.dataset) and not Path(self.dataset).is_absolute():
            raise ValueError(
                "dataset must be an absolute path on the server, s3://BUCKET/PREFIX, "
                f"example:SUITE or demo, not {self.dataset!r}"
            )
        if self.entries_from == self.id:
            raise ValueError(f"entries_from must name another round, not {self.id!r} itself")
        if len({baseline.name for baseline in self.baselines}) < len(self.baselines):
            raise ValueError("each of the baselines must have a unique name")
        if self.transcriber and self.transcriber.device == "cuda":
            raise ValueError(
                "transcriber.device cannot be cuda, because the GPUs are reserved for agents. "
                "Set transcriber.url instead"
            )
        if self.options and not self.suite:
            raise ValueError("suite must be set when options are given")
        try:
            self.get_playback_settings()
            self._get_non_default_options(methodcaller("dump_playback_options"))
        except InputError as error:
            raise ValueError(str(error)) from None
        return self

    @property
    def dataset_path(self) -> Path:
        return DEMO_SET if self.dataset == "demo" else resolve_dataset_path(self.dataset)

    def get_scoring_settings(self) -> Scoring:
        """Return the scoring settings of the round."""
        return Scoring(
            rules=self.rules,
            anchors=create_delay_anchors(self.delay_anchors),
            judge=self.judge,
            transcriber=self.transcriber,
            options=self.options,
        )

    def get_score_affecting_settings(self) -> dict[str, object]:
        """Return the settings that scores depend on, without the judge's URL and concurrency."""
        scoring = self.get_scoring_settings().model_dump(exclude={"judge": {"url", "concurrency"}})
        return scoring | {
            "options": self._get_non_default_options(methodcaller("model_dump")),
            "metric": self.ranking.metric,
        }

    def get_playback_settings(self) -> PlaybackSettings:
        """Return the playback settings of the round."""
        stress = Stress.model_validate(self.stress) if self.stress else None
        return resolve_playback_settings(
            self.get_scoring_settings(), self.timing, None, False, self.seed, stress
        )

    def get_agent_conditions(self) -> dict[str, object]:
        """Return the settings that affect agents. They must be the same for all submissions.

        The keys are the names that an error message uses for the settings.
        """
        names = ("dataset", "suite", "resources", "sessions_per_container", "samples_per_shard")
        conditions = {name: getattr(self, name) for name in names}
        return conditions | {
            "timing, seed or stress": self.get_playback_settings(),
            "options": self._get_non_default_options(methodcaller("dump_playback_options")),
        }

    def _get_non_default_options(
        self, select: Callable[[Options], dict[str, Any]]
    ) -> dict[str, Any]:
        """Return the options that `select` extracts and that differ from the suite's defaults."""
        if not self.options:
            return {}
        suite = get_suite(self.suite or "")
        configured, defaults = (select(suite.options(options)) for options in (self.options, {}))
        return {name: value for name, value in configured.items() if value != defaults[name]}


class ChallengeSpec(StrictModel, frozen=True):
    """A challenge and its rounds, as defined in a challenge file."""

    id: Slug
    title: Name
    description: MultilineText = ""
    rounds: tuple[RoundSpec, ...] = Field(default=(), max_length=100)

    @model_validator(mode="after")
    def _check_unique_round_ids(self) -> Self:
        if len({round_.id for round_ in self.rounds}) < len(self.rounds):
            raise ValueError("each of the rounds must have a unique id")
        return self


def format_utc(timestamp: datetime | None) -> str:
    """Format `timestamp` in UTC, in a form that a round spec accepts. None becomes ""."""
    return f"{timestamp.astimezone(UTC):%Y-%m-%d %H:%M:%S} UTC" if timestamp else ""
