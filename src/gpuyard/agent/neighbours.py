"""Notices another GPU device plugin on the node. Two would hand out the same GPUs."""

import re
import socket
from collections.abc import Iterable, Mapping
from pathlib import Path

from gpuyard.api.gpunode import OTHER_PLUGIN
from gpuyard.kube.objects import Pod
from gpuyard.model.hardware import Problem
from gpuyard.model.holders import Holder

_OPERATOR_LABEL = "nvidia.com/gpu.deploy.device-plugin"
_DAEMON_SET = re.compile(r"(nvidia|hami)(?!.*(sandbox|sriov)).*device-plugin(-daemonset|-ds)?$")


def other_plugin(
    node: str, labels: Mapping[str, str], pods: Iterable[Pod], directory: Path
) -> Problem | None:
    """A pod or a label counts as well as a socket, which is gone while its plugin restarts."""
    signs = [
        f"the pod {pod.key}"
        for pod in pods
        for owner in pod.metadata.owner_references
        if owner.kind == "DaemonSet" and _DAEMON_SET.search(owner.name)
    ]
    if (value := labels.get(_OPERATOR_LABEL, "")) == "true" or value.startswith("paused"):
        signs.append(f"the label {_OPERATOR_LABEL}={value}")
    signs += [
        f"the socket {each.name}" for each in directory.glob("nvidia*.sock") if _answers(each)
    ]
    if not signs:
        return None
    return Problem(
        OTHER_PLUGIN,
        f"Another device plugin serves this node, going by {signs[0]}, so gpuyard leaves its GPUs "
        f"alone. To move it over, run `gpuyard migrate {node}`.",
        passing=True,
    )


def foreign_holder(holders: Iterable[Holder]) -> Problem | None:
    """Any GPU might be the one that such a pod has."""
    if not (holder := next((each for each in holders if each.is_foreign), None)):
        return None
    return Problem(
        OTHER_PLUGIN,
        f"Pod {holder.pod} holds {holder.id}, an ID from another device plugin that does not say "
        "which GPU it is. gpuyard offers the node's GPUs once such pods have ended.",
        passing=True,
    )


def _answers(path: Path) -> bool:
    with socket.socket(socket.AF_UNIX) as probe:
        probe.setblocking(False)
        return probe.connect_ex(str(path)) == 0
