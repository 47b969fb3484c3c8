"""Pods and nodes as the scheduler sees them."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from datetime import datetime

from msgspec import field
from msgspec.structs import replace

from gpuyard.api import names
from gpuyard.api.gpunode import GpuNodeStatus
from gpuyard.api.mig import MigConfig
from gpuyard.api.policy import PolicySpec
from gpuyard.kube import objects
from gpuyard.kube.objects import KubeStruct
from gpuyard.model.devices import advertised_devices
from gpuyard.model.hardware import Hardware
from gpuyard.model.physical_devices import limited_to_one
from gpuyard.model.pods import (
    CORDON,
    NODE_NAME,
    PodInfo,
    Requirement,
    Taint,
    Toleration,
    is_device,
)
from gpuyard.model.quantity import PODS, amount, amounts
from gpuyard.model.report import hardware_of
from gpuyard.planner.scheduling import DeviceUse, NodeInfo, partitions_of_node

# A pod that is restarted whenever it ends is taken for a service once it has run this long.
_LASTING_SECONDS = 3600
# The rest, such as a network plugin's notes and kubectl's copy, is most of a pod's size.
_ANNOTATIONS_READ = (f"{names.GROUP}/", "cluster-autoscaler.kubernetes.io/", "karpenter.sh/")


class Term(KubeStruct, frozen=True):
    match_expressions: tuple[Requirement, ...] = ()
    match_fields: tuple[Requirement, ...] = ()


class NodeSelector(KubeStruct, frozen=True):
    node_selector_terms: tuple[Term, ...] = ()


class NodeAffinity(KubeStruct, frozen=True):
    required_during_scheduling_ignored_during_execution: NodeSelector = NodeSelector()


class Affinity(KubeStruct, frozen=True):
    node_affinity: NodeAffinity = NodeAffinity()


class Gate(KubeStruct, frozen=True):
    name: str = ""


class PodSpec(objects.PodSpec, frozen=True):
    node_selector: dict[str, str] = field(default_factory=dict)
    affinity: Affinity = Affinity()
    tolerations: tuple[Toleration, ...] = ()
    scheduling_gates: tuple[Gate, ...] = ()
    priority: int = 0
    restart_policy: str = ""
    resources: objects.Resources = objects.Resources()


class Pod(objects.Pod, frozen=True):
    """With what decides where it can run, and only our annotations and the autoscalers'."""

    spec: PodSpec = PodSpec()

    def __post_init__(self) -> None:
        annotations = self.metadata.annotations
        for key in [key for key in annotations if not key.startswith(_ANNOTATIONS_READ)]:
            del annotations[key]

    @property
    def counts(self) -> bool:
        """Whether it needs room. A placeholder only stands for devices on their way out."""
        return not (self.finished or self.is_placeholder)


def requests(pod: objects.Pod) -> dict[str, int]:
    """What the scheduler counts for a pod, with CPU in millicores and no zeros."""
    sidecars: Counter[str] = Counter()
    peak: Counter[str] = Counter()
    for container in pod.spec.init_containers:
        if container.restart_policy == "Always":
            sidecars += _asked(container.resources)
        else:
            # It runs beside the sidecars that are listed before it.
            peak |= sidecars + _asked(container.resources)
    running = sum((_asked(container.resources) for container in pod.spec.containers), sidecars)
    total = running | peak
    if isinstance(pod, Pod):
        for resource, count in amounts(pod.spec.resources.requests).items():
            total[resource] = count
    return dict(total + Counter(amounts(pod.spec.overhead)))


def pod_info(pod: Pod) -> PodInfo:
    required = pod.spec.affinity.node_affinity.required_during_scheduling_ignored_during_execution
    return PodInfo(
        key=pod.key,
        requests=requests(pod) | {PODS: 1},
        priority=pod.spec.priority,
        created=seconds_of(pod.metadata.creation_timestamp),
        node_selector=pod.spec.node_selector,
        node_affinity=tuple(map(_requirements, required.node_selector_terms)),
        tolerations=pod.spec.tolerations,
        scheduling_gates=tuple(gate.name for gate in pod.spec.scheduling_gates),
        multi_device_resources=_several(pod),
    )


