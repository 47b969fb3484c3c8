"""Filters nodes by their free CPU, memory and other resources. The simulator counts the GPUs."""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from functools import cache
from itertools import accumulate
from operator import or_

from gpuyard.model.pods import PodInfo
from gpuyard.model.quantity import PODS
from gpuyard.model.resources import is_gpu
from gpuyard.planner.scheduling.nodeset import NodeSet, group
from gpuyard.planner.scheduling.types import FilterResult, NodeInfo, Reason, foreign_resources_of


class ResourceFilter:
    """The counterpart of kube-scheduler's NodeResourcesFit plugin, plus the agent's `limitOne`."""

    def __init__(self, nodes: Sequence[NodeInfo]) -> None:
        self._nodes = nodes
        self._foreign = foreign_resources_of(nodes)
        self._limited_to_one = group(node.limit_one for node in nodes)
        self._thresholds = cache(self._find_thresholds)

    def filter(self, pod: PodInfo) -> Iterator[FilterResult]:
        for resource, amount in pod.requests.items():
            if not is_gpu(resource, self._foreign):
                amounts, nodes_below = self._thresholds(resource)
                yield insufficient(resource, nodes_below[bisect_left(amounts, amount)])
        for resource in pod.multi_device_resources:
            detail = f"allows a container only one {resource} (limitOne), and the pod asks for more"
            yield FilterResult(~self._limited_to_one[resource], Reason.LIMIT_ONE, detail)

    def _find_thresholds(self, resource: str) -> tuple[list[int], list[NodeSet]]:
        """The distinct free amounts in order, and for each amount the nodes that have less."""
        by_amount = group((node.free.get(resource, 0),) for node in self._nodes)
        amounts = sorted(by_amount)
        return amounts, list(accumulate((by_amount[each] for each in amounts), or_, initial=0))


def insufficient(resource: str, lacking: NodeSet) -> FilterResult:
    """The result that excludes the nodes in `lacking` for having too little of a resource."""
    detail = (
        "runs as many pods as it may" if resource == PODS else f"has too little {resource} free"
    )
    return FilterResult(~lacking, Reason.INSUFFICIENT, detail)
