"""Decides which devices have a fault, what each needs, and which may be tested for recovery."""

from collections.abc import Mapping, Sequence

from msgspec import Struct
from msgspec.structs import replace

from gpuyard.agent.checkpoint import Checkpoint
from gpuyard.agent.desired import Retest
from gpuyard.agent.observed import Observed
from gpuyard.agent.plan.fault_histories import (
    after_release,
    after_resets,
    with_reachability,
    with_retests,
    with_sample,
    with_xids,
)
from gpuyard.agent.problem_source import with_source
from gpuyard.api.gpunode import QUARANTINED, GpuNodeSpec, ManualAction
from gpuyard.api.repair import FaultStatus
from gpuyard.model import health
from gpuyard.model.faults import ActiveFault, FaultHistory, fault_epoch, most_severe
from gpuyard.model.hardware import Card, Gpu, Hardware, Problem
from gpuyard.model.health import Fault, Recovery
from gpuyard.model.physical_devices import all_physical_devices
from gpuyard.model.problems import HUNG, LOST

# A busy node can make NVML miss a deadline, so a card gets this long to answer without a reset.
HUNG_GRACE_SECONDS = 60


class HealthAssessment(Struct, frozen=True, kw_only=True):
    """The health of the node's devices. The mappings are by GPU or slice UUID."""

    histories: dict[str, FaultHistory]
    problems: dict[str, Problem] = {}
    retests: dict[str, Retest] = {}
    # For GPUs only: the GPU's own fault, or else the fault of one of its slices.
    gpu_faults: dict[str, ActiveFault] = {}
    # For GPUs only: the faults of the GPU and of its slices, from which repair is planned.
    fault_statuses: dict[str, list[FaultStatus]] = {}
    # The signals that leave their GPU in service. Each message names its GPU or NVSwitch.
    warnings: list[Problem] = []
    # The PCI addresses of the cards for which there is a new `gpuyard gpu release`.
    released_cards: tuple[str, ...] = ()


def assess_health(
    observed: Observed,
    saved: Checkpoint,
    spec: GpuNodeSpec,
    hardware: Hardware,
    completed_resets: Mapping[str, str] = {},
) -> HealthAssessment:
    """Adds the new resets, retests, Xids, releases and samples to the saved fault histories.

    That order makes an Xid which followed a reset or a passed retest a new fault.
    `completed_resets` has the ID of each GPU's last reset that succeeded, by UUID.
    """
    epoch = fault_epoch(saved.boot_id, hardware.driver.version if hardware.driver else "")
    cards = [(card, card.gpu) for card in hardware.cards if card.gpu]
    histories = after_resets(saved.fault_histories, hardware, completed_resets, epoch)
    histories = with_xids(with_retests(histories, observed), observed, epoch)
    found, released_cards = HealthAssessment(histories=histories), []
    for card, gpu in cards:
        release = spec.released.get(gpu.uuid)
        if release and release.time != histories[gpu.uuid].released:
            released_cards.append(card.pci.address)
        _assess_card(found, observed, card, gpu, release, epoch)
    found.warnings.extend(
        _switch_error(address, code) for address, code in observed.xids.fatal_sxids
    )
    quarantined = {uuid: _quarantine(uuid, action) for uuid, action in spec.quarantine.items()}
    # A slice's history ends with the slice. A card's is kept, because the card may be put back.
    existing = {unit.uuid for unit in all_physical_devices(hardware)}
    return replace(
        found,
        histories={u: h for u, h in histories.items() if u in existing or not u.startswith("MIG-")},
        problems={**found.problems, **quarantined},
        retests={uuid: each for uuid, each in found.retests.items() if uuid not in quarantined},
        released_cards=tuple(released_cards),
    )