def _several(pod: Pod) -> tuple[str, ...]:
    found = {
        resource
        for container in pod.spec.init_containers + pod.spec.containers
        for resource, quantity in container.resources.limits.items()
        if is_device(resource) and amount(resource, quantity) > 1
    }
    return tuple(sorted(found))


def node_info(node: objects.Node, pods: Iterable[objects.Pod]) -> NodeInfo:
    """With its GPUs as they are offered now. `pods` are those that take up its room."""
    free = {name: count for name, count in amounts(node.status.allocatable).items() if count}
    for pod in pods:
        for resource, count in (requests(pod) | {PODS: 1}).items():
            if resource in free:
                free[resource] -= count
    taints = [Taint(each.key, each.value, each.effect) for each in node.spec.taints]
    return NodeInfo(
        name=node.metadata.name,
        free=free,
        labels=node.metadata.labels,
        taints=(*taints, CORDON) if node.spec.unschedulable else tuple(taints),
    )


def with_partitions(
    host: NodeInfo,
    status: GpuNodeStatus,
    wanted: Mapping[str, MigConfig],
    spec: PolicySpec,
    pods: Sequence[Pod],
    now: float,
) -> NodeInfo:
    """A node under the layout on-demand, from `host_of` it and the same `pods`."""
    # A report can still name a pod that has ended. The agent will wait until it has let go.
    by_key = {pod.key: _hold(pod, now) for pod in pods}
    holds = {
        uuid: found
        for uuid, keys in status.holders.items()
        if (found := [by_key[key] for key in keys if key in by_key])
    }
    holding = {key for keys in status.holders.values() for key in keys}
    asked = sum((Counter(requests(pod)) for pod in pods if pod.key not in holding), Counter[str]())
    hardware = hardware_of(status)
    for uuid, key in _further_replicas(hardware, spec, status.holders, pods):
        holds[uuid].append(by_key[key])
    return replace(
        host,
        on_demand_gpus=partitions_of_node(hardware, spec, holds, wanted),
        unallocated={resource: count for resource, count in asked.items() if is_device(resource)},
        limit_one=limited_to_one(hardware, spec),
    )


def _further_replicas(
    hardware: Hardware, spec: PolicySpec, holders: Mapping[str, Sequence[str]], pods: Sequence[Pod]
) -> Iterator[tuple[str, str]]:
    """A UUID and a pod for each replica that the pod holds beyond its first on that device.

    A GpuNode names a pod once for each device, so the rest of the pod's request is counted on
    whichever of its devices has the most replicas left.
    """
    if not spec.sharing:
        return
    shared = [device for device in advertised_devices(hardware, spec).devices if device.sharing]
    resources = {device.uuid: device.resource for device in shared}
    left = Counter(device.uuid for device in shared)
    left.subtract({uuid: len(keys) for uuid, keys in holders.items()})
    held = defaultdict(list)
    for uuid, resource in resources.items():
        for key in holders.get(uuid, ()):
            held[key, resource].append(uuid)
    for pod in pods:
        for resource, count in requests(pod).items():
            uuids = held.get((pod.key, resource), [])
            for _ in range(min(count - len(uuids), sum(left[uuid] for uuid in uuids))):
                emptiest = max(uuids, key=left.__getitem__)
                left[emptiest] -= 1
                yield emptiest, pod.key


def _hold(pod: Pod, now: float) -> DeviceUse:
    since = seconds_of(pod.status.start_time or pod.metadata.creation_timestamp)
    return DeviceUse(since, pod.spec.restart_policy == "Always" and now - since > _LASTING_SECONDS)


def seconds_of(timestamp: str | None) -> float:
    return datetime.fromisoformat(timestamp).timestamp() if timestamp else 0


def _requirements(term: Term) -> tuple[Requirement, ...]:
    # The name is the only field that a term can match.
    by_name = (Requirement(NODE_NAME, each.operator, each.values) for each in term.match_fields)
    return *term.match_expressions, *by_name


def _asked(resources: objects.Resources) -> Counter[str]:
    return Counter(amounts(resources.limits | resources.requests))
