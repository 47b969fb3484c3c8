"""The agent's pass: from the hardware and the policy to what kubelet and the cluster are told.

Each part has a loop of its own, and only those wait on the outside. The pass joins them up. It
never waits, so it sees one consistent moment, and it is safe to repeat.
"""

import asyncio
import logging
import time
from collections import Counter
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from gpuyard.agent import checkpoint, saved_layouts
from gpuyard.agent.actuate.cdi_hook import CdiHookInstaller, InstalledHook
from gpuyard.agent.actuate.injection import Injection, choose_mode
from gpuyard.agent.actuate.mig import MigManager
from gpuyard.agent.actuate.reboot import Reboot
from gpuyard.agent.actuate.validation import Validation
from gpuyard.agent.deviceplugin.advertised import AdvertisedDevices
from gpuyard.agent.deviceplugin.allocatable import LINGER_SECONDS, NodeAllocatableSyncer
from gpuyard.agent.deviceplugin.conflicts import OtherPlugins, foreign_holder
from gpuyard.agent.deviceplugin.server import DevicePluginServers
from gpuyard.agent.metrics import Metrics, View
from gpuyard.agent.observe import reported_faults
from gpuyard.agent.observe.allocations import AllocationTracker
from gpuyard.agent.observe.container_runtime import RuntimeObserver
from gpuyard.agent.observe.discovery import Discovery
from gpuyard.agent.observe.health import Health
from gpuyard.agent.observe.informers import NodeInformers
from gpuyard.agent.status import layout as progress
from gpuyard.agent.status import replica_shortfalls
from gpuyard.agent.status.conditions import node_status, not_validated
from gpuyard.agent.status.writer import StatusWriter
from gpuyard.agent.timings import Timings
from gpuyard.api import names
from gpuyard.api.extra_devices import ExtraDevices
from gpuyard.api.gpunode import DRIVER_READY, GpuNodeSpec, GpuNodeStatus
from gpuyard.api.policy import PolicySpec
from gpuyard.errors import GpuyardError
from gpuyard.host import reslice
from gpuyard.host.features import feature_labels, host_status, with_runtime
from gpuyard.host.root import Root
from gpuyard.host.scan import Scanner
from gpuyard.host.subscription import with_subscription
from gpuyard.kube.client import Client
from gpuyard.kube.errors import KubeError
from gpuyard.kubelet import directories
from gpuyard.kubelet.resources import PodResources
from gpuyard.model import problems
from gpuyard.model.devices import Device, advertised_devices
from gpuyard.model.hardware import Hardware, Problem
from gpuyard.model.physical_devices import is_named, physical_units
from gpuyard.model.problems import VALIDATING
from gpuyard.planner.node.desired import DesiredNodeConfig, desired_config
from gpuyard.runtime.trigger import Trigger

log = logging.getLogger(__name__)

# Well inside the pod's grace period of 30 s.
_HOLD_OFF_SECONDS = 20
# Longer than a scan in which every card hangs.
_STUCK_SECONDS = 600


class Settings(Struct, frozen=True, kw_only=True):
    node_name: str
    root: Root
    scratch: Path
    injection: str = "auto"
    driver_root: str | None = None
    kubelet_root: str | None = None


