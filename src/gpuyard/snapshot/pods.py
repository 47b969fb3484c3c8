"""Pods and nodes as the scheduler sees them."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from datetime import datetime

from msgspec.structs import replace

from gpuyard.api.gpunode import GpuNodeStatus
from gpuyard.api.mig import MigConfig
from gpuyard.api.policy import PolicySpec
from gpuyard.kube import objects
from gpuyard.kube.objects import NodeSelectorTerm, Pod
from gpuyard.model.devices import advertised_devices
from gpuyard.model.hardware import Hardware
from gpuyard.model.physical_devices import limited_to_one
from gpuyard.model.pods import CORDON, NODE_NAME, PodInfo, Requirement, Taint
from gpuyard.model.quantity import PODS, amount, amounts
from gpuyard.model.report import hardware_of
from gpuyard.model.resources import is_gpu
from gpuyard.planner.scheduling import DeviceUse, NodeInfo, partitions_of_node

# A pod that is restarted whenever it ends is taken for a service once it has run this long.
_LASTING_SECONDS = 3600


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
        multi_device_resources=_several(pod),
    )


def _several(pod: Pod) -> tuple[str, ...]:
    found = {
        resource
        for container in pod.spec.init_containers + pod.spec.containers
        for resource, quantity in container.resources.limits.items()
        if is_gpu(resource) and amount(resource, quantity) > 1
    }
    return tuple(sorted(found))


def node_info(node: objects.Node, pods: Iterable[Pod]) -> NodeInfo:
    """With its GPUs as they are offered now. `pods` are those that take up its room."""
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
    asked = sum((Counter(pod.requests()) for pod in pods if pod.key not in holding), Counter[str]())
    hardware = hardware_of(status)
    for uuid, key in _further_replicas(hardware, spec, status.holders, pods):
        holds[uuid].append(by_key[key])
    return replace(
        host,
        on_demand_gpus=partitions_of_node(hardware, spec, holds, wanted),
        unallocated={resource: count for resource, count in asked.items() if is_gpu(resource)},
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
        for resource, count in pod.requests().items():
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


def _requirements(term: NodeSelectorTerm) -> tuple[Requirement, ...]:
    # The name is the only field that a term can match.
    by_name = (Requirement(NODE_NAME, each.operator, each.values) for each in term.match_fields)
    return *term.match_expressions, *by_name
