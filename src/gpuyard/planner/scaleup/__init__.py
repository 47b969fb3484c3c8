"""Which nodes to buy for the pods that wait."""

from gpuyard.planner.scaleup.plan import Hindrance, Purchase, Source, buy
from gpuyard.planner.scaleup.templates import Prospect, prospect

__all__ = ["Hindrance", "Prospect", "Purchase", "Source", "buy", "prospect"]
