"""Reads faults back from the node's GpuNode, when the checkpoint that held them was lost."""

from collections.abc import Iterator
from datetime import datetime

from msgspec.structs import replace

from gpuyard.agent.checkpoint import Checkpoint
from gpuyard.api.gpunode import GpuStatus, ManualAction
from gpuyard.kube.objects import GpuNode
from gpuyard.model import health
from gpuyard.model.faults import UNTIL_RELEASED, ActiveFault, FaultHistory, PastFault, fault_epoch
from gpuyard.model.health import Recovery

# The first two show only against the link's earlier state, which was lost with the checkpoint.
_NEED_A_RELEASE = ("NvLinkDown", "PcieLinkNarrowed", "RowRemapFailed")


def recover(checkpoint: Checkpoint, gpu_node: GpuNode | None) -> Checkpoint:
    """Returns `checkpoint` with what the previous agent had reported in `gpu_node`."""
    if not gpu_node:
        return replace(checkpoint, records_lost=False)
    status, histories = gpu_node.status, dict(checkpoint.fault_histories)
    # Whether the GPU has been reset since is unknown, so the fault counts as of this boot.
    epoch = fault_epoch(checkpoint.boot_id, status.driver.version if status.driver else "")
    for gpu in filter(lambda gpu: gpu.uuid, status.gpus):
        history = histories.get(gpu.uuid, FaultHistory())
        if gpu.last_reset and gpu.last_reset.state == "Succeeded":
            history = replace(history, last_reset=gpu.last_reset.id)
        history = history.with_past_faults(PastFault(f.time, f.reason) for f in gpu.recent_faults)
        if history != FaultHistory():
            histories[gpu.uuid] = history
    for gpu in filter(lambda gpu: gpu.fault, status.gpus):
        release = gpu_node.spec.released.get(gpu.uuid)
        if release and not _came_after(release, gpu.fault_since):
            # A release from before the fault counts as used, so that it does not clear the fault.
            history = histories.get(gpu.uuid, FaultHistory())
            histories[gpu.uuid] = replace(history, released=release.time)
        for uuid, reason in _reported_faults(gpu):
            history = histories.get(uuid, FaultHistory())
            if not history.active_fault:
                fault = _active_fault(gpu, uuid, reason, epoch)
                histories[uuid] = replace(history, active_fault=fault, fault_times=(fault.since,))
    # On a node that loses the file at every boot, only this stops a reboot loop.
    rebooted = status.layout is not None and status.layout.state == "rebooting"
    return replace(
        checkpoint,
        fault_histories=histories,
        rebooted_for_mig=checkpoint.rebooted_for_mig or rebooted,
        records_lost=False,
    )


def _came_after(release: ManualAction, since: int) -> bool:
    try:
        return datetime.fromisoformat(release.time).timestamp() > since
    except ValueError:
        return False


def _reported_faults(gpu: GpuStatus) -> Iterator[tuple[str, str]]:
    """Yields the UUID and the reason of each fault of the GPU or of its slices."""
    slices = {uuid: reason for uuid, reason in gpu.withheld.items() if reason.startswith("Xid")}
    yield from slices.items()
    if gpu.reason == gpu.fault or gpu.fault not in slices.values():
        yield gpu.uuid, gpu.fault


def _active_fault(gpu: GpuStatus, uuid: str, reason: str, epoch: str) -> ActiveFault:
    code = reason.removeprefix("Xid")
    xid = health.xid_fault(int(code), fatal=True) if code.isdecimal() else None
    recovery: Recovery = xid.recovery if xid else "reset"
    needed_release = gpu.fault_needs_release and reason == gpu.fault
    if needed_release or reason in _NEED_A_RELEASE:
        recovery = "service"
    if (uuid, reason) == (gpu.uuid, gpu.reason):
        message, explained = gpu.message, needed_release
    else:
        name = f"GPU {gpu.index}" if uuid == gpu.uuid else f"Slice {uuid} of GPU {gpu.index}"
        message = f"{name}: {xid.message if xid else f'It had the fault {reason}.'}"
        explained = False
    if recovery == "service" and not explained:
        message += f" {UNTIL_RELEASED}"
    shown = next((f for f in gpu.active_faults if (f.mig_device or gpu.uuid) == uuid), None)
    return ActiveFault(
        reason=reason,
        message=message,
        recovery=recovery,
        since=shown.since if shown else gpu.fault_since,
        epoch=epoch,
        ended_work=shown is not None and shown.ended_work,
    )
