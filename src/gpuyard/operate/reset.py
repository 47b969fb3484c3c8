"""Asks a node's agent to reset one GPU, and waits for the outcome."""

import secrets

from msgspec import Struct

from gpuyard.api.gpunode import QUARANTINED, READY, GpuNodeStatus, GpuStatus, ManualAction
from gpuyard.api.meta import find
from gpuyard.api.names import READ_ONLY
from gpuyard.api.repair import ResetRequest, ResetStatus
from gpuyard.diagnose import gpunodes
from gpuyard.diagnose.gpunodes import NodeReport
from gpuyard.errors import GpuyardError
from gpuyard.kube import kinds
from gpuyard.kube.client import Client
from gpuyard.kube.events import Recorder
from gpuyard.kube.objects import GpuNode, Meta
from gpuyard.operate.quarantine import find_gpu, manual_action
from gpuyard.runtime.polling import poll_until

WAIT_SECONDS = 600

_UNDER_WAY = ("Waiting", "Running")
# The reasons of the Ready condition while usable devices are on their way to the scheduler.
_NOT_ADVERTISED_YET = ("Changing", "Registering")


class ResetOutcome(Struct, frozen=True, kw_only=True):
    """The result of a reset by hand.

    `done` means that the GPU was reset and is back in service, unless it is quarantined or
    excluded. `reset` is the agent's report on the request, and is None if the agent made none.
    """

    node: str
    gpu: GpuStatus
    order: ManualAction
    done: bool
    reset: ResetStatus | None


async def reset(
    client: Client, node: str, gpu: str, reason: str = "", *, seconds: float = WAIT_SECONDS
) -> ResetOutcome:
    """Resets the GPU with the index or UUID `gpu`. Raises GpuyardError if that cannot be asked.

    The request is removed at the end, so that no reset begins after the caller has stopped waiting.
    """
    order = await manual_action(client, reason)
    (report,) = await gpunodes.read(client, [node])
    card = find_gpu(report, gpu)
    _check_allowed(report, card)
    request = ResetRequest(id=f"manual-{secrets.token_hex(6)}", by=order.by)
    outcome = ResetOutcome(node=node, gpu=card, order=order, done=False, reset=None)

    async def has_ended() -> bool:
        nonlocal outcome
        status = (await client.get(kinds.GPU_NODE, node, GpuNode)).status
        now = next((each for each in status.gpus if each.uuid == card.uuid), outcome.gpu)
        last = now.last_reset if now.last_reset and now.last_reset.id == request.id else None
        done = bool(last and last.state == "Succeeded" and _is_back(status, card, now))
        outcome = ResetOutcome(node=node, gpu=now, order=order, done=done, reset=last)
        if not last or last.state in _UNDER_WAY:
            return False
        return done or last.state != "Succeeded" or _stays_out(now)

    await client.patch(kinds.GPU_NODE, node, {"spec": {"approvedResets": {card.uuid: request}}})
    try:
        name = f"GPU {card.index} ({card.uuid})"
        message = f"{order.by} asked for a reset of {name}{': ' if order.reason else '.'}"
        await Recorder(client, "gpuyard").record(
            kinds.NODE, Meta(name=node), "GpuResetRequested", message + order.reason
        )
        await poll_until(has_ended, timeout=seconds)
    finally:
        spec = (await client.get(kinds.GPU_NODE, node, GpuNode)).spec
        if spec.approved_resets.get(card.uuid) == request:
            removal = {"spec": {"approvedResets": {card.uuid: None}}}
            await client.patch(kinds.GPU_NODE, node, removal)
    return outcome


def _check_allowed(report: NodeReport, card: GpuStatus) -> None:
    refusal = f"GPU {card.index} of {report.name} cannot be reset"
    if report.status.read_only:
        raise GpuyardError(
            f"{refusal}: the node is read-only.",
            f"Remove {READ_ONLY} from the node to allow changes to its GPUs.",
        )
    if report.stale:
        raise GpuyardError(f"{refusal}: {report.stale}.", report.agent_fix)
    if not report.status.boot_id:
        raise GpuyardError(f"{refusal}: its agent is too old.", "Upgrade with `gpuyard install`.")
    if pods := report.holders(card):
        raise GpuyardError(
            f"{refusal} while these pods hold it: {', '.join(pods)}.",
            f"Keep new pods off with `gpuyard gpu quarantine {report.name} {card.index}`, and "
            "delete those pods or let them finish.",
        )
    if card.last_reset and card.last_reset.state in _UNDER_WAY:
        raise GpuyardError(
            f"{refusal}: another reset is under way. {card.last_reset.message}".strip(),
            f"See `gpuyard status {report.name}`.",
        )


def _is_back(status: GpuNodeStatus, before: GpuStatus, gpu: GpuStatus) -> bool:
    if gpu.reason in (QUARANTINED, "Excluded"):
        return not _needs_more(gpu)
    ready = find(status.conditions, READY)
    advertised = ready is not None and ready.reason not in _NOT_ADVERTISED_YET
    usable = gpu.state == "Ready" and gpu.reason != "ToBeSliced" and not (gpu.fault or gpu.withheld)
    # Another GPU's fault hides from the Ready condition that this GPU is being partitioned.
    awaits_slices = before.instances and gpu.mig == "on" and not gpu.instances
    return usable and advertised and not awaits_slices


def _stays_out(gpu: GpuStatus) -> bool:
    """Returns whether waiting is no use: the GPU has failed its check, or still has its fault."""
    return _needs_more(gpu) or (gpu.state == "Unusable" and not gpu.fault)


def _needs_more(gpu: GpuStatus) -> bool:
    return any(fault.needs != "retest" for fault in gpu.active_faults)
