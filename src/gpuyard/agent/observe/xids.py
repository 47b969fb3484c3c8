"""Collects the Xid errors that the driver reports."""

from collections import Counter
from collections.abc import Callable

from gpuyard.agent.observe.discovery import Discovery
from gpuyard.agent.observed import NewXids, XidFault
from gpuyard.host.nvml.client import Nvml
from gpuyard.model import health
from gpuyard.model.hardware import Gpu


class XidMonitor:
    """Counts every Xid, and keeps those that are faults until a reconcile has recorded them."""

    def __init__(self, nvml: Nvml, discovery: Discovery, on_change: Callable[[], None]) -> None:
        # By GPU UUID and Xid.
        self.counts: Counter[tuple[str, int]] = Counter()
        self.last_xid: dict[str, int] = {}
        self._discovery = discovery
        self._on_change = on_change
        # An ordered set, because a broken GPU can repeat an Xid without end.
        self._unrecorded: dict[XidFault, None] = {}
        nvml.on_event = self._handle_event

    def observe(self) -> NewXids:
        return NewXids(faults=tuple(self._unrecorded))

    def mark_recorded(self) -> None:
        self._unrecorded.clear()

    def _handle_event(self, event: health.DriverEvent) -> None:
        card = self._discovery.known_cards.get(event.address)
        if card and (gpu := card.gpu) and event.xid is not None:
            self.counts[gpu.uuid, event.xid] += 1
            self.last_xid[gpu.uuid] = event.xid
            if not (fault := health.xid_fault(event.xid)):
                return  # An application caused this Xid. There may be thousands, so no scan.
            for uuid, name in _affected_devices(gpu, event).items():
                self._unrecorded[XidFault(uuid, name, fault)] = None
            self._on_change()
        self._discovery.rescan()


def _affected_devices(gpu: Gpu, event: health.DriverEvent) -> dict[str, str]:
    """Returns the names of the slices that an event is confined to, or else the GPU's, by UUID."""
    slices = {
        each.uuid: f"Slice {each.name} of GPU {gpu.index}"
        for instance in gpu.instances
        if instance.id == event.gpu_instance
        for each in instance.slices
        if event.compute_instance in (None, each.id)
    }
    return slices or {gpu.uuid: f"GPU {gpu.index}"}
