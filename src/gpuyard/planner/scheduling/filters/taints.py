"""Filters out the nodes that are cordoned, or have a taint that a pod does not tolerate."""

from collections.abc import Iterator, Sequence

from gpuyard.model.pods import CORDON, PodInfo, Taint
from gpuyard.planner.scheduling.nodeset import group
from gpuyard.planner.scheduling.types import FilterResult, NodeInfo, Reason


class TaintFilter:
    """The counterpart of kube-scheduler's TaintToleration and NodeUnschedulable plugins."""

    def __init__(self, nodes: Sequence[NodeInfo]) -> None:
        self._tainted = group(node.taints for node in nodes)

    def filter(self, pod: PodInfo) -> Iterator[FilterResult]:
        for taint, nodes in self._tainted.items():
            if not repels(taint, pod):
                continue
            if taint == CORDON:
                yield FilterResult(~nodes, Reason.CORDONED, "is cordoned")
            else:
                detail = f"has the taint {taint}, which the pod does not tolerate"
                yield FilterResult(~nodes, Reason.TAINT, detail)


def repels(taint: Taint, pod: PodInfo) -> bool:
    """Whether the taint keeps the pod from being scheduled."""
    return taint.effect != "PreferNoSchedule" and not any(
        toleration.tolerates(taint) for toleration in pod.tolerations
    )
