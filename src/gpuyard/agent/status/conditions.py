"""Makes the GpuNode's conditions, and the status of each GPU."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

from msgspec.structs import replace

from gpuyard.agent.checkpoint import ValidationResult
from gpuyard.agent.plan.health import HealthAssessment
from gpuyard.agent.plan.node import NodePlan
from gpuyard.agent.problem_source import source_of
from gpuyard.api import gpunode
from gpuyard.api.gpunode import GpuNodeStatus, GpuStatus
from gpuyard.api.meta import Condition, condition
from gpuyard.api.repair import FaultRecord
from gpuyard.model import problems
from gpuyard.model.hardware import Card, Problem
from gpuyard.model.physical_devices import is_named
from gpuyard.model.report import gpu_status

_VALIDATION_MESSAGES = {
    "Passed": "A CUDA vector add gave the right sums.",
    "Simulated": "The GPU is simulated, so no CUDA ran.",
    "InUse": "The GPU was in use, so the CUDA check was skipped.",
}


def node_conditions(plan: NodePlan, not_advertised: Problem | None) -> tuple[Condition, ...]:
    """Returns the agent's conditions. `not_advertised` keeps usable devices from the scheduler."""
    hardware = plan.hardware
    cards = [c for c in hardware.cards if not (c.pci.passed_through or _is_excluded(c, plan))]
    return (
        _ready(hardware.problem, cards, not_advertised),
        _driver_ready(hardware.problem, cards),
        _validated(cards, plan.validation.results),
        plan.config.condition,
    )


def gpu_statuses(plan: NodePlan) -> tuple[GpuStatus, ...]:
    """Returns the status of every card, in PCI order."""
    statuses = (_gpu_status(card, plan) for card in plan.hardware.cards)
    return tuple(_with_faults(gpu, plan.health) for gpu in statuses)


def not_validated(cards: Iterable[Card]) -> list[Problem]:
    """Returns the problems of the devices that have yet to pass the CUDA check."""
    return [each for each in _problems_of(cards) if source_of(each) == "validation"]


def with_reconcile_error(status: GpuNodeStatus, message: str) -> GpuNodeStatus:
    """Returns the last status, marked as not Ready because the reconcile has failed since."""
    ready = condition(gpunode.READY, False, gpunode.RECONCILE_FAILED, message)
    others = (each for each in status.conditions if each.type != gpunode.READY)
    return replace(status, conditions=(ready, *others))


def _problems_of(cards: Iterable[Card]) -> list[Problem]:
    """Returns the problems of the cards and of their slices, the transient ones last."""
    found = (each for card in cards for each in (card.problem, *card.slice_problems.values()))
    return sorted(filter(None, found), key=lambda problem: problem.transient)


def _with_faults(gpu: GpuStatus, health: HealthAssessment) -> GpuStatus:
    recent = health.histories[gpu.uuid].recent if gpu.uuid else ()
    gpu = replace(
        gpu,
        active_faults=tuple(health.fault_statuses.get(gpu.uuid, ())),
        recent_faults=tuple(FaultRecord(reason=each.reason, time=each.time) for each in recent),
    )
    if not (fault := health.gpu_faults.get(gpu.uuid)):
        return gpu
    return replace(
        gpu,
        fault=fault.reason,
        fault_since=int(fault.since),
        fault_needs_release=fault.recovery == "service",
    )


def _is_excluded(card: Card, plan: NodePlan) -> bool:
    return card.gpu is not None and is_named(card.gpu, plan.config.policy.spec.exclude)


def _gpu_status(card: Card, plan: NodePlan) -> GpuStatus:
    if _is_excluded(card, plan):
        return gpu_status(card, "Waiting", "Excluded", "The policy excludes this GPU.")
    if problem := card.problem:
        state: gpunode.GpuState = "Waiting" if problem.transient else "Unusable"
        return gpu_status(card, state, problem.reason, problem.message)
    if card.gpu and (result := plan.validation.results.get(card.gpu.uuid)):
        message = _VALIDATION_MESSAGES.get(result.outcome, "")
        return gpu_status(card, "Ready", result.outcome, message)
    if card.gpu and card.gpu.mig_enabled:
        return gpu_status(card, "Ready", "Sliced", "MIG is on, and each slice is checked alone.")
    message = "The GPU is not advertised whole, because the layout turns MIG on."
    return gpu_status(card, "Ready", "ToBeSliced", message)


def _ready(
    driver_problem: Problem | None, cards: Sequence[Card], not_advertised: Problem | None
) -> Condition:
    found = _problems_of(cards)
    if problem := driver_problem or (None if found else not_advertised):
        return condition(gpunode.READY, False, problem.reason, problem.message)
    if found:
        usable = sum(not _problems_of([card]) for card in cards)
        message = f"{usable} of {len(cards)} GPUs are usable. {found[0].message}"
        return condition(gpunode.READY, False, found[0].reason, message)
    return condition(gpunode.READY, True, "Offered", "Every GPU is usable.")


def _driver_ready(driver_problem: Problem | None, cards: Sequence[Card]) -> Condition:
    missing = [each for each in _problems_of(cards) if each.reason == problems.NOT_IN_DRIVER]
    if found := [driver_problem] if driver_problem else missing:
        message = " ".join(each.message for each in found)
        return condition(gpunode.DRIVER_READY, False, found[0].reason, message)
    return condition(gpunode.DRIVER_READY, True, "Loaded", "The driver has every card.")


def _validated(cards: Sequence[Card], results: Mapping[str, ValidationResult]) -> Condition:
    if pending := not_validated(cards):
        return condition(gpunode.VALIDATED, False, pending[0].reason, pending[0].message)
    outcomes = Counter(result.outcome for result in results.values())
    if not outcomes:
        return condition(gpunode.VALIDATED, False, "NothingToValidate", "No device is usable.")
    if outcomes["Simulated"]:
        message = "These GPUs are simulated, so no CUDA ran."
        return condition(gpunode.VALIDATED, True, "Simulated", message)
    message = f"Devices that passed a CUDA vector add: {outcomes['Passed']}."
    if outcomes["InUse"]:
        message += f" In use, and so not checked: {outcomes['InUse']}."
    return condition(gpunode.VALIDATED, True, "Passed" if outcomes["Passed"] else "InUse", message)