class Agent:
    def __init__(self, settings: Settings, client: Client) -> None:
        root, wake = settings.root, Trigger()
        self._settings = settings
        self._wake = wake
        self._status: GpuNodeStatus | None = None
        self._features, self._host = feature_labels(root), host_status(root)
        self._sockets = directories.find_from_pod(
            root.locate, "device-plugins", settings.kubelet_root
        )
        self._others = OtherPlugins(settings.node_name, self._sockets)
        self._prepared: tuple[Hardware, InstalledHook | None, ExtraDevices] | None = None
        self._started = self._stopped = False
        self._file = checkpoint.CheckpointFile(root)
        self._timings = Timings()

        search = partial(
            directories.find_from_pod, root.locate, "pod-resources", settings.kubelet_root
        )
        kubelet = PodResources(search(), search)
        self._scanner = Scanner(root, settings.scratch, settings.driver_root)
        self._state = checkpoint.load(root, {card.address for card in self._scanner.cards()})
        self._cluster = NodeInformers(client, settings.node_name, self._cluster_changed)
        self._books = AllocationTracker(self._cluster, kubelet, self._sockets, wake)
        self._discovery = Discovery(self._scanner, self._state, self._timings, wake)
        self._health = Health(self._scanner.nvml, self._discovery, self._books, self._state, wake)
        self._slicing = MigManager(self._scanner, self._discovery, wake)
        self._reboot = Reboot(root, self._state, self._file, wake)
        self._validation = Validation(self._scanner.nvml, self._books, self._state, wake)
        self._runtime = RuntimeObserver(root, self._cluster, wake)
        self._hook = CdiHookInstaller(root, wake)
        self._injection = Injection(root)
        self._requested_injection = settings.injection
        self._supply = AdvertisedDevices()
        self._plugins = DevicePluginServers(
            self._sockets, self._injection, self._supply, self._books, self._plugins_changed
        )
        self._capacity = NodeAllocatableSyncer(
            self._cluster, self._plugins, self._supply, self._books, kubelet, wake
        )
        self._publisher = StatusWriter(self._cluster)
        self.metrics = Metrics(self._scanner.nvml, root, settings.node_name, self._view)

    async def run(self) -> None:
        """Until cancelled. Call `stop_serving` first, or pods on their way here will fail."""
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._cluster.run())
            await self._cluster.synced_or_away()
            await self._runtime.refresh()
            if not self._mind_others() and self._state.cards and self._runtime.status.cdi == "on":
                self._hook.request()  # After a restart, it is tested while the GPUs are scanned.
            tasks.create_task(self._plugins.run())
            for part in (
                self._discovery,
                self._runtime,
                self._hook,
                self._books,
                self._health,
                self._slicing,
                self._reboot,
                self._validation,
                self._capacity,
                self._publisher,
                self.metrics,
            ):
                tasks.create_task(part.run())
            while True:
                timed = self._supply.leaving or self._supply.withdrawals or self._others.awaited
                await self._wake.wait(1 if timed else None)
                if self._discovery.hardware and not self._stopped:
                    with self._timings.of("pass"):
                        self._pass(self._discovery.hardware)

    async def stop_serving(self) -> None:
        """Hold new pods off, let kubelet admit those already bound, and only then leave it."""
        self._stopped = True
        self._slicing.stop()
        connected = any(plugin.connected for plugin in self._plugins.by_resource.values())
        if not connected or self._plugins.standing_back:
            return
        try:
            async with asyncio.timeout(_HOLD_OFF_SECONDS):
                await self._capacity.hold_off()
        except (TimeoutError, KubeError) as error:
            log.warning("Could not hold new pods off: %s", str(error) or "it took too long.")
            self._plugins.leave()
            await asyncio.sleep(LINGER_SECONDS)

    async def close(self) -> None:
        """After `run`: NVML's child must end while there is still a loop to hear of it."""
        await reslice.release(self._scanner.nvml)

    def not_alive(self) -> str:
        silence = time.monotonic() - self._discovery.last_scan
        return f"No scan has ended for {silence:.0f} s." if silence > _STUCK_SECONDS else ""

    def not_ready(self) -> str:
        """An agent that serves some cards is ready, as an upgrade deletes an unready one first."""
        if not self._status:
            return "Looking for GPUs."
        if self._plugins.standing_back:
            return ""
        serves = any(self._status.resources.values())
        for condition in self._status.conditions:
            if condition.type == DRIVER_READY and condition.status != "True" and not serves:
                return condition.message
        checking = any(gpu.reason == VALIDATING.reason for gpu in self._status.gpus)
        wait = self._unserved() or (VALIDATING if checking else None)
        # After the start, checks and new device lists are part of the ordinary work.
        self._started |= wait is None
        return wait.message if wait and not (wait.transient and self._started) else ""

    def _view(self) -> View:
        gpus = self._status.gpus if self._status else ()
        return View(
            hardware=self._discovery.hardware,
            holders=None if self._books.holders is None else self._books.workloads(),
            layout=self._status.layout if self._status else None,
            healthy={
                gpu.uuid: gpu.state != "Unusable" and not gpu.fault for gpu in gpus if gpu.uuid
            },
            xids=self._health.xids,
            last_xid=self._health.last_xid,
            pod_uids={pod.metadata.uid: pod.key for pod in self._cluster.pods.values()},
            timings=self._timings.totals,
        )

    def _cluster_changed(self, _: str) -> None:
        for wake in (self._wake, self._books.wake, self._capacity.wake, self._publisher.wake):
            wake()

    def _plugins_changed(self) -> None:
        self._capacity.changed()
        self._wake()

    def _pass(self, seen: Hardware) -> None:
        if not seen.cards:
            self._publisher.want({names.NO_GPU_LABEL: self._state.boot_id}, None)
            return
        hardware = seen
        if (why := self._mind_others()) and why != seen.problem:
            # The controller swaps the driver on that word, so discovery has to give it.
            hardware = seen.failed(problems.RELEASING if why == problems.RELEASED else why)
        intent = saved_layouts.review(hardware, self._decide(hardware), self._state)
        spec, workloads = intent.policy.spec, self._books.workloads()
        hardware = self._prepare(hardware, spec)
        hardware = self._health.review(hardware, self._state.spec)

        doomed = self._slicing.review(
            hardware, intent.wanted, {each.uuid for each in workloads}, self._supply.in_service
        )
        self._reboot.review(
            self._slicing.jobs.values(),
            spec.mig.reboot and self._books.idle(),
            observed=not (intent.layout_error or any(card.problem for card in seen.cards)),
        )
        excluded = {u.uuid for u in physical_units(hardware) if is_named(u.gpu, spec.exclude)}
        hardware = self._validation.review(hardware, doomed | excluded)
        offered = advertised_devices(hardware, spec, doomed)

        if not (self._plugins.standing_back or self._hook.pending):
            self._serve(hardware, () if self._reboot.wanted else offered.devices)
        # Before kubelet hears of anything, so that no later agent checks a device that is out.
        self._file.save(self._state)

        self._status = status = self._report(hardware, intent)
        labels = self._features | offered.labels
        if status.layout:
            labels[names.LAYOUT_STATE_LABEL] = status.layout.state
        if not self._plugins.standing_back and self._books.holders is not None:
            self._publisher.tell_pods(replica_shortfalls.shortfalls(workloads))
        self._publisher.want(None if self._plugins.standing_back else labels, status)

    def _mind_others(self) -> Problem | None:
        """Why the GPUs are not ours to touch, if they are not."""
        node = self._cluster.node
        labels = node.metadata.labels if node else {}
        other = self._others.find(labels, self._cluster.live_pods(), time.monotonic())
        other = other or foreign_holder(self._books.workloads())
        if self._cluster.synced:
            gpu_node = self._cluster.gpu_node
            self._state.spec = gpu_node.spec if gpu_node else GpuNodeSpec()
            reported_faults.recover(self._state, gpu_node)
        why = other or (problems.RELEASED if self._state.spec.hands_off else None)
        self._plugins.stand_back(other is not None)
        self._discovery.hands_off(why)
        return why

    def _decide(self, hardware: Hardware) -> DesiredNodeConfig:
        remembered, node = self._state, self._cluster.node
        if not (self._cluster.synced and node):
            policy = remembered.policy
            labels = {**policy.spec.node_selector, names.LAYOUT_LABEL: remembered.layout}
            return desired_config(hardware, [policy], labels, remembered.spec.on_demand, policy)
        # A policy may select on labels that this very pass is the first to write.
        labels = node.metadata.labels | self._features | advertised_devices(hardware).labels
        policies = [each.read() for each in self._cluster.policies.values()]
        intent = desired_config(
            hardware, policies, labels, remembered.spec.on_demand, remembered.policy
        )
        remembered.policy, remembered.layout = intent.policy, intent.layout
        return intent

    def _prepare(self, hardware: Hardware, spec: PolicySpec) -> Hardware:
        injection, extra = spec.injection, spec.extra_devices
        self._injection.runtime = self._runtime.status.name
        self._requested_injection = self._settings.injection if injection == "auto" else injection
        self._injection.mode = choose_mode(self._requested_injection, self._runtime.status.cdi)
        self._plugins.links = self._discovery.links
        if not self._scanner.files or hardware.problem:
            return hardware
        if self._injection.mode == "cdi":
            self._hook.request()
        # Until the hook is tested, containers start by the spec that the last agent wrote.
        hook, prepared = self._hook.outcome, self._prepared
        current = prepared and prepared[0] is hardware and prepared[1:] == (hook, extra)
        if not (current or self._hook.pending):
            try:
                self._injection.prepare(self._scanner.files, hardware.cards, hook, extra)
            except (OSError, GpuyardError) as error:
                return hardware.failed(problems.not_prepared(error))
            self._prepared = hardware, hook, extra
        return hardware

    def _serve(self, hardware: Hardware, target: Sequence[Device]) -> None:
        supply, demand = self._supply, self._books.demand()
        sound = {unit.uuid for unit in physical_units(hardware) if unit.healthy}
        sound |= {card.gpu.uuid for card in hardware.cards if card.gpu and not card.problem}
        uncounted = supply.uncounted
        supply.update(target, sound, demand, settled=self._capacity.settled)
        self._plugins.serve(supply.served.values())
        if supply.uncounted != uncounted:
            self._capacity.changed()
        if demand:
            self._slicing.proceed(supply.in_service)
        published = self._cluster.gpu_node.status.layout if self._cluster.gpu_node else None
        if not supply.in_service and published and published.state == "rebooting":
            self._reboot.proceed()

    def _report(self, hardware: Hardware, intent: DesiredNodeConfig) -> GpuNodeStatus:
        workloads, unserved = self._books.workloads(), self._unserved()
        changing = progress.supply_wait(self._supply)
        unproven = next(iter(not_validated(hardware.cards)), None)
        waiting = hardware.problem or unproven or unserved
        gpu_node = self._cluster.gpu_node
        layout = progress.layout_status(
            intent,
            self._slicing.jobs.values(),
            workloads,
            waiting=changing or (waiting.message if waiting else ""),
            rebooting=self._reboot.wanted,
            generation=gpu_node.metadata.generation if gpu_node else 0,
            before=self._status.layout if self._status and not hardware.problem else None,
        )
        if changing or self._slicing.jobs:
            cause = (layout and layout.message) or changing
            unserved = unserved or Problem(
                "Changing", cause or "Slices are being cut.", transient=True
            )
        served = Counter[str]()
        for device in self._supply.served.values():
            served[device.resource] += device.healthy
        proofs, verdicts = self._state.proofs, self._health.signals
        host = with_runtime(self._host, self._runtime.status)
        return replace(
            node_status(hardware, intent, proofs, verdicts, workloads, unserved),
            host=replace(
                with_subscription(host, self._settings.root), cdi_hook=self._hook.status()
            ),
            layout=layout,
            resources={} if self._plugins.standing_back else dict(served),
            withdrawals=self._supply.withdrawals,
            injection=self._injection.mode,
            requested_injection=self._requested_injection,
        )

    def _unserved(self) -> Problem | None:
        troubles = [plugin.trouble for plugin in self._plugins.by_resource.values()]
        if self._books.holders is None:
            troubles.append(self._books.trouble)
        if trouble := next(filter(None, troubles), None):
            return Problem("KubeletUnreachable", trouble)
        if self._capacity.settled and not self._hook.pending:
            return None
        return Problem("Registering", "Kubelet has not confirmed the devices yet.", transient=True)
