"""Makes and undoes the changes that claims need on GPUs: MIG devices, MIG mode and time slices.

Each change is recorded before it is made, so that a later agent can still undo it.
"""

import asyncio
import logging
from collections.abc import Callable, Iterable, Sequence

from gpuyard.agent.dra.configs import Interval
from gpuyard.agent.dra.records import StateFile
from gpuyard.agent.observe.discovery import Discovery
from gpuyard.api.mig import Instance
from gpuyard.errors import GpuyardError
from gpuyard.host import reslice
from gpuyard.host.nvml.client import Nvml, NvmlError
from gpuyard.host.reset import NvidiaSmi
from gpuyard.host.root import Root
from gpuyard.model import geometry
from gpuyard.model.dra_devices import DraDevice, uuid_of
from gpuyard.model.hardware import Card, Gpu
from gpuyard.planner.mig.steps import (
    CreateInstance,
    CreateSlice,
    DestroyInstance,
    DestroySlice,
    SetMode,
    Step,
)

log = logging.getLogger(__name__)

# As `nvidia-smi compute-policy --set-timeslice` takes them.
_TIME_SLICES = {"Default": 0, "Short": 1, "Medium": 2, "Long": 3}


def steps_to_create(gpu: Gpu, device: DraDevice, claimed: Sequence[DraDevice]) -> list[Step]:
    """Returns the steps after which `device` exists. They remove only what no claim has."""
    if uuid_of(device, gpu):
        return []
    idle = [each for each in gpu.instances if not _is_claimed(each, claimed)]
    if not device.shape:
        return [*_removal(gpu, idle), SetMode(False)]
    profile = next((each for each in gpu.profiles if each.id == device.profile_id), None)
    if not profile:
        raise GpuyardError(f"GPU {gpu.index} does not report the MIG profile {device.shape} now.")
    span = geometry.span(device.start, device.size)
    # What a killed agent left half made is at the claim's own placement.
    own = [i for i in gpu.instances if (i.start, i.profile) == (device.start, profile.name)]
    going = [i for i in idle if geometry.span(i.start, i.size) & span and i not in own] + own
    by_name = {each.name: each for each in gpu.profiles}
    staying = [by_name[each.profile] for each in gpu.instances if each not in going]
    if geometry.shortage(gpu.profiles, [*staying, profile]):
        going += [each for each in idle if each not in going]
    return [
        *([] if gpu.mig_enabled else [SetMode(True)]),
        *_removal(gpu, going),
        CreateInstance(profile, device.start),
        CreateSlice(profile, device.start, profile.compute_slices, 1),
    ]


def _is_claimed(instance: Instance, claimed: Iterable[DraDevice]) -> bool:
    place = instance.start, instance.size
    return any(d.shape.endswith(instance.profile) and (d.start, d.size) == place for d in claimed)


def _removal(gpu: Gpu, instances: Iterable[Instance]) -> list[Step]:
    profiles = {each.name: each for each in gpu.profiles}
    steps: list[Step] = []
    for instance in instances:
        steps += [DestroySlice(each.name, each.uuid) for each in instance.slices]
        steps.append(DestroyInstance(profiles[instance.profile], instance.start))
    return steps


