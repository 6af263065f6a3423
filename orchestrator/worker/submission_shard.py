"""Runs one shard of a submission, in a worker's task process or in a simulator pod."""

from duplex_sim.errors import PlatformError
from orchestrator.runs.shard import Shard, run_in_real_time, run_shard
from orchestrator.runs.supervisor import AgentUnreachableError


def run_submission_shard(shard: Shard) -> None:
    """Run `shard` for an image that passed its smoke test. A failed start is a platform error."""
    try:
        run_in_real_time(run_shard(shard))
    except AgentUnreachableError as error:
        # The agent has received no test audio yet, so a retry gives it no advantage.
        raise PlatformError(
            f"The image passed its smoke test, but did not start here. {error.cause} Check this "
            "machine and its GPU, and read the submission's last log."
        ) from error
