"""The scheduler's rules for which nodes a pod may run on, apart from the pod's GPUs.

Each filter corresponds to a Filter plugin of kube-scheduler. On-demand MIG, the autoscaler and
`gpuyard why` all apply them through `Filters`. To add a rule, such as pod affinity, topology spread
or volume zones:

1. Decode what it needs in `kube/objects.py`, and copy that to `PodInfo` or `NodeInfo` in
   `snapshot/pods.py`.
2. Write a `Filter` in a module here, give it a `Reason`, and list it in `FILTERS`.
3. Give the reason a fix in `diagnose/why/fixes.py`.

A filter sees the nodes as they were before the simulation. `SimulatedNode` tracks what the pods
that are placed during the simulation take.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import reduce
from operator import and_
from typing import Protocol

from gpuyard.model.pods import PodInfo
from gpuyard.planner.scheduling.filters.node_affinity import NodeAffinityFilter
from gpuyard.planner.scheduling.filters.rejected_nodes import RejectedNodeFilter
from gpuyard.planner.scheduling.filters.resources import ResourceFilter
from gpuyard.planner.scheduling.filters.taints import TaintFilter
from gpuyard.planner.scheduling.nodeset import NodeSet
from gpuyard.planner.scheduling.types import FilterResult, NodeInfo


class Filter(Protocol):
    """One kind of rule. It is built once for a list of nodes, then asked about many pods."""

    def filter(self, pod: PodInfo) -> Iterable[FilterResult]:
        """Yields a result for each of the pod's constraints of this kind."""


# A pod that fits nowhere is told about the last rule that excluded a node, so the order matters.
FILTERS: tuple[Callable[[Sequence[NodeInfo]], Filter], ...] = (
    NodeAffinityFilter,
    TaintFilter,
    ResourceFilter,
    RejectedNodeFilter,
)


class Filters:
    """All the filters, built for one list of nodes."""

    def __init__(self, nodes: Sequence[NodeInfo]) -> None:
        self.all_nodes: NodeSet = (1 << len(nodes)) - 1
        self._filters = [build(nodes) for build in FILTERS]

    def results(self, pod: PodInfo) -> Iterator[FilterResult]:
        """Yields the result of every rule that applies to the pod, in order."""
        for each in self._filters:
            yield from each.filter(pod)

    def feasible_nodes(self, pod: PodInfo) -> NodeSet:
        """The nodes that pass every rule."""
        return reduce(and_, (result.nodes for result in self.results(pod)), self.all_nodes)
