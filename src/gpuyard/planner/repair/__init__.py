"""Decides what happens next to each faulty GPU of a node, and what that step waits for.

The repair controller carries the plans out, and `status`, `doctor` and `why` show them.
"""

from gpuyard.planner.repair.gpu import (
    MAX_RESETS_PER_DAY,
    REBOOT_SECONDS,
    RESET_SECONDS,
    VALIDATION_FAILED,
    is_warning,
    with_reboot,
)
from gpuyard.planner.repair.node import (
    arriving_gpus,
    needs_replacement,
    needs_service,
    next_records,
    plan_repairs,
    reboot_under_way,
    service_report,
)
from gpuyard.planner.repair.types import DAY, Holder, RepairInput, RepairPlan

__all__ = [
    "DAY",
    "MAX_RESETS_PER_DAY",
    "REBOOT_SECONDS",
    "RESET_SECONDS",
    "VALIDATION_FAILED",
    "Holder",
    "RepairInput",
    "RepairPlan",
    "arriving_gpus",
    "is_warning",
    "needs_replacement",
    "needs_service",
    "next_records",
    "plan_repairs",
    "reboot_under_way",
    "service_report",
    "with_reboot",
]
