"""Plans for all the faulty GPUs of a node, and draws the conclusions for the node."""

from collections.abc import Mapping

from gpuyard.api.gpunode import GpuStatus
from gpuyard.api.meta import timestamp
from gpuyard.api.repair import RepairRecord
from gpuyard.planner.repair.gpu import REBOOT_SECONDS, GpuRepair, is_open
from gpuyard.planner.repair.types import DAY, RepairInput, RepairPlan

_ADVERTISING_SECONDS = 30


def plan_repairs(node: RepairInput) -> dict[str, RepairPlan]:
    """Returns a plan, by UUID, for each GPU that has a fault or whose repair has not ended."""
    return {
        gpu.uuid: GpuRepair(node, gpu).plan()
        for gpu in node.status.gpus
        if gpu.uuid and (gpu.active_faults or gpu.fault or is_open(node.spec.repairs.get(gpu.uuid)))
    }


def next_records(node: RepairInput, plans: Mapping[str, RepairPlan]) -> dict[str, RepairRecord]:
    """The next `spec.repairs`. A record with no plan is kept for as long as its limits matter."""
    kept = {uuid: each for uuid, each in node.spec.repairs.items() if node.now < each.since + DAY}
    return kept | {uuid: plan.record for uuid, plan in plans.items() if plan.record}


def reboot_under_way(node: RepairInput, plans: Mapping[str, RepairPlan]) -> bool:
    """Whether a reboot was approved, and its outcome is not known yet."""
    return any(
        record.boot_id
        and not record.failure
        and record.step in ("Rebooting", "Verifying", "Suspended")
        # Early in a boot, the agent may not list the GPU.
        and (uuid in plans or node.unavailable or node.now < record.since + REBOOT_SECONDS)
        for uuid, record in next_records(node, plans).items()
    )


def needs_replacement(node: RepairInput, plans: Mapping[str, RepairPlan]) -> bool:
    """Whether a pool should replace the node: a repair is stored as failed, and still is."""
    stored = node.spec.repairs
    return not node.paused and any(
        plan.step == "Failed" and uuid in stored and stored[uuid].step == "Failed"
        for uuid, plan in plans.items()
    )


def needs_service(plan: RepairPlan) -> bool:
    """Whether the GPU stays out until a person acts, also where no repair is allowed."""
    return plan.step == "Failed" or any(each.needs == "service" for each in plan.gpu.active_faults)


def arriving_gpus(node: RepairInput, plans: Mapping[str, RepairPlan]) -> set[str]:
    """The UUIDs of the GPUs that the autoscaler counts on, although they are not allocatable.

    That includes a GPU that has just recovered, which kubelet and the scheduler learn of later.
    """
    recovered = {
        uuid
        for uuid, record in next_records(node, plans).items()
        if record.step == "Recovered" and node.now < record.since + _ADVERTISING_SECONDS
    }
    healthy = {gpu.uuid for gpu in node.status.gpus if gpu.state == "Ready" and not gpu.fault}
    return {uuid for uuid, plan in plans.items() if plan.arriving} | (recovered & healthy)


def service_report(gpu: GpuStatus) -> str:
    """What a vendor's ticket needs to know about the GPU."""
    faults = {(each.time, each.reason) for each in gpu.recent_faults}
    faults |= {(each.since, each.reason) for each in gpu.active_faults}
    listed = ", ".join(
        f"{reason} at {_time(time)}" for time, reason in sorted(faults, reverse=True)
    )
    return (
        f"{gpu.product or 'GPU'}, serial {gpu.serial or 'unknown'}, UUID {gpu.uuid}, PCI address "
        f"{gpu.address}. Faults, the latest first: {listed or gpu.reason}."
    )


def _time(seconds: int) -> str:
    # The agent can report any number.
    return timestamp(min(max(seconds, 0), 2**33))
