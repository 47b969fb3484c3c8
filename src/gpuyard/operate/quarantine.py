"""Takes a GPU out of service by hand, or puts it back, on the record."""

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

LONGEST_REASON = 500
WAIT_SECONDS = 15


class Outcome(Struct, frozen=True, kw_only=True):
    """The order is stored in any case. `done` says that the agent was seen to carry it out.

    `gpu` is the card as last reported, and `holders` are its pods, which are left running.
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
    """`gpu` is an index or a UUID. It gets no new pods until `release`, even across reboots."""
    order = await _order(client, reason)
    (report,) = await gpunodes.read(client, [node])
    card = _find(report, gpu)
    await _write(client, node, card, order, "quarantined", {"quarantine": {card.uuid: order}})

    def out(now: GpuStatus) -> bool:
        # A fault that it had already may go on being the reason that is shown.
        return now.reason == QUARANTINED or now.state == "Unusable"

    return await _await(client, report, card, order, out, seconds)


async def release(
    client: Client, node: str, gpu: str, reason: str = "", *, seconds: float = WAIT_SECONDS
) -> Outcome:
    """Ends a quarantine, and clears the agent's verdicts on the card and its slices."""
    order = await _order(client, reason)
    (report,) = await gpunodes.read(client, [node])
    gone = gpu in report.spec.quarantine and all(each.uuid != gpu for each in report.status.gpus)
    # The card may have been replaced while it was out.
    absent = GpuStatus(address="", uuid=gpu, state="Unusable", reason="Absent")
    card = absent if gone else _find(report, gpu)
    spec = {"quarantine": {card.uuid: None}, "released": {card.uuid: order}}
    await _write(client, node, card, order, "released", spec)

    def back(now: GpuStatus) -> bool:
        return gone or now.reason == "Excluded" or (now.state == "Ready" and not now.fault)

    return await _await(client, report, card, order, back, seconds)


async def _order(client: Client, reason: str) -> ManualAction:
    reason = " ".join(reason.split())
    if len(reason) > LONGEST_REASON or not reason.isprintable():
        raise UsageError(
            "That reason cannot go on the record.",
            f"Use up to {LONGEST_REASON} printable characters.",
        )
    # The agent tells one release from the next by its time.
    now = datetime.now(UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")
    return ManualAction(by=await client.user(), time=now, reason=reason)


def _find(report: NodeReport, gpu: str) -> GpuStatus:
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
    client: Client, node: str, card: GpuStatus, order: ManualAction, did: str, spec: dict[str, Any]
) -> None:
    await client.patch(kinds.GPU_NODE, node, {"spec": spec})
    name = card.uuid if card.index is None else f"GPU {card.index} ({card.uuid})"
    await Recorder(client, "gpuyard").record(
        kinds.NODE,
        Meta(name=node),
        f"Gpu{did.title()}",
        f"{order.by} {did} {name}{': ' if order.reason else '.'}{order.reason}",
    )


async def _await(
    client: Client,
    report: NodeReport,
    card: GpuStatus,
    order: ManualAction,
    reached: Callable[[GpuStatus], bool],
    seconds: float,
) -> Outcome:
    holders = report.holders(card)

    async def look() -> bool:
        nonlocal card, holders
        status = (await client.get(kinds.GPU_NODE, report.name, GpuNode)).status
        card = next((each for each in status.gpus if each.uuid == card.uuid), card)
        holders = NodeReport(node=report.node, status=status).holders(card)
        return reached(card)

    done = bool(await poll_until(look, timeout=seconds))
    return Outcome(
        node=report.name, gpu=card, order=order, done=done, holders=holders, stale=report.stale
    )
