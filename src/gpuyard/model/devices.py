"""Computes the devices and labels that a node advertises, from its hardware and its policy.

The agent, the autoscaler and the commands all call `advertised_devices`, so they cannot disagree.
"""

from msgspec import Struct

from gpuyard.api.policy import PolicySpec, Sharing
from gpuyard.model.hardware import Hardware
from gpuyard.model.labels import gpu_labels
from gpuyard.model.physical_devices import advertised_physical_devices

_NO_POLICY = PolicySpec()


class Device(Struct, frozen=True, kw_only=True):
    """One unit of an extended resource, as the device plugin advertises it to kubelet.

    `id` is the UUID of the GPU or MIG device, followed by `::n` for a time-slicing replica. Kubelet
    stores the ID, so the ID must be the same across restarts.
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
    """The devices and the GPU labels that a node advertises."""

    devices: tuple[Device, ...]
    labels: dict[str, str]

    @property
    def resources(self) -> dict[str, list[Device]]:
        """The devices, by resource name."""
        found: dict[str, list[Device]] = {}
        for device in self.devices:
            found.setdefault(device.resource, []).append(device)
        return found

    @property
    def allocatable(self) -> dict[str, int]:
        """The number of healthy devices, by resource name."""
        return {
            name: sum(device.healthy for device in devices)
            for name, devices in self.resources.items()
        }


def advertised_devices(
    hardware: Hardware, spec: PolicySpec = _NO_POLICY, leaving: frozenset[str] = frozenset()
) -> NodeDevices:
    """Returns what a node with this hardware advertises under the policy `spec`.

    `leaving` has the UUIDs of GPUs and MIG devices that a MIG change is about to remove, which are
    left out. A device with a problem is advertised as unhealthy, because a pod may still be using
    it.
    """
    physical = advertised_physical_devices(hardware, spec, leaving)
    devices = tuple(
        Device(
            resource=(device.sharing and device.sharing.rename) or device.resource,
            id=f"{device.uuid}::{replica}" if device.sharing else device.uuid,
            uuid=device.uuid,
            address=device.card.pci.address,
            numa_node=device.card.pci.numa_node,
            healthy=device.healthy,
            is_slice=device.slice is not None,
            sharing=device.sharing,
        )
        for device in physical
        for replica in range(device.sharing.replicas if device.sharing else 1)
    )
    return NodeDevices(devices, gpu_labels(hardware, physical, spec.mig.strategy))
