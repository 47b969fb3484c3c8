"""Puts what the agent knows of its cards into a GpuNode's words."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

from msgspec.structs import replace

from gpuyard import __version__
from gpuyard.agent.checkpoint import ValidationResult
from gpuyard.api import gpunode
from gpuyard.api.gpunode import AppliedPolicy, GpuNodeStatus, GpuStatus
from gpuyard.api.meta import Condition, condition
from gpuyard.api.policy import GpuReference
from gpuyard.model import problems
from gpuyard.model.allocations import DeviceAllocation
from gpuyard.model.faults import ActiveFault
from gpuyard.model.hardware import Card, Hardware, Problem
from gpuyard.model.physical_devices import is_named
from gpuyard.model.report import driver_status, gpu_status
from gpuyard.planner.node.desired import DesiredNodeConfig

_PROOFS = {
    "Passed": "A CUDA vector add gave the right sums.",
    "Simulated": "The GPU is simulated, so no CUDA ran.",
    "InUse": "It was in use, so the CUDA check was left out.",
}
_VALIDATION = (
    problems.VALIDATING.reason,
    "ValidationFailed",
    "FabricNotReady",
    "FabricStarting",
    "GpuBusy",
    "CheckNotStarted",
)


def node_status(
    hardware: Hardware,
    intent: DesiredNodeConfig,
    proofs: Mapping[str, ValidationResult],
    verdicts: Mapping[str, ActiveFault],
    holders: Iterable[DeviceAllocation],
    unserved: Problem | None,
) -> GpuNodeStatus:
    """`unserved` is whatever keeps usable devices from the scheduler."""
    policy = intent.policy
    gpus = tuple(_gpu_status(card, proofs, policy.spec.exclude) for card in hardware.cards)
    names = Counter(gpu.product or "unknown NVIDIA GPU" for gpu in gpus)
    ours = [card for card in hardware.cards if not _set_aside(card, policy.spec.exclude)]
    pods: dict[str, set[str]] = {}
    for holder in holders:
        pods.setdefault(holder.uuid, set()).add(holder.pod)
    return GpuNodeStatus(
        conditions=(
            _ready(hardware.problem, ours, unserved),
            _driver_ready(hardware.problem, ours),
            _validated(ours, proofs),
            intent.condition,
        ),
        summary=", ".join(f"{count} x {name}" for name, count in names.most_common()),
        gpus=tuple(_with_fault(gpu, verdicts.get(gpu.uuid)) for gpu in gpus),
        profiles={c.gpu.name: c.gpu.profiles for c in hardware.cards if c.gpu and c.gpu.profiles},
        driver=driver_status(hardware.driver) if hardware.driver else None,
        policy=AppliedPolicy(name=policy.name, generation=policy.generation)
        if policy.name
        else None,
        holders={uuid: tuple(sorted(each)) for uuid, each in pods.items()},
        agent_version=__version__,
    )


def not_validated(cards: Iterable[Card]) -> list[Problem]:
    return [each for each in _problems_of(cards) if each.reason in _VALIDATION]


def _problems_of(cards: Iterable[Card]) -> list[Problem]:
    """Those of the cards and of their slices, the serious ones first."""
    found = (each for card in cards for each in (card.problem, *card.slice_problems.values()))
    return sorted(filter(None, found), key=lambda problem: problem.transient)


def _with_fault(gpu: GpuStatus, verdict: ActiveFault | None) -> GpuStatus:
    return replace(gpu, fault=verdict.reason, fault_since=int(verdict.since)) if verdict else gpu


def _set_aside(card: Card, exclude: Sequence[GpuReference]) -> bool:
    return card.pci.passed_through or bool(card.gpu and is_named(card.gpu, exclude))


def _gpu_status(
    card: Card, proofs: Mapping[str, ValidationResult], exclude: Sequence[GpuReference]
) -> GpuStatus:
    if card.gpu and is_named(card.gpu, exclude):
        return gpu_status(card, "Waiting", "Excluded", "The policy keeps it from pods.")
    if problem := card.problem:
        state: gpunode.GpuState = "Waiting" if problem.transient else "Unusable"
        return gpu_status(card, state, problem.reason, problem.message)
    if card.gpu and (proof := proofs.get(card.gpu.uuid)):
        return gpu_status(card, "Ready", proof.outcome, _PROOFS.get(proof.outcome, ""))
    if card.gpu and card.gpu.mig_enabled:
        return gpu_status(card, "Ready", "Sliced", "MIG is on, and each slice is checked alone.")
    return gpu_status(card, "Ready", "ToBeSliced", "It is not offered whole, as MIG is wanted.")


def _ready(driver: Problem | None, cards: Sequence[Card], unserved: Problem | None) -> Condition:
    wrong = _problems_of(cards)
    if problem := driver or (None if wrong else unserved):
        return condition(gpunode.READY, False, problem.reason, problem.message)
    if wrong:
        count = (
            f"{sum(not _problems_of([card]) for card in cards)} of {len(cards)} GPUs are usable."
        )
        return condition(gpunode.READY, False, wrong[0].reason, f"{count} {wrong[0].message}")
    return condition(gpunode.READY, True, "Offered", "Every GPU is usable.")


def _driver_ready(driver: Problem | None, cards: Sequence[Card]) -> Condition:
    missing = [each for each in _problems_of(cards) if each.reason == problems.NOT_IN_DRIVER]
    if wrong := [driver] if driver else missing:
        message = " ".join(each.message for each in wrong)
        return condition(gpunode.DRIVER_READY, False, wrong[0].reason, message)
    return condition(gpunode.DRIVER_READY, True, "Loaded", "The driver has every card.")


def _validated(cards: Sequence[Card], proofs: Mapping[str, ValidationResult]) -> Condition:
    if unproven := not_validated(cards):
        return condition(gpunode.VALIDATED, False, unproven[0].reason, unproven[0].message)
    outcomes = Counter(proof.outcome for proof in proofs.values())
    if not outcomes:
        return condition(gpunode.VALIDATED, False, "NothingToValidate", "No device is usable.")
    if outcomes["Simulated"]:
        message = "These GPUs are simulated, so no CUDA ran."
        return condition(gpunode.VALIDATED, True, "Simulated", message)
    message = f"Devices that passed a CUDA vector add: {outcomes['Passed']}."
    if outcomes["InUse"]:
        message += f" In use, and so left alone: {outcomes['InUse']}."
    return condition(gpunode.VALIDATED, True, "Passed" if outcomes["Passed"] else "InUse", message)
