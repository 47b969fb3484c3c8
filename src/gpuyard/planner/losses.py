"""Finds the nodes that could give a workload its devices before a change, and not after it."""

from collections.abc import Mapping, Sequence
from functools import cache, reduce
from operator import and_

from msgspec import Struct
from msgspec.structs import replace

from gpuyard.api.mig import MigConfig
from gpuyard.api.policy import PolicySpec
from gpuyard.model.hardware import Hardware
from gpuyard.model.physical_devices import limited_to_one
from gpuyard.model.pods import PodInfo
from gpuyard.model.policy import layout_name
from gpuyard.model.resources import is_gpu
from gpuyard.planner.node.predict import cuts_on_demand, predict_devices
from gpuyard.planner.scheduling import NodeInfo, check, partitions_of_node
from gpuyard.planner.scheduling.filters import NodeIndex, group, members, union


def idle_host(
    name: str,
    hardware: Hardware,
    spec: PolicySpec,
    labels: Mapping[str, str],
    on_demand: Mapping[str, MigConfig],
) -> NodeInfo:
    """A node with no pods, and only the agent's labels. Raises GpuyardError if it would refuse."""
    offered = predict_devices(hardware, spec, labels, on_demand)
    boards = (
        partitions_of_node(hardware, spec)
        if cuts_on_demand(spec, layout_name(spec, labels))
        else ()
    )
    return NodeInfo(
        name=name,
        free=offered.allocatable,
        labels=offered.labels,
        on_demand_gpus=boards,
        limit_one=limited_to_one(hardware, spec),
    )


def with_node_labels(
    before: NodeInfo, after: NodeInfo, labels: Mapping[str, str]
) -> tuple[NodeInfo, NodeInfo]:
    """Gives `before` the Node's real labels, and `after` those with the agent's changes.

    A GpuNode lacks some of the facts behind the labels, so the model gives only the difference.
    """
    kept = {k: v for k, v in labels.items() if k in after.labels or k not in before.labels}
    changed = dict(after.labels.items() - before.labels.items())
    return replace(before, labels=dict(labels)), replace(after, labels=kept | changed)


class Loss(Struct, frozen=True):
    """`nodes` could no longer take the workload, and `remaining` counts the nodes that could."""

    nodes: tuple[str, ...]
    remaining: int


class Comparison:
    """The same nodes before and after a change, each as a pair."""

    def __init__(self, pairs: Sequence[tuple[NodeInfo, NodeInfo]]) -> None:
        self._names = [before.name for before, _ in pairs]
        self._before = _Fleet([before for before, _ in pairs])
        self._after = _Fleet([after for _, after in pairs])

    def loss(self, workload: PodInfo) -> Loss | None:
        """None if the workload keeps every node, or asks for no device."""
        remaining = self._after.able_to_run(workload)
        if lost := self._before.able_to_run(workload) & ~remaining:
            return Loss(tuple(self._names[at] for at in members(lost)), remaining.bit_count())
        return None


class _Fleet:
    """Sets of nodes are bit masks, as in `nodesets`.

    Taints, CPU and memory are left aside. A policy changes none of them, and admission plugins add
    tolerations that a pod template lacks.
    """

    def __init__(self, hosts: Sequence[NodeInfo]) -> None:
        self._index = NodeIndex([replace(host, taints=()) for host in hosts])
        alike = group(
            [(*sorted(h.free.items()), *(b.geometry for b in h.on_demand_gpus))] for h in hosts
        )
        self._examples = [
            (replace(hosts[next(members(nodes))], taints=()), nodes) for nodes in alike.values()
        ]
        self._having = cache(self._find_having)

    def able_to_run(self, workload: PodInfo) -> int:
        devices = {name: count for name, count in workload.requests.items() if is_gpu(name)}
        if not devices:
            return 0
        rules = self._index.rules(replace(workload, requests=devices))
        return reduce(and_, (rule.nodes for rule in rules), self._having(*devices.items()))

    def _find_having(self, *devices: tuple[str, int]) -> int:
        pod = PodInfo(key="", requests=dict(devices))
        return union(nodes for host, nodes in self._examples if not check(pod, host))
