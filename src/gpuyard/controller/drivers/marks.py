"""The record, the cordon and the shield on a Node. One write changes them together."""

from typing import Any

import msgspec

from gpuyard.api.driver import CORDONED, RECORD, SHIELDED, SHIELDS, Record
from gpuyard.kube.objects import Node


def record_of(node: Node) -> Record | None:
    try:
        return msgspec.json.decode(node.metadata.annotations.get(RECORD, ""), type=Record)
    except (ValueError, RecursionError):
        return None


def node_patch(node: Node, record: Record | None) -> dict[str, Any] | None:
    """What brings the Node in line with `record`. It is refused if the Node has changed since."""
    held = node.metadata.annotations
    ours = [key for key in held.get(SHIELDED, "").split(",") if key in SHIELDS]
    wanted: dict[str, str | None] = {
        RECORD: msgspec.json.encode(record).decode() if record else None
    }
    cordon = node.spec.unschedulable
    if record and record.step != "Idle":
        ours = [key for key in SHIELDS if key in ours or key not in held]
        wanted |= dict.fromkeys(ours, "true") | {SHIELDED: ",".join(ours) or None}
        if not cordon:
            wanted[CORDONED], cordon = "true", True
    else:
        wanted |= dict.fromkeys([*ours, SHIELDED, CORDONED])
        cordon = cordon and CORDONED not in held
    changes = {key: value for key, value in wanted.items() if held.get(key) != value}
    if not changes and cordon == node.spec.unschedulable:
        return None
    return {
        "metadata": {"resourceVersion": node.metadata.resource_version, "annotations": changes},
        "spec": {"unschedulable": cordon or None},
    }
