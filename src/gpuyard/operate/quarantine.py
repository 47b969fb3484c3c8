"""Quarantines a GPU by hand or releases it, recording who did so in the GpuNode and in an Event."""

from collections.abc import Callable
from datetime import UTC, datetime
from typing import Any

from msgspec import Struct

from gpuyard.api.gpunode import QUARANTINED, GpuStatus, ManualAction
from gpuyard.diagnose import gpunodes
from gpuyard.diagnose.gpunodes import NodeReport
from gpuyard.errors import GpuyardError, UsageError
from gpuyard.kube import kinds
from gpuyard.kube.client import Client
from gpuyard.kube.events import Recorder
from gpuyard.kube.objects import GpuNode, Meta
from gpuyard.runtime.polling import poll_until

MAX_REASON_LENGTH = 500
WAIT_SECONDS = 15


class Outcome(Struct, frozen=True, kw_only=True):
    """The result of a quarantine or a release.

    The request, `order`, is always stored. `done` means that the agent was seen to carry it out.
    `gpu` is the GPU's last reported status, `holders` are its pods, which keep running, and `stale`
    says why the report may be out of date.
    """

    node: str
    gpu: GpuStatus
    order: ManualAction
    done: bool
    holders: list[str]
    stale: str


async def quarantine(
    client: Client, node: str, gpu: str, reason: str = "", *, seconds: float = WAIT_SECONDS
) -> Outcome:
    """Keeps new pods off a GPU until `release`, even across reboots.

    `gpu` is an index or a UUID.
    """
    order = await manual_action(client, reason)
    (report,) = await gpunodes.read(client, [node])
    card = find_gpu(report, gpu)
    await _write(client, node, card, order, "quarantined", {"quarantine": {card.uuid: order}})

    def is_withdrawn(status: GpuStatus) -> bool:
        # If the GPU already had a fault, its status may go on showing that fault as the reason.
        return status.reason == QUARANTINED or status.state == "Unusable"

    return await _wait_for_agent(client, report, card, order, is_withdrawn, seconds)


async def release(
    client: Client, node: str, gpu: str, reason: str = "", *, seconds: float = WAIT_SECONDS
) -> Outcome:
    """Ends a quarantine, and clears the faults recorded for the GPU and its slices."""
    order = await manual_action(client, reason)
    (report,) = await gpunodes.read(client, [node])
    gone = gpu in report.spec.quarantine and all(each.uuid != gpu for each in report.status.gpus)
    # The GPU may have been replaced while it was quarantined.
    absent = GpuStatus(address="", uuid=gpu, state="Unusable", reason="Absent")
    card = absent if gone else find_gpu(report, gpu)
    spec = {"quarantine": {card.uuid: None}, "released": {card.uuid: order}}
    await _write(client, node, card, order, "released", spec)

    def is_in_service(status: GpuStatus) -> bool:
        return gone or status.reason == "Excluded" or (status.state == "Ready" and not status.fault)

    return await _wait_for_agent(client, report, card, order, is_in_service, seconds)


async def manual_action(client: Client, reason: str) -> ManualAction:
    """Returns the record of who acts now and why, or raises UsageError for a bad reason."""
    reason = " ".join(reason.split())
    if len(reason) > MAX_REASON_LENGTH or not reason.isprintable():
        raise UsageError(
            "The reason is too long, or has control characters.",
            f"Use up to {MAX_REASON_LENGTH} printable characters.",
        )
    # The agent tells one release from the next by its time.
    now = datetime.now(UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")
    return ManualAction(by=await client.user(), time=now, reason=reason)


def find_gpu(report: NodeReport, gpu: str) -> GpuStatus:
    """Returns the node's GPU with the index or UUID `gpu`."""
    known = [each for each in report.status.gpus if each.uuid]
    for each in known:
        if gpu in (str(each.index), each.uuid):
            return each
    if not known:
        raise GpuyardError(
            f"The node {report.name} reports no GPU that the driver knows.",
            f"See `gpuyard status {report.name}`.",
        )
    indices = ", ".join(str(each.index) for each in known)
    raise GpuyardError(
        f"The node {report.name} has no GPU {gpu!r}.",
        f"Give one of the indices {indices}, or a whole card's UUID.",
    )


async def _write(
    client: Client, node: str, card: GpuStatus, order: ManualAction, verb: str, spec: dict[str, Any]
) -> None:
    await client.patch(kinds.GPU_NODE, node, {"spec": spec})
    name = card.uuid if card.index is None else f"GPU {card.index} ({card.uuid})"
    await Recorder(client, "gpuyard").record(
        kinds.NODE,
        Meta(name=node),
        f"Gpu{verb.title()}",
        f"{order.by} {verb} {name}{': ' if order.reason else '.'}{order.reason}",
    )


async def _wait_for_agent(
    client: Client,
    report: NodeReport,
    card: GpuStatus,
    order: ManualAction,
    reached: Callable[[GpuStatus], bool],
    seconds: float,
) -> Outcome:
    holders = report.holders(card)

    async def agent_has_acted() -> bool:
        nonlocal card, holders
        status = (await client.get(kinds.GPU_NODE, report.name, GpuNode)).status
        card = next((each for each in status.gpus if each.uuid == card.uuid), card)
        holders = NodeReport(node=report.node, status=status).holders(card)
        return reached(card)

    done = bool(await poll_until(agent_has_acted, timeout=seconds))
    return Outcome(
        node=report.name, gpu=card, order=order, done=done, holders=holders, stale=report.stale
    )
