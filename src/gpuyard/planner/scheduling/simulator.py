"""One pass over the waiting pods.

First each pod that fits on free devices claims them, because the scheduler is about to give them
to it. Then, in turn, each of the others has devices cut where that costs the least room. One that
finds no room and has waited long enough has a card drained for it.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import reduce
from operator import and_
from typing import Any

from gpuyard.api.names import GPU_RESOURCE
from gpuyard.model.pods import PodInfo
from gpuyard.model.resources import is_gpu
from gpuyard.planner.scheduling.filters import FilterResult, NodeIndex, group, lacks, members, union
from gpuyard.planner.scheduling.nodes import Demand, SimulatedNode
from gpuyard.planner.scheduling.types import FitError, NodeInfo, Reason, ScheduleResult

# Seconds. Pods of one priority that have waited less are served largest first, which packs best.
# Those that have waited longer go before them, oldest first, and may have a card drained.
STARVATION_SECONDS = 30
# A drain leaves room unused, so a pod gets none while this part of its nodes have one.
_MOST_DRAINING = 1 / 4


def plan(pods: Iterable[PodInfo], hosts: Sequence[NodeInfo], now: float) -> ScheduleResult:
    """Pods that ask for no device are left out. Of equally good nodes, the first is chosen."""
    return _Simulation(hosts, now).run(pods)


def check(pod: PodInfo, host: NodeInfo) -> FitError | None:
    """What keeps a pod that asks for a device off this node, even with its free room recut."""
    return plan([pod], [host], pod.created).unschedulable.get(pod.key)


def admits(pod: PodInfo, hosts: Sequence[NodeInfo]) -> bool:
    """Whether one of these nodes would take the pod, its devices aside."""
    index = NodeIndex(hosts)
    return bool(reduce(and_, (rule.nodes for rule in index.rules(pod)), index.everyone))


class _Strategy:
    """One way of serving pods, with the nodes ranked for each resource that it has been asked."""

    def __init__(
        self,
        nodes: list[SimulatedNode],
        rank: Callable[[SimulatedNode, str], Any],
        attempt: Callable[[SimulatedNode, Demand], bool],
    ) -> None:
        self._nodes, self._rank, self._attempt = nodes, rank, attempt
        self._ranks: dict[str, list[Any]] = {}
        self._ranked: dict[str, defaultdict[Any, int]] = {}
        self._failed: defaultdict[Demand, int] = defaultdict(int)

    def candidates(self, demand: Demand, among: int) -> Iterator[int]:
        resource = demand[0][0]
        if resource not in self._ranks:
            ranks = self._ranks[resource] = [self._rank(node, resource) for node in self._nodes]
            self._ranked[resource] = group((rank,) for rank in ranks)
        ranked, among = self._ranked[resource], among & ~self._failed[demand]
        for rank in sorted(r for r, nodes in ranked.items() if r is not None and nodes & among):
            yield from members(ranked[rank] & among)

    def attempt(self, position: int, demand: Demand) -> bool:
        if not (served := self._attempt(self._nodes[position], demand)):
            self._failed[demand] |= 1 << position
        return served

    def rerank(self, position: int) -> None:
        for resource, ranks in self._ranks.items():
            if (rank := self._rank(self._nodes[position], resource)) != ranks[position]:
                self._ranked[resource][ranks[position]] ^= 1 << position
                self._ranked[resource][rank] |= 1 << position
                ranks[position] = rank


class _QueuedPod:
    """A pod, the nodes still open to it, and the last rule that closed some."""

    def __init__(self, pod: PodInfo, demand: Demand, nodes: int) -> None:
        self.pod, self.demand, self.nodes = pod, demand, nodes
        self.last: FilterResult | None = None

    def obey(self, rule: FilterResult) -> None:
        if closed := self.nodes & ~rule.nodes:
            self.nodes, self.last = self.nodes ^ closed, rule._replace(nodes=closed)


class _Simulation:
    def __init__(self, hosts: Sequence[NodeInfo], now: float) -> None:
        self._now = now
        self._index = NodeIndex(hosts)
        self._nodes = nodes = [SimulatedNode(host, now) for host in hosts]
        self._claim = _Strategy(nodes, SimulatedNode.assign_rank, SimulatedNode.assign)
        self._cut = _Strategy(nodes, SimulatedNode.cut_rank, SimulatedNode.cut)
        self._drain = _Strategy(nodes, SimulatedNode.reserve_rank, SimulatedNode.reserve_gpus)
        self._geometries = group(
            {board.geometry for board in host.on_demand_gpus} for host in hosts
        )
        self._offering = group(node.free for node in nodes)
        self._shares: dict[str, float] = {}
        for geometry, having in self._geometries.items():
            for resource, shape in geometry.device_types.items():
                self._offering[resource] |= having
                self._shares[resource] = shape.share
        self._one_way = group(
            {
                b.geometry.full_size
                for b in host.on_demand_gpus
                if b.geometry.disable_needs_reset and b.sliced
            }
            for host in hosts
        )
        self._draining = group(
            (r for b in host.on_demand_gpus for r in b.reserved_for) for host in hosts
        )
        self._set_aside = 0
        self._plan = ScheduleResult({}, {}, set(), {})

    def run(self, pods: Iterable[PodInfo]) -> ScheduleResult:
        errands = [self._errand(pod, demand) for pod in pods if (demand := self._demand(pod))]
        errands.sort(key=lambda each: (-each.pod.priority, each.pod.created, each.pod.key))
        waiting = [errand for errand in errands if not self._place(errand, self._claim)]
        for errand in sorted(waiting, key=self._turn):
            # An earlier cut may have made more replicas than it needed.
            if self._place(errand, self._claim) or self._place(errand, self._cut):
                self._plan.needs_partitioning.add(errand.pod.key)
            else:
                self._plan.unschedulable[errand.pod.key] = self._wait(errand) or self._obstacle(
                    errand
                )
        self._plan.changes.update({n.name: n.changes for n in self._nodes if n.changes})
        return self._plan

    def _demand(self, pod: PodInfo) -> Demand:
        devices = [(name, n) for name, n in pod.requests.items() if is_gpu(name) and n > 0]
        return tuple(sorted(devices, key=lambda each: (-self._shares.get(each[0], 1), each)))

    def _errand(self, pod: PodInfo, demand: Demand) -> _QueuedPod:
        errand = _QueuedPod(pod, demand, 0 if pod.scheduling_gates else self._index.everyone)
        for resource, _ in demand:
            nodes = self._offering[resource]
            if resource == GPU_RESOURCE:
                nodes |= union(self._one_way.values())
            errand.obey(
                FilterResult(nodes, Reason.NOT_OFFERED, f"has no {resource}, and cannot cut one")
            )
        for rule in self._index.rules(pod):
            errand.obey(rule)
        return errand

    def _overdue(self, errand: _QueuedPod) -> bool:
        return self._now - errand.pod.created >= STARVATION_SECONDS

    def _turn(self, errand: _QueuedPod) -> tuple[int, float]:
        size = sum(self._shares.get(resource, 1) * count for resource, count in errand.demand)
        return -errand.pod.priority, -math.inf if self._overdue(errand) else -size

    def _serve(self, errand: _QueuedPod, way: _Strategy, among: int) -> int | None:
        # Earlier pods of this pass may have taken what a node had when the rules were applied.
        spent: defaultdict[str, int] = defaultdict(int)
        for position in way.candidates(errand.demand, among):
            if short := self._nodes[position].short_of(errand.pod.requests):
                spent[short] |= 1 << position
            elif way.attempt(position, errand.demand):
                for each in (self._claim, self._cut, self._drain):
                    each.rerank(position)
                return position
        for short, nodes in spent.items():
            errand.obey(FilterResult(~nodes, Reason.INSUFFICIENT, lacks(short)))
        return None

    def _place(self, errand: _QueuedPod, way: _Strategy) -> bool:
        if (position := self._serve(errand, way, errand.nodes)) is None:
            return False
        node = self._nodes[position]
        node.admit(errand.pod.requests)
        self._plan.expected[errand.pod.key] = node.name
        return True

    def _wait(self, errand: _QueuedPod) -> FitError | None:
        """Sets cards aside for the pod if it may have some, and says so if they must drain."""
        allowed = errand.nodes.bit_count() * _MOST_DRAINING
        if not self._overdue(errand) or (errand.nodes & self._set_aside).bit_count() >= allowed:
            return None
        # A drain ends only if it pinned where it began: go back to one's own, and shun others'.
        own = union(self._draining[resource] for resource, _ in errand.demand)
        busy = union(self._draining.values())
        for nodes in (own, ~busy, busy & ~own):
            position = self._serve(errand, self._drain, errand.nodes & nodes & ~self._set_aside)
            if position is not None:
                break
        else:
            return None
        self._set_aside |= 1 << position
        if not self._nodes[position].drains:
            return None
        fault = f"is making room for {_listed(errand.demand)} as the pods in the way end"
        return self._say(FilterResult(1 << position, Reason.DRAINING, fault))

    def _obstacle(self, errand: _QueuedPod) -> FitError:
        if gates := errand.pod.scheduling_gates:
            return FitError(Reason.GATED, f"The pod has the scheduling gate {gates[0]}.")
        if not errand.nodes:
            nowhere = FitError(Reason.NOT_OFFERED, "The cluster has no node.")
            return self._say(errand.last) if errand.last else nowhere
        for full_size, nodes in self._one_way.items():
            if GPU_RESOURCE in errand.pod.requests and nodes & errand.nodes:
                fault = "has GPUs in MIG mode that only a reset can make whole"
                advice = f" Ask for {full_size}, a slice that fills one, instead."
                return self._say(
                    FilterResult(nodes & errand.nodes, Reason.NEEDS_RESET, fault), advice
                )
        fault = f"has no room for {_listed(errand.demand)}"
        return self._say(FilterResult(errand.nodes, Reason.NO_ROOM, fault))

    def _say(self, about: FilterResult, advice: str = "") -> FitError:
        name, others = self._nodes[next(members(about.nodes))].name, about.nodes.bit_count() - 1
        more = f" The same goes for {others} more." if others else ""
        return FitError(about.reason, f"Node {name} {about.fault}.{more}{advice}")


def _listed(demand: Demand) -> str:
    return " and ".join(f"{count} x {resource}" for resource, count in demand)
