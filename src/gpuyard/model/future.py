"""The hardware of a node that has not been bought yet."""

import re

from msgspec.structs import replace

from gpuyard.api.gpunode import GpuNodeStatus, GpuStatus
from gpuyard.api.pool import Shape
from gpuyard.model import catalog
from gpuyard.model.hardware import Hardware
from gpuyard.model.quantity import CPU, PODS
from gpuyard.model.report import gpu_status, hardware_of

# Clouds round a card's memory in their own ways. The 94 GB H100 must not pass for the 80 GB one.
_MEMORY_TOLERANCE = 0.1


def estimate(cpus: int, memory_mib: int, pods: int) -> dict[str, int]:
    """What kubelet will leave to pods, erring a little low. A pool's first node corrects it.

    The kernel keeps some memory. EKS and AKS reserve by the core and by the pod.
    """
    reserved_mib = min(255 + 20 * pods, memory_mib // 4) + 100
    return {
        CPU: cpus * 1000 - min(100 + 10 * cpus, 750),
        "memory": max(int(memory_mib * 0.95) - reserved_mib, 0) * 2**20,
        PODS: pods,
    }


def hardware(shape: Shape) -> Hardware:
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


def measured(report: GpuNodeStatus, allocatable: dict[str, int]) -> Shape:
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
            return replace(measured(report, shape.allocatable), gpus=shape.gpus)
    named = words[0] in ("nvidia", "tesla")
    return shape if named else replace(shape, product=f"NVIDIA {shape.product}")
