"""Use what is free, else reslice, else wait for a node on its way, else buy one."""

import re
from collections import Counter
from collections.abc import Container, Iterable, Sequence
from itertools import groupby, islice
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from gpuyard.model.pods import PodInfo
from gpuyard.model.quantity import CPU, PODS
from gpuyard.model.resources import is_gpu
from gpuyard.planner.scaleup.templates import TemplateNode
from gpuyard.planner.scheduling import NodeInfo, check, plan

NO_POOL = "NoPool"
POOL_FULL = "PoolFull"

_SLICE = re.compile(r"nvidia\.com/mig-(?:[0-9]c\.)?([0-9])g\.")


class NoScaleUpReason(NamedTuple):
    """A CamelCase word, and the cause and the next step for people."""

    reason: str
    message: str


class NodeGroupOption(Struct, frozen=True, kw_only=True):
    """One group of a pool, and how many of its nodes are `arriving`.

    `room` is how many more the pool may have, over all its groups. A `closed` group sells none.
    A pod is not planned onto it if the name of the template's host is among its `refused`.
    """

    pool: str
    template: TemplateNode
    group: str = ""
    priority: int = 0
    headroom: int = 0
    arriving: int = 0
    blocked: NoScaleUpReason | None = None


class ScaleUpPlan(Struct, frozen=True):
    """Each pod that may buy is in one of `expected`, `awaited` and `unhelped`.

    `orders` has the nodes to add by (pool, group). `expected` gives a pod's node among those that
    exist, and `awaited` the (pool, group) whose new node it will get. `skipped` says of such
    a pod why the first group that would have done for it is closed, if it is.
    """

    orders: dict[tuple[str, str], int]
    expected: dict[str, str]
    upcoming: dict[str, tuple[str, str]]
    unschedulable: dict[str, NoScaleUpReason]
    skipped: dict[str, NoScaleUpReason]


def plan_scale_up(
    pods: Iterable[PodInfo],
    hosts: Sequence[NodeInfo],
    sources: Sequence[NodeGroupOption],
    now: float,
    eligible: Container[str] | None = None,
) -> ScaleUpPlan:
    """`eligible` has the keys of the pods that are worth a node. The others only take up room.

    Of the pools of the highest priority that help, each node comes from the one that leaves the
    least of its GPUs unused, then from the one that serves most, then from the smallest.
    """
    pods = list(pods)
    there = plan(pods, hosts, now)
    wanting = (pod for pod in pods if eligible is None or pod.key in eligible)
    queue = _Queue(
        pod for pod in wanting if pod.key in there.unschedulable and not pod.scheduling_gates
    )
    purchase = ScaleUpPlan(Counter(), there.expected, {}, {}, {})
    ranked = sorted(sources, key=lambda each: (-each.priority, _size(each.template), each.pool))
    skipped = {
        key: first.blocked
        for alike in queue.kinds
        if (first := _first_that_fits(next(iter(alike.values())), ranked)) and first.blocked
        for key in alike
    }
    # Nodes on their way are filled just as they were when chosen, so that none is bought twice.
    for ordering in (False, True):
        left = {_stock(s, ordering): s.headroom if ordering else s.arriving for s in ranked}
        for _, same in groupby(ranked, key=lambda each: each.priority):
            tier = [source for source in same if not (ordering and source.blocked)]
            while best := queue.best(s for s in tier if left[_stock(s, ordering)] > 0):
                source, served = best
                left[_stock(source, ordering)] -= 1
                queue.remove(served)
                purchase.upcoming.update(dict.fromkeys(served, (source.pool, source.group)))
                if ordering:
                    purchase.orders[source.pool, source.group] += 1
    for alike in queue.kinds:
        hindrance = _hindrance(next(iter(alike.values())), ranked)
        purchase.unschedulable.update(dict.fromkeys(alike, hindrance))
    purchase.skipped.update({k: v for k, v in skipped.items() if k in purchase.upcoming})
    return purchase


