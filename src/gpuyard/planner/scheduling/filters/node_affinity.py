"""Filters nodes by a pod's `nodeSelector` and its required node affinity."""

import re
from collections.abc import Iterator, Sequence
from functools import cache, reduce
from operator import and_

from gpuyard.model.pods import NODE_NAME, PodInfo, Requirement
from gpuyard.planner.scheduling.nodeset import NodeSet, group, union
from gpuyard.planner.scheduling.types import FilterResult, NodeInfo, Reason

_INTEGER = re.compile(r"[+-]?[0-9]{1,19}")


class NodeAffinityFilter:
    """The counterpart of kube-scheduler's NodeAffinity plugin."""

    def __init__(self, nodes: Sequence[NodeInfo]) -> None:
        self._nodes = nodes
        self._by_label_value = cache(self._group_by_label_value)
        self._matching = cache(self._find_matching)

    def filter(self, pod: PodInfo) -> Iterator[FilterResult]:
        for key, value in pod.node_selector.items():
            detail = f"lacks the label {key}={value}, which the pod selects"
            yield FilterResult(self._by_label_value(key).get(value, 0), Reason.SELECTOR, detail)
        if pod.node_affinity:
            # As in Kubernetes, a term with no requirement matches nothing.
            terms = (term for term in pod.node_affinity if term)
            nodes = union(reduce(and_, map(self._matching, term)) for term in terms)
            detail = "does not meet the pod's required node affinity"
            yield FilterResult(nodes, Reason.AFFINITY, detail)

    def _group_by_label_value(self, key: str) -> dict[str, NodeSet]:
        if key == NODE_NAME:
            return group((node.name,) for node in self._nodes)
        return group((node.labels[key],) if key in node.labels else () for node in self._nodes)

    def _find_matching(self, requirement: Requirement) -> NodeSet:
        by_value, values = self._by_label_value(requirement.key), requirement.values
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
