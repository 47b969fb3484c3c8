"""Removes what claims and the device plugin have left behind on a DRA node."""

import asyncio
import logging
from pathlib import Path

from gpuyard.agent.dra.claims import ClaimTracker
from gpuyard.agent.dra.gpus import GpuChanger
from gpuyard.agent.dra.preparer import ClaimPreparer
from gpuyard.agent.dra.records import PreparedClaim, StateFile
from gpuyard.agent.observe.informers import NodeInformers
from gpuyard.errors import GpuyardError
from gpuyard.host import reslice
from gpuyard.host.nvml.client import Nvml, NvmlError
from gpuyard.kube import kinds
from gpuyard.kubelet import checkpoint
from gpuyard.model.resources import is_known_gpu
from gpuyard.runtime.clock import Clock

log = logging.getLogger(__name__)

_INTERVAL_SECONDS = 2
# A change of MIG mode restarts NVML, so a GPU keeps its mode for a while for the next claim.
_IDLE_SECONDS = 30
# Longer than kubelet takes to stop a force-deleted pod, and to unprepare its claims itself.
_ORPHAN_SECONDS = 180


class Janitor:
    """Removes unused MIG devices, claims that kubelet forgot, and the Node's old GPU resources."""

    def __init__(
        self,
        cluster: NodeInformers,
        plugin_directory: Path,
        kubelet_state: Path,
        file: StateFile,
        tracker: ClaimTracker,
        preparer: ClaimPreparer,
        changer: GpuChanger,
        nvml: Nvml,
        clock: Clock,
    ) -> None:
        self._cluster, self._plugin_directory, self._file = cluster, plugin_directory, file
        self._tracker, self._preparer, self._changer = tracker, preparer, changer
        self._kubelet_state, self._nvml, self._clock = kubelet_state, nvml, clock
        # By the claim's UID, since when no pod has named it.
        self._orphaned: dict[str, float] = {}
        # These two are by GPU UUID.
        self._last_used: dict[str, float] = {}
        self._retry_at: dict[str, float] = {}

    def leftover_resources(self) -> list[str]:
        """Returns the GPU resources that the Node still lists, with a count of zero."""
        allocatable = node.status.allocatable if (node := self._cluster.node) else {}
        return [name for name, count in allocatable.items() if is_known_gpu(name) and count == "0"]

    async def run(self) -> None:
        while True:
            await asyncio.sleep(_INTERVAL_SECONDS)
            if self._preparer.offer and self._tracker.complete:
                await self._release_orphans()
                await self.restore_gpus()
                await self._remove_resources()

    async def restore_gpus(self, *, at_once: bool = False) -> None:
        """Undoes the changes to GPUs that no claim needs any more."""
        state, offer, now = self._file.state, self._preparer.offer, self._clock.monotonic()
        for card in offer.hardware.cards if offer else ():
            uuid = card.gpu.uuid if card.gpu else ""
            claims = (*self._preparer.held(), *self._preparer.reserved.values())
            devices = (each for claim in claims for each in claim.devices if not each.admin)
            if used := any(each.device.gpu_uuid == uuid for each in devices):
                self._last_used[uuid] = now
            if not offer or card.problem or (now < self._retry_at.get(uuid, 0) and not at_once):
                continue
            idle = at_once or now - self._last_used.setdefault(uuid, now) >= _IDLE_SECONDS
            try:
                if not used:
                    await self._changer.set_interval(uuid, "Default", unless_claimed=True)
                if uuid in state.partitioned and card.pci.address in offer.fixed:
                    del state.partitioned[uuid]
                    self._file.save_if_possible()
                elif uuid in state.partitioned and (idle or self._changer.has_unused(card)):
                    await self._changer.clear(card, restore_mode=idle)
            except GpuyardError as error:
                log.warning("GPU %s keeps what a claim has left on it: %s", uuid, error)
                self._retry_at[uuid] = now + 2 * _IDLE_SECONDS

    async def _release_orphans(self) -> None:
        named, now = {each.uid for each in self._tracker.claims()}, self._clock.monotonic()
        orphans = {uid: c for uid, c in self._file.state.claims.items() if uid not in named}
        self._orphaned = {uid: self._orphaned.get(uid, now) for uid in orphans}
        for uid, claim in orphans.items():
            overdue = now - self._orphaned[uid] >= _ORPHAN_SECONDS or self._kubelet_has_dropped(uid)
            if claim.boot_id != self._file.boot_id or (overdue and await self._may_release(claim)):
                await self._preparer.unprepare(uid)

    async def _may_release(self, claim: PreparedClaim) -> bool:
        """Returns whether the claim's devices are idle, and still no pod names the claim.

        The NVML call can wait for a whole reset, during which a new pod may name the claim.
        """
        if not (await self._is_idle(claim) and self._tracker.complete):
            return False
        return all(each.uid != claim.uid for each in self._tracker.claims())

    def _kubelet_has_dropped(self, uid: str) -> bool:
        """Whether kubelet has unprepared a claim that stayed on record, as on a full disk."""
        try:
            # The file's format is private, but has the UIDs as text.
            return uid.encode() not in self._kubelet_state.read_bytes()
        except OSError:
            return False

    async def _is_idle(self, claim: PreparedClaim) -> bool:
        """Returns whether no process uses the devices that the claim has to itself."""
        own = [each for each in claim.devices if not (each.admin or each.share_mib)]
        offer, gpus = self._preparer.offer, {each.device.gpu_uuid for each in own}
        for card in offer.hardware.cards if offer else ():
            if card.gpu and card.gpu.uuid in gpus and not card.problem:
                try:
                    users = await reslice.users(self._nvml, card)
                except NvmlError:
                    return False
                if any(users.get(each.uuid) for each in own):
                    return False
        return True

    async def _remove_resources(self) -> None:
        """Kubernetes 1.34 serves no resource through DRA that the Node lists, even at zero.

        Kubelet lists a stopped plugin's resource again for five minutes, and would fail a pod that
        was bound in between. So the resource is removed only once kubelet has forgotten it.
        """
        if self._preparer.obstacle or not (leftover := self.leftover_resources()):
            return
        try:
            remembered = checkpoint.registered_resources(self._plugin_directory)
            if gone := dict.fromkeys(set(leftover) - remembered):
                patch = {"status": {"capacity": gone, "allocatable": gone}}
                name = self._cluster.name
                await self._cluster.client.patch(kinds.NODE, name, patch, subresource="status")
        except GpuyardError as error:
            log.debug("%s", error)
