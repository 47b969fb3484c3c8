"""What a node offers: the one answer that the agent and every command share."""

from msgspec import Struct

from gpuyard.api.policy import PolicySpec, Sharing
from gpuyard.model.hardware import Hardware
from gpuyard.model.labels import gpu_labels
from gpuyard.model.physical_devices import resource_of, units

__all__ = ["Device", "NodeDevices", "advertised_devices", "resource_of"]

_AS_FOUND = PolicySpec()


class Device(Struct, frozen=True, kw_only=True):
    """One unit of a resource. Kubelet stores `id`, so it is the same across restarts.

    The ID is the UUID of the GPU or slice, with `::n` after it for a replica.
    """

    resource: str
    id: str
    uuid: str
    address: str
    numa_node: int | None = None
    healthy: bool = True
    is_slice: bool = False
    sharing: Sharing | None = None


class NodeDevices(Struct, frozen=True):
    devices: tuple[Device, ...]
    labels: dict[str, str]

    @property
    def resources(self) -> dict[str, list[Device]]:
        found: dict[str, list[Device]] = {}
        for device in self.devices:
            found.setdefault(device.resource, []).append(device)
        return found

    @property
    def allocatable(self) -> dict[str, int]:
        return {
            name: sum(device.healthy for device in devices)
            for name, devices in self.resources.items()
        }


def advertised_devices(
    hardware: Hardware, spec: PolicySpec = _AS_FOUND, leaving: frozenset[str] = frozenset()
) -> NodeDevices:
    """`leaving` are the UUIDs of GPUs and slices that a layout is about to do away with.

    A device with a problem stays in the offer as unhealthy: a pod may still hold it.
    """
    offered = units(hardware, spec, leaving)
    devices = tuple(
        Device(
            resource=(unit.sharing and unit.sharing.rename) or unit.resource,
            id=f"{unit.uuid}::{replica}" if unit.sharing else unit.uuid,
            uuid=unit.uuid,
            address=unit.card.pci.address,
            numa_node=unit.card.pci.numa_node,
            healthy=unit.healthy,
            is_slice=unit.slice is not None,
            sharing=unit.sharing,
        )
        for unit in offered
        for replica in range(unit.sharing.replicas if unit.sharing else 1)
    )
    return NodeDevices(devices, gpu_labels(hardware, offered, spec.mig.strategy))
