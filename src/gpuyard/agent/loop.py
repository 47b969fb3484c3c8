"""The agent's pass: from the hardware to what kubelet and the cluster are told.

Discovery, validation, each plugin, capacity and publishing have loops of their own, and only they
wait on the outside. The pass joins them up, and is safe to repeat.
"""

import asyncio
import logging
import time
from pathlib import Path

from msgspec import Struct

from gpuyard.agent import state
from gpuyard.agent.capacity import Capacity
from gpuyard.agent.discovery import Discovery
from gpuyard.agent.injection import Injection, choose_mode
from gpuyard.agent.publisher import Publisher
from gpuyard.agent.status import node_status
from gpuyard.agent.validation import VALIDATING, Validation
from gpuyard.agent.wake import Wake
from gpuyard.api import names
from gpuyard.api.gpunode import DRIVER_READY, GpuNodeStatus
from gpuyard.host.features import feature_labels
from gpuyard.host.root import Root
from gpuyard.host.scan import Scanner
from gpuyard.kube import kinds
from gpuyard.kube.cache import Cache
from gpuyard.kube.client import Client
from gpuyard.kube.errors import KubeError
from gpuyard.kube.objects import Node
from gpuyard.kubelet import directories
from gpuyard.kubelet.plugin import DevicePlugin
from gpuyard.kubelet.resources import PodResources
from gpuyard.model import problems
from gpuyard.model.hardware import Hardware, Problem
from gpuyard.model.offer import Offer, offer

log = logging.getLogger(__name__)

# Well inside the pod's grace period of 30 s.
_HOLD_OFF_SECONDS = 20
# Time to correct a report that kubelet began just before the plugins stopped.
_LINGER_SECONDS = 0.3
# Longer than a scan in which every card hangs.
_STUCK_SECONDS = 600


class Settings(Struct, frozen=True, kw_only=True):
    node_name: str
    root: Root
    scratch: Path
    injection: str = "auto"
    driver_root: str | None = None


class Agent:
    def __init__(self, settings: Settings, client: Client) -> None:
        name, root = settings.node_name, settings.root
        self._settings = settings
        self._wake = Wake()
        self._status: GpuNodeStatus | None = None
        self._features = feature_labels(root)
        self._plugin_directory = directories.find(root.locate, "device-plugins")
        self._plugins: dict[str, DevicePlugin] = {}
        self._serving: list[asyncio.Task[None]] = []
        self._stopped = False

        kubelet = PodResources(directories.find(root.locate, "pod-resources"))
        self._scanner = Scanner(root, settings.scratch, settings.driver_root)
        self._state = state.load(root, {card.address for card in self._scanner.cards()})
        self._nodes = Cache(
            client, kinds.NODE, Node, fields=f"metadata.name={name}", on_change=self._node_changed
        )
        self._discovery = Discovery(self._scanner, self._state, self._wake)
        self._validation = Validation(self._scanner.nvml, kubelet, self._state, self._wake)
        self._injection = Injection(root)
        self._capacity = Capacity(client, name, self._nodes, self._plugins, kubelet, self._wake)
        self._publisher = Publisher(client, name, self._nodes)

    async def run(self) -> None:
        """Until cancelled. Call `stop_serving` first, or pods on their way here will fail."""
        async with asyncio.TaskGroup() as self._tasks:
            for part in (
                self._discovery,
                self._nodes,
                self._validation,
                self._capacity,
                self._publisher.gpu_nodes,
                self._publisher,
            ):
                self._tasks.create_task(part.run())
            while True:
                await self._wake.wait()
                if self._discovery.hardware and not self._stopped:
                    self._pass(self._discovery.hardware)

    async def stop_serving(self) -> None:
        """Hold new pods off, let kubelet admit those already bound, and only then leave it."""
        self._stopped = True
        if not any(plugin.connected for plugin in self._plugins.values()):
            return
        try:
            async with asyncio.timeout(_HOLD_OFF_SECONDS):
                await self._capacity.hold_off()
        except (TimeoutError, KubeError) as error:
            log.warning("Could not hold new pods off: %s", str(error) or "it took too long.")
        for task in self._serving:
            task.cancel()
        await asyncio.sleep(_LINGER_SECONDS)

    def not_alive(self) -> str:
        silence = time.monotonic() - self._discovery.last_scan
        return f"No scan has ended for {silence:.0f} s." if silence > _STUCK_SECONDS else ""

    def not_ready(self) -> str:
        """One failed card leaves the agent ready: it still serves the rest, and may be replaced."""
        if not self._status:
            return "Looking for GPUs."
        for condition in self._status.conditions:
            if condition.type == DRIVER_READY and condition.status != "True":
                return condition.message
        if any(gpu.reason == VALIDATING.reason for gpu in self._status.gpus):
            return VALIDATING.message
        unserved = self._unserved()
        return unserved.message if unserved else ""

    def _node_changed(self, _: str) -> None:
        self._wake()
        self._capacity.wake()
        self._publisher.wake()

    def _pass(self, hardware: Hardware) -> None:
        if not hardware.cards:
            self._publisher.want({names.NO_GPU_LABEL: self._state.boot_id}, None)
            return
        hardware = self._prepare(self._validation.review(hardware))
        offered = offer(hardware)
        # Saved first, so that no later agent checks a GPU that may have been handed out.
        state.save(self._settings.root, self._state)
        self._serve(offered)
        self._status = node_status(
            hardware, offered, self._state.proofs, self._injection.mode, self._unserved()
        )
        self._publisher.want(self._features | offered.labels, self._status)

    def _prepare(self, hardware: Hardware) -> Hardware:
        node = self._nodes.get(self._settings.node_name)
        runtime = node.status.node_info.container_runtime_version if node else ""
        self._injection.mode = choose_mode(self._settings.injection, runtime)
        self._injection.links = self._discovery.links
        if self._scanner.files and not hardware.problem:
            try:
                self._injection.prepare(self._scanner.files, offer(hardware).devices)
            except OSError as error:
                return hardware.failed(problems.not_writable(error))
        return hardware

    def _serve(self, offered: Offer) -> None:
        for resource in offered.resources.keys() - self._plugins.keys():
            plugin = DevicePlugin(
                self._plugin_directory, resource, self._injection, self._plugin_changed
            )
            self._plugins[resource] = plugin
            self._serving.append(self._tasks.create_task(plugin.run()))
        for resource, plugin in self._plugins.items():
            plugin.offer(offered.resources.get(resource, ()))

    def _plugin_changed(self) -> None:
        self._capacity.changed()
        self._wake()

    def _unserved(self) -> Problem | None:
        for plugin in self._plugins.values():
            if plugin.trouble:
                return Problem("KubeletUnreachable", plugin.trouble)
        if self._capacity.settled:
            return None
        return Problem("Registering", "Kubelet has not confirmed the devices yet.", passing=True)
