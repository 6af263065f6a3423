"""Seeded drill plans: which team submits which agent at what time, and when each fault is due."""

import random
from dataclasses import dataclass

from orchestrator.server.model.enums import JobKind

WORKING_AGENTS = ("attentive", "polite", "deaf")
"""The modes of tests/support/agents/minimal_agent.py that complete every sample."""
REJECTED_AGENTS = {
    "import_error": "No module named torch",
    "never_listens": "did not accept a websocket",
}
"""Maps each mode that fails the smoke test to the text expected in its message or log."""
FAULTY_AGENTS = {
    "later_crashes": "crashed",
    "later_hangs": "stalled",
    "later_floods": "too_much_audio",
    "later_eats_memory": "out_of_memory",
}
"""Maps each mode that fails after the smoke test to the expected status of the failed sample.

Only one sample is long enough to trigger the fault.
"""


@dataclass(frozen=True)
class PlannedSubmission:
    """A submission that is due `at_s` seconds after the deadline phase starts.

    `team` is the team's index, and `agent` is a mode of the minimal agent.
    """

    at_s: float
    team: int
    agent: str


@dataclass(frozen=True)
class PlannedKill:
    """A planned kill of the server or of a worker."""

    at_s: float
    job_kind: JobKind | None
    """The kind of job to interrupt, or None to interrupt an upload."""
    targets_server: bool
    kills_children: bool
    waits_for_takeover: bool
    """If True, the node restarts after other workers have taken over its jobs. If False, it
    restarts immediately and recovers them itself."""


@dataclass(frozen=True)
class PlannedOutage:
    at_s: float
    length_s: float


@dataclass(frozen=True)
class DrillPlan:
    """The schedule of one drill.

    `arrivals` lists the submissions. `database`, `judge` and `disk` list the outages of each.
    """

    config: DrillConfig
    arrivals: list[PlannedSubmission]
    server_kills: list[PlannedKill]
    worker_kills: list[PlannedKill]
    database: list[PlannedOutage]
    judge: list[PlannedOutage]
    disk: list[PlannedOutage]


@dataclass(frozen=True)
class DrillConfig:
    """The size and the fault mix of a drill."""

    team_count: int
    agents: dict[str, int]
    """The number of submissions of each agent mode."""
    arrival_window_s: float
    """All submissions are due within this time."""
    fault_window_s: float
    """Each fault is due within this time, and then waits for work that it can affect."""
    worker_count: int
    """The number of workers in addition to the one in the server process."""
    slots: int
    """The number of job slots of each worker."""
    lease_s: float
    server_kills: tuple[JobKind | None, ...]
    """The `PlannedKill.job_kind` of each kill of the server."""
    worker_kills: tuple[JobKind, ...]
    database_outages_s: tuple[float, ...]
    """The duration of each database outage. The next two fields have the same format."""
    judge_outages_s: tuple[float, ...]
    disk_outages_s: tuple[float, ...]
    timeout_s: float

    def create_plan(self, seed: int) -> DrillPlan:
        rng = random.Random(seed)
        agents = [agent for agent, count in self.agents.items() for _ in range(count)]
        rng.shuffle(agents)

        def draw_times_s(count: int, window_s: float) -> list[float]:
            """Return `count` random times, one in each equal interval of `window_s`."""
            return [(index + rng.random()) * window_s / count for index in range(count)]

        def plan_kills(
            job_kinds: tuple[JobKind | None, ...], targets_server: bool
        ) -> list[PlannedKill]:
            first_variant, upload_s = rng.randrange(4), rng.uniform(0, self.arrival_window_s / 3)
            schedule = zip(
                draw_times_s(len(job_kinds), self.fault_window_s), job_kinds, strict=True
            )
            return [
                # Any four consecutive kills cover all combinations of `kills_children` and
                # `waits_for_takeover`.
                PlannedKill(
                    at_s if job_kind else upload_s,
                    job_kind,
                    targets_server,
                    variant % 2 == 0,
                    variant % 4 in (1, 2),
                )
                for variant, (at_s, job_kind) in enumerate(schedule, first_variant)
            ]

        def plan_outages(lengths_s: tuple[float, ...]) -> list[PlannedOutage]:
            return list(
                map(
                    PlannedOutage,
                    draw_times_s(len(lengths_s), self.fault_window_s),
                    lengths_s,
                    strict=True,
                )
            )

        return DrillPlan(
            self,
            [
                PlannedSubmission(at_s, index % self.team_count, agents[index])
                for index, at_s in enumerate(draw_times_s(len(agents), self.arrival_window_s))
            ],
            plan_kills(self.server_kills, targets_server=True),
            plan_kills(self.worker_kills, targets_server=False),
            plan_outages(self.database_outages_s),
            plan_outages(self.judge_outages_s),
            plan_outages(self.disk_outages_s),
        )


FULL_DRILL = DrillConfig(
    team_count=25,
    agents=dict.fromkeys(WORKING_AGENTS, 24)
    | dict.fromkeys(REJECTED_AGENTS, 4)
    | dict.fromkeys(FAULTY_AGENTS, 5),
    arrival_window_s=55,
    fault_window_s=110,
    worker_count=2,
    slots=4,
    lease_s=10,
    server_kills=(None, JobKind.SMOKE, JobKind.SHARD, JobKind.SCORE),
    worker_kills=(JobKind.LOAD, JobKind.SMOKE, *(JobKind.SHARD, JobKind.SCORE) * 2),
    database_outages_s=(2, 12),
    judge_outages_s=(30,),
    disk_outages_s=(5, 10),
    timeout_s=900,
)
SHORT_DRILL = DrillConfig(
    team_count=4,
    agents=dict.fromkeys(("attentive", "deaf", "import_error", *FAULTY_AGENTS), 1)
    | {"attentive": 2},
    arrival_window_s=4,
    fault_window_s=6,
    worker_count=1,
    slots=4,
    lease_s=5,
    server_kills=(None,),
    worker_kills=(JobKind.SHARD,),
    database_outages_s=(1,),
    judge_outages_s=(2,),
    disk_outages_s=(1,),
    timeout_s=300,
)
