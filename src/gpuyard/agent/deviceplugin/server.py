"""One device plugin for each resource, and their answers to kubelet."""

import asyncio
from collections.abc import Callable, Iterable, Mapping, Sequence, Set
from pathlib import Path

from gpuyard.agent.actuate.injection import Injection
from gpuyard.agent.deviceplugin.advertised import AdvertisedDevices
from gpuyard.agent.observe.allocations import AllocationTracker
from gpuyard.kubelet import deviceplugin_pb2 as pb
from gpuyard.kubelet.plugin import DevicePlugin, Refused
from gpuyard.model.devices import Device
from gpuyard.model.topology import Link
from gpuyard.planner.node import allocation
from gpuyard.runtime.trigger import Trigger


class DevicePluginServers:
    """A resource that has gone keeps its plugin, with no devices, so that it reads zero at once."""

    def __init__(
        self,
        directory: Path,
        injection: Injection,
        supply: AdvertisedDevices,
        books: AllocationTracker,
        on_change: Callable[[], None],
    ) -> None:
        self.by_resource: dict[str, DevicePlugin] = {}
        self.links: Sequence[Link] = ()
        self.standing_back = False
        self._directory = directory
        self._injection = injection
        self._supply = supply
        self._books = books
        self._on_change = on_change
        self._added = Trigger()
        books.rewrite_checkpoint = self._resend

    def serve(self, devices: Iterable[Device]) -> None:
        lists: dict[str, list[Device]] = {resource: [] for resource in self.by_resource}
        for device in devices:
            lists.setdefault(device.resource, []).append(device)
        for resource, listed in lists.items():
            if resource not in self.by_resource:
                self.by_resource[resource] = DevicePlugin(
                    self._directory, resource, self, self._on_change
                )
                self._added()
            self.by_resource[resource].offer(listed)

    def stand_back(self, back: bool) -> None:
        if back != self.standing_back:
            self.standing_back = back
            for plugin in self.by_resource.values():
                plugin.pause() if back else plugin.resume()
            self._on_change()

    def _resend(self) -> None:
        """Kubelet writes its checkpoint whenever any plugin sends a list of devices."""
        connected = (plugin for plugin in self.by_resource.values() if plugin.connected)
        if not self.standing_back and (plugin := next(connected, None)):
            plugin.announce()

    def leave(self) -> None:
        for plugin in self.by_resource.values():
            plugin.leave()

    async def run(self) -> None:
        started: set[str] = set()
        async with asyncio.TaskGroup() as tasks:
            while True:
                await self._added.wait()
                for resource in self.by_resource.keys() - started:
                    started.add(resource)
                    tasks.create_task(self.by_resource[resource].run())

    async def taken(self, resource: str, ids: Set[str]) -> Mapping[str, str | None]:
        return await self._books.taken(resource, ids)

    def prefer(self, free: Sequence[Device], required: Sequence[Device], size: int) -> list[str]:
        choice = list(dict.fromkeys((*required, *self._supply.steer(free, size))))
        return [device.id for device in allocation.prefer(choice, required, size, self.links)]

    def allocate(self, devices: Sequence[Device]) -> pb.ContainerAllocateResponse:
        if not self._supply.is_placeholder(devices) and (why := allocation.refusal(devices)):
            raise Refused(why)
        return self._injection.answer(list(dict.fromkeys(device.uuid for device in devices)))
