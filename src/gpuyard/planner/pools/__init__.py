"""Which nodes to buy for the pods that wait."""

from gpuyard.planner.pools.prospects import Prospect, prospect
from gpuyard.planner.pools.purchase import Hindrance, Purchase, Source, buy

__all__ = ["Hindrance", "Prospect", "Purchase", "Source", "buy", "prospect"]
