"""Decides which devices have a fault, and which of those may be tested for recovery."""

from collections.abc import Mapping

from msgspec import Struct
from msgspec.structs import replace

from gpuyard.agent.checkpoint import Checkpoint
from gpuyard.agent.desired import Retest
from gpuyard.agent.observed import Observed
from gpuyard.agent.problem_source import with_source
from gpuyard.api.gpunode import QUARANTINED, GpuNodeSpec, ManualAction
from gpuyard.model import health
from gpuyard.model.faults import ActiveFault, FaultHistory, fault_epoch
from gpuyard.model.hardware import Gpu, Hardware, Problem
from gpuyard.model.health import Fault, HealthSample
from gpuyard.model.physical_devices import all_physical_devices


class HealthAssessment(Struct, frozen=True, kw_only=True):
    """The health of the node's devices. The mappings are by GPU or slice UUID."""

    histories: dict[str, FaultHistory]
    problems: dict[str, Problem]
    retests: dict[str, Retest]
    # For GPUs only: the GPU's own fault, or else the fault of one of its slices.
    gpu_faults: dict[str, ActiveFault]
    # The PCI addresses of the cards for which there is a new `gpuyard gpu release`.
    released_cards: tuple[str, ...]


def assess_health(
    observed: Observed, saved: Checkpoint, spec: GpuNodeSpec, hardware: Hardware
) -> HealthAssessment:
    """Adds the new Xids, retests, releases and health samples to the saved fault histories."""
    epoch = fault_epoch(saved.boot_id, hardware.driver.version if hardware.driver else "")
    histories = _with_retests_and_xids(saved.fault_histories, observed, epoch)
    problems, retests, released_cards = {}, {}, []
    gpu_faults: dict[str, ActiveFault] = {}
    for card in hardware.cards:
        if not (gpu := card.gpu):
            continue
        uuids = [gpu.uuid, *(s.uuid for instance in gpu.instances for s in instance.slices)]
        sample = None if card.problem else observed.scan.health_samples.get(card.pci.address)
        history = histories.get(gpu.uuid, FaultHistory())
        if (release := spec.released.get(gpu.uuid)) and release.time != history.released:
            released_cards.append(card.pci.address)
            histories = {uuid: each for uuid, each in histories.items() if uuid not in uuids}
            history = _after_release(release, sample)
        histories[gpu.uuid], signals = _with_sample(history, gpu, sample, observed.time, epoch)
        if wait := next((signal for signal in signals if signal.transient), None):
            # The fabric is still starting, so the CUDA check could not pass yet.
            problem = Problem(wait.reason, wait.message, transient=True)
            problems[gpu.uuid] = with_source(problem, "validation")
        for uuid in uuids:
            if uuid in histories and (fault := histories[uuid].active_fault):
                gpu_faults.setdefault(gpu.uuid, fault)
                problems[uuid] = with_source(fault.problem, "fault")
                if sample and not signals and fault.may_be_retested(sample, epoch):
                    retests[uuid] = Retest(card, fault)
    quarantined = {uuid: _quarantine(uuid, action) for uuid, action in spec.quarantine.items()}
    # A slice's history ends with the slice. A card's is kept, because the card may be put back.
    existing = {unit.uuid for unit in all_physical_devices(hardware)}
    return HealthAssessment(
        histories={u: h for u, h in histories.items() if u in existing or not u.startswith("MIG-")},
        problems={**problems, **quarantined},
        retests={uuid: each for uuid, each in retests.items() if uuid not in quarantined},
        gpu_faults=gpu_faults,
        released_cards=tuple(released_cards),
    )


def _with_retests_and_xids(
    saved: Mapping[str, FaultHistory], observed: Observed, epoch: str
) -> dict[str, FaultHistory]:
    """Retests count first, so that an Xid which followed a passed retest is a new fault."""
    histories = dict(saved)
    for uuid, fault in observed.passed_retests.items():
        if uuid in histories and histories[uuid].active_fault == fault:
            histories[uuid] = replace(histories[uuid], active_fault=None)
    for xid in observed.new_xids:
        history = histories.get(xid.uuid, FaultHistory())
        histories[xid.uuid] = history.with_fault(xid.fault, xid.name, observed.time, epoch)
    return histories


def _after_release(release: ManualAction, sample: HealthSample | None) -> FaultHistory:
    """Returns an empty history that ignores the signals which the GPU shows at its release."""
    signals = health.faults(sample, sample) if sample else []
    return FaultHistory(released=release.time, ignored_reasons=tuple(s.reason for s in signals))


def _with_sample(
    history: FaultHistory, gpu: Gpu, sample: HealthSample | None, now: float, epoch: str
) -> tuple[FaultHistory, list[Fault]]:
    """Returns the history with the faults in `sample`, and the signals that are not ignored."""
    if not sample:
        return history, []
    baseline = health.next_baseline(history.baseline or sample, sample)
    shown = health.faults(sample, baseline)
    ignored = tuple(each.reason for each in shown if each.reason in history.ignored_reasons)
    history = replace(history, baseline=baseline, ignored_reasons=ignored)
    signals = [each for each in shown if each.reason not in ignored]
    for signal in signals:
        if not signal.transient:
            history = history.with_fault(signal, f"GPU {gpu.index}", now, epoch)
    return history, signals


def _quarantine(uuid: str, action: ManualAction) -> Problem:
    message = (
        f"{action.by} quarantined {uuid} at {action.time}: {action.reason or 'no reason given'}. "
        "`gpuyard gpu release` returns it to service."
    )
    return with_source(Problem(QUARANTINED, message), "quarantine")
