"""Tests of an installed chart, from `helm install` to a score.

They follow the procedure in docs/how-to/ops/install-on-kubernetes.md.
"""

import json

import pytest

from tests.support.datasets import run_arena, write_sample, write_short_dataset
from tests.support.kubernetes import cluster
from tests.support.kubernetes.chart_installation import RELEASE, install_chart
from tests.support.server.api_client import (
    ApiClient,
    build_agent_image,
    create_round_spec,
    export_image_archive,
)
from tests.support.server.processes import create_temporary_database
from tests.support.waiting import wait_until

pytestmark = [pytest.mark.kubernetes, pytest.mark.docker, pytest.mark.postgres, pytest.mark.s3]

VERDICT_FIELDS = ("id", "scenario", "status", "success", "landed", "early_interrupt")
LATENCY_FIELDS = ("stop_latency_s", "first_response_latency_s")


@pytest.fixture(scope="module")
def installation(tmp_path_factory):
    with install_chart(tmp_path_factory.mktemp("chart")) as installation:
        yield installation


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    """Return a dataset in which the test agent passes some samples and fails others.

    The agent answers once, and afterwards only stops when it is interrupted.
    """
    directory = write_short_dataset(tmp_path_factory.mktemp("set"), 1, length_s=3)
    for scenario in ("stop", "backchannel"):
        write_sample(directory / "en" / scenario / "0000", (0, 2), length_s=5.2)
    return directory


@pytest.fixture(scope="module")
def organiser(installation):
    command = ("exec", f"deploy/{RELEASE}-api", "--", "arena", "admin", "new-organiser")
    return ApiClient(installation.get_api_replicas(), installation.run_kubectl(*command).strip())


@pytest.fixture(scope="module")
def scored_submission(installation, organiser, dataset):
    """Return a team's client and its scored submission.

    The client alternates between the API replicas, so consecutive chunks go to different ones.
    """
    dataset_url = f"{installation.storage}/datasets/dev"
    run_arena("admin", "put-dataset", dataset, dataset_url)
    resources = {"gpus": 1, "cpus": 0.3, "memory_gb": 0.5}
    organiser.create_challenge(create_round_spec(dataset_url, resources=resources))
    team = organiser.invite_team("Polite")
    return team, team.wait_for_submission(
        team.submit_archive(export_image_archive(build_agent_image("polite")))
    )


def parse_sample_rows(text):
    return sorted(map(json.loads, text.splitlines()), key=lambda row: row["id"])


def test_an_uploaded_image_gets_the_same_verdicts_as_on_docker(
    scored_submission, dataset, tmp_path
):
    team, submission = scored_submission
    run_arena(
        "evaluate", dataset, "--image", build_agent_image("polite"), "--gpus", 0, "--out", tmp_path
    )
    docker_rows = parse_sample_rows((tmp_path / "samples.jsonl").read_text())
    cluster_rows = parse_sample_rows(
        team.request("GET", f"/submissions/{submission['id']}/files/samples.jsonl").text
    )

    assert submission["statuses"] == {"ok": 3}
    assert {row["success"] for row in docker_rows} == {True, False}
    for cluster_row, docker_row in zip(cluster_rows, docker_rows, strict=True):
        assert [cluster_row[key] for key in VERDICT_FIELDS] == [
            docker_row[key] for key in VERDICT_FIELDS
        ]
        for key in LATENCY_FIELDS:
            assert cluster_row[key] == pytest.approx(docker_row[key], abs=0.1)


def test_the_image_ran_by_digest_from_its_teams_own_repository(installation, scored_submission):
    _, submission = scored_submission
    repository = f"{installation.registry}/entries/team-{submission['team_id']}"
    assert submission["image_id"].startswith(f"{repository}@sha256:")
    wait_until(
        lambda: not cluster.list_objects("jobs,pods", f"{installation.namespace}-teams"),
        cluster.CLUSTER_TIMEOUT_S,
        cluster.POLL_INTERVAL_S,
    )


def test_every_replica_serves_the_logs_the_report_and_part_of_a_recording(
    organiser, scored_submission
):
    team, submission = scored_submission
    path = f"/submissions/{submission['id']}"
    report = team.request("GET", f"{path}/files/report.html").text
    recording = "recordings/" + report.partition("recordings/")[2].partition(".flac")[0] + ".flac"

    assert len(organiser.server.urls) == 2
    for _ in organiser.server.urls:
        assert "in a session" in team.get(f"{path}/logs")[-1]["text"]
    for _ in organiser.server.urls:
        response = team.request("GET", f"{path}/files/{recording}", headers={"Range": "bytes=0-3"})
        assert (response.status_code, response.content) == (206, b"fLaC")


def test_no_token_is_in_a_pods_log(installation, organiser):
    logs = installation.run_kubectl("logs", f"-lapp.kubernetes.io/instance={RELEASE}", "--tail=-1")
    assert "is at http" in logs
    assert "arena_token" not in logs
    assert len([user for user in organiser.get("/users") if user["role"] == "organiser"]) == 1


def test_the_api_has_no_permissions_and_the_worker_has_only_those_for_team_pods(installation):
    release_namespace = installation.namespace

    def list_permissions(account, namespace):
        impersonation_flag = f"--as=system:serviceaccount:{release_namespace}:{account}"
        lines = cluster.run_kubectl(
            "auth", "can-i", "--list", impersonation_flag, "-n", namespace
        ).splitlines()
        return {" ".join(line.split()) for line in lines}

    def list_extra_permissions(account, namespace):
        return list_permissions(f"{RELEASE}-{account}", namespace) - list_permissions(
            "default", namespace
        )

    assert (
        list_extra_permissions("api", release_namespace)
        | list_extra_permissions("api", f"{release_namespace}-teams")
        == set()
    )
    assert list_extra_permissions("worker", release_namespace) == {"nodes [] [] [list watch]"}
    assert {
        permission
        for permission in list_extra_permissions("worker", f"{release_namespace}-teams")
        if "secrets" in permission
    } == {"secrets [] [] [create]"}


def test_an_upgrade_whose_migration_fails_leaves_the_old_pods_serving(
    installation, scored_submission
):
    team, submission = scored_submission
    original_urls = installation.get_api_replicas().urls
    with pytest.raises(AssertionError, match="pre-upgrade hooks failed"):
        installation.run_helm("upgrade", "--set", f"storage.url={installation.storage}/elsewhere")

    migration_log = installation.run_kubectl("logs", f"job/{RELEASE}-migration")
    assert "does not hold this database's files" in migration_log
    assert installation.get_api_replicas().urls == original_urls
    assert team.get_submission(submission["id"])["score"] == submission["score"]


def test_a_backup_restores_into_a_new_database_and_storage(installation, scored_submission):
    team, submission = scored_submission
    path = f"/submissions/{submission['id']}/files/report.html"
    report = team.request("GET", path).text
    installation.run_job("backup")
    with create_temporary_database("postgres") as database:
        changes = {
            "secret": installation.create_database_secret(database),
            "storage.url": f"{installation.storage}/restored",
            "worker.enabled": "false",
            "api.replicas": 1,
        }
        installation.run_helm(
            "upgrade", *(f"--set={key}={value}" for key, value in changes.items())
        )
        restored_client = ApiClient(installation.get_api_replicas(), team.token)
        assert restored_client.request("GET", path).status_code == 401
        installation.run_job("restore")

        assert restored_client.get_submission(submission["id"])["score"] == submission["score"]
        assert restored_client.request("GET", path).text == report
