"""The history of failed attempts, with which retries avoid faulty nodes and keep restart counts."""

from collections.abc import Collection

MAX_NODE_FAILURES = 2
"""The number of consecutive failures on a node after which a submission avoids that node."""
FAILURE_RETENTION_S = 1800


class FailureHistory:
    """Counts each submission's consecutive failures on each node.

    A faulty node always has a free GPU, so it would otherwise receive every attempt of a
    submission. Only the submission that failed on a node avoids it, so that no team can block a
    node for other teams.
    """

    def __init__(self) -> None:
        self._failures: dict[tuple[str, str], tuple[int, float]] = {}
        self.used_restarts: dict[int, int] = {}
        """The agent restart count of each postponed job, by job id. Its retry starts from it."""

    def record_attempt(
        self, submission_name: str, node: str, has_failed: bool, now_s: float
    ) -> None:
        """Count a failure of `submission_name` on `node`, or reset the count after a success."""
        failures = self._get_recent_failures(now_s)
        failure_count, _ = failures.pop((submission_name, node), (0, now_s))
        self._failures = failures | (
            {(submission_name, node): (failure_count + 1, now_s)} if has_failed else {}
        )

    def list_avoided_nodes(
        self, submission_name: str, nodes: Collection[str], now_s: float
    ) -> tuple[str, ...]:
        """Return the `nodes` on which `submission_name` has failed repeatedly.

        Return no nodes if it has failed on all of them, since the nodes are then not the cause.
        """
        failures = self._get_recent_failures(now_s)
        faulty_nodes = tuple(
            node
            for node in nodes
            if failures.get((submission_name, node), (0,))[0] >= MAX_NODE_FAILURES
        )
        return () if len(faulty_nodes) == len(nodes) else faulty_nodes

    def _get_recent_failures(self, now_s: float) -> dict[tuple[str, str], tuple[int, float]]:
        return {
            key: record
            for key, record in self._failures.items()
            if now_s - record[1] < FAILURE_RETENTION_S
        }
