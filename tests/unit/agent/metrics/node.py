"""Stands in for the agent around a Metrics: it scans, says who holds what, and owns the clock."""

import asyncio
import itertools
import uuid

from msgspec.structs import replace

from gpuyard.agent.metrics.exporter import Metrics
from gpuyard.agent.metrics.view import MetricsView
from gpuyard.host.pci import pci_devices
from gpuyard.host.root import Root
from gpuyard.model.allocations import DeviceAllocation
from gpuyard.model.hardware import Card, Driver, Hardware
from gpuyard.runtime.clock import Clock
from tests.exposition import Scrape

_pids = itertools.count(1000)


class Node(Clock):
    def __init__(self, rig, directory):
        self.rig, self.machine, self.seconds_passed = rig, rig.machine, 0.0
        self.root = Root(directory)
        self.view = MetricsView(holders=[])
        self.metrics = Metrics(rig.nvml, self.root, "node-1", lambda: self.view, self)

    def monotonic(self):
        return self.seconds_passed

    def change(self, **fields):
        self.view = replace(self.view, **fields)

    async def scan(self):
        nvml = self.rig.nvml
        found = [each for each in pci_devices(self.rig.root) if each.is_nvidia_gpu]
        cards = tuple([Card(pci, await nvml.describe(pci.address)) for pci in found])
        self.change(hardware=Hardware(cards=cards, driver=Driver(*await nvml.versions(), "/")))
        return self

    def hold(self, pod, device, resource="nvidia.com/gpu"):
        holder = DeviceAllocation(pod=pod, container="main", resource=resource, id=device)
        self.change(holders=[*self.view.holders, holder])

    def process(self, pod):
        """The ID of a new process in that pod."""
        pid, uid = next(_pids), str(uuid.uuid5(uuid.NAMESPACE_OID, pod))
        (self.root / f"/proc/{pid}").mkdir(parents=True)
        (self.root / f"/proc/{pid}/cgroup").write_text(f"0::/kubepods/pod{uid}/0123abcd\n")
        self.change(pod_uids={**self.view.pod_uids, uid: pod})
        return pid

    def scrape(self, authorized=True):
        return Scrape(self.metrics.render(authorized).decode())

    async def after(self, seconds=60):
        self.seconds_passed += seconds
        await self.metrics.refresh()
        return self.scrape()

    async def when(self, look):
        """The first scrape that satisfies `look`. Rates need real time between two readings."""
        async with asyncio.timeout(30):
            while not look(scrape := await self.after()):
                await asyncio.sleep(0.05)
        return scrape
