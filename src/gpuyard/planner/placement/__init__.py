"""Which GPUs to recut for the pods that wait, and why the other pods go on waiting."""

from gpuyard.planner.placement.boards import Board
from gpuyard.planner.placement.planner import PATIENCE, admits, check, plan
from gpuyard.planner.placement.survey import Hold, board_of, boards_of
from gpuyard.planner.placement.values import Host, Obstacle, Plan, Reason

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
