"""The alert rules and dashboard panels of the Helm chart."""

import json

from ruamel.yaml import YAML

from tests.support.paths import ROOT

MONITORING_DIRECTORY = ROOT / "charts" / "duplex-arena" / "monitoring"

ALERT_RULES = YAML(typ="safe").load(MONITORING_DIRECTORY / "alerts.yaml")["groups"][0]["rules"]

DASHBOARD_PANELS = json.loads((MONITORING_DIRECTORY / "dashboard.json").read_text())["panels"]
