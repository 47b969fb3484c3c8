"""Says how far a layout or a change of sharing has come, and what it waits for."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Literal

from gpuyard.agent.actuate.mig import MigChange
from gpuyard.agent.deviceplugin.advertised import AdvertisedDevices
from gpuyard.api.gpunode import LayoutStatus
from gpuyard.host import reslice
from gpuyard.model.allocations import DeviceAllocation
from gpuyard.planner.node.desired import DesiredNodeConfig


def layout_status(
    intent: DesiredNodeConfig,
    jobs: Iterable[MigChange],
    holders: Sequence[DeviceAllocation],
    *,
    waiting: str,
    rebooting: bool,
    generation: int,
    before: LayoutStatus | None,
) -> LayoutStatus | None:
    """`waiting` is whatever else keeps the slices from being allocatable.

    A layout that was a success `before` stays one through faults and changes of sharing.
    """
    if not intent.layout:
        return None
    jobs = list(jobs)
    if before and (before.name, before.state) == (intent.layout, "success"):
        waiting = waiting if jobs else ""
    blocked = {uuid for job in jobs for uuid in job.plan.blocked_by}
    errors = (job.error for job in jobs)
    failed = any(
        each and not isinstance(each, reslice.Blocked | reslice.NeedsReboot) for each in errors
    )
    message = " ".join(cause for job in jobs for cause in _causes(job, holders)) or waiting
    state: Literal["pending", "rebooting", "success", "failed"] = "success"
    if intent.layout_error or failed:
        state = "failed"
    elif rebooting:
        state = "rebooting"
    elif jobs or waiting:
        state = "pending"
    return LayoutStatus(
        name=intent.layout,
        state=state,
        message=intent.layout_error or message,
        blocked_by=tuple(sorted({holder.pod for holder in holders if holder.uuid in blocked})),
        generation=generation,
    )


def supply_wait(supply: AdvertisedDevices) -> str:
    """What keeps kubelet's devices from being the wanted ones, or nothing."""
    if pods := sorted({pod for pods in supply.kept_out.values() for pod in pods}):
        return f"Devices are offered anew once {', '.join(pods)} has ended."
    if supply.withdrawals or supply.leaving:
        return (
            "Free devices are being withdrawn behind a placeholder pod. If this lasts, see "
            "`kubectl -n gpuyard-system get pods`: it needs the controller and room for one pod."
        )
    return "Kubelet has not said yet which devices are in use." if supply.kept_out else ""


def _causes(job: MigChange, holders: Sequence[DeviceAllocation]) -> Iterator[str]:
    name = f"GPU {job.card.gpu.index}" if job.card.gpu else job.card.pci.address
    if job.card.problem:
        yield f"{name} cannot be cut while it has the problem {job.card.problem.reason}."
    elif isinstance(job.error, reslice.NeedsReboot):
        # The error's own advice, `nvidia-smi -r`, is refused while the agent holds the card.
        yield f"{job.error.message} Reboot the node; a policy's mig.reboot does that for you."
    elif job.error:
        named = job.error.message.startswith(f"{name} ")
        yield str(job.error) if named else f"{name}: {job.error}"
    in_the_way = set()
    for uuid in job.plan.blocked_by:
        pods = {f"pod {holder.pod}" for holder in holders if holder.uuid == uuid}
        in_the_way |= pods or {f"process {pid}" for pid in (job.users or {}).get(uuid, ())}
    if in_the_way:
        yield f"{name} waits for {', '.join(sorted(in_the_way))} to end."
