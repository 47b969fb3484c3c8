"""Filters out the nodes where the real scheduler has already rejected a pod."""

from collections.abc import Iterator, Sequence
from functools import cached_property

from gpuyard.model.pods import PodInfo
from gpuyard.planner.scheduling.nodeset import NodeSet, group, union
from gpuyard.planner.scheduling.types import FilterResult, NodeInfo, Reason


class RejectedNodeFilter:
    """Stands in for every scheduler rule that has no filter here, by using what was observed.

    The controller fills `PodInfo.rejected_nodes` from its nominations.
    """

    def __init__(self, nodes: Sequence[NodeInfo]) -> None:
        self._nodes = nodes

    def filter(self, pod: PodInfo) -> Iterator[FilterResult]:
        if pod.rejected_nodes:
            nodes = union(self._by_name.get(name, 0) for name in pod.rejected_nodes)
            detail = "had the devices ready, and the scheduler did not put the pod there"
            yield FilterResult(~nodes, Reason.REFUSED, detail)

    @cached_property
    def _by_name(self) -> dict[str, NodeSet]:
        return group((node.name,) for node in self._nodes)
