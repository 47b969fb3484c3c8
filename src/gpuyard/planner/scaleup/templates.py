"""What a pool's next node will offer, by the same model that its agent will use."""

import re
from collections.abc import Iterable, Mapping

from msgspec import Struct
from msgspec.structs import replace

from gpuyard.api import names
from gpuyard.api.gpunode import GpuNodeStatus, GpuStatus
from gpuyard.api.pool import Shape
from gpuyard.errors import GpuyardError
from gpuyard.model import catalog
from gpuyard.model.devices import advertised_devices
from gpuyard.model.hardware import Hardware
from gpuyard.model.physical_devices import limited_to_one
from gpuyard.model.pods import PodInfo, Taint
from gpuyard.model.policy import Policy, choose, layout_name
from gpuyard.model.quantity import CPU, PODS
from gpuyard.model.report import gpu_status, hardware_of
from gpuyard.model.resources import is_gpu
from gpuyard.planner.node.predict import cuts_on_demand, predict_devices
from gpuyard.planner.scheduling import NodeInfo, admits, partitions_of_node

# Clouds round a card's memory in their own ways. The 94 GB H100 must not pass for the 80 GB one.
_MEMORY_TOLERANCE = 0.1
_CAPABILITY_LABELS = ("nvidia.com/gpu.compute.", "nvidia.com/gpu.family")


class TemplateNode(Struct, frozen=True, kw_only=True):
    """`offer` has its devices by resource. Under the layout on-demand, those before any cut."""

    node: NodeInfo
    devices: dict[str, int]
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
    hardware = hardware_of_shape(shape)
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
        node=_less(host, daemons),
        devices=offered.allocatable,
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
                if is_gpu(resource):
                    arriving[resource] = arriving.get(resource, 0) + amount
    return replace(host, free=free, unallocated=arriving)


def estimate_allocatable(cpus: int, memory_mib: int, pods: int) -> dict[str, int]:
    """What kubelet will leave to pods, erring a little low. A pool's first node corrects it.

    The kernel keeps some memory. EKS and AKS reserve by the core and by the pod.
    """
    reserved_mib = min(255 + 20 * pods, memory_mib // 4) + 100
    return {
        CPU: cpus * 1000 - min(100 + 10 * cpus, 750),
        "memory": max(int(memory_mib * 0.95) - reserved_mib, 0) * 2**20,
        PODS: pods,
    }


def hardware_of_shape(shape: Shape) -> Hardware:
    """With MIG off. A card that is neither known nor measured is taken to have no MIG."""
    if not shape.pci_id:
        shape = _guessed(shape)
    gpus = tuple(
        GpuStatus(
            address=f"0000:{index:02x}:00.0",
            state="Ready",
            reason="",
            index=index,
            uuid=f"GPU-{index}",
            product=shape.product,
            memory_mib=shape.gpu_memory_mib,
            pci_id=shape.pci_id,
            compute_capability=shape.compute_capability,
            mig="off" if shape.profiles else "unsupported",
        )
        for index in range(shape.gpus)
    )
    return hardware_of(GpuNodeStatus(gpus=gpus, profiles={shape.product: shape.profiles}))


def measured_shape(report: GpuNodeStatus, allocatable: dict[str, int]) -> Shape:
    """From a node with at least one GPU."""
    gpu = report.gpus[0]
    return Shape(
        gpus=len(report.gpus),
        product=gpu.product,
        gpu_memory_mib=gpu.memory_mib,
        allocatable=allocatable,
        pci_id=gpu.pci_id,
        compute_capability=gpu.compute_capability,
        profiles=report.profiles.get(gpu.product, ()),
    )


def _guessed(shape: Shape) -> Shape:
    words = re.split(r"[^a-z0-9]+", shape.product.lower())
    for model in catalog.MODELS:
        card = catalog.card(model)
        gpu = gpu_status(card, "Ready", "", "")
        off = abs((shape.gpu_memory_mib or gpu.memory_mib) / gpu.memory_mib - 1)
        if card.gpu and model.partition("-")[0] in words and off < _MEMORY_TOLERANCE:
            report = GpuNodeStatus(gpus=(gpu,), profiles={gpu.product: card.gpu.profiles})
            return replace(measured_shape(report, shape.allocatable), gpus=shape.gpus)
    named = words[0] in ("nvidia", "tesla")
    return shape if named else replace(shape, product=f"NVIDIA {shape.product}")
