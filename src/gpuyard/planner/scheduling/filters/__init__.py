"""The scheduler's rules for which nodes a pod may run on, apart from the pod's GPUs.

Each filter corresponds to a Filter plugin of kube-scheduler. On-demand MIG, the autoscaler and
`gpuyard why` all apply them through `Filters`. To add a rule, such as pod affinity, topology spread
or volume zones:

1. Decode what it needs in `kube/objects.py`, and add it to `PodInfo` (`model/pods.py`) or
   `NodeInfo` (`scheduling/types.py`). Fill it in `snapshot/pods.py` and, for nodes that do not
   exist yet, in `planner/scaleup/templates.py`.
2. Write a `Filter` in a module here, give it a `Reason` (`scheduling/types.py`), and list it in
   `FILTERS`. Give the reason a fix in `diagnose/why/fixes.py`.
3. A filter sees the nodes as they were before the simulation. If one placed pod can exclude the
   next, as with host ports, also track that in `SimulatedNode.add_pod`, check it in
   `_Simulation._apply`, and do the same in `planner/scaledown.py`.
4. Remove the rule from `controller/autoscaler/constraints.py`, which lists those that are not
   modelled, and from the limits in docs/pools.md and docs/on-demand.md.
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
