"""Plans a scale-up: how many nodes to add to which node groups for the pending pods.

A pod uses a free device if it can, then a GPU that can be partitioned for it, then a node that is
already on its way, and only then a new node.
"""

import re
from collections import Counter
from collections.abc import Collection, Container, Iterable, Iterator, Mapping, Sequence
from itertools import groupby, islice
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from gpuyard.model.pods import PodInfo
from gpuyard.model.quantity import CPU, PODS
from gpuyard.model.resources import gpu_requests, is_gpu
from gpuyard.planner.scaleup.templates import TemplateNode
from gpuyard.planner.scheduling import NodeInfo, check, plan
from gpuyard.planner.scheduling.types import foreign_resources_of

NO_POOL = "NoPool"
POOL_FULL = "PoolFull"
NODE_ARRIVING = "NodeArriving"

_MIG_RESOURCE = re.compile(r"nvidia\.com/mig-(?:[0-9]c\.)?([0-9])g\.")
_MAX_POOLS_IN_MESSAGE = 3


class NoScaleUpReason(NamedTuple):
    """Why no node is added: a CamelCase reason, and a message with the cause and the next step."""

    reason: str
    message: str


class NodeGroupOption(Struct, frozen=True, kw_only=True):
    """A node group that a scale-up can choose.

    A pod is not planned onto the group if its `rejected_nodes` has the template node's name.
    """

    pool: str
    template: TemplateNode
    group: str = ""
    priority: int = 0
    # How many more nodes the pool may have, over all its groups.
    headroom: int = 0
    # The group's nodes that have been requested and are not initialized yet.
    arriving: int = 0
    # Why the group gets no new node. Its arriving nodes still count.
    blocked: NoScaleUpReason | None = None


class ScaleUpPlan(Struct, frozen=True):
    """The nodes to add, and what becomes of each pod.

    Each eligible pod's key is in one of `expected`, `upcoming` and `unschedulable`.
    """

    # How many nodes to add, by (pool, group).
    orders: dict[tuple[str, str], int]
    # The existing node that a pod will get.
    expected: dict[str, str]
    # The (pool, group) whose new node a pod will get.
    upcoming: dict[str, tuple[str, str]]
    unschedulable: dict[str, NoScaleUpReason]
    # For a pod in `upcoming`: why the first group that fits the pod is blocked, if it is.
    skipped: dict[str, NoScaleUpReason]
    # How many pods wait for a new node, by (pool, reason). A pod in `unschedulable` counts for
    # every pool that it fits.
    waiting: Counter[tuple[str, str]]


def plan_scale_up(
    pods: Iterable[PodInfo],
    nodes: Sequence[NodeInfo],
    options: Sequence[NodeGroupOption],
    now: float,
    eligible: Container[str] | None = None,
) -> ScaleUpPlan:
    """Chooses new nodes for the pods that fit on none of the existing `nodes`.

    `eligible` has the keys of the pods that may cause a scale-up. Other pods only take up room.
    Among the pools of the highest priority that fit, each node comes from the pool that leaves the
    least of its GPUs unused, then from the pool that takes the most, then from the smallest.
    """
    # A pool at zero may have the only nodes that show a resource to be a network card.
    foreign = foreign_resources_of([*nodes, *(option.template.node for option in options)])
    pods = [pod for pod in pods if gpu_requests(pod.requests, foreign)]
    on_existing = plan(pods, nodes, now)
    unplaced = (p for p in pods if p.key in on_existing.unschedulable and not p.scheduling_gates)
    queue = _PodQueue(pod for pod in unplaced if eligible is None or pod.key in eligible)
    ranked = sorted(options, key=lambda each: (-each.priority, _size(each.template), each.pool))
    first_choices = {
        key: first.blocked
        for example, keys in queue.examples()
        if (first := _first_that_fits(example, ranked)) and first.blocked
        for key in keys
    }
    orders, upcoming = Counter[tuple[str, str]](), dict[str, tuple[str, str]]()
    # Arriving nodes are filled by the same steps that chose them, so no pod gets a second node.
    for new in (False, True):
        for option, placed in _fill_nodes(queue, ranked, new=new):
            upcoming.update(dict.fromkeys(placed, (option.pool, option.group)))
            if new:
                orders[option.pool, option.group] += 1
    unschedulable: dict[str, NoScaleUpReason] = {}
    waiting = Counter((pool, NODE_ARRIVING) for pool, _ in upcoming.values())
    for example, keys in queue.examples():
        why, by_pool = _why_no_scale_up(example, ranked)
        unschedulable.update(dict.fromkeys(keys, why))
        waiting.update(dict.fromkeys(by_pool.items(), len(keys)))
    skipped = {key: why for key, why in first_choices.items() if key in upcoming}
    return ScaleUpPlan(orders, on_existing.expected, upcoming, unschedulable, skipped, waiting)


def plan_min_sizes(
    missing: Mapping[str, int], options: Iterable[NodeGroupOption]
) -> dict[tuple[str, str], int]:
    """Assigns the nodes that each pool lacks of its `min` to its first unblocked group."""
    first_group: dict[str, str] = {}
    for option in options:
        if option.pool in missing and not option.blocked:
            first_group.setdefault(option.pool, option.group)
    return {(pool, group): missing[pool] for pool, group in first_group.items()}


