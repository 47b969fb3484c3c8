"""Partitions a GPU with MIG, by carrying out the steps that `planner.mig` has planned.

No state is kept between steps. If the process is killed, the next plan starts from what the GPU has
then, and finishes the change.
"""

import asyncio
import contextlib
import os
import re
from collections.abc import Iterable, Mapping, Sequence, Set

from gpuyard.api.names import READ_ONLY
from gpuyard.errors import GpuyardError
from gpuyard.host.nvml.client import Nvml, NvmlError, NvmlTimeout
from gpuyard.host.root import Root
from gpuyard.model.hardware import Card, Gpu
from gpuyard.planner.mig.steps import (
    CreateInstance,
    CreateSlice,
    DestroyInstance,
    DestroySlice,
    SetMode,
    Step,
)

WRITE_SECONDS = 60.0
# On Ampere a change of mode resets the card.
MODE_SECONDS = 180.0

_RELEASE_SECONDS = 10
_AMPERE = 8
# The driver's own daemons, with their names truncated as in /proc. They always have the GPUs open,
# and NVML itself makes them release a GPU.
_DAEMONS = ("nvidia-persiste", "nv-fabricmanage", "nvidia-imex")
_DRM = "/sys/module/nvidia_drm"


class Blocked(GpuyardError):
    """A process or kernel module is using the device. Plan and try again later."""


class NeedsReboot(GpuyardError):
    """The requested MIG mode stays pending until the GPU is reset or the machine reboots."""


async def users(nvml: Nvml, card: Card) -> dict[str, list[int]]:
    """Returns the IDs of the compute and graphics processes, by MIG device or GPU UUID."""
    return await nvml.call(dict[str, list[int]], "calls.users", card.pci.address)


def capability_minors(root: Root, gpu: Gpu) -> dict[str, tuple[int, int]]:
    """Returns each MIG device's capability minors, by UUID: its GPU instance's, and its own."""
    if not gpu.instances:
        return {}
    table = root.read("/proc/driver/nvidia-caps/mig-minors")
    minors = dict(re.findall(rf"gpu{gpu.minor}/(\S+)/access (\d+)", table))
    try:
        return {
            each.uuid: (int(minors[f"gi{outer.id}"]), int(minors[f"gi{outer.id}/ci{each.id}"]))
            for outer in gpu.instances
            for each in outer.slices
        }
    except KeyError as error:
        raise GpuyardError(
            f"/proc/driver/nvidia-caps/mig-minors does not list gpu{gpu.minor}/{error.args[0]}.",
            "Check that the nvidia kernel module is loaded.",
        ) from None


async def apply(root: Root, nvml: Nvml, card: Card, steps: Sequence[Step]) -> None:
    """Carries out the steps on a card.

    Raises Blocked, NeedsReboot or GpuyardError at the first step that fails. A change of MIG mode
    closes `nvml`, and the caller must close any other NVML client of its own first.
    """
    if not steps or not card.gpu:
        return
    change, step = _Change(root, nvml, card, card.gpu), steps[0]
    try:
        await check(root, nvml, card, steps)
        for step in steps:
            await change.perform(step)
    except NvmlError as error:
        raise await change.explain(step, error) from None


async def check(root: Root, nvml: Nvml, card: Card, steps: Sequence[Step]) -> None:
    """Raises what `apply` would raise before its first write, and changes nothing.

    A caller can thus avoid withdrawing devices for a change that cannot start.
    """
    check_writable(root)
    if card.gpu and (step := SetMode(not card.gpu.mig_enabled)) in steps:
        change = _Change(root, nvml, card, card.gpu)
        if holders := await change.holders():
            raise change.blocked(step, holders)


async def describe_holders(root: Root, gpu: Gpu, working: Iterable[int]) -> list[str]:
    """Describes the `working` processes, and the others that have the GPU's device node open."""
    hidden = await asyncio.to_thread(_processes_with_device_open, root, gpu.minor)
    return _describe_processes(root, {*working, *hidden})


def is_read_only(root: Root) -> bool:
    """Returns whether the machine's administrator has forbidden changes to its GPUs."""
    return os.path.lexists(root / READ_ONLY) or root.locate(READ_ONLY).exists()


def check_writable(root: Root) -> None:
    """Raises GpuyardError if the machine is read-only."""
    if is_read_only(root):
        raise GpuyardError(
            f"The file {READ_ONLY} forbids changes to this machine's GPUs.",
            "Remove that file to allow them.",
        )


def waiting(root: Root, gpu: Gpu, blocked_by: Set[str], pids: Mapping[str, list[int]]) -> Blocked:
    """Returns the error for a plan that is blocked by the processes that `users` found."""
    holders = _describe_processes(
        root, {pid for uuid in (*blocked_by, gpu.uuid) for pid in pids.get(uuid, ())}
    )
    names = [each.name for i in gpu.instances for each in i.slices if each.uuid in blocked_by]
    return Blocked(
        f"GPU {gpu.index} cannot finish its layout while {', '.join(names) or 'it'} is in use by "
        f"{', '.join(holders)}.",
        "Try again when that has ended.",
    )


async def release(nvml: Nvml) -> None:
    """Closes NVML, and waits a limited time for its child, which may be stuck in the kernel."""
    nvml.close()
    with contextlib.suppress(TimeoutError):
        # Python 3.11's `wait_for` loses a cancellation that comes just as the wait ends.
        async with asyncio.timeout(_RELEASE_SECONDS):
            await nvml.wait_closed()


