"""The shipped alert rules and dashboard queries."""

import json
import re

import yaml

from tests.promtool import MONITORING

_GROUPS = yaml.safe_load((MONITORING / "alerts.yaml").read_text())["groups"]
_PANELS = json.loads((MONITORING / "dashboard.json").read_text())["panels"]

ALERTS = {rule["alert"]: rule for group in _GROUPS for rule in group["rules"]}
QUERIES = [target["expr"] for panel in _PANELS for target in panel["targets"]]


def metric_names(expression):
    return set(re.findall(r"\b(?:gpuyard|DCGM_FI)_\w+", expression))
