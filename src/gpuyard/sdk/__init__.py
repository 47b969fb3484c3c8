"""gpuyard's Python API. Only the names below are kept stable from release to release."""

from gpuyard.errors import GpuyardError, UsageError
from gpuyard.host.inspection import Inspection
from gpuyard.replay.comparison import Comparison
from gpuyard.replay.pool import Pool
from gpuyard.sdk.inspection import inspect
from gpuyard.sdk.plans import Outlook, plan
from gpuyard.sdk.replays import simulate

__all__ = [
    "Comparison",
    "GpuyardError",
    "Inspection",
    "Outlook",
    "Pool",
    "UsageError",
    "inspect",
    "plan",
    "simulate",
]
