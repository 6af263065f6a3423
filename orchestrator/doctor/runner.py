"""The entry point of `arena doctor`.

A failed check never prevents independent checks from running.
"""

from collections.abc import Callable, Iterator
from functools import partial

from duplex_sim.errors import ArenaError
from orchestrator.doctor import docker, server_checks
from orchestrator.doctor.clock import check_clock
from orchestrator.doctor.results import DoctorResult
from orchestrator.images.registry_mirror import RegistryMirror
from orchestrator.sandboxes.kubernetes.settings import ClusterSettings
from orchestrator.server.model.settings import ServerSettings
from scoring.judge import JudgeSettings

type NamedResults = Iterator[tuple[str, DoctorResult]]


def run_doctor_checks(
    server: ServerSettings, cluster_settings: ClusterSettings | None, judge: JudgeSettings | None
) -> NamedResults:
    """Run all checks in order, and yield each check's name and result.

    The cluster is checked if there are `cluster_settings`, and the local machine otherwise.
    """
    yield from (
        _run_cluster_checks(cluster_settings, server)
        if cluster_settings
        else _run_machine_checks(server)
    )
    yield (
        "storage",
        _run_check(
            lambda: server_checks.check_storage(server),
            "Check --storage, and that its credentials may read, write and delete there.",
        ),
    )
    database_result = _run_check(
        lambda: server_checks.check_database(server),
        "Check --database, that the database exists, and that its server is up.",
    )
    yield "database", database_result
    if database_result.status == "failed" and judge is None:
        yield (
            "judge",
            DoctorResult.create_skipped(
                "The database is unavailable, so the rounds' judges are unknown."
            ),
        )
    else:
        yield (
            "judge",
            _run_check(
                lambda: server_checks.check_judges(server, judge),
                "Check the judge's URL and model, and ARENA_JUDGE_API_KEY on the worker.",
            ),
        )


def _run_machine_checks(server: ServerSettings) -> NamedResults:
    remediation = "Read the engine's log, and check that `docker run` works for this user."
    engine_result = _run_check(lambda: docker.check_engine(server.min_free_bytes), remediation)
    has_engine = engine_result.status != "failed"
    yield "engine", engine_result
    # The clock is checked before any container starts, because container cleanup would add jitter.
    yield "clock", check_clock()
    yield "gpus", _run_check(lambda: docker.check_gpus(has_engine), remediation)
    if has_engine:
        yield "isolation", _run_check(docker.check_isolation, remediation)
    else:
        yield "isolation", DoctorResult.create_skipped("This check requires the Docker engine.")
    if server.registry:
        yield "registry", _check_registry(server)


def _run_cluster_checks(settings: ClusterSettings, server: ServerSettings) -> NamedResults:
    # The Kubernetes client is slow to import.
    from orchestrator.doctor import cluster

    access_remediation = "Run this in the worker's pod, whose service account has the chart's Role."
    access_result = _run_check(lambda: cluster.check_access(settings), access_remediation)
    yield "cluster", access_result
    for name, check, remediation in (
        ("clock", cluster.check_clock, "Check that the nodes can pull and run the server's image."),
        ("gpus", cluster.check_gpus, access_remediation),
        (
            "room",
            lambda cluster_settings: cluster.check_capacity(
                cluster_settings, server_checks.read_round_specs(server)
            ),
            access_remediation,
        ),
        (
            "isolation",
            cluster.check_isolation,
            "Fix the problem that the canary reports. Submissions wait until then.",
        ),
    ):
        if access_result.status == "failed":
            yield name, DoctorResult.create_skipped("This check requires access to the cluster.")
        else:
            yield name, _run_check(partial(check, settings), remediation)
    yield "registry", (registry_result := _check_registry(server))
    if "failed" in (access_result.status, registry_result.status):
        yield (
            "pull",
            DoctorResult.create_skipped(
                "This check requires access to the cluster and the registry."
            ),
        )
    else:
        remediation = (
            "Set teams.pullSecrets to credentials that can pull, and make the nodes trust the "
            "registry host."
        )
        check_pull = partial(
            cluster.check_pull, settings, RegistryMirror.from_address(server.registry)
        )
        yield "pull", _run_check(check_pull, remediation)


def _check_registry(server: ServerSettings) -> DoctorResult:
    fix = "Check --registry, and its login in DOCKER_CONFIG."
    return _run_check(lambda: server_checks.check_registry(server), fix)


def _run_check(check: Callable[[], DoctorResult], fix: str) -> DoctorResult:
    """Return the result of `check`, or a failure with the remediation `fix` if it raises."""
    try:
        return check()
    except (ArenaError, OSError) as error:
        return DoctorResult.create_failed(str(error), fix)
