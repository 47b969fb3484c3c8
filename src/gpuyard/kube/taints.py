"""Reads and changes one of a Node's taints, and leaves the others as they are."""

from typing import Any

from gpuyard.kube.objects import Node, Taint

# The time that a scheduler needs to see a new taint, and to finish a binding that it had begun.
SETTLE_SECONDS = 3


def taint_of(node: Node, key: str) -> Taint | None:
    return next((taint for taint in node.spec.taints if taint.key == key), None)


def taint_patch(node: Node, key: str, value: str | None) -> dict[str, Any]:
    """The patch that sets a NoSchedule taint, or removes it if `value` is None.

    The API server refuses the patch if the Node has changed since it was read.
    """
    taints = [taint for taint in node.spec.taints if taint.key != key]
    if value is not None:
        taints.append(Taint(key, value, "NoSchedule"))
    metadata = {"resourceVersion": node.metadata.resource_version}
    return {"metadata": metadata, "spec": {"taints": taints or None}}
