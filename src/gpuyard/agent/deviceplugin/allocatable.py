"""Keeps the Node's allocatable GPUs equal to what kubelet would admit right now.

Kubelet reports devices only on a 10 s tick. Until then the scheduler either leaves new GPUs
unused, or binds pods to withdrawn ones, and kubelet fails those pods for good.
"""

import asyncio
import contextlib
import logging
import time
from collections.abc import Callable

from gpuyard.agent.deviceplugin.advertised import AdvertisedDevices
from gpuyard.agent.deviceplugin.server import DevicePluginServers
from gpuyard.agent.observe.allocations import AllocationTracker
from gpuyard.agent.observe.informers import NodeInformers
from gpuyard.api import names
from gpuyard.kube import kinds
from gpuyard.kube.errors import KubeError
from gpuyard.kube.objects import Node, Pod
from gpuyard.kube.taints import taint_of, taint_patch
from gpuyard.kubelet.resources import PodResources
from gpuyard.kubelet.rpc import KubeletError
from gpuyard.runtime.trigger import Trigger

log = logging.getLogger(__name__)

# Kubelet allows its pod-resources socket 100 calls a second.
_RETRY_SECONDS = (0.02, 2.0)
# How long the scheduler gets to bind what it had decided before it saw a change.
_QUIET_SECONDS = 1.0
# Time to correct a report that kubelet began just before the plugins left.
LINGER_SECONDS = 0.3


