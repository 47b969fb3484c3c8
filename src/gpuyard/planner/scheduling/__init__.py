"""Which GPUs to recut for the pods that wait, and why the other pods go on waiting."""

from gpuyard.planner.mig.packing import Board
from gpuyard.planner.mig.snapshot import Hold, board_of, boards_of
from gpuyard.planner.scheduling.simulator import PATIENCE, admits, check, plan
from gpuyard.planner.scheduling.types import Host, Obstacle, Plan, Reason

__all__ = [
    "PATIENCE",
    "Board",
    "Hold",
    "Host",
    "Obstacle",
    "Plan",
    "Reason",
    "admits",
    "board_of",
    "boards_of",
    "check",
    "plan",
]
