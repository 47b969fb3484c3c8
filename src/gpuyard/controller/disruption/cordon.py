"""The driver's record, the upgrade's taint and the autoscalers' annotations on a Node.

One write changes them together. An upgrade taints the node and does not cordon it: `kubectl cordon`
writes nothing to a node that is cordoned already, so an administrator's cordon would go unseen.
"""

from collections.abc import Collection
from typing import Any

import msgspec

from gpuyard.api.driver import (
    CORDONED,
    RECORD,
    SHIELDED,
    SHIELDS,
    UNPULLED,
    UPGRADE_TAINT,
    UpgradeState,
)
from gpuyard.kube.objects import Node
from gpuyard.kube.taints import taint_of, taint_patch


def record_of(node: Node) -> UpgradeState | None:
    try:
        return msgspec.json.decode(node.metadata.annotations.get(RECORD, ""), type=UpgradeState)
    except (ValueError, RecursionError):
        return None


def node_patch(
    node: Node, record: UpgradeState | None, unpulled: Collection[str] = ()
) -> dict[str, Any] | None:
    """What brings the Node in line with `record`. It is refused if the Node has changed since."""
    held = node.metadata.annotations
    ours = [key for key in held.get(SHIELDED, "").split(",") if key in SHIELDS]
    wanted: dict[str, str | None] = {
        RECORD: msgspec.json.encode(record).decode() if record else None,
        UNPULLED: ",".join(sorted(unpulled)) or None,
        CORDONED: None,
    }
    upgrading = record is not None and record.step != "Idle"
    if upgrading:
        ours = [key for key in SHIELDS if key in ours or key not in held]
        wanted |= dict.fromkeys(ours, "true") | {SHIELDED: ",".join(ours) or None}
    else:
        wanted |= dict.fromkeys([*ours, SHIELDED])
    changes = {key: value for key, value in wanted.items() if held.get(key) != value}
    spec: dict[str, Any] = {"unschedulable": None} if CORDONED in held else {}
    if upgrading != bool(taint_of(node, UPGRADE_TAINT)):
        spec |= taint_patch(node, UPGRADE_TAINT, "" if upgrading else None)["spec"]
    if not (changes or spec):
        return None
    metadata = {"resourceVersion": node.metadata.resource_version, "annotations": changes}
    return {"metadata": metadata, "spec": spec}