class NodeAllocatableSyncer:
    """`settled` says that kubelet and the Node both have the plugins' current lists."""

    def __init__(
        self,
        cluster: NodeInformers,
        plugins: DevicePluginServers,
        supply: AdvertisedDevices,
        books: AllocationTracker,
        kubelet: PodResources,
        on_change: Callable[[], None],
    ) -> None:
        self.settled = False
        self.wake = Trigger()
        self._cluster = cluster
        self._plugins = plugins
        self._supply = supply
        self._books = books
        self._kubelet = kubelet
        self._on_change = on_change
        self._changes = 0
        self._written: object = None
        self._tainting = self._holding = False
        self._connected = self._kubelet_restarting = False
        self._zero_since: float | None = None

    def changed(self) -> None:
        """Call when a plugin's list or connection has changed, or what the supply counts."""
        self.settled = False
        self._changes += 1
        connected = any(plugin.connected for plugin in self._plugins.by_resource.values())
        self._kubelet_restarting |= self._connected and not connected
        self._connected = connected
        self.wake()

    async def run(self) -> None:
        first, slowest = _RETRY_SECONDS
        pause = first
        while True:
            changes = self._changes
            try:
                settled = await self._sync() and changes == self._changes
            except (KubeError, KubeletError) as error:
                settled = False
                log.debug("%s", error)
            if settled != self.settled:
                self.settled = settled
                self._on_change()
            if await self.wake.wait(None if settled else pause):
                pause = first
            elif (pause := min(2 * pause, slowest)) == slowest:
                for plugin in self._plugins.by_resource.values():
                    plugin.announce()

    async def _sync(self) -> bool:
        if not (node := self._cluster.node):
            return False
        await self._keep_taint(node, await self._kubelet_would_refuse() or self._tainting)
        plugins = {} if self._plugins.standing_back else self._plugins.by_resource
        # ListAndWatch has no acknowledgement, so kubelet is asked what it has.
        serving = not self._holding and any(p.connected for p in plugins.values())
        known = await self._kubelet.allocatable() if serving else {}
        capacity, allocatable, settled = {}, {}, True
        for name, plugin in plugins.items():
            healthy = {id for id, device in plugin.devices.items() if device.healthy}
            confirmed = known.get(name, set()) if plugin.connected else set()
            capacity[name] = str(len(plugin.devices))
            counted = [id for id in healthy & confirmed if (name, id) not in self._supply.uncounted]
            allocatable[name] = str(0 if self._holding else len(counted))
            settled &= self._holding or (plugin.connected and healthy == confirmed)
        status = (self._cluster.node or node).status
        if self._holding:
            offered = any(status.allocatable.get(name, "0") != "0" for name in allocatable)
            self._zero_since = None if offered else self._zero_since or time.monotonic()
        patch = {"status": {"capacity": capacity, "allocatable": allocatable}}
        shown = (
            capacity.items() <= status.capacity.items()
            and allocatable.items() <= status.allocatable.items()
        )
        # The cache may not have our last patch yet, so it alone cannot tell that none is needed.
        if capacity and (patch != self._written or not shown):
            await self._cluster.client.patch(
                kinds.NODE, self._cluster.name, patch, subresource="status"
            )
            self._written = patch
        return settled and not self._kubelet_restarting

    async def _kubelet_would_refuse(self) -> bool:
        """Whether a restarting kubelet would refuse a pod that is bound now.

        Kubelet reports its devices about a second before it first lists its pods. It admits that
        list against its checkpoint, and only afterwards frees the devices of pods that have ended.
        """
        if self._kubelet_restarting and (
            self._holding
            or self._plugins.standing_back
            or (self._connected and await self._books.kubelet_has_pods() and self._connected)
        ):
            self._kubelet_restarting = False
        return self._kubelet_restarting and self._books.checkpoint_has_ended_pods()

    async def _keep_taint(self, node: Node, wanted: bool) -> None:
        """This also lifts one that an agent left behind when it was killed."""
        if wanted != bool(taint_of(node, names.STOPPING_TAINT)):
            patch = taint_patch(node, names.STOPPING_TAINT, "" if wanted else None)
            await self._cluster.client.patch(kinds.NODE, self._cluster.name, patch)

    async def hold_off(self) -> None:
        """Take the plugins from kubelet once no pod is on its way to them, and none can be sent.

        The Node's count ends at zero, which is the truth once we have gone and needs no undoing.
        But kubelet admits by that count too, and forgives it only as long as no other pod ends at
        that moment. So a taint, which kubelet ignores, stops the flow first. It stays until kubelet
        has dropped the devices, because till then kubelet's tick restores the count.
        """
        self._tainting = True
        try:
            await self._until(self._tainted)
            await asyncio.sleep(_QUIET_SECONDS)
            await self._until(self._tainted)
            # If kubelet's tick restores the count, this wait starts over.
            self._holding = True
            await self._until(self._quiet)
            self._plugins.leave()
            await self._until_dropped()
            await asyncio.sleep(LINGER_SECONDS)
            await self._until(self._quiet)
        finally:
            self._tainting = False
            self.wake()
        await self._until(lambda: not self._tainted() and self._quiet())

    async def _until(self, holds: Callable[[], bool]) -> None:
        """Wait for a moment at which `holds`, and kubelet has admitted every pod that is bound."""
        self.wake()
        while not (holds() and not await self._pods_arriving() and holds()):
            await asyncio.sleep(0.05)

    async def _until_dropped(self) -> None:
        # A kubelet that is away reports nothing, and the next one starts with no devices.
        with contextlib.suppress(KubeletError):
            while any(map((await self._kubelet.allocatable()).get, self._plugins.by_resource)):
                await asyncio.sleep(0.05)

    def _tainted(self) -> bool:
        return bool((node := self._cluster.node) and taint_of(node, names.STOPPING_TAINT))

    def _quiet(self) -> bool:
        return time.monotonic() - (self._zero_since or float("inf")) >= _QUIET_SECONDS

    async def _pods_arriving(self) -> bool:
        fields = f"spec.nodeName={self._cluster.name},status.phase=Pending"
        return any(
            name in self._plugins.by_resource
            for pod in await self._cluster.client.list(kinds.POD, Pod, fields=fields)
            if not pod.status.start_time  # Kubelet sets it on admission.
            for container in (*pod.spec.init_containers, *pod.spec.containers)
            for name in container.resources.limits
        )
