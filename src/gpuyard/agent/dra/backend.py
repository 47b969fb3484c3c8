"""The DeviceBackend that offers GPUs to claims, as the DRA driver `gpu.nvidia.com`."""

import asyncio
import logging
from collections.abc import Callable, Sequence

from gpuyard.agent.actuate.injection import Injection
from gpuyard.agent.backend import BackendState, DeviceList
from gpuyard.agent.deviceplugin.conflicts import OtherPlugins, SocketWatcher, is_dra_socket
from gpuyard.agent.dra import holders
from gpuyard.agent.dra.claims import ClaimTracker
from gpuyard.agent.dra.gpus import GpuChanger
from gpuyard.agent.dra.handler import KubeletHandler
from gpuyard.agent.dra.janitor import Janitor
from gpuyard.agent.dra.offers import Offers
from gpuyard.agent.dra.preparer import ClaimPreparer
from gpuyard.agent.dra.publisher import SlicePublisher
from gpuyard.agent.dra.records import StateFile
from gpuyard.agent.mps.manager import MpsManager
from gpuyard.agent.observe.discovery import Discovery
from gpuyard.agent.observe.informers import NodeInformers
from gpuyard.agent.status.events import NodeEvent
from gpuyard.api.gpunode import NODE_UPDATE_FAILED
from gpuyard.errors import GpuyardError
from gpuyard.host.nvml.client import Nvml
from gpuyard.host.root import Root
from gpuyard.kube import dra_features
from gpuyard.kubelet import directories
from gpuyard.kubelet.dra_plugin import DraPlugin
from gpuyard.model.allocations import DeviceAllocation
from gpuyard.model.dra_devices import DraDevice
from gpuyard.model.hardware import Problem
from gpuyard.model.resource_slices import resource_slices
from gpuyard.runtime.backoff import Backoff
from gpuyard.runtime.clock import Clock
from gpuyard.runtime.polling import poll_until
from gpuyard.runtime.trigger import Trigger

log = logging.getLogger(__name__)

# Between steps while a withdrawal, or the wait for another plugin, depends on the time.
_POLL_SECONDS = 0.5
# A cluster's upgrade brings features, and moves the counters.
_PROBE_SECONDS = 300
_PROBE_BACKOFF = Backoff(1.0, 30.0)


