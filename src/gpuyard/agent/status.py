"""Puts what the agent knows into a GpuNode's words."""

from collections import Counter
from collections.abc import Mapping, Sequence

from gpuyard import __version__
from gpuyard.agent.state import Proof
from gpuyard.api import gpunode
from gpuyard.api.gpunode import DriverStatus, GpuNodeStatus, GpuStatus
from gpuyard.api.meta import Condition, condition
from gpuyard.model import problems
from gpuyard.model.hardware import Card, Hardware, Problem
from gpuyard.model.offer import Offer

_PROOFS = {
    "Passed": "A CUDA vector add gave the right sums.",
    "Simulated": "The GPU is simulated, so no CUDA ran.",
    "InUse": "It was in use, so the CUDA check was left out.",
}
_MIG = Problem("MigEnabled", "MIG is on, so it is not offered as a whole GPU.", passing=True)
_VALIDATION = ("Validating", "ValidationFailed", "FabricNotReady", "GpuBusy", "KubeletUnreachable")


def node_status(
    hardware: Hardware,
    offer: Offer,
    proofs: Mapping[str, Proof],
    injection: str,
    unserved: Problem | None,
) -> GpuNodeStatus:
    """`unserved` is whatever keeps `offer` from the scheduler."""
    gpus = tuple(_gpu_status(card, proofs) for card in hardware.cards)
    names = Counter(gpu.product or "unknown NVIDIA GPU" for gpu in gpus)
    driver = hardware.driver
    return GpuNodeStatus(
        conditions=(_ready(hardware, unserved), _driver_ready(hardware), _validated(gpus)),
        summary=", ".join(f"{count} x {name}" for name, count in names.most_common()),
        gpus=gpus,
        driver=DriverStatus(
            version=driver.version,
            cuda_version=".".join(map(str, driver.cuda_version)),
            root=driver.root,
        )
        if driver
        else None,
        resources=offer.allocatable,
        injection=injection,
        agent_version=__version__,
    )


def _gpu_status(card: Card, proofs: Mapping[str, Proof]) -> GpuStatus:
    gpu = card.gpu
    state: gpunode.GpuState
    if gpu and not card.problem and (proof := proofs.get(gpu.uuid)):
        state, reason, message = "Ready", proof.outcome, _PROOFS.get(proof.outcome, "")
    else:
        problem = card.problem or _MIG
        state = "Waiting" if problem.passing else "Unusable"
        reason, message = problem.reason, problem.message
    return GpuStatus(
        address=card.pci.address,
        state=state,
        reason=reason,
        message=message,
        index=gpu.index if gpu else None,
        uuid=gpu.uuid if gpu else "",
        product=gpu.name if gpu else "",
        memory_mib=gpu.memory_mib if gpu else 0,
        numa_node=card.pci.numa_node,
    )


def _ready(hardware: Hardware, unserved: Problem | None) -> Condition:
    cards = [card for card in hardware.cards if not card.pci.passed_through]
    wrong = sorted((card.problem for card in cards if card.problem), key=lambda p: p.passing)
    if problem := hardware.problem or (None if wrong else unserved):
        return condition(gpunode.READY, False, problem.reason, problem.message)
    if wrong:
        count = f"{len(cards) - len(wrong)} of {len(cards)} GPUs are usable."
        return condition(gpunode.READY, False, wrong[0].reason, f"{count} {wrong[0].message}")
    return condition(gpunode.READY, True, "Offered", "Every GPU is usable.")


def _driver_ready(hardware: Hardware) -> Condition:
    found = (card.problem for card in hardware.cards)
    missing = [each for each in found if each and each.reason == problems.NOT_IN_DRIVER]
    if wrong := [hardware.problem] if hardware.problem else missing:
        message = " ".join(each.message for each in wrong)
        return condition(gpunode.DRIVER_READY, False, wrong[0].reason, message)
    return condition(gpunode.DRIVER_READY, True, "Loaded", "The driver has every card.")


def _validated(gpus: Sequence[GpuStatus]) -> Condition:
    unproven = [gpu for gpu in gpus if gpu.reason in _VALIDATION]
    if worst := min(unproven, key=lambda gpu: gpu.state != "Unusable", default=None):
        return condition(gpunode.VALIDATED, False, worst.reason, worst.message)
    outcomes = Counter(gpu.reason for gpu in gpus if gpu.state == "Ready")
    if not outcomes:
        return condition(gpunode.VALIDATED, False, "NothingToValidate", "No GPU is usable.")
    if outcomes["Simulated"]:
        message = "These GPUs are simulated, so no CUDA ran."
        return condition(gpunode.VALIDATED, True, "Simulated", message)
    message = f"GPUs that passed a CUDA vector add: {outcomes['Passed']}."
    if outcomes["InUse"]:
        message += f" In use, and so left alone: {outcomes['InUse']}."
    return condition(gpunode.VALIDATED, True, "Passed" if outcomes["Passed"] else "InUse", message)