def _first_that_fits(pod: PodInfo, sources: Iterable[NodeGroupOption]) -> NodeGroupOption | None:
    return next((each for each in sources if not check(pod, each.template.node)), None)


def _stock(source: NodeGroupOption, ordering: bool) -> tuple[str, str]:
    return source.pool, "" if ordering else source.group


def _size(template: TemplateNode) -> tuple[int, int, int]:
    return template.gpus, template.gpu_memory_mib, template.node.free.get(CPU, 0)


def _sevenths(pod: PodInfo) -> int:
    """About how much of a GPU it asks for. Only the order of the results matters."""
    return sum(
        count * (int(part[1]) if (part := _SLICE.match(resource)) else 7)
        for resource, count in pod.requests.items()
        if is_gpu(resource)
    )


class _Queue:
    """The pods with no node, by kind, so that a thousand alike cost no more than a node's worth."""

    def __init__(self, pods: Iterable[PodInfo]) -> None:
        kinds: dict[str, dict[str, PodInfo]] = {}
        for pod in sorted(pods, key=lambda each: (each.created, each.key)):
            # The planner serves the oldest first, and the largest first packs a new node best.
            timeless = replace(pod, created=-_sevenths(pod))
            kinds.setdefault(repr(replace(timeless, key="")), {})[pod.key] = timeless
        self.kinds = list(kinds.values())

    def best(
        self, sources: Iterable[NodeGroupOption]
    ) -> tuple[NodeGroupOption, dict[str, int]] | None:
        """The first of the best, and the pods that one node of it serves."""
        offers = [(each, served) for each in sources if (served := self._fill(each.template))]

        def worth(offer: tuple[NodeGroupOption, dict[str, int]]) -> tuple[float, int]:
            total = sum(offer[1].values())
            return total / offer[0].template.gpus, total

        return max(offers, key=worth, default=None)

    def remove(self, keys: Iterable[str]) -> None:
        for alike in self.kinds:
            for key in keys:
                alike.pop(key, None)
        self.kinds = [alike for alike in self.kinds if alike]

    def _fill(self, template: TemplateNode) -> dict[str, int]:
        host = template.node
        most = max(
            host.free.get(PODS, 0) if host.on_demand_gpus else sum(template.devices.values()), 0
        )
        pods = [pod for alike in self.kinds for pod in islice(alike.values(), most)]
        # At that time no pod is overdue, and none has a card set aside for it.
        served = plan(pods, [host], min((pod.created for pod in pods), default=0)).expected
        return {pod.key: _sevenths(pod) for pod in pods if pod.key in served}


def _hindrance(pod: PodInfo, sources: Sequence[NodeGroupOption]) -> NoScaleUpReason:
    """Speaks of the pools whose nodes would do, or else of why no pool's would."""
    found: dict[NoScaleUpReason, None] = {}
    faults: dict[str, str] = {}
    for source in sources:
        host, pool = source.template.node, source.pool
        if source.blocked and not source.template.devices:
            faults.setdefault(pool, source.blocked.message)
        elif host.name in pod.rejected_nodes and not check(
            replace(pod, rejected_nodes=frozenset()), host
        ):
            cause = "The pod's FailedScheduling Event says why."
            faults.setdefault(pool, f"An empty node of pool {pool} did not get the pod. {cause}")
        elif obstacle := check(pod, host):
            said = obstacle.message.replace(f"Node {host.name}", f"A new node of pool {pool}", 1)
            faults.setdefault(pool, said)
        else:
            full = f"Pool {pool} is at its max. Raise it with `gpuyard pool scale {pool} --max N`."
            found[source.blocked or NoScaleUpReason(POOL_FULL, full)] = None
    if found:
        return NoScaleUpReason(
            next(iter(found)).reason, " ".join(h.message for h in islice(found, 3))
        )
    return NoScaleUpReason(NO_POOL, " ".join(islice(faults.values(), 3)) or "There is no pool.")
