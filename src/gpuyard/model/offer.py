"""What a node offers: the one answer that the agent and every command share."""

from msgspec import Struct

from gpuyard.api.names import GPU_RESOURCE
from gpuyard.model.hardware import Card, Gpu, Hardware
from gpuyard.model.labels import gpu_labels


class Device(Struct, frozen=True, kw_only=True):
    """One unit of a resource. Kubelet stores `id`, so it is the same across restarts."""

    id: str
    address: str
    minor: int
    numa_node: int | None
    healthy: bool


class Offer(Struct, frozen=True):
    resources: dict[str, tuple[Device, ...]]
    labels: dict[str, str]

    @property
    def devices(self) -> list[Device]:
        return [device for devices in self.resources.values() for device in devices]

    @property
    def allocatable(self) -> dict[str, int]:
        return {
            name: sum(device.healthy for device in devices)
            for name, devices in self.resources.items()
        }


def offer(hardware: Hardware) -> Offer:
    """A card with a problem stays in the offer as unhealthy: a pod may still hold it."""
    whole = tuple(
        _whole(card, card.gpu) for card in hardware.cards if card.gpu and not card.gpu.mig_enabled
    )
    return Offer({GPU_RESOURCE: whole} if whole else {}, gpu_labels(hardware))


def _whole(card: Card, gpu: Gpu) -> Device:
    return Device(
        id=gpu.uuid,
        address=card.pci.address,
        minor=gpu.minor,
        numa_node=card.pci.numa_node,
        healthy=card.problem is None,
    )
