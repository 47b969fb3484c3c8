"""The DeviceBackend that advertises GPUs through kubelet's device plugin API."""

import asyncio
import logging
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial

from gpuyard.agent.backend import BackendState, DeviceList
from gpuyard.agent.deviceplugin.advertised import AdvertisedDevices
from gpuyard.agent.deviceplugin.allocatable import LINGER_SECONDS, NodeAllocatableSyncer
from gpuyard.agent.deviceplugin.allocations import AllocationTracker
from gpuyard.agent.deviceplugin.conflicts import OtherPlugins, SocketWatcher, foreign_allocation
from gpuyard.agent.deviceplugin.responses import Responses
from gpuyard.agent.deviceplugin.server import DevicePluginServers
from gpuyard.agent.deviceplugin.unused_sizes import UnusedSizeCollector
from gpuyard.agent.observe.informers import NodeInformers
from gpuyard.agent.status.events import NodeEvent
from gpuyard.api.gpunode import NODE_UPDATE_FAILED
from gpuyard.api.withdrawal import WITHDRAWAL_BLOCKED
from gpuyard.host.root import Root
from gpuyard.kube.errors import KubeError
from gpuyard.kubelet import directories
from gpuyard.kubelet.resources import PodResources
from gpuyard.model.allocations import DeviceAllocation
from gpuyard.model.hardware import Problem
from gpuyard.runtime.clock import Clock
from gpuyard.runtime.trigger import Trigger

log = logging.getLogger(__name__)

# Well inside the pod's grace period of 30 s.
_SHUTDOWN_SECONDS = 20
# Between reconciles while a withdrawal, or the wait for another plugin, depends on the time.
_POLL_SECONDS = 1


class DevicePluginBackend:
    """Joins the plugin servers, the withdrawal of devices, and the Node's allocatable count.

    `DeviceBackend` documents the public methods.
    """

    def __init__(
        self,
        root: Root,
        kubelet_root: str | None,
        cluster: NodeInformers,
        responses: Responses,
        clock: Clock,
        on_change: Callable[[], None],
    ) -> None:
        directory = directories.find_from_pod(root.locate, "device-plugins", kubelet_root)
        search = partial(directories.find_from_pod, root.locate, "pod-resources", kubelet_root)
        kubelet = PodResources(search(), search)
        self._cluster = cluster
        self._clock = clock
        self._on_change = on_change
        self._published: DeviceList | None = None
        self._reconciled = Trigger()
        self._other_plugins = OtherPlugins(cluster.name)
        registry = directories.find_registry(root.locate, kubelet_root)
        self._other_sockets = SocketWatcher(directory, registry, on_change)
        self._advertised = AdvertisedDevices(clock)
        self._tracker = AllocationTracker(
            cluster, kubelet, directory, on_change, lambda: self._servers.resend_one_list()
        )
        self._servers: DevicePluginServers = DevicePluginServers(
            directory, responses, self._advertised, self._tracker, self._plugins_changed
        )
        self._syncer = NodeAllocatableSyncer(
            cluster, self._servers, self._advertised, self._tracker, kubelet, clock, on_change
        )
        self._unused_sizes = UnusedSizeCollector(directory, cluster, self._servers, clock)

    async def start(self) -> None:
        await self._other_sockets.refresh()

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            for part in (self._servers, self._tracker, self._syncer, self._other_sockets):
                tasks.create_task(part.run())
            tasks.create_task(self._unused_sizes.run())
            while True:
                advertised = self._advertised
                timed = advertised.leaving or advertised.withdrawals or self._other_plugins.awaited
                if not await self._reconciled.wait(_POLL_SECONDS if timed else None):
                    self._on_change()

    def cluster_changed(self) -> None:
        for part in (self._tracker, self._syncer, self._other_sockets):
            part.wake()

    def observe(self) -> BackendState:
        self._reconciled()
        resources = Counter[str]()
        for device in self._advertised.listed.values():
            resources[device.resource] += device.healthy
        error = self._tracker.checkpoint_error
        overdue = self._advertised.overdue_withdrawal()
        warnings = {"KubeletCheckpointUnreadable": error, WITHDRAWAL_BLOCKED: overdue}
        return BackendState(
            conflict=self._find_conflict(),
            allocations=self.allocations(),
            published=self._published,
            resources=dict(resources),
            in_service=self._advertised.in_service,
            withdrawals=self._advertised.withdrawals,
            waiting_for=self._advertised.waiting_for(),
            overdue_withdrawal=overdue,
            settled=self._syncer.settled,
            problem=self._find_problem(),
            events=tuple(
                NodeEvent(True, reason, text) for reason, text in warnings.items() if text
            ),
        )

    def allocations(self) -> Sequence[DeviceAllocation] | None:
        known = self._tracker.allocations
        return None if known is None else tuple(a for a in known if not a.is_placeholder)

    def publish(self, devices: DeviceList) -> None:
        advertised, before = self._advertised, self._progress()
        uncounted, usage = advertised.uncounted, self._tracker.usage()
        self._published, self._servers.links = devices, devices.links
        advertised.update(
            devices.devices,
            devices.healthy_uuids,
            usage,
            settled=self._syncer.settled,
            scheduler_may_lag=self._cluster.scheduler_may_lag,
        )
        self._servers.advertise(advertised.listed.values())
        if advertised.uncounted != uncounted:
            self._syncer.mark_changed()
        if self._progress() != before:
            self._on_change()

    def set_paused(self, paused: bool) -> None:
        self._servers.set_paused(paused)

    async def shut_down(self) -> None:
        if not self._servers.any_connected or self._servers.paused:
            return
        try:
            async with asyncio.timeout(_SHUTDOWN_SECONDS):
                await self._syncer.shut_down_gracefully()
        except (TimeoutError, KubeError) as error:
            cause = str(error) or "it took too long."
            log.warning("Could not keep new pods off the node before stopping: %s", cause)
            self._servers.disconnect()
            await asyncio.sleep(LINGER_SECONDS)

    def _progress(self) -> tuple[object, ...]:
        """Returns the parts of the state that `publish` can change."""
        state = self._advertised
        parts = state.in_service, state.withdrawals, state.waiting_for(), state.uncounted
        return self._published, *parts

    def _find_conflict(self) -> Problem | None:
        node = self._cluster.node
        other_plugin = self._other_plugins.detect(
            node.metadata.labels if node else {},
            self._cluster.live_pods(),
            self._other_sockets.listening,
            self._clock.monotonic(),
        )
        return other_plugin or foreign_allocation(self.allocations() or ())

    def _find_problem(self) -> Problem | None:
        errors = [plugin.error for plugin in self._servers.by_resource.values()]
        if error := next(filter(None, (*errors, self._tracker.kubelet_error)), None):
            return Problem("KubeletUnreachable", error)
        if error := self._syncer.api_error:
            # Transient, so that an outage of the API server does not make every agent unready.
            return Problem(NODE_UPDATE_FAILED, error, transient=True)
        return None

    def _plugins_changed(self) -> None:
        self._syncer.mark_changed()
        self._on_change()
