"""Creates, changes and deletes node pools, with the caller's own cloud credentials.

Planning changes nothing. To carry out a plan, run its steps in order.
"""

from gpuyard.operate.pools.creation import plan_create
from gpuyard.operate.pools.deletion import plan_delete
from gpuyard.operate.pools.objects import read, scale, wait

__all__ = ["plan_create", "plan_delete", "read", "scale", "wait"]