class _PodQueue:
    """The pods that still need a node, grouped so that identical pods are simulated only once."""

    def __init__(self, pods: Iterable[PodInfo]) -> None:
        groups: dict[str, dict[str, PodInfo]] = {}
        for pod in sorted(pods, key=lambda each: (each.created, each.key)):
            # The simulator places the oldest pod first, and the largest first packs a node best.
            by_size = replace(pod, created=-_gpu_sevenths(pod))
            groups.setdefault(repr(replace(by_size, key="")), {})[pod.key] = by_size
        self._groups = list(groups.values())

    def examples(self) -> Iterator[tuple[PodInfo, Collection[str]]]:
        """Yields one pod of each group of identical pods, with the keys of the whole group."""
        return ((next(iter(group.values())), group.keys()) for group in self._groups)

    def take_best(
        self, options: Iterable[NodeGroupOption]
    ) -> tuple[NodeGroupOption, Iterable[str]] | None:
        """Chooses the first option whose node is filled best, and removes that node's pods."""
        fills = [(each, placed) for each in options if (placed := self._fill(each.template))]

        def score(fill: tuple[NodeGroupOption, dict[str, int]]) -> tuple[float, int]:
            sevenths = sum(fill[1].values())
            return sevenths / fill[0].template.gpus, sevenths

        if best := max(fills, key=score, default=None):
            for group in self._groups:
                for key in best[1]:
                    group.pop(key, None)
            self._groups = [group for group in self._groups if group]
        return best

    def _fill(self, template: TemplateNode) -> dict[str, int]:
        """The keys and GPU sizes of the pods that one new node would take."""
        node = template.node
        limit = node.free.get(PODS, 0) if node.on_demand_gpus else sum(template.devices.values())
        pods = [pod for group in self._groups for pod in islice(group.values(), max(limit, 0))]
        # At this time no pod has waited long enough to have a GPU reserved for it.
        placed = plan(pods, [node], min((pod.created for pod in pods), default=0)).expected
        return {pod.key: _gpu_sevenths(pod) for pod in pods if pod.key in placed}


def _fill_nodes(
    queue: _PodQueue, ranked: Sequence[NodeGroupOption], *, new: bool
) -> Iterator[tuple[NodeGroupOption, Iterable[str]]]:
    """Fills arriving nodes, or with `new` added ones. Yields each node's group and pod keys."""

    def limited_by(option: NodeGroupOption) -> tuple[str, str]:
        # The groups of a pool share its headroom.
        return option.pool, "" if new else option.group

    left = {limited_by(each): each.headroom if new else each.arriving for each in ranked}
    for _, same_priority in groupby(ranked, key=lambda each: each.priority):
        usable = [each for each in same_priority if not (new and each.blocked)]
        while best := queue.take_best(each for each in usable if left[limited_by(each)] > 0):
            left[limited_by(best[0])] -= 1
            yield best


def _first_that_fits(pod: PodInfo, options: Iterable[NodeGroupOption]) -> NodeGroupOption | None:
    return next((each for each in options if not check(pod, each.template.node)), None)


def _size(template: TemplateNode) -> tuple[int, int, int]:
    return template.gpus, template.gpu_memory_mib, template.node.free.get(CPU, 0)


def _gpu_sevenths(pod: PodInfo) -> int:
    """Roughly how much GPU a pod requests, in sevenths of a card. Used only to compare pods."""
    return sum(
        count * (int(profile[1]) if (profile := _MIG_RESOURCE.match(resource)) else 7)
        for resource, count in pod.requests.items()
        if is_gpu(resource)
    )


def _why_no_scale_up(
    pod: PodInfo, options: Sequence[NodeGroupOption]
) -> tuple[NoScaleUpReason, dict[str, str]]:
    """Says what blocks the pools that fit the pod or, if none fits, why each does not.

    The second result has the reason of each pool that fits.
    """
    by_pool: dict[str, str] = {}
    blocks: dict[NoScaleUpReason, None] = {}
    misfits: dict[str, str] = {}
    for option in options:
        if misfit := _why_pod_does_not_fit(pod, option):
            misfits.setdefault(option.pool, misfit)
        else:
            fix = f"Raise it with `gpuyard pool scale {option.pool} --max N`."
            full = NoScaleUpReason(POOL_FULL, f"Pool {option.pool} is at its max. {fix}")
            blocks[option.blocked or full] = None
            # One group's backoff does not matter while another group is open.
            if not option.blocked or option.pool not in by_pool:
                by_pool[option.pool] = (option.blocked or full).reason
    if shown := list(blocks)[:_MAX_POOLS_IN_MESSAGE]:
        return NoScaleUpReason(shown[0].reason, " ".join(each.message for each in shown)), by_pool
    message = " ".join(islice(misfits.values(), _MAX_POOLS_IN_MESSAGE))
    return NoScaleUpReason(NO_POOL, message or "There is no pool."), by_pool


def _why_pod_does_not_fit(pod: PodInfo, option: NodeGroupOption) -> str:
    if option.blocked and not option.template.devices:
        return option.blocked.message
    if not (error := check(pod, option.template.node)):
        return ""
    if not check(replace(pod, rejected_nodes=frozenset()), option.template.node):
        cause = "The pod's FailedScheduling Event says why."
        return f"An empty node of pool {option.pool} did not get the pod. {cause}"
    return f"A new node of pool {option.pool} {error.detail}. {error.advice}".rstrip()
