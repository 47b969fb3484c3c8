"""Decides when to reboot the node: for a MIG mode that cannot change otherwise, or for a repair.

For a MIG mode, the agent asks in the GpuNode's status. For a repair, the controller decides alone.
The controller drains the node within its disruption budget and approves in the spec. The agent then
withdraws every device, saves its checkpoint and reboots.
"""

from collections.abc import Mapping

from gpuyard.agent.checkpoint import Checkpoint
from gpuyard.agent.desired import MigChange, RebootPlan
from gpuyard.agent.observed import Observed
from gpuyard.agent.plan.mig import progress_of
from gpuyard.agent.plan.node import NodePlan
from gpuyard.api.gpunode import GpuNodeSpec
from gpuyard.api.names import READ_ONLY
from gpuyard.api.policy import PolicySpec
from gpuyard.api.repair import repair_reboot_id


def plan_reboot(
    observed: Observed,
    saved: Checkpoint,
    spec: GpuNodeSpec,
    policy: PolicySpec,
    changes: Mapping[str, MigChange],
    may_publish: bool,
) -> RebootPlan:
    """Returns whether to ask for a reboot, to prepare for an approved one, or to start it."""
    state = observed.reboot
    if state.started:
        request = "" if state.for_repair else state.request_id
        return RebootPlan(request=request, approved=True, for_repair=state.for_repair)
    if _repair_reboot_is_due(observed, saved, spec, policy):
        return RebootPlan(approved=True, for_repair=True, start=not observed.backend.in_service)
    progress = [progress_of(observed, change) for change in changes.values()]
    needed = any(each.failure and each.failure.kind == "needs-reboot" for each in progress)
    if not (needed and policy.mig.reboot):
        return RebootPlan()
    if refusal := _refusal(observed):
        return RebootPlan(refusal=refusal)
    if saved.rebooted_for_mig:
        return RebootPlan(refusal="it has tried that once already for this change.")
    if _gpus_may_be_in_use(observed) or any(each.processes for each in progress):
        return RebootPlan()
    approved = spec.approved_reboot == state.request_id
    layout = observed.gpu_node.status.layout if observed.gpu_node else None
    announced = layout is not None and layout.state == "rebooting"
    start = approved and announced and may_publish and not observed.backend.in_service
    return RebootPlan(request=state.request_id, approved=approved, start=start)


def rebooted_for_mig(observed: Observed, saved: Checkpoint, plan: NodePlan) -> bool:
    """Returns whether the node has had its one reboot for the MIG change that is under way."""
    if (plan.reboot.start or observed.reboot.started) and not plan.reboot.for_repair:
        return True
    if observed.reboot.refusal:
        return False
    # Early in a boot, a card or the driver can be missing. That does not mean the change is done.
    unknown = plan.config.layout_error or any(c.problem for c in observed.scan.hardware.cards)
    return saved.rebooted_for_mig and bool(plan.mig_changes or unknown)


def _repair_reboot_is_due(
    observed: Observed, saved: Checkpoint, spec: GpuNodeSpec, policy: PolicySpec
) -> bool:
    """The approval names this boot, so it is void after the reboot, even with no checkpoint."""
    approved = bool(saved.boot_id) and spec.approved_reboot == repair_reboot_id(saved.boot_id)
    allowed = policy.repair.up_to == "reboot" and not _refusal(observed)
    return approved and allowed and not (observed.backend.conflict or _gpus_may_be_in_use(observed))


def _refusal(observed: Observed) -> str:
    """Returns why the agent reboots for no reason at all now, as the end of a sentence."""
    if observed.read_only:
        return f"the file {READ_ONLY} forbids it."
    if error := observed.checkpoint_error:
        return f"it could not record the reboot on the node. {error}"
    return observed.reboot.refusal


def _gpus_may_be_in_use(observed: Observed) -> bool:
    cluster, allocations = observed.cluster, observed.backend.allocations
    return not cluster or cluster.has_gpu_pods or allocations is None or bool(allocations)
