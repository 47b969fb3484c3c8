"""Making, changing and deleting node pools, with the credentials of whoever calls.

Planning changes nothing. To carry a plan out, run its steps in order.
"""

from gpuyard.operate.pools.creation import Creation, plan_create
from gpuyard.operate.pools.deletion import Deletion, plan_delete
from gpuyard.operate.pools.members import strays
from gpuyard.operate.pools.objects import detect_provider, find, get, hindrances, read, scale, wait
from gpuyard.operate.pools.settings import check_name

__all__ = [
    "Creation",
    "Deletion",
    "check_name",
    "detect_provider",
    "find",
    "get",
    "hindrances",
    "plan_create",
    "plan_delete",
    "read",
    "scale",
    "strays",
    "wait",
]