class DraBackend:
    """Joins the plugin that kubelet calls, the prepared claims, and the node's ResourceSlices.

    `DeviceBackend` documents most of the public methods.
    """

    def __init__(
        self,
        root: Root,
        kubelet_root: str | None,
        cluster: NodeInformers,
        injection: Injection,
        mps: MpsManager,
        nvml: Nvml,
        discovery: Discovery,
        clock: Clock,
        on_change: Callable[[], None],
    ) -> None:
        plugins = directories.find_from_pod(root.locate, "device-plugins", kubelet_root)
        registry = directories.find_registry(root.locate, kubelet_root)
        self._cluster, self._clock, self._on_change = cluster, clock, on_change
        self._wake, self._probe_now = Trigger(), Trigger()
        self._file = file = StateFile(root)
        # None until the state file is on disk, which must come before the first ResourceSlice.
        self._features = file.state.features
        self._published: DeviceList | None = None
        self._paused = self._retiring = False
        self._probe_error = self._cdi_error = ""
        self._registrations = 0
        self._last_state: BackendState | None = None
        self._slices_of: object = None
        self._health: object = None
        self._offers = offers = Offers()
        self._other_plugins = OtherPlugins(cluster.name)
        self._other_sockets = SocketWatcher(plugins, registry, on_change)
        self._tracker = tracker = ClaimTracker(cluster, self._wake)
        self._publisher = SlicePublisher(cluster, self._wake, self._probe_now)
        changer = GpuChanger(root, nvml, discovery, file, self._claimed)
        kubelet_state = registry.with_name(directories.DRA_CHECKPOINT)
        self._preparer = preparer = ClaimPreparer(
            root, kubelet_state, file, offers, tracker, changer, injection, mps, self._wake
        )
        self._handler = KubeletHandler(cluster, tracker, preparer, clock, self._wake)
        self._plugin = DraPlugin(registry, self._handler, self._wake)
        self._janitor = Janitor(
            cluster, plugins, kubelet_state, file, tracker, preparer, changer, nvml, clock
        )

    async def start(self) -> None:
        await self._other_sockets.refresh()
        self._paused = self._find_conflict() is not None

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            for part in (
                self._handler,
                self._plugin,
                self._tracker,
                self._publisher,
                self._publisher.informer,
                self._janitor,
                self._other_sockets,
            ):
                tasks.create_task(part.run())
            tasks.create_task(self._probe_forever())
            self._tracker.wake()
            while True:
                self._step()
                timed = self._offers.timed or self._other_plugins.awaited
                await self._wake.wait(_POLL_SECONDS if timed else None)

    def cluster_changed(self) -> None:
        for wake in (self._tracker.wake, self._other_sockets.wake, self._wake):
            wake()

    def observe(self) -> BackendState:
        offers = self._offers
        return BackendState(
            allocation="dra",
            dra_features=self._features,
            dra_devices=sum(not device.problem for device in offers.published),
            conflict=self._find_conflict(),
            allocations=self.allocations(),
            published=self._published,
            in_service=self._in_service(),
            waiting_for=self._waiting_for(),
            settled=bool(self._features and self._plugin.registrations and self._publisher.settled),
            problem=self._find_problem(),
            events=(*self._handler.events(), *self._leftover_event()),
        )

    def allocations(self) -> Sequence[DeviceAllocation] | None:
        if not (self._tracker.synced and self._preparer.offer):
            return None
        return holders.allocations(self._preparer.held(), self._tracker.claims())

    def publish(self, devices: DeviceList) -> None:
        self._published, self._preparer.offer = devices, devices.dra
        self._step()

    def set_paused(self, paused: bool) -> None:
        if paused != self._paused:
            self._paused = paused
            self._wake()

    async def shut_down(self) -> None:
        """Leaves the ResourceSlices, since a pod only waits while no agent prepares its claim."""

    def users(self) -> list[str]:
        """Returns the pods that have a claim on the node, whether or not that is prepared."""
        claims = (*self._file.prepared(), *self._preparer.reserved.values())
        named = {each.pod.key for each in self._tracker.claims()}
        return sorted(named.union(*(claim.pods or [claim.key] for claim in claims)))

    async def retire(self) -> bool:
        """Withdraws every device and undoes every change, unless a claim comes first.

        Returns whether the node is free for another backend. If not, this one serves on.
        """

        async def decided() -> bool:
            withdrawn = (
                self._publisher.settled and self._tracker.complete and not self._offers.timed
            )
            return withdrawn or bool(self.users())

        if self.users():
            return False
        self._retiring = True
        self._step()
        await poll_until(decided, timeout=None, interval=_POLL_SECONDS)
        if not self.users():
            await self._janitor.restore_gpus(at_once=True)
        if self.users():
            self._retiring = False
            self._step()
            return False
        self._file.remove()
        return True

    def _step(self) -> None:
        """Brings the plugin and the ResourceSlices up to date. It never waits."""
        preparer, offers, offer = self._preparer, self._offers, self._preparer.offer
        # Kubelet would call either of two plugins with one name. Beside a device plugin, this one
        # stays for as long as it has claims to unprepare.
        rival = any(map(is_dra_socket, self._other_sockets.listening))
        self._plugin.set_enabled(not (rival or (self._paused and not self._file.prepared())))
        if self._plugin.registrations > self._registrations:
            self._handler.note_registration()
        self._registrations = self._plugin.registrations
        preparer.obstacle = self._find_obstacle()
        if self._paused:
            offers.update((), ())
            self._slices_of = None
            self._publisher.set_desired((), keep_foreign=True)
        elif offer and self._features and self._tracker.synced and self._registrations:
            withheld = self._retiring or bool(preparer.obstacle)
            held = (e.device for claim in preparer.held() for e in claim.devices if not e.admin)
            offers.update(() if withheld else offer.devices, held)
            if (inputs := (offer.hardware, offers.published, self._features)) != self._slices_of:
                self._slices_of = inputs
                self._publisher.set_desired(resource_slices(self._cluster.name, *inputs))
        current = self._tracker.complete and not self._cluster.scheduler_may_lag
        settled = self._publisher.settled and current
        lingering = len(offers.lingering)
        offers.expire(self._clock.monotonic(), self._unprepared(), settled=settled)
        if len(offers.lingering) != lingering:
            self._wake()
        self._report()

    def _report(self) -> None:
        """Tells the claims that wait, kubelet, containerd and the reconcile what has changed."""
        try:
            self._preparer.write_cdi()
            self._cdi_error = ""
        except GpuyardError as error:
            self._cdi_error = str(error)
        health = [(each.device.device_name, each.health) for each in self._handler.health()]
        if health != self._health:
            self._health = health
            self._plugin.report_health()
        self._preparer.notify()
        self._handler.wake()
        if (state := self.observe()) != self._last_state:
            self._last_state = state
            self._on_change()

    def _unprepared(self) -> set[str]:
        """Returns the names of the devices that are allocated to bound pods, and not prepared."""
        done = {claim.uid for claim in self._preparer.held()} | self._preparer.released
        bound = (
            e for claim in self._tracker.claims() if claim.uid not in done for e in claim.devices
        )
        reserved = (e for claim in self._preparer.reserved.values() for e in claim.devices)
        return {e.device for e in bound if not e.admin_access} | {e.device.name for e in reserved}

    def _claimed(self, gpu_uuid: str) -> list[DraDevice]:
        """Returns the devices of a GPU that must not be removed."""
        offers, claims = self._offers, (*self._preparer.held(), *self._preparer.reserved.values())
        held = (each.device for claim in claims for each in claim.devices if not each.admin)
        allocated = filter(None, map(offers.device, self._unprepared()))
        fixed = (each for each in offers.published if each.shape and not each.on_demand)
        return [each for each in (*held, *allocated, *fixed) if each.gpu_uuid == gpu_uuid]

    def _in_service(self) -> frozenset[str]:
        offers, offer = self._offers, self._preparer.offer
        reserved = (e.device for claim in self._preparer.reserved.values() for e in claim.devices)
        devices = (*offers.published, *offers.lingering.values(), *reserved)
        uuids = {device.uuid for device in devices}
        whole_cards = {device.gpu_uuid for device in devices if device.on_demand}
        found: set[str] = set()
        for card in offer.hardware.cards if offer else ():
            if card.gpu and not card.problem:
                own = {card.gpu.uuid, *card.gpu.slice_uuids}
                found |= own if offers.starting or card.gpu.uuid in whole_cards else own & uuids
        return frozenset(found)

    def _find_obstacle(self) -> str:
        """Returns why no claim may be prepared now, and nothing offered."""
        if conflict := self._find_conflict():
            return conflict.message
        if not (self._preparer.offer and self._tracker.synced):
            return "The agent is starting."
        if pods := self._cluster.device_plugin_pods():
            return f"The GPUs are offered to claims once {', '.join(pods)} has ended."
        return self._preparer.offer.refusal

    def _waiting_for(self) -> str:
        if self._retiring or self._offers.lingering:
            return "Devices are being withdrawn from the node's ResourceSlices."
        if self._offers.deferred:
            return f"The new devices are offered once {', '.join(self.users())} has ended."
        return self._preparer.obstacle if self._cluster.device_plugin_pods() else ""

    def _find_conflict(self) -> Problem | None:
        node = self._cluster.node
        return self._other_plugins.detect(
            node.metadata.labels if node else {},
            self._cluster.live_pods(),
            self._other_sockets.listening,
            self._clock.monotonic(),
        )

    def _find_problem(self) -> Problem | None:
        if self._plugin.error:
            return Problem("KubeletUnreachable", self._plugin.error)
        errors = self._publisher.error, self._tracker.error, self._probe_error, self._cdi_error
        if error := next(filter(None, errors), None):
            # Transient, so that an outage of the API server does not make every agent unready.
            return Problem(NODE_UPDATE_FAILED, error, transient=True)
        return None

    def _leftover_event(self) -> list[NodeEvent]:
        wanted = self._features and self._features.extended_resources
        if not (wanted and (leftover := self._janitor.leftover_resources())):
            return []
        message = (
            f"The Node still lists {', '.join(sorted(leftover))} from the device plugin. Claims "
            "work now. On Kubernetes 1.34, pods that request those resources are scheduled here "
            "once kubelet has forgotten the plugin, in about five minutes."
        )
        return [NodeEvent(False, "ExtendedResourcesWaiting", message)]

    async def _probe_forever(self) -> None:
        delay = None
        while True:
            try:
                features = await dra_features.probe(self._cluster.client, self._cluster.name)
                if not features:
                    raise GpuyardError("The cluster no longer serves resource.k8s.io/v1.")
                if features != self._features and not self._retiring:
                    self._file.state.features = features
                    self._file.save(fsync=True)
                    self._features = features
                    log.info("The cluster's DRA has %s", features)
                self._probe_error, delay = "", None
            except GpuyardError as error:
                self._probe_error, delay = str(error), _PROBE_BACKOFF.after(delay)
            self._wake()
            await asyncio.sleep(_PROBE_BACKOFF.initial)
            await self._probe_now.wait(delay or _PROBE_SECONDS)
