"""Derives Kubernetes Events from the changes in a GpuNode's status."""

from collections.abc import Iterator
from typing import NamedTuple

from gpuyard.api.gpunode import DRIVER_READY, OTHER_PLUGIN, POLICY_APPLIED, GpuNodeStatus, GpuStatus
from gpuyard.api.meta import Condition, find
from gpuyard.api.policy import ON_DEMAND
from gpuyard.model.problems import RELEASED, RELEASING


class NodeEvent(NamedTuple):
    """An Event about the node. It is also recorded on `pods`, which are given as namespace/name."""

    warning: bool
    reason: str
    message: str
    pods: tuple[str, ...] = ()


def events_for_transition(old: GpuNodeStatus, new: GpuNodeStatus) -> Iterator[NodeEvent]:
    """Yields the Events for the change from `old` to `new`."""
    was, now = (_condition(status, DRIVER_READY) for status in (old, new))
    if now.status == "False" and now.message != was.message and now.reason != RELEASING.reason:
        yield NodeEvent(now.reason not in (OTHER_PLUGIN, RELEASED.reason), now.reason, now.message)
    elif (was.status, now.status) == ("False", "True"):
        yield NodeEvent(False, DRIVER_READY, "The driver is ready.")
    before = {gpu.address: gpu for gpu in old.gpus}
    for gpu in new.gpus:
        yield from _gpu_events(before.get(gpu.address), gpu, new, {was.reason, now.reason})

    was, now = (_condition(status, POLICY_APPLIED) for status in (old, new))
    if now.message != was.message and (now.reason != "NoPolicy" or was.reason):
        reason = now.reason if now.reason == "NoPolicy" else f"Policy{now.reason}"
        yield NodeEvent(now.status == "False", reason, now.message)
    yield from _layout_events(old, new)


def _condition(status: GpuNodeStatus, type: str) -> Condition:
    absent = Condition(type=type, status="Unknown", reason="")
    return find(status.conditions, type) or absent


def _gpu_events(
    was: GpuStatus | None, gpu: GpuStatus, status: GpuNodeStatus, driver_reasons: set[str]
) -> Iterator[NodeEvent]:
    for uuid, reason in gpu.withheld.items():
        if reason == gpu.fault and not (was and was.withheld.get(uuid) == reason):
            message = f"Slice {uuid} of GPU {gpu.index} is withdrawn after {reason}."
            yield NodeEvent(True, reason, message, status.holders.get(uuid, ()))
    if was and was.reason == gpu.reason:
        return
    if gpu.state == "Unusable":
        if gpu.reason not in driver_reasons:
            uuids = (gpu.uuid, *(s.uuid for instance in gpu.instances for s in instance.slices))
            pods = {pod for uuid in uuids for pod in status.holders.get(uuid, ())}
            # The message of a fault names its GPU already.
            named = gpu.reason == gpu.fault or gpu.index is None
            message = gpu.message if named else f"GPU {gpu.index}: {gpu.message}"
            yield NodeEvent(True, gpu.reason, message, tuple(sorted(pods)))
    elif was and was.state == "Unusable" and was.reason not in driver_reasons:
        message = f"GPU {gpu.index} ({gpu.address}) has recovered from {was.reason}."
        yield NodeEvent(False, "GpuBack", message)


def _layout_events(old: GpuNodeStatus, new: GpuNodeStatus) -> Iterator[NodeEvent]:
    was, now = old.layout, new.layout
    if not now or (
        was and (was.name, was.state, was.blocked_by) == (now.name, now.state, now.blocked_by)
    ):
        return
    if now.state == "failed":
        yield NodeEvent(True, "LayoutFailed", f"Layout {now.name}: {now.message}")
    elif now.state == "rebooting":
        yield NodeEvent(
            True, "Rebooting", f"Layout {now.name} needs a reboot, which the policy allows."
        )
    elif now.blocked_by:
        yield NodeEvent(False, "LayoutWaiting", f"Layout {now.name}: {now.message}", now.blocked_by)
    elif now.state == "success" and now.name != ON_DEMAND:
        yield NodeEvent(False, "LayoutApplied", f"Layout {now.name} is in place and allocatable.")