class GpuChanger:
    """Changes one GPU at a time, always from a fresh description. Its methods raise GpuyardError.

    `claimed` returns the devices of a GPU, by its UUID, that claims have or are about to get.
    """

    def __init__(
        self,
        root: Root,
        nvml: Nvml,
        discovery: Discovery,
        file: StateFile,
        claimed: Callable[[str], Sequence[DraDevice]],
    ) -> None:
        self._root, self._nvml, self._discovery = root, nvml, discovery
        self._file = file
        self._claimed = claimed
        self._lock = asyncio.Lock()

    async def create(self, card: Card, device: DraDevice) -> str:
        """Makes an on-demand device exist, and returns its UUID."""
        # Every change ends with a scan. So a GPU that is whole need not wait for NVML, or for
        # changes to other GPUs.
        scanned = self._discovery.known_cards.get(card.pci.address, card).gpu
        if scanned and not device.shape and uuid_of(device, scanned):
            return scanned.uuid
        await self._nvml.until_attached()  # Time slices need the lock, and no NVML.
        async with self._lock:
            gpu = await self._describe(card)
            if steps := steps_to_create(gpu, device, self._claimed(gpu.uuid)):
                reslice.check_writable(self._root)
                if device.shape and gpu.uuid not in self._file.state.partitioned:
                    self._file.state.partitioned[gpu.uuid] = gpu.mig_enabled
                    self._file.save(fsync=True)
                await self._apply(card, gpu, steps)
                gpu = await self._describe(card)
            return uuid_of(device, gpu)

    def has_unused(self, card: Card) -> bool:
        """Returns whether the last scan shows MIG devices that `clear` would remove."""
        return bool(card.gpu and self._unused(card, card.gpu))

    async def clear(self, card: Card, *, restore_mode: bool) -> None:
        """Removes the MIG devices that no claim has, and then turns MIG off if it was off."""
        await self._nvml.until_attached()
        async with self._lock:
            gpu, state = await self._describe(card), self._file.state
            claimed = self._claimed(gpu.uuid)
            idle = self._unused(card, gpu)
            steps = _removal(gpu, idle)
            empty = len(idle) == len(gpu.instances) and not any(each.shape for each in claimed)
            turn_off = gpu.mig_enabled and not state.partitioned.get(gpu.uuid, True)
            if empty and turn_off and restore_mode:
                steps.append(SetMode(False))
            if steps:
                await self._apply(card, gpu, steps)
            if empty and (restore_mode or not turn_off):
                state.partitioned.pop(gpu.uuid, None)
                self._file.save_if_possible()

    async def set_interval(
        self, uuid: str, interval: Interval, *, unless_claimed: bool = False
    ) -> None:
        """Sets a GPU's time slice. The default is restored even on a node that is read-only now."""
        changed, scan = self._file.state.time_sliced, self._discovery.scan
        if interval == "Default" and uuid not in changed:
            return
        async with self._lock:
            if unless_claimed and any(not each.shape for each in self._claimed(uuid)):
                return
            if interval != "Default":
                reslice.check_writable(self._root)
                changed.add(uuid)
                self._file.save()
            smi = NvidiaSmi(self._root, scan.driver_files if scan else None, self._nvml.environment)
            await smi.set_time_slice(uuid, _TIME_SLICES[interval])
            if interval == "Default":
                changed.discard(uuid)
                self._file.save_if_possible()

    def _unused(self, card: Card, gpu: Gpu) -> list[Instance]:
        """A faulty MIG device stays, since its fault would be forgotten with it."""
        claimed = self._claimed(gpu.uuid)
        faulty = {uuid for uuid, each in card.slice_problems.items() if not each.transient}
        return [
            each
            for each in gpu.instances
            if not _is_claimed(each, claimed) and faulty.isdisjoint(s.uuid for s in each.slices)
        ]

    async def _describe(self, card: Card) -> Gpu:
        try:
            return await self._nvml.describe(card.pci.address)
        except NvmlError as error:
            raise GpuyardError(f"NVML cannot read GPU {card.pci.address}: {error}.") from None

    async def _apply(self, card: Card, gpu: Gpu, steps: Sequence[Step]) -> None:
        log.info("Partitioning %s: %s", card.pci.address, ", ".join(map(str, steps)))
        failure = None
        async with self._discovery.paused():
            try:
                with self._discovery.changing(card.pci.address):
                    await reslice.apply(self._root, self._nvml, Card(card.pci, gpu), steps)
            except GpuyardError as error:
                failure = error  # Raised after the scan, which shows what the steps have left.
        if failure:
            raise failure
