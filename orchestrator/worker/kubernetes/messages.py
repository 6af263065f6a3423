"""The request and response bodies that a simulator pod and its worker exchange."""

from pydantic import BaseModel, Field, JsonValue

from duplex_sim.adapters.connection_config import ConnectionConfig
from orchestrator.runs.run_directory import AgentIdentity
from orchestrator.runs.supervisor import SupervisorConfig
from scoring.common.enums import Modes
from scoring.settings import PlaybackSettings

MAX_ERROR_CHARACTERS = 10_000


class PlanRequest(BaseModel):
    """A simulator's first request."""

    hardware: dict[str, JsonValue]
    """The node's hardware, for the run's provenance."""


class PlannedSession(BaseModel):
    """One session that the simulator must record."""

    sample: str
    """The sample, as a line of `dataset.jsonl`."""
    is_clean: bool
    """Whether the session plays the sample's clean file."""


class SimulatorPlan(BaseModel):
    """The settings and sessions of a simulator's job."""

    subject: AgentIdentity
    """The identity of the agent under test."""
    wiring: ConnectionConfig
    """The settings for connecting to the agent."""
    supervision: SupervisorConfig
    mode: Modes
    playing: PlaybackSettings
    batches: list[list[PlannedSession]] | None
    """The sessions to record, or None for a smoke test, which gets none of the round's data."""
    concurrency: int
    log_fields: dict[str, int | str]


class AgentStartRequest(BaseModel, allow_inf_nan=False):
    """A request to start an agent instance."""

    time_limit_s: float | None = Field(ge=0)
    refunded: int = Field(0, ge=0)
    """The number of earlier instances that do not count against the restart limit.

    An instance does not count if its last session had a platform fault.
    """


class SimulatorReport(BaseModel):
    """A simulator's final request, which reports success or an error."""

    error: str | None = Field(None, max_length=MAX_ERROR_CHARACTERS)
    is_input: bool = False
    """Whether `error` is an `InputError`, as opposed to a platform error."""