class _Change:
    """Performs steps on one card, and turns NVML's errors into errors for the user."""

    def __init__(self, root: Root, nvml: Nvml, card: Card, gpu: Gpu) -> None:
        self._root, self._nvml, self._card, self._gpu = root, nvml, card, gpu

    async def perform(self, step: Step) -> None:
        match step:
            case SetMode():
                await self._set_mode(step)
            case DestroySlice(uuid=uuid):
                await self._write("destroy_slice", uuid)
            case DestroyInstance(profile, start):
                await self._write("destroy_instance", profile.id, start)
            case CreateInstance(profile, start):
                await self._write("create_instance", profile.id, start, profile.size)
            case CreateSlice(profile, start, size, count):
                try:
                    await self._write("create_slice", profile.id, start, size, count)
                except NvmlTimeout:
                    raise
                except NvmlError:
                    # The driver refuses this if the instance holds other slices.
                    with contextlib.suppress(NvmlError):
                        await self._write("destroy_instance", profile.id, start)
                    raise

    async def _write(self, function: str, *arguments: object) -> None:
        address = self._card.pci.address
        await self._nvml.call(object, f"mig.{function}", address, *arguments, seconds=WRITE_SECONDS)

    async def _set_mode(self, step: SetMode) -> None:
        address = self._card.pci.address
        await release(self._nvml)
        try:
            error_kind = await self._nvml.call(
                str, "mig.set_mode", address, step.enabled, seconds=MODE_SECONDS
            )
        finally:
            # The child's NVML handles may be invalid after a change of mode.
            await release(self._nvml)
        now = await self._nvml.describe(address)
        if now.mig_enabled == step.enabled and not now.mig_pending:
            return
        if error_kind == "InUse":
            raise self.blocked(step, await self.holders())
        if now.mig_enabled == step.enabled or not now.mig_pending:
            raise NvmlError(
                error_kind, f"the mode reads back unchanged ({error_kind or 'no error'})"
            )
        idle = "" if step.enabled else ", and has no slices until then"
        raise NeedsReboot(
            f"GPU {now.index} will {step} only when it is reset{idle}.",
            f"On a node of a cluster, run `gpuyard gpu reset NODE {now.index}`. Elsewhere, stop "
            f"the GPU's clients and run `nvidia-smi -pm 0 -i {now.index}`, `nvidia-smi --gpu-reset "
            f"-i {now.index}` and `nvidia-smi -pm 1 -i {now.index}`. If the reset is refused, as "
            "in many virtual machines, reboot.",
        )

    async def holders(self) -> list[str]:
        """Describes the processes and kernel modules that are known to block a change of mode."""
        working = (pid for pids in (await users(self._nvml, self._card)).values() for pid in pids)
        found = await describe_holders(self._root, self._gpu, working)
        # With modesetting off the module leaves the cards closed.
        drm = (self._root / _DRM).exists() and self._root.read(f"{_DRM}/parameters/modeset") != "N"
        if drm and self._gpu.compute_capability[0] == _AMPERE:
            found.append("the kernel module nvidia_drm")
        return found

    def blocked(self, step: Step, holders: Sequence[str]) -> Blocked:
        who = ", ".join(holders) or "another client of the driver, such as DCGM or a display server"
        return Blocked(
            f"GPU {self._gpu.index} cannot {step} while it is held by {who}.",
            "Stop or unload what holds it.",
        )

    async def explain(self, step: Step, error: NvmlError) -> GpuyardError:
        if error.kind == "InUse":
            holders = []
            with contextlib.suppress(NvmlError):
                if isinstance(step, DestroySlice):
                    found = await users(self._nvml, self._card)
                    holders = _describe_processes(self._root, found.get(step.uuid, ()))
                elif isinstance(step, SetMode):
                    holders = await self.holders()
            return self.blocked(step, holders)
        advice = "Run this as root." if error.kind == "NoPermission" else "Read `dmesg` for why."
        return GpuyardError(f"GPU {self._gpu.index} could not {step}: {error}.", advice)


def _describe_processes(root: Root, pids: Iterable[int]) -> list[str]:
    names = {pid: root.read(f"/proc/{pid}/comm") for pid in sorted(pids)}
    return [f"process {pid} ({name})" if name else f"process {pid}" for pid, name in names.items()]


def _processes_with_device_open(root: Root, minor: int) -> list[int]:
    """Returns the PIDs that have the GPU open, except the driver's daemons and our children."""
    found = []
    for pid in filter(str.isdigit, root.names("/proc")):
        # The links are read and never followed: an open file may lie on a server that is down.
        for number in root.names(f"/proc/{pid}/fd"):
            with contextlib.suppress(OSError):
                target = os.readlink(root / f"/proc/{pid}/fd/{number}")
                if target.removesuffix(" (deleted)").endswith(f"/dev/nvidia{minor}"):
                    found.append(int(pid))
                    break
    ours = f"\nPPid:\t{os.getpid()}\n"
    return [
        pid
        for pid in found
        if root.read(f"/proc/{pid}/comm") not in _DAEMONS
        and ours not in root.read(f"/proc/{pid}/status")
    ]
