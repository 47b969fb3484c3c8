"""Reads faults back from the node's GpuNode, when the state file that held them was lost."""

from collections.abc import Iterator
from datetime import datetime

from gpuyard.agent.checkpoint import Checkpoint
from gpuyard.api.gpunode import GpuStatus, ManualAction
from gpuyard.kube.objects import GpuNode
from gpuyard.model import health
from gpuyard.model.faults import ActiveFault, FaultHistory
from gpuyard.model.health import Recovery

_UNTIL_RELEASED = "It stays out until `gpuyard gpu release`."
# These show only against what the link once was, and that was lost with the file.
_NEED_A_BASELINE = ("NvLinkDown", "PcieLinkNarrowed")


def recover(state: Checkpoint, gpu_node: GpuNode | None) -> None:
    """Call once the GpuNode has been read, and before the agent first writes it."""
    if not state.records_lost:
        return
    state.records_lost = False
    if not gpu_node:
        return
    driver = gpu_node.status.driver
    # Whether the GPU has been reset since is unknown, so the fault counts as of this boot.
    epoch = f"{state.boot_id} {driver.version if driver else ''}"
    for gpu in gpu_node.status.gpus:
        if not gpu.fault:
            continue
        order = gpu_node.spec.released.get(gpu.uuid)
        if order and not _came_after(order, gpu.fault_since):
            state.records.setdefault(gpu.uuid, FaultHistory()).released = order.time
        for uuid, reason in _faults(gpu):
            record = state.records.setdefault(uuid, FaultHistory())
            if not record.active_fault:
                record.active_fault = _verdict(gpu, uuid, reason, epoch)
                record.fault_times = [gpu.fault_since]


def _came_after(order: ManualAction, since: int) -> bool:
    """A release from before the fault must not clear it."""
    try:
        return datetime.fromisoformat(order.time).timestamp() > since
    except ValueError:
        return False


def _faults(gpu: GpuStatus) -> Iterator[tuple[str, str]]:
    """The UUID and the reason of each fault of the GPU or of its slices."""
    slices = {uuid: reason for uuid, reason in gpu.withheld.items() if reason.startswith("Xid")}
    yield from slices.items()
    if gpu.reason == gpu.fault or gpu.fault not in slices.values():
        yield gpu.uuid, gpu.fault


def _verdict(gpu: GpuStatus, uuid: str, reason: str, epoch: str) -> ActiveFault:
    code = reason.removeprefix("Xid")
    fault = health.xid_fault(int(code)) if code.isdecimal() else None
    name = f"GPU {gpu.index}" if uuid == gpu.uuid else f"Slice {uuid} of GPU {gpu.index}"
    message = f"{name}: {fault.message if fault else f'It had the fault {reason}.'}"
    if (uuid, reason) == (gpu.uuid, gpu.reason):
        message = gpu.message
    recovery: Recovery = fault.recovery if fault else "reset"
    if reason in (*_NEED_A_BASELINE, "RowRemapFailed") or _UNTIL_RELEASED in message:
        recovery = "service"
    if recovery == "service" and _UNTIL_RELEASED not in message:
        message += f" {_UNTIL_RELEASED}"
    return ActiveFault(
        reason=reason, message=message, recovery=recovery, since=gpu.fault_since, epoch=epoch
    )
