"""Keeps a pod from causing one scale-up after another, when the new nodes never get the pod."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

from msgspec.structs import replace

from gpuyard.api.disruption import REBOOT_TAINT, REPAIR_TAINT, UPGRADE_TAINT
from gpuyard.controller.autoscaler.candidates import blocking_pods
from gpuyard.controller.autoscaler.readiness import initialized_at, why_gpus_not_ready
from gpuyard.controller.autoscaler.view import PoolView
from gpuyard.controller.state.informers import Informers
from gpuyard.kube import kinds
from gpuyard.model.pods import PodInfo
from gpuyard.planner.scheduling import check
from gpuyard.snapshot import pools
from gpuyard.snapshot.cluster import NodeSnapshot

_EXCLUSION_SECONDS = 3600


class ExcludedGroups:
    """For each pending pod, the node groups that are not scaled up for it for an hour.

    A group is named as its template node. `nodes_without_agent` gives the names of such nodes.
    """

    def __init__(self, cluster: Informers, nodes_without_agent: Callable[[], set[str]]) -> None:
        self._cluster = cluster
        self._nodes_without_agent = nodes_without_agent
        # By pod key and group: when the exclusion ends.
        self._until: dict[str, dict[str, float]] = {}
        cluster.subscribe(kinds.POD, self._pod_changed)

    def add(self, pod_key: str, group: str) -> None:
        if self._is_pending(pod_key):
            until = self._cluster.clock.monotonic() + _EXCLUSION_SECONDS
            self._until.setdefault(pod_key, {})[group] = until

    def applied_to(self, pods: Iterable[PodInfo]) -> list[PodInfo]:
        """The pods as the autoscaler plans them, with their excluded groups as rejected nodes."""
        now, without_agent, found = self._cluster.clock.monotonic(), self._nodes_without_agent(), []
        for pod in pods:
            groups = {group for group, end in self._until.get(pod.key, {}).items() if end > now}
            # A node with no agent partitions no GPU, which is not a rejection by the scheduler.
            rejected = (pod.rejected_nodes - without_agent) | groups
            same = rejected == pod.rejected_nodes
            found.append(pod if same else replace(pod, rejected_nodes=rejected))
        return found

    def _pod_changed(self, key: str) -> None:
        if key in self._until and not self._is_pending(key):
            del self._until[key]

    def _is_pending(self, key: str) -> bool:
        pod = self._cluster.pods.get(key)
        return bool(pod and pools.may_trigger_scale_up(pod))


def find_exclusions(
    pods: Sequence[PodInfo], views: Iterable[PoolView], nodes: Mapping[str, NodeSnapshot]
) -> Iterator[tuple[str, str]]:
    """Yields a pod's key and a group wherever the pod does not fit an empty node of the group."""
    for group, empty in _empty_nodes(views, nodes).items():
        names = {each.node.metadata.name for each in empty}
        newest = max(empty, key=lambda each: initialized_at(each.node))
        example, since = newest.for_scale_up(), initialized_at(newest.node)
        for pod in pods:
            if group in pod.rejected_nodes:
                continue
            # A node that was added while the pod waited shows what the next node would be like.
            if pod.rejected_nodes & names or (pod.created <= since and check(pod, example)):
                yield pod.key, group


def _empty_nodes(
    views: Iterable[PoolView], nodes: Mapping[str, NodeSnapshot]
) -> dict[str, list[NodeSnapshot]]:
    """By group, the nodes that are in service and run no pod that would keep them."""
    found: dict[str, list[NodeSnapshot]] = {}
    for view in views:
        for name, member in view.nodes.items():
            each = nodes.get(name)
            if (
                each
                and member.initialized
                and _is_in_service(each)
                and not blocking_pods(each.pods, each.info.foreign_resources)
            ):
                found.setdefault(pools.template_name(view.name, member.group), []).append(each)
    return found


def _is_in_service(snapshot: NodeSnapshot) -> bool:
    spec = snapshot.node.spec
    disrupted = any(
        taint.key in (UPGRADE_TAINT, REBOOT_TAINT, REPAIR_TAINT) for taint in spec.taints
    )
    not_ready = why_gpus_not_ready(snapshot.node, snapshot.gpu_node)
    # A node that lacks a faulty GPU is no example of what a new node would take.
    faulty = any(gpu.fault for gpu in snapshot.gpu_node.status.gpus)
    return not (spec.unschedulable or disrupted or not_ready or faulty)
