"""Tests of the rendered chart. They use the test cluster's Helm binary but contact no cluster."""

import pytest
from ruamel.yaml import YAML

from orchestrator.sandboxes.kubernetes.labels import RELAY_PORT, ROLE_LABEL, PodRole
from orchestrator.sandboxes.kubernetes.preflight import REQUIRED_PERMISSIONS
from orchestrator.sandboxes.kubernetes.settings import ADDRESS_VARIABLE, read_cluster_settings
from tests.support.kubernetes.chart_installation import CHART
from tests.support.kubernetes.cluster import run_helm

pytestmark = pytest.mark.kubernetes

EXAMPLE_VALUES_ARGUMENTS = ("-f", CHART / "example-values.yaml")


def render_chart(*settings):
    """Render the chart with the example values and `settings`. Return objects by (kind, name)."""
    options = [f"--set={setting}" for setting in settings]
    text = run_helm("template", "arena", CHART, "-n", "cup", *EXAMPLE_VALUES_ARGUMENTS, *options)
    manifests = filter(None, YAML(typ="safe").load_all(text))
    return {(manifest["kind"], manifest["metadata"]["name"]): manifest for manifest in manifests}


@pytest.mark.parametrize("values", [(), EXAMPLE_VALUES_ARGUMENTS], ids=["defaults", "example"])
def test_helm_lint_passes(values):
    assert "0 chart(s) failed" in run_helm("lint", "--strict", CHART, *values)


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("image=", "Set image"),
        ("storage.url=arena/server", "/storage/url"),
        ("api.replica=3", "replica"),
        ("ingress.host=", "/ingress/host"),
        ("teams.namespace=cup", "must differ"),
    ],
)
def test_a_missing_misspelt_or_unsafe_value_is_rejected_and_named_in_the_error(setting, message):
    with pytest.raises(AssertionError, match=message):
        render_chart(setting)


def test_the_worker_settings_and_network_policies_match_the_code(tmp_path, monkeypatch):
    chart = render_chart(
        "teams.runtimeClass=gvisor", "teams.slots=3", "teams.alsoBlocked={192.0.2.9:53}"
    )
    (tmp_path / "cluster").write_text(chart["ConfigMap", "arena-worker"]["data"]["cluster.yaml"])
    monkeypatch.setenv(ADDRESS_VARIABLE, "192.0.2.1")
    settings = read_cluster_settings(tmp_path / "cluster")

    assert (settings.namespace, settings.runtime_class, settings.slots) == (
        "cup-teams",
        "gvisor",
        3,
    )
    assert settings.pull_secrets == ("registry-pull",)
    assert settings.also_blocked == ("192.0.2.9:53",)
    labels = chart["Namespace", "cup-teams"]["metadata"]["labels"]
    assert labels["pod-security.kubernetes.io/enforce"] == "restricted"
    annotations = chart["NetworkPolicy", "arena-deny-all"]["metadata"]["annotations"]
    assert annotations == {"helm.sh/resource-policy": "keep"}
    simulator = chart["NetworkPolicy", "arena-simulator"]["spec"]
    assert simulator["podSelector"]["matchLabels"] == {ROLE_LABEL: PodRole.SIMULATOR}
    assert [rule["ports"][0]["port"] for rule in simulator["egress"]] == [RELAY_PORT, settings.port]


def test_the_worker_roles_grant_exactly_the_required_permissions():
    granted_permissions = {
        (rule["apiGroups"][0], *rule["resources"][0].partition("/")[::2]): tuple(rule["verbs"])
        for (kind, _), role in render_chart().items()
        if kind in ("Role", "ClusterRole")
        for rule in role["rules"]
    }
    assert granted_permissions == REQUIRED_PERMISSIONS


def test_the_ingress_has_tls_and_proxies_are_trusted_only_when_it_is_enabled():
    def get_trusted_proxies(chart):
        [api] = chart["Deployment", "arena-api"]["spec"]["template"]["spec"]["containers"]
        return next(
            variable["value"]
            for variable in api["env"]
            if variable["name"] == "FORWARDED_ALLOW_IPS"
        )

    chart, chart_without_ingress = render_chart(), render_chart("ingress.enabled=false")
    assert chart["Ingress", "arena-api"]["spec"]["tls"] == [
        {"hosts": ["arena.example.org"], "secretName": "arena-tls"}
    ]
    assert ("Ingress", "arena-api") not in chart_without_ingress
    assert (
        "10.0.0.0/8" in get_trusted_proxies(chart),
        get_trusted_proxies(chart_without_ingress),
    ) == (True, "127.0.0.1")
