"""Tests of the chart's monitoring objects, and of `arena doctor` on a real cluster."""

import json

import pytest
from ruamel.yaml import YAML

from duplex_sim.errors import PlatformError
from orchestrator.doctor.cluster import check_capacity, check_pull
from orchestrator.doctor.runner import run_doctor_checks
from orchestrator.images.registry_mirror import RegistryMirror
from orchestrator.server.model.settings import ServerSettings
from orchestrator.server.model.specs import RoundSpec
from tests.support.images.registry import open_registry
from tests.support.kubernetes import cluster
from tests.support.kubernetes.namespace_fixture import create_team_namespace, list_remaining_objects
from tests.support.monitoring_files import ALERT_RULES, DASHBOARD_PANELS, MONITORING_DIRECTORY
from tests.support.waiting import wait_until

pytestmark = pytest.mark.kubernetes

REQUIRED_VALUES = (
    "image=arena:1,secret=s,storage.url=s3://bucket/f,registry.address=r.invalid/teams"
)


def render_chart(*values):
    """Render the chart, and return its objects by "KIND NAME".

    Each of `values` is a KEY=VALUE setting whose key is relative to `monitoring`.
    """
    options = [argument for value in values for argument in ("--set", f"monitoring.{value}")]
    text = cluster.run_helm(
        "template", "arena", MONITORING_DIRECTORY.parent, "--set", REQUIRED_VALUES, *options
    )
    return {
        f"{manifest['kind']} {manifest['metadata']['name']}": manifest
        for manifest in YAML(typ="safe").load_all(text)
        if manifest
    }


def get_api_token_reference(objects):
    (container,) = objects["Deployment arena-api"]["spec"]["template"]["spec"]["containers"]
    (variable,) = [
        env_variable
        for env_variable in container["env"]
        if env_variable["name"] == "ARENA_METRICS_TOKEN"
    ]
    return variable["valueFrom"]["secretKeyRef"]


@pytest.mark.parametrize("own_secret", ["", "mine"])
def test_the_service_monitor_selects_the_api_and_sends_its_token(own_secret):
    objects = render_chart("serviceMonitor.enabled=true", f"tokenSecret={own_secret}")
    monitor, service = objects["ServiceMonitor arena"]["spec"], objects["Service arena-api"]
    assert monitor["selector"]["matchLabels"].items() <= service["metadata"]["labels"].items()
    (endpoint,) = monitor["endpoints"]
    assert [endpoint["port"]] == [port["name"] for port in service["spec"]["ports"]]
    token = {"name": own_secret or "arena-metrics", "key": "token"}
    assert endpoint["authorization"]["credentials"] == get_api_token_reference(objects) == token
    assert ("Secret arena-metrics" in objects) == (not own_secret)


def test_the_rules_and_the_dashboard_are_installed_unchanged_and_only_when_enabled():
    objects = render_chart("rules.enabled=true", "rules.labels.release=p", "dashboard.enabled=true")
    rules, dashboard = objects.pop("PrometheusRule arena"), objects.pop("ConfigMap arena-dashboard")
    assert rules["spec"]["groups"][0]["rules"] == ALERT_RULES
    assert rules["metadata"]["labels"]["release"] == "p"
    assert json.loads(dashboard["data"]["duplex-arena.json"])["panels"] == DASHBOARD_PANELS
    assert objects.keys() == render_chart().keys()


@pytest.mark.docker
def test_the_doctor_checks_the_cluster_and_removes_its_objects(tmp_path):
    with create_team_namespace() as settings, open_registry(cluster.get_host_address()) as host:
        server_settings = ServerSettings(tmp_path, registry=f"http://{host}/arena")
        with pytest.raises(PlatformError, match="cannot pull"):
            check_pull(settings, RegistryMirror.from_address(server_settings.registry))
        cluster.trust_registry(host)
        results = dict(run_doctor_checks(server_settings, settings, None))
        assert [results[name].status for name in ("cluster", "isolation", "pull")] == ["ok"] * 3
        assert "150 frames were" in results["clock"].found
        assert "2 × NVIDIA-RTX-A6000" in results["gpus"].found
        assert "ARENA_PROMETHEUS_URL" in results["gpus"].fix
        small_resources = {"cpus": 0.1, "memory_gb": 0.1}
        rounds = [
            RoundSpec(id=name, dataset="demo", resources=small_resources | {"gpu_product": name})
            for name in ("other", "another")
        ]
        assert (
            check_capacity(settings, rounds).found == "Concurrent shards: 0 of other, 0 of another."
        )
        schedulable_round = RoundSpec(id="dev", dataset="demo", resources=small_resources)
        assert check_capacity(settings, [schedulable_round]).status == "ok"
        wait_until(
            lambda: not list_remaining_objects(settings),
            cluster.CLUSTER_TIMEOUT_S,
            cluster.POLL_INTERVAL_S,
        )
