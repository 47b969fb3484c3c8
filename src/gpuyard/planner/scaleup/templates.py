"""What a pool's next node will offer, by the same model that its agent will use."""

from collections.abc import Iterable, Mapping

from msgspec import Struct
from msgspec.structs import replace

from gpuyard.api import names
from gpuyard.api.pool import Shape
from gpuyard.errors import GpuyardError
from gpuyard.model import future
from gpuyard.model.devices import advertised_devices
from gpuyard.model.physical_devices import limited_to_one
from gpuyard.model.pods import PodInfo, Taint, is_device
from gpuyard.model.policy import Policy, choose, layout_name
from gpuyard.planner.node.predict import cuts_on_demand, predict_devices
from gpuyard.planner.scheduling import NodeInfo, admits, partitions_of_node

_CAPABILITY_LABELS = ("nvidia.com/gpu.compute.", "nvidia.com/gpu.family")


class TemplateNode(Struct, frozen=True, kw_only=True):
    """`offer` has its devices by resource. Under the layout on-demand, those before any cut."""

    host: NodeInfo
    offer: dict[str, int]
    policy: str = ""
    gpus: int = 1
    gpu_memory_mib: int = 0


def template_node(
    name: str,
    shape: Shape,
    labels: Mapping[str, str],
    taints: Iterable[Taint],
    policies: Iterable[Policy],
    daemons: Iterable[PodInfo] = (),
) -> TemplateNode:
    """`daemons` are the pods of all DaemonSets. Raises GpuyardError if the node would refuse."""
    hardware = future.hardware(shape)
    labels = {"kubernetes.io/os": "linux", **labels}
    policy = choose(policies, labels | advertised_devices(hardware).labels).policy
    if policy.mistake:
        raise GpuyardError(f"GpuPolicy {policy.name} would be refused: {policy.mistake}")
    offered = predict_devices(hardware, policy.spec, labels)
    labels |= offered.labels
    gpu = hardware.cards[0].gpu
    if not (gpu and any(gpu.compute_capability)):
        labels = {k: v for k, v in labels.items() if not k.startswith(_CAPABILITY_LABELS)}
    host = NodeInfo(
        name=name,
        free=shape.allocatable | offered.allocatable,
        labels=labels,
        taints=tuple(taint for taint in taints if taint.key != names.STARTUP_TAINT),
        limit_one=limited_to_one(hardware, policy.spec),
    )
    if cuts_on_demand(policy.spec, layout_name(policy.spec, labels)):
        host = replace(host, on_demand_gpus=partitions_of_node(hardware, policy.spec))
    return TemplateNode(
        host=_less(host, daemons),
        offer=offered.allocatable,
        policy=policy.name,
        gpus=shape.gpus,
        gpu_memory_mib=gpu.memory_mib if gpu else 0,
    )


def _less(host: NodeInfo, daemons: Iterable[PodInfo]) -> NodeInfo:
    free, arriving = dict(host.free), dict[str, int]()
    for pod in daemons:
        if admits(pod, [host]):
            for resource, amount in pod.requests.items():
                free[resource] = free.get(resource, 0) - amount
                if is_device(resource):
                    arriving[resource] = arriving.get(resource, 0) + amount
    return replace(host, free=free, unallocated=arriving)
