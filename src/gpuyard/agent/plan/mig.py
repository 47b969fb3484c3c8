"""Decides how to bring each card to its MIG config without disturbing the devices in use."""

from collections.abc import Mapping, Set

from gpuyard.agent.desired import MigChange
from gpuyard.agent.observed import MigProgress, Observed
from gpuyard.api.mig import MigConfig
from gpuyard.model.hardware import Hardware
from gpuyard.planner.mig.changes import plan


def plan_mig_changes(
    observed: Observed,
    hardware: Hardware,
    configs: Mapping[str, MigConfig],
    may_publish: bool,
    resetting: Set[str],
) -> dict[str, MigChange]:
    """Returns a change for each card that differs from its config, by PCI address.

    No change starts on the cards at the addresses in `resetting`.
    """
    backend = observed.backend
    held = {allocation.uuid for allocation in backend.allocations or ()}
    changes = {at: progress.running for at, progress in observed.mig.items() if progress.running}
    for card in hardware.cards:
        address = card.pci.address
        if address in changes or address not in configs or not card.gpu:
            continue
        processes = observed.mig[address].processes if address in observed.mig else ()
        steps = plan(card.gpu, configs[address], {*held, *processes})
        if not steps.done:
            # This reconcile cannot put these devices back in service: see `uuids_to_withdraw`.
            withdrawn = not (steps.to_destroy - steps.blocked_by) & backend.in_service
            may_start = may_publish and backend.allocations is not None and withdrawn
            may_start &= address not in resetting
            changes[address] = MigChange(card, configs[address], steps, may_start)
    return changes


def uuids_to_withdraw(observed: Observed, changes: Mapping[str, MigChange]) -> frozenset[str]:
    """Returns the GPUs and slices that `changes` will destroy, and that must not be advertised.

    A device that is in service stays so for as long as its change is known to be unable to start.
    """
    return frozenset(
        uuid
        for change in changes.values()
        for uuid in change.plan.to_destroy
        if not (progress_of(observed, change).cannot_start and uuid in observed.backend.in_service)
    )


def progress_of(observed: Observed, change: MigChange) -> MigProgress:
    """Returns the change's progress. Failures under another config do not count."""
    progress = observed.mig.get(change.card.pci.address)
    if progress and progress.config == change.config:
        return progress
    return MigProgress(change.config, progress.processes if progress else {})
