"""Which nodes a pod may run on, its GPUs aside.

A set of nodes is an integer with one bit for each. A rule then costs one AND for a whole cluster,
where asking 5,000 nodes about each of 1,000 pods would take many seconds.
"""

import re
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from functools import cache, reduce
from itertools import accumulate
from operator import and_, or_
from typing import NamedTuple, TypeVar

from gpuyard.model.pods import CORDON, NODE_NAME, PodInfo, Requirement, Taint
from gpuyard.model.resources import is_gpu
from gpuyard.planner.scheduling.types import NodeInfo, Reason

K = TypeVar("K", bound=Hashable)

_INTEGER = re.compile(r"[+-]?[0-9]{1,19}")


class FilterResult(NamedTuple):
    """`fault` is what is said of a node that is not among `nodes`."""

    nodes: int
    reason: Reason
    fault: str


def members(nodes: int) -> Iterator[int]:
    while nodes:
        lowest = nodes & -nodes
        yield lowest.bit_length() - 1
        nodes ^= lowest


def union(sets: Iterable[int]) -> int:
    return reduce(or_, sets, 0)


def group(keys_by_node: Iterable[Iterable[K]]) -> defaultdict[K, int]:
    """For each key, the nodes that have it."""
    groups: defaultdict[K, int] = defaultdict(int)
    for position, keys in enumerate(keys_by_node):
        node = 1 << position
        for key in keys:
            groups[key] |= node
    return groups


class NodeIndex:
    def __init__(self, hosts: Sequence[NodeInfo]) -> None:
        self.everyone = (1 << len(hosts)) - 1
        self._hosts = hosts
        self._tainted = group(host.taints for host in hosts)
        self._limiting = group(host.limit_one for host in hosts)
        self._labelled = cache(self._group_by_label)
        self._meeting = cache(self._find_meeting)
        self._ladder = cache(self._build_ladder)

    def rules(self, pod: PodInfo) -> Iterator[FilterResult]:
        for key, value in pod.node_selector.items():
            fault = f"lacks the label {key}={value}, which the pod selects"
            yield FilterResult(self._labelled(key).get(value, 0), Reason.SELECTOR, fault)
        if pod.node_affinity:
            # As in Kubernetes, a term with no requirement matches nothing.
            nodes = union(
                reduce(and_, map(self._meeting, term)) for term in pod.node_affinity if term
            )
            yield FilterResult(
                nodes, Reason.AFFINITY, "does not meet the pod's required node affinity"
            )
        for taint, nodes in self._tainted.items():
            if _repels(taint, pod):
                fault = f"has the taint {taint}, which the pod does not tolerate"
                if taint == CORDON:
                    yield FilterResult(~nodes, Reason.CORDONED, "is cordoned")
                else:
                    yield FilterResult(~nodes, Reason.TAINT, fault)
        for resource, amount in pod.requests.items():
            if not is_gpu(resource):
                yield FilterResult(
                    self._with(resource, amount), Reason.INSUFFICIENT, lacks(resource)
                )
        for resource in pod.multi_device_resources:
            fault = f"allows a container only one {resource} (limitOne), and the pod asks for more"
            yield FilterResult(~self._limiting[resource], Reason.LIMIT_ONE, fault)
        if pod.rejected_nodes:
            nodes = union(self._labelled(NODE_NAME).get(name, 0) for name in pod.rejected_nodes)
            fault = "had the devices ready, and the scheduler did not put the pod there"
            yield FilterResult(~nodes, Reason.REFUSED, fault)

    def _group_by_label(self, key: str) -> dict[str, int]:
        if key == NODE_NAME:
            return group((host.name,) for host in self._hosts)
        return group((host.labels[key],) if key in host.labels else () for host in self._hosts)

    def _find_meeting(self, requirement: Requirement) -> int:
        by_value, values = self._labelled(requirement.key), requirement.values
        match requirement.operator:
            case "In":
                return union(by_value.get(value, 0) for value in values)
            case "NotIn":
                return ~union(by_value.get(value, 0) for value in values)
            case "Exists":
                return union(by_value.values())
            case "DoesNotExist":
                return ~union(by_value.values())
            case "Gt" | "Lt" if len(values) == 1 and _INTEGER.fullmatch(values[0]):
                sign, bound = (1 if requirement.operator == "Gt" else -1), int(values[0])
                return union(
                    nodes
                    for value, nodes in by_value.items()
                    if _INTEGER.fullmatch(value) and sign * (int(value) - bound) > 0
                )
        return 0

    def _with(self, resource: str, amount: int) -> int:
        """The nodes that had that much free before the pass began."""
        steps, below = self._ladder(resource)
        return ~below[bisect_left(steps, amount)]

    def _build_ladder(self, resource: str) -> tuple[list[int], list[int]]:
        by_amount = group((host.free.get(resource, 0),) for host in self._hosts)
        steps = sorted(by_amount)
        return steps, list(accumulate((by_amount[step] for step in steps), or_, initial=0))


def lacks(resource: str) -> str:
    return (
        "runs as many pods as it may" if resource == "pods" else f"has too little {resource} free"
    )


def _repels(taint: Taint, pod: PodInfo) -> bool:
    return taint.effect != "PreferNoSchedule" and not any(
        toleration.tolerates(taint) for toleration in pod.tolerations
    )
