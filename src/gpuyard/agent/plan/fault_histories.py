"""Adds each kind of observation to the devices' fault histories, which are kept by UUID."""

from collections.abc import Mapping

from msgspec.structs import replace

from gpuyard.agent.observed import Observed
from gpuyard.api.gpunode import ManualAction
from gpuyard.model import health
from gpuyard.model.faults import FaultHistory, PastFault, was_reset_between
from gpuyard.model.hardware import Card, Gpu, Hardware
from gpuyard.model.health import Fault, HealthSample
from gpuyard.model.problems import HUNG, LOST

Histories = dict[str, FaultHistory]


def after_resets(
    saved: Histories, hardware: Hardware, completed_resets: Mapping[str, str], epoch: str
) -> Histories:
    """Returns a history for every GPU, with the resets that have completed since `saved`."""
    histories = dict(saved)
    for gpu in (card.gpu for card in hardware.cards if card.gpu):
        history = histories.setdefault(gpu.uuid, FaultHistory())
        reset = completed_resets.get(gpu.uuid, history.last_reset)
        is_new = reset != history.last_reset
        # Links train again after a reset or a new driver. One that was reported must come back.
        link_is_down = history.active_fault and history.active_fault.reason == health.NVLINK_DOWN
        if (is_new or not hardware.driver) and not link_is_down:
            histories[gpu.uuid] = history = history.with_links_forgotten()
        if is_new:
            histories[gpu.uuid] = replace(history, last_reset=reset, remap_epoch="")
            for uuid in (gpu.uuid, *gpu.slice_uuids):
                if uuid in histories and (fault := histories[uuid].active_fault):
                    fault = fault.after_reset(epoch)
                    histories[uuid] = replace(histories[uuid], active_fault=fault)
    return histories


def with_retests(saved: Histories, observed: Observed) -> Histories:
    """Applies each retest, unless the device's fault has changed since the retest began."""
    histories = dict(saved)
    for uuid, retest in observed.retests.items():
        if uuid in histories and histories[uuid].active_fault == retest.fault:
            fault = None if retest.passed else replace(retest.fault, retest_failed=True)
            histories[uuid] = replace(histories[uuid], active_fault=fault)
    return histories


def with_xids(saved: Histories, observed: Observed, epoch: str) -> Histories:
    """Applies the Xids that the driver has reported since the last reconcile."""
    histories = dict(saved)
    for xid in observed.xids.faults:
        history = histories.get(xid.uuid, FaultHistory())
        histories[xid.uuid] = history.with_fault(
            xid.fault, xid.name, observed.time - xid.age, epoch
        )
    for uuid in observed.xids.remapped & histories.keys():
        histories[uuid] = replace(histories[uuid], remap_epoch=epoch)
    return histories


def after_release(
    history: FaultHistory, release: ManualAction, sample: HealthSample | None
) -> FaultHistory:
    """Returns a history with no fault, which ignores the signals that the GPU shows now."""
    signals = health.faults(sample, sample) if sample else []
    return FaultHistory(
        released=release.time,
        ignored_reasons=tuple(signal.reason for signal in signals),
        recent=history.recent,
        last_reset=history.last_reset,
    )


def with_sample(
    history: FaultHistory, gpu: Gpu, sample: HealthSample, now: float, epoch: str
) -> tuple[FaultHistory, HealthSample, list[Fault]]:
    """Records the faults in a GPU's sample.

    Returns the history, the sample with what only the history knows, and the signals that are not
    ignored.
    """
    if history.remap_epoch and was_reset_between(history.remap_epoch, epoch):
        history = replace(history, remap_epoch="")
    if history.remap_epoch and sample.remap_pending is None:
        sample = replace(sample, remap_pending=True)
    elif sample.remap_pending is False:
        history = replace(history, remap_epoch="")
    baseline = health.next_baseline(history.baseline or sample, sample)
    shown = health.faults(sample, baseline)
    ignored = tuple(each.reason for each in shown if each.reason in history.ignored_reasons)
    history = replace(history, baseline=baseline, ignored_reasons=ignored)
    signals = [each for each in shown if each.reason not in ignored]
    for signal in signals:
        if not signal.transient:
            history = history.with_fault(signal, f"GPU {gpu.index}", now, epoch)
    return history, sample, signals


def with_reachability(history: FaultHistory, card: Card, now: float) -> FaultHistory:
    """Records when a card was found lost or not responding, and forgets that once it answers."""
    if not card.problem:
        return replace(history, unreachable_since=None)
    if card.problem.reason not in (LOST, HUNG) or history.unreachable_since is not None:
        return history
    history = replace(history, unreachable_since=now)
    return history.with_past_faults([PastFault(int(now), card.problem.reason)])
