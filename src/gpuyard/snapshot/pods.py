"""Converts a Pod to the planner's `PodInfo`, and a Node with its pods to a `NodeInfo`."""

from collections.abc import Iterable
from datetime import datetime

from gpuyard.kube.objects import Node, NodeSelectorTerm, Pod
from gpuyard.model.pods import CORDON, NODE_NAME, PodInfo, Requirement, Taint
from gpuyard.model.quantity import PODS, amount, amounts
from gpuyard.model.resources import is_gpu
from gpuyard.planner.scheduling import NodeInfo


def is_pending_gpu_pod(pod: Pod) -> bool:
    """Whether the pod requests GPUs and is still to be given a node."""
    unbound = not (pod.spec.node_name or pod.metadata.deletion_timestamp)
    return unbound and pod.consumes_resources and pod.asks_for_gpus


def pod_info(pod: Pod) -> PodInfo:
    required = pod.spec.affinity.node_affinity.required_during_scheduling_ignored_during_execution
    return PodInfo(
        key=pod.key,
        requests=pod.requests() | {PODS: 1},
        priority=pod.spec.priority,
        created=seconds_of(pod.metadata.creation_timestamp),
        node_selector=pod.spec.node_selector,
        node_affinity=tuple(map(_requirements, required.node_selector_terms)),
        tolerations=pod.spec.tolerations,
        scheduling_gates=tuple(gate.name for gate in pod.spec.scheduling_gates),
        multi_device_resources=_multi_device_resources(pod),
    )


def node_info(node: Node, pods: Iterable[Pod]) -> NodeInfo:
    """The node as the real scheduler sees it, given the pods that consume its resources.

    `snapshot.cluster.snapshot_node` adds what only gpuyard knows, such as the GPUs' partitions.
    """
    free = {name: count for name, count in amounts(node.status.allocatable).items() if count}
    for pod in pods:
        for resource, count in (pod.requests() | {PODS: 1}).items():
            if resource in free:
                free[resource] -= count
    taints = [Taint(each.key, each.value, each.effect) for each in node.spec.taints]
    return NodeInfo(
        name=node.metadata.name,
        free=free,
        labels=node.metadata.labels,
        taints=(*taints, CORDON) if node.spec.unschedulable else tuple(taints),
    )


def seconds_of(timestamp: str | None) -> float:
    """An API timestamp as seconds since the Unix epoch, or 0 if there is none."""
    return datetime.fromisoformat(timestamp).timestamp() if timestamp else 0


def _multi_device_resources(pod: Pod) -> tuple[str, ...]:
    found = {
        resource
        for container in pod.spec.init_containers + pod.spec.containers
        for resource, quantity in container.resources.limits.items()
        if is_gpu(resource) and amount(resource, quantity) > 1
    }
    return tuple(sorted(found))


def _requirements(term: NodeSelectorTerm) -> tuple[Requirement, ...]:
    # The name is the only field that a term can match.
    by_name = (Requirement(NODE_NAME, each.operator, each.values) for each in term.match_fields)
    return *term.match_expressions, *by_name