def _assess_card(
    found: HealthAssessment,
    observed: Observed,
    card: Card,
    gpu: Gpu,
    release: ManualAction | None,
    epoch: str,
) -> None:
    """Adds one card and its slices to `found`."""
    histories, history = found.histories, found.histories[gpu.uuid]
    sample = None if card.problem else observed.scan.health_samples.get(card.pci.address)
    if release and release.time != history.released:
        history = after_release(history, release, sample)
        for uuid in gpu.slice_uuids:
            histories.pop(uuid, None)
    signals: list[Fault] = []
    if sample:
        history, sample, signals = with_sample(history, gpu, sample, observed.time, epoch)
        for warning in health.warnings(sample):
            found.warnings.append(Problem(warning.reason, f"GPU {gpu.index}: {warning.message}"))
    slices = [histories[uuid] for uuid in gpu.slice_uuids if uuid in histories]
    history = history.with_past_faults(past for each in slices for past in each.recent)
    history = with_reachability(history, card, observed.time)
    histories[gpu.uuid] = history = _with_grace_renewed(history, card, observed)
    if wait := next((signal for signal in signals if signal.transient), None):
        # The CUDA check could not pass yet, or would prove nothing.
        problem = Problem(wait.reason, wait.message, transient=True)
        found.problems[gpu.uuid] = with_source(problem, "validation")
    statuses = found.fault_statuses[gpu.uuid] = []
    for uuid in (gpu.uuid, *gpu.slice_uuids):
        fault = histories[uuid].active_fault if uuid in histories else None
        if fault and sample:
            fault = fault.after_sample(sample, epoch)
            histories[uuid] = replace(histories[uuid], active_fault=fault)
            if not signals and fault.may_be_retested:
                found.retests[uuid] = Retest(card, fault)
        if fault:
            found.gpu_faults.setdefault(gpu.uuid, fault)
            found.problems[uuid] = with_source(fault.problem, "fault")
        status = _status(fault, signals, "" if uuid == gpu.uuid else uuid) if fault else None
        if uuid == gpu.uuid:
            status = _unreachable_status(card, history, status, observed.time) or status
        if status:
            statuses.append(status)


def _with_grace_renewed(history: FaultHistory, card: Card, observed: Observed) -> FaultHistory:
    """A card that missed a deadline cannot answer during another's reset, so it gets more time."""
    since, hung = history.unreachable_since, card.problem and card.problem.reason == HUNG
    if not (hung and observed.scan.detached) or since is None:
        return history
    running_out = HUNG_GRACE_SECONDS / 2 <= observed.time - since < HUNG_GRACE_SECONDS
    return replace(history, unreachable_since=observed.time) if running_out else history


def _status(fault: ActiveFault, signals: Sequence[Fault], mig_device: str) -> FaultStatus:
    return FaultStatus(
        reason=fault.reason,
        since=int(fault.since),
        needs=fault.needs(signals),
        ended_work=fault.ended_work,
        mig_device=mig_device,
    )


def _unreachable_status(
    card: Card, history: FaultHistory, recorded: FaultStatus | None, now: float
) -> FaultStatus | None:
    """Returns the fault of a card that is lost or hangs, merged with the fault it has on record."""
    since = history.unreachable_since
    if since is None or not card.problem or card.problem.reason not in (LOST, HUNG):
        return None
    lost, overdue = card.problem.reason == LOST, now - since >= HUNG_GRACE_SECONDS
    needs: Recovery = "reboot" if lost else "reset" if overdue else "retest"
    if not recorded:
        reason = card.problem.reason
        return FaultStatus(reason=reason, since=int(since), needs=needs, ended_work=lost)
    # A card that hangs may still compute, unless the driver has reported an error too.
    after_xid = history.active_fault is not None and history.active_fault.from_xid
    return replace(
        recorded,
        since=min(recorded.since, int(since)),
        needs=most_severe([needs, recorded.needs]),
        ended_work=recorded.ended_work or lost or (overdue and after_xid),
    )


def _switch_error(address: str, code: int) -> Problem:
    message = (
        f"The NVSwitch at {address} reported the fatal SXid {code}. A GPU whose NVLink went down "
        "is withdrawn. If jobs on several GPUs fail, read nvidia-fabricmanager's log and reboot "
        "the node."
    )
    return Problem("NvSwitchError", message)


def _quarantine(uuid: str, action: ManualAction) -> Problem:
    message = (
        f"{action.by} quarantined {uuid} at {action.time}: {action.reason or 'no reason given'}. "
        "`gpuyard gpu release` returns it to service."
    )
    return with_source(Problem(QUARANTINED, message), "quarantine")
