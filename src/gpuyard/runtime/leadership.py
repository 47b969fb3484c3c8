"""Tells code that runs under leader election how much longer it is certain to be the only leader.

Cancelling a task does not stop a request that a thread has already sent to a cloud. So a thread
asks here, just before it sends a write, whether the write can finish before a standby takes over.
"""

import math
from collections.abc import Callable
from contextvars import ContextVar

# Returns the seconds until a standby could take the Lease, or 0 once it is lost or released.
# The leader elector sets it for the task that leads. That task's subtasks and threads inherit it.
# Commands, which hold no Lease, have no limit.
lease_seconds_left: ContextVar[Callable[[], float]] = ContextVar(
    "lease_seconds_left", default=lambda: math.inf
)
