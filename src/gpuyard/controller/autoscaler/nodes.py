"""What one node says of itself: whether its GPUs have come, and what keeps it. All pure."""

import re
from collections.abc import Iterable, Mapping
from contextlib import suppress

from gpuyard.api import gpunode, names
from gpuyard.api.disruption import SCALE_DOWN_DISABLED_ANNOTATIONS
from gpuyard.api.meta import Condition, find
from gpuyard.api.policy import ON_DEMAND
from gpuyard.api.pool import DURATION, seconds
from gpuyard.kube.objects import GpuNode, Node, Pod
from gpuyard.model.problems import VALIDATING
from gpuyard.model.resources import is_gpu
from gpuyard.snapshot.pods import seconds_of

# The values of the leaving taint: before and after the point of no return.
IDLE, DELETING = "idle", names.LEAVING_FOR_GOOD

_SAFE_TO_EVICT = "cluster-autoscaler.kubernetes.io/safe-to-evict"
_DO_NOT_DISRUPT = "karpenter.sh/do-not-disrupt"
_SYSTEM_NAMESPACE = re.compile(rf"kube-system|{names.NAMESPACE}|openshift-.*")
_JOINING = ("node.kubernetes.io/not-ready", "node.cloudprovider.kubernetes.io/uninitialized")
_OTHERS_REMOVE_IT = ("ToBeDeletedByClusterAutoscaler", "karpenter.sh/disrupted")
_SET_ASIDE = ("Excluded", gpunode.QUARANTINED)


def has_arrived(node: Node) -> bool:
    return names.ARRIVED_ANNOTATION in node.metadata.annotations


def arrival_of(node: Node) -> float:
    """In Unix seconds, or 0 if that is not known."""
    with suppress(ValueError):
        return seconds_of(node.metadata.annotations.get(names.ARRIVED_ANNOTATION))
    return 0


def lacking(node: Node, gpu_node: GpuNode | None) -> str:
    """Why its GPUs are not there for pods yet. Empty once they are, under whatever name."""
    why = _first_obstacle(node, gpu_node)
    # The agent can report while the node is still joining. A bad image stops the pool at once,
    # so it must be the cause that is given.
    if why and gpu_node and has_bad_image(gpu_node) and (ready := _ready(gpu_node)):
        return ready.message or why
    return why


def _first_obstacle(node: Node, gpu_node: GpuNode | None) -> str:
    if not node.status.ready or any(taint.key in _JOINING for taint in node.spec.taints):
        return "The node is not ready."
    if not gpu_node or not (ready := _ready(gpu_node)):
        return "No agent has reported a GPU."
    report = gpu_node.status
    there = {r: n for r, n in node.status.allocatable.items() if is_gpu(r) and n != "0"}
    if ready.reason == gpunode.OTHER_PLUGIN:
        return "" if there else ready.message
    if report.layout and report.layout.state != "success":
        return f"Its layout is {report.layout.state}. {report.layout.message}".rstrip()
    if any(
        (gpu.state == "Waiting" and gpu.reason not in _SET_ASIDE)
        or VALIDATING.reason in gpu.withheld.values()
        for gpu in report.gpus
    ):
        return ready.message
    offered = {resource: str(count) for resource, count in report.resources.items() if count}
    # With MIG on and nothing cut yet, there is rightly nothing to offer.
    blank = report.layout and report.layout.name == ON_DEMAND and ready.status == "True"
    if not (offered or blank):
        return ready.message if ready.status != "True" else "It offers no device."
    return "" if offered.items() <= there.items() else "Kubelet does not list its devices."


def has_bad_image(gpu_node: GpuNode | None) -> bool:
    """Whether its fault is one that every machine of the same image will have."""
    return bool(gpu_node and (ready := _ready(gpu_node)) and ready.reason == "DriverMismatch")


def _ready(gpu_node: GpuNode) -> Condition | None:
    return find(gpu_node.status.conditions, gpunode.READY)


def blocking_pods(pods: Iterable[Pod]) -> list[Pod]:
    """Those that are what the node is there for."""
    return [
        pod
        for pod in pods
        if pod.consumes_resources
        and (pod.asks_for_gpus or not (_goes_with_node(pod) or _is_system(pod)))
    ]


def evictable_pods(pods: Iterable[Pod]) -> list[Pod]:
    """System pods that happen to run there, and that their owner will make again elsewhere."""
    return [
        pod
        for pod in pods
        if pod.consumes_resources and _is_system(pod) and not _goes_with_node(pod)
    ]


def _goes_with_node(pod: Pod) -> bool:
    return any(owner.kind in ("DaemonSet", "Node") for owner in pod.metadata.owner_references)


def _is_system(pod: Pod) -> bool:
    meta = pod.metadata
    # A Job's pod would start again from nothing.
    replaced = any(owner.kind in ("ReplicaSet", "StatefulSet") for owner in meta.owner_references)
    return replaced and bool(_SYSTEM_NAMESPACE.fullmatch(meta.namespace))


def do_not_disrupt_reason(
    node: Node, gpu_node: GpuNode | None, pods: Iterable[Pod], now: float
) -> str:
    """Who has asked for it to stay, if anybody has."""
    marks = node.metadata.annotations
    if shield := next(
        (key for key in SCALE_DOWN_DISABLED_ANNOTATIONS if marks.get(key) == "true"), None
    ):
        return f"It has the annotation {shield}."
    if node.spec.unschedulable:
        return "It is cordoned."
    if other := next((t.key for t in node.spec.taints if t.key in _OTHERS_REMOVE_IT), None):
        return f"It has the taint {other}."
    if gpu_node and gpu_node.spec.hands_off:
        return "It is in maintenance."
    for pod in pods:
        started = seconds_of(pod.status.start_time or pod.metadata.creation_timestamp)
        if pod.consumes_resources and (mark := _pin(pod.metadata.annotations, now - started)):
            return f"Pod {pod.key} has the annotation {mark}."
    return ""


def _pin(marks: Mapping[str, str], age: float) -> str:
    if marks.get(_SAFE_TO_EVICT) == "false":
        return _SAFE_TO_EVICT
    value = marks.get(_DO_NOT_DISRUPT, "false")
    over = value == "false" or (re.fullmatch(DURATION, value) and age >= seconds(value))
    return "" if over else _DO_NOT_DISRUPT
